// The files of a nanochat run, which has `model_000650.pt` and `meta_000650.json` for each saved step, and no config.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/model/checkpoint.h"

namespace lfm {

/// The weights of the last step, if there are any. Notes it if there was a choice.
std::optional<std::string> pick_nanochat_step(const FileSet& files, Findings& findings);

/// If `weights`, as a path beside the assets, is such a file, the settings saved with it become the checkpoint's
/// "config.json".
void add_nanochat_config(Checkpoint& checkpoint, const std::string& weights);

/// The paths at which an asset may lie. Only nanochat's tokenizer has more than one.
std::vector<std::string> nanochat_places(const std::string& asset);

}  // namespace lfm
