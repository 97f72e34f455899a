#include "lib/hub/http.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "formats/ascii.h"
#include "lib/hub/libcurl.h"

namespace lfm {
namespace {

/// How much of a body may arrive before anyone asks for it. A usual safetensors header fits.
constexpr size_t kReadAhead = 256 << 10;

/// Moves as much as fits from the front of `from` to the front of `to`.
void pour(std::string_view& from, MutableBytes& to) {
  const size_t count = std::min(from.size(), to.size());
  if (count > 0) std::memcpy(to.data(), from.data(), count);
  from.remove_prefix(count);
  to = to.subspan(count);
}

CURLM* new_multi() {
  CURLM* multi = curl().multi_init();
  curl().multi_setopt(multi, CURLMOPT_MAXCONNECTS, 128L);
  return multi;
}

}  // namespace

/// What the caller's thread and the transfer thread share.
struct Exchange::State {
  explicit State(HttpClient& owner) : client(owner) {}

  static size_t on_header(char* data, size_t /*one*/, size_t size, State* self) {
    const std::string_view line = trimmed({data, size});
    const std::lock_guard lock(self->mutex);
    if (self->has_headers) return size;  // A trailer.
    if (line.starts_with("HTTP/")) {
      const std::string_view status = trimmed(line.substr(std::min(line.find(' '), line.size())));
      self->response = {};
      std::from_chars(status.data(), status.data() + status.size(), self->response.status);
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      self->response.headers[lowercase(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    } else if (line.empty() && self->response.status >= 200) {
      self->has_headers = true;
      self->client.answered_ = true;
      self->changed.notify_one();
    }
    return size;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, State* self) {
    const std::lock_guard lock(self->mutex);
    if (self->target.empty() && self->ahead.size() >= kReadAhead) {
      self->paused = true;
      return CURL_WRITEFUNC_PAUSE;
    }
    std::string_view chunk(data, size);
    const bool awaited = !self->target.empty();
    pour(chunk, self->target);
    self->ahead += chunk;
    self->received += size;
    self->client.bytes_ += size;
    if (awaited && self->target.empty()) self->changed.notify_one();
    return size;
  }

  void finish(CURLcode code) {
    const std::lock_guard lock(mutex);
    if (finished) return;
    finished = true;
    // libcurl's fixed phrase, not its detailed message, which may quote a signed URL.
    if (code != CURLE_OK) failure.cause = curl().easy_strerror(code);
    failure.certificate = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    changed.notify_one();
  }

  /// Waits for `ready` or the end, and fails the exchange if the server falls silent.
  void await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready) {
    const auto timeout = client.settings().timeout;
    for (uint64_t seen = received; !changed.wait_for(lock, timeout, [&] { return finished || ready(); });) {
      if (std::exchange(seen, received) != received) continue;
      finished = true;
      failure.cause = fmt::format("no answer for {:g} s", static_cast<double>(timeout.count()) / 1000);
    }
  }

  HttpClient& client;
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers{nullptr, curl().slist_free_all};
  CURL* easy = curl().easy_init();

  std::mutex mutex;
  std::condition_variable changed;
  Response response;
  MutableBytes target;  ///< The part of a waiting reader's buffer that is still empty.
  std::string ahead;
  size_t ahead_taken = 0;
  uint64_t received = 0;
  bool has_headers = false, paused = false, finished = false;
  Failure failure;
};

HttpClient::HttpClient(HubSettings settings)
    : settings_(std::move(settings)), multi_(new_multi()), thread_([this] { run(); }) {}

HttpClient::~HttpClient() {
  post([this] { stopping_ = true; });
  thread_.join();
  curl().multi_cleanup(multi_);
}

void HttpClient::post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  curl().multi_wakeup(multi_);
}

void HttpClient::run() {
  while (true) {
    std::vector<std::function<void()>> tasks;
    {
      const std::lock_guard lock(mutex_);
      tasks.swap(tasks_);
    }
    for (const auto& task : tasks) task();
    if (stopping_) return;
    int count = 0;
    curl().multi_perform(multi_, &count);
    while (const CURLMsg* message = curl().multi_info_read(multi_, &count)) {
      void* state = nullptr;
      curl().easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &state);
      static_cast<Exchange::State*>(state)->finish(message->data.result);
    }
    curl().multi_poll(multi_, nullptr, 0, 1000, nullptr);
  }
}

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Exchange::Exchange(HttpClient& client, const Url& url, const std::vector<std::string>& headers)
    : client_(client), state_(std::make_shared<State>(client)) {
  for (const std::string& header : headers) {
    state_->headers.reset(curl().slist_append(state_->headers.release(), header.c_str()));
  }
  const HubSettings& settings = client.settings();
  CURL* easy = state_->easy;
  curl().easy_setopt(easy, CURLOPT_URL, url.text.c_str());
  curl().easy_setopt(easy, CURLOPT_HTTPHEADER, state_->headers.get());
  curl().easy_setopt(easy, CURLOPT_USERAGENT, "lfmtool");
  curl().easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl().easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl().easy_setopt(easy, CURLOPT_BUFFERSIZE, 64L << 10);
  // Over TLS the handshake tells whether one connection can carry all requests; without it, waiting costs a round trip.
  curl().easy_setopt(easy, CURLOPT_PIPEWAIT, url.secure() ? 1L : 0L);
  if (!settings.ca_file.empty()) curl().easy_setopt(easy, CURLOPT_CAINFO, settings.ca_file.c_str());
  if (!settings.ca_folder.empty()) curl().easy_setopt(easy, CURLOPT_CAPATH, settings.ca_folder.c_str());
  curl().easy_setopt(easy, CURLOPT_PRIVATE, state_.get());
  curl().easy_setopt(easy, CURLOPT_HEADERDATA, state_.get());
  curl().easy_setopt(easy, CURLOPT_HEADERFUNCTION, &State::on_header);
  curl().easy_setopt(easy, CURLOPT_WRITEDATA, state_.get());
  curl().easy_setopt(easy, CURLOPT_WRITEFUNCTION, &State::on_body);

  ++client.requests_;
  client.post([state = state_] { curl().multi_add_handle(state->client.multi_, state->easy); });
  std::unique_lock lock(state_->mutex);
  state_->await(lock, [this] { return state_->has_headers; });
  if (state_->has_headers) response_ = state_->response;
}

Exchange::~Exchange() {
  client_.post([state = state_] {
    curl().multi_remove_handle(state->client.multi_, state->easy);
    curl().easy_cleanup(state->easy);
  });
}

size_t Exchange::read(MutableBytes out) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  MutableBytes rest = out;
  std::string_view ahead = std::string_view(state.ahead).substr(state.ahead_taken);
  pour(ahead, rest);
  state.ahead_taken = state.ahead.size() - ahead.size();
  if (ahead.empty()) {
    state.ahead.clear();
    state.ahead_taken = 0;
  }
  if (rest.empty() || state.finished) return out.size() - rest.size();

  state.target = rest;
  if (std::exchange(state.paused, false)) {
    client_.post([shared = state_] { curl().easy_pause(shared->easy, CURLPAUSE_CONT); });
  }
  state.await(lock, [&] { return state.target.empty(); });
  return out.size() - std::exchange(state.target, {}).size();
}

Exchange::Failure Exchange::failure() const {
  const std::lock_guard lock(state_->mutex);
  return state_->failure;
}

}  // namespace lfm
