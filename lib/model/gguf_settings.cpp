#include "lib/model/gguf_settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "formats/limits.h"

namespace lfm {
namespace {

using Kind = RopeScaling::Kind;

struct Key {
  std::string_view name;
  SettingField field;
  bool required = true;
};

/// The keys of one value each that a family has. An absent optional one is zero.
std::vector<Key> keys_of(const Family& family) {
  std::vector<Key> keys = {{"block_count", &Settings::layer_count},
                           {"context_length", &Settings::context},
                           {"embedding_length", &Settings::hidden},
                           {"feed_forward_length", &Settings::dense_width, false},
                           {"attention.head_count", &Settings::heads},
                           {"attention.key_length", &Settings::head_size, false},
                           {"attention.layer_norm_rms_epsilon", &Settings::norm_epsilon},
                           {"rope.freq_base", &Settings::rope_theta, false},
                           {"vocab_size", &Settings::vocabulary, false}};
  if (family.defaults.conv_taps > 0) keys.push_back({"shortconv.l_cache", &Settings::conv_taps});
  if (family.defaults.experts > 0) {
    keys.insert(keys.end(), {{"expert_count", &Settings::experts},
                             {"expert_used_count", &Settings::experts_used},
                             {"expert_feed_forward_length", &Settings::expert_width}});
  }
  return keys;
}

constexpr const char* kKvHeads = "attention.head_count_kv";
constexpr const char* kLeadingDense = "leading_dense_block_count";
constexpr const char* kGating = "expert_gating_func";
constexpr const char* kScalingType = "rope.scaling.type";
constexpr const char* kScalingFactor = "rope.scaling.factor";
constexpr const char* kOriginalContext = "rope.scaling.original_context_length";
/// Keys that must repeat the head size.
constexpr const char* kHeadSizeEchoes[] = {"attention.value_length", "rope.dimension_count"};

class Reader {
 public:
  Reader(const Checkpoint& checkpoint, Model& model)
      : checkpoint_(checkpoint), metadata_(checkpoint.metadata), model_(model), settings_(model.settings) {}

  void read() {
    settings_ = model_.family->defaults;
    for (const Key& key : keys_of(*model_.family)) read_key(key);
    if (settings_.layer_count < 1 || settings_.layer_count > limits::kLayers) refuse("block_count", "is out of range");
    if (settings_.head_size == 0 && settings_.heads > 0) settings_.head_size = settings_.hidden / settings_.heads;
    if (settings_.rope_theta == 0) settings_.rope_theta = 1e4F;
    if (const Tensor* embedding = tensor(Role::Embedding, kNoLayer);
        embedding != nullptr && settings_.vocabulary == 0) {
      settings_.vocabulary = embedding->rows();
    }
    for (const char* name : kHeadSizeEchoes) {
      if (metadata_.integer(full(name)).value_or(settings_.head_size) != settings_.head_size) {
        refuse(name, "differs from the head size, which is not implemented");
      }
    }
    if (!metadata_.boolean(full("attention.causal")).value_or(true))
      refuse("attention.causal", "is false, so this is an encoder");
    if (metadata_.integer(full("pooling_type")).value_or(0) > 0) refuse("pooling_type", "marks an embedding model");
    if (metadata_.integer(full("attention.sliding_window")).value_or(0) > 0)
      refuse("attention.sliding_window", "is not implemented for this family");
    settings_.tied_head = tensor(Role::Head, kNoLayer) == nullptr;
    model_.origins.push_back({&Settings::tied_head, "the absence of a head", false});
    if (std::ranges::count(model_.family->keys, SettingField(&Settings::qkv_bias), &ConfigKey::field) > 0) {
      settings_.qkv_bias = tensor(Role::QueryBias, 0) != nullptr;
      settings_.output_bias = tensor(Role::AttentionOutBias, 0) != nullptr;
    }
    model_.pairs_adjacent = model_.family->gguf_pairs_adjacent;
    read_layers();
    read_rope_scaling();
  }

  void report_unread(Findings& findings) {
    if (model_.origin_of(&Settings::rope_theta).defaulted) {
      findings.add("missing-rope-base", Severity::Warning, model_.where,
                   full("rope.freq_base") + " is absent, so llama.cpp and lfmtool take 10000",
                   "Set it to the source's rope_theta with `lfmtool edit`");
    }
    for (const auto& [key, value] : metadata_.entries()) {
      if (!key.starts_with(prefix()) || read_.contains(key)) continue;
      findings.add("unknown-key", Severity::Warning, model_.where, key + " is not known for this family and is ignored",
                   "Compare with the source by `lfmtool verify`");
    }
  }

 private:
  std::string prefix() const { return std::string(model_.family->gguf_architecture) + "."; }
  const std::string& full(std::string_view name) { return *read_.insert(prefix() + std::string(name)).first; }

  [[noreturn]] void refuse(std::string_view name, std::string_view problem) {
    throw Error(model_.where, fmt::format("{} {}", full(name), problem), "Convert the model again");
  }

  const Tensor* tensor(const std::string& name) const {
    const auto found = std::ranges::find(checkpoint_.tensors, name, &Tensor::name);
    return found == checkpoint_.tensors.end() ? nullptr : &*found;
  }
  const Tensor* tensor(Role role, int layer) const { return tensor(model_.family->gguf_name(role, layer)); }

  /// The one value that a per-layer array has wherever it is not zero.
  int64_t uniform(std::string_view name, const std::vector<int64_t>& values) {
    const int64_t largest = values.empty() ? 0 : std::ranges::max(values);
    if (std::ranges::any_of(values, [&](int64_t value) { return value != 0 && value != largest; })) {
      refuse(name, "differs between layers, which is not implemented");
    }
    return largest;
  }

  void read_key(const Key& key) {
    const std::string& name = full(key.name);
    const bool present = metadata_.find(name) != nullptr;
    if (!present && key.required) refuse(key.name, "is missing");
    if (const auto* real = std::get_if<float Settings::*>(&key.field)) {
      settings_.** real = static_cast<float>(metadata_.real(name).value_or(0));
    } else {
      settings_.*std::get<int64_t Settings::*>(key.field) = present ? uniform(key.name, *metadata_.integers(name)) : 0;
    }
    model_.origins.push_back({key.field, name, !present});
  }

  void read_layers() {
    const auto stored = metadata_.integers(full(kKvHeads));
    model_.origins.push_back({&Settings::kv_heads, full(kKvHeads), !stored});
    std::vector<int64_t> kv_heads = stored.value_or(std::vector{settings_.heads});
    if (kv_heads.size() == 1) kv_heads.assign(settings_.layer_count, int64_t{kv_heads[0]});
    if (std::ssize(kv_heads) != settings_.layer_count) refuse(kKvHeads, "does not have one entry for each layer");
    settings_.kv_heads = std::max<int64_t>(uniform(kKvHeads, kv_heads), 1);

    int64_t dense = settings_.experts > 0 ? 0 : settings_.layer_count;
    if (model_.family->gguf_leading_dense) {
      dense = metadata_.integer(full(kLeadingDense)).value_or(0);
      const int64_t gating = metadata_.integer(full(kGating)).value_or(0);
      if (gating != 1 && gating != 2) refuse(kGating, "is neither 1 (softmax) nor 2 (sigmoid)");
      settings_.gating = gating == 1 ? Gating::Softmax : Gating::Sigmoid;
    }
    settings_.normalize_routing = settings_.experts > 0;
    for (int64_t i = 0; i < settings_.layer_count; ++i) {
      if (kv_heads[i] == 0 && settings_.conv_taps == 0) refuse(kKvHeads, "is zero for an attention layer");
      settings_.layers.push_back({kv_heads[i] == 0 ? Mixer::ShortConv : Mixer::Attention,
                                  i < dense ? FeedForward::Dense : FeedForward::Routed});
    }
  }

  void read_rope_scaling() {
    RopeScaling& scaling = settings_.rope_scaling;
    const std::string type = metadata_.string(full(kScalingType)).value_or("linear");
    const double factor = metadata_.real(full(kScalingFactor)).value_or(0);
    const int64_t original = metadata_.integer(full(kOriginalContext)).value_or(settings_.context);
    if (type != "linear" && type != "yarn" && type != "none")
      refuse(kScalingType, "is " + type + ", which is not implemented");
    if (!(factor >= 0 && factor < 1e9)) refuse(kScalingFactor, "is out of range");
    if (type != "none" && factor != 0) {
      scaling = {type == "yarn" ? Kind::Yarn : Kind::Linear, static_cast<float>(factor), type == "yarn" ? original : 0};
    }
    if (const Tensor* divisors = tensor(kRopeDivisorsName)) recover_llama3_scaling(*divisors);
  }

  /// The file keeps only the formula's results, so its usual arguments are tried against them.
  void recover_llama3_scaling(const Tensor& stored) {
    if (settings_.rope_scaling.kind == Kind::None && stored.shape == Shape{settings_.head_size / 2} &&
        stored.bytes > 0) {
      const std::vector<float> divisors = stored.read_floats();
      const auto close = [](float a, float b) { return std::abs(a - b) <= 1e-4F * b; };
      for (int64_t context = 8192, tried = 0; tried < 20; context = int64_t{8} << tried++) {
        settings_.rope_scaling = {Kind::Llama3, divisors.back(), context};
        if (std::ranges::equal(divisors, rope_divisors(settings_), close)) return;
      }
    }
    throw Error(model_.where, fmt::format("{} does not follow Llama 3's formula", kRopeDivisorsName),
                "Use the model's original checkpoint");
  }

  const Checkpoint& checkpoint_;
  const GgufMetadata& metadata_;
  Model& model_;
  Settings& settings_;
  std::set<std::string> read_;
};

}  // namespace

void read_gguf_settings(const Checkpoint& checkpoint, Model& model, Findings& findings) {
  const std::string architecture = checkpoint.metadata.string("general.architecture").value_or("(not stated)");
  const auto families = all_families();
  const auto family = std::ranges::find(families, architecture, &Family::gguf_architecture);
  if (family == families.end()) throw unknown_family(checkpoint.where, architecture, &Family::gguf_architecture);
  if (const std::string type = checkpoint.metadata.string("general.type").value_or("model"); type != "model") {
    throw Error(checkpoint.where, "the file's general.type is " + type + ", not a model", "Give the model's own file");
  }
  model.family = &*family;
  Reader reader(checkpoint, model);
  reader.read();
  reader.report_unread(findings);
}

void write_gguf_settings(const Model& model, GgufMetadata& metadata) {
  const Family& family = *model.family;
  const Settings& settings = model.settings;
  const auto set = [&](std::string_view name, GgufValue value) {
    metadata.set(fmt::format("{}.{}", family.gguf_architecture, name), std::move(value));
  };
  const auto set_count = [&](std::string_view name, int64_t value) { set(name, static_cast<uint32_t>(value)); };
  metadata.set("general.architecture", std::string(family.gguf_architecture));
  for (const Key& key : keys_of(family)) {
    if (const auto* real = std::get_if<float Settings::*>(&key.field)) {
      set(key.name, settings.**real);
    } else {
      set_count(key.name, settings.*std::get<int64_t Settings::*>(key.field));
    }
  }
  for (const char* name : kHeadSizeEchoes) set_count(name, settings.head_size);
  if (family.defaults.conv_taps > 0) {
    std::vector<int32_t> kv_heads;
    kv_heads.reserve(settings.layers.size());
    for (const LayerKind& layer : settings.layers)
      kv_heads.push_back(layer.mixer == Mixer::Attention ? settings.kv_heads : 0);
    set(kKvHeads, GgufArray(kv_heads));
  } else {
    set_count(kKvHeads, settings.kv_heads);
  }
  if (family.gguf_leading_dense) {
    set_count(kLeadingDense, std::ranges::count(settings.layers, FeedForward::Dense, &LayerKind::feed_forward));
    set_count(kGating, settings.gating == Gating::Softmax ? 1 : 2);
  }
  const RopeScaling& scaling = settings.rope_scaling;
  if (scaling.kind == Kind::Linear || scaling.kind == Kind::Yarn) {
    set(kScalingType, std::string(scaling.kind == Kind::Yarn ? "yarn" : "linear"));
    set(kScalingFactor, scaling.factor);
  }
  if (scaling.kind == Kind::Yarn) set_count(kOriginalContext, scaling.original_context);
}

}  // namespace lfm
