#include "lib/calibrate/allocate.h"

#include <algorithm>

namespace lfm {

std::vector<Type> candidate_types(int64_t row_length) {
  if (row_length % info(Type::Q4_K).block_values == 0)
    return {Type::Q2_K, Type::Q3_K, Type::IQ4_XS, Type::Q4_K, Type::Q5_K, Type::Q6_K, Type::Q8_0};
  if (row_length % info(Type::Q8_0).block_values == 0)
    return {Type::IQ4_NL, Type::Q4_1, Type::Q5_0, Type::Q5_1, Type::Q8_0};
  return {};
}

Types allocate(const TypeOptions& options, uint64_t budget) {
  std::vector<std::span<const TypeOption>> left;  // Of each matrix, its present type and the larger ones.
  uint64_t used = 0;
  for (const auto& [key, list] : options) used += left.emplace_back(list).front().bytes;
  while (true) {
    double best = 0;
    size_t matrix = 0, step = 0;
    for (size_t i = 0; i < left.size(); ++i) {
      const TypeOption& now = left[i].front();
      for (size_t j = 1; j < left[i].size() && used + left[i][j].bytes - now.bytes <= budget; ++j) {
        const double gain = (now.loss - left[i][j].loss) / static_cast<double>(left[i][j].bytes - now.bytes);
        if (gain <= best) continue;
        best = gain;
        matrix = i;
        step = j;
      }
    }
    if (step == 0) break;
    used += left[matrix][step].bytes - left[matrix].front().bytes;
    left[matrix] = left[matrix].subspan(step);
  }
  Types types;
  for (const auto& [key, list] : options) types.emplace(key, left[types.size()].front().type);
  return types;
}

}  // namespace lfm
