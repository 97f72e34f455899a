// What is kept of a source so that files can be verified without it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/byte_source.h"
#include "formats/json.h"
#include "lib/verify/scores.h"

namespace lfm {

/// The name under which a bundle holds the reference that it was verified with.
inline constexpr const char* kRecordAsset = "verification.ref";

/// The mean KL that a right file has when its narrowest matrices have this many bits per value.
struct ExpectedLoss {
  double bits, kl;
};

struct Reference {
  std::string name;
  /// "settings", "tokenizer" and "template", as profile.h makes them.
  std::shared_ptr<const Json> profile;
  int64_t vocabulary = 0;
  Corpus corpus;
  // These two are empty while the source itself is at hand.
  TopTokens top;
  std::vector<ExpectedLoss> losses;  ///< By rising bits.

  double expected_kl(double bits) const;
};

/// One zstd frame around a safetensors file.
std::string write_reference(const Reference& reference);
bool is_reference(const ByteSource& file);
Reference read_reference(const ByteSource& file);

}  // namespace lfm
