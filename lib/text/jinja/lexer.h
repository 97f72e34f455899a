// Cuts a template into tokens, with Jinja's white space control as transformers sets it (trim_blocks, lstrip_blocks).
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lfm::jinja {

struct Token {
  enum class Type { kText, kName, kString, kNumber, kSymbol, kEnd };

  Type type;
  /// A string's escapes are resolved. The delimiters `{{ }} {% %}` are symbols.
  std::string text;
  int line;
};

/// The last token is of type `kEnd`.
std::vector<Token> lex(std::string_view source);

}  // namespace lfm::jinja
