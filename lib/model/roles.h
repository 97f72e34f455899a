// The part that each tensor plays, and the shape that the settings give it.
#pragma once

#include <string_view>
#include <vector>

#include "formats/tensor.h"
#include "lib/model/settings.h"

namespace lfm {

// clang-format off
enum class Role : uint8_t {
  Embedding, FinalNorm, Head, RopeDivisors,
  MixerNorm, FeedForwardNorm,
  Query, Key, Value, AttentionOut, QueryBias, KeyBias, ValueBias, AttentionOutBias, QueryNorm, KeyNorm,
  ConvIn, ConvTaps, ConvOut,
  Gate, Up, Down,
  Router, ExpertBias, ExpertGate, ExpertUp, ExpertDown,
};
// clang-format on

/// The layer number of tensors that belong to no layer.
inline constexpr int kNoLayer = -1;

/// One dimension: `times`, times a setting, times another if there is one.
struct Dimension {
  int64_t Settings::*first;
  int64_t Settings::*second = nullptr;
  int64_t times = 1;

  int64_t size(const Settings& settings) const { return times * settings.*first * (second ? settings.*second : 1); }
};

/// Experts are stacked along a first dimension, and taps are [channels, taps].
std::vector<Dimension> dimensions_of(Role role);
Shape shape_of(Role role, const Settings& settings);

/// The roles that a layer of this kind must fill.
std::vector<Role> roles_of(LayerKind kind, const Settings& settings);

constexpr bool is_expert(Role role) { return role >= Role::ExpertGate; }

/// What a matrix multiplies. Nothing but the matrices that name a norm here may read that norm's result, since
/// calibration moves factors between them.
enum class Input : uint8_t { None, MixerNorm, MixerInner, FeedForwardNorm, FeedForwardInner, FinalNorm };
Input input_of(Role role);

/// Whether the role is a large matrix. All else is small and sensitive, and stays float32 in a GGUF.
bool is_quantizable(Role role);

}  // namespace lfm
