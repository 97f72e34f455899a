#include "lib/run/backend.h"

#include "lib/run/cpu/rows.h"
#include "lib/run/cuda/cuda_backend.h"
#include "quant/codec.h"

namespace lfm {

// On the host for every backend: a token needs one row, so an untied table never has to reach a GPU.
void Backend::embed(std::span<const TokenId> tokens, std::span<float> hidden) const {
  const Matrix& table = program_.embedding;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const std::span<float> row = hidden.subspan(i * table.columns, table.columns);
    decode(table.type, {table.data + tokens[i] * table.row_bytes(), table.row_bytes()}, row);
    if (const Vector& gain = program_.embedding_norm; !gain.empty())
      cpu::rms_norm(row.data(), gain.data(), program_.settings.norm_epsilon, table.columns, row.data());
  }
}

// After the last attention or recurrence, a token reaches only as far as the remaining taps, so most of a prompt can
// stop there.
Backend::Shortcut Backend::shortcut(int64_t tokens, int64_t wanted) const {
  const std::vector<Step>& steps = program_.steps;
  size_t from = steps.size();
  int64_t reach = 0;
  for (; from > 0; --from) {
    const auto& operation = steps[from - 1].operation;
    if (std::holds_alternative<AttentionStep>(operation) || std::holds_alternative<RecurrentStep>(operation)) break;
    if (std::holds_alternative<ConvStep>(operation)) reach += program_.settings.conv_taps - 1;
  }
  return {from, std::max<int64_t>(tokens - std::max(wanted, reach > 0 ? kRewindDepth : 1) - reach, 0)};
}

std::span<float> Backend::inputs(int64_t tokens) {
  inputs_.resize(tokens * program_.settings.hidden);
  return inputs_;
}

std::span<const float> Backend::predict(int64_t position, std::span<float> hidden, int64_t wanted) {
  const int64_t width = program_.settings.hidden;
  const auto [from, skipped] = shortcut(std::ssize(hidden) / width, wanted);
  run_steps(0, from, position, hidden);
  run_steps(from, program_.steps.size(), position + skipped, hidden.subspan(skipped * width));
  logits_.resize(wanted * program_.settings.vocabulary);
  if (wanted > 0) compute_logits(hidden.last(wanted * width), logits_);
  return logits_;
}

std::unique_ptr<Backend> make_backend(const Program& program, Precision precision, Compute compute) {
  return compute.device == Device::Cuda ? cuda::make_backend(program, precision, cuda::open_gpu())
                                        : make_cpu_backend(program, precision, compute.pool);
}

void require_device(Device device) {
  if (device == Device::Cuda) cuda::open_gpu();
}

}  // namespace lfm
