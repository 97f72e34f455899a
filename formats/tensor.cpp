#include "formats/tensor.h"

#include <fmt/format.h>

#include <functional>
#include <numeric>
#include <unordered_set>

#include "formats/error.h"
#include "formats/limits.h"
#include "quant/codec.h"

namespace lfm {

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

int64_t Tensor::elements() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

void Tensor::read_floats(int64_t first_row, std::span<float> out) const {
  if (type == Type::F32) return read_rows(first_row, std::as_writable_bytes(out));
  require_decodable(*this);
  const uint64_t size = bytes_for(type, out.size());
  const auto stored = std::make_unique_for_overwrite<std::byte[]>(size);
  read_rows(first_row, {stored.get(), size});
  decode(type, {stored.get(), size}, out);
}

std::vector<float> Tensor::read_floats() const {
  require_decodable(*this);  // No file bounds the shape of an unknown type.
  std::vector<float> values(elements());
  read_floats(0, values);
  return values;
}

uint64_t checked_bytes(const Tensor& tensor, const std::string& file) {
  const auto refuse = [&](std::string_view problem) {
    throw Error(file, fmt::format("tensor {} has the shape {}, {}", tensor.name, to_string(tensor.shape), problem),
                "The file is damaged: download or write it again");
  };
  int64_t bound = 1;
  for (const int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bound, std::max<int64_t>(size, 1), &bound) || bound > limits::kElements) {
      refuse("which is too large");
    }
  }
  const int64_t run = is_quantized(tensor.type) ? tensor.row_length() : tensor.elements();
  if (run % info(tensor.type).block_values != 0) {
    refuse(fmt::format("which is not a whole number of {} blocks", name_of(tensor.type)));
  }
  return bytes_for(tensor.type, tensor.elements());
}

void require_unique_names(std::span<const Tensor> tensors, const std::string& file) {
  std::unordered_set<std::string_view> names(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      throw Error(file, "tensor " + tensor.name + " is stored twice", "Save the model again");
    }
  }
}

void require_decodable(const Tensor& tensor) {
  if (can_decode(tensor.type)) return;
  throw Error(tensor.source->name(),
              fmt::format("tensor {} has the type {}, which lfmtool cannot decode", tensor.name, name_of(tensor.type)),
              "Start from the model's unquantized weights");
}

}  // namespace lfm
