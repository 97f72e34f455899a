// Multiplies rows by a program's matrices on a GPU. A few rows meet the weights as stored, in one kernel with whatever
// follows. More go to the tensor cores, with each matrix decoded just before its use.
#pragma once

#include "lib/run/backend.h"
#include "lib/run/cuda/memory.h"

namespace lfm::cuda {

struct Rows {
  Input input;
  int32_t count;
};

struct Product {
  const Matrix& matrix;
  Output output;
};

class Multiplier {
 public:
  Multiplier(Gpu& gpu, Memory& memory, Precision precision) : gpu_(gpu), memory_(memory), precision_(precision) {}

  void observe_inputs(InputObserver observer) { observer_ = std::move(observer); }

  /// Whether that many rows take nothing but launches, which can be recorded.
  bool streams(int64_t count) const { return count <= kStableBatch && !observer_; }

  /// At most `MultiplyRows::kMaxParts` matrices.
  void multiply(const Rows& rows, const std::vector<Product>& products);
  /// Projects a single streamed token and convolves it.
  void convolve(const Input& input, const Matrix& projection, const Convolve& job);
  /// `scores` is null, or has a gate for each row whose sigmoid multiplies the result.
  void feed_forward(const DenseStep& step, const Rows& rows, const Output& output, const float* scores = nullptr);
  void feed_forward(const RoutedStep& step, const Routing& routing, const Rows& rows, const Output& output);

 private:
  using Buffer = Memory::Buffer;

  /// Rows on their way to the tensor cores.
  struct Operand {
    Prepare job;
    Type prepared = Type::Unknown;
  };

  Type operand_type(Type weights) const;
  const void* prepare(Operand& operand, Type type);
  void multiply_with_gemm(Operand& operand, const Matrix& matrix, const Weights& weights, const Output& output);
  void stream(MultiplyRows job, const Rows& rows, const std::vector<Weights>& parts);
  void stream_gated(MultiplyRows job, const Rows& rows, const Weights& gate, const Weights& up);
  void add_shared_expert(const RoutedStep& step, const Rows& rows, Output& output);
  void multiply_by_experts(const RoutedStep& step, const ExpertRows& sorted, Matrix DenseStep::* which,
                           Operand& operand, float* out);

  Gpu& gpu_;
  Memory& memory_;
  Precision precision_;
  InputObserver observer_;
  Buffer operands_, unpacked_, products_, inner_, scores_, choices_, routed_, row_of_choice_, token_of_row_, tiles_;
};

}  // namespace lfm::cuda
