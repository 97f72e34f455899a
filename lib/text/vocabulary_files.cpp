// Writes a vocabulary as the files that transformers loads.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/json.h"
#include "lib/text/sentence_piece.h"
#include "lib/text/vocabulary.h"

namespace lfm {
namespace {

Json byte_level_step() {
  return {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
}

Json replace_step(std::string_view from, std::string_view to) {
  return {{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
}

Json normalizer(const Vocabulary& vocabulary) {
  if (vocabulary.nfc) return {{"type", "NFC"}};
  if (!vocabulary.is_sentence_piece() || is_metaspace(vocabulary.spelling)) return nullptr;
  Json steps = Json::array();
  if (adds_space(vocabulary.spelling)) steps.push_back({{"type", "Prepend"}, {"prepend", kSpaceMark}});
  steps.push_back(replace_step(" ", kSpaceMark));
  return {{"type", "Sequence"}, {"normalizers", steps}};
}

Json decoder(const Vocabulary& vocabulary) {
  if (!vocabulary.is_sentence_piece()) return byte_level_step();
  Json steps = Json::array({replace_step(kSpaceMark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  if (adds_space(vocabulary.spelling))
    steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  return {{"type", "Sequence"}, {"decoders", steps}};
}

Json pre_tokenizer(const Vocabulary& vocabulary) {
  if (is_metaspace(vocabulary.spelling)) {
    return {{"type", "Metaspace"},
            {"replacement", kSpaceMark},
            {"prepend_scheme", name_of(vocabulary.spelling)},
            {"split", !vocabulary.split.empty()}};
  }
  if (vocabulary.is_sentence_piece()) return nullptr;
  Json steps = Json::array();
  for (const std::string& pattern : vocabulary.split) {
    steps.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}});
  }
  steps.push_back(byte_level_step());
  return {{"type", "Sequence"}, {"pretokenizers", steps}};
}

Json post_processor(const Vocabulary& vocabulary) {
  Json items = Json::array(), special = Json::object();
  const auto add_special = [&](TokenId id) {
    const std::string& token = vocabulary.tokens.at(id);
    items.push_back({{"SpecialToken", {{"id", token}, {"type_id", 0}}}});
    special[token] = {{"id", token}, {"ids", Json::array({id})}, {"tokens", Json::array({token})}};
  };
  const auto add_text = [&](const char* name) {
    if (vocabulary.add_bos) add_special(vocabulary.bos.value());
    items.push_back({{"Sequence", {{"id", name}, {"type_id", 0}}}});
    if (vocabulary.add_eos) add_special(vocabulary.eos.value());
    return items;
  };
  const Json single = add_text("A"), pair = add_text("B");
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", special}};
}

Json tokenizer_json(const Vocabulary& vocabulary) {
  // `tokenizers` numbers the added tokens on from the model's, so only a run at the end can be left out of the model.
  size_t model_size = vocabulary.tokens.size();
  while (model_size > 0 && is_added(vocabulary.types[model_size - 1])) --model_size;
  Json::object_t tokens;
  tokens.reserve(model_size);
  Json added = Json::array();
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (static_cast<size_t>(id) < model_size) tokens.emplace_back(vocabulary.tokens[id], id);  // No search for the key.
    if (!is_added(vocabulary.types[id])) continue;
    const AddedTokenRules rules =
        vocabulary.added_rules.contains(id) ? vocabulary.added_rules.at(id) : AddedTokenRules();
    added.push_back({{"id", id},
                     {"content", vocabulary.tokens[id]},
                     {"single_word", rules.single_word},
                     {"lstrip", rules.lstrip},
                     {"rstrip", rules.rstrip},
                     {"normalized", rules.normalized},
                     {"special", vocabulary.types[id] != TokenType::kUserDefined}});
  }
  Json model = {{"type", "BPE"}, {"ignore_merges", vocabulary.ignore_merges}};
  if (vocabulary.is_sentence_piece()) {
    model.update({{"byte_fallback", true}, {"fuse_unk", true}});
    if (vocabulary.unk) model["unk_token"] = vocabulary.tokens.at(*vocabulary.unk);
  } else if (const auto unknown = std::ranges::find(vocabulary.types, TokenType::kUnknown);
             unknown != vocabulary.types.end()) {
    model["unk_token"] = vocabulary.tokens[unknown - vocabulary.types.begin()];
  }
  model["vocab"] = std::move(tokens);
  model["merges"] = vocabulary.merges;
  return {{"version", "1.0"},
          {"added_tokens", std::move(added)},
          {"normalizer", normalizer(vocabulary)},
          {"pre_tokenizer", pre_tokenizer(vocabulary)},
          {"post_processor", post_processor(vocabulary)},
          {"decoder", decoder(vocabulary)},
          {"model", std::move(model)}};
}

}  // namespace

std::map<std::string, std::string> vocabulary_files(const Vocabulary& vocabulary) {
  std::map<std::string, std::string> files{{"tokenizer.json", dump_json(tokenizer_json(vocabulary)) + "\n"}};
  Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
  for (const auto& [key, id] : {std::pair{"bos_token", vocabulary.bos},
                                {"eos_token", vocabulary.eos},
                                {"pad_token", vocabulary.pad},
                                {"unk_token", vocabulary.unk}}) {
    if (id) config[key] = vocabulary.tokens.at(*id);
  }
  if (!vocabulary.named_templates.empty()) {
    // A list in the config keeps the folder flat. A chat_template.jinja beside it would hide it from transformers.
    auto templates = vocabulary.named_templates;
    if (!vocabulary.chat_template.empty()) templates["default"] = vocabulary.chat_template;
    for (const auto& [name, text] : templates) config["chat_template"].push_back({{"name", name}, {"template", text}});
  } else if (!vocabulary.chat_template.empty()) {
    files["chat_template.jinja"] = vocabulary.chat_template;
  }
  files["tokenizer_config.json"] = dump_json(config, 2) + "\n";
  return files;
}

}  // namespace lfm
