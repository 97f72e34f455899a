// How strongly each column of each matrix is driven: what llama.cpp calls an importance matrix.
#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "lib/model/model.h"

namespace lfm {

/// A weight's layer and role.
using WeightKey = std::pair<int, Role>;

/// For each expert, or for the one matrix: a row of summed squares, and how many tokens went into it.
struct Activity {
  Activity() = default;
  explicit Activity(const Weight& weight);

  /// Mean squares. Ones for an expert that saw no token.
  std::vector<float> mean(int64_t expert) const;
  /// `rows` holds whole inputs. `weights` is empty, or says how much each counts.
  void add(int64_t expert, std::span<const float> rows, std::span<const float> weights = {});

  int64_t columns = 0;
  std::vector<float> sums, counts;
};

/// An embedding has an entry only as a tied head.
using Activities = std::map<WeightKey, Activity>;

/// Reads either of llama-imatrix's formats. Throws unless the file is for this model.
Activities read_imatrix(const SourcePtr& file, const Model& model);

/// The content of a GGUF imatrix file.
std::string write_imatrix(const Activities& activities, const Model& model, const std::string& dataset, int64_t windows,
                          int64_t window_tokens);

}  // namespace lfm
