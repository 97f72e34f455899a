// The checks of a model's tokenizer and chat template.
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/ascii.h"
#include "lib/check/check.h"
#include "lib/model/vision.h"
#include "lib/text/chat.h"
#include "lib/text/sentence_piece.h"

namespace lfm {
namespace {

const std::string kKeyPrefix = "tokenizer.ggml.";

bool is_gguf(const Checked& checked) { return checked.checkpoint.container == Container::Gguf; }

std::string show(const Vocabulary& vocabulary, TokenId id) {
  return fmt::format("{} ({})", dump_json(vocabulary.tokens[id]), id);
}

bool looks_special(std::string_view token) {
  return token.size() > 4 && ((token.starts_with("<|") && token.ends_with("|>")) || token.ends_with("_of_turn>"));
}

void check_rows(Checked& checked, const Vocabulary& vocabulary) {
  const std::vector<Tensor>& tensors = checked.checkpoint.tensors;
  const auto embedding = std::ranges::find_if(tensors, [](const Tensor& tensor) {
    return tensor.name.ends_with("embed_tokens.weight") || tensor.name == "token_embd.weight";
  });
  if (!checked.model && embedding == tensors.end()) return;
  const int64_t rows = checked.model ? checked.model->settings.vocabulary : embedding->rows();
  if (std::ssize(vocabulary.tokens) <= rows) return;
  checked.vocabulary.findings.add(
      "too-many-tokens", Severity::Error, vocabulary.where,
      fmt::format("the tokenizer has {} tokens but the embedding has {} rows, so {} has none", vocabulary.tokens.size(),
                  rows, show(vocabulary, static_cast<TokenId>(rows))),
      "Call resize_token_embeddings before saving the model, or remove the extra tokens");
}

void check_image_tokens(Checked& checked, const Vision& vision) {
  Findings& findings = checked.vocabulary.findings;
  const Tokenizer& tokenizer = *checked.tokenizer;
  if (!findings.attempt("image-token", [&] { image_token_of(vision, tokenizer.vocabulary()); })) return;
  const ImageSettings& image = vision.settings.image;
  const int64_t tiles = image.splits && image.max_tiles > 1 ? image.max_tiles : 0;
  for (int64_t across = 1; across <= std::max<int64_t>(tiles, 1); ++across) {
    const Tiling tiling{{across, tiles / across},
                        image.thumbnail || tiles == 0 ? std::optional(Extent()) : std::nullopt};
    for (const std::string& marker : markers_of(vision, tiling)) {
      const auto is_special = [&](TokenId id) { return is_added(tokenizer.vocabulary().types[id]); };
      if (std::ranges::all_of(tokenizer.encode_plain(marker), is_special)) continue;
      return findings.add("image-markers", Severity::Warning, tokenizer.vocabulary().where,
                          fmt::format("{} is not made of special tokens, so an image gets it in pieces", marker),
                          "Use the tokenizer and the processor's config that belong to this model");
    }
  }
}

/// A marker that is stored as an ordinary token is spelt out in pieces when a prompt holds it.
void check_special_types(Checked& checked, const Vocabulary& vocabulary) {
  std::vector<TokenId> named = vocabulary.stop_ids;
  if (vocabulary.bos) named.push_back(*vocabulary.bos);
  std::vector<int64_t> types;
  if (is_gguf(checked)) types = checked.checkpoint.metadata.integers(kKeyPrefix + "token_type").value_or(types);
  bool mended = false;
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (is_added(vocabulary.types[id])) continue;
    const std::string& token = vocabulary.tokens[id];
    const bool is_named = std::ranges::contains(named, id);
    if (looks_special(token) && (is_named || vocabulary.chat_template.contains(token))) {
      checked.vocabulary.findings.add(
          "special-token-type", Severity::Error, vocabulary.where,
          fmt::format("{} is not marked as a special token, so prompts get it in pieces", show(vocabulary, id)),
          is_gguf(checked) ? "Run `lfmtool edit --fix`" : "List it under added_tokens in tokenizer.json");
      if (types.empty()) continue;
      types[id] = static_cast<int64_t>(TokenType::kControl);
      mended = true;
    } else if (is_named) {
      checked.vocabulary.findings.add(
          "special-token-id", Severity::Warning, vocabulary.where,
          fmt::format("the ordinary token {} serves as {}", show(vocabulary, id), id == vocabulary.bos ? "BOS" : "EOS"),
          "Give the id of the model's own special token");
    }
  }
  if (mended)
    checked.repairs.push_back({kKeyPrefix + "token_type", GgufArray(std::vector<int32_t>(types.begin(), types.end()))});
}

void check_special_ids(Checked& checked, const Vocabulary& vocabulary) {
  Findings& findings = checked.vocabulary.findings;
  for (const std::string& note : vocabulary.notes) {
    const bool about_template = note.contains("chat templates");
    (about_template ? checked.chat.findings : findings)
        .add(about_template ? "conflicting-templates" : "tokenizer-settings", Severity::Warning, vocabulary.where, note,
             about_template ? "Delete the stale one" : "Correct the setting that is wrong");
  }
  if (vocabulary.stop_ids.empty()) {
    findings.add("no-eos", Severity::Error, vocabulary.where, "there is no usable EOS token, so generation never stops",
                 "Name the model's EOS token");
  }
  if (vocabulary.add_bos && !vocabulary.bos) {
    findings.add("no-bos", Severity::Error, vocabulary.where,
                 "prompts are to start with BOS, but there is no such token", "Name the model's BOS token");
  }
  for (const auto& [role, id] : {std::pair{"padding", vocabulary.pad}, {"unknown", vocabulary.unk}}) {
    const std::string key = kKeyPrefix + role + "_token_id";
    if (!id && checked.checkpoint.metadata.find(key) != nullptr) checked.repairs.push_back({key, std::nullopt});
  }
}

void check_round_trip(Checked& checked, const Tokenizer& tokenizer) {
  const std::string text = "Plain words, 12345,  naïve café\n\tПривет 你好，世界 こんにちは 안녕 مرحبا 🙂🚀";
  const std::string back = tokenizer.decode(tokenizer.encode_plain(text));
  if (back == text) return;
  checked.vocabulary.findings.add("round-trip", Severity::Error, tokenizer.vocabulary().where,
                                  "encoding and decoding changes a text, which comes back as " + dump_json(back),
                                  "Restore the tokenizer's single-byte tokens from the original model");
}

void check_space_prefix(Checked& checked, const Vocabulary& vocabulary) {
  const bool otherwise = is_metaspace(vocabulary.spelling) || !vocabulary.added_rules.empty();
  if (!vocabulary.is_sentence_piece() || !adds_space(vocabulary.spelling) || !otherwise) return;
  checked.vocabulary.findings.add(
      "space-prefix", Severity::Note, vocabulary.where,
      "llama.cpp puts a space before every text and after every special token, and this tokenizer does not always",
      "Expect other ids from llama.cpp in those places; GGUF has no key for this");
}

void report_no_template(Checked& checked, const Vocabulary& vocabulary) {
  const std::string name =
      lowercase(checked.checkpoint.location.name + checked.checkpoint.metadata.string("general.name").value_or(""));
  const std::string eos = vocabulary.eos ? vocabulary.tokens[*vocabulary.eos] : "";
  const bool chats =
      !name.contains("base") && (name.contains("instruct") || eos == "<|im_end|>" || eos == "<|eot_id|>");
  checked.chat.findings.add(
      "no-template", chats ? Severity::Warning : Severity::Note, vocabulary.where,
      chats ? "there is no chat template, although the name or the EOS token is that of a chat model"
            : "there is no chat template, as is usual for a base model",
      is_gguf(checked) ? "To chat with it, add one with `lfmtool edit --chat-template`"
                       : "To chat with it, put the original chat_template.jinja beside the weights");
}

void check_turn_end(Checked& checked, const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const std::string answer = "Paris.";
  const std::vector<ChatMessage> chat = {{"user", "Which city?"}, {"assistant", answer}};
  const std::string text = render_chat(vocabulary, chat, {.add_generation_prompt = false});
  const size_t at = text.rfind(answer);
  if (at == std::string::npos) {
    return checked.chat.findings.add("template-drops-text", Severity::Error, vocabulary.where,
                                     "the chat template leaves out the assistant's turns", "Restore the original one");
  }
  const std::vector<TokenId> after = tokenizer.encode_plain(text.substr(at + answer.size()));
  const auto end = std::ranges::find_if(after, [&](TokenId id) { return is_added(vocabulary.types[id]); });
  if (end == after.end() || std::ranges::any_of(after, [&](TokenId id) { return tokenizer.is_stop(id); })) return;
  checked.chat.findings.add(
      "turn-does-not-stop", Severity::Error, vocabulary.where,
      fmt::format("the template ends a turn with {}, which is no EOS token and so does not stop generation",
                  show(vocabulary, *end)),
      is_gguf(checked) ? "Run `lfmtool edit --fix`"
                       : fmt::format("Add {} to eos_token_id in generation_config.json", *end));
  // A special EOS may rightly end documents, and a template may print it, so it stays.
  const bool keep_eos =
      vocabulary.eos && is_added(vocabulary.types[*vocabulary.eos]) && vocabulary.eos != vocabulary.bos;
  if (is_gguf(checked))
    checked.repairs.push_back({kKeyPrefix + (keep_eos ? "eot" : "eos") + "_token_id", static_cast<uint32_t>(*end)});
}

void check_bos_count(Checked& checked, const Tokenizer& tokenizer, const std::string& prompt) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const std::vector<TokenId> ids = tokenizer.encode_plain(prompt);
  const auto count = std::ranges::find_if(ids, [&](TokenId id) { return id != vocabulary.bos; }) - ids.begin();
  Findings& findings = checked.chat.findings;
  if (count > 1) {
    findings.add("bos-count", Severity::Warning, vocabulary.where,
                 fmt::format("a chat prompt starts with {} BOS tokens", count), "Make the template write only one");
  } else if (count == 0 && vocabulary.add_bos) {
    findings.add("bos-count", Severity::Warning, vocabulary.where,
                 "a chat prompt gets no BOS token from the template, although plain text gets one",
                 "Start the template with {{ bos_token }} if the model was trained with it");
  } else if (count == 1 && !vocabulary.add_bos && vocabulary.chat_template.contains("bos_token")) {
    findings.add("bos-count", Severity::Note, vocabulary.where,
                 "a chat prompt gets one BOS token, from the template, and plain text gets none",
                 "Write BOS yourself in a raw prompt");
  }
}

}  // namespace

void check_vocabulary(Checked& checked, bool portability) {
  const FileSet& files = *checked.checkpoint.location.files;
  if (checked.checkpoint.container == Container::Safetensors && !files.contains("tokenizer.json") &&
      (files.contains("tokenizer.model") || files.contains("vocab.json"))) {
    checked.vocabulary.skipped = "only tokenizer.json is read, and this model has its tokenizer in another form";
    return;
  }
  try {
    checked.tokenizer.emplace(load_vocabulary(checked.checkpoint));
  } catch (const Error& error) {
    if (!error.cause().contains("not supported")) throw;
    checked.vocabulary.skipped = error.cause();
    if (error.cause().contains("pre-tokenizer"))
      checked.vocabulary.findings.add("unknown-split", Severity::Warning, error.where(), error.cause(), error.fix());
    return;
  }
  const Vocabulary& vocabulary = checked.tokenizer->vocabulary();
  check_rows(checked, vocabulary);
  check_special_ids(checked, vocabulary);
  check_special_types(checked, vocabulary);
  check_round_trip(checked, *checked.tokenizer);
  if (checked.model && checked.model->vision) check_image_tokens(checked, *checked.model->vision);
  if (portability) check_space_prefix(checked, vocabulary);
  if (!portability || is_gguf(checked) || (checked.model && checked.model->family->gguf_architecture.empty())) return;
  try {
    GgufMetadata unused;
    write_vocabulary(vocabulary, std::ssize(vocabulary.tokens),
                     checked.model ? checked.model->family->gguf_architecture : "", unused);
  } catch (const Error& error) {
    checked.vocabulary.findings.add("unknown-split", Severity::Warning, error.where(), error.cause(), error.fix());
  }
}

void check_chat(Checked& checked) {
  if (!checked.tokenizer) {
    checked.chat.skipped = "the tokenizer cannot be loaded";
    return;
  }
  const Tokenizer& tokenizer = *checked.tokenizer;
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  Findings& findings = checked.chat.findings;
  if (vocabulary.chat_template.empty()) {
    checked.chat.skipped = "there is no chat template";
    return report_no_template(checked, vocabulary);
  }
  const std::vector<ChatMessage> chat = {{"user", "Which city?"}};
  std::string prompt;
  if (!findings.attempt("template-fails", [&] { prompt = render_chat(vocabulary, chat); })) return;
  if (!prompt.contains(chat.front().content)) {
    return findings.add("template-drops-text", Severity::Error, vocabulary.where,
                        "the chat template leaves out the user's message", "Restore the original one");
  }
  check_bos_count(checked, tokenizer, prompt);
  findings.attempt("template-fails", [&] { check_turn_end(checked, tokenizer); });
  if (prompt.substr(0, prompt.find_last_not_of(" \n") + 1).ends_with("<think>")) {
    findings.add("open-think", Severity::Note, vocabulary.where,
                 "a chat prompt ends inside <think>, so replies start with reasoning and no opening tag",
                 "Allow enough tokens, and treat everything before </think> as reasoning");
  }
}

}  // namespace lfm
