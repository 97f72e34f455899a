// The models of tests/oracle/make_run_models.py and make_slc2_models.py, with PyTorch's results.
#pragma once

#include <algorithm>
#include <cmath>

#include "formats/local_file.h"
#include "formats/safetensors.h"
#include "lib/run/generate.h"
#include "tests/support/testing.h"

namespace lfm::testing {

using Tokens = std::vector<TokenId>;

inline constexpr const char* kModels[] = {
    "lfm2", "lfm2_moe",   "llama",       "qwen2",  "qwen3",   "qwen3_moe", "qwen3_moe_unnormalized",
    "lfm3", "qwen3_5",    "qwen3_5_moe", "mamba2", "mistral", "nanochat",  "nanochat_run",
    "slc2", "slc2_normed"};
/// One for each kind of state that later tokens overwrite.
inline constexpr const char* kForgetfulModels[] = {"lfm2", "lfm3", "qwen3_5", "mamba2", "slc2"};

struct Case {
  explicit Case(const std::string& name)
      : model(describe_model(open_checkpoint(testing::data_path("run/" + name)))), program(lower(model)) {
    for (const Tensor& tensor :
         read_safetensors(open_local_file(testing::data_path("run/" + name + ".safetensors"))).tensors) {
      const std::vector<float> values = tensor.read_floats();
      if (tensor.name == "logits") {
        logits = values;
      } else {
        (tensor.name == "ids" ? ids : greedy).assign(values.begin(), values.end());
      }
    }
  }

  std::span<const float> logits_at(size_t position) const {
    return std::span(logits).subspan(position * model.settings.vocabulary, model.settings.vocabulary);
  }

  Model model;
  Program program;
  ThreadPool pool{2};
  Tokens ids, greedy;
  std::vector<float> logits;
};

/// The largest difference, relative to the largest expected value.
inline double difference(std::span<const float> found, std::span<const float> expected) {
  if (found.size() != expected.size()) return HUGE_VAL;
  double worst = 0, largest = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    worst = std::isnan(found[i]) ? HUGE_VAL : std::max<double>(worst, std::abs(found[i] - expected[i]));
    largest = std::max<double>(largest, std::abs(expected[i]));
  }
  return worst / largest;
}

inline std::vector<float> all_logits(Session& session, std::span<const TokenId> ids) {
  std::vector<float> logits;
  session.feed_all(ids, [&](int64_t, std::span<const float> rows) { logits.append_range(rows); });
  return logits;
}

}  // namespace lfm::testing
