// Llama, and the models saved under its name, such as SmolLM2; and Mistral, which adds a window.
#include <nlohmann/json.hpp>

#include "lib/model/config.h"
#include "lib/model/family.h"

namespace lfm {

Family llama_family() {
  return {
      .model_type = "llama",
      .class_name = "LlamaForCausalLM",
      .gguf_architecture = "llama",
      .tensors = {{Role::Embedding, "model.embed_tokens.weight", "token_embd.weight"},
                  {Role::FinalNorm, "model.norm.weight", "output_norm.weight"},
                  {Role::Head, "lm_head.weight", "output.weight"},
                  {Role::MixerNorm, "input_layernorm.weight", "attn_norm.weight"},
                  {Role::FeedForwardNorm, "post_attention_layernorm.weight", "ffn_norm.weight"},
                  {Role::Query, "self_attn.q_proj.weight", "attn_q.weight"},
                  {Role::Key, "self_attn.k_proj.weight", "attn_k.weight"},
                  {Role::Value, "self_attn.v_proj.weight", "attn_v.weight"},
                  {Role::AttentionOut, "self_attn.o_proj.weight", "attn_output.weight"},
                  {Role::QueryBias, "self_attn.q_proj.bias", "attn_q.bias"},
                  {Role::KeyBias, "self_attn.k_proj.bias", "attn_k.bias"},
                  {Role::ValueBias, "self_attn.v_proj.bias", "attn_v.bias"},
                  {Role::AttentionOutBias, "self_attn.o_proj.bias", "attn_output.bias"},
                  {Role::Gate, "mlp.gate_proj.weight", "ffn_gate.weight"},
                  {Role::Up, "mlp.up_proj.weight", "ffn_up.weight"},
                  {Role::Down, "mlp.down_proj.weight", "ffn_down.weight"}},
      .defaults = {.vocabulary = 32000,
                   .hidden = 4096,
                   .layer_count = 32,
                   .context = 2048,
                   .norm_epsilon = 1e-6F,
                   .heads = 32,
                   .rope_theta = 1e4F,
                   .dense_width = 11008},
      .keys = {{&Settings::norm_epsilon, {"rms_norm_eps"}},
               {&Settings::tied_head, {"tie_word_embeddings"}},
               {&Settings::dense_width, {"intermediate_size"}},
               {&Settings::qkv_bias, {"attention_bias"}},
               {&Settings::output_bias, {"attention_bias"}}},
      .fixed_keys = {{"hidden_act", R"("silu")"}, {"mlp_bias", "false"}, {"rope_interleaved", "false"}},
      .echoes = {{&Settings::norm_epsilon, {"norm_eps", "layer_norm_eps"}}, {&Settings::tied_head, {"tie_embedding"}}},
      .inert_keys = {"pretraining_tp", "is_llama_config"},
      .gguf_pairs_adjacent = true,
  };
}

Family mistral_family() {
  Family family = llama_family();
  family.model_type = "mistral";
  family.class_name = "MistralForCausalLM";
  family.defaults.context = 131072;
  family.defaults.kv_heads = 8;
  family.defaults.dense_width = 14336;
  std::erase_if(family.keys, [](const ConfigKey& key) { return key.names.back() == "attention_bias"; });
  family.keys.push_back({&Settings::window, {"sliding_window"}});
  family.fixed_keys.push_back({"attention_bias", "false"});
  family.uniform_window = true;
  family.read_config = [](ConfigReader& config, Settings& settings) {
    const Json* stated = config.find("sliding_window");
    if (stated == nullptr) settings.window = 4096;
    if (stated != nullptr && *stated == 0) config.refuse("sliding_window", "is 0, which would hide every token");
    if (settings.window >= settings.context) settings.window = 0;
    if (settings.window > 0 && config.get<std::vector<std::string>>("layer_types"))
      config.refuse("layer_types", "belongs to Ministral, whose mix of layers is not implemented");
    for (LayerKind& layer : settings.layers) layer.windowed = settings.window > 0;
  };
  return family;
}

}  // namespace lfm
