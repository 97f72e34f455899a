// Spreads the reading of many tensors over threads.
#pragma once

#include <algorithm>
#include <mutex>
#include <span>
#include <vector>

#include "formats/tensor.h"
#include "lib/support/progress.h"
#include "lib/support/thread_pool.h"

namespace lfm {

struct RowChunk {
  size_t tensor;
  int64_t first_row, values;
};

/// Calls `visit(chunk, thread)` for runs of whole rows that together cover `tensors`.
template <class Visit>
void for_each_chunk(std::span<const Tensor> tensors, ThreadPool& pool, std::string_view stage, const Progress& progress,
                    const Visit& visit) {
  constexpr int64_t kValues = 1 << 19;
  std::vector<RowChunk> chunks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t rows = tensors[i].rows(), length = tensors[i].row_length();
    for (int64_t row = 0, step = 0; row < rows; row += step) {
      step = std::clamp<int64_t>(kValues / length, 1, rows - row);
      chunks.push_back({i, row, step * length});
    }
  }
  std::mutex mutex;
  uint64_t done = 0;
  pool.for_each(std::ssize(chunks), [&](int64_t i, int thread) {
    visit(chunks[i], thread);
    const std::lock_guard lock(mutex);
    if (progress) progress(stage, ++done, chunks.size());
  });
}

}  // namespace lfm
