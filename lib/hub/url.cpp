#include "lib/hub/url.h"

#include <fmt/core.h>

#include <cctype>
#include <charconv>
#include <memory>

#include "formats/ascii.h"
#include "lib/hub/libcurl.h"

namespace lfm {
namespace {

class Parser {
 public:
  bool set(CURLUPart part, const std::string& value) {
    return curl().url_set(handle_.get(), part, value.c_str(), CURLU_ALLOW_SPACE) == CURLUE_OK;
  }

  std::optional<Url> url() const {
    const std::string scheme = get(CURLUPART_SCHEME), port = get(CURLUPART_PORT);
    if (scheme != "http" && scheme != "https") return std::nullopt;
    return Url{without_spaces(get(CURLUPART_URL)),
               scheme + "://" + lowercase(get(CURLUPART_HOST)) + (port.empty() ? "" : ":" + port),
               without_spaces(get(CURLUPART_PATH))};
  }

 private:
  static std::string without_spaces(std::string text) {
    for (size_t at = 0; (at = text.find(' ', at)) != std::string::npos;) text.replace(at, 1, "%20");
    return text;
  }

  std::string get(CURLUPart part) const {
    char* value = nullptr;
    if (curl().url_get(handle_.get(), part, &value, CURLU_NO_DEFAULT_PORT) != CURLUE_OK) return {};
    return std::unique_ptr<char, void (*)(void*)>(value, curl().free).get();
  }

  std::unique_ptr<CURLU, void (*)(CURLU*)> handle_{curl().url(), curl().url_cleanup};
};

}  // namespace

std::optional<Url> Url::parse(const std::string& text) {
  Parser parser;
  return parser.set(CURLUPART_URL, text) ? parser.url() : std::nullopt;
}

std::optional<Url> Url::follow(const std::string& reference) const {
  Parser parser;
  return parser.set(CURLUPART_URL, text) && parser.set(CURLUPART_URL, reference) ? parser.url() : std::nullopt;
}

Url Url::sibling(std::string_view name) const {
  Parser parser;
  parser.set(CURLUPART_URL, text);
  parser.set(CURLUPART_PATH, path.substr(0, path.rfind('/') + 1) + percent_encoded(name, true));
  return parser.url().value();
}

std::string percent_encoded(std::string_view text, bool keep_slashes) {
  std::string out;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || c == '-' || c == '_' || c == '.' || c == '~';
    out += plain || (keep_slashes && c == '/') ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return out;
}

std::string percent_decoded(std::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* at = text.data() + i;
    if (*at == '%' && i + 2 < text.size() && std::from_chars(at + 1, at + 3, byte, 16).ptr == at + 3) {
      out += static_cast<char>(byte);
      i += 2;
    } else {
      out += *at;
    }
  }
  return out;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n";
  const size_t first = text.find_first_not_of(kBlank);
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(kBlank) + 1 - first);
}

}  // namespace lfm
