#include "lib/run/matrix_loader.h"

#include <algorithm>
#include <mutex>

#include "lib/model/views.h"
#include "lib/support/thread_pool.h"

namespace lfm {
namespace {

constexpr uint64_t kReadBytes = 8 << 20;
constexpr int kReadsInFlight = 8;

}  // namespace

Matrix MatrixLoader::matrix(const Tensor& tensor, Role role, int32_t expert) {
  require_decodable(tensor);
  if (!is_plain_float(tensor.type) && !is_quantized(tensor.type)) return matrix(widened(tensor), role, expert);
  Matrix result{tensor.type, tensor.rows(), tensor.row_length(), tensor.mapped().data(), role, expert};
  if (result.data != nullptr) {
    storage_.push_back(tensor.source);
  } else {
    const std::shared_ptr<std::byte[]> copy(new std::byte[tensor.bytes]);
    const int64_t step = std::max<int64_t>(kReadBytes / tensor.row_bytes(), 1);
    for (int64_t row = 0; row < result.rows; row += step) {
      reads_.push_back(
          {tensor,
           row,
           {copy.get() + row * tensor.row_bytes(), std::min(step, result.rows - row) * tensor.row_bytes()}});
    }
    result.data = copy.get();
    storage_.emplace_back(copy, copy.get());
  }
  return result;
}

void MatrixLoader::read_unmapped(const Progress& progress) const {
  if (reads_.empty()) return;
  uint64_t total = 0, done = 0;
  for (const Read& read : reads_) total += read.out.size();
  std::mutex mutex;
  ThreadPool(std::max(available_cpus(), kReadsInFlight)).for_each(std::ssize(reads_), [&](int64_t i, int /*thread*/) {
    reads_[i].tensor.read_rows(reads_[i].first_row, reads_[i].out);
    const std::lock_guard lock(mutex);
    if (progress) progress("reading weights", done += reads_[i].out.size(), total);
  });
}

}  // namespace lfm
