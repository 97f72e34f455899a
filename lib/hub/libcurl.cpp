#include "lib/hub/libcurl.h"

#include <dlfcn.h>

#include "formats/error.h"

namespace lfm {

Libcurl::Symbol Libcurl::find(const char* name) {
  void* library = dlopen("libcurl.so.4", RTLD_LAZY);
  void* address = library == nullptr ? nullptr : dlsym(library, name);
  if (address == nullptr) throw Error("libcurl", dlerror(), "Install the package libcurl4 to read remote models");
  return {address};
}

Libcurl::Libcurl() { global_init(CURL_GLOBAL_DEFAULT); }

const Libcurl& curl() {
  static const Libcurl kLibrary;
  return kLibrary;
}

}  // namespace lfm
