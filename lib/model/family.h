// A model family as data. The loader, the converter in both directions and the checker all read this one description.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.h"
#include "lib/model/roles.h"

namespace lfm {

class ConfigReader;

struct TensorName {
  Role role;
  /// Within a layer these follow "model.layers.N." and "blk.N.". In an expert's name, `{}` is its number.
  std::string_view checkpoint, gguf;
};

struct ConfigKey {
  SettingField field;
  /// In transformers' order of precedence. The last is today's name, and the one that we write.
  std::vector<std::string_view> names;
};

/// A key of which only one value, given as JSON, is implemented.
struct FixedKey {
  std::string_view name, value;
};

struct Family {
  std::string_view model_type, class_name, gguf_architecture;
  std::vector<TensorName> tensors;
  /// The family's structure, and what transformers takes for an absent key. A zero is worked out from other settings.
  Settings defaults;
  std::vector<ConfigKey> keys;
  std::vector<FixedKey> fixed_keys;
  /// Keys that transformers ignores, although they read as if they set a field.
  std::vector<ConfigKey> echoes;
  /// Further keys that are known to leave the arithmetic alone.
  std::vector<std::string_view> inert_keys;
  /// For what a table cannot say. `read_config` runs after `keys` are read, and sets the layers' kinds.
  void (*read_config)(ConfigReader& config, Settings& settings) = nullptr;
  void (*write_config)(const Settings& settings, Json& config) = nullptr;

  /// llama.cpp rotates neighbouring values of a head, so a GGUF holds the rows of Q and K in another order.
  bool gguf_pairs_adjacent = false;
  /// llama.cpp takes every head to be `hidden / heads` wide.
  bool gguf_square_attention = false;
  /// llama.cpp lets dense layers come before the routed ones, and needs a bias for the experts.
  bool gguf_leading_dense = false;

  std::string checkpoint_name(Role role, int layer, int64_t expert = 0) const;
  std::string gguf_name(Role role, int layer) const;
};

std::span<const Family> all_families();

// One function for each family, under families/.
Family lfm2_family();
Family lfm2_moe_family();
Family llama_family();
Family qwen2_family();
Family qwen3_family();
Family qwen3_moe_family();

}  // namespace lfm
