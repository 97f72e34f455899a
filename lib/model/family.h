// A model family as data. The loader, the converter in both directions and the checker all read this one description.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.h"
#include "lib/model/roles.h"
#include "lib/model/views.h"

namespace lfm {

class ConfigReader;
struct VisionFamily;

struct TensorName {
  Role role;
  /// Within a layer these follow `Family::layer_stem` with the layer's number, and "blk.N.". In an expert's name, `{}`
  /// is its number.
  std::string_view checkpoint, gguf;
  /// What turns a checkpoint's values into those of a GGUF and of a `Model`.
  std::optional<ValueMap> map = {};
  std::string_view alias = {};  ///< Another name that checkpoints use.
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

/// A model that has the family's as its language model, beside towers for images or sound.
struct Wrapper {
  std::string_view model_type, class_name;
  const VisionFamily* vision = nullptr;  ///< Null where the towers are left out.
};

/// What a config's `partial_rotary_factor` does.
enum class PartialRope : uint8_t { Refused, LeavesValuesUnpaired, LeavesPairsStill };

/// What a model is for. Encoders and drafts borrow the `model_type` of a model that writes text.
enum class Purpose : uint8_t { Text, Encoder, Draft };

struct Family {
  /// The architecture is empty if llama.cpp has none. The tensors' GGUF names then still serve recipes and records.
  std::string_view model_type, class_name, gguf_architecture;
  std::vector<std::string_view> other_classes;
  Purpose purpose = Purpose::Text;
  std::vector<Wrapper> wrappers;
  std::string_view layer_stem = "model.layers.";
  std::vector<TensorName> tensors;
  /// How the names of tensors start that generating text does not need.
  std::vector<std::string_view> spare_prefixes;
  /// The mixer of the layers that do not attend, if there can be any.
  std::optional<Mixer> other_mixer;
  PartialRope partial_rope = PartialRope::Refused;
  float default_rotary_share = 1;
  /// The family's structure, and what transformers takes for an absent key. A zero is worked out from other settings.
  Settings defaults;
  /// Beside those that most families spell alike, or in their place.
  std::vector<ConfigKey> keys;
  std::vector<FixedKey> fixed_keys;
  /// Keys that transformers ignores, although they read as if they set a field.
  std::vector<ConfigKey> echoes;
  /// Further keys that are known to leave the arithmetic alone.
  std::vector<std::string_view> inert_keys;
  /// For what a table cannot say. `read_config` runs after `keys` are read, and sets the layers' kinds.
  void (*read_config)(ConfigReader& config, Settings& settings) = nullptr;
  void (*write_config)(const Settings& settings, Json& config) = nullptr;

  /// A window, if there is one, is every layer's. A GGUF without one belongs to the first family of its architecture.
  bool uniform_window = false;

  /// llama.cpp rotates neighbouring values of a head, so a GGUF holds the rows of Q and K in another order.
  bool gguf_pairs_adjacent = false;
  /// llama.cpp takes every head to be `hidden / heads` wide.
  bool gguf_square_attention = false;
  /// llama.cpp lets dense layers come before the routed ones, and needs a bias for the experts.
  bool gguf_leading_dense = false;

  /// Adds names, in place of any that their roles had.
  void name(std::initializer_list<TensorName> names);
  bool attends() const { return defaults.heads > 0; }
  const TensorName& names_of(Role role) const;
  std::string checkpoint_name(Role role, int layer, int64_t expert = 0) const;
  std::string gguf_name(Role role, int layer) const;
};

std::span<const Family> all_families();
/// By its own `model_type` or a wrapper's, or by its GGUF architecture. Null if there is none.
const Family* find_family(std::string_view name, std::string_view Family::* key, Purpose purpose = Purpose::Text);

// One function for each family, under families/.
Family dspark_family();
Family lfm2_family();
Family lfm2_encoder_family();
Family lfm2_moe_family();
Family lfm3_family();
Family llama_family();
Family mamba2_family();
Family mistral_family();
Family nanochat_family();
Family nanochat_run_family();
Family qwen2_family();
Family qwen3_family();
Family qwen3_moe_family();
Family qwen3_5_family();
Family qwen3_5_moe_family();
Family slc2_family();

}  // namespace lfm
