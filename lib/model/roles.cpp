#include "lib/model/roles.h"

namespace lfm {

std::vector<Dimension> dimensions_of(Role role) {
  const Dimension hidden{&Settings::hidden}, dense{&Settings::dense_width};
  const Dimension queries{&Settings::heads, &Settings::head_size}, keys{&Settings::kv_heads, &Settings::head_size};
  const Dimension experts{&Settings::experts}, expert{&Settings::expert_width};
  switch (role) {
    case Role::Embedding:
    case Role::Head:
      return {{&Settings::vocabulary}, hidden};
    case Role::FinalNorm:
    case Role::MixerNorm:
    case Role::FeedForwardNorm:
    case Role::AttentionOutBias:
      return {hidden};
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
    case Role::ConvIn:
      return {{&Settings::hidden, nullptr, 3}, hidden};
    case Role::ConvTaps:
      return {hidden, {&Settings::conv_taps}};
    case Role::ConvOut:
      return {hidden, hidden};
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

std::vector<Role> roles_of(LayerKind kind, const Settings& settings) {
  std::vector<Role> roles = {Role::MixerNorm};
  const auto add = [&](bool present, std::initializer_list<Role> more) {
    if (present) roles.insert(roles.end(), more);
  };
  const bool attends = kind.mixer == Mixer::Attention, routes = kind.feed_forward == FeedForward::Routed;
  add(attends, {Role::Query, Role::Key, Role::Value, Role::AttentionOut});
  add(attends && settings.qkv_bias, {Role::QueryBias, Role::KeyBias, Role::ValueBias});
  add(attends && settings.output_bias, {Role::AttentionOutBias});
  add(attends && settings.qk_norm, {Role::QueryNorm, Role::KeyNorm});
  add(kind.mixer == Mixer::ShortConv, {Role::ConvIn, Role::ConvTaps, Role::ConvOut});
  add(true, {Role::FeedForwardNorm});
  add(!routes, {Role::Gate, Role::Up, Role::Down});
  add(routes, {Role::Router, Role::ExpertGate, Role::ExpertUp, Role::ExpertDown});
  add(routes && settings.expert_bias, {Role::ExpertBias});
  return roles;
}

Input input_of(Role role) {
  switch (role) {
    case Role::Query:
    case Role::Key:
    case Role::Value:
    case Role::ConvIn:
      return Input::MixerNorm;
    case Role::AttentionOut:
    case Role::ConvOut:
      return Input::MixerInner;
    case Role::Gate:
    case Role::Up:
    case Role::Router:
    case Role::ExpertGate:
    case Role::ExpertUp:
      return Input::FeedForwardNorm;
    case Role::Down:
    case Role::ExpertDown:
      return Input::FeedForwardInner;
    case Role::Head:
      return Input::FinalNorm;
    default:
      return Input::None;
  }
}

bool is_quantizable(Role role) {
  return dimensions_of(role).size() > 1 && role != Role::Router && role != Role::ConvTaps;
}

}  // namespace lfm
