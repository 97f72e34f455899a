#include "lib/ledger/layers.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace lfm {
namespace {

/// Families whose configs give a window without saying which layers have it: every `period`th layer has none.
struct WindowHabit {
  std::string_view family;
  int period;  ///< Zero if all layers have the window.
};
// clang-format off
constexpr auto kWindowHabits = std::to_array<WindowHabit>({
    {"gemma2", 2}, {"gpt-oss", 2}, {"gpt_oss", 2}, {"cohere2", 4}, {"exaone4", 4}, {"olmo2", 4}, {"olmo3", 4},
    {"llama4", 4}, {"llama4_text", 4}, {"gemma3n", 5}, {"gemma3n_text", 5}, {"gemma3", 6}, {"gemma3_text", 6},
    {"mistral", 0}, {"mixtral", 0}, {"phi3", 0}, {"phimoe", 0}, {"starcoder2", 0}, {"qwen3_moe", 0},
});
// clang-format on

void append(std::string& text, std::string_view word) { text += (text.empty() ? "" : " + ") + std::string(word); }

class LayerReader {
 public:
  LayerReader(const Inventory& inventory, const Hints& hints, int64_t hidden, int index)
      : hints_(hints), hidden_(hidden), index_(index), layer_count_(std::ssize(inventory.layers)) {
    for (const size_t i : inventory.layers[index]) items_.push_back(&inventory.items[i]);
  }

  LayerEntry read() && {
    if (const Item* stranger = find(Part::Unclassified)) no_cache("holds the unclassified " + stranger->tensor.name);
    entry_.parameters = sum(Part::Embedding, Part::Unclassified);
    entry_.mixer_parameters = sum(Part::Attention, Part::Recurrent);
    entry_.feed_forward_parameters = sum(Part::DenseFfn, Part::SharedExperts);
    if (find(Part::Attention)) read_attention();
    if (find(Part::Convolution)) read_convolution();
    if (find(Part::Recurrent)) read_recurrence();
    if (entry_.mixer.empty() && find(Part::Unclassified)) entry_.mixer = "unknown";
    read_feed_forward();
    return std::move(entry_);
  }

 private:
  const Item* find(std::optional<Part> part, std::optional<Job> job = {}) const {
    const auto found = std::ranges::find_if(items_, [&](const Item* item) {
      return item->part == part.value_or(item->part) && item->job == job.value_or(item->job) && item->elements > 0;
    });
    return found == items_.end() ? nullptr : *found;
  }

  std::optional<int64_t> sum(Part first, Part last) const {
    int64_t total = 0;
    for (const Item* item : items_) {
      if (item->part < first || item->part > last) continue;
      if (!item->parameters) return std::nullopt;
      total += *item->parameters;
    }
    return total;
  }

  void no_cache(const std::string& reason) {
    if (entry_.cache_unknown.empty()) entry_.cache_unknown = fmt::format("layer {} {}", index_, reason);
  }

  /// The side of a matrix that is not the residual stream's. Counting parameters sees through packing and transposing.
  int64_t width(const Item* item) {
    if (item && item->parameters && hidden_ > 0 && *item->parameters % hidden_ == 0) return *item->parameters / hidden_;
    no_cache("has a mixer whose width cannot be told");
    return 0;
  }

  void read_attention() {
    const auto matrix = [&](Job job) { return find(Part::Attention, job); };
    for (const Item* item : items_) {
      constexpr std::array kPlain = {Job::Query,  Job::Key,       Job::Value, Job::Qkv,
                                     Job::Latent, Job::Stateless, Job::Output};
      if (item->part == Part::Attention && !std::ranges::contains(kPlain, item->job)) {
        no_cache("has an attention with the unfamiliar " + item->tensor.name);
        return append(entry_.mixer, "unknown");
      }
    }
    const auto key_size = hints_.count({"attention.key_length", "head_dim"});
    const auto value_size = hints_.count({"attention.value_length", "v_head_dim"});
    if (index_ >= layer_count_ - hints_.count({"num_kv_shared_layers", "attention.shared_kv_layers"}).value_or(0)) {
      entry_.kv_values = 0;  // It reads an earlier layer's cache.
    } else if (matrix(Job::Latent)) {
      entry_.kv_values = width(matrix(Job::Latent));
    } else if (!matrix(Job::Qkv)) {
      // Where one matrix makes both, keys and values still differ after their norms and RoPE.
      entry_.kv_values = width(matrix(Job::Key)) + width(matrix(matrix(Job::Value) ? Job::Value : Job::Key));
    } else {
      int64_t queries = width(matrix(Job::Output));
      if (key_size && value_size > 0 && key_size != value_size) queries = queries / *value_size * *key_size;
      entry_.kv_values = width(matrix(Job::Qkv)) - queries;
      if (entry_.kv_values <= 0) no_cache("has a mixer whose width cannot be told");
    }
    read_window();
    append(entry_.mixer, matrix(Job::Latent) ? "latent attention" : entry_.window ? "sliding attention" : "attention");
  }

  void read_window() {
    if (hints_.empty()) return no_cache("may have a window, and there is no config.json to say");
    std::optional<int64_t> window = hints_.count({"sliding_window", "attention.sliding_window", "sliding_window_size",
                                                  "attention_chunk_size", "attention_window_size", "window_size"},
                                                 index_);
    if (hints_.family() == "llama4" && !window) window = 8192;  // Its GGUF files leave the chunk size out.
    if (window == 0) window.reset();

    if (const std::optional<std::string> kind = hints_.text({"layer_types", "attention_layers"}, index_)) {
      if (*kind == "sliding_attention" || *kind == "chunked_attention" || *kind == "local") {
        if (!window) no_cache("has a window of unstated size");
        entry_.window = window;
      } else if (*kind != "full_attention" && *kind != "attention" && *kind != "global" && *kind != "hybrid") {
        no_cache("is of the unfamiliar type " + *kind);
      }
      return;
    }
    if (!window || *window >= trained_context(hints_).value_or(INT64_MAX)) return;
    if (!hints_.flag({"use_sliding_window"}).value_or(!hints_.family().starts_with("qwen"))) return;
    const std::optional<bool> slides = has_window();
    if (!slides) no_cache("may or may not have the window that the settings name");
    if (slides.value_or(false)) entry_.window = window;
  }

  std::optional<bool> has_window() const {
    const Hints::Keys keys = {"sliding_window_pattern", "attention.sliding_window_pattern"};
    if (const std::optional<bool> listed = hints_.flag(keys, index_)) return listed;
    if (const std::string letters = hints_.text(keys).value_or(""); !letters.empty()) {
      return letters[index_ % letters.size()] == 'L';
    }
    std::optional<int64_t> period = hints_.count(keys);
    if (const std::optional<int64_t> listed = hints_.count(keys, index_); listed && !period) return *listed != 0;
    const auto* habit = std::ranges::find(kWindowHabits, hints_.family(), &WindowHabit::family);
    if (!period && habit != kWindowHabits.end()) period = habit->period;
    if (period) return *period == 0 || (index_ + 1) % *period != 0;
    if (hints_.text({"general.architecture"}) == "llama") return true;  // A Mistral.
    if (const std::optional<int64_t> first = hints_.count({"max_window_layers"})) return index_ >= *first;
    return std::nullopt;
  }

  /// A column of two-byte values for each tap, as transformers keeps it.
  void add_conv_state(Part part) {
    for (const Item* item : items_) {
      if (item->part == part && item->job == Job::Taps) entry_.conv_state_bytes += 2 * item->elements;
    }
  }

  void read_convolution() {
    if (!find(Part::Convolution, Job::Taps)) no_cache("has a convolution without recognisable taps");
    add_conv_state(Part::Convolution);
    append(entry_.mixer, "conv");
  }

  void read_recurrence() {
    const Item* decay = find({}, Job::Decay);
    if (!decay) {
      no_cache("has a recurrent mixer of an unfamiliar kind");
      return append(entry_.mixer, "unknown");
    }
    add_conv_state(Part::Recurrent);
    const int64_t value_bytes = hints_.text({"mamba_ssm_dtype"}).value_or("").ends_with("16") ? 2 : 4;
    if (decay->part == Part::Recurrent) {  // A matrix, with a decay for each value of the state.
      entry_.recurrent_state_bytes = decay->elements * value_bytes;
      return append(entry_.mixer, "mamba");
    }
    const bool delta = find(Part::Recurrent, Job::Beta) != nullptr;
    const std::optional<int64_t> depth =
        delta ? hints_.count({"linear_key_head_dim", "linear_head_dim", "linear_attn_config.head_dim", "kda.head_dim",
                              "ssm.state_size"})
              : hints_.count({"ssm_state_size", "mamba_d_state", "state_size", "ssm.state_size"});
    const int64_t channels = width(find(Part::Recurrent, Job::Output));
    if (!depth || __builtin_mul_overflow(channels, *depth * value_bytes, &entry_.recurrent_state_bytes)) {
      no_cache("has a recurrent state of unstated size");
    }
    append(entry_.mixer, delta ? "gated deltanet" : "mamba2");
  }

  void read_feed_forward() {
    if (find(Part::RoutedExperts)) append(entry_.feed_forward, "routed");
    if (find(Part::SharedExperts)) append(entry_.feed_forward, find(Part::RoutedExperts) ? "shared" : "dense");
    if (find(Part::DenseFfn)) append(entry_.feed_forward, "dense");

    const Item* experts = find(Part::RoutedExperts);
    if (!experts) {
      if (find(Part::Small, Job::Router))
        entry_.active_unknown = fmt::format("layer {} has a router but no recognisable experts", index_);
      return;
    }
    const auto declared = hints_.count({"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts",
                                        "expert_count", "ffn_config.moe_num_experts"},
                                       index_);
    entry_.experts = declared;
    for (const Item* item : items_) {
      if (item->part != Part::RoutedExperts) continue;
      if (item->module.contains('*'))
        entry_.experts = item->copies;
      else if (item->tensor.shape.size() > 2)
        entry_.experts = item->tensor.shape.front();
    }
    entry_.experts_per_token =
        hints_.count({"num_experts_per_tok", "expert_used_count", "top_k_experts", "experts_per_token",
                      "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k", "ffn_config.moe_top_k"},
                     index_);
    if (declared > 0 && declared != entry_.experts) {
      entry_.active_unknown =
          fmt::format("layer {} holds {} experts where {} are expected", index_, *entry_.experts, *declared);
    } else if (!(entry_.experts_per_token > 0) || entry_.experts_per_token > entry_.experts) {
      entry_.active_unknown = "the settings do not say how many experts a token uses";
    }
  }

  const Hints& hints_;
  const int64_t hidden_;
  const int index_;
  const int64_t layer_count_;
  std::vector<const Item*> items_;
  LayerEntry entry_;
};

}  // namespace

std::vector<LayerEntry> map_layers(const Inventory& inventory, const Hints& hints) {
  // The tensors' word goes before the config's, so a layer's norm is asked first: it is never packed or factorised.
  std::optional<int64_t> hidden;
  for (const Item& item : inventory.items) {
    const auto named = [&](std::string_view name) { return item.module.ends_with(name); };
    if (item.layer && (named(".input_layernorm") || named(".operator_norm") || named(".attn_norm")))
      hidden = item.elements;
  }
  if (!hidden) hidden = hints.count({"hidden_size", "embedding_length", "n_embd", "d_model"});
  const auto embedding = std::ranges::find(inventory.items, Job::Tokens, &Item::job);
  if (!hidden && embedding != inventory.items.end() && embedding->parameters == embedding->elements) {
    hidden = embedding->tensor.row_length();
  }
  std::vector<LayerEntry> layers;
  layers.reserve(inventory.layers.size());
  for (int i = 0; i < std::ssize(inventory.layers); ++i) {
    layers.push_back(LayerReader(inventory, hints, hidden.value_or(0), i).read());
  }
  return layers;
}

std::optional<int64_t> trained_context(const Hints& hints) {
  const auto context = hints.count(
      {"max_position_embeddings", "context_length", "n_positions", "max_seq_len", "model_max_length", "seq_length"});
  return context > 0 ? context : std::nullopt;
}

int64_t kernel_size(const Tensor& taps) {
  // [channels, 1, taps] in transformers, [channels, taps] in GGUF and [channels, taps, 1] in MLX.
  return taps.shape.size() == 3 ? taps.shape[1] * taps.shape[2] : taps.row_length();
}

}  // namespace lfm
