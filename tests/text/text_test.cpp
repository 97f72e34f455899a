// Expected ids come from `tokenizers` and expected prompts from transformers: see tests/oracle/make_*_cases.py.
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/gguf_metadata.h"
#include "lib/text/chat.h"
#include "lib/text/splitter.h"
#include "lib/text/tokenizer.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using testing::data_path;
using testing::read_file;
using testing::refuses;
using Files = std::map<std::string, std::string>;
using Ids = std::vector<TokenId>;

Json read_json(std::string_view name) { return Json::parse(read_file(data_path(name))); }

Vocabulary load(const Files& files) {
  return vocabulary_from_files(
      [&](const std::string& name) { return files.contains(name) ? std::optional(files.at(name)) : std::nullopt; },
      "model");
}

Files tiny_files() {
  Files files;
  for (const std::string name : {"tokenizer.json", "tokenizer_config.json", "config.json", "chat_template.jinja"}) {
    files[name] = read_file(data_path("tiny-lfm2/" + name));
  }
  return files;
}

/// The tiny model's vocabulary, after a JSON merge patch on one of its files.
Vocabulary tiny_with(const std::string& name, std::string_view patch) {
  Files files = tiny_files();
  Json content = files.contains(name) ? Json::parse(files[name]) : Json::object();
  content.merge_patch(Json::parse(patch));
  files[name] = content.dump();
  return load(files);
}

const Json& tokenizer_cases() {
  static const Json cases = read_json("text/tokenizer_cases.json");
  return cases;
}

Vocabulary variant(const std::string& name) {
  Json tokenizer = tokenizer_cases()["tokenizer"];
  tokenizer.merge_patch(tokenizer_cases()["variants"][name]["patch"]);
  return load({{"tokenizer.json", tokenizer.dump()}});
}

GgufMetadata to_gguf(const Vocabulary& vocabulary, std::string_view architecture = "lfm2", int64_t rows = 1100) {
  GgufMetadata metadata("model.gguf");
  write_vocabulary(vocabulary, rows, architecture, metadata);
  return metadata;
}

std::string pre_of(const Vocabulary& vocabulary, std::string_view architecture) {
  return to_gguf(vocabulary, architecture).string("tokenizer.ggml.pre").value();
}

std::string render(const std::string& source, const Json* variables = nullptr) {
  static Vocabulary vocabulary = load(tiny_files());
  vocabulary.chat_template = source;
  return render_chat(vocabulary, Json::array(), {.variables = variables});
}

TEST(Tokenizer, GivesTheIdsOfTokenizers) {
  const std::vector<std::string> texts = tokenizer_cases()["texts"];
  for (const auto& item : tokenizer_cases()["variants"].items()) {
    const Tokenizer tokenizer(variant(item.key()));
    // The second pass meets the tokens that the first has cached.
    for (size_t i = 0; i < 2 * texts.size(); ++i) {
      const size_t index = i % texts.size();
      EXPECT_EQ(tokenizer.encode(texts[index]), item.value()["ids"][index].get<Ids>())
          << item.key() << ": " << texts[index];
    }
  }
}

TEST(Tokenizer, DecodesWhatItEncodes) {
  const Tokenizer tokenizer(load(tiny_files()));
  for (const std::string text : tokenizer_cases()["texts"]) {
    EXPECT_EQ(tokenizer.decode(tokenizer.encode_plain(text)), text);
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)), "<|startoftext|>" + text);
  }
  for (const std::string& huge : {std::string(500'000, 'l'), std::string(500'000, ' ') + "x"}) {
    EXPECT_TRUE(tokenizer.decode(tokenizer.encode_plain(huge)) == huge);
  }
  EXPECT_EQ(tokenizer.piece(1024) + tokenizer.piece(-1), "");
  EXPECT_TRUE(tokenizer.is_stop(2) && tokenizer.is_control(3));
  EXPECT_FALSE(tokenizer.is_stop(3) || tokenizer.is_control(4) || tokenizer.is_control(5000));
}

TEST(Tokenizer, GivesTheUnknownTokenForAByteThatItLacks) {
  const auto with = [](const Json& patch) {
    Json tokenizer = Json::parse(R"({"added_tokens": [{"id": 0, "content": "[UNK]", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "model": {"type": "BPE", "unk_token": "[UNK]", "vocab": {"[UNK]": 0, "a": 1, "b": 2, "ab": 3},
                  "merges": ["a b"]}})");
    tokenizer.merge_patch(patch);
    return load({{"tokenizer.json", tokenizer.dump()}});
  };
  const Vocabulary direct = with(Json::object());
  for (const Vocabulary& each : {direct, load(vocabulary_files(direct)), vocabulary_from_gguf(to_gguf(direct))})
    EXPECT_EQ(Tokenizer(each).encode("abéa b"), (Ids{3, 0, 0, 1, 0, 2}));
  EXPECT_EQ(Tokenizer(with({{"model", {{"unk_token", nullptr}}}})).encode("a b"), (Ids{1, 2}));
  EXPECT_TRUE(refuses([&] { with({{"model", {{"fuse_unk", true}}}}); }, {"fuse_unk", "not supported"}));
  EXPECT_TRUE(refuses([&] { with({{"added_tokens", nullptr}}); }, {"unk_token", "not supported"}));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer(load(tiny_files()));
  for (const char* text : {"caf\xE9 au lait", "abc\xE6\x9D", "abc\xED\xA0\x80", "abc\xC0\x80"}) {
    EXPECT_TRUE(refuses([&] { tokenizer.encode(text); }, {"offset 3", "UTF-8"}));
  }
}

TEST(Tokenizer, AnAtomicGroupMayStartInsideAFailedMatch) {
  std::vector<std::string> pieces;
  Splitter({R"((?>[\w]+?[a-z])a)"}, "x").split(".aB2bé_aa1éB", [&](std::string_view one) { pieces.emplace_back(one); });
  EXPECT_EQ(pieces, (std::vector<std::string>{".aB2", "bé_aa", "1éB"}));  // From `tokenizers`' Split.
}

TEST(Tokenizer, RefusesByNameWhatItCannotFollow) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"merges": ["no such"]}})", "no such"},
      {R"({"model": {"vocab": {"twin": 7}}})", "share the id 7"},
      {R"({"model": {"vocab": {"far": 99999999999}}})", "impossible id"},
      {R"({"model": {"vocab": 3}})", "model is not valid"},
      {R"({"normalizer": {"type": "NFKC"}})", "NFKC"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"pre_tokenizer": null})", "without a ByteLevel"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(
        refuses([&] { const Tokenizer tokenizer(tiny_with("tokenizer.json", bad.first)); }, {"model", bad.second}));
  }
  for (const char* pattern :
       {R"([\p{L}&&[^a]])", "[^a[b]]", "[[:alpha:]]", "(?m:.)", "a(?i)b|c", R"(\pL)", R"(\X)", R"(A(_ |\B){2})"}) {
    Vocabulary vocabulary = load(tiny_files());
    vocabulary.split = {pattern};
    EXPECT_TRUE(refuses([&] { const Tokenizer tokenizer(vocabulary); }, {"split pattern is not supported"})) << pattern;
  }
  EXPECT_TRUE(refuses([] { load({}); }, {"no tokenizer.json"}));
  EXPECT_TRUE(refuses([] { load({{"tokenizer.json", "{\"model\": "}}); }, {"model/tokenizer.json", "not valid"}));
}

TEST(VocabularyFiles, ReadsTheSameHoweverTheyAreSaved) {
  const Vocabulary clean = load(tiny_files());
  EXPECT_TRUE(clean.notes.empty());
  EXPECT_TRUE(clean.add_bos && clean.bos == 1 && clean.eos == 2 && clean.pad == 0 && !clean.unk);

  Files windows;
  for (const auto& [name, text] : tiny_files()) {
    windows[name] = "\xEF\xBB\xBF";
    for (const char c : text) windows[name] += c == '\n' ? "\r\n" : std::string(1, c);
  }
  EXPECT_TRUE(load(windows) == clean);

  Files older = tiny_files();
  older["special_tokens_map.json"] = R"({"eos_token": {"content": "<|im_end|>"}})";
  older["tokenizer_config.json"] = Json{{"chat_template", clean.chat_template}}.dump();
  older["config.json"] = R"({"text_config": {"pad_token_id": 0}})";
  older.erase("chat_template.jinja");
  EXPECT_TRUE(load(older) == clean);
}

TEST(VocabularyFiles, NotesFilesThatDisagree) {
  const Vocabulary clean = load(tiny_files());
  for (const char* patch : {R"({"chat_template": "other"})", R"({"add_bos_token": false})",
                            R"({"bos_token": "<|pad|>"})", R"({"unk_token": "<|absent|>"})"}) {
    const Vocabulary odd = tiny_with("tokenizer_config.json", patch);
    EXPECT_TRUE(odd == clean) << patch;
    EXPECT_EQ(odd.notes.size(), 1U) << patch;
  }
  const Vocabulary other_eos = tiny_with("config.json", R"({"eos_token_id": 0})");
  EXPECT_EQ(other_eos.stop_ids, (Ids{2, 0}));
  EXPECT_EQ(other_eos.notes.size(), 1U);
}

// The ids are AutoTokenizer's.
TEST(VocabularyFiles, AddsTheTokensThatOnlyOtherFilesList) {
  const Vocabulary listed = tiny_with("added_tokens.json", R"({"<new>": 1024, "<|pad|>": 0})");
  EXPECT_EQ(Tokenizer(listed).encode("the<new>"), (Ids{1, 87, 262, 1024}));
  const Vocabulary promoted =
      tiny_with("tokenizer_config.json", R"({"added_tokens_decoder": {"262": {"content": "he", "special": true}}})");
  EXPECT_EQ(Tokenizer(promoted).encode("see the sky"), (Ids{1, 657, 72, 260, 262, 910}));
  EXPECT_TRUE(listed.notes.size() == 1 && promoted.notes.size() == 1);

  Json tokens = Json::parse(tiny_files()["tokenizer.json"])["added_tokens"];
  for (const bool strips : {true, false}) tokens.push_back({{"id", 1024}, {"content", "<new>"}, {"lstrip", strips}});
  EXPECT_EQ(Tokenizer(tiny_with("tokenizer.json", Json{{"added_tokens", tokens}}.dump())).encode("a <new>"),
            (Ids{1, 68, 224, 1024}));
}

// With each of these, AutoTokenizer gives other ids than `tokenizers`, or renders another prompt than lfmtool.
TEST(VocabularyFiles, NotesWhatOnlyTransformersHeeds) {
  const char *config = "tokenizer_config.json", *map = "special_tokens_map.json";
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {config, R"({"split_special_tokens": true})", "split_special_tokens"},
      {config, R"({"added_tokens_decoder": {"2": {"content": "<|im_end|>", "lstrip": true}}})", "lstrip"},
      {config, R"({"additional_special_tokens": ["<|pad|>", "<new>"]})", "additional_special_tokens"},
      {config, R"({"extra_special_tokens": {"image_token": "<new>"}})", "image_token"},
      {config, R"({"mask_token": {"content": "<new>"}})", "mask_token"},
      {config, R"({"pad_token": "he"})", "pad_token"},
      {config, R"({"bos_token": null})", "bos_token"},
      {map, R"({"additional_special_tokens": ["<new>"]})", "additional_special_tokens"},
      {map, R"({"eos_token": "<|pad|>"})", "eos_token"}};
  for (const auto& [file, patch, key] : cases) {
    const std::vector<std::string> notes = tiny_with(file, patch).notes;
    ASSERT_EQ(notes.size(), 1U) << patch;
    EXPECT_NE(notes[0].find(key), std::string::npos) << notes[0];
  }
  Files files = tiny_files();
  files[config] = R"({"sep_token": "<|pad|>", "added_tokens_decoder": {"2": {"content": "<|im_end|>"}}})";
  files["chat_template.jinja"] = "{{ my_sep_token }}{{ sep_token_id }}";
  EXPECT_TRUE(load(files).notes.empty());
  files["chat_template.jinja"] += "{{sep_token}}";
  EXPECT_EQ(load(files).notes.size(), 1U);
}

TEST(VocabularyFiles, WritesFilesThatReadBackTheSame) {
  Vocabulary tiny = load(tiny_files());
  EXPECT_TRUE(load(vocabulary_files(tiny)) == tiny);
  tiny.named_templates["tool_use"] = "tools";
  EXPECT_TRUE(load(vocabulary_files(tiny)) == tiny);
  for (const auto& item : tokenizer_cases()["variants"].items()) {
    const Vocabulary vocabulary = variant(item.key());
    EXPECT_TRUE(load(vocabulary_files(vocabulary)) == vocabulary) << item.key();
  }
}

TEST(VocabularyGguf, ChoosesPreFromTheStructure) {
  const std::pair<const char*, const char*> cases[] = {
      {"ignore_merges", "llama-bpe"}, {"nfc", "qwen2"},        {"qwen2", "qwen2"},
      {"qwen35", "qwen35"},           {"gpt2", "gpt-2"},       {"neox", "gpt-2"},
      {"smollm", "smollm"},           {"llama3", "smaug-bpe"}, {"llama3_respelt", "smaug-bpe"}};
  for (const auto& [name, pre] : cases) {
    EXPECT_EQ(pre_of(variant(name), "llama"), pre);
    EXPECT_TRUE(vocabulary_from_gguf(to_gguf(variant(name))) == variant(name)) << name;
  }
  EXPECT_EQ(pre_of(variant("ignore_merges"), "lfm2moe"), "lfm2");
  // Neither of these sets ignore_merges, but only the second has a token that its merges miss.
  EXPECT_EQ(pre_of(load(tiny_files()), "lfm2"), "lfm2");
  EXPECT_EQ(pre_of(variant("llama3"), "lfm2"), "smaug-bpe");
}

TEST(VocabularyGguf, RefusesWhatLlamaCppWouldGetWrong) {
  EXPECT_TRUE(refuses([] { to_gguf(variant("with_gaps")); }, {"split pattern"}));
  EXPECT_TRUE(refuses([] { to_gguf(variant("added_rules")); }, {"lstrip"}));
  Vocabulary qwen = variant("qwen2");
  qwen.ignore_merges = true;
  EXPECT_TRUE(refuses([&] { to_gguf(qwen); }, {"ignore_merges"}));
  EXPECT_TRUE(refuses([] { to_gguf(load(tiny_files()), "lfm2", 1023); }, {"1024 tokens", "1023 rows"}));
}

TEST(VocabularyGguf, PadsAndLosesNothing) {
  Vocabulary vocabulary = tiny_with("generation_config.json", R"({"eos_token_id": [2, 0, 3, 1]})");
  vocabulary.tokens.emplace_back("[PAD1026]");
  vocabulary.types.push_back(TokenType::kUserDefined);
  vocabulary.added_rules[1024].normalized = true;
  vocabulary.named_templates["tool-use"] = "tools";
  const GgufMetadata metadata = to_gguf(vocabulary, "lfm2", 1027);
  const std::vector<std::string>& tokens = *metadata.strings("tokenizer.ggml.tokens");
  EXPECT_EQ(std::vector(tokens.begin() + 1024, tokens.end()),
            (std::vector<std::string>{"[PAD1026]", "[PAD1025]", "[PAD1026]_"}));
  EXPECT_EQ(metadata.integers("tokenizer.ggml.token_type")->back(), 5);
  EXPECT_EQ(metadata.integer("tokenizer.ggml.eos_token_id"), 2);
  EXPECT_EQ(metadata.integer("tokenizer.ggml.eot_token_id"), 0);
  EXPECT_EQ(metadata.integer("tokenizer.ggml.eom_token_id"), 3);
  EXPECT_EQ(metadata.string("tokenizer.chat_template.tool_use"), "tools");
  const Vocabulary back = vocabulary_from_gguf(metadata);
  EXPECT_TRUE(back == vocabulary);
  EXPECT_TRUE(to_gguf(back, "lfm2", 1027).entries() == metadata.entries());
}

const Json& piece_cases() {
  static const Json cases = read_json("text/sentence_piece_cases.json");
  return cases;
}

Vocabulary piece_variant(const std::string& name, std::string_view patch = "{}") {
  Json tokenizer = piece_cases()["tokenizer"];
  tokenizer.merge_patch(piece_cases()["variants"][name]["patch"]);
  tokenizer.merge_patch(Json::parse(patch));
  return load({{"tokenizer.json", tokenizer.dump()}, {"tokenizer_config.json", R"({"eos_token": "</s>"})"}});
}

/// With no more keys than the oldest files have.
GgufMetadata scored_gguf(std::vector<float> scores) {
  GgufMetadata metadata("model.gguf");
  std::vector<int32_t> types(scores.size(), 1);
  std::fill_n(types.begin(), 259, 6);
  std::fill_n(types.begin(), 3, 3);
  metadata.set("tokenizer.ggml.model", std::string("llama"));
  metadata.set("tokenizer.ggml.tokens",
               GgufArray(piece_cases()["sentencepiece"]["pieces"].get<std::vector<std::string>>()));
  metadata.set("tokenizer.ggml.token_type", GgufArray(std::move(types)));
  metadata.set("tokenizer.ggml.scores", GgufArray(std::move(scores)));
  return metadata;
}

TEST(SentencePiece, GivesTheIdsAndTextsOfTokenizersInEveryContainer) {
  const std::vector<std::string> texts = piece_cases()["texts"];
  for (const auto& item : piece_cases()["variants"].items()) {
    const Vocabulary source = piece_variant(item.key());
    EXPECT_TRUE(load(vocabulary_files(source)) == source) << item.key();
    std::vector<Vocabulary> forms = {source};
    if (item.key() != "splitting") {
      forms.push_back(vocabulary_from_gguf(to_gguf(source, "llama")));
      forms.push_back(load(vocabulary_files(forms.back())));
    }
    for (const Vocabulary& form : forms) {
      EXPECT_EQ(comparable_merges(form), comparable_merges(source));
      const Tokenizer tokenizer(form);
      for (size_t i = 0; i < texts.size(); ++i) {
        const Ids ids = item.value()["ids"][i];
        EXPECT_EQ(tokenizer.encode(texts[i]), ids) << item.key() << ": " << texts[i];
        if (item.key() == "prepend_normalized") continue;  // There `tokenizers` prints a space before an added token.
        EXPECT_EQ(tokenizer.decode(std::span(ids).subspan(1)), item.value()["decoded"][i].get<std::string>())
            << item.key();
      }
    }
  }
}

TEST(SentencePiece, FollowsTheScoresOfAGgufAsSentencepieceDoes) {
  const Json& own = piece_cases()["sentencepiece"];
  std::vector<float> scores = own["scores"];
  const Tokenizer tokenizer(vocabulary_from_gguf(scored_gguf(scores)));
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  EXPECT_TRUE(vocabulary.notes.empty() && vocabulary.add_bos && vocabulary.bos == 1 && tokenizer.is_stop(2));
  for (size_t i = 0; i < own["ids"].size(); ++i) {
    const std::string text = piece_cases()["texts"][i];
    if (text.contains("s>")) continue;  // sentencepiece does not look for control tokens.
    EXPECT_EQ(tokenizer.encode_plain(text), own["ids"][i].get<Ids>()) << text;
  }
  EXPECT_EQ(comparable_merges(vocabulary), comparable_merges(piece_variant("prepend")));
  std::reverse(scores.begin() + 259, scores.end());
  EXPECT_NE(comparable_merges(vocabulary_from_gguf(scored_gguf(scores))), comparable_merges(vocabulary));
  EXPECT_EQ(vocabulary_from_gguf(scored_gguf(std::vector(scores.size(), -1000.0F))).notes.size(), 1U);
  scores.back() = NAN;
  EXPECT_TRUE(refuses([&] { vocabulary_from_gguf(scored_gguf(scores)); }, {"model.gguf", "scores"}));
}

TEST(SentencePiece, RefusesByNameWhatItOrAGgufCannotFollow) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"normalizer": {"type": "Precompiled"}})", "Precompiled"},
      {R"({"normalizer": null})", "spaces unmarked"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "normalizer before Metaspace"},
      {R"({"model": {"vocab": {"<0xE4>": null}}})", "<0xE4>"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(refuses([&] { const Tokenizer tokenizer(piece_variant("prepend", bad.first)); }, {bad.second}));
  }
  // llama.cpp would join the halves of the first, and the two spaces that the second keeps apart.
  EXPECT_TRUE(refuses([] { to_gguf(piece_variant("prepend", R"({"model": {"merges": []}})")); }, {"scores"}));
  EXPECT_TRUE(refuses([] { to_gguf(piece_variant("splitting")); }, {"scores", "▁▁"}));
}

TEST(Tiktoken, GivesTheIdsOfTiktokenAndNanochatsChat) {
  const Json expected = read_json("pytorch/expected.json")["nanochat"];
  const std::string pickle = read_file(data_path("pytorch/nanochat/tokenizer.pkl"));
  const Tokenizer tokenizer(load({{"tokenizer.pkl", pickle}}));
  for (size_t i = 0; i < expected["texts"].size(); ++i) {
    const std::string text = expected["texts"][i];
    EXPECT_EQ(tokenizer.encode(text), expected["ids"][i].get<Ids>()) << text;
  }
  const std::vector<ChatMessage> chat = {{"system", "Be brief."}, {"user", "Hello"}};
  EXPECT_EQ(tokenizer.encode_plain(render_chat(tokenizer.vocabulary(), chat)), expected["chat"].get<Ids>());
  EXPECT_EQ(tokenizer.vocabulary().stop_ids, (Ids{404, 400}));
  EXPECT_TRUE(refuses([&] { load({{"tokenizer.pkl", pickle.substr(0, 900)}}); }, {"tokenizer.pkl", "ends too soon"}));
  EXPECT_TRUE(refuses([] { load({{"tokenizer.pkl", "\x80\x02}."}}); }, {"not a tiktoken Encoding"}));
}

TEST(VocabularyGguf, RefusesOtherKindsByName) {
  const auto read_with = [](const char* key, const GgufValue& value) {
    GgufMetadata metadata = to_gguf(load(tiny_files()));
    metadata.set(key, value);
    vocabulary_from_gguf(metadata);
  };
  EXPECT_TRUE(refuses([&] { read_with("tokenizer.ggml.model", std::string("t5")); }, {"model.gguf", "t5"}));
  EXPECT_TRUE(refuses([&] { read_with("tokenizer.ggml.pre", std::string("tekken")); }, {"tekken"}));
  EXPECT_TRUE(
      refuses([&] { read_with("tokenizer.ggml.token_type", GgufArray(std::vector<int32_t>{1})); }, {"1 token types"}));
}

void expect_rendering(const std::function<std::string()>& action, const Json& expected) {
  if (expected.is_null()) {
    EXPECT_TRUE(refuses([&] { action(); }, {"chat template"}));
  } else {
    EXPECT_NO_THROW(EXPECT_EQ(action(), expected.get<std::string>()));
  }
}

TEST(Chat, EvaluatesJinjaAsTransformersDoes) {
  const Json cases = read_json("text/chat_cases.json");
  for (const auto& item : cases["snippets"].items()) {
    SCOPED_TRACE(item.key());
    expect_rendering([&] { return render(item.key(), &cases["variables"]); }, item.value());
  }
}

TEST(Chat, RendersConversationsAsTransformersDoes) {
  const Json cases = read_json("text/chat_cases.json");
  Vocabulary vocabulary = load(tiny_files());
  for (const auto& item : cases["files"].items()) {
    vocabulary.chat_template = read_file(data_path(item.key()));
    for (size_t i = 0; i < cases["chats"].size(); ++i) {
      Json chat = cases["chats"][i];
      SCOPED_TRACE(item.key() + chat.dump());
      const Json tools = chat["tools"], variables = chat["variables"];
      const ChatOptions options{chat.value("add_generation_prompt", true), &tools, &variables};
      expect_rendering([&] { return render_chat(vocabulary, chat["messages"], options); }, item.value()[i]);
    }
  }
}

TEST(Chat, ChoosesTheTemplate) {
  Vocabulary vocabulary = load(tiny_files());
  vocabulary.named_templates["tool_use"] = "with tools";
  const std::vector<ChatMessage> messages = {{"user", "Hi"}};
  const Json tools = Json::array();
  EXPECT_EQ(render_chat(vocabulary, messages),
            "<|startoftext|><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
  EXPECT_EQ(render_chat(vocabulary, messages, {.tools = &tools}), "with tools");
  vocabulary.chat_template.clear();
  EXPECT_TRUE(refuses([&] { render_chat(vocabulary, messages); }, {"no chat template"}));
}

TEST(Chat, RefusesByNameAndWithinLimits) {
  const auto grow = [](const std::string& next) {
    return "{% set n = namespace(v='x') %}{% for i in range(999) %}{% set n.v = " + next + " %}{% endfor %}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {"\n\n{{ 1 | wordwrap }}", "line 3: the filter 'wordwrap'"},
      {"{{ 1 is prime }}", "the test 'prime'"},
      {"{% include 'other' %}", "the tag 'include'"},
      {"{{ 'a'.zfill(3) }}", "'zfill'"},
      {"{{ 2 ** 64 }}", "64 bits"},
      {"{{ raise_exception('No system turn') }}", "No system turn"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"},
      {"{{ " + std::string(9999, '(') + " }}", "too deeply"},
      {grow("[n.v]"), "too deeply"},
      {grow("[n.v, n.v]"), "too large"},
      {grow("n.v ~ n.v"), "too large"},
      {"{{ 'x' * 10 ** 12 }}", "too large"},
      {"{{ 'a' * 3000000 ~ 'b' in 'a' * 6000000 }}", "too many steps"},
      {"{{ ('a' * 6000000).rfind('a' * 3000000 ~ 'b') }}", "too many steps"},
      {"{{ ('a' * 3000000).strip('b' * 3000000 ~ 'a') }}", "too many steps"},
      {"{% set r = range(99999) %}{{ r | select('in', r) | first }}", "too many steps"},
      {"{{ ([[1]] * 99999) | sum(start=[]) | length }}", "too many steps"},
      {"{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too many steps"}};
  for (const auto& bad : cases) EXPECT_TRUE(refuses([&] { render(bad.first); }, {bad.second})) << bad.second;
}

}  // namespace
}  // namespace lfm
