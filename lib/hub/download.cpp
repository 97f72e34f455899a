#include "lib/hub/download.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <thread>
#include <vector>

#include "formats/limits.h"

namespace lfm {
namespace {

constexpr int kRedirects = 20;
constexpr int kRetries = 6;

/// The number that follows the first `marker` in `text`.
std::optional<uint64_t> number_after(std::string_view text, std::string_view marker) {
  const size_t at = text.find(marker);
  uint64_t value = 0;
  if (at == std::string_view::npos) return std::nullopt;
  if (std::from_chars(text.data() + at + marker.size(), text.data() + text.size(), value).ec != std::errc()) {
    return std::nullopt;
  }
  return value;
}

bool is_redirect(int status) {
  return status == 301 || status == 302 || status == 303 || status == 307 || status == 308;
}

bool is_passing(int status) {
  return status == 0 || status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

/// Seconds that the server asks us to wait, if it does.
std::optional<uint64_t> requested_wait(const Response& response) {
  const std::string limit = response.header("ratelimit");
  if (response.status == 429 && number_after(limit, ";r=") == 0) return number_after(limit, ";t=");
  return number_after(response.header("retry-after"), "");
}

/// Reads a short body to its end, which leaves the connection fit for the next request.
void drain(Exchange& exchange) {
  std::array<std::byte, 8192> sink{};
  exchange.read(sink);
}

}  // namespace

std::optional<uint64_t> Resource::size() const {
  const std::lock_guard lock(mutex_);
  return size_;
}

std::string Resource::version() const {
  const std::lock_guard lock(mutex_);
  return version_;
}

Download::Download(Resource& resource, uint64_t begin, uint64_t end)
    : resource_(resource), position_(begin), end_(end) {
  connect();
}

void Download::connect() {
  while (!attempt()) {
  }
}

bool Download::attempt() {
  using Route = Resource::Route;
  HttpClient& client = *resource_.client_;
  const std::string& token = client.settings().token;
  std::unique_lock lock(resource_.mutex_);
  const bool reused = resource_.signed_url_.has_value();
  const bool signing = !reused && resource_.route_ == Route::kSignOnce;
  Url url = resource_.signed_url_.value_or(resource_.url_);
  lock.unlock();

  bool at_home = false;
  for (int hop = 0;; ++hop) {
    at_home = url.origin == resource_.url_.origin;
    std::vector<std::string> headers{"Accept-Encoding: identity"};
    if (at_home && resource_.on_hub_ && !token.empty()) headers.push_back("Authorization: Bearer " + token);
    if ((position_ > 0 || end_ != kWhole) && !(signing && at_home)) {
      headers.push_back(fmt::format("Range: bytes={}-{}", position_, end_ == kWhole ? "" : std::to_string(end_ - 1)));
    }
    exchange_.emplace(client, url, headers);
    if (!is_redirect(exchange_->response().status)) break;
    drain(*exchange_);
    std::optional<Url> next = url.follow(exchange_->response().header("location"));
    if (!next || hop == kRedirects || (url.secure() && !next->secure())) {
      throw Outage(resource_.name_,
                   hop == kRedirects ? "the server redirects in a loop"
                                     : "the server redirects to an address that is not valid or not secure",
                   "Check the URL, or HF_ENDPOINT");
    }
    url = std::move(*next);
  }

  const Response& response = exchange_->response();
  const bool empty_file = response.status == 416 && position_ == 0;
  const bool served = response.status == 200 || response.status == 206 || empty_file;
  const bool refused = !served && !is_passing(response.status);
  lock.lock();
  if (reused && refused) {  // It has expired.
    resource_.signed_url_.reset();
    return false;
  }
  if (signing && (at_home ? served : refused)) {
    resource_.route_ = Route::kSignAlways;
    return false;
  }
  if (served && !at_home && signing) resource_.signed_url_ = url;
  if (served && !at_home && resource_.route_ == Route::kDirect) resource_.route_ = Route::kSignOnce;
  lock.unlock();

  if (served) {
    accept(url);
    return true;
  }
  if (refused) {
    if (!at_home && failures_++ == 0) return false;  // A fresh signature may do better.
    const Refusal refusal = explain_refusal(resource_.name_, response, at_home && resource_.on_hub_, token);
    // The Hub has listed the file, so it is only out of reach. Elsewhere a refusal is the sign of a missing file.
    if (resource_.on_hub_) throw Outage(refusal.where(), refusal.cause(), refusal.fix());
    throw Refusal(refusal);
  }
  const Exchange::Failure failure = exchange_->failure();
  if (response.status != 0) drain(*exchange_);
  back_off(failure, response);
  return false;
}

void Download::accept(const Url& from) {
  const Response& response = exchange_->response();
  const std::string& name = resource_.name_;
  if (const std::string encoding = response.header("content-encoding"); !encoding.empty() && encoding != "identity") {
    throw Outage(name, "the server compresses the file although asked not to", "Download it and pass its path");
  }
  web_page_ = response.header("content-type").starts_with("text/html");

  std::optional<uint64_t> size = 0;
  body_end_ = 0;
  if (response.status == 206) {
    const std::string range = response.header("content-range");
    const std::optional<uint64_t> last = number_after(range, "-");
    size = number_after(range, "/");
    if (number_after(range, "bytes ") != position_ || !last || !size || *last < position_ || *last >= *size) {
      throw Outage(name, "the server answers with another range than was asked for", "Download it and pass its path");
    }
    body_end_ = *last + 1;
  } else if (response.status == 200) {
    size = number_after(response.header("content-length"), "");
    body_end_ = size.value_or(kWhole);
  }

  std::string version = response.header("etag");
  if (version.starts_with("W/")) version.erase(0, 2);
  if (version.empty()) version = response.header("last-modified");
  {
    const std::lock_guard lock(resource_.mutex_);
    const bool comparable = !version.empty() && from.origin == resource_.version_origin_;
    if ((size && resource_.size_ && size != resource_.size_) || (comparable && version != resource_.version_)) {
      throw Outage(name, "the file changed on the server while it was being read", "Run the command again");
    }
    if (size) resource_.size_ = size;
    if (!version.empty()) resource_.version_ = version, resource_.version_origin_ = from.origin;
  }

  if (response.status == 200) {
    if (position_ > limits::kUnrangedBytes || (position_ > 0 && !range_ignored_ && end_ != kWhole)) {
      throw Outage(name, "the server ignores range requests", "Download the file and pass its path");
    }
    range_ignored_ = true;
    end_ = kWhole;
    std::vector<std::byte> skipped(position_);  // Should this fall short, the next read fails and tries again.
    exchange_->read(skipped);
  }
  if (size) end_ = std::min(end_, *size);
}

void Download::back_off(const Exchange::Failure& failure, const Response& response) {
  const HttpClient& client = *resource_.client_;
  const std::string& name = resource_.name_;
  if (failure.certificate) {
    throw Outage(name, "the server's certificate cannot be verified",
                 "If a proxy or mirror has its own authority, name its certificate in SSL_CERT_FILE");
  }
  // Patience is for a job under way: someone who is offline or misspelt the host should hear so at once.
  if (!client.answered() && failures_ >= 1) {
    throw Unreachable(name, fmt::format("cannot reach {} ({})", resource_.url_.origin, failure.cause),
                      resource_.on_hub_ ? "Check the network, the proxy settings and HF_ENDPOINT"
                                        : "Check the URL, the network and the proxy settings");
  }
  const std::optional<uint64_t> seconds = requested_wait(response);
  const uint64_t longest_wait = position_ > 0 ? 360 : 60;  // The Hub's window is five minutes.
  if (failures_ >= kRetries || seconds > longest_wait) {
    const std::string later = seconds ? fmt::format("Try again in {} s", *seconds) : "Try again later";
    if (response.status == 429) {
      throw Outage(
          name, "the server's rate limit is used up",
          later + (resource_.on_hub_ && client.settings().token.empty() ? ", or set HF_TOKEN to raise it" : ""));
    }
    throw Outage(name,
                 response.status == 0 ? fmt::format("the connection keeps failing ({})", failure.cause)
                                      : fmt::format("the server keeps failing with HTTP {}", response.status),
                 later);
  }
  std::this_thread::sleep_for(std::chrono::seconds(seconds.value_or(0)) + client.settings().backoff * (1 << failures_));
  ++failures_;
}

size_t Download::read(MutableBytes out) {
  size_t filled = 0;
  while (filled < out.size() && position_ < end_) {
    if (!exchange_ || position_ >= body_end_) connect();  // A server may send less of a range than was asked for.
    const size_t wanted = std::min<uint64_t>(out.size() - filled, std::min(end_, body_end_) - position_);
    const size_t count = exchange_->read(out.subspan(filled, wanted));
    filled += count;
    position_ += count;
    if (count > 0) failures_ = 0;
    if (count == wanted) continue;
    Exchange::Failure failure = exchange_->failure();
    exchange_.reset();
    if (failure.cause.empty() && body_end_ == kWhole) {
      end_ = position_;
    } else if (count == 0) {
      if (failure.cause.empty()) failure.cause = "the body is cut short";
      back_off(failure, {});
    }
  }
  return filled;
}

std::optional<std::string> Download::read_rest(uint64_t limit) {
  constexpr size_t kStep = 256 << 10;
  std::string content;
  for (size_t count = kStep; count == kStep;) {
    const size_t old = content.size();
    content.resize(old + kStep);
    count = read(std::as_writable_bytes(std::span(content)).subspan(old));
    content.resize(old + count);
    if (content.size() > limit) return std::nullopt;
  }
  return content;
}

Refusal explain_refusal(const std::string& name, const Response& response, bool on_hub, const std::string& token) {
  const int status = response.status;
  if (!on_hub) {
    if (status == 404 || status == 410) return {name, "the server has no such file", "Check the URL"};
    return {name, fmt::format("the server refuses the request with HTTP {}", status),
            status == 401 || status == 403 ? "Check that the URL is public and has not expired" : "Check the URL"};
  }

  const std::string code = response.header("x-error-code");
  std::string message = response.header("x-error-message");
  const std::string sign_in = "set HF_TOKEN or run `hf auth login`";
  if (code == "GatedRepo") {
    if (status == 401) return {name, "the repository is gated", "Accept its terms on its Hub page, then " + sign_in};
    return {name, "the repository is gated, and your account has no access yet", "Ask for access on its Hub page"};
  }
  if (code == "RevisionNotFound")
    return {name, "the repository has no such revision", "Check the branch, tag or commit"};
  if (code == "EntryNotFound") return {name, "the repository has no such file", "Check the path"};
  if (status == 401 && !token.empty() && (message.starts_with("Invalid credentials") || code.empty())) {
    return {name, "the Hub does not accept the token", "Make a new token, then " + sign_in};
  }
  if (code == "RepoNotFound" || status == 401 || status == 404) {
    if (code.empty() && name.contains('@')) {  // Mirrors give no code.
      return {name, "the Hub has no such repository or revision", "Check the name, and the branch, tag or commit"};
    }
    // The Hub answers alike for both, so as not to reveal which private repositories exist.
    if (token.empty()) {
      return {name, "not found on the Hub: the name is misspelt, or the repository is private",
              "Check the spelling; for a private repository, " + sign_in};
    }
    return {name, "not found on the Hub: the name is misspelt, or the repository is private to another account",
            "Check the spelling, and that the token may read the repository"};
  }
  if (message.starts_with("Access to this resource is disabled")) {
    return {name, "the repository has been disabled", "Use another copy of the model"};
  }
  if (const std::string id = response.header("x-request-id"); !id.empty()) message += " (request " + id + ")";
  if (!token.empty() && message.contains(token)) message.clear();
  return {name,
          fmt::format("the Hub refuses the request with HTTP {}{}{}", status, message.empty() ? "" : ": ", message),
          status == 403 ? "Use a token that may read this repository" : "Check the name and HF_ENDPOINT"};
}

}  // namespace lfm
