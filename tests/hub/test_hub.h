// A Hub and its CDN on two loopback ports, with the habits and faults of real ones.
#pragma once

#include <httplib.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "lib/hub/settings.h"

namespace lfm::testing {

inline const std::string kCommit(40, 'c');

class TestHub {
 public:
  struct Seen {
    bool cdn;
    std::string path, range, authorization;
  };
  struct Reply {
    int status;
    httplib::Headers headers;
  };

  /// Set these between requests.
  std::map<std::string, std::string> files;  ///< Of "acme/model". Also served under /plain/files/.
  std::deque<Reply> scripted;                ///< The next answers, whatever is asked.
  bool redirect = false;                     ///< To the CDN, with a signature that is bound to the range, if any.
  bool cdn_needs_bound_range = false;
  bool ignore_ranges = false;
  int key = 0;                   ///< Changing it expires every signature.
  size_t drop_after = SIZE_MAX;  ///< Every file response is cut off after so many bytes.
  size_t longest_range = SIZE_MAX;
  size_t gather = 0;  ///< File responses wait until so many requests for files are in.

  TestHub() {
    start(hub_, false);
    start(cdn_, true);
  }

  ~TestHub() {
    for (Server* server : {&hub_, &cdn_}) {
      server->http.stop();
      server->thread.join();
    }
  }

  std::string url() const { return hub_.url; }

  HubSettings settings() const {
    return {.endpoint = url(), .token = "hf_madeup", .cache = "/nonexistent", .backoff = std::chrono::milliseconds(1)};
  }

  void stop_gathering() {
    const std::lock_guard lock(mutex_);
    gather = 0;
    gathered_.notify_all();
  }

  std::vector<Seen> seen() {
    const std::lock_guard lock(mutex_);
    return seen_;
  }

 private:
  struct Server {
    httplib::Server http;
    std::thread thread;
    std::string url;
  };

  void start(Server& server, bool cdn) {
    server.http.new_task_queue = [] { return new httplib::ThreadPool(16); };
    server.http.set_keep_alive_max_count(1000).set_keep_alive_timeout(1).set_tcp_nodelay(true);
    server.http.Get(".*", [this, cdn](const httplib::Request& request, httplib::Response& response) {
      const_cast<httplib::Request&>(request).ranges.clear();  // Or the library would apply them for us.
      answer(cdn, request, response);
    });
    server.url = "http://127.0.0.1:" + std::to_string(server.http.bind_to_any_port("127.0.0.1"));
    server.thread = std::thread([&server] { server.http.listen_after_bind(); });
    while (!server.http.is_running()) std::this_thread::yield();
  }

  void answer(bool cdn, const httplib::Request& request, httplib::Response& response) {
    std::unique_lock lock(mutex_);
    const std::string range = request.get_header_value("Range"), &path = request.path;
    seen_.push_back({cdn, path, range, request.get_header_value("Authorization")});
    response.status = 200;
    if (!scripted.empty()) {
      response.status = scripted.front().status;
      response.headers = scripted.front().headers;
      scripted.pop_front();
      return;
    }
    if (path.starts_with("/api/models/acme/model/revision/")) {
      std::string siblings;
      for (const auto& file : files)
        siblings += (siblings.empty() ? "" : ",") + (R"({"rfilename":")" + file.first + "\"}");
      response.set_content(R"({"sha":")" + kCommit + R"(","siblings":[)" + siblings + "]}", "application/json");
      return;
    }
    const std::string prefix = cdn                           ? "/"
                               : path.starts_with("/plain/") ? "/plain/files/"
                                                             : "/acme/model/resolve/" + kCommit + "/";
    const std::string name = path.starts_with(prefix) ? path.substr(prefix.size()) : "";
    const std::string signature = std::to_string(key) + "_" + (range.empty() ? "any" : range.substr(6));
    const std::string given = request.get_param_value("signature");
    if (!files.contains(name)) {
      response.status = 404;
    } else if (redirect && !cdn) {
      response.set_redirect(cdn_.url + "/" + name + "?signature=" + signature);
    } else if (cdn && given != signature && (cdn_needs_bound_range || given != std::to_string(key) + "_any")) {
      response.status = 403;
    } else {
      ++waiting_;
      gathered_.notify_all();
      if (gathered_.wait_for(lock, std::chrono::seconds(5), [&] { return waiting_ >= gather; })) {
        send(files[name], range, response);
      } else {
        response.status = 400;
      }
    }
  }

  void send(const std::string& content, const std::string& range, httplib::Response& response) const {
    size_t begin = 0, end = content.size();
    if (!range.empty() && !ignore_ranges) {
      begin = std::stoull(range.substr(6));
      response.status = begin < end ? 206 : 416;
      if (begin >= end) return;
      end = std::min<size_t>(end, std::stoull(range.substr(range.find('-') + 1)) + 1);
      end = begin + std::min(end - begin, longest_range);
      response.set_header("Content-Range", "bytes " + std::to_string(begin) + "-" + std::to_string(end - 1) + "/" +
                                               std::to_string(content.size()));
    }
    response.set_header("ETag", "\"" + content.substr(0, 1) + "\"");
    const auto provide = [&content, begin, limit = drop_after](size_t offset, size_t length, httplib::DataSink& sink) {
      return offset < limit && sink.write(&content[begin + offset], std::min({length, limit - offset, size_t{65536}}));
    };
    response.set_content_provider(end - begin, "application/octet-stream", provide);
  }

  std::mutex mutex_;
  std::condition_variable gathered_;
  size_t waiting_ = 0;
  std::vector<Seen> seen_;
  Server hub_, cdn_;
};

}  // namespace lfm::testing
