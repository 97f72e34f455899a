// DSpark drafts: Qwen3's layers, fed by a target's hidden states, with a Markov head and a confidence head.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/limits.h"
#include "lib/model/config.h"
#include "lib/model/family.h"

namespace lfm {
namespace {

void read_targets(ConfigReader& config, Settings& settings) {
  read_layer_types(config, "full_attention", Mixer::Attention, settings);
  const std::string nested = "dflash_config.target_layer_ids",
                    key = config.find(nested) != nullptr ? nested : "target_layer_ids";
  settings.target_layers = config.get<std::vector<int64_t>>(key).value_or(std::vector<int64_t>());
  settings.target_count = std::ssize(settings.target_layers);
  if (settings.target_count == 0 || std::ranges::min(settings.target_layers) < 0 ||
      std::ranges::max(settings.target_layers) >= limits::kLayers)
    config.refuse(key, "is not a list of the target's layers");
  config.find("dflash_config");
}

}  // namespace

Family dspark_family() {
  Family family = qwen3_family();
  family.purpose = Purpose::Draft;
  family.gguf_architecture = "dflash";
  family.class_name = "Lfm2DSparkDraftModel";
  family.other_classes = {"Qwen3DSparkModel", "DSparkDraftModel"};
  family.name({{Role::DraftIn, "model.fc.weight", "fc.weight"},
               {Role::DraftNorm, "model.hidden_norm.weight", "enc.output_norm.weight"},
               {Role::MarkovIn, "model.markov_head.markov_w1.weight", "markov_w1.weight"},
               {Role::MarkovOut, "model.markov_head.markov_w2.weight", "markov_w2.weight"},
               {Role::Confidence, "model.confidence_head.proj.weight", "conf_proj.weight"},
               {Role::ConfidenceBias, "model.confidence_head.proj.bias", "conf_proj.bias"}});
  family.defaults.draft_block = 16;
  family.defaults.mask_token = -1;
  family.defaults.samples_anchor = true;
  family.keys.insert(family.keys.end(), {{&Settings::draft_block, {"dflash_config.block_size", "block_size"}},
                                         {&Settings::mask_token, {"mask_token_id", "dflash_config.mask_token_id"}},
                                         {&Settings::markov_rank, {"markov_rank"}},
                                         {&Settings::samples_anchor, {"sample_from_anchor"}},
                                         {&Settings::rope_halves, {"rope_is_neox_style"}}});
  family.fixed_keys.insert(
      family.fixed_keys.end(),
      {{"markov_head_type", R"("vanilla")"}, {"enable_confidence_head", "true"}, {"attention_bias", "false"}});
  family.inert_keys.emplace_back("num_target_layers");
  family.read_config = read_targets;
  family.write_config = [](const Settings& settings, Json& config) {
    config["target_layer_ids"] = settings.target_layers;
    config.erase("rope_is_neox_style");  // `diff` compares tensors in one order, whatever the files have.
  };
  return family;
}

}  // namespace lfm
