#include "lib/verify/profile.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/text/splitter.h"
#include "lib/verify/probes.h"

namespace lfm {
namespace {

/// A float by its shortest decimal, so that 1e-05 prints as that.
double tidy(float value) {
  return std::stod(fmt::format("{}", double{value} == 0 || std::isnormal(value) ? value : 0));
}

bool is_close(const Json& a, const Json& b) {
  if (a.is_number_float() && b.is_number_float())
    return std::abs(a.get<double>() - b.get<double>()) <= 1e-4 * std::abs(a.get<double>());
  if (a.is_array() && b.is_array()) return std::equal(a.begin(), a.end(), b.begin(), b.end(), is_close);
  return a == b;
}

size_t first_difference(const Json& a, const Json& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

/// A few entries of a list, from `at` on.
std::string excerpt(const Json& list, size_t at) {
  Json part = Json::array();
  for (size_t i = at; i < std::min(at + 4, list.size()); ++i) part.push_back(list[i]);
  return dump_json(part);
}

std::string show_token(const Json& profile, const Json& id) {
  const Json& tokens = profile.at("tokens");
  if (id.is_null()) return "none";
  return id < tokens.size() ? fmt::format("{} ({})", dump_json(tokens.at(id.get<size_t>())), dump_json(id))
                            : dump_json(id);
}

bool holds(const Json& list, const Json& value) { return std::find(list.begin(), list.end(), value) != list.end(); }

void compare_tokens(const Json& source, const Json& file, Stage& stage) {
  const Json &ours = file.at("tokens"), &theirs = source.at("tokens");
  const auto token = [](const Json& tokens, size_t id) -> const Json& {
    static const Json kNone;
    return id < tokens.size() ? tokens[id] : kNone;
  };
  size_t count = 0, first = 0;
  for (size_t id = std::max(ours.size(), theirs.size()); id-- > 0;) {
    if (token(ours, id) != token(theirs, id)) ++count, first = id;
  }
  if (count > 0) {
    stage.failures.push_back(fmt::format("{} tokens differ; token {} is {}, and {} in the source", count, first,
                                         dump_json(token(ours, first)), dump_json(token(theirs, first))));
  }
  const Json &added = file.at("added"), &wanted = source.at("added");
  if (count == 0 && added != wanted) {
    const size_t at = first_difference(added, wanted);
    const bool lost = at == added.size() || (at < wanted.size() && wanted[at] < added[at]);
    stage.failures.push_back(fmt::format("{} is a special token only in the {}",
                                         show_token(source, lost ? wanted[at] : added[at]), lost ? "source" : "file"));
  }
  if (const Json &merges = file.at("merges"), &right = source.at("merges"); merges != right) {
    const size_t at = first_difference(merges, right);
    stage.failures.push_back(fmt::format("the merges differ from rank {}: {}, and {} in the source", at,
                                         excerpt(merges, at), excerpt(right, at)));
  }
}

void compare_special_ids(const Json& source, const Json& file, Stage& stage) {
  const auto differs = [&](const char* label, const char* key) {
    stage.failures.push_back(fmt::format("{} is {}, and {} in the source", label, show_token(file, file.at(key)),
                                         show_token(source, source.at(key))));
  };
  if (!source.at("bos").is_null() && !file.at("bos").is_null() && source.at("bos") != file.at("bos"))
    differs("BOS", "bos");
  if (source.at("empty text") != file.at("empty text")) {
    stage.failures.push_back(fmt::format("the ids added to every text (BOS, EOS) are {}, and {} in the source",
                                         dump_json(file.at("empty text")), dump_json(source.at("empty text"))));
  }
  const Json &stops = file.at("stops"), &right = source.at("stops");
  if (!source.at("eos").is_null() && !(holds(stops, source.at("eos")) && holds(right, file.at("eos"))))
    return differs("EOS", "eos");
  for (const Json& id : right) {
    if (!holds(stops, id)) stage.warnings.push_back(show_token(source, id) + " stops generation only in the source");
  }
  for (const Json& id : stops) {
    if (holds(right, id)) continue;
    (holds(source.at("added"), id) ? stage.warnings : stage.failures)
        .push_back(show_token(file, id) + " stops generation only in the file");
  }
}

}  // namespace

Json settings_profile(const Model& model, Container container) {
  const Settings& settings = model.settings;
  Json layers = Json::array();
  for (const LayerKind& layer : settings.layers) {
    constexpr const char* kMixers[] = {"attention", "conv", "gated deltanet", "mamba2", "slc2"};
    layers.push_back(std::string(layer.windowed ? "sliding " : "") + kMixers[std::to_underlying(layer.mixer)] +
                     (layer.feed_forward == FeedForward::Routed ? " with experts" : ""));
  }
  // A GGUF does not tell apart the families that share its architecture.
  const Family* first = find_family(model.family->gguf_architecture, &Family::gguf_architecture);
  Json profile = {{"family", (first != nullptr ? first : model.family)->model_type},
                  {"layer count", settings.layer_count},
                  {"list of layers", layers},
                  {"embedding's row count", settings.vocabulary},
                  {"hidden size", settings.hidden},
                  {"norm epsilon", tidy(settings.norm_epsilon)},
                  {"context", settings.context},
                  {"own head", model.find(Role::Head) != nullptr},
                  {"head count", settings.heads},
                  {"key-value head count", settings.kv_heads},
                  {"head size", settings.head_size},
                  {"use of attention biases", Json::array({settings.qkv_bias, settings.output_bias})},
                  {"RoPE theta", tidy(settings.rope_theta)},
                  {"RoPE scaling", rope_divisors(settings)},
                  {"RoPE gain", tidy(rope_gain(settings))}};
  profile.update({{"use of norms after each step", settings.post_norms},
                  {"use of attention gates", Json::array({settings.head_gates, settings.value_gates})},
                  {"count of rotated values", settings.rotary_size() - 2 * settings.still_pairs}});
  if (settings.has_window())
    profile.update({{"window", settings.window}, {"windows' RoPE theta", tidy(settings.window_rope_theta)}});
  if (settings.has_recurrence()) {
    profile.update({{"recurrent head count", settings.state_heads},
                    {"recurrent group count", settings.state_groups},
                    {"state size", settings.state_size},
                    {"recurrent head size", settings.state_head_size}});
  }
  constexpr const char* kPurposes[] = {"writing text", "encoding", "drafting"};
  profile.update({{"purpose", kPurposes[std::to_underlying(model.family->purpose)]},
                  {"cap on the logits", tidy(settings.logit_cap)},
                  {"use of a norm after the convolution", settings.conv_norm}});
  if (model.family->purpose == Purpose::Encoder)
    profile.update({{"use of both directions", settings.bidirectional}, {"pooling type", settings.pooling}});
  if (model.family->purpose == Purpose::Draft) {
    profile.update({{"list of the target's layers", settings.target_layers},
                    {"block size", settings.draft_block},
                    {"mask token", settings.mask_token},
                    {"sampling from the anchor", settings.samples_anchor}});
  }
  if (settings.has_convolution() || settings.has_recurrence()) profile["convolution's length"] = settings.conv_taps;
  if (settings.has(FeedForward::Dense)) profile["feed-forward width"] = settings.dense_width;
  if (settings.has(FeedForward::Routed)) {
    profile.update({{"expert count", settings.experts},
                    {"count of experts used (top-k)", settings.experts_used},
                    {"experts' width", settings.expert_width},
                    {"shared expert's width", settings.shared_width},
                    {"gating function", settings.gating == Gating::Softmax ? "softmax" : "sigmoid"},
                    {"normalization of routing weights", settings.normalize_routing}});
    // A GGUF has this folded into its weights, where the later stages see it.
    if (container != Container::Gguf) profile["routed scale"] = tidy(settings.routed_scale);
  }
  return profile;
}

Json tokenizer_profile(const Tokenizer& tokenizer) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  Json tokens = Json::array(), added = Json::array(), probes = Json::array();
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    tokens.push_back(vocabulary.types[id] == TokenType::kUnused ? Json() : Json(vocabulary.tokens[id]));
    if (is_added(vocabulary.types[id])) added.push_back(id);
  }
  for (const std::string& text : tokenizer_probes()) probes.push_back(tokenizer.encode_plain(text));
  // Two split patterns can give the probes the same ids by luck of the vocabulary, but not the same pieces.
  Json pieces = Json::array();
  const Splitter splitter(vocabulary.split, vocabulary.where);
  for (const std::string& text : tokenizer_probes())
    splitter.split(text, [&](std::string_view piece) { pieces.push_back(piece); });
  const auto id = [](std::optional<TokenId> token) { return token ? Json(*token) : Json(); };
  Json profile = {{"bos", id(vocabulary.bos)},
                  {"eos", id(vocabulary.eos)},
                  {"stops", vocabulary.stop_ids},
                  {"empty text", tokenizer.encode("")}};
  profile["probes"] = std::move(probes);
  profile["pieces"] = std::move(pieces);
  profile["added"] = std::move(added);
  profile["merges"] = comparable_merges(vocabulary);
  profile["tokens"] = std::move(tokens);
  return profile;
}

Json template_profile(const Vocabulary& vocabulary) {
  if (vocabulary.chat_template.empty()) return nullptr;
  const Json probes = chat_probes();
  Json prompts = Json::object();
  for (const auto& probe : probes.items()) {
    const Json& chat = probe.value();
    const auto part = [&](const char* key) { return chat.contains(key) ? &chat[key] : nullptr; };
    Json& prompt = prompts[probe.key()];  // Stays null where the template refuses.
    Findings().attempt("template", [&] {
      prompt = render_chat(vocabulary, chat["messages"],
                           {chat.value("add_generation_prompt", true), part("tools"), part("variables")});
    });
  }
  return {{"text", vocabulary.chat_template}, {"prompts", prompts}};
}

void compare_settings(const Json& source, const Json& file, Stage& stage) {
  int compared = 0;
  for (const auto& item : source.items()) {
    const std::string& key = item.key();
    if (!file.contains(key)) continue;
    ++compared;
    const Json &right = item.value(), &found = file[key];
    if (is_close(right, found)) continue;
    if (key == "own head") {
      // A file may hold a copy of a tied head, which the tensor stage compares with the embedding.
      if (right == true) stage.failures.emplace_back("the head is tied to the embedding, but the source has its own");
    } else if (right.is_array()) {
      const size_t at = first_difference(right, found);
      stage.failures.push_back(fmt::format("the {} differs from entry {}: {}, and {} in the source", key, at,
                                           excerpt(found, at), excerpt(right, at)));
    } else {
      (key == "context" && found < right ? stage.warnings : stage.failures)
          .push_back(fmt::format("the {} is {}, and {} in the source", key, dump_json(found), dump_json(right)));
    }
  }
  stage.ran = true;
  stage.summary = fmt::format("{} settings compared", compared);
}

void compare_tokenizers(const Json& source, const Json& file, Stage& stage) {
  compare_tokens(source, file, stage);
  compare_special_ids(source, file, stage);
  if (const Json &right = source.at("pieces"), &found = file.at("pieces"); right != found) {
    const size_t at = first_difference(right, found);
    stage.failures.push_back(fmt::format("the split pattern cuts text into {}, and the source's into {}",
                                         excerpt(found, at), excerpt(right, at)));
  }
  const std::vector<std::string> texts = tokenizer_probes();
  for (size_t i = 0; i < texts.size(); ++i) {
    const Json &right = source.at("probes").at(i), &found = file.at("probes").at(i);
    if (right == found) continue;
    const size_t at = first_difference(right, found);
    stage.failures.push_back(fmt::format("the text {} gets the ids {} from position {}, and {} in the source",
                                         dump_json(texts[i].substr(0, 48)), excerpt(found, at), at,
                                         excerpt(right, at)));
    break;
  }
  stage.ran = true;
  stage.summary =
      fmt::format("{} tokens, their merges and the ids of {} texts compared", source.at("tokens").size(), texts.size());
}

void compare_templates(const Json& source, const Json& file, Stage& stage) {
  if (source.is_null()) {
    stage.summary = "the source has no chat template";
    if (!file.is_null()) stage.warnings.emplace_back("the file has a chat template, and the source has none");
    return;
  }
  if (file.is_null()) {
    stage.failures.emplace_back("the file has no chat template, but the source has one");
    return;
  }
  const bool same_text = source.at("text") == file.at("text");
  // A template that prints the date renders otherwise than on the day that a reference was saved.
  const bool dated = same_text && file.at("text").get<std::string>().find("strftime_now") != std::string::npos;
  int compared = 0;
  for (const auto& item : source.at("prompts").items()) {
    if (item.value().is_null()) continue;
    ++compared;
    const Json& found = file.at("prompts").at(item.key());
    if (found.is_null()) {
      stage.failures.push_back(fmt::format("with {}, only the source's template renders", item.key()));
    } else if (found != item.value() && !dated) {
      const std::string ours = found, theirs = item.value();
      const auto at = static_cast<size_t>(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
      const size_t from = at - std::min<size_t>(at, 12);
      stage.failures.push_back(fmt::format("with {}, the prompt has {} where the source's has {}", item.key(),
                                           dump_json(ours.substr(from, 40)), dump_json(theirs.substr(from, 40))));
    }
  }
  if (!same_text && stage.failures.empty())
    stage.warnings.emplace_back("the template's text differs from the source's, though no prompt that was tried does");
  stage.ran = compared > 0;
  stage.summary = compared > 0 ? fmt::format("{} rendered conversations compared", compared)
                               : "the source's template renders none of the conversations";
}

}  // namespace lfm
