// GGUF values from the text that a user types.
#pragma once

#include <string>

#include "formats/gguf_metadata.h"

namespace lfm {

/// Reads KEY=VALUE or KEY:TYPE=VALUE. Without TYPE, a key keeps the type that it has in `metadata`, and a new one gets
/// the type that llama.cpp expects or else the one that VALUE looks like. Arrays are written as JSON. A token id may be
/// given as the token's text.
GgufMetadata::Entry parse_assignment(const std::string& assignment, const GgufMetadata& metadata);

}  // namespace lfm
