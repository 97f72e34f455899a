#include "lib/model/family.h"

#include <algorithm>
#include <stdexcept>

namespace lfm {
namespace {

const TensorName& names_of(const Family& family, Role role) {
  const auto found = std::ranges::find(family.tensors, role, &TensorName::role);
  if (found == family.tensors.end()) throw std::logic_error("the family does not name one of its roles");
  return *found;
}

std::string in_layer(std::string_view stem, int layer, std::string_view name) {
  return (layer == kNoLayer ? "" : std::string(stem) + std::to_string(layer) + ".") + std::string(name);
}

}  // namespace

std::string Family::checkpoint_name(Role role, int layer, int64_t expert) const {
  std::string name = in_layer("model.layers.", layer, names_of(*this, role).checkpoint);
  return is_expert(role) ? name.replace(name.find("{}"), 2, std::to_string(expert)) : name;
}

std::string Family::gguf_name(Role role, int layer) const {
  return in_layer("blk.", layer, names_of(*this, role).gguf);
}

std::span<const Family> all_families() {
  static const Family kFamilies[] = {lfm2_family(),  lfm2_moe_family(), llama_family(),
                                     qwen2_family(), qwen3_family(),    qwen3_moe_family()};
  return kFamilies;
}

}  // namespace lfm
