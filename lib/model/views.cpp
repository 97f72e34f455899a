#include "lib/model/views.h"

#include <algorithm>
#include <cmath>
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

class MappedValues final : public View {
 public:
  MappedValues(const Tensor& tensor, ValueMap applied)
      : View(tensor, tensor.elements() * sizeof(float)),
        base(tensor),
        map(applied),
        values_(transform(tensor, [applied](int64_t, std::span<float> values) {
          for (float& value : values) value = static_cast<float>(apply(applied, value));
        })) {}

  void read(uint64_t offset, MutableBytes out) const override { values_.source->read(offset, out); }

  static const MappedValues* beneath(const Tensor& tensor) {
    const auto* view = dynamic_cast<const MappedValues*>(tensor.source.get());
    return view != nullptr && view->size() == tensor.bytes ? view : nullptr;
  }

  const Tensor base;
  const ValueMap map;

 private:
  /// In double precision, so that the rounded result does not depend on the maths library.
  static double apply(ValueMap map, double value) {
    if (map == ValueMap::NegativeExp) return -std::exp(value);
    if (map == ValueMap::LogOfNegative) return std::log(-value);
    return map == ValueMap::PlusOne ? value + 1 : value - 1;
  }

  Tensor values_;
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

Tensor transpose_heads(const Tensor& tensor, HeadRun run, bool within_rows) {
  if (within_rows && run.size % info(tensor.type).block_values != 0) return transpose_heads(widened(tensor), run, true);
  const uint64_t row = tensor.bytes / tensor.shape.front();
  const uint64_t head = within_rows ? bytes_for(tensor.type, run.size) : row * run.size;
  const auto origin = [run](uint64_t place) { return place % run.groups * run.members + place / run.groups; };
  const uint64_t heads = run.groups * run.members;
  Computed::Fill fill;
  if (within_rows) {
    fill = [=](uint64_t first_row, MutableBytes out) {
      std::vector<std::byte> stored(out.size());
      tensor.read_rows(static_cast<int64_t>(first_row), stored);
      for (uint64_t i = 0; i < out.size() / head; ++i)
        std::memcpy(&out[i * head], &stored[(i - i % heads + origin(i % heads)) * head], head);
    };
  } else {
    fill = [=, start = tensor.bytes - heads * head](uint64_t first_row, MutableBytes out) {
      for (uint64_t at = first_row * row; !out.empty();) {
        const uint64_t within = at < start ? 0 : (at - start) % head;
        const uint64_t count = std::min<uint64_t>(out.size(), at < start ? start - at : head - within);
        const uint64_t from = at < start ? at : start + origin((at - start) / head) * head + within;
        tensor.source->read(tensor.offset + from, out.first(count));
        at += count;
        out = out.subspan(count);
      }
    };
  }
  return {tensor.name, tensor.type, tensor.shape, std::make_shared<Computed>(tensor, tensor.bytes, row, fill),
          0,           tensor.bytes};
}

Tensor map_values(const Tensor& tensor, ValueMap map) {
  if (map_of(tensor) == inverse(map)) {
    Tensor base = MappedValues::beneath(tensor)->base;
    base.name = tensor.name;
    return base;
  }
  const SourcePtr view = std::make_shared<MappedValues>(tensor, map);
  return {tensor.name, Type::F32, tensor.shape, view, 0, view->size()};
}

std::optional<ValueMap> map_of(const Tensor& tensor) {
  const MappedValues* view = MappedValues::beneath(tensor);
  return view != nullptr ? std::optional(view->map) : std::nullopt;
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
