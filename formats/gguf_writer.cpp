#include "formats/gguf.h"
#include "formats/gguf_layout.h"

namespace lfm {
namespace {

struct Writer {
  std::string& out;

  void operator()(const std::string& text) const {
    (*this)(uint64_t{text.size()});
    out += text;
  }
  void operator()(std::monostate /*none*/) const {}
  template <class... Alternatives>
  void operator()(const std::variant<Alternatives...>& value) const {
    (*this)(static_cast<uint32_t>(value.index()));
    std::visit(*this, value);
  }
  template <class T>
  void operator()(const std::vector<T>& values) const {
    (*this)(uint64_t{values.size()});
    for (const auto& value : values) (*this)(static_cast<const T&>(value));
  }
  template <class T>
    requires std::is_arithmetic_v<T>
  void operator()(T value) const {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
};

}  // namespace

GgufLayout lay_out_gguf(const GgufMetadata& metadata, std::span<const Tensor> tensors) {
  const uint64_t alignment = gguf::alignment_of(metadata);
  GgufLayout layout{.header = std::string(gguf::kMagic)};
  const Writer write{layout.header};
  write(uint32_t{3});
  write(uint64_t{tensors.size()});
  write(uint64_t{metadata.entries().size()});
  for (const auto& [key, value] : metadata.entries()) {
    write(key);
    write(value);
  }
  uint64_t data_bytes = 0;
  for (const Tensor& tensor : tensors) {
    if (tensor.name.size() > gguf::kMaxNameBytes || tensor.shape.size() > gguf::kMaxRank ||
        !info(tensor.type).ggml_id) {
      throw Error(metadata.where(), "GGUF cannot hold the name, shape or type of tensor " + tensor.name,
                  "Use a tool that knows this file's tensors");
    }
    write(tensor.name);
    write(static_cast<uint32_t>(tensor.shape.size()));
    for (size_t i = tensor.shape.size(); i-- > 0;) write(tensor.shape[i]);
    write(*info(tensor.type).ggml_id);
    write(data_bytes);
    layout.offsets.push_back(data_bytes);
    data_bytes += gguf::align_up(tensor.bytes, alignment);
  }
  layout.header.resize(gguf::align_up(layout.header.size(), alignment));
  for (uint64_t& offset : layout.offsets) offset += layout.header.size();
  layout.file_bytes = layout.header.size() + data_bytes;
  return layout;
}

}  // namespace lfm
