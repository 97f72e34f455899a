// Spreads matrix products over the threads.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "lib/run/backend.h"
#include "lib/run/cpu/buffer.h"
#include "lib/run/cpu/matmul.h"

namespace lfm::cpu {

/// `matrix` times the input rows from `first_row` on. The results go to `out`, one row for each.
struct Product {
  const Matrix* matrix;
  int64_t first_row, tokens;
  float* out;
  const float* bias = nullptr;
  bool add = false;              ///< Add to what `out` holds.
  const Matrix* gate = nullptr;  ///< Multiply by silu of this matrix's product.
  bool squared_relu = false;
  float cap = 0;  ///< As `Settings::logit_cap`.
};

class Multiplier {
 public:
  /// Gives an input row, which it may first compute into `scratch`. Called from several threads at once.
  using RowSource = std::function<const float*(int64_t row, float* scratch)>;

  Multiplier(Precision precision, ThreadPool& pool);

  /// All matrices are equally wide. The products' ranges of input rows are in order, and equal or disjoint.
  void run(std::span<const Product> products, const RowSource& source);

  void observe_inputs(InputObserver observer) { observer_ = std::move(observer); }

 private:
  struct Input {
    int64_t first_row;
    Packed packed;
  };
  struct Scratch {
    Buffer<float> row, block, gates, decoded;
    Buffer<std::byte> padded;
  };

  Form form_for(const Matrix& matrix, int64_t tokens) const;
  /// Null if it was not packed.
  const Input* find_input(const Matrix& matrix, const Product& product) const;
  void pack_inputs(std::span<const Product> products, const RowSource& source);
  void report_inputs(std::span<const Product> products, const RowSource& source) const;
  void run_units(const Product& product, int64_t first_unit, int64_t end_unit, Scratch& scratch) const;
  void multiply_unit(const Matrix& matrix, int64_t first_row, int64_t rows, const std::byte* next, const Packed& input,
                     Scratch& scratch, float* out) const;

  Precision precision_;
  bool has_bfloat_;
  ThreadPool& pool_;
  InputObserver observer_;
  std::vector<Scratch> scratch_;
  Buffer<std::byte> arena_;
  std::vector<Input> inputs_;
  std::vector<int64_t> unit_starts_, task_starts_;
};

inline Multiplier::RowSource rows_of(const float* data, int64_t width) {
  return [=](int64_t row, float* /*scratch*/) { return data + row * width; };
}

}  // namespace lfm::cpu
