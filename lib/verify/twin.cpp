#include "lib/verify/twin.h"

#include <algorithm>

#include "lib/model/forms.h"
#include "lib/model/rescale.h"
#include "quant/codec.h"

namespace lfm {
namespace {

class RoundedRows final : public ByteSource {
 public:
  RoundedRows(Tensor base, Type type) : base_(std::move(base)), type_(type) {}

  const std::string& name() const override { return base_.source->name(); }
  uint64_t size() const override { return bytes_for(type_, base_.elements()); }

  void read(uint64_t offset, MutableBytes out) const override {
    constexpr int64_t kValues = 1 << 18;
    const int64_t length = base_.row_length(), step = std::max<int64_t>(kValues / length, 1);
    const uint64_t row_bytes = bytes_for(type_, length);
    if (offset % row_bytes != 0 || out.size() % row_bytes != 0) throw std::logic_error("a read of part of a row");
    std::vector<float> values;
    for (int64_t row = 0, rows = out.size() / row_bytes; row < rows; row += step) {
      const int64_t count = std::min(step, rows - row);
      values.resize(count * length);
      base_.read_floats(offset / row_bytes + row, values);
      encode({type_}, values, out.subspan(row * row_bytes, count * row_bytes));
    }
  }

 private:
  Tensor base_;
  Type type_;
};

}  // namespace

Type encodable_like(Type type) {
  if (can_encode(type)) return type;
  if (!is_quantized(type)) return Type::F32;
  return bits_per_value(type) >= bits_per_value(Type::Q8_0)        ? Type::Q8_0
         : info(type).block_values < info(Type::Q2_K).block_values ? Type::Q4_0
                                                                   : Type::Q2_K;
}

Model arranged_like(Model source, const Model& file, bool as_gguf) {
  // Where llama.cpp cannot run the source, the settings' comparison has already said how the file differs.
  if (as_gguf) Findings().attempt("form", [&] { source = in_gguf_form(source); });
  source = with_tiled_heads(with_pairs(std::move(source), file.pairs_adjacent), file.heads_tiled);
  std::erase_if(source.weights, [](const Weight& weight) { return weight.role == Role::RopeDivisors; });
  if (file.find(Role::Head) != nullptr && source.find(Role::Head) == nullptr && source.find(Role::Embedding) != nullptr)
    source.weights.insert(source.weights.begin(), Weight{Role::Head, kNoLayer, source.head()});
  // A record that does not fit the source belongs to other shapes, which the tensors' comparison reports.
  Findings().attempt("calibration", [&] { source = with_calibration(source, file.calibration); });
  return source;
}

Model rounded(Model model, const std::function<Type(const Weight&)>& type_of) {
  for (Weight& weight : model.weights) {
    Tensor& tensor = weight.tensor;
    const Type wanted = type_of(weight), type = encodable_like(wanted);
    if (wanted == tensor.type || type == Type::F32 || tensor.row_length() % info(type).block_values != 0) continue;
    const SourcePtr rows = std::make_shared<RoundedRows>(tensor, type);
    tensor = {tensor.name, type, tensor.shape, rows, 0, rows->size()};
  }
  return model;
}

const Tensor* counterpart_in(const Model& file, const Weight& weight) {
  const Tensor* found = file.find(weight.role, weight.layer);
  return found == nullptr && weight.role == Role::Head ? file.find(Role::Embedding) : found;
}

Model twin_of(Model source, const Model& file) {
  return rounded(std::move(source), [&](const Weight& weight) {
    const Tensor* tensor = counterpart_in(file, weight);
    return tensor != nullptr ? tensor->type : weight.tensor.type;
  });
}

}  // namespace lfm
