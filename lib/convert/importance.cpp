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

bool reads_residual_stream(Role role) {
  constexpr Role kRoles[] = {Role::Query, Role::Key, Role::Value,      Role::ConvIn,
                             Role::Gate,  Role::Up,  Role::ExpertGate, Role::ExpertUp};
  return std::ranges::count(kRoles, role) > 0;
}

}  // namespace

std::vector<float> guess_importance(Role role, const Tensor& tensor, Bytes rows) {
  const size_t count = std::min(kSampleRows, rows.size() / tensor.row_bytes());
  if (!reads_residual_stream(role) || count < kFewestRows) return {};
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

}  // namespace lfm
