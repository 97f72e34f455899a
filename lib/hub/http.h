// Single HTTP requests, blocking for the caller, all carried by one libcurl multi handle on one thread so that they
// share connections. Redirects and retries are download.h's job.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "formats/byte_source.h"
#include "lib/hub/location.h"
#include "lib/hub/settings.h"
#include "lib/hub/url.h"

namespace lfm {

class HttpClient {
 public:
  explicit HttpClient(HubSettings settings);
  ~HttpClient();
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;

  const HubSettings& settings() const { return settings_; }
  Transfer transfer() const { return {requests_, bytes_}; }
  /// Whether any server has answered yet.
  bool answered() const { return answered_; }

 private:
  friend class Exchange;

  /// Runs `task` on the transfer thread, the only one that may touch a running handle.
  void post(std::function<void()> task);
  void run();

  const HubSettings settings_;
  void* multi_;
  std::atomic<uint64_t> requests_ = 0, bytes_ = 0;
  std::atomic<bool> answered_ = false;
  bool stopping_ = false;  ///< Belongs to the transfer thread.
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  std::thread thread_;
};

struct Response {
  int status = 0;                              ///< 0 if none came.
  std::map<std::string, std::string> headers;  ///< Names in lower case.

  /// Empty if absent.
  std::string header(const std::string& name) const;
};

/// One GET. Its body flows only a little ahead of `read`, and destruction cuts it off.
class Exchange {
 public:
  struct Failure {
    std::string cause;  ///< Empty if there was none.
    bool certificate = false;
  };

  /// Returns once the response's headers are in, or the request has failed.
  Exchange(HttpClient& client, const Url& url, const std::vector<std::string>& headers);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  const Response& response() const { return response_; }

  /// Fills less than all of `out` only where the body ends or fails.
  size_t read(MutableBytes out);
  Failure failure() const;

 private:
  friend class HttpClient;
  struct State;

  HttpClient& client_;
  std::shared_ptr<State> state_;
  Response response_;
};

}  // namespace lfm
