// Every problem that one model shows by itself, each with its fix.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/model/model.h"
#include "lib/support/progress.h"
#include "lib/text/tokenizer.h"

namespace lfm {

/// One group of checks.
struct Section {
  std::string name;
  Findings findings;
  /// Why it did not run, or empty.
  std::string skipped;
};

/// A change to a GGUF's metadata that is certain to mend a finding.
struct Repair {
  std::string key;
  std::optional<GgufValue> value;  ///< Nothing removes the key.
};

struct Checked {
  Checkpoint checkpoint;
  /// Each is there if it could be loaded.
  std::optional<Model> model;
  std::optional<Tokenizer> tokenizer;
  Section files{"files"}, config{"config"}, vocabulary{"tokenizer"}, chat{"chat"}, checksums{"checksums"},
      values{"values"};
  std::vector<Repair> repairs;

  std::vector<const Section*> sections() const { return {&files, &config, &vocabulary, &chat, &checksums, &values}; }
  Findings findings() const;
};

struct CheckOptions {
  bool checksums = false, values = false;  ///< Each of these reads all weights.
  bool portability = false;                ///< Whether a GGUF could hold the tokenizer.
  int threads = 0;
  Progress progress;
  std::optional<Location> projector;  ///< A GGUF's mmproj file, in place of one that lies beside it.
};

/// Throws only if `location` holds no model at all.
Checked check_model(const Location& location, const CheckOptions& options = {});
/// For a checkpoint whose files opened without a finding.
Checked check_model(Checkpoint checkpoint, const CheckOptions& options = {});

/// Throws the first finding that leaves the weights' meaning in doubt, and returns the others, none above a warning.
/// The result's `model` is then set.
Findings require_convertible(const Checked& checked);

// The groups that have files of their own.
void check_vocabulary(Checked& checked, bool portability);
void check_chat(Checked& checked);
void check_checksums(Checked& checked, const CheckOptions& options);
void check_values(Checked& checked, const CheckOptions& options);

}  // namespace lfm
