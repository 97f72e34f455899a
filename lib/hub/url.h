// http(s) URLs, and the few operations on text that go with them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lfm {

struct Url {
  std::string text;    ///< Whole. May hold a password or a signature, so it never goes into a message.
  std::string origin;  ///< "https://host", with the port unless it is the scheme's own.
  std::string path;    ///< Percent-encoded.

  /// Nothing unless `text` is a valid http or https URL.
  static std::optional<Url> parse(const std::string& text);

  /// Where `reference`, absolute or relative, leads from here.
  std::optional<Url> follow(const std::string& reference) const;
  /// The file `name` in the same folder, with the same credentials and query.
  Url sibling(std::string_view name) const;

  bool secure() const { return origin.starts_with("https:"); }
  std::string display() const { return origin + path; }
};

/// Slashes stay only if `keep_slashes`.
std::string percent_encoded(std::string_view text, bool keep_slashes);
std::string percent_decoded(std::string_view text);

std::string_view trimmed(std::string_view text);

}  // namespace lfm
