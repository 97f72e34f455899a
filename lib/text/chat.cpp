#include "lib/text/chat.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "formats/error.h"
#include "formats/limits.h"
#include "lib/text/jinja/interpreter.h"
#include "lib/text/unicode.h"

namespace lfm {
namespace {

using jinja::Value;

Value to_value(const Json& json, int depth = 0) {
  if (depth > limits::kTemplateNesting) jinja::fail("a value is nested too deeply");
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX)
    jinja::unsupported("an integer of more than 64 bits");
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_string()) {
    const auto& text = json.get_ref<const std::string&>();
    if (unicode::find_invalid(text) == std::string::npos) return text;
    throw Error("input text", "a message is not UTF-8", "Save the text as UTF-8");
  }
  if (json.is_array()) {
    jinja::Items items;
    for (const Json& item : json) items.push_back(to_value(item, depth + 1));
    return items;
  }
  if (!json.is_object()) return Value::none();
  jinja::Entries entries;
  for (const auto& item : json.items()) entries.emplace_back(item.key(), to_value(item.value(), depth + 1));
  return entries;
}

const std::string& template_for(const Vocabulary& vocabulary, const ChatOptions& options) {
  const auto for_tools = vocabulary.named_templates.find("tool_use");
  if (options.tools != nullptr && !options.tools->is_null() && for_tools != vocabulary.named_templates.end()) {
    return for_tools->second;
  }
  if (vocabulary.chat_template.empty()) {
    throw Error(vocabulary.where, "the model has no chat template", "Use --raw, or add a chat_template.jinja");
  }
  return vocabulary.chat_template;
}

jinja::Entries variables_for(const Vocabulary& vocabulary, const Json& messages, const ChatOptions& options) {
  jinja::Entries variables = {{"messages", to_value(messages)},
                              {"tools", options.tools != nullptr ? to_value(*options.tools) : Value::none()},
                              {"documents", Value::none()},
                              {"add_generation_prompt", options.add_generation_prompt}};
  for (const auto& [name, id] : {std::pair{"bos_token", vocabulary.bos},
                                 {"eos_token", vocabulary.eos},
                                 {"pad_token", vocabulary.pad},
                                 {"unk_token", vocabulary.unk}}) {
    if (id) variables.emplace_back(name, vocabulary.tokens.at(*id));
  }
  if (options.variables != nullptr) {
    for (const auto& item : options.variables->items()) jinja::assign(variables, item.key(), to_value(item.value()));
  }
  return variables;
}

}  // namespace

std::string render_chat(const Vocabulary& vocabulary, const Json& messages, const ChatOptions& options) {
  try {
    return jinja::render(template_for(vocabulary, options), variables_for(vocabulary, messages, options));
  } catch (const jinja::Refusal& refusal) {
    throw Error(vocabulary.where, fmt::format("the chat template refuses the conversation: \"{}\"", refusal.what()),
                "Change the messages as it asks");
  } catch (const jinja::Failure& failure) {
    const std::string place = failure.line > 0 ? fmt::format(" at line {}", failure.line) : "";
    throw Error(vocabulary.where, fmt::format("the chat template fails{}: {}", place, failure.what()),
                "Mend the template, or use --raw with a prompt that is formatted already");
  }
}

std::string render_chat(const Vocabulary& vocabulary, std::span<const ChatMessage> messages,
                        const ChatOptions& options) {
  Json list = Json::array();
  for (const ChatMessage& message : messages) list.push_back({{"role", message.role}, {"content", message.content}});
  return render_chat(vocabulary, list, options);
}

}  // namespace lfm
