#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "formats/gguf.h"
#include "formats/gguf_layout.h"
#include "formats/limits.h"

namespace lfm {
namespace {

/// Reads forward through a header whose length no field gives.
class Cursor {
 public:
  explicit Cursor(const ByteSource& source) : source_(source) {}

  uint64_t position() const { return position_; }

  [[noreturn]] void fail(const std::string& cause) const {
    throw Error(source_.name(), cause, "Download or convert the file again");
  }

  /// Refuses a count of things, each at least `item_bytes` long, that the file could not hold.
  void check_count(uint64_t count, uint64_t limit, uint64_t item_bytes, std::string_view what) const {
    if (count > limit || count * item_bytes > source_.size() - position_) {
      fail(fmt::format("the header's count of {} is {}, so the file is damaged or truncated", what, count));
    }
  }

  /// Valid until the next call.
  std::string_view take(uint64_t count) {
    if (count > window_start_ + window_.size() - position_) refill(count);
    position_ += count;
    return std::string_view(window_).substr(position_ - count - window_start_, count);
  }

  template <class T>
  T read() {
    if constexpr (std::is_same_v<T, std::string>) {
      return std::string(take(read<uint64_t>()));
    } else if constexpr (std::is_same_v<T, bool>) {
      return read<uint8_t>() != 0;
    } else if constexpr (std::is_same_v<T, GgufArray>) {
      return read_variant<GgufArray>(read<uint32_t>());
    } else if constexpr (std::is_same_v<T, std::monostate>) {
      fail("an array holds arrays, which llama.cpp does not read either");
    } else if constexpr (std::is_arithmetic_v<T>) {
      T value;
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
      return value;
    } else {
      using Element = typename T::value_type;
      const auto count = read<uint64_t>();
      check_count(count, elements_left_, std::min(sizeof(Element), sizeof(uint64_t)), "array elements");
      elements_left_ -= count;
      T values;
      values.reserve(count);
      for (uint64_t i = 0; i < count; ++i) values.push_back(read<Element>());
      return values;
    }
  }

  template <class Variant, size_t kId = 0>
  Variant read_variant(uint32_t id) {
    if constexpr (kId == std::variant_size_v<Variant>) {
      fail(fmt::format("a value has the unknown type id {}", id));
    } else {
      if (id != kId) return read_variant<Variant, kId + 1>(id);
      return Variant(std::in_place_index<kId>, read<std::variant_alternative_t<kId, Variant>>());
    }
  }

 private:
  void refill(uint64_t count) {
    if (count > source_.size() - position_) fail("the file is truncated inside its header");
    if (position_ + count > limits::kGgufHeaderBytes) fail("the header is larger than any real model's");
    window_.erase(0, position_ - window_start_);
    window_start_ = position_;
    const uint64_t held = window_.size();
    // Past the prefix that was requested, each read of a remote file is a round trip: take a quarter more at a time.
    const uint64_t step = position_ + kWindowBytes <= kUsualGgufHeaderBytes ? kWindowBytes : position_ / 4;
    window_.resize(std::min(std::max(count, step), source_.size() - position_));
    source_.read(position_ + held, std::as_writable_bytes(std::span(window_)).subspan(held));
  }

  static constexpr uint64_t kWindowBytes = 128 << 10;

  const ByteSource& source_;
  std::string window_;
  uint64_t window_start_ = 0, position_ = 0, elements_left_ = limits::kGgufArrayElements;
};

Tensor read_description(Cursor& cursor, const SourcePtr& source) {
  Tensor tensor{.name = cursor.read<std::string>(), .source = source};
  const auto rank = cursor.read<uint32_t>();
  if (rank > gguf::kMaxRank) cursor.fail(fmt::format("tensor {:.80} has {} dimensions", tensor.name, rank));
  tensor.shape.resize(rank);
  for (uint32_t i = rank; i-- > 0;) tensor.shape[i] = cursor.read<int64_t>();
  tensor.type = type_with_ggml_id(cursor.read<uint32_t>()).value_or(Type::Unknown);
  tensor.offset = cursor.read<uint64_t>();
  tensor.bytes = checked_bytes(tensor, source->name());
  return tensor;
}

/// Checks that the tensors follow one another inside the file, and makes their offsets absolute.
void place(GgufFile& file, const Cursor& cursor, uint64_t file_bytes) {
  const uint64_t alignment = gguf::alignment_of(file.metadata);
  file.data_start = gguf::align_up(cursor.position(), alignment);
  const uint64_t available = file_bytes - std::min(file_bytes, file.data_start);
  uint64_t expected = 0;
  for (size_t i = 0; i < file.tensors.size(); ++i) {
    Tensor& tensor = file.tensors[i];
    if (tensor.offset != expected) {
      cursor.fail(fmt::format("tensor {} is at offset {}, not {}, where the one before it ends", tensor.name,
                              tensor.offset, expected));
    }
    if (tensor.type == Type::Unknown) {
      tensor.bytes = (i + 1 < file.tensors.size() ? file.tensors[i + 1].offset : available) - tensor.offset;
    }
    if (tensor.offset > available || tensor.bytes > available - tensor.offset) {
      cursor.fail(fmt::format("the file is truncated: tensor {} ends past its {} bytes", tensor.name, file_bytes));
    }
    expected = gguf::align_up(tensor.offset + tensor.bytes, alignment);
    tensor.offset += file.data_start;
  }
}

}  // namespace

bool is_gguf(const ByteSource& source) {
  std::string magic(std::min<uint64_t>(gguf::kMagic.size(), source.size()), '\0');
  source.read(0, std::as_writable_bytes(std::span(magic)));
  return magic == gguf::kMagic;
}

GgufFile read_gguf(const SourcePtr& source) {
  Cursor cursor(*source);
  reject_lfs_pointer(*source, Cursor(*source).take(std::min<uint64_t>(source->size(), 32)));
  if (cursor.take(gguf::kMagic.size()) != gguf::kMagic) cursor.fail("the file does not start as a GGUF does");
  const auto version = cursor.read<uint32_t>();
  if (version != 0 && version % 0x10000 == 0) cursor.fail("the file is big-endian");
  if (version != 2 && version != 3) cursor.fail(fmt::format("GGUF version {} is not supported", version));
  const auto tensor_count = cursor.read<uint64_t>(), key_count = cursor.read<uint64_t>();
  cursor.check_count(tensor_count, limits::kTensors, 24, "tensors");
  cursor.check_count(key_count, limits::kGgufKeys, 13, "keys");

  GgufFile file{GgufMetadata(source->name())};
  std::unordered_set<std::string> keys;
  for (uint64_t i = 0; i < key_count; ++i) {
    auto key = cursor.read<std::string>();
    if (key.empty() || !keys.insert(key).second) cursor.fail(fmt::format("the key '{:.80}' is empty or repeated", key));
    file.metadata.append(std::move(key), cursor.read_variant<GgufValue>(cursor.read<uint32_t>()));
  }
  for (uint64_t i = 0; i < tensor_count; ++i) file.tensors.push_back(read_description(cursor, source));
  require_unique_names(file.tensors, source->name());
  place(file, cursor, source->size());
  return file;
}

std::optional<SplitName> SplitName::parse(std::string_view path) {
  constexpr std::string_view kPattern = "-00000-of-00000.gguf";
  if (path.size() < kPattern.size()) return std::nullopt;
  const std::string tail(path.substr(path.size() - kPattern.size()));
  const auto fits = [](char found, char wanted) {
    return wanted == '0' ? found >= '0' && found <= '9' : found == wanted;
  };
  if (!std::ranges::equal(tail, kPattern, fits)) return std::nullopt;
  return SplitName{std::string(path.substr(0, path.size() - kPattern.size())), std::stoi(tail.substr(1)),
                   std::stoi(tail.substr(10))};
}

std::string SplitName::path() const { return fmt::format("{}-{:05}-of-{:05}.gguf", prefix, part, count); }

}  // namespace lfm
