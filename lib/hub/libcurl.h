// libcurl, loaded on first use. Linking it would load some thirty libraries at the start of every local command.
#pragma once

#include <curl/curl.h>

namespace lfm {

class Libcurl {
  /// Converts to a pointer to the named function.
  struct Symbol {
    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
    void* address;
  };
  static Symbol find(const char* name);

 public:
  Libcurl();

#define LFM_CURL_FUNCTION(name) decltype(&curl_##name) const name = find("curl_" #name)
  LFM_CURL_FUNCTION(easy_cleanup);
  LFM_CURL_FUNCTION(easy_getinfo);
  LFM_CURL_FUNCTION(easy_init);
  LFM_CURL_FUNCTION(easy_pause);
  LFM_CURL_FUNCTION(easy_setopt);
  LFM_CURL_FUNCTION(easy_strerror);
  LFM_CURL_FUNCTION(free);
  LFM_CURL_FUNCTION(global_init);
  LFM_CURL_FUNCTION(multi_add_handle);
  LFM_CURL_FUNCTION(multi_cleanup);
  LFM_CURL_FUNCTION(multi_info_read);
  LFM_CURL_FUNCTION(multi_init);
  LFM_CURL_FUNCTION(multi_perform);
  LFM_CURL_FUNCTION(multi_poll);
  LFM_CURL_FUNCTION(multi_remove_handle);
  LFM_CURL_FUNCTION(multi_setopt);
  LFM_CURL_FUNCTION(multi_wakeup);
  LFM_CURL_FUNCTION(slist_append);
  LFM_CURL_FUNCTION(slist_free_all);
  LFM_CURL_FUNCTION(url);
  LFM_CURL_FUNCTION(url_cleanup);
  LFM_CURL_FUNCTION(url_get);
  LFM_CURL_FUNCTION(url_set);
#undef LFM_CURL_FUNCTION
};

/// Throws if the library is not installed.
const Libcurl& curl();

}  // namespace lfm
