// Large JSON documents, such as headers and tokenizers, go through simdjson. Only sources include this.
#pragma once

#include <simdjson.h>

#include <new>
#include <string_view>

namespace lfm {

/// What is wrong with the document, without a full stop. A lack of memory is no fault of the file, and is thrown as
/// such.
inline std::string_view fault_of(const simdjson::simdjson_error& error) {
  if (error.error() == simdjson::MEMALLOC) throw std::bad_alloc();
  const std::string_view text = error.what();
  return text.ends_with('.') ? text.substr(0, text.size() - 1) : text;
}

}  // namespace lfm
