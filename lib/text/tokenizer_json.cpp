#include "lib/text/tokenizer_json.h"

#include <fmt/core.h>

#include <algorithm>

#include "formats/error.h"
#include "formats/json.h"
#include "formats/large_json.h"
#include "formats/limits.h"
#include "lib/text/bpe.h"
#include "lib/text/sentence_piece.h"
#include "lib/text/splitter.h"
#include "lib/text/token_table.h"

namespace lfm {
namespace {

using Element = simdjson::dom::element;
using Array = simdjson::dom::array;

const char* const kMend = "Mend the file or download it again";

[[noreturn]] void unsupported(const Vocabulary& vocabulary, const std::string& what) {
  throw Error(vocabulary.where, what + " is not supported",
              "Use a model whose tokenizer is BPE, byte-level or with byte fallback");
}

/// Null counts as absent.
std::optional<Element> member(Element object, std::string_view key) {
  Element value;
  if (object[key].get(value) != simdjson::SUCCESS || value.is_null()) return std::nullopt;
  return value;
}

bool flag(Element object, std::string_view key, bool otherwise = false) {
  const auto value = member(object, key);
  return value ? bool(*value) : otherwise;
}

std::string_view text_of(Element object, std::string_view key) {
  const auto value = member(object, key);
  return value ? std::string_view(*value) : std::string_view();
}

void flatten(Element step, std::string_view list_key, std::vector<Element>& steps) {
  if (text_of(step, "type") != "Sequence") return steps.push_back(step);
  for (const Element inner : Array(step[list_key])) flatten(inner, list_key, steps);
}

/// The steps of one stage of the pipeline, with sequences opened.
std::vector<Element> steps_of(Element root, std::string_view stage, std::string_view list_key) {
  std::vector<Element> steps;
  if (const auto step = member(root, stage)) flatten(*step, list_key, steps);
  return steps;
}

void check_model_kind(Element model, const Vocabulary& vocabulary) {
  const std::string_view kind = text_of(model, "type");
  if (kind != "BPE" && !(kind.empty() && member(model, "merges"))) {
    unsupported(vocabulary, fmt::format("the tokenizer kind \"{}\"", kind));
  }
  if (const auto rate = member(model, "dropout"); rate && double(*rate) != 0) unsupported(vocabulary, "BPE dropout");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!text_of(model, key).empty()) unsupported(vocabulary, fmt::format("BPE with {}", key));
  }
}

void read_model(Element model, Vocabulary& vocabulary) {
  vocabulary.ignore_merges = flag(model, "ignore_merges");
  const simdjson::dom::object tokens = model["vocab"];
  vocabulary.tokens.reserve(tokens.size());
  for (const auto entry : tokens) place_token(vocabulary, int64_t(entry.value), entry.key, TokenType::kNormal);
  name_placeholders(vocabulary, 0);

  const Array merges = model["merges"];
  vocabulary.merges.reserve(merges.size());
  for (const Element rule : merges) {
    std::string& text = vocabulary.merges.emplace_back(std::string_view(rule.is_string() ? rule : Element(rule.at(0))));
    if (!rule.is_string()) text.append(" ").append(std::string_view(rule.at(1)));
  }
}

void read_normalizer(Element root, Vocabulary& vocabulary) {
  for (const Element step : steps_of(root, "normalizer", "normalizers")) {
    const std::string_view type = text_of(step, "type");
    if (type != "NFC") unsupported(vocabulary, fmt::format("the normalizer \"{}\"", type));
    vocabulary.nfc = true;
  }
}

void read_pre_tokenizer(Element root, Vocabulary& vocabulary) {
  using namespace split_patterns;
  bool byte_level = false;
  for (const Element step : steps_of(root, "pre_tokenizer", "pretokenizers")) {
    const std::string_view type = text_of(step, "type");
    if (byte_level) unsupported(vocabulary, fmt::format("the pre-tokenizer \"{}\" after ByteLevel", type));
    if (type == "ByteLevel") {
      byte_level = true;
      if (flag(step, "add_prefix_space")) unsupported(vocabulary, "ByteLevel with add_prefix_space");
      if (flag(step, "use_regex", true)) vocabulary.split.emplace_back(kGpt2);
    } else if (type == "Digits") {
      vocabulary.split.emplace_back(flag(step, "individual_digits") ? kEachDigit : kDigitRuns);
    } else if (type == "Split") {
      const std::string_view pattern = text_of(step["pattern"], "Regex");
      if (pattern.empty() || text_of(step, "behavior") != "Isolated" || flag(step, "invert")) {
        unsupported(vocabulary, "a Split pre-tokenizer that does not isolate the matches of a Regex");
      }
      vocabulary.split.emplace_back(pattern == kLlama3Respelt ? kLlama3 : pattern);
    } else {
      unsupported(vocabulary, fmt::format("the pre-tokenizer \"{}\"", type));
    }
  }
  if (!byte_level) unsupported(vocabulary, "BPE without a ByteLevel pre-tokenizer or byte_fallback");
  if (vocabulary.split.size() > limits::kSplitPatterns) unsupported(vocabulary, "such a long chain of pre-tokenizers");
}

Spelling read_space_normalizer(const std::vector<Element>& steps, const Vocabulary& vocabulary) {
  bool prepends = false, replaces = false;
  for (const Element step : steps) {
    const std::string_view type = text_of(step, "type");
    if (type == "Prepend" && text_of(step, "prepend") == kSpaceMark && !prepends) {
      prepends = true;
    } else if (type == "Replace" && text_of(step["pattern"], "String") == " " &&
               text_of(step, "content") == kSpaceMark) {
      replaces = true;
    } else {
      unsupported(vocabulary, fmt::format("the normalizer \"{}\" in a SentencePiece tokenizer", type));
    }
  }
  if (!replaces) unsupported(vocabulary, "a SentencePiece tokenizer that leaves spaces unmarked");
  return prepends ? Spelling::kPrepend : Spelling::kReplace;
}

void read_metaspace(Element step, Vocabulary& vocabulary) {
  if (text_of(step, "replacement") != kSpaceMark) unsupported(vocabulary, "Metaspace with another replacement");
  std::string_view scheme = flag(step, "add_prefix_space", true) ? text_of(step, "prepend_scheme") : "never";
  if (scheme.empty()) scheme = "always";
  const std::optional<Spelling> spelling = spelling_named(scheme);
  if (!spelling || !is_metaspace(*spelling)) unsupported(vocabulary, fmt::format("the prepend_scheme \"{}\"", scheme));
  vocabulary.spelling = *spelling;
  if (flag(step, "split", true)) vocabulary.split.emplace_back(kMarkedWords);
}

/// Either the normalizer marks the spaces, as in older files, or a Metaspace pre-tokenizer does.
void read_space_rules(Element root, Vocabulary& vocabulary) {
  if (vocabulary.ignore_merges) unsupported(vocabulary, "a SentencePiece tokenizer with ignore_merges");
  const std::vector<Element> normalizers = steps_of(root, "normalizer", "normalizers");
  for (const Element step : steps_of(root, "pre_tokenizer", "pretokenizers")) {
    const std::string_view type = text_of(step, "type");
    if (type != "Metaspace" || vocabulary.is_sentence_piece())
      unsupported(vocabulary, fmt::format("the pre-tokenizer \"{}\" in a SentencePiece tokenizer", type));
    if (!normalizers.empty()) unsupported(vocabulary, "a normalizer before Metaspace");
    read_metaspace(step, vocabulary);
  }
  if (!vocabulary.is_sentence_piece()) vocabulary.spelling = read_space_normalizer(normalizers, vocabulary);
}

void mark_fallback_tokens(std::string_view unknown, Vocabulary& vocabulary) {
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    TokenType& type = vocabulary.types[id];
    if (type == TokenType::kNormal && byte_named(vocabulary.tokens[id])) type = TokenType::kByte;
    if (type != TokenType::kControl || vocabulary.tokens[id] != unknown) continue;
    type = TokenType::kUnknown;
    vocabulary.unk = id;
  }
}

/// A byte-level vocabulary that was trained without the whole alphabet gives its unknown token for the other bytes.
void mark_unknown_token(Element model, Vocabulary& vocabulary) {
  const std::string_view unknown = text_of(model, "unk_token");
  if (unknown.empty()) return;
  const auto id_of = [&](std::string_view token) {
    return std::ranges::find(vocabulary.tokens, token) - vocabulary.tokens.begin();
  };
  bool lacks_a_byte = false;
  std::string letter;
  for (int byte = 0; byte <= 0xF4 && !lacks_a_byte; ++byte) {
    if (byte == 0xC0 || byte == 0xC1) continue;  // These, and those above 0xF4, are in no UTF-8 text.
    spell_bytes(std::string(1, static_cast<char>(byte)), letter);
    lacks_a_byte = id_of(letter) == std::ssize(vocabulary.tokens);
  }
  if (!lacks_a_byte) return;
  if (flag(model, "fuse_unk")) unsupported(vocabulary, "fuse_unk in a vocabulary that lacks some bytes");
  const auto id = static_cast<TokenId>(id_of(unknown));
  if (id == std::ssize(vocabulary.tokens) || !is_added(vocabulary.types[id]))
    unsupported(vocabulary, "an unk_token that is no added token, in a vocabulary that lacks some bytes,");
  vocabulary.types[id] = TokenType::kUnknown;
  vocabulary.unk = id;
}

void read_post_processor(Element root, Vocabulary& vocabulary) {
  for (const Element step : steps_of(root, "post_processor", "processors")) {
    const std::string_view type = text_of(step, "type");
    if (type == "ByteLevel") continue;  // It only adjusts offsets.
    if (type != "TemplateProcessing") unsupported(vocabulary, fmt::format("the post-processor \"{}\"", type));
    int texts = 0;
    for (const Element item : Array(step["single"])) {
      const auto special = member(item, "SpecialToken");
      if (!special) {
        ++texts;
        continue;
      }
      for (const Element number : Array(step["special_tokens"][text_of(*special, "id")]["ids"])) {
        const auto id = int64_t(number);
        if (id < 0 || id >= std::ssize(vocabulary.tokens)) {
          throw Error(vocabulary.where, fmt::format("the post-processor adds the id {}, which has no token", id),
                      kMend);
        }
        std::optional<TokenId>& slot = texts == 0 ? vocabulary.bos : vocabulary.eos;
        if (slot) unsupported(vocabulary, "a post-processor that adds several tokens at one end");
        slot = static_cast<TokenId>(id);
      }
    }
    if (texts != 1) unsupported(vocabulary, "a post-processor that drops or repeats the text");
  }
  vocabulary.add_bos = vocabulary.bos.has_value();
  vocabulary.add_eos = vocabulary.eos.has_value();
}

}  // namespace

Vocabulary parse_tokenizer_json(std::string_view text, const std::string& where) {
  Vocabulary vocabulary;
  vocabulary.where = where;
  const char* section = "JSON";
  try {
    simdjson::dom::parser parser;
    text = without_bom(text);
    const Element root = parser.parse(text.data(), text.size());
    section = "model";
    const Element model = root["model"];
    check_model_kind(model, vocabulary);
    read_model(model, vocabulary);
    // With ByteLevel every byte has a letter, so the flag means nothing there.
    const auto is_byte_level = [](Element step) { return text_of(step, "type") == "ByteLevel"; };
    section = "normalizer or pre_tokenizer";
    if (flag(model, "byte_fallback") &&
        std::ranges::none_of(steps_of(root, "pre_tokenizer", "pretokenizers"), is_byte_level)) {
      read_space_rules(root, vocabulary);
    } else {
      read_normalizer(root, vocabulary);
      read_pre_tokenizer(root, vocabulary);
    }
    section = "added_tokens";
    if (const auto added = member(root, "added_tokens")) {
      for (const Element token : Array(*added)) {
        const auto id = int64_t(token["id"]);
        if (id > std::ssize(vocabulary.tokens)) {
          vocabulary.notes.push_back(fmt::format(
              "tokenizer.json skips ids before the added token {}, so `tokenizers` numbers it differently", id));
        }
        add_token(
            vocabulary, id, token["content"], flag(token, "special"),
            {flag(token, "lstrip"), flag(token, "rstrip"), flag(token, "single_word"), flag(token, "normalized")});
      }
    }
    if (vocabulary.is_sentence_piece()) {
      mark_fallback_tokens(text_of(model, "unk_token"), vocabulary);
    } else {
      mark_unknown_token(model, vocabulary);
    }
    section = "post_processor";
    read_post_processor(root, vocabulary);
  } catch (const simdjson::simdjson_error& error) {
    throw Error(where, fmt::format("the tokenizer's {} is not valid ({})", section, fault_of(error)), kMend);
  }
  return vocabulary;
}

}  // namespace lfm
