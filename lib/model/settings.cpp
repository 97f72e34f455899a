#include "lib/model/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lfm {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

double wavelength(const Settings& settings, float theta, int64_t pair) {
  return kTurn * std::pow(theta, 2.0 * pair / settings.rotary_size());
}

/// From 0 for a pair that is stretched fully to 1 for one that keeps its frequency.
float share_kept(const Settings& settings, int64_t pair) {
  const RopeScaling& scaling = settings.rope_scaling;
  if (scaling.kind == RopeScaling::Kind::Llama3) {
    // Rounded at each step as PyTorch rounds, so that a GGUF's divisors equal llama.cpp's converter's to the bit.
    const float frequency = 1 / std::pow(settings.rope_theta, static_cast<float>(2 * pair) / settings.rotary_size());
    const float turns = 1 / (1 / frequency * static_cast<float>(kTurn)) * scaling.original_context;
    return (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor);
  }
  if (scaling.kind == RopeScaling::Kind::Yarn) {
    const auto pair_turning = [&](double turns) {
      return settings.rotary_size() * std::log(scaling.original_context / (turns * kTurn)) /
             (2 * std::log(settings.rope_theta));
    };
    const double first = std::max(std::floor(pair_turning(32)), 0.0);
    const double last = std::min(std::ceil(pair_turning(1)), settings.rotary_size() - 1.0);
    return 1 - (pair - first) / (last == first ? 0.001 : last - first);
  }
  return 0;
}

}  // namespace

bool Settings::has(Mixer mixer) const { return std::ranges::contains(layers, mixer, &LayerKind::mixer); }

bool Settings::has(FeedForward feed_forward) const {
  return std::ranges::contains(layers, feed_forward, &LayerKind::feed_forward);
}

bool Settings::has_window() const { return std::ranges::any_of(layers, &LayerKind::windowed); }

std::string to_string(const Settings& settings, SettingField field) {
  return std::visit([&](auto member) { return fmt::format("{}", settings.*member); }, field);
}

std::vector<float> rope_divisors(const Settings& settings) {
  std::vector<float> divisors(settings.rotary_size() / 2);
  for (int64_t pair = 0; pair < std::ssize(divisors); ++pair) {
    const float kept = std::clamp(share_kept(settings, pair), 0.0F, 1.0F), factor = settings.rope_scaling.factor;
    divisors[pair] = kept == 0 ? factor : 1 / ((1 - kept) / factor + kept);
  }
  std::fill(divisors.end() - settings.still_pairs, divisors.end(), kStillDivisor);
  return divisors;
}

std::vector<float> rope_frequencies(const Settings& settings, bool windowed) {
  windowed = windowed && settings.window_rope_theta > 0;
  const float theta = windowed ? settings.window_rope_theta : settings.rope_theta;
  std::vector<float> frequencies = rope_divisors(settings);
  for (int64_t pair = 0; pair < std::ssize(frequencies); ++pair) {
    const float divisor = windowed ? 1 : frequencies[pair];
    frequencies[pair] =
        divisor == kStillDivisor ? 0 : static_cast<float>(kTurn / wavelength(settings, theta, pair) / divisor);
    if (settings.rope_reversed) frequencies[pair] = -frequencies[pair];
  }
  return frequencies;
}

float rope_gain(const Settings& settings, bool windowed) {
  if (windowed && settings.window_rope_theta > 0) return 1;
  const RopeScaling& scaling = settings.rope_scaling;
  return scaling.kind == RopeScaling::Kind::Yarn && scaling.factor > 1 ? 1 + 0.1F * std::log(scaling.factor) : 1;
}

}  // namespace lfm
