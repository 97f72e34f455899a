#include "formats/pytorch.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "formats/error.h"
#include "formats/limits.h"
#include "formats/pickle.h"
#include "formats/zip.h"

namespace lfm {
namespace {

using Kind = Pickle::Kind;
using Value = Pickle::Value;

constexpr std::string_view kZipMagic = "PK\3\4", kOldMagic = "\x80\x02\x8A\x0A\x6C\xFC\x9C\x46";
constexpr std::string_view kTensor = "torch._utils._rebuild_tensor_v2",
                           kTensorWithType = "torch._utils._rebuild_tensor_v3",
                           kParameter = "torch._utils._rebuild_parameter";
constexpr const char* kSaveAgain = "Load it with PyTorch, and save the model's state_dict() alone";

/// The older types have a class of storage each. The newer ones are named beside an untyped storage.
constexpr std::pair<std::string_view, Type> kTypes[] = {{"torch.FloatStorage", Type::F32},
                                                        {"torch.HalfStorage", Type::F16},
                                                        {"torch.BFloat16Storage", Type::BF16},
                                                        {"torch.DoubleStorage", Type::F64},
                                                        {"torch.ComplexFloatStorage", Type::C64},
                                                        {"torch.BoolStorage", Type::Bool},
                                                        {"torch.ByteStorage", Type::U8},
                                                        {"torch.CharStorage", Type::I8},
                                                        {"torch.ShortStorage", Type::I16},
                                                        {"torch.IntStorage", Type::I32},
                                                        {"torch.LongStorage", Type::I64},
                                                        {"torch.storage.UntypedStorage", Type::U8},
                                                        {"torch.uint16", Type::U16},
                                                        {"torch.uint32", Type::U32},
                                                        {"torch.uint64", Type::U64},
                                                        {"torch.float8_e4m3fn", Type::F8_E4M3},
                                                        {"torch.float8_e5m2", Type::F8_E5M2},
                                                        {"torch.float8_e8m0fnu", Type::F8_E8M0},
                                                        {"torch.float8_e4m3fnuz", Type::F8_E4M3FNUZ},
                                                        {"torch.float8_e5m2fnuz", Type::F8_E5M2FNUZ}};

std::optional<Type> torch_type(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &std::pair<std::string_view, Type>::first);
  return found == std::end(kTypes) ? std::nullopt : std::optional(found->second);
}

bool is_known(std::string_view name) {
  return name == kTensor || name == kTensorWithType || name == kParameter || torch_type(name);
}

std::string first_bytes(const ByteSource& source, uint64_t most) {
  std::string bytes(std::min(source.size(), most), '\0');
  source.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

/// The values of a view, such as a transposed matrix, in the order of its shape.
class Strided final : public ByteSource {
 public:
  Strided(Tensor view, Shape strides) : view_(std::move(view)), strides_(std::move(strides)) {}

  const std::string& name() const override { return view_.source->name(); }
  uint64_t size() const override { return view_.bytes; }

  void read(uint64_t offset, MutableBytes out) const override {
    if (out.empty()) return;
    const uint64_t width = bytes_for(view_.type, 1), first = offset / width, last = (offset + out.size() - 1) / width;
    uint64_t low = UINT64_MAX, high = 0;
    for (uint64_t i = first; i <= last; ++i) {
      const uint64_t at = place(i) * width;
      low = std::min(low, at);
      high = std::max(high, at + width);
    }
    std::vector<std::byte> copy;
    Bytes stored = view_.source->mapped(view_.offset + low, high - low);
    if (stored.empty()) {
      copy.resize(high - low);
      view_.source->read(view_.offset + low, copy);
      stored = copy;
    }
    for (uint64_t i = first, skip = offset % width; i <= last; ++i, skip = 0) {
      const uint64_t count = std::min<uint64_t>(width - skip, out.size());
      std::memcpy(out.data(), &stored[place(i) * width + skip - low], count);
      out = out.subspan(count);
    }
  }

 private:
  uint64_t place(uint64_t element) const {
    uint64_t at = 0;
    for (size_t axis = strides_.size(); axis-- > 0; element /= view_.shape[axis])
      at += element % view_.shape[axis] * strides_[axis];
    return at;
  }

  Tensor view_;
  Shape strides_;
};

class Archive {
 public:
  explicit Archive(const SourcePtr& source) : where_(source->name()), entries_(read_zip(source)) {
    // Everything lies in one folder, named after the file as it was first saved.
    if (!entries_.empty()) folder_ = entries_.begin()->first.substr(0, entries_.begin()->first.find('/') + 1);
    const SourcePtr description = entry("data.pkl"), order = entry("byteorder");
    if (!description)
      throw Error(where_, "this ZIP archive was not written by torch.save", "Unpack it, and give the model's folder");
    if (description->size() > limits::kPickleBytes)
      throw Error(where_, "the pickle is larger than any real model's", kSaveAgain);
    if (order && first_bytes(*order, 8) != "little")
      throw Error(where_, "the values are big-endian", "Save the model as safetensors");
    pickle_.emplace(first_bytes(*description, limits::kPickleBytes), where_, is_known);
  }

  std::vector<Tensor> tensors() const {
    const auto& items = state_dict().items;
    std::vector<Tensor> tensors;
    uint64_t name_bytes = 0;
    for (size_t i = 0; i < items.size(); i += 2) {
      if (items[i + 1]->kind <= Kind::Binary) continue;  // A step count or the like.
      std::string_view name = pickle_->expect(*items[i], Kind::Text).text;
      if (constexpr std::string_view kCompiled = "_orig_mod."; name.starts_with(kCompiled))
        name.remove_prefix(kCompiled.size());
      name_bytes += name.size();  // A pickle can repeat one long name at no cost.
      if (tensors.size() == limits::kTensors || name_bytes > limits::kPickleBytes)
        throw Error(where_, "there are more tensors than in any real model", kSaveAgain);
      tensors.push_back(tensor(std::string(name), *items[i + 1]));
    }
    require_unique_names(tensors, where_);
    return tensors;
  }

 private:
  SourcePtr entry(std::string_view name) const {
    const auto found = entries_.find(folder_ + std::string(name));
    return found == entries_.end() ? nullptr : found->second;
  }

  const Value& state_dict() const {
    const Value& root = pickle_->root();
    if (root.kind != Kind::Dict) throw Error(where_, "the archive does not hold tensors by name", kSaveAgain);
    for (const char* key : {"state_dict", "model_state_dict", "model", "module"}) {
      if (const Value* inner = root.find(key); inner != nullptr && inner->kind == Kind::Dict) return *inner;
    }
    return root;
  }

  [[noreturn]] void refuse(const std::string& name, std::string_view problem) const {
    throw Error(where_, fmt::format("{} {}", name, problem), kSaveAgain);
  }

  int64_t count(const std::string& name, const Value& value) const {
    const int64_t number = pickle_->expect(value, Kind::Integer).integer;
    if (number < 0 || number > limits::kElements) refuse(name, "has an impossible size, stride or offset");
    return number;
  }

  Shape counts(const std::string& name, const Value& list) const {
    if (pickle_->expect(list, Kind::List).items.size() > limits::kTensorRank) refuse(name, "has too many dimensions");
    Shape numbers;
    for (const Value* item : list.items) numbers.push_back(count(name, *item));
    return numbers;
  }

  /// The arguments are storage, offset, shape, strides, requires_grad, hooks, perhaps a type, and perhaps flags.
  Tensor tensor(const std::string& name, const Value& value) const {
    const bool wrapped = value.kind == Kind::Call && value.text == kParameter && !value.items.empty();
    const Value& call = wrapped ? *value.items[0] : value;
    const bool typed = call.text == kTensorWithType;
    if (call.kind != Kind::Call || (call.text != kTensor && !typed)) refuse(name, "is not a tensor");
    const size_t usual = typed ? 7 : 6;
    const auto& arguments = pickle_->expect(call, Kind::Call, usual).items;
    if (arguments.size() > usual && !arguments[usual]->items.empty()) refuse(name, "is a negated or conjugated view");

    const auto& storage = pickle_->expect(*arguments[0], Kind::Persistent, 3).items;  // "storage", class, key, ...
    const std::optional<Type> type =
        torch_type(pickle_->expect(typed ? *arguments[6] : *storage[1], Kind::Global).text);
    const SourcePtr data = entry("data/" + std::string(pickle_->expect(*storage[2], Kind::Text).text));
    if (!type || !data) refuse(name, "has no storage in the archive");
    Tensor tensor{name, *type, counts(name, *arguments[2]), data, bytes_for(*type, count(name, *arguments[1]))};
    tensor.bytes = checked_bytes(tensor, where_);
    return with_strides(std::move(tensor), counts(name, *arguments[3]));
  }

  Tensor with_strides(Tensor tensor, Shape strides) const {
    if (strides.size() != tensor.shape.size()) refuse(tensor.name, "does not have a stride for each dimension");
    if (tensor.bytes == 0) return {tensor.name, tensor.type, tensor.shape, tensor.source};
    bool contiguous = true;
    int64_t run = 1, reach = 1;
    for (size_t axis = strides.size(); axis-- > 0; run *= tensor.shape[axis]) {
      const int64_t steps = tensor.shape[axis] - 1;
      if (steps == 0) continue;
      contiguous = contiguous && strides[axis] == run;
      if (strides[axis] > limits::kElements / steps) refuse(tensor.name, "reaches past the end of its storage");
      reach += steps * strides[axis];
    }
    if (tensor.offset + bytes_for(tensor.type, reach) > tensor.source->size())
      refuse(tensor.name, "reaches past the end of its storage");
    if (contiguous) return tensor;
    if (run > reach) {
      throw Error(where_, tensor.name + " is an expanded view, with more values than are stored",
                  "Load it with PyTorch, and save each tensor's contiguous()");
    }
    tensor.source = std::make_shared<Strided>(tensor, std::move(strides));
    tensor.offset = 0;
    return tensor;
  }

  std::string where_, folder_;
  std::map<std::string, SourcePtr, std::less<>> entries_;
  std::optional<Pickle> pickle_;
};

}  // namespace

bool is_pytorch(const ByteSource& source) {
  // A safetensors header of 67,324,752 bytes starts like a ZIP file, but its length goes on with zeros.
  const std::string head = first_bytes(source, 9);
  return head.starts_with(kOldMagic) ||
         (head.starts_with(kZipMagic) && !head.ends_with(std::string_view("\0\0\0\0{", 5)));
}

std::vector<Tensor> read_pytorch(const SourcePtr& source) {
  if (first_bytes(*source, kOldMagic.size()) == kOldMagic)
    throw Error(source->name(), "this is the format of PyTorch before 1.6, which is not supported", kSaveAgain);
  return Archive(source).tensors();
}

}  // namespace lfm
