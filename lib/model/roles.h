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
  Projection, DraftIn, DraftNorm, MarkovIn, MarkovOut, Confidence, ConfidenceBias,
  Vision,  // Any tensor of a tower: see vision.h.
  MixerNorm, FeedForwardNorm, MixerPostNorm, FeedForwardPostNorm,
  Query, Key, Value, AttentionOut, QueryBias, KeyBias, ValueBias, AttentionOutBias, QueryNorm, KeyNorm,
  GatedQuery, HeadGate,
  ConvIn, ConvValue, ConvGate, ConvByHead, ConvWithinHead, ConvTaps, ConvOut,
  DeltaIn, DeltaGate, DeltaStep, DeltaRate, DeltaNorm,
  StateIn, StateTapsBias, StateSkip, StateNorm,
  RecurrentTaps, StepBias, Decay, RecurrentOut,
  Gate, Up, Down,
  SharedRouter, SharedGate, SharedUp, SharedDown,
  Router, ExpertBias, ExpertGate, ExpertUp, ExpertDown,
};
// clang-format on

/// The layer number of tensors that belong to no layer.
inline constexpr int kNoLayer = -1;

/// One dimension: `times`, times up to two settings, plus any further such terms.
struct Dimension {
  int64_t Settings::* first;
  int64_t Settings::* second = nullptr;
  int64_t times = 1;
  std::vector<Dimension> plus = {};

  int64_t size(const Settings& settings) const;
};

/// Experts are stacked along a first dimension, and taps are [channels, taps]. `GatedQuery` has each head's query and
/// then its gates. `DeltaIn` has queries, keys and values; `StateIn` has gates, values, keys, queries and steps.
std::vector<Dimension> dimensions_of(Role role);
Shape shape_of(Role role, const Settings& settings);

/// The shapes that the containers give to a tensor of a `Model`. They differ only for a few small ones.
Shape checkpoint_shape(Role role, Shape shape);
Shape gguf_shape(Role role, Shape shape, const Settings& settings);

/// The roles that a layer of this kind must fill.
std::vector<Role> roles_of(LayerKind kind, const Settings& settings);

/// The same for the tensors outside the layers, other than the embedding and the head.
std::vector<Role> outer_roles(const Settings& settings);

constexpr bool is_expert(Role role) { return role >= Role::ExpertGate; }

/// What a matrix multiplies. Nothing but the matrices that name a norm here may read that norm's result, since
/// calibration moves factors between them.
enum class Input : uint8_t { None, MixerNorm, MixerInner, FeedForwardNorm, FeedForwardInner, FinalNorm };
Input input_of(Role role);

/// Whether the role is a large matrix. All else is small and sensitive, and stays float32 in a GGUF.
bool is_quantizable(Role role);

}  // namespace lfm
