// What verifying one file finds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "quant/types.h"

namespace lfm {

enum class Status { Passed, Failed, Skipped };

struct Stage {
  std::string name;
  /// What was done, or why nothing could be.
  std::string summary;
  bool ran = false;
  std::vector<std::string> failures, warnings;
  double seconds = 0;

  Status status() const { return !failures.empty() ? Status::Failed : ran ? Status::Passed : Status::Skipped; }
};

/// Errors are norms of a difference over the norm of the source's values.
struct TensorError {
  std::string name;
  Type type;
  double error, expected;
  /// The largest ratio of a block's error to what that block should lose, and its row.
  double worst_block;
  int64_t worst_row;
};

/// How far a file's next-token distributions lie from the source's. KL is in nats.
struct Divergence {
  double kl_mean, kl_mean_error, kl_median, kl_p99, kl_p99_error;
  double top1_agreement, source_perplexity;
};

/// Top-1 choices at positions that are run one token at a time.
struct Gate {
  int positions = 0, agreed = 0, near_ties = 0;

  int flips() const { return positions - agreed - near_ties; }
};

struct Sample {
  std::string prompt, thinking, answer;
  std::string problem;  ///< Empty for a sound reply.
};

enum class Verdict {
  Broken,
  Inconclusive,  ///< Nothing failed, but the model cannot be run.
  Unrun,         ///< An encoder or a draft, with its source's settings and tensors.
  Works,         ///< Nothing failed, and there is no source to compare with.
  Lossy,         ///< As expected for its types.
  Faithful,
};

struct Verification {
  std::string where;
  std::string type;  ///< The one that holds most weights.
  uint64_t bytes = 0;
  Stage structure{"structure"}, tokenizer{"tokenizer"}, chat_template{"template"}, tensors{"tensors"}, logits{"logits"},
      generation{"generation"};
  std::optional<Stage> vision;  ///< Only if the file or its source takes images.

  std::string against;  ///< Empty if there was nothing to compare with.
  bool writes_text = true;
  std::vector<TensorError> tensor_errors;
  int64_t positions = 0;
  std::optional<double> perplexity, expected_kl;
  std::optional<double> stepping_error;   ///< Between logits from a batch and from single tokens.
  std::optional<double> embedding_error;  ///< Between the rows that an image gives in the file and in the source.
  std::optional<Divergence> divergence;
  std::optional<Gate> gate;
  std::optional<int> first_diverging_layer;
  std::vector<Sample> samples;

  std::vector<const Stage*> stages() const {
    std::vector<const Stage*> all = {&structure, &tokenizer, &chat_template, &tensors, &logits, &generation};
    if (vision) all.push_back(&*vision);
    return all;
  }
  const Stage* first_failed() const;
  Verdict verdict() const;
  bool passed() const { return verdict() >= Verdict::Unrun; }
};

}  // namespace lfm
