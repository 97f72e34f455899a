// The built-in text and conversations that models are tried on.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/json.h"
#include "lib/text/chat.h"

namespace lfm {

/// Prose, code and several languages.
std::string_view built_in_text();
std::vector<ChatMessage> built_in_chat();

/// Short texts on which tokenizers that are nearly alike differ.
std::vector<std::string> tokenizer_probes();

/// By name, objects with `messages` and perhaps `tools`, `variables` and `add_generation_prompt`.
Json chat_probes();

}  // namespace lfm
