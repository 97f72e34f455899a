#include "lib/model/views.h"

#include <algorithm>
#include <cstring>

namespace lfm {
namespace {

/// Takes its name from the first stored tensor beneath it.
class View : public ByteSource {
 public:
  View(const Tensor& base, uint64_t size) : name_(base.source->name()), size_(size) {}
  const std::string& name() const override { return name_; }
  uint64_t size() const override { return size_; }

 private:
  std::string name_;
  uint64_t size_;
};

class Stack final : public View {
 public:
  explicit Stack(std::vector<Tensor> parts) : View(parts[0], parts[0].bytes * parts.size()), parts_(std::move(parts)) {}

  void read(uint64_t offset, MutableBytes out) const override {
    while (!out.empty()) {
      const Tensor& part = parts_.at(offset / parts_[0].bytes);
      const uint64_t start = offset % part.bytes, count = std::min<uint64_t>(out.size(), part.bytes - start);
      part.source->read(part.offset + start, out.first(count));
      offset += count;
      out = out.subspan(count);
    }
  }

  Bytes mapped(uint64_t offset, uint64_t size) const override {
    const Tensor& part = parts_.at(offset / parts_[0].bytes);
    const uint64_t start = offset % part.bytes;
    return start + size <= part.bytes ? part.source->mapped(part.offset + start, size) : Bytes();
  }

 private:
  std::vector<Tensor> parts_;
};

/// Bytes that are made a whole unit at a time, such as a row or a head.
class Computed final : public View {
 public:
  using Fill = std::function<void(uint64_t first_unit, MutableBytes out)>;

  Computed(const Tensor& base, uint64_t size, uint64_t unit_bytes, Fill fill)
      : View(base, size), unit_bytes_(unit_bytes), fill_(std::move(fill)) {}

  void read(uint64_t offset, MutableBytes out) const override {
    const uint64_t skipped = offset % unit_bytes_;
    const bool aligned = reinterpret_cast<uintptr_t>(out.data()) % alignof(float) == 0;
    if (skipped == 0 && out.size() % unit_bytes_ == 0 && aligned) return fill_(offset / unit_bytes_, out);
    std::vector<std::byte> units((skipped + out.size() + unit_bytes_ - 1) / unit_bytes_ * unit_bytes_);
    fill_(offset / unit_bytes_, units);
    std::memcpy(out.data(), units.data() + skipped, out.size());
  }

 private:
  uint64_t unit_bytes_;
  Fill fill_;
};

}  // namespace

Tensor slice_rows(const Tensor& tensor, int64_t first_row, Shape shape) {
  Tensor slice{tensor.name, tensor.type, std::move(shape), tensor.source,
               tensor.offset + first_row * tensor.row_bytes()};
  slice.bytes = bytes_for(slice.type, slice.elements());
  return slice;
}

Tensor stack(std::vector<Tensor> parts) {
  if (std::ranges::count(parts, parts[0].type, &Tensor::type) != std::ssize(parts)) {
    for (Tensor& part : parts) part = widened(part);
  }
  Tensor stacked{parts[0].name, parts[0].type, parts[0].shape};
  stacked.shape.insert(stacked.shape.begin(), std::ssize(parts));
  stacked.source = std::make_shared<Stack>(std::move(parts));
  stacked.bytes = stacked.source->size();
  return stacked;
}

Tensor pair_rows(const Tensor& tensor, int64_t head_size, bool to_adjacent) {
  const uint64_t row = tensor.bytes / tensor.shape.front(), head = row * head_size;
  const auto fill = [=](uint64_t first_head, MutableBytes out) {
    tensor.source->read(tensor.offset + first_head * head, out);
    std::vector<std::byte> stored(head);
    for (std::byte* rows = out.data(); rows != out.data() + out.size(); rows += head) {
      std::memcpy(stored.data(), rows, head);
      for (int64_t adjacent = 0; adjacent < head_size; ++adjacent) {
        const int64_t apart = adjacent / 2 + adjacent % 2 * head_size / 2;
        std::memcpy(rows + (to_adjacent ? adjacent : apart) * row,
                    stored.data() + (to_adjacent ? apart : adjacent) * row, row);
      }
    }
  };
  return {tensor.name, tensor.type, tensor.shape, std::make_shared<Computed>(tensor, tensor.bytes, head, fill),
          0,           tensor.bytes};
}

Tensor transform(const Tensor& base, RowFunction change) {
  const auto fill = [base, change = std::move(change)](uint64_t first_row, MutableBytes out) {
    const std::span values(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float));
    base.read_floats(static_cast<int64_t>(first_row), values);
    change(static_cast<int64_t>(first_row), values);
  };
  const uint64_t bytes = base.elements() * sizeof(float);
  return {base.name,  Type::F32,
          base.shape, std::make_shared<Computed>(base, bytes, base.row_length() * sizeof(float), fill),
          0,          bytes};
}

Tensor transposed(const Tensor& matrix) {
  const int64_t rows = matrix.row_length(), columns = matrix.rows();
  const auto fill = [=](uint64_t first_row, MutableBytes out) {
    const auto stored = slice_rows(matrix, 0, {matrix.elements(), 1});
    auto* values = reinterpret_cast<float*>(out.data());
    const int64_t count = std::ssize(out) / (columns * int64_t{sizeof(float)});
    // One read takes all of a matrix that is wanted whole.
    std::vector<float> runs(count * columns);
    for (int64_t column = 0, step = count == rows ? columns : 1; column < columns; column += step)
      stored.read_floats(column * rows + first_row, std::span(runs).subspan(column * count, step * count));
    for (int64_t i = 0; i < std::ssize(runs); ++i) values[i] = runs[i % columns * count + i / columns];
  };
  const uint64_t bytes = matrix.elements() * sizeof(float);
  return {
      matrix.name, Type::F32, {rows, columns}, std::make_shared<Computed>(matrix, bytes, columns * sizeof(float), fill),
      0,           bytes};
}

Tensor widened(const Tensor& base) {
  return transform(base, [](int64_t, std::span<float>) {});
}

Tensor constant(std::string name, const std::vector<float>& values) {
  const uint64_t bytes = values.size() * sizeof(float);
  SourcePtr source = memory_source(name, std::string(reinterpret_cast<const char*>(values.data()), bytes));
  return {std::move(name), Type::F32, {std::ssize(values)}, std::move(source), 0, bytes};
}

}  // namespace lfm
