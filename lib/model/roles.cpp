#include "lib/model/roles.h"

namespace lfm {

int64_t Dimension::size(const Settings& settings) const {
  int64_t total = times * (first ? settings.*first : 1) * (second ? settings.*second : 1);
  for (const Dimension& term : plus) total += term.size(settings);
  return total;
}

std::vector<Dimension> dimensions_of(Role role) {
  const Dimension hidden{&Settings::hidden}, dense{&Settings::dense_width};
  const Dimension queries{&Settings::heads, &Settings::head_size}, keys{&Settings::kv_heads, &Settings::head_size};
  const Dimension experts{&Settings::experts}, expert{&Settings::expert_width}, shared{&Settings::shared_width};
  const Dimension states{&Settings::state_heads}, values{&Settings::state_heads, &Settings::state_head_size};
  const Dimension filtered{&Settings::state_groups, &Settings::state_size, 2, {values}};
  switch (role) {
    case Role::Embedding:
    case Role::Head:
      return {{&Settings::vocabulary}, hidden};
    case Role::FinalNorm:
    case Role::MixerNorm:
    case Role::FeedForwardNorm:
    case Role::MixerPostNorm:
    case Role::FeedForwardPostNorm:
    case Role::AttentionOutBias:
    case Role::DraftNorm:
      return {hidden};
    case Role::Projection:
      return {{&Settings::projection_width}, hidden};
    case Role::DraftIn:
      return {hidden, {&Settings::target_count, &Settings::hidden}};
    case Role::MarkovIn:
    case Role::MarkovOut:
      return {{&Settings::vocabulary}, {&Settings::markov_rank}};
    case Role::Confidence:
      return {{&Settings::markov_rank, nullptr, 1, {hidden}}};
    case Role::ConfidenceBias:
      return {{nullptr}};
    case Role::Query:
      return {queries, hidden};
    case Role::Key:
    case Role::Value:
      return {keys, hidden};
    case Role::AttentionOut:
      return {hidden, queries};
    case Role::QueryBias:
      return {queries};
    case Role::KeyBias:
    case Role::ValueBias:
      return {keys};
    case Role::QueryNorm:
    case Role::KeyNorm:
      return {{&Settings::head_size}};
    case Role::GatedQuery:
      return {{&Settings::heads, &Settings::head_size, 2}, hidden};
    case Role::HeadGate:
    case Role::ConvByHead:
      return {{&Settings::heads}, hidden};
    case Role::ConvWithinHead:
      return {{&Settings::head_size}, hidden};
    case Role::ConvIn:
      return {{&Settings::hidden, nullptr, 3}, hidden};
    case Role::ConvTaps:
      return {hidden, {&Settings::conv_taps}};
    case Role::ConvValue:
    case Role::ConvGate:
    case Role::ConvOut:
      return {hidden, hidden};
    case Role::DeltaIn:
      return {filtered, hidden};
    case Role::DeltaGate:
      return {values, hidden};
    case Role::DeltaStep:
    case Role::DeltaRate:
      return {states, hidden};
    case Role::DeltaNorm:
      return {{&Settings::state_head_size}};
    case Role::StateIn:
      return {{&Settings::state_heads, &Settings::state_head_size, 1, {filtered, states}}, hidden};
    case Role::StateTapsBias:
      return {filtered};
    case Role::StateNorm:
      return {values};
    case Role::RecurrentTaps:
      return {filtered, {&Settings::conv_taps}};
    case Role::StateSkip:
    case Role::StepBias:
    case Role::Decay:
      return {states};
    case Role::RecurrentOut:
      return {hidden, values};
    case Role::SharedRouter:
      return {hidden};
    case Role::SharedGate:
    case Role::SharedUp:
      return {shared, hidden};
    case Role::SharedDown:
      return {hidden, shared};
    case Role::Gate:
    case Role::Up:
      return {dense, hidden};
    case Role::Down:
      return {hidden, dense};
    case Role::Router:
      return {experts, hidden};
    case Role::ExpertBias:
      return {experts};
    case Role::ExpertGate:
    case Role::ExpertUp:
      return {experts, expert, hidden};
    case Role::ExpertDown:
      return {experts, hidden, expert};
    case Role::Vision:
    case Role::RopeDivisors:  // Made from the settings, never bound.
      break;
  }
  return {};
}

Shape shape_of(Role role, const Settings& settings) {
  Shape shape;
  for (const Dimension& dimension : dimensions_of(role)) shape.push_back(dimension.size(settings));
  return shape;
}

Shape checkpoint_shape(Role role, Shape shape) {
  if (role == Role::ConvTaps || role == Role::RecurrentTaps) shape.insert(shape.begin() + 1, 1);
  if (role == Role::SharedRouter || role == Role::Confidence) shape.insert(shape.begin(), 1);
  return shape;
}

Shape gguf_shape(Role role, Shape shape, const Settings& settings) {
  if (role == Role::SharedRouter || role == Role::Confidence) return {1, shape[0]};
  if (role == Role::StateNorm) return {settings.state_groups, shape[0] / settings.state_groups};
  if (role == Role::StateSkip || (role == Role::Decay && settings.has(Mixer::StateSpace))) shape.push_back(1);
  return shape;
}

std::vector<Role> roles_of(LayerKind kind, const Settings& settings) {
  std::vector<Role> roles;
  const auto add = [&](bool present, std::initializer_list<Role> more) {
    if (present) roles.insert(roles.end(), more);
  };
  const bool has_gains = !settings.weightless_norms;
  add(has_gains, {Role::MixerNorm});
  const bool attends = kind.mixer == Mixer::Attention, routes = kind.feed_forward == FeedForward::Routed;
  add(attends, {settings.value_gates ? Role::GatedQuery : Role::Query, Role::Key, Role::Value, Role::AttentionOut});
  add(attends && settings.head_gates, {Role::HeadGate});
  add(attends && settings.qkv_bias, {Role::QueryBias, Role::KeyBias, Role::ValueBias});
  add(attends && settings.output_bias, {Role::AttentionOutBias});
  add(attends && settings.qk_norm && has_gains, {Role::QueryNorm, Role::KeyNorm});
  add(kind.mixer == Mixer::ShortConv, {Role::ConvIn, Role::ConvTaps, Role::ConvOut});
  add(kind.mixer == Mixer::OuterConv,
      {Role::ConvValue, Role::ConvGate, Role::ConvByHead, Role::ConvWithinHead, Role::ConvTaps, Role::ConvOut});
  const bool is_delta = kind.mixer == Mixer::DeltaNet, is_state_space = kind.mixer == Mixer::StateSpace;
  add(is_delta, {Role::DeltaIn, Role::DeltaGate, Role::DeltaStep, Role::DeltaRate, Role::DeltaNorm});
  add(is_state_space, {Role::StateIn, Role::StateTapsBias, Role::StateSkip, Role::StateNorm});
  add(is_delta || is_state_space, {Role::RecurrentTaps, Role::StepBias, Role::Decay, Role::RecurrentOut});
  add(settings.post_norms, {Role::MixerPostNorm});
  if (kind.feed_forward == FeedForward::None) return roles;
  add(has_gains, {Role::FeedForwardNorm});
  add(!routes && !settings.squared_relu, {Role::Gate});
  add(!routes, {Role::Up, Role::Down});
  add(routes, {Role::Router, Role::ExpertGate, Role::ExpertUp, Role::ExpertDown});
  add(routes && settings.expert_bias, {Role::ExpertBias});
  add(routes && settings.shared_width > 0, {Role::SharedRouter, Role::SharedGate, Role::SharedUp, Role::SharedDown});
  add(settings.post_norms, {Role::FeedForwardPostNorm});
  return roles;
}

std::vector<Role> outer_roles(const Settings& settings) {
  std::vector<Role> roles;
  if (!settings.weightless_norms) roles.push_back(Role::FinalNorm);
  if (settings.projection_width > 0) roles.push_back(Role::Projection);
  if (settings.target_count > 0) {
    roles.insert(roles.end(), {Role::DraftIn, Role::DraftNorm, Role::MarkovIn, Role::MarkovOut, Role::Confidence,
                               Role::ConfidenceBias});
  }
  return roles;
}

Input input_of(Role role) {
  switch (role) {
    case Role::Query:
    case Role::Key:
    case Role::Value:
    case Role::ConvIn:
    case Role::ConvValue:
    case Role::ConvGate:
    case Role::ConvByHead:
    case Role::ConvWithinHead:
    case Role::GatedQuery:
    case Role::HeadGate:
    case Role::DeltaIn:
    case Role::DeltaGate:
    case Role::DeltaStep:
    case Role::DeltaRate:
    case Role::StateIn:
      return Input::MixerNorm;
    case Role::AttentionOut:
    case Role::ConvOut:
    case Role::RecurrentOut:
      return Input::MixerInner;
    case Role::Gate:
    case Role::Up:
    case Role::Router:
    case Role::ExpertGate:
    case Role::ExpertUp:
    case Role::SharedRouter:
    case Role::SharedGate:
    case Role::SharedUp:
      return Input::FeedForwardNorm;
    case Role::Down:
    case Role::ExpertDown:
    case Role::SharedDown:
      return Input::FeedForwardInner;
    case Role::Head:
    case Role::Projection:
      return Input::FinalNorm;
    default:
      return Input::None;
  }
}

bool is_quantizable(Role role) {
  switch (role) {
    case Role::Embedding:
    case Role::DraftIn:
    case Role::MarkovIn:
    case Role::MarkovOut:
      return true;
    case Role::Router:
    case Role::SharedRouter:
    case Role::ConvByHead:
    case Role::ConvWithinHead:
      return false;
    default:
      return input_of(role) != Input::None;
  }
}

}  // namespace lfm
