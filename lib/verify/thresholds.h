// Where "lossy as expected" ends and "broken" begins. docs/verify.md has the measurements behind each number.
#pragma once

namespace lfm::thresholds {

// Multiples of what the source loses when it is rounded to the file's types here.
inline constexpr double kTensorError = 2;
inline constexpr double kBlockError = 10;
inline constexpr double kKl = 3;
inline constexpr double kLayerError = 2;

/// An encoder that weighs its values may give up much of a block, so one is never expected to lose less than this.
inline constexpr double kSearchedBlockLoss = 0.05;

/// A mean KL below this is the noise of float arithmetic and a 16-bit cache.
inline constexpr double kKlNoise = 1e-4;
inline constexpr double kLayerNoise = 2e-3;
/// A source that prefers its own token by less than this, in logits, is undecided.
inline constexpr double kNearTie = 0.1;
/// The median relative distance between logits from a batch and from single tokens.
inline constexpr double kSteppingError = 0.1;

}  // namespace lfm::thresholds
