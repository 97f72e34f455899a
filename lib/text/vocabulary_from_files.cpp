// Joins tokenizer.json with the special tokens and templates that a model's other files hold.
#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "formats/error.h"
#include "formats/json.h"
#include "formats/limits.h"
#include "lib/text/added_tokens.h"
#include "lib/text/tiktoken.h"
#include "lib/text/token_table.h"
#include "lib/text/tokenizer_json.h"
#include "lib/text/unicode.h"
#include "lib/text/vocabulary.h"

namespace lfm {
namespace {

/// A small JSON file, which reads as empty if it is absent.
struct Settings {
  std::string name;
  Json content = Json::object();

  Json operator[](const std::string& key) const {
    const Json value = content.value(key, Json());
    const Json nested = value.is_null() ? content.value("text_config", Json()) : Json();
    return nested.is_object() ? nested.value(key, Json()) : value;
  }
};

/// A token is given as its text, or as an object that holds it.
Json content_of(const Json& token) { return token.is_object() ? token.value("content", Json()) : token; }

bool has_word(std::string_view text, std::string_view word) {
  const auto is_letter = [&](size_t at) {
    return at < text.size() && (std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_');
  };
  for (size_t at = text.find(word); at < text.size(); at = text.find(word, at + 1)) {
    if ((at == 0 || !is_letter(at - 1)) && !is_letter(at + word.size())) return true;
  }
  return false;
}

class Loader {
 public:
  Loader(const AssetReader& read, const std::string& where) : read_(read), where_(where) {}

  Vocabulary load() {
    const auto text = read_("tokenizer.json");
    if (!text) {
      if (auto pickle = read_("tokenizer.pkl")) return parse_tiktoken_pickle(*std::move(pickle), path("tokenizer.pkl"));
      throw Error(where_, "there is no tokenizer.json",
                  "Copy it from the base model, or save the tokenizer with transformers' save_pretrained");
    }
    vocabulary_ = parse_tokenizer_json(*text, path("tokenizer.json"));
    vocabulary_.where = where_;
    tokenizer_config_ = settings("tokenizer_config.json");
    special_map_ = settings("special_tokens_map.json");
    config_ = settings("config.json");
    generation_ = settings("generation_config.json");
    read_extra_tokens();
    read_templates();
    read_special_ids();
    note_unheeded_tokens();
    return std::move(vocabulary_);
  }

 private:
  std::string path(const std::string& name) const { return where_ + (where_.ends_with('/') ? "" : "/") + name; }
  void note(std::string text) { vocabulary_.notes.push_back(std::move(text)); }

  [[noreturn]] void malformed(const Settings& file, const std::string& key, std::string_view wanted) const {
    throw Error(path(file.name), fmt::format("{} is not {}", key, wanted), "Mend the file or download it again");
  }

  Settings settings(const std::string& name) const {
    const auto text = read_(name);
    return {name, text ? parse_json_object(*text, path(name)) : Json::object()};
  }

  void read_extra_token(const Settings& file, int64_t id, const std::string& text, bool special,
                        const AddedTokenRules& rules) {
    const bool is_free = id < 0 || id >= std::ssize(vocabulary_.tokens) || vocabulary_.types[id] == TokenType::kUnused;
    if (!is_free && vocabulary_.tokens[id] != text) {
      note(fmt::format(R"(token {} is "{}" in tokenizer.json, which is used, but "{}" in {})", id,
                       vocabulary_.tokens[id], text, file.name));
    } else if (is_free || !is_added(vocabulary_.types[id])) {
      add_token(vocabulary_, id, text, special, rules);
      note(fmt::format("{} adds the token \"{}\", which the added_tokens of tokenizer.json lack", file.name, text));
    } else if (&file == &tokenizer_config_ && !match_alike(static_cast<TokenId>(id), rules)) {
      note(
          fmt::format("the token \"{}\" has one lstrip, rstrip, single_word or normalized in tokenizer.json, which is "
                      "used, and another in {}",
                      text, file.name));
    }
  }

  bool match_alike(TokenId id, AddedTokenRules rules) const {
    const auto found = vocabulary_.added_rules.find(id);
    const AddedTokenRules own = found == vocabulary_.added_rules.end() ? AddedTokenRules() : found->second;
    if (!normalized(vocabulary_, "")) rules.normalized = own.normalized;  // There is no normalizer.
    return rules == own;
  }

  /// transformers turns to special_tokens_map.json and added_tokens.json only where this table is absent.
  bool is_older_layout() const { return !tokenizer_config_.content.contains("added_tokens_decoder"); }

  /// transformers adds the tokens that only the files beside tokenizer.json list.
  void read_extra_tokens() {
    const Settings older = is_older_layout() ? settings("added_tokens.json") : Settings();
    for (const auto& item : older.content.items()) {
      if (!item.value().is_number_integer()) malformed(older, item.key(), "an id");
      read_extra_token(older, item.value(), item.key(), false, {.normalized = true});
    }
    const Json listed = tokenizer_config_["added_tokens_decoder"];
    for (const auto& item : listed.items()) {
      const Json& token = item.value();
      if (!token.is_object() || !token.value("content", Json()).is_string() || item.key().empty() ||
          item.key().find_first_not_of("0123456789") != std::string::npos) {
        malformed(tokenizer_config_, "added_tokens_decoder", "a table of tokens by id");
      }
      const int64_t id = std::strtoll(item.key().c_str(), nullptr, 10);
      const std::string text = token["content"];
      const auto flag = [&](const char* key) { return token.value(key, Json()) == true; };
      const bool normalizes = token.value("normalized", Json()).is_null() ? !flag("special") : flag("normalized");
      read_extra_token(tokenizer_config_, id, text, flag("special"),
                       {flag("lstrip"), flag("rstrip"), flag("single_word"), normalizes});
    }
  }

  bool templates_use(const std::string& variable) const {
    return has_word(vocabulary_.chat_template, variable) ||
           std::ranges::any_of(vocabulary_.named_templates,
                               [&](const auto& named) { return has_word(named.second, variable); });
  }

  /// transformers makes an added token of each one that these files name, and shows it to the template by that name.
  void note_unheeded_tokens() {
    std::unordered_set<std::string> seen;
    for (size_t id = 0; id < vocabulary_.tokens.size(); ++id) {
      if (is_added(vocabulary_.types[id])) seen.insert(vocabulary_.tokens[id]);
    }
    const auto check = [&](const Settings& file, const std::string& key, const Json& token) {
      const Json content = content_of(token);
      const std::string text = content.is_string() ? content.get<std::string>() : std::string();
      if (text.empty()) return;
      const bool is_role = key == "bos_token" || key == "eos_token" || key == "pad_token" || key == "unk_token";
      if (!is_role && key.ends_with("_token") && templates_use(key))
        note(fmt::format("the chat template uses {} of {}, which is left undefined", key, file.name));
      if (!seen.insert(text).second) return;
      if (is_role && !std::ranges::contains(vocabulary_.tokens, text)) return;  // `named_id` notes these.
      note(fmt::format("{} names \"{}\" in {}, but it is no added token of tokenizer.json, so it is read as plain text",
                       file.name, text, key));
    };
    for (const Settings* file : {&tokenizer_config_, &special_map_}) {
      if (file == &special_map_ && !is_older_layout()) continue;
      for (const auto& item : file->content.items()) {
        if (item.key().ends_with("_token")) check(*file, item.key(), item.value());
        if (item.key() != "additional_special_tokens" && item.key() != "extra_special_tokens") continue;
        for (const auto& one : item.value().items())
          check(*file, item.value().is_object() ? one.key() : item.key(), one.value());
      }
    }
    if (tokenizer_config_["split_special_tokens"] == true)
      note("tokenizer_config.json sets split_special_tokens, but special tokens are kept whole");
  }

  std::optional<std::string> template_file(const std::string& name) const {
    const auto text = read_(name);
    if (!text) return std::nullopt;
    if (unicode::find_invalid(*text) != std::string::npos) {
      throw Error(path(name), "the chat template is not UTF-8", "Save it as UTF-8");
    }
    return unicode::with_unix_newlines(without_bom(*text));
  }

  using Templates = std::map<std::string, std::string>;

  Templates templates_in(const Settings& file) const {
    const Json value = file["chat_template"];
    if (value.is_string()) return {{"default", unicode::with_unix_newlines(value.get<std::string>())}};
    if (value.size() > limits::kNamedTemplates)
      malformed(file, "chat_template", fmt::format("a list of at most {} templates", limits::kNamedTemplates));
    Templates templates;
    for (const Json& entry : value) {
      if (!entry.is_object() || !entry.value("name", Json()).is_string() ||
          !entry.value("template", Json()).is_string()) {
        malformed(file, "chat_template", "text or a list of named templates");
      }
      templates[entry["name"]] = unicode::with_unix_newlines(entry["template"].get<std::string>());
    }
    return templates;
  }

  void read_templates() {
    Templates chosen;
    std::string source = "chat_template.jinja";
    if (auto text = template_file(source)) chosen["default"] = *std::move(text);
    if (auto text = template_file("additional_chat_templates/tool_use.jinja")) chosen["tool_use"] = *std::move(text);
    for (const Settings& file : {tokenizer_config_, settings("chat_template.json")}) {
      Templates found = templates_in(file);
      if (chosen.empty()) {
        chosen = std::move(found);
        source = file.name;
      } else if (!found.empty() && found != chosen) {
        note(fmt::format("{} and {} hold different chat templates; the first is used", source, file.name));
      }
    }
    if (auto main = chosen.extract("default")) vocabulary_.chat_template = std::move(main.mapped());
    vocabulary_.named_templates = std::move(chosen);
  }

  /// The token that the tokenizer's own files give for a role such as "eos".
  std::optional<TokenId> named_id(const std::string& role) {
    const std::string key = role + "_token";
    const Json first = content_of(tokenizer_config_[key]), second = content_of(special_map_[key]);
    if (is_older_layout() && !first.is_null() && !second.is_null() && first != second) {
      note(fmt::format("{} is {} in {}, which is used, but {} in {}", key, dump_json(first), tokenizer_config_.name,
                       dump_json(second), special_map_.name));
    }
    for (const Settings* file : {&tokenizer_config_, &special_map_}) {
      const Json value = content_of((*file)[key]);
      if (value.is_null()) continue;
      if (!value.is_string()) malformed(*file, key, "a token");
      const auto found = std::ranges::find(vocabulary_.tokens, value.get<std::string>());
      if (found != vocabulary_.tokens.end()) return static_cast<TokenId>(found - vocabulary_.tokens.begin());
      note(fmt::format("{} gives {} as {}, which is not in the vocabulary", file->name, key, dump_json(value)));
    }
    return std::nullopt;
  }

  /// The ids that a model's config gives for a role, noting it if `chosen` is not among them.
  std::vector<TokenId> listed_ids(const Settings& file, const std::string& role, std::optional<TokenId> chosen) {
    const std::string key = role + "_token_id";
    const Json listed = file[key];
    std::vector<TokenId> ids;
    for (const Json& value : listed) {  // A number iterates as a list of one.
      if (!value.is_number_integer()) malformed(file, key, "an id or a list of ids");
      const int64_t id = value;
      if (id >= std::ssize(vocabulary_.tokens)) {
        note(fmt::format("{} gives {} as {}, which is past the vocabulary", file.name, key, id));
      } else if (id >= 0) {
        ids.push_back(static_cast<TokenId>(id));
      }
    }
    if (chosen && !ids.empty() && !std::ranges::contains(ids, *chosen)) {
      note(fmt::format("{} gives {} as {}, but the tokenizer's {}_token is {} (\"{}\")", file.name, key,
                       dump_json(listed), role, *chosen, vocabulary_.tokens[*chosen]));
    }
    return ids;
  }

  /// For BOS and EOS. What the post-processor adds wins, since the model was trained with it.
  void read_end_token(const std::string& role, bool added, std::optional<TokenId>& id) {
    const auto named = named_id(role);
    if (added && named && named != id) {
      note(fmt::format("tokenizer.json adds token {} as {}, but {}_token is {}", *id, role, role, *named));
    }
    if (!added) id = named;
    const std::string key = fmt::format("add_{}_token", role);
    if (const Json wish = tokenizer_config_[key]; wish.is_boolean() && wish != added) {
      note(fmt::format("tokenizer_config.json sets {} to {}, but tokenizer.json, which is used, does the opposite", key,
                       !added));
    }
  }

  void read_special_ids() {
    Vocabulary& v = vocabulary_;
    read_end_token("bos", v.add_bos, v.bos);
    read_end_token("eos", v.add_eos, v.eos);
    v.pad = named_id("pad");
    if (const auto unk = named_id("unk")) v.unk = unk;
    const auto fall_back = [](std::optional<TokenId>& id, const std::vector<TokenId>& listed) {
      if (!id && !listed.empty()) id = listed.front();
    };
    // Where the tokenizer has no BOS, transformers renders `bos_token` as nothing, and so must we.
    if (v.bos || !v.chat_template.contains("bos_token")) {
      fall_back(v.bos, listed_ids(config_, "bos", v.add_bos ? v.bos : std::nullopt));
    }
    fall_back(v.pad, listed_ids(config_, "pad", std::nullopt));
    if (v.eos) v.stop_ids = {*v.eos};
    for (const Settings* file : {&config_, &generation_}) {
      for (const TokenId id : listed_ids(*file, "eos", v.eos)) {
        if (!std::ranges::contains(v.stop_ids, id)) v.stop_ids.push_back(id);
      }
    }
    fall_back(v.eos, v.stop_ids);
    for (const auto& [key, id] :
         {std::pair{"bos_token", v.bos}, {"eos_token", v.eos}, {"pad_token", v.pad}, {"unk_token", v.unk}}) {
      const bool named = !tokenizer_config_[key].is_null() || (is_older_layout() && !special_map_[key].is_null());
      if (!id || named || !templates_use(key)) continue;
      note(
          fmt::format("the chat template uses {}, which tokenizer_config.json lacks, so it gets \"{}\" here and "
                      "nothing in transformers",
                      key, v.tokens[*id]));
    }
  }

  const AssetReader& read_;
  const std::string& where_;
  Vocabulary vocabulary_;
  Settings tokenizer_config_, special_map_, config_, generation_;
};

}  // namespace

Vocabulary vocabulary_from_files(const AssetReader& read, const std::string& where) {
  return Loader(read, where).load();
}

}  // namespace lfm
