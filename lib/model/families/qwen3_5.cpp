// Qwen3.5 and 3.6, dense and mixture-of-experts: a Qwen3 with gated attention, and a delta rule in most layers.
#include <nlohmann/json.hpp>

#include "lib/model/config.h"
#include "lib/model/family.h"

namespace lfm {
namespace {

void read_layers(ConfigReader& config, Settings& settings) {
  const int64_t interval = config.get<int64_t>("full_attention_interval").value_or(4);
  if (!read_layer_types(config, "linear_attention", Mixer::DeltaNet, settings)) {
    if (interval < 1) config.refuse("full_attention_interval", "is not positive");
    for (int64_t i = 0; i < settings.layer_count; ++i)
      settings.layers[i].mixer = (i + 1) % interval == 0 ? Mixer::Attention : Mixer::DeltaNet;
  }
  for (LayerKind& layer : settings.layers)
    layer.feed_forward = settings.shared_width > 0 || settings.experts > 0 ? FeedForward::Routed : FeedForward::Dense;
}

Family with_delta_rule(Family family) {
  constexpr ValueMap kGain = ValueMap::PlusOne;
  family.name({{Role::FinalNorm, "model.norm.weight", "output_norm.weight", kGain},
               {Role::MixerNorm, "input_layernorm.weight", "attn_norm.weight", kGain},
               {Role::FeedForwardNorm, "post_attention_layernorm.weight", "post_attention_norm.weight", kGain},
               {Role::QueryNorm, "self_attn.q_norm.weight", "attn_q_norm.weight", kGain},
               {Role::KeyNorm, "self_attn.k_norm.weight", "attn_k_norm.weight", kGain},
               {Role::GatedQuery, "self_attn.q_proj.weight", "attn_q.weight"},
               {Role::DeltaIn, "linear_attn.in_proj_qkv.weight", "attn_qkv.weight"},
               {Role::DeltaGate, "linear_attn.in_proj_z.weight", "attn_gate.weight"},
               {Role::DeltaStep, "linear_attn.in_proj_a.weight", "ssm_alpha.weight"},
               {Role::DeltaRate, "linear_attn.in_proj_b.weight", "ssm_beta.weight"},
               {Role::DeltaNorm, "linear_attn.norm.weight", "ssm_norm.weight"},
               {Role::RecurrentTaps, "linear_attn.conv1d.weight", "ssm_conv1d.weight"},
               {Role::StepBias, "linear_attn.dt_bias", "ssm_dt.bias"},
               {Role::Decay, "linear_attn.A_log", "ssm_a", ValueMap::NegativeExp},
               {Role::RecurrentOut, "linear_attn.out_proj.weight", "ssm_out.weight"}});
  family.spare_prefixes = {"mtp.", "model.visual."};
  family.other_mixer = Mixer::DeltaNet;
  family.partial_rope = PartialRope::LeavesValuesUnpaired;
  family.default_rotary_share = 0.25F;
  Settings& defaults = family.defaults;
  defaults.vocabulary = 248320;
  defaults.heads = 16;
  defaults.head_size = 256;
  defaults.rope_sections = {11, 11, 10};
  defaults.value_gates = true;
  defaults.conv_taps = 4;
  defaults.state_heads = 32;
  defaults.state_groups = 16;
  defaults.state_size = defaults.state_head_size = 128;
  family.keys.insert(family.keys.end(), {{&Settings::conv_taps, {"linear_conv_kernel_dim"}},
                                         {&Settings::state_heads, {"linear_num_value_heads"}},
                                         {&Settings::state_groups, {"linear_num_key_heads"}},
                                         {&Settings::state_size, {"linear_key_head_dim"}},
                                         {&Settings::state_head_size, {"linear_value_head_dim"}}});
  family.fixed_keys.insert(family.fixed_keys.end(), {{"attn_output_gate", "true"}, {"mlp_only_layers", "[]"}});
  family.inert_keys = {"mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"};
  family.read_config = read_layers;
  family.write_config = [](const Settings& settings, Json& config) {
    write_layer_types(settings, "linear_attention", config);
  };
  return family;
}

}  // namespace

Family qwen3_5_family() {
  Family family = with_delta_rule(qwen3_family());
  family.model_type = "qwen3_5_text";
  family.class_name = "Qwen3_5ForCausalLM";
  family.gguf_architecture = "qwen35";
  family.wrappers = {{"qwen3_5", "Qwen3_5ForConditionalGeneration"}};
  family.defaults.kv_heads = 4;
  family.defaults.dense_width = 12288;
  return family;
}

Family qwen3_5_moe_family() {
  Family family = with_delta_rule(qwen3_moe_family());
  family.model_type = "qwen3_5_moe_text";
  family.class_name = "Qwen3_5MoeForCausalLM";
  family.gguf_architecture = "qwen35moe";
  family.wrappers = {{"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"}};
  family.name({{Role::SharedRouter, "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"},
               {Role::SharedGate, "mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"},
               {Role::SharedUp, "mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"},
               {Role::SharedDown, "mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"}});
  Settings& defaults = family.defaults;
  defaults.layer_count = 40;
  defaults.kv_heads = 2;
  defaults.dense_width = 0;
  defaults.experts = 256;
  defaults.expert_width = defaults.shared_width = 512;
  defaults.normalize_routing = true;
  std::erase_if(family.keys, [](const ConfigKey& key) { return key.names.back() == "norm_topk_prob"; });
  family.keys.push_back({&Settings::shared_width, {"shared_expert_intermediate_size"}});
  family.fixed_keys.push_back({"norm_topk_prob", "true"});
  return family;
}

}  // namespace lfm
