#include "lib/check/diff.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "lib/model/binding.h"
#include "lib/model/config.h"
#include "lib/model/forms.h"
#include "lib/model/vision.h"
#include "lib/support/thread_pool.h"
#include "lib/text/sentence_piece.h"
#include "quant/codec.h"

namespace lfm {
namespace {

using TensorMap = std::map<std::string, Tensor>;
using TensorPair = std::pair<Tensor, Tensor>;

bool is_gguf(const Checkpoint& checkpoint) { return checkpoint.container == Container::Gguf; }

/// The GGUF keys of the tokenizer, or the others.
Json gguf_keys(const Checkpoint& checkpoint, bool of_tokenizer) {
  Json::object_t keys;
  for (const auto& [key, value] : checkpoint.metadata.entries()) {
    if (key.starts_with("tokenizer.") == of_tokenizer && !key.starts_with("split."))
      keys.emplace_back(key, to_json(value));
  }
  return keys;
}

Json stored_keys(const Checkpoint& checkpoint) {
  if (is_gguf(checkpoint)) return gguf_keys(checkpoint, false);
  Json keys = json_asset(checkpoint, "config.json");
  for (const std::string name : {"generation_config", "processor_config", "preprocessor_config"}) {
    if (Json more = json_asset(checkpoint, name + ".json"); !more.empty()) keys[name] = std::move(more);
  }
  return keys;
}

TensorMap by_stored_name(const Checkpoint& checkpoint) {
  TensorMap tensors;
  for (const Tensor& tensor : checkpoint.tensors) tensors.emplace(tensor.name, tensor);
  return tensors;
}

/// In one row order, under the names that the family of `naming` has in a checkpoint, with a layer's experts as one.
TensorMap by_role(const Model& model, const Model& naming, bool tiled) {
  TensorMap tensors;
  for (const Weight& weight : with_tiled_heads(with_pairs(model, false), tiled).weights) {
    const bool named = std::ranges::contains(naming.family->tensors, weight.role, &TensorName::role);
    std::string name = (named ? naming : model).family->checkpoint_name(weight.role, weight.layer);
    if (is_expert(weight.role)) name.replace(name.rfind(".0."), 3, ".*.");
    Tensor& tensor = tensors[name] = weight.tensor;
    tensor.name = name;
  }
  return tensors;
}

/// What has no role goes by its stored name, which means nothing across formats.
void add_tensors_left_out(const Checkpoint& checkpoint, const Model& model, bool across, TensorMap& tensors,
                          Difference& out) {
  std::vector<Tensor> others = tensors_left_out(checkpoint, model);
  if (across && !others.empty()) {
    return out.notes.push_back(fmt::format("{} tensors beside the language model, such as {}, are not compared",
                                           others.size(), others.front().name));
  }
  const std::string_view level = model.vision ? model.vision->family().optional_level : "";
  for (Tensor& tensor : others) {
    if (const size_t at = tensor.name.find(level); at != std::string::npos) tensor.name.erase(at, level.size());
    tensors.emplace(tensor.name, tensor);
  }
}

std::string describe(const Tensor& tensor) {
  return fmt::format("{} {}", name_of(tensor.type), to_string(tensor.shape));
}

/// Returns the pairs that have one shape.
std::vector<TensorPair> match_tensors(const TensorMap& a, const TensorMap& b, Difference& out) {
  std::vector<TensorPair> pairs;
  for (const auto& [name, tensor] : a) {
    const auto found = b.find(name);
    if (found == b.end()) {
      out.tensors.push_back({Change::Removed, name, describe(tensor), {}});
      continue;
    }
    ++out.tensors_in_both;
    const Tensor& other = found->second;
    if (tensor.type != other.type || tensor.shape != other.shape) {
      out.tensors.push_back({Change::Changed, name, describe(tensor), describe(other)});
    }
    if (tensor.shape == other.shape) pairs.emplace_back(tensor, other);
  }
  for (const auto& [name, tensor] : b) {
    if (!a.contains(name)) out.tensors.push_back({Change::Added, name, {}, describe(tensor)});
  }
  return pairs;
}

struct Distance {
  double error = 0, energy = 0, worst = 0;  ///< Two sums of squares, and the largest difference.

  /// Uses up both arrays.
  void add(std::vector<float>& a, std::vector<float>& b) {
    if (!std::isfinite(max_magnitude(a))) {
      for (size_t i = 0; i < a.size(); ++i) {
        if (std::isnan(a[i]) ? std::isnan(b[i]) : std::isinf(a[i]) && a[i] == b[i]) a[i] = b[i] = 0;
      }
    }
    // Separate sums let the compiler use vectors.
    constexpr size_t kLanes = 4;
    for (std::vector<float>* values : {&a, &b}) values->resize((values->size() + kLanes - 1) / kLanes * kLanes);
    double errors[kLanes] = {}, energies[kLanes] = {}, largest[kLanes] = {};
    for (size_t i = 0; i < a.size(); i += kLanes) {
#pragma GCC unroll 4
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const double x = a[i + lane], square = (x - b[i + lane]) * (x - b[i + lane]);
        energies[lane] += x * x;
        errors[lane] += square;
        largest[lane] = std::max(largest[lane], square);
      }
    }
    for (size_t lane = 0; lane < kLanes; ++lane) {
      error += errors[lane];
      energy += energies[lane];
      worst = std::max(worst, std::sqrt(largest[lane]));
    }
  }
};

/// Nothing if the two hold the same values.
std::optional<ValueChange> compare_values(const Tensor& a, const Tensor& b,
                                          const std::function<void(uint64_t)>& advance) {
  constexpr int64_t kChunkValues = 1 << 20;
  const bool decodable = can_decode(a.type) && can_decode(b.type);
  const int64_t total = decodable ? a.elements() : static_cast<int64_t>(a.bytes);
  if (!decodable && a.bytes != b.bytes) return ValueChange{a.name, {}, {}};

  bool differs = false;
  Distance distance;
  std::vector<std::byte> bytes_a, bytes_b;
  std::vector<float> values_a, values_b;
  // Whole rows, because a view of a tensor serves nothing less.
  const int64_t row = decodable ? std::max<int64_t>(a.row_length(), 1) : 1;
  const int64_t step = std::max<int64_t>(kChunkValues / row, 1) * row;
  for (int64_t at = 0; at < total; at += step) {
    const int64_t count = std::min(step, total - at);
    const auto fetch = [&](const Tensor& tensor, std::vector<std::byte>& bytes, std::vector<float>& values) {
      bytes.resize(decodable ? bytes_for(tensor.type, count) : count);
      tensor.source->read(tensor.offset + (decodable ? bytes_for(tensor.type, at) : at), bytes);
      values.resize(decodable ? count : 0);
      if (decodable) decode(tensor.type, bytes, values);
    };
    fetch(a, bytes_a, values_a);
    fetch(b, bytes_b, values_b);
    if (!decodable && bytes_a != bytes_b) differs = true;
    distance.add(values_a, values_b);
    advance(bytes_a.size());
  }
  const auto [error, energy, worst] = distance;
  if (!differs && error == 0) return std::nullopt;
  if (!decodable || !std::isfinite(error)) return ValueChange{a.name, {}, {}};
  return ValueChange{a.name, energy > 0 ? std::optional(std::sqrt(error / energy)) : std::nullopt, worst};
}

void diff_values(std::vector<TensorPair> pairs, const DiffOptions& options, Difference& out) {
  // An 8-bit float means nothing without its scales, so it is compared only with its like.
  const auto stands_alone = [](Type type) { return can_decode(type) && (is_plain_float(type) || is_quantized(type)); };
  const size_t skipped = std::erase_if(pairs, [&](const TensorPair& pair) {
    return pair.first.type != pair.second.type && !(stands_alone(pair.first.type) && stands_alone(pair.second.type));
  });
  if (skipped > 0)
    out.notes.push_back(
        fmt::format("the values of {} tensors are not compared: their types cannot be decoded alike", skipped));

  uint64_t total = 0, done = 0;
  for (const TensorPair& pair : pairs) total += pair.first.bytes;
  std::mutex mutex;
  const auto advance = [&](uint64_t bytes) {
    const std::lock_guard lock(mutex);
    if (options.progress) options.progress("comparing", done += bytes, total);
  };
  std::vector<std::optional<ValueChange>> changes(pairs.size());
  ThreadPool(options.threads).for_each(std::ssize(pairs), [&](int64_t i, int /*thread*/) {
    changes[i] = compare_values(pairs[i].first, pairs[i].second, advance);
  });
  for (std::optional<ValueChange>& change : changes) {
    if (change) out.values.push_back(std::move(*change));
  }
  std::ranges::stable_sort(out.values, std::greater(),
                           [](const ValueChange& change) { return change.relative_error.value_or(HUGE_VAL); });
  out.values_compared = std::ssize(pairs);
}

void diff_template(const std::string& name, std::string_view a, std::string_view b, Difference& out) {
  if (a == b) return;
  if (a.empty() || b.empty())
    return out.chat_template.push_back(fmt::format("{} is {}", name, a.empty() ? "added" : "removed"));
  const auto at = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  const size_t from = at - std::min<size_t>(at, 12);
  out.chat_template.push_back(fmt::format("{} differs from line {}: {} -> {}", name,
                                          std::ranges::count(a.substr(0, at), '\n') + 1, dump_json(a.substr(from, 40)),
                                          dump_json(b.substr(from, 40))));
}

template <class T>
void diff_list(const char* what, const std::vector<T>& a, const std::vector<T>& b, Difference& out) {
  if (a.size() != b.size()) out.tokenizer.push_back(fmt::format("{}: {} -> {} entries", what, a.size(), b.size()));
  size_t count = 0, first = 0;
  for (size_t i = std::min(a.size(), b.size()); i-- > 0;) {
    if (a[i] != b[i]) ++count, first = i;
  }
  if (count == 0) return;
  out.tokenizer.push_back(fmt::format("{}: {} changed, first at {}: {} -> {}", what, count, first, dump_json(a[first]),
                                      dump_json(b[first])));
}

void diff_vocabularies(Vocabulary a, const Vocabulary& b, Difference& out) {
  diff_list("tokens", a.tokens, b.tokens, out);
  if (a.tokens.size() == b.tokens.size()) diff_list("token types", a.types, b.types, out);
  diff_list("merges", comparable_merges(a), comparable_merges(b), out);
  diff_list("split patterns", a.split, b.split, out);
  const auto settings = [](const Vocabulary& of) {
    const auto id = [](std::optional<TokenId> token) { return token ? Json(*token) : Json(); };
    return Json{{"bos", id(of.bos)},
                {"eos", id(of.eos)},
                {"pad", id(of.pad)},
                {"unk", id(of.unk)},
                {"stop ids", of.stop_ids},
                {"add BOS", of.add_bos},
                {"add EOS", of.add_eos},
                {"NFC", of.nfc},
                {"ignore merges", of.ignore_merges},
                {"spaces", name_of(of.spelling)}};
  };
  for (const KeyChange& change : diff_keys(settings(a), settings(b))) {
    out.tokenizer.push_back(fmt::format("{}: {} -> {}", change.key, change.before, change.after));
  }
  if (a.added_rules != b.added_rules) out.tokenizer.emplace_back("added tokens are matched by other rules");

  diff_template("the template", a.chat_template, b.chat_template, out);
  for (const auto& named : b.named_templates) a.named_templates.try_emplace(named.first);
  for (const auto& [name, text] : a.named_templates) {
    diff_template("the template " + name, text, b.named_templates.contains(name) ? b.named_templates.at(name) : "",
                  out);
  }
}

/// For tokenizers of a kind that we do not read: what is stored, by file or by GGUF key.
std::map<std::string, std::string> stored_tokenizer(const Checkpoint& checkpoint) {
  std::map<std::string, std::string> parts;
  const Json keys = gguf_keys(checkpoint, true);
  for (const auto& key : keys.items())
    parts[key.key()] = key.value().is_string() ? key.value().get<std::string>() : dump_json(key.value());
  for (const char* file : {"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja"}) {
    if (std::optional<std::string> content = checkpoint.asset(file)) parts[file] = without_bom(*content);
  }
  const Json settings = json_asset(checkpoint, "tokenizer_config.json");
  for (const auto& key : settings.items()) parts["tokenizer_config.json: " + key.key()] = dump_json(key.value());
  return parts;
}

void diff_tokenizers(const Checkpoint& a, const Checkpoint& b, Difference& out) {
  Findings findings;
  if (findings.attempt("tokenizer", [&] { diff_vocabularies(load_vocabulary(a), load_vocabulary(b), out); })) return;
  auto before = stored_tokenizer(a), after = stored_tokenizer(b);
  if (before.empty() != after.empty()) {
    out.tokenizer.emplace_back(before.empty() ? "only the second has one" : "only the first has one");
  } else if (is_gguf(a) != is_gguf(b) && !before.empty()) {
    out.notes.push_back("the tokenizers and templates are not compared: " + findings.first_error()->cause);
  } else {
    for (const auto& part : after) before.try_emplace(part.first);
    for (const auto& [name, content] : before) {
      if (name.contains("chat_template")) {
        diff_template(name, content, after[name], out);
      } else if (content != after[name]) {
        out.tokenizer.push_back(name + " differs");
      }
    }
  }
}

}  // namespace

bool Difference::any() const {
  return !keys.empty() || !tensors.empty() || !values.empty() || !tokenizer.empty() || !chat_template.empty();
}

Difference diff_models(const Checkpoint& a, const Checkpoint& b, const DiffOptions& options) {
  Difference out;
  TensorMap tensors_a = by_stored_name(a), tensors_b = by_stored_name(b);
  const bool across = is_gguf(a) != is_gguf(b);
  const bool same_names =
      std::ranges::equal(tensors_a, tensors_b, {}, &TensorMap::value_type::first, &TensorMap::value_type::first);

  Findings findings;
  std::optional<Model> model_a, model_b;
  if (across || !same_names) model_a = describe_model(a, findings);
  if (model_a) model_b = describe_model(b, findings);
  if (model_b) {
    // A GGUF's order, since moving the columns of its quantized matrices would hide their type.
    const bool tiled = model_a->heads_tiled || model_b->heads_tiled;
    tensors_a = by_role(*model_a, *model_a, tiled);
    tensors_b = by_role(*model_b, *model_a, tiled);
    out.notes.push_back(
        fmt::format("tensors are matched by role; as stored there are {} and {}", a.tensors.size(), b.tensors.size()));
    add_tensors_left_out(a, *model_a, across, tensors_a, out);
    add_tensors_left_out(b, *model_b, across, tensors_b, out);
  } else if (across) {
    out.notes.push_back("keys and tensors are matched by their stored names, because " + findings.first_error()->cause);
  }
  out.keys = across && model_b ? diff_keys(write_config(*model_a), write_config(*model_b))
                               : diff_keys(stored_keys(a), stored_keys(b));
  std::vector<TensorPair> pairs = match_tensors(tensors_a, tensors_b, out);
  diff_tokenizers(a, b, out);
  if (options.values) diff_values(std::move(pairs), options, out);
  return out;
}

}  // namespace lfm
