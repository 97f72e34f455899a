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

std::unique_ptr<Backend> make_backend(const Program& program, Precision precision, Compute compute) {
  return compute.device == Device::Cuda ? cuda::make_backend(program, precision, cuda::open_gpu())
                                        : make_cpu_backend(program, precision, compute.pool);
}

void require_device(Device device) {
  if (device == Device::Cuda) cuda::open_gpu();
}

}  // namespace lfm
