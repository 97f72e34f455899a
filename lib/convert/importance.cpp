#include "lib/convert/importance.h"

#include <algorithm>

#include "quant/codec.h"

namespace lfm {
namespace {

/// Whole heads, so that the rotary layout does not change the result.
constexpr size_t kSampleRows = 128;
/// Fewer rows than this give more noise than signal.
constexpr size_t kFewestRows = 32;
/// A column may also be small because it is dead, and must then not take over its block.
constexpr float kMostImportance = 50;

}  // namespace

std::vector<float> guess_importance(Role role, const Tensor& tensor, Bytes rows) {
  const size_t count = std::min(kSampleRows, rows.size() / tensor.row_bytes());
  const Input input = input_of(role);
  if ((input != Input::MixerNorm && input != Input::FeedForwardNorm) || count < kFewestRows) return {};
  std::vector<float> row(tensor.row_length());
  std::vector<int32_t> sizes(row.size());
  for (size_t i = 0; i < count; ++i) {
    decode(tensor.type, rows.subspan(i * tensor.row_bytes(), tensor.row_bytes()), row);
    add_relative_magnitudes(row, sizes);
  }
  std::vector<int32_t> used = sizes;
  std::erase(used, 0);
  if (used.empty()) return {};
  const auto median = used.begin() + std::ssize(used) / 2;
  std::ranges::nth_element(used, median);
  std::vector<float> importance(sizes.size(), 1);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 0) continue;
    const float ratio = static_cast<float>(*median) / static_cast<float>(sizes[i]);
    importance[i] = std::clamp(ratio * ratio * ratio, 1.0F, kMostImportance);
  }
  return importance;
}

std::vector<float> measured_importance(const Activities& imatrix, const Weight& weight, int64_t first_row) {
  const auto found = imatrix.find({weight.layer, weight.role});
  if (found == imatrix.end()) return {};
  const Shape& shape = weight.tensor.shape;
  const int64_t expert = shape.size() == 3 ? first_row / shape[1] : weight.expert;
  std::vector<float> importance = found->second.mean(expert);
  const float largest = std::ranges::max(importance);
  if (found->second.counts[expert] == 0 || largest == 0) return {};
  // A column that the text never drove must still come out near its value.
  for (float& value : importance) value = std::max(value / largest, 1e-8F);
  return importance;
}

}  // namespace lfm
