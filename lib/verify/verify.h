// Does a file work, and is it its source's model?
#pragma once

#include <optional>
#include <string>

#include "lib/check/check.h"
#include "lib/verify/reference.h"

namespace lfm {

struct VerifyOptions {
  std::optional<std::string> text;  ///< In place of the built-in text.
  int64_t tokens = 8192;            ///< At most this many are run.
  int64_t context = 2048;           ///< The length of a window, unless the model's own context is shorter.
  int64_t skip = 0;
  int threads = 0;
  Progress progress;
  Device device = Device::Cpu;
  std::optional<Location> projector;  ///< The file's mmproj, in place of one that lies beside it.
};

/// Runs the source once, for any number of files.
class Verifier {
 public:
  /// Compares a bundle with its own record if it has one, and any other file with nothing.
  explicit Verifier(VerifyOptions options);
  Verifier(const Checkpoint& source, Model model, VerifyOptions options);
  Verifier(Reference saved, VerifyOptions options);

  /// A fault of the file fails a stage. Only a fault of the source, or a family that is not known, throws.
  Verification verify(const Location& file);

  // These two need the source.
  /// A reference for files of any type. It takes a pass for each of a few types, to learn what they lose.
  std::string save_reference();
  /// A small reference for `file` alone, which has passed.
  std::string record_for(const Model& file);

 private:
  struct Source {
    Model model;
    std::optional<Tokenizer> tokenizer;  ///< Only a draft may lack one.
    std::optional<Pass> pass;
    std::optional<std::vector<Sample>> samples;
  };
  class Job;

  const Pass& source_pass();
  Compute compute() { return {pool_, options_.device}; }
  Reference with_top_tokens(int64_t width);
  ExpectedLoss measure_loss(const Reference& reference, const Model& model);

  VerifyOptions options_;
  ThreadPool pool_;
  std::optional<Source> source_;
  std::optional<Reference> reference_;
};

}  // namespace lfm
