// Makes tensors into matrices that the kernels can read.
#pragma once

#include <memory>
#include <vector>

#include "lib/run/program.h"

namespace lfm {

class MatrixLoader {
 public:
  /// `storage` gets what keeps the matrices' bytes alive.
  explicit MatrixLoader(std::vector<std::shared_ptr<const void>>& storage) : storage_(storage) {}

  /// Mapped where possible. Otherwise the values are there after `read_unmapped`.
  Matrix matrix(const Tensor& tensor, Role role, int32_t expert = 0);
  void read_unmapped(const Progress& progress) const;

 private:
  struct Read {
    Tensor tensor;
    int64_t first_row;
    MutableBytes out;
  };

  std::vector<std::shared_ptr<const void>>& storage_;
  std::vector<Read> reads_;
};

}  // namespace lfm
