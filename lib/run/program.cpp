#include "lib/run/program.h"

#include <algorithm>
#include <mutex>

#include "lib/model/views.h"
#include "lib/support/thread_pool.h"

namespace lfm {
namespace {

class Lowering {
 public:
  Lowering(const Model& model, Program& program) : model_(model), program_(program) {}

  Matrix matrix(const Tensor& tensor, Role role, int32_t expert = 0) {
    require_decodable(tensor);
    if (!is_plain_float(tensor.type) && !is_quantized(tensor.type)) return matrix(widened(tensor), role, expert);
    Matrix result{tensor.type, tensor.rows(), tensor.row_length(), tensor.mapped().data(), role, expert};
    if (result.data != nullptr) {
      program_.storage.push_back(tensor.source);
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
      program_.storage.emplace_back(copy, copy.get());
    }
    return result;
  }

  Matrix matrix(Role role, int layer) { return matrix(*model_.find(role, layer), role); }

  Vector vector(Role role, int layer) const {
    const Tensor* tensor = model_.find(role, layer);
    return tensor == nullptr ? Vector() : tensor->read_floats();
  }

  Step mixer(int layer) {
    Step step{layer, vector(Role::MixerNorm, layer)};
    if (model_.settings.layers[layer].mixer == Mixer::Attention) {
      step.operation = AttentionStep{matrix(Role::Query, layer),     matrix(Role::Key, layer),
                                     matrix(Role::Value, layer),     matrix(Role::AttentionOut, layer),
                                     vector(Role::QueryBias, layer), vector(Role::KeyBias, layer),
                                     vector(Role::ValueBias, layer), vector(Role::AttentionOutBias, layer),
                                     vector(Role::QueryNorm, layer), vector(Role::KeyNorm, layer)};
      return step;
    }
    const Vector by_channel = vector(Role::ConvTaps, layer);
    Vector taps(by_channel.size());
    const size_t count = model_.settings.conv_taps, channels = model_.settings.hidden;
    for (size_t i = 0; i < taps.size(); ++i) taps[i % count * channels + i / count] = by_channel[i];
    step.operation = ConvStep{matrix(Role::ConvIn, layer), matrix(Role::ConvOut, layer), std::move(taps)};
    return step;
  }

  Step feed_forward(int layer) {
    Step step{layer, vector(Role::FeedForwardNorm, layer)};
    if (model_.settings.layers[layer].feed_forward == FeedForward::Dense) {
      step.operation = DenseStep{matrix(Role::Gate, layer), matrix(Role::Up, layer), matrix(Role::Down, layer)};
      return step;
    }
    // A rounded score can pick another expert, so the router always meets float32 activations.
    const Tensor& router = *model_.find(Role::Router, layer);
    RoutedStep routed{matrix(router.type == Type::F32 ? router : widened(router), Role::Router),
                      vector(Role::ExpertBias, layer)};
    for (int32_t expert = 0; expert < model_.settings.experts; ++expert) {
      const auto part = [&](Role role) {
        const Tensor& stacked = *model_.find(role, layer);
        return matrix(slice_rows(stacked, expert * stacked.shape[1], {stacked.shape[1], stacked.shape[2]}), role,
                      expert);
      };
      routed.experts.push_back({part(Role::ExpertGate), part(Role::ExpertUp), part(Role::ExpertDown)});
    }
    step.operation = std::move(routed);
    return step;
  }

  void read_unmapped(const Progress& progress) const {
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

 private:
  static constexpr uint64_t kReadBytes = 8 << 20;
  static constexpr int kReadsInFlight = 8;

  struct Read {
    Tensor tensor;
    int64_t first_row;
    MutableBytes out;
  };

  const Model& model_;
  Program& program_;
  std::vector<Read> reads_;
};

struct BytesRead {
  int64_t experts_used;

  uint64_t operator()(const AttentionStep& step) const {
    return step.query.bytes() + step.key.bytes() + step.value.bytes() + step.out.bytes();
  }
  uint64_t operator()(const ConvStep& step) const { return step.in.bytes() + step.out.bytes(); }
  uint64_t operator()(const DenseStep& step) const { return step.gate.bytes() + step.up.bytes() + step.down.bytes(); }
  uint64_t operator()(const RoutedStep& step) const {
    return step.router.bytes() + experts_used * (*this)(step.experts.front());
  }
};

}  // namespace

uint64_t Program::bytes_per_token() const {
  uint64_t total = head.bytes();
  for (const Step& step : steps) total += std::visit(BytesRead{settings.experts_used}, step.operation);
  return total;
}

Program lower(const Model& model, const Slice& slice, const Progress& progress) {
  Program program{.where = model.where, .settings = model.settings, .pairs_adjacent = model.pairs_adjacent};
  Lowering lowering(model, program);
  if (slice.embedding) program.embedding = lowering.matrix(Role::Embedding, kNoLayer);
  if (slice.head) {
    program.head = slice.embedding && model.find(Role::Head) == nullptr ? program.embedding
                                                                        : lowering.matrix(model.head(), Role::Head);
    program.final_norm = lowering.vector(Role::FinalNorm, kNoLayer);
  }
  for (int layer = slice.first_layer; layer < std::min<int64_t>(slice.end_layer, model.settings.layer_count); ++layer) {
    program.steps.push_back(lowering.mixer(layer));
    program.steps.push_back(lowering.feed_forward(layer));
  }
  lowering.read_unmapped(progress);
  return program;
}

}  // namespace lfm
