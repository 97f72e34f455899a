// What a tensor is for, judged by its name and rank alone, in the naming habits of transformers and of GGUF.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lfm {

/// The rows of a ledger. Mixers stand together, so do feed-forwards, and the language model ends with `Projections`.
enum class Part : uint8_t {
  Embedding,  ///< Tables that are looked up, not multiplied.
  Head,
  Attention,
  Convolution,
  Recurrent,  ///< State-space and linear-attention mixers.
  DenseFfn,
  RoutedExperts,
  SharedExperts,
  Small,        ///< Routers, norms and biases.
  Projections,  ///< Other matrices that every token passes through.
  Vision,
  Audio,
  Prediction,  ///< Multi-token-prediction layers.
  Unclassified,
  NotParameters,  ///< Saved buffers, and the second copy of a tied head.
};
inline constexpr size_t kPartCount = static_cast<size_t>(Part::NotParameters) + 1;

/// As a JSON key, and for people.
std::string_view key_of(Part part);
std::string_view label_of(Part part);

/// What a weight does inside its part, as far as a ledger cares.
enum class Job : uint8_t {
  Other,
  Tokens,  ///< The token embedding.
  Query,
  Key,
  Value,
  Qkv,
  Latent,     ///< Makes the compressed key and value of latent attention.
  Stateless,  ///< Any other attention matrix that is known to add nothing to the cache.
  Input,
  Output,
  Taps,
  Decay,
  Beta,  ///< The delta rule's write strength.
  Gate,
  Up,
  GateUp,
  Down,
  Router,
};

struct Placement {
  Part part = Part::Unclassified;
  Job job = Job::Other;
  std::optional<int> layer;
  std::string stack;  ///< What precedes the layer's number: "model.layers".
};

/// `module` is a tensor's name without ".weight", and with "*" for an expert's number. A `vector` has at most one
/// dimension above 1.
Placement place(std::string_view module, bool vector, size_t rank);

}  // namespace lfm
