#include "lib/model/gguf_settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "formats/limits.h"

namespace lfm {
namespace {

using Kind = RopeScaling::Kind;

constexpr const char* kKvHeads = "attention.head_count_kv";
constexpr const char* kValueSize = "attention.value_length";
constexpr const char* kWindow = "attention.sliding_window";
constexpr const char* kWindowed = "attention.sliding_window_pattern";
constexpr const char* kRecurrent = "attention.recurrent_layers";
constexpr const char* kInterval = "full_attention_interval";
constexpr const char* kInnerSize = "ssm.inner_size";
constexpr const char* kSpareLayers = "nextn_predict_layers";
constexpr const char* kLeadingDense = "leading_dense_block_count";
constexpr const char* kGating = "expert_gating_func";
constexpr const char* kRotarySize = "rope.dimension_count";
constexpr const char* kSections = "rope.dimension_sections";
constexpr const char* kScalingType = "rope.scaling.type";
constexpr const char* kScalingFactor = "rope.scaling.factor";
constexpr const char* kOriginalContext = "rope.scaling.original_context_length";
constexpr const char* kCausal = "attention.causal";
constexpr const char* kPooling = "pooling_type";
constexpr const char* kProjection = "embedding_length_out";
constexpr const char* kTargetLayers = "target_layers";
constexpr const char* kSamplesAnchor = "sample_from_anchor";
constexpr const char* kMaskToken = "tokenizer.ggml.mask_token_id";
/// The arguments of Llama 3's formula, stored only where they cannot be found from its results.
constexpr const char* kLlama3Factor = "lfmtool.rope.llama3.factor";
constexpr const char* kLlama3Context = "lfmtool.rope.llama3.original_context_length";
constexpr const char* kLlama3Low = "lfmtool.rope.llama3.low_freq_factor";
constexpr const char* kLlama3High = "lfmtool.rope.llama3.high_freq_factor";

bool gives_divisors(const Settings& settings, const std::vector<float>& divisors) {
  return std::ranges::equal(divisors, rope_divisors(settings),
                            [](float a, float b) { return std::abs(a - b) <= 1e-4F * b; });
}

/// Tries the formula's usual arguments against its results.
std::optional<RopeScaling> usual_llama3_scaling(Settings settings, const std::vector<float>& divisors) {
  for (int64_t context = 8192, tried = 0; tried < 20; context = int64_t{8} << tried++) {
    settings.rope_scaling = {Kind::Llama3, divisors.back(), context};
    if (gives_divisors(settings, divisors)) return settings.rope_scaling;
  }
  return std::nullopt;
}

std::string key_of(const Family& family, std::string_view name) {
  return fmt::format("{}.{}", family.gguf_architecture, name);
}

/// Which layers are recurrent, where every `interval`th one attends.
std::vector<bool> recurrent_layers(int64_t count, int64_t interval) {
  std::vector<bool> recurrent(count);
  for (int64_t i = 0; i < count; ++i) recurrent[i] = (i + 1) % interval != 0;
  return recurrent;
}

template <class T, class Property>
std::vector<T> by_layer(const Settings& settings, const Property& property) {
  std::vector<T> values(settings.layers.size());
  std::transform(settings.layers.begin(), settings.layers.end(), values.begin(), property);
  return values;
}

std::vector<bool> recurrent_layers(const Settings& settings) {
  return by_layer<bool>(settings, [](const LayerKind& layer) { return layer.mixer != Mixer::Attention; });
}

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

                           {"attention.layer_norm_rms_epsilon", &Settings::norm_epsilon},

                           {"vocab_size", &Settings::vocabulary, false}};
  if (family.attends()) {
    keys.insert(keys.begin() + 5, {"attention.key_length", &Settings::head_size, false});
    keys.insert(keys.end() - 1, {"rope.freq_base", &Settings::rope_theta, false});
  }
  if (family.other_mixer == Mixer::ShortConv) keys.push_back({"shortconv.l_cache", &Settings::conv_taps});
  if (family.uniform_window) keys.push_back({kWindow, &Settings::window});
  if (family.defaults.window > 0) {
    keys.insert(keys.end(), {{kWindow, &Settings::window}, {"rope.freq_base_swa", &Settings::window_rope_theta}});
  }
  if (family.defaults.state_heads > 0) {
    keys.insert(keys.end(), {{"ssm.conv_kernel", &Settings::conv_taps},
                             {"ssm.state_size", &Settings::state_size},
                             {"ssm.group_count", &Settings::state_groups},
                             {"ssm.time_step_rank", &Settings::state_heads}});
  }
  if (family.purpose == Purpose::Encoder)
    keys.insert(keys.end(), {{kPooling, &Settings::pooling, false}, {kProjection, &Settings::projection_width, false}});
  if (family.purpose == Purpose::Draft) keys.push_back({"block_size", &Settings::draft_block});
  if (family.defaults.shared_width > 0) keys.push_back({"expert_shared_feed_forward_length", &Settings::shared_width});
  if (family.defaults.experts > 0) {
    keys.insert(keys.end(), {{"expert_count", &Settings::experts},
                             {"expert_used_count", &Settings::experts_used},
                             {"expert_feed_forward_length", &Settings::expert_width}});
  }
  return keys;
}

class Reader {
 public:
  Reader(const Checkpoint& checkpoint, Model& model)
      : checkpoint_(checkpoint), metadata_(checkpoint.metadata), model_(model), settings_(model.settings) {}

  void read() {
    settings_ = model_.family->defaults;
    for (const Key& key : keys_of(*model_.family)) read_key(key);
    if (settings_.layer_count < 1 || settings_.layer_count > limits::kLayers) refuse("block_count", "is out of range");
    stored_layers_ = settings_.layer_count;
    settings_.layer_count -= spare_layers(metadata_, *model_.family);
    if (settings_.layer_count < 1) refuse(kSpareLayers, "leaves no layer");
    if (settings_.head_size == 0 && settings_.heads > 0) settings_.head_size = settings_.hidden / settings_.heads;

    const bool is_draft = model_.family->purpose == Purpose::Draft;
    if (is_draft) read_draft();
    if (const Tensor* embedding = tensor(is_draft ? Role::MarkovIn : Role::Embedding, kNoLayer);
        embedding != nullptr && settings_.vocabulary == 0) {
      settings_.vocabulary = embedding->rows();
    }
    if (model_.family->attends() &&
        metadata_.integer(full(kValueSize)).value_or(settings_.head_size) != settings_.head_size)
      refuse(kValueSize, "differs from the head size, which is not implemented");
    settings_.bidirectional = !metadata_.boolean(full(kCausal)).value_or(true) && !is_draft;
    full(kPooling);  // A model that writes text may state that it has none.
    if (metadata_.integer(full(kWindow)).value_or(0) != settings_.window)
      refuse(kWindow, "is not implemented for this family");
    settings_.tied_head = tensor(Role::Head, kNoLayer) == nullptr;
    model_.origins.push_back({&Settings::tied_head, "the absence of a head", false});
    if (std::ranges::contains(model_.family->keys, SettingField(&Settings::qkv_bias), &ConfigKey::field)) {
      settings_.qkv_bias = tensor(Role::QueryBias, 0) != nullptr;
      settings_.output_bias = tensor(Role::AttentionOutBias, 0) != nullptr;
    }
    model_.pairs_adjacent = model_.family->gguf_pairs_adjacent;
    model_.heads_tiled = true;
    if (model_.family->defaults.state_heads > 0) read_state_head_size();
    settings_.layers.assign(settings_.layer_count,
                            {model_.family->other_mixer.value_or(Mixer::Attention), FeedForward::None});
    if (!model_.family->attends()) return;
    read_mixers();
    read_feed_forwards();
    read_rope();
  }

  void report_unread(Findings& findings) {
    if (model_.family->attends() && model_.origin_of(&Settings::rope_theta).defaulted) {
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

  void read_draft() {
    // llama.cpp counts a layer's output as the next one's input.
    for (const int64_t layer : metadata_.integers(full(kTargetLayers)).value_or(std::vector<int64_t>())) {
      if (layer < 1 || layer > limits::kLayers) refuse(kTargetLayers, "is out of range");
      settings_.target_layers.push_back(layer - 1);
    }
    settings_.target_count = std::ssize(settings_.target_layers);
    settings_.samples_anchor = metadata_.boolean(full(kSamplesAnchor)).value_or(true);
    settings_.mask_token = metadata_.integer(kMaskToken).value_or(-1);
    const Tensor* markov = tensor(Role::MarkovIn, kNoLayer);
    settings_.markov_rank = markov != nullptr ? markov->row_length() : 0;
    model_.origins.insert(model_.origins.end(),
                          {{&Settings::target_count, "the length of " + full(kTargetLayers), false},
                           {&Settings::mask_token, kMaskToken, settings_.mask_token < 0},
                           {&Settings::markov_rank, "the Markov head", markov == nullptr}});
  }

  void read_state_head_size() {
    read_key({kInnerSize, &Settings::state_head_size});
    model_.origins.back().key += " for each head";
    if (settings_.state_heads < 1 || settings_.state_head_size % settings_.state_heads != 0)
      refuse(kInnerSize, "is no multiple of the number of heads");
    settings_.state_head_size /= settings_.state_heads;
  }

  /// One for each layer. Nothing if the key is absent.
  std::optional<std::vector<bool>> read_flags(std::string_view name) {
    const GgufValue* value = metadata_.find(full(name));
    if (value == nullptr) return std::nullopt;
    const auto* flags = std::get_if<std::vector<bool>>(std::get_if<GgufArray>(value));
    if (flags == nullptr || std::ssize(*flags) != stored_layers_)
      refuse(name, "does not have one boolean for each layer");
    return *flags;
  }

  void read_mixers() {
    const auto stored = metadata_.integers(full(kKvHeads));
    model_.origins.push_back({&Settings::kv_heads, full(kKvHeads), !stored});
    std::vector<int64_t> kv_heads = stored.value_or(std::vector{settings_.heads});
    if (kv_heads.size() == 1) kv_heads.assign(stored_layers_, int64_t{kv_heads[0]});
    if (std::ssize(kv_heads) != stored_layers_) refuse(kKvHeads, "does not have one entry for each layer");
    settings_.kv_heads = std::max<int64_t>(uniform(kKvHeads, kv_heads), 1);

    const Family& family = *model_.family;
    std::vector<bool> recurrent(stored_layers_), windowed(stored_layers_, family.uniform_window);
    if (family.other_mixer == Mixer::DeltaNet) {
      full(kSpareLayers);
      const int64_t interval = metadata_.integer(full(kInterval)).value_or(4);
      if (interval < 1) refuse(kInterval, "is not positive");
      recurrent = read_flags(kRecurrent).value_or(recurrent_layers(stored_layers_, interval));
    }
    if (family.defaults.window > 0) windowed = read_flags(kWindowed).value_or(std::vector<bool>());
    if (windowed.empty()) refuse(kWindowed, "is missing");
    for (int64_t i = 0; i < settings_.layer_count; ++i) {
      if (recurrent[i] || (kv_heads[i] == 0 && family.other_mixer == Mixer::ShortConv)) continue;
      if (kv_heads[i] == 0) refuse(kKvHeads, "is zero for an attention layer");
      settings_.layers[i] = {.mixer = Mixer::Attention, .windowed = windowed[i]};
    }
  }

  void read_feed_forwards() {
    int64_t dense = settings_.experts > 0 ? 0 : settings_.layer_count;
    if (model_.family->gguf_leading_dense) {
      dense = metadata_.integer(full(kLeadingDense)).value_or(0);
      const int64_t gating = metadata_.integer(full(kGating)).value_or(0);
      if (gating != 1 && gating != 2) refuse(kGating, "is neither 1 (softmax) nor 2 (sigmoid)");
      settings_.gating = gating == 1 ? Gating::Softmax : Gating::Sigmoid;
    }
    settings_.normalize_routing = settings_.experts > 0;
    for (int64_t i = 0; i < settings_.layer_count; ++i)
      settings_.layers[i].feed_forward = i < dense ? FeedForward::Dense : FeedForward::Routed;
  }

  void read_rope() {
    if (settings_.rope_theta == 0) settings_.rope_theta = 1e4F;
    const PartialRope partial = model_.family->partial_rope;
    const int64_t turned = metadata_.integer(full(kRotarySize)).value_or(settings_.head_size);
    if (turned != settings_.head_size && partial != PartialRope::LeavesValuesUnpaired)
      refuse(kRotarySize, "differs from the head size, which is not implemented");
    if (turned != settings_.head_size && (turned < 2 || turned > settings_.head_size || turned % 2 != 0))
      refuse(kRotarySize, "is out of range");
    settings_.unpaired_values = settings_.head_size - turned;
    if (std::vector<int64_t>& sections = settings_.rope_sections; !sections.empty()) {
      sections = metadata_.integers(full(kSections)).value_or(std::vector<int64_t>());
      if (sections.size() != 4 || sections.back() != 0 || std::ranges::min(sections) < 0 ||
          std::ranges::max(sections) > limits::kDimension)
        refuse(kSections, "is not a list of three sizes and a zero");
      sections.pop_back();
      if (!turns_every_pair(settings_)) refuse(kSections, "leaves some pairs unturned, which is not implemented");
    }
    read_rope_scaling();
    const Tensor* divisors = tensor(kRopeDivisorsName);
    if (partial == PartialRope::LeavesPairsStill) return recover_still_pairs(divisors);
    if (divisors != nullptr) recover_llama3_scaling(*divisors);
  }

  void recover_still_pairs(const Tensor* stored) {
    if (settings_.rope_scaling.kind != Kind::None) refuse(kScalingFactor, "is not implemented for this family");
    if (stored != nullptr && stored->shape == Shape{settings_.head_size / 2} && stored->bytes > 0) {
      const std::vector<float> divisors = stored->read_floats();
      settings_.still_pairs = std::ranges::count(divisors, kStillDivisor);
      if (divisors == rope_divisors(settings_)) return;
    }
    throw Error(model_.where, fmt::format("{} is missing, or does not hold ones and then 1e30", kRopeDivisorsName),
                "Convert the model again");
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
  }

  void recover_llama3_scaling(const Tensor& stored) {
    if (settings_.rope_scaling.kind == Kind::None && stored.shape == Shape{settings_.head_size / 2} &&
        stored.bytes > 0) {
      const std::vector<float> divisors = stored.read_floats();
      const auto real = [&](const char* key) { return static_cast<float>(metadata_.real(key).value_or(1)); };
      const RopeScaling stated{Kind::Llama3, real(kLlama3Factor), metadata_.integer(kLlama3Context).value_or(0),
                               real(kLlama3Low), real(kLlama3High)};
      settings_.rope_scaling = usual_llama3_scaling(settings_, divisors).value_or(stated);
      if (settings_.rope_scaling.original_context > 0 && gives_divisors(settings_, divisors)) return;
    }
    throw Error(model_.where, fmt::format("{} does not follow Llama 3's formula", kRopeDivisorsName),
                "Use the model's original checkpoint");
  }

  const Checkpoint& checkpoint_;
  const GgufMetadata& metadata_;
  Model& model_;
  Settings& settings_;
  int64_t stored_layers_ = 0;
  std::set<std::string> read_;
};

}  // namespace

void read_gguf_settings(const Checkpoint& checkpoint, Purpose purpose, Model& model, Findings& findings) {
  const std::string architecture = checkpoint.metadata.string("general.architecture").value_or("(not stated)");
  const Family* family = find_family(architecture, &Family::gguf_architecture, purpose);
  if (family == nullptr) throw unknown_family(checkpoint.where, architecture, &Family::gguf_architecture);
  if (const std::string type = checkpoint.metadata.string("general.type").value_or("model"); type != "model") {
    throw Error(checkpoint.where, "the file's general.type is " + type + ", not a model", "Give the model's own file");
  }
  for (const Family& other : all_families()) {
    if (other.uniform_window && other.gguf_architecture == architecture &&
        checkpoint.metadata.integer(key_of(other, kWindow)) > 0)
      family = &other;
  }
  model.family = family;
  Reader reader(checkpoint, model);
  reader.read();
  reader.report_unread(findings);
}

void write_gguf_settings(const Model& model, GgufMetadata& metadata) {
  const Family& family = *model.family;
  const Settings& settings = model.settings;
  const auto set = [&](std::string_view name, GgufValue value) {
    metadata.set(key_of(family, name), std::move(value));
  };
  const auto set_count = [&](std::string_view name, int64_t value) { set(name, static_cast<uint32_t>(value)); };
  metadata.set("general.architecture", std::string(family.gguf_architecture));
  for (const Key& key : keys_of(family)) {
    const bool zero_is_absent = key.name == kWindow || key.name == kPooling || key.name == kProjection;
    if (zero_is_absent && settings.*std::get<int64_t Settings::*>(key.field) == 0) continue;
    if (const auto* real = std::get_if<float Settings::*>(&key.field)) {
      set(key.name, settings.**real);
    } else {
      set_count(key.name, settings.*std::get<int64_t Settings::*>(key.field));
    }
  }
  if (family.defaults.state_heads > 0) set_count(kInnerSize, settings.state_heads * settings.state_head_size);
  if (settings.bidirectional) set(kCausal, false);
  if (family.purpose == Purpose::Draft) {
    std::vector<int32_t> inputs(settings.target_layers.size());
    std::ranges::transform(settings.target_layers, inputs.begin(), [](int64_t layer) { return layer + 1; });
    set(kTargetLayers, GgufArray(inputs));
    set(kSamplesAnchor, settings.samples_anchor);
    metadata.set(kMaskToken, static_cast<uint32_t>(settings.mask_token));
  }
  if (!family.attends()) return;
  set_count(kValueSize, settings.head_size);
  set_count(kRotarySize, settings.rotary_size());
  if (family.other_mixer == Mixer::ShortConv) {
    set(kKvHeads, GgufArray(by_layer<int32_t>(settings, [&](const LayerKind& layer) {
          return layer.mixer == Mixer::Attention ? settings.kv_heads : 0;
        })));
  } else {
    set_count(kKvHeads, settings.kv_heads);
  }
  if (family.defaults.window > 0)
    set(kWindowed, GgufArray(by_layer<bool>(settings, [](const LayerKind& layer) { return layer.windowed; })));
  if (family.other_mixer == Mixer::DeltaNet) {
    const int64_t interval =
        std::ranges::find(settings.layers, Mixer::Attention, &LayerKind::mixer) - settings.layers.begin() + 1;
    set_count(kInterval, interval);
    if (recurrent_layers(settings) != recurrent_layers(settings.layer_count, interval))
      set(kRecurrent, GgufArray(recurrent_layers(settings)));
  }
  if (!settings.rope_sections.empty()) {
    std::vector<int32_t> sections(settings.rope_sections.begin(), settings.rope_sections.end());
    sections.push_back(0);
    set(kSections, GgufArray(sections));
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
  if (scaling.kind == Kind::Llama3 && !usual_llama3_scaling(settings, rope_divisors(settings))) {
    metadata.set(kLlama3Factor, scaling.factor);
    metadata.set(kLlama3Context, static_cast<uint32_t>(scaling.original_context));
    metadata.set(kLlama3Low, scaling.low_frequency_factor);
    metadata.set(kLlama3High, scaling.high_frequency_factor);
  }
}

int64_t spare_layers(const GgufMetadata& metadata, const Family& family) {
  if (family.spare_prefixes.empty()) return 0;
  return std::clamp<int64_t>(metadata.integer(key_of(family, kSpareLayers)).value_or(0), 0, limits::kLayers);
}

void forget_spare_layers(const Model& model, GgufMetadata& metadata) {
  if (spare_layers(metadata, *model.family) == 0) return;
  for (const char* name : {kSpareLayers, kRecurrent}) metadata.erase(key_of(*model.family, name));
  write_gguf_settings(model, metadata);
}

bool turns_every_pair(const Settings& settings) {
  const std::vector<int64_t>& sections = settings.rope_sections;
  if (sections.empty()) return true;
  // The axes take the pairs in turn, and a pair whose axis has run out gets no position.
  const int64_t total = sections[0] + sections[1] + sections[2];
  for (int64_t pair = 0; pair < std::min(total, settings.rotary_size() / 2); ++pair) {
    if (pair / 3 >= sections[pair % 3]) return false;
  }
  return total > 0;
}

}  // namespace lfm
