#include "lib/model/family.h"

#include <algorithm>
#include <stdexcept>

namespace lfm {
namespace {

std::string in_layer(std::string_view stem, int layer, std::string_view name) {
  return (layer == kNoLayer ? "" : std::string(stem) + std::to_string(layer) + ".") + std::string(name);
}

}  // namespace

void Family::name(std::initializer_list<TensorName> names) {
  std::erase_if(tensors,
                [&](const TensorName& old) { return std::ranges::contains(names, old.role, &TensorName::role); });
  tensors.insert(tensors.end(), names);
}

const TensorName& Family::names_of(Role role) const {
  const auto found = std::ranges::find(tensors, role, &TensorName::role);
  if (found == tensors.end()) throw std::logic_error("the family does not name one of its roles");
  return *found;
}

std::string Family::checkpoint_name(Role role, int layer, int64_t expert) const {
  std::string name = in_layer(layer_stem, layer, names_of(role).checkpoint);
  return is_expert(role) ? name.replace(name.find("{}"), 2, std::to_string(expert)) : name;
}

std::string Family::gguf_name(Role role, int layer) const { return in_layer("blk.", layer, names_of(role).gguf); }

std::span<const Family> all_families() {
  static const Family kFamilies[] = {lfm2_family(),         lfm2_moe_family(), lfm3_family(),         llama_family(),
                                     mamba2_family(),       mistral_family(),  qwen2_family(),        qwen3_family(),
                                     qwen3_moe_family(),    qwen3_5_family(),  qwen3_5_moe_family(),  nanochat_family(),
                                     nanochat_run_family(), slc2_family(),     lfm2_encoder_family(), dspark_family()};
  return kFamilies;
}

const Family* find_family(std::string_view name, std::string_view Family::* key, Purpose purpose) {
  for (const Family& family : all_families()) {
    if (name.empty() || family.purpose != purpose) continue;
    const bool wraps = key == &Family::model_type && std::ranges::contains(family.wrappers, name, &Wrapper::model_type);
    if (family.*key == name || wraps) return &family;
  }
  return nullptr;
}

}  // namespace lfm
