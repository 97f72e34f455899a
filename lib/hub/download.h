// Reading a URL dependably: redirects, signed URLs, the token, retries, and resuming where a connection dropped.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "formats/outage.h"
#include "lib/hub/http.h"

namespace lfm {

/// The server understood the request and turned it down, so a retry would not help.
class Refusal : public Error {
 public:
  using Error::Error;
};

/// No server answered.
class Unreachable : public Outage {
 public:
  using Outage::Outage;
};

/// A URL, and what its downloads have learned about it.
class Resource {
 public:
  /// The token goes with requests to the origin of `url`, and only if that is the Hub's (`on_hub`).
  Resource(std::shared_ptr<HttpClient> client, Url url, std::string name, bool on_hub)
      : client_(std::move(client)), url_(std::move(url)), name_(std::move(name)), on_hub_(on_hub) {}

  const std::string& name() const { return name_; }

  /// Known after the first response, unless that had no length.
  std::optional<uint64_t> size() const;
  /// Its ETag or date, if a response had one.
  std::string version() const;

 private:
  friend class Download;

  /// How a range reaches the server that holds the bytes.
  enum class Route {
    kDirect,      ///< No redirect to another origin has been seen.
    kSignOnce,    ///< Ask without a range, for a signed URL that is good for every range.
    kSignAlways,  ///< Such a URL was refused: have each range signed.
  };

  const std::shared_ptr<HttpClient> client_;
  const Url url_;
  const std::string name_;
  const bool on_hub_;

  mutable std::mutex mutex_;
  Route route_ = Route::kDirect;
  std::optional<Url> signed_url_;
  std::optional<uint64_t> size_;
  std::string version_, version_origin_;  ///< Each server has its own ETags.
};

/// The bytes [begin, end) of a resource, in order. Belongs to one thread at a time.
class Download {
 public:
  static constexpr uint64_t kWhole = UINT64_MAX;

  /// Returns once the body is on its way. `end` may lie past the end of the file.
  Download(Resource& resource, uint64_t begin, uint64_t end);

  /// Fills less than all of `out` only at the end of the range or of the file.
  size_t read(MutableBytes out);
  /// All that is left, or nothing if that is more than `limit` bytes.
  std::optional<std::string> read_rest(uint64_t limit);

  /// Whether the server sends the whole file instead. `read` then goes on to the end of the file.
  bool range_ignored() const { return range_ignored_; }
  bool is_web_page() const { return web_page_; }

 private:
  void connect();
  /// One try, through all redirects. Returns whether the body is on its way, having waited if it is not.
  bool attempt();
  void accept(const Url& from);
  /// Waits before the next try, or throws if there have been enough.
  void back_off(const Exchange::Failure& failure, const Response& response);

  Resource& resource_;
  uint64_t position_, end_;
  uint64_t body_end_ = 0;  ///< Where the present response stops, or kWhole if it does not say.
  std::optional<Exchange> exchange_;
  int failures_ = 0;  ///< Since the last progress.
  bool range_ignored_ = false, web_page_ = false;
};

/// Words for a refusal with `response`. `on_hub` if the Hub itself gave it.
Refusal explain_refusal(const std::string& name, const Response& response, bool on_hub, const std::string& token);

}  // namespace lfm
