// Turns a conversation into a prompt with the model's own template, as transformers' `apply_chat_template` does.
#pragma once

#include <span>
#include <string>

#include "formats/json.h"
#include "lib/text/vocabulary.h"

namespace lfm {

struct ChatMessage {
  std::string role;
  std::string content;
};

struct ChatOptions {
  bool add_generation_prompt = true;
  /// An array of tool schemas.
  const Json* tools = nullptr;
  /// An object of further template variables, such as `enable_thinking`.
  const Json* variables = nullptr;
};

/// The text holds BOS where the model wants one: tokenize it with `Tokenizer::encode_plain`.
/// Throws if the model has no template, or if the template refuses the conversation.
std::string render_chat(const Vocabulary& vocabulary, const Json& messages, const ChatOptions& options = {});
std::string render_chat(const Vocabulary& vocabulary, std::span<const ChatMessage> messages,
                        const ChatOptions& options = {});

}  // namespace lfm
