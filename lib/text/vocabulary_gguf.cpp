// A vocabulary as GGUF keys, in both directions.
#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "formats/error.h"
#include "formats/gguf_metadata.h"
#include "formats/limits.h"
#include "lib/text/ranks.h"
#include "lib/text/sentence_piece.h"
#include "lib/text/splitter.h"
#include "lib/text/token_table.h"
#include "lib/text/tokenizer.h"

namespace lfm {
namespace {

const std::string kPrefix = "tokenizer.ggml.";
const std::string kTemplateKey = "tokenizer.chat_template";
const std::string kTemplateNamesKey = "tokenizer.chat_templates";
// What GGUF has no key for. Each is written only where the standard keys would lose it.
const std::string kNfcKey = "lfmtool.tokenizer.nfc";
const std::string kIgnoreMergesKey = "lfmtool.tokenizer.ignore_merges";
const std::string kMetaspaceKey = "lfmtool.tokenizer.metaspace";
const std::string kSplitWordsKey = "lfmtool.tokenizer.split_words";
const std::string kNormalizedKey = "lfmtool.tokenizer.normalized_token_ids";
const std::string kMoreStopsKey = "lfmtool.tokenizer.more_stop_token_ids";

const char* const kConvertAgain = "Convert the model again from its original files";

/// What a value of `tokenizer.ggml.pre` stands for.
struct Scheme {
  std::string_view name;
  std::vector<std::string_view> split;
  bool ignore_merges = false;
  bool add_bos = false;
  bool nfc = false;
};

/// Where several names mean the same, the first is the one written.
const std::vector<Scheme>& schemes() {
  using namespace split_patterns;
  static const std::vector<Scheme> table = {
      {.name = "llama-bpe", .split = {kLlama3}, .ignore_merges = true, .add_bos = true},
      {.name = "lfm2", .split = {kLlama3}, .ignore_merges = true, .add_bos = true},
      {.name = "llama3", .split = {kLlama3}, .ignore_merges = true, .add_bos = true},
      {.name = "llama-v3", .split = {kLlama3}, .ignore_merges = true, .add_bos = true},
      {.name = "smaug-bpe", .split = {kLlama3}},
      {.name = "dbrx", .split = {kLlama3}},
      {.name = "qwen2", .split = {kQwen2}, .nfc = true},
      {.name = "deepseek-r1-qwen", .split = {kQwen2}, .nfc = true},
      {.name = "qwen35", .split = {kQwen35}, .nfc = true},
      {.name = "gpt-2", .split = {kGpt2}},
      {.name = "olmo", .split = {kGpt2}, .nfc = true},
      {.name = "mpt", .split = {kGpt2}, .nfc = true},
      {.name = "smollm", .split = {kEachDigit, kGpt2}},
  };
  return table;
}

const Scheme& scheme_named(std::string_view name, const std::string& where) {
  const auto found = std::ranges::find(schemes(), name, &Scheme::name);
  if (found != schemes().end()) return *found;
  throw Error(where, fmt::format("the pre-tokenizer \"{}\" (tokenizer.ggml.pre) is not supported", name),
              "Use the model's original folder, whose tokenizer.json spells the pattern out");
}

void refuse_added_rules(const Vocabulary& vocabulary) {
  for (const auto& [id, rules] : vocabulary.added_rules) {
    if (!rules.lstrip && !rules.rstrip && !rules.single_word) continue;
    throw Error(vocabulary.where,
                fmt::format("the added token \"{}\" sets lstrip, rstrip or single_word, which llama.cpp would ignore",
                            vocabulary.tokens.at(id)),
                "Turn those off in tokenizer.json, or keep this model as safetensors");
  }
}

const Scheme& scheme_for(const Tokenizer& tokenizer, std::string_view architecture) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const auto splits_alike = [&](const Scheme& scheme) { return std::ranges::equal(scheme.split, vocabulary.split); };
  const std::string fix = "Keep this model as safetensors, or give it the tokenizer of its base model";
  const auto first = std::ranges::find_if(schemes(), splits_alike);
  if (first == schemes().end()) {
    throw Error(vocabulary.where, "the tokenizer's split pattern matches no GGUF pre-tokenizer that we know", fix);
  }
  const Scheme& lfm2 = scheme_named("lfm2", vocabulary.where);
  const Scheme& usual = architecture.starts_with("lfm2") && splits_alike(lfm2) ? lfm2 : *first;
  if (usual.ignore_merges == vocabulary.ignore_merges || !tokenizer.depends_on_ignore_merges()) return usual;
  for (const Scheme& scheme : schemes()) {
    if (splits_alike(scheme) && scheme.ignore_merges == vocabulary.ignore_merges) return scheme;
  }
  throw Error(vocabulary.where, "the tokenizer needs ignore_merges, which llama.cpp lacks for its split pattern", fix);
}

std::string template_key(std::string name) {
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return kTemplateKey + "." + name;
}

void write_tokens(const Vocabulary& vocabulary, int64_t rows, GgufMetadata& metadata) {
  std::vector<std::string> tokens = vocabulary.tokens;
  std::vector<int32_t> types(rows, static_cast<int32_t>(TokenType::kUnused));
  std::vector<std::string_view> taken;  // llama.cpp aborts on a repeated token.
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    types[id] = static_cast<int32_t>(vocabulary.types[id]);
    if (vocabulary.types[id] != TokenType::kUnused && tokens[id].starts_with("[PAD"))
      taken.push_back(vocabulary.tokens[id]);
  }
  std::ranges::sort(taken);
  while (std::ssize(tokens) < rows) tokens.push_back(placeholder_token(std::ssize(tokens)));
  for (int64_t id = 0; id < rows; ++id) {
    if (types[id] != static_cast<int32_t>(TokenType::kUnused)) continue;
    while (std::ranges::binary_search(taken, std::string_view(tokens[id]))) tokens[id] += '_';
  }
  metadata.set(kPrefix + "tokens", GgufArray(std::move(tokens)));
  metadata.set(kPrefix + "token_type", GgufArray(std::move(types)));
}

void write_special_ids(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  const auto write = [&](const char* role, std::optional<TokenId> id) {
    if (id) metadata.set(kPrefix + role + "_token_id", static_cast<uint32_t>(*id));
  };
  write("bos", vocabulary.bos);
  write("eos", vocabulary.eos);
  write("unknown", vocabulary.unk);
  write("padding", vocabulary.pad);
  std::vector<TokenId> stops = vocabulary.stop_ids;
  std::erase(stops, vocabulary.eos);
  for (const char* role : {"eot", "eom"}) {
    if (stops.empty()) break;
    write(role, stops.front());
    stops.erase(stops.begin());
  }
  if (!stops.empty()) metadata.set(kMoreStopsKey, GgufArray(std::move(stops)));
  metadata.set(kPrefix + "add_bos_token", vocabulary.add_bos);
  metadata.set(kPrefix + "add_eos_token", vocabulary.add_eos);
}

void write_byte_level(const Vocabulary& vocabulary, int64_t rows, std::string_view architecture,
                      GgufMetadata& metadata) {
  const Tokenizer tokenizer(vocabulary);
  const Scheme& scheme = scheme_for(tokenizer, architecture);
  metadata.set(kPrefix + "model", std::string("gpt2"));
  metadata.set(kPrefix + "pre", std::string(scheme.name));
  write_tokens(vocabulary, rows, metadata);
  metadata.set(kPrefix + "merges", GgufArray(vocabulary.merges));
  write_special_ids(vocabulary, metadata);
  if (vocabulary.nfc != scheme.nfc) metadata.set(kNfcKey, vocabulary.nfc);
  if (vocabulary.ignore_merges != scheme.ignore_merges) metadata.set(kIgnoreMergesKey, vocabulary.ignore_merges);
}

void write_sentence_piece(const Vocabulary& vocabulary, int64_t rows, GgufMetadata& metadata) {
  std::vector<float> scores = scores_from_merges(vocabulary);
  scores.resize(rows);
  metadata.set(kPrefix + "model", std::string("llama"));
  metadata.set(kPrefix + "pre", std::string("default"));
  write_tokens(vocabulary, rows, metadata);
  metadata.set(kPrefix + "scores", GgufArray(std::move(scores)));
  write_special_ids(vocabulary, metadata);
  metadata.set(kPrefix + "add_space_prefix", adds_space(vocabulary.spelling));
  if (is_metaspace(vocabulary.spelling)) metadata.set(kMetaspaceKey, std::string(name_of(vocabulary.spelling)));
  if (!vocabulary.split.empty()) metadata.set(kSplitWordsKey, true);
}

void read_tokens(const GgufMetadata& metadata, Vocabulary& vocabulary) {
  const auto* tokens = metadata.strings(kPrefix + "tokens");
  if (tokens == nullptr) throw Error(vocabulary.where, kPrefix + "tokens is missing", kConvertAgain);
  vocabulary.tokens = *tokens;
  const auto types = metadata.integers(kPrefix + "token_type").value_or(std::vector<int64_t>(tokens->size(), 1));
  if (types.size() != tokens->size()) {
    throw Error(vocabulary.where, fmt::format("there are {} tokens but {} token types", tokens->size(), types.size()),
                kConvertAgain);
  }
  for (const int64_t type : types) {
    if (type < static_cast<int>(TokenType::kNormal) || type > static_cast<int>(TokenType::kByte)) {
      throw Error(vocabulary.where, fmt::format("the token type {} does not exist", type), kConvertAgain);
    }
    vocabulary.types.push_back(static_cast<TokenType>(type));
  }
}

void read_special_ids(const GgufMetadata& metadata, Vocabulary& vocabulary) {
  const auto ids_at = [&](const std::string& key) {
    std::vector<TokenId> ids;
    for (const int64_t id : metadata.integers(key).value_or(std::vector<int64_t>())) {
      if (id >= 0 && id < std::ssize(vocabulary.tokens)) {
        ids.push_back(static_cast<TokenId>(id));
      } else {
        vocabulary.notes.push_back(fmt::format("{} is {}, which is past the vocabulary", key, id));
      }
    }
    return ids;
  };
  const auto id_of = [&](const char* role, std::optional<TokenId> otherwise = std::nullopt) {
    if (metadata.find(kPrefix + role + "_token_id") == nullptr) return otherwise;
    const auto ids = ids_at(kPrefix + role + "_token_id");
    return ids.empty() ? std::nullopt : std::optional(ids.front());
  };
  const auto add_stop = [&](std::optional<TokenId> id) {
    if (id && !std::ranges::contains(vocabulary.stop_ids, *id)) vocabulary.stop_ids.push_back(*id);
  };
  vocabulary.bos = id_of("bos", vocabulary.bos);
  vocabulary.eos = id_of("eos", vocabulary.eos);
  vocabulary.unk = id_of("unknown", vocabulary.unk);
  vocabulary.pad = id_of("padding");
  for (const auto id : {vocabulary.eos, id_of("eot"), id_of("eom")}) add_stop(id);
  for (const TokenId id : ids_at(kMoreStopsKey)) add_stop(id);
  for (const TokenId id : ids_at(kNormalizedKey)) vocabulary.added_rules[id].normalized = true;
}

void read_byte_level(const GgufMetadata& metadata, Vocabulary& vocabulary) {
  const auto pre = metadata.string(kPrefix + "pre");
  if (!pre)
    throw Error(vocabulary.where, "tokenizer.ggml.pre is missing, so the split pattern is unknown", kConvertAgain);
  const Scheme& scheme = scheme_named(*pre, vocabulary.where);
  vocabulary.split.assign(scheme.split.begin(), scheme.split.end());
  vocabulary.ignore_merges = metadata.boolean(kIgnoreMergesKey).value_or(scheme.ignore_merges);
  vocabulary.nfc = metadata.boolean(kNfcKey).value_or(scheme.nfc);
  vocabulary.add_bos = scheme.add_bos;
  read_tokens(metadata, vocabulary);
  const auto* merges = metadata.strings(kPrefix + "merges");
  if (merges == nullptr) throw Error(vocabulary.where, kPrefix + "merges is missing", kConvertAgain);
  vocabulary.merges = *merges;
}

void read_sentence_piece(const GgufMetadata& metadata, Vocabulary& vocabulary) {
  const bool prefix = metadata.boolean(kPrefix + "add_space_prefix").value_or(true);
  vocabulary.spelling = prefix ? Spelling::kPrepend : Spelling::kReplace;
  // llama.cpp's key has the last word, since it is the one that people edit.
  if (const auto own = spelling_named(metadata.string(kMetaspaceKey).value_or("")); own && adds_space(*own) == prefix) {
    vocabulary.spelling = *own;
    if (metadata.boolean(kSplitWordsKey).value_or(false)) vocabulary.split.emplace_back(kMarkedWords);
  }
  vocabulary.add_bos = true;
  read_tokens(metadata, vocabulary);
  const auto* array = std::get_if<GgufArray>(metadata.find(kPrefix + "scores"));
  const auto* scores = std::get_if<std::vector<float>>(array);
  if (scores == nullptr || scores->size() != vocabulary.tokens.size() ||
      std::ranges::any_of(*scores, [](float score) { return std::isnan(score); })) {
    throw Error(vocabulary.where, kPrefix + "scores does not hold a number for each token", kConvertAgain);
  }
  set_merges_from_scores(*scores, vocabulary);
  // llama.cpp's defaults, where they hit the tokens that they are meant for.
  const auto usual = [&](TokenId id, std::string_view token) {
    return id < std::ssize(vocabulary.tokens) && vocabulary.tokens[id] == token ? std::optional(id) : std::nullopt;
  };
  vocabulary.unk = usual(0, "<unk>");
  vocabulary.bos = usual(1, "<s>");
  vocabulary.eos = usual(2, "</s>");
}

void drop_padding(Vocabulary& vocabulary) {
  TokenId last_named = -1;
  for (const auto id : {vocabulary.bos, vocabulary.pad, vocabulary.unk})
    last_named = std::max(last_named, id.value_or(-1));
  for (const TokenId id : vocabulary.stop_ids) last_named = std::max(last_named, id);
  for (int64_t id = std::ssize(vocabulary.tokens) - 1; id > last_named; --id) {
    if (vocabulary.types[id] != TokenType::kUnused || !vocabulary.tokens[id].starts_with(placeholder_token(id))) break;
    vocabulary.tokens.pop_back();
    vocabulary.types.pop_back();
  }
}

}  // namespace

Vocabulary vocabulary_from_gguf(const GgufMetadata& metadata) {
  Vocabulary vocabulary;
  vocabulary.where = metadata.where();
  const auto kind = metadata.string(kPrefix + "model");
  if (!kind) throw Error(vocabulary.where, "there is no tokenizer (tokenizer.ggml.model is missing)", kConvertAgain);
  if (*kind == "gpt2") {
    read_byte_level(metadata, vocabulary);
  } else if (*kind == "llama") {
    read_sentence_piece(metadata, vocabulary);
  } else {
    throw Error(vocabulary.where, fmt::format("the tokenizer kind \"{}\" is not supported", *kind),
                "Use a model whose tokenizer is BPE, byte-level or with byte fallback");
  }
  vocabulary.add_bos = metadata.boolean(kPrefix + "add_bos_token").value_or(vocabulary.add_bos);
  vocabulary.add_eos = metadata.boolean(kPrefix + "add_eos_token").value_or(false);
  read_special_ids(metadata, vocabulary);
  drop_padding(vocabulary);
  vocabulary.chat_template = metadata.string(kTemplateKey).value_or("");
  if (const auto* names = metadata.strings(kTemplateNamesKey)) {
    if (names->size() > limits::kNamedTemplates)
      throw Error(metadata.where(), "there are more chat templates than any real model has", "Convert the model again");
    for (const std::string& name : *names) {
      if (auto text = metadata.string(template_key(name))) vocabulary.named_templates[name] = *std::move(text);
    }
  }
  return vocabulary;
}

void write_vocabulary(const Vocabulary& vocabulary, int64_t embedding_rows, std::string_view architecture,
                      GgufMetadata& metadata) {
  if (std::ssize(vocabulary.tokens) > embedding_rows) {
    throw Error(vocabulary.where,
                fmt::format("the tokenizer has {} tokens but the embedding has {} rows, so \"{}\" has none",
                            vocabulary.tokens.size(), embedding_rows, vocabulary.tokens.back()),
                "Call resize_token_embeddings before saving the model, or remove the extra tokens");
  }
  refuse_added_rules(vocabulary);
  if (vocabulary.is_sentence_piece()) {
    write_sentence_piece(vocabulary, embedding_rows, metadata);
  } else {
    write_byte_level(vocabulary, embedding_rows, architecture, metadata);
  }
  std::vector<TokenId> normalized;
  for (const auto& [id, rules] : vocabulary.added_rules) {
    if (rules.normalized) normalized.push_back(id);
  }
  if (!normalized.empty()) metadata.set(kNormalizedKey, GgufArray(std::move(normalized)));

  if (!vocabulary.chat_template.empty()) metadata.set(kTemplateKey, vocabulary.chat_template);
  std::vector<std::string> names;
  for (const auto& [name, text] : vocabulary.named_templates) {
    metadata.set(template_key(name), text);
    names.push_back(name);
  }
  if (!names.empty()) metadata.set(kTemplateNamesKey, GgufArray(std::move(names)));
}

}  // namespace lfm
