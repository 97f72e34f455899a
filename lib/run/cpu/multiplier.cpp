#include "lib/run/cpu/multiplier.h"

#include <algorithm>
#include <cstring>

#include "lib/run/cpu/rows.h"
#include "quant/codec.h"

namespace lfm::cpu {

static_assert(kStableBatch <= kStreamedTokens);

Multiplier::Multiplier(Precision precision, ThreadPool& pool)
    : precision_(precision),
      has_bfloat_(precision == Precision::Fast && has_bfloat_form()),
      pool_(pool),
      scratch_(pool.size()) {}

Form Multiplier::form_for(const Matrix& matrix, int64_t tokens) const {
  if (is_quantized(matrix.type)) return precision_ == Precision::Exact ? Form::Float : Form::Int8;
  return matrix.type == Type::BF16 && has_bfloat_ && tokens > kStreamedTokens ? Form::Bfloat : Form::Float;
}

const Multiplier::Input* Multiplier::find_input(const Matrix& matrix, const Product& product) const {
  const Form form = form_for(matrix, product.tokens);
  for (auto input = std::ranges::lower_bound(inputs_, product.first_row, {}, &Input::first_row);
       input != inputs_.end() && input->first_row == product.first_row; ++input) {
    if (input->packed.form == form) return &*input;
  }
  return nullptr;
}

void Multiplier::pack_inputs(std::span<const Product> products, const RowSource& source) {
  const int64_t columns = products.front().matrix->columns;
  inputs_.clear();
  size_t bytes = 0;
  for (const Product& product : products) {
    for (const Matrix* matrix : {product.matrix, product.gate}) {
      if (matrix == nullptr || find_input(*matrix, product) != nullptr) continue;
      inputs_.push_back({product.first_row, {form_for(*matrix, product.tokens), product.tokens, columns, nullptr}});
      bytes += inputs_.back().packed.bytes();
    }
  }
  std::byte* free = arena_.reserve(bytes);
  for (Input& input : inputs_) input.packed.data = std::exchange(free, free + input.packed.bytes());

  constexpr int64_t kRowsPerTask = 16;
  const int64_t rows = products.back().first_row + products.back().tokens;
  pool_.for_each((rows + kRowsPerTask - 1) / kRowsPerTask, [&](int64_t task, int thread) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      const float* values = source(row, scratch_[thread].row.reserve(columns));
      for (const Input& input : inputs_) {
        const int64_t token = row - input.first_row;
        if (token >= 0 && token < input.packed.tokens) pack_row(values, token, input.packed);
      }
    }
  });
}

void Multiplier::report_inputs(std::span<const Product> products, const RowSource& source) const {
  for (const Product& product : products) {
    const int64_t columns = product.matrix->columns;
    std::vector<float> rows(product.tokens * columns);
    for (int64_t token = 0; token < product.tokens; ++token) {
      float* row = &rows[token * columns];
      std::memmove(row, source(product.first_row + token, row), columns * sizeof(float));
    }
    if (product.gate != nullptr) observer_(*product.gate, rows);
    observer_(*product.matrix, rows);
  }
}

void Multiplier::multiply_unit(const Matrix& matrix, int64_t first_row, int64_t rows, const std::byte* next,
                               const Packed& input, Scratch& scratch, float* out) const {
  const auto row_bytes = static_cast<int64_t>(matrix.row_bytes());
  Unit unit{matrix.type, matrix.data + first_row * row_bytes, rows, row_bytes, next};
  const int64_t values = unit.rows * matrix.columns, overhang = (kRunValues - matrix.columns % kRunValues) % kRunValues;
  if (is_quantized(matrix.type) && input.form == Form::Float) {
    float* decoded = scratch.decoded.reserve(values + overhang);
    decode(matrix.type, {unit.data, static_cast<size_t>(unit.rows * row_bytes)},
           {decoded, static_cast<size_t>(values)});
    std::fill_n(decoded + values, overhang, 0.0F);
    const auto* bytes = reinterpret_cast<const std::byte*>(decoded);
    unit = {Type::F32, bytes, unit.rows, matrix.columns * static_cast<int64_t>(sizeof(float)), bytes};
  } else if ((matrix.rows - first_row - unit.rows) * matrix.columns < overhang) {
    // Elsewhere a row's last run spills into the next row, whose weights meet zeros. Here there is no next row.
    const size_t size = unit.rows * row_bytes, padding = bytes_for(matrix.type, overhang);
    std::byte* padded = scratch.padded.reserve(size + padding);
    std::memset(std::copy_n(unit.data, size, padded), 0, padding);
    unit.data = padded;
  }
  multiply(unit, input, out);
}

void Multiplier::run_units(const Product& product, int64_t first_unit, int64_t end_unit, Scratch& scratch) const {
  const Matrix &matrix = *product.matrix, &leading = product.gate != nullptr ? *product.gate : matrix;
  const Packed &input = find_input(matrix, product)->packed, &gate_input = find_input(leading, product)->packed;
  // Activations that overflow the L2 cache are fetched once for several blocks of rows.
  const int64_t tokens = product.tokens,
                step = tokens > kStreamedTokens && tokens * matrix.columns > (128 << 10) ? 4 * kUnitRows : kUnitRows;
  const int64_t last = std::min(end_unit * kUnitRows, matrix.rows);
  float* blocks = scratch.block.reserve(tokens * step);
  float* gates = product.gate != nullptr ? scratch.gates.reserve(tokens * step) : nullptr;
  for (int64_t first = first_unit * kUnitRows; first < last; first += step) {
    const int64_t rows = std::min(step, last - first);
    if (gates != nullptr)
      multiply_unit(leading, first, rows, matrix.data + first * matrix.row_bytes(), gate_input, scratch, gates);
    multiply_unit(matrix, first, rows, leading.data + (first + rows) * leading.row_bytes(), input, scratch, blocks);
    for (int64_t row = 0; row < rows; row += kUnitRows) {
      if (product.squared_relu) square_positives(tokens * kUnitRows, blocks + row * tokens);
      if (product.cap > 0) apply_cap(product.cap, tokens * kUnitRows, blocks + row * tokens);
      finish_block({blocks + row * tokens, gates != nullptr ? gates + row * tokens : nullptr,
                    product.bias != nullptr ? product.bias + first + row : nullptr, product.add, tokens,
                    std::min(kUnitRows, rows - row), matrix.rows, product.out + first + row});
    }
  }
}

void Multiplier::run(std::span<const Product> products, const RowSource& source) {
  if (observer_) report_inputs(products, source);
  pack_inputs(products, source);
  unit_starts_.assign(1, 0);
  for (const Product& product : products)
    unit_starts_.push_back(unit_starts_.back() + (product.matrix->rows + kUnitRows - 1) / kUnitRows);
  // Long tasks first, which keep the memory streaming; short ones last, so that the threads finish together.
  task_starts_.assign(1, 0);
  while (const int64_t left = unit_starts_.back() - task_starts_.back()) {
    task_starts_.push_back(task_starts_.back() + std::max<int64_t>(2 * left / (3 * pool_.size()), 1));
  }
  pool_.for_each(std::ssize(task_starts_) - 1, [&](int64_t task, int thread) {
    for (int64_t unit = task_starts_[task]; unit < task_starts_[task + 1];) {
      const size_t index = std::ranges::upper_bound(unit_starts_, unit) - unit_starts_.begin() - 1;
      const int64_t end = std::min(task_starts_[task + 1], unit_starts_[index + 1]);
      run_units(products[index], unit - unit_starts_[index], end - unit_starts_[index], scratch_[thread]);
      unit = end;
    }
  });
}

}  // namespace lfm::cpu
