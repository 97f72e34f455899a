// Every number and choice that defines a model's arithmetic, whichever file it came from.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace lfm {

enum class Mixer : uint8_t { Attention, ShortConv, DeltaNet, StateSpace, OuterConv };
enum class FeedForward : uint8_t { Dense, Routed, None };
enum class Gating : uint8_t { Softmax, Sigmoid };

struct LayerKind {
  Mixer mixer = Mixer::Attention;
  FeedForward feed_forward = FeedForward::Dense;
  bool windowed = false;  ///< An attention that sees only `Settings::window` positions.

  bool operator==(const LayerKind&) const = default;
};

/// How rotary frequencies are stretched for a longer context.
struct RopeScaling {
  enum class Kind : uint8_t { None, Linear, Llama3, Yarn };

  Kind kind = Kind::None;
  float factor = 1;
  int64_t original_context = 0;
  float low_frequency_factor = 1, high_frequency_factor = 4;  ///< Llama3 only.

  bool operator==(const RopeScaling&) const = default;
};

struct Settings {
  int64_t vocabulary = 0;  ///< Rows of the embedding, which may outnumber the tokens.
  int64_t hidden = 0;
  int64_t layer_count = 0;
  int64_t context = 0;
  float norm_epsilon = 0;
  bool tied_head = false;  ///< As the config declares it. A stored head is used whatever this says.

  bool post_norms = false;        ///< The result of each mixer and feed-forward is normed before it is added.
  bool weightless_norms = false;  ///< No norm has a gain.
  bool embedding_norm = false;    ///< A token's row is normed before the first layer.
  float logit_cap = 0;            ///< Unless it is zero, a logit z becomes cap * tanh(z / cap).

  int64_t heads = 0, kv_heads = 0, head_size = 0;
  bool qk_norm = false, qkv_bias = false, output_bias = false;
  bool qk_norm_last = false;   ///< It follows the rotation. Only for weightless norms.
  bool rope_reversed = false;  ///< Pairs turn the other way.
  bool rope_rounded = false;   ///< Cosines and sines are rounded to BF16.
  bool rope_halves = true;     ///< A checkpoint's pairs lie half a head apart, and not side by side.
  float rope_theta = 0;
  RopeScaling rope_scaling;
  int64_t unpaired_values = 0;  ///< The last values of a head, which are in no rotary pair.
  int64_t still_pairs = 0;      ///< The last pairs, which do not turn.
  /// How the pairs are shared among an image's axes. Text has one position on all of them.
  std::vector<int64_t> rope_sections;
  /// A windowed layer turns every pair, by its own theta and without scaling. With no such theta, it turns as any
  /// other.
  int64_t window = 0;
  float window_rope_theta = 0;
  /// Attention's result is multiplied by a sigmoid: one for each head, or one for each value.
  bool head_gates = false, value_gates = false;

  int64_t conv_taps = 0;
  bool conv_norm = false;  ///< The gated result of an `OuterConv` is normed.

  /// Each head of a recurrent mixer keeps a matrix of `state_size` by `state_head_size`. The heads of a group share
  /// their queries and keys.
  int64_t state_heads = 0, state_groups = 0, state_size = 0, state_head_size = 0;

  int64_t dense_width = 0;
  bool squared_relu = false;  ///< A dense feed-forward has this activation, and no gate.
  int64_t experts = 0, experts_used = 0, expert_width = 0;
  Gating gating = Gating::Softmax;
  bool expert_bias = false;        ///< Added to the scores to choose experts, but not to weigh them.
  bool normalize_routing = false;  ///< The chosen weights are divided by their sum plus `routing_epsilon`.
  float routing_epsilon = 0;
  float routed_scale = 1;
  int64_t shared_width = 0;  ///< Of an expert that every token meets.

  // What follows belongs to models that do not write text, which are converted but never run.
  bool bidirectional = false;
  int64_t pooling = 0;  ///< By GGUF's numbers: none, the mean, the first token or the last.
  int64_t projection_width = 0;
  /// A draft reads what these layers of its target give out, and proposes a block of tokens.
  std::vector<int64_t> target_layers;
  int64_t target_count = 0, draft_block = 0, markov_rank = 0, mask_token = 0;
  bool samples_anchor = false;  ///< The block's first place, which holds the known token, makes a proposal too.

  std::vector<LayerKind> layers;

  bool has(Mixer mixer) const;
  bool has(FeedForward feed_forward) const;
  bool has_window() const;
  bool has_convolution() const { return has(Mixer::ShortConv) || has(Mixer::OuterConv); }
  bool has_recurrence() const { return has(Mixer::DeltaNet) || has(Mixer::StateSpace); }
  int64_t rotary_size() const { return head_size - unpaired_values; }
};

using SettingField = std::variant<int64_t Settings::*, float Settings::*, bool Settings::*>;

std::string to_string(const Settings& settings, SettingField field);

/// Where a setting came from.
struct Origin {
  SettingField field;
  std::string key;  ///< The key that was read, or would have been.
  bool defaulted;
};

/// How a GGUF says that a pair does not turn.
inline constexpr float kStillDivisor = 1e30F;

/// What each rotary pair's plain frequency is divided by.
std::vector<float> rope_divisors(const Settings& settings);
/// The angle by which each pair turns from one position to the next.
std::vector<float> rope_frequencies(const Settings& settings, bool windowed = false);
/// The factor on the rotated vectors.
float rope_gain(const Settings& settings, bool windowed = false);

}  // namespace lfm
