#include "lib/ledger/hints.h"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "lib/model/checkpoint.h"

namespace lfm {
namespace {

const Json* member(const Json* object, const std::string& key) {
  if (object == nullptr || !object->is_object()) return nullptr;
  const auto found = object->find(key);
  return found == object->end() || found->is_null() ? nullptr : &*found;
}

std::optional<int64_t> as_count(const Json* value) {
  if (value == nullptr || !value->is_number_integer()) return std::nullopt;
  const auto count = value->get<int64_t>();
  return count >= 0 && count <= INT32_MAX ? std::optional(count) : std::nullopt;
}

/// Goes through a map, because inserting into a `Json` is linear and a config may have any number of keys.
std::shared_ptr<const Json> as_object(std::map<std::string, Json> values) {
  Json::object_t object;
  for (auto& entry : values) object.emplace_back(entry.first, std::move(entry.second));
  return std::make_shared<const Json>(std::move(object));
}

}  // namespace

Hints::Hints(const Json& config) {
  std::map<std::string, Json> values;
  const auto lay = [&](const Json* section, const std::string& prefix) {
    if (section == nullptr || !section->is_object()) return;
    for (const auto& item : section->items()) values[prefix + item.key()] = item.value();
  };
  lay(&config, "");
  for (const char* section : {"text_config", "llm_config", "language_config", "lfm"}) lay(member(&config, section), "");
  for (const std::string section : {"ffn_config", "linear_attn_config", "quantization_config"}) {
    if (const auto found = values.find(section); found != values.end()) lay(&found->second, section + ".");
  }
  values_ = as_object(std::move(values));
}

Hints::Hints(const GgufMetadata& metadata) {
  const GgufValue* architecture = metadata.find("general.architecture");
  const auto* name = architecture != nullptr ? std::get_if<std::string>(architecture) : nullptr;
  const std::string prefix = (name != nullptr ? *name : "") + ".";
  std::map<std::string, Json> values;
  for (const auto& [key, value] : metadata.entries()) {
    if (key.starts_with("general.")) values[key] = to_json(value);
    if (key.starts_with(prefix)) values[key.substr(prefix.size())] = to_json(value);
  }
  values_ = as_object(std::move(values));
}

Hints Hints::of(const Checkpoint& checkpoint) {
  if (checkpoint.container == Container::Gguf) return Hints(checkpoint.metadata);
  return Hints(json_asset(checkpoint, "config.json"));
}

bool Hints::empty() const { return values_->empty(); }

bool Hints::gives_embeddings() const {
  const std::string name = text({"architectures"}, 0).value_or("");
  return count({"pooling_type"}) > 0 || count({"embedding_length_out"}) > 0 || name == "Lfm2Model" ||
         name.ends_with("BidirectionalModel");
}

const Json* Hints::find(const char* key, std::optional<int> layer) const {
  const Json* value = member(values_.get(), key);
  if (value == nullptr || !value->is_array() || !layer) return value;
  return *layer < std::ssize(*value) ? &(*value)[*layer] : nullptr;
}

std::optional<int64_t> Hints::count(Keys keys, std::optional<int> layer) const {
  for (const char* key : keys) {
    if (const std::optional<int64_t> value = as_count(find(key, layer))) return value;
  }
  return std::nullopt;
}

std::optional<bool> Hints::flag(Keys keys, std::optional<int> layer) const {
  for (const char* key : keys) {
    if (const Json* value = find(key, layer); value != nullptr && value->is_boolean()) return value->get<bool>();
  }
  return std::nullopt;
}

std::optional<std::string> Hints::text(Keys keys, std::optional<int> layer) const {
  for (const char* key : keys) {
    if (const Json* value = find(key, layer); value != nullptr && value->is_string()) return value->get<std::string>();
  }
  return std::nullopt;
}

std::optional<int64_t> Hints::packed_bits(const std::string& module) const {
  for (const char* key : {"quantization", "quantization_config"}) {
    const Json* section = member(values_.get(), key);
    for (const Json* bits :
         {member(member(section, module), "bits"), member(section, "bits"), member(section, "w_bit")}) {
      if (as_count(bits) > 0) return as_count(bits);
    }
    // compressed-tensors names its targets by patterns, so only a width that all groups share is safe.
    std::set<std::optional<int64_t>> widths;
    if (const Json* groups = member(section, "config_groups")) {
      for (const Json& group : *groups) widths.insert(as_count(member(member(&group, "weights"), "num_bits")));
    }
    if (widths.size() == 1 && *widths.begin() > 0) return *widths.begin();
  }
  return std::nullopt;
}

}  // namespace lfm
