#include "lib/verify/resident.h"

#include <unistd.h>

#include <algorithm>

#include "lib/check/chunks.h"
#include "lib/model/views.h"

namespace lfm {

bool fits_in_memory(const Model& model, double share) {
  double bytes = 0;
  for (const Weight& weight : model.weights) bytes += static_cast<double>(weight.tensor.bytes);
  return bytes < share * static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
}

Model resident(Model model, const Progress& progress) {
  constexpr int kReadsInFlight = 16;
  const auto is_held = [](const Weight& weight) { return !weight.tensor.mapped().empty(); };
  if (!fits_in_memory(model, 1.0 / 3) || std::ranges::all_of(model.weights, is_held)) return model;
  std::vector<Tensor> tensors;
  std::vector<std::string> contents;
  for (const Weight& weight : model.weights) {
    const std::optional<ValueMap> map = map_of(weight.tensor);
    tensors.push_back(map ? map_values(weight.tensor, inverse(*map)) : weight.tensor);
    contents.emplace_back(tensors.back().bytes, '\0');
  }
  ThreadPool pool(kReadsInFlight);
  for_each_chunk(tensors, pool, "fetching weights", progress, [&](const RowChunk& chunk, int /*thread*/) {
    const Tensor& tensor = tensors[chunk.tensor];
    const MutableBytes content = std::as_writable_bytes(std::span(contents[chunk.tensor]));
    tensor.read_rows(chunk.first_row,
                     content.subspan(chunk.first_row * tensor.row_bytes(), bytes_for(tensor.type, chunk.values)));
  });
  for (size_t i = 0; i < tensors.size(); ++i) {
    Tensor& tensor = tensors[i];
    tensor.source = memory_source(tensor.source->name(), std::move(contents[i]));
    tensor.offset = 0;
    const std::optional<ValueMap> map = map_of(model.weights[i].tensor);
    model.weights[i].tensor = map ? map_values(tensor, *map) : tensor;
  }
  return model;
}

}  // namespace lfm
