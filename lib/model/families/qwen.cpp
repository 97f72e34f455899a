// Qwen2 and 2.5, and Qwen3, dense and mixture-of-experts. Each is a Llama with a few changes.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "lib/model/config.h"
#include "lib/model/family.h"

namespace lfm {
namespace {

void require_full_attention(ConfigReader& config, Settings& /*settings*/) {
  for (const std::string& type :
       config.get<std::vector<std::string>>("layer_types").value_or(std::vector<std::string>())) {
    if (type != "full_attention") config.refuse("layer_types", "has " + type + ", which is not implemented here");
  }
}

void read_routed_layers(ConfigReader& config, Settings& settings) {
  const int64_t step = config.get<int64_t>("decoder_sparse_step").value_or(1);
  const auto dense = config.get<std::vector<int64_t>>("mlp_only_layers").value_or(std::vector<int64_t>());
  if (step < 1) config.refuse("decoder_sparse_step", "is not positive");
  for (int64_t i = 0; i < settings.layer_count; ++i) {
    if ((i + 1) % step == 0 && !std::ranges::contains(dense, i)) settings.layers[i].feed_forward = FeedForward::Routed;
  }
}

void write_routed_layers(const Settings& settings, Json& config) {
  for (size_t i = 0; i < settings.layers.size(); ++i) {
    if (settings.layers[i].feed_forward == FeedForward::Dense) config["mlp_only_layers"].push_back(i);
  }
}

}  // namespace

Family qwen2_family() {
  Family family = llama_family();
  family.model_type = family.gguf_architecture = "qwen2";
  family.class_name = "Qwen2ForCausalLM";
  family.defaults.vocabulary = 151936;
  family.defaults.context = 32768;
  family.defaults.kv_heads = 32;
  family.defaults.dense_width = 22016;
  family.defaults.qkv_bias = true;
  std::erase_if(family.keys, [](const ConfigKey& key) { return key.names.back() == "attention_bias"; });
  family.fixed_keys.push_back({"use_sliding_window", "false"});
  family.inert_keys = {"sliding_window", "max_window_layers", "use_mrope"};
  family.read_config = require_full_attention;
  family.gguf_pairs_adjacent = false;
  family.gguf_square_attention = true;
  return family;
}

Family qwen3_family() {
  Family family = qwen2_family();
  family.model_type = family.gguf_architecture = "qwen3";
  family.class_name = "Qwen3ForCausalLM";
  family.tensors.insert(family.tensors.end(), {{Role::QueryNorm, "self_attn.q_norm.weight", "attn_q_norm.weight"},
                                               {Role::KeyNorm, "self_attn.k_norm.weight", "attn_k_norm.weight"}});
  family.defaults.head_size = 128;
  family.defaults.qk_norm = true;
  family.defaults.qkv_bias = false;
  family.fixed_keys.push_back({"attention_bias", "false"});
  family.gguf_square_attention = false;
  return family;
}

Family qwen3_moe_family() {
  Family family = qwen3_family();
  family.model_type = "qwen3_moe";
  family.gguf_architecture = "qwen3moe";
  family.class_name = "Qwen3MoeForCausalLM";
  family.tensors.insert(family.tensors.end(),
                        {{Role::Router, "mlp.gate.weight", "ffn_gate_inp.weight"},
                         {Role::ExpertGate, "mlp.experts.{}.gate_proj.weight", "ffn_gate_exps.weight"},
                         {Role::ExpertUp, "mlp.experts.{}.up_proj.weight", "ffn_up_exps.weight"},
                         {Role::ExpertDown, "mlp.experts.{}.down_proj.weight", "ffn_down_exps.weight"}});
  Settings& defaults = family.defaults;
  defaults.hidden = 2048;
  defaults.layer_count = 24;
  defaults.kv_heads = 4;
  defaults.head_size = 0;
  defaults.dense_width = 6144;
  defaults.experts = 128;
  defaults.experts_used = 8;
  defaults.expert_width = 768;
  family.keys.insert(family.keys.end(), {{&Settings::experts, {"num_local_experts", "num_experts"}},
                                         {&Settings::experts_used, {"num_experts_per_tok"}},
                                         {&Settings::expert_width, {"moe_intermediate_size"}},
                                         {&Settings::normalize_routing, {"norm_topk_prob"}}});
  family.read_config = read_routed_layers;
  family.write_config = write_routed_layers;
  return family;
}

}  // namespace lfm
