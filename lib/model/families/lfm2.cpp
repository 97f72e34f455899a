// Liquid AI's LFM2 and LFM2.5, dense and mixture-of-experts.
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/limits.h"
#include "lib/model/config.h"
#include "lib/model/family.h"

namespace lfm {
namespace {

void read_mixers(ConfigReader& config, Settings& settings) {
  const auto types = config.get<std::vector<std::string>>("layer_types");
  const auto attending = config.get<std::vector<int64_t>>("full_attn_idxs");
  if (types && std::ssize(*types) != settings.layer_count) {
    config.refuse("layer_types",
                  fmt::format("lists {} layers, but the model has {}", types->size(), settings.layer_count));
  }
  bool agree = true;
  for (int64_t i = 0; i < settings.layer_count; ++i) {
    const bool listed = !attending || std::ranges::count(*attending, i) > 0;
    const std::string type = types ? (*types)[i] : listed ? "full_attention" : "conv";
    if (type != "full_attention" && type != "conv") config.refuse("layer_types", "has the unknown kind " + type);
    settings.layers[i].mixer = type == "conv" ? Mixer::ShortConv : Mixer::Attention;
    agree = agree && (!attending || listed == (type != "conv"));
  }
  if (!agree) config.report_conflict("layer_types", "full_attn_idxs");
}

void write_mixers(const Settings& settings, Json& config) {
  for (const LayerKind& layer : settings.layers) {
    config["layer_types"].push_back(layer.mixer == Mixer::ShortConv ? "conv" : "full_attention");
  }
}

/// By default the config states half as much again as the true width.
void adjust_dense_width(ConfigReader& config, Settings& settings) {
  const bool unrounded = config.is_null("block_ffn_dim_multiplier");
  const double multiplier = config.get<double>("block_ffn_dim_multiplier").value_or(1);
  const int64_t multiple = config.get<int64_t>("block_multiple_of").value_or(256);
  if (!config.get<bool>("block_auto_adjust_ff_dim").value_or(true)) return;
  if (multiple < 1 || multiple > limits::kDimension) config.refuse("block_multiple_of", "is out of range");
  if (!(multiplier > 0 && multiplier < 1000)) config.refuse("block_ffn_dim_multiplier", "is out of range");
  settings.dense_width = 2 * settings.dense_width / 3;
  if (unrounded) return;
  settings.dense_width = (static_cast<int64_t>(multiplier * settings.dense_width) + multiple - 1) / multiple * multiple;
}

Family common_family() {
  return {
      .tensors = {{Role::Embedding, "model.embed_tokens.weight", "token_embd.weight"},
                  {Role::FinalNorm, "model.embedding_norm.weight", "token_embd_norm.weight"},
                  {Role::Head, "lm_head.weight", "output.weight"},
                  {Role::MixerNorm, "operator_norm.weight", "attn_norm.weight"},
                  {Role::FeedForwardNorm, "ffn_norm.weight", "ffn_norm.weight"},
                  {Role::ConvIn, "conv.in_proj.weight", "shortconv.in_proj.weight"},
                  {Role::ConvTaps, "conv.conv.weight", "shortconv.conv.weight"},
                  {Role::ConvOut, "conv.out_proj.weight", "shortconv.out_proj.weight"},
                  {Role::Query, "self_attn.q_proj.weight", "attn_q.weight"},
                  {Role::Key, "self_attn.k_proj.weight", "attn_k.weight"},
                  {Role::Value, "self_attn.v_proj.weight", "attn_v.weight"},
                  {Role::AttentionOut, "self_attn.out_proj.weight", "attn_output.weight"},
                  {Role::QueryNorm, "self_attn.q_layernorm.weight", "attn_q_norm.weight"},
                  {Role::KeyNorm, "self_attn.k_layernorm.weight", "attn_k_norm.weight"},
                  {Role::Gate, "feed_forward.w1.weight", "ffn_gate.weight"},
                  {Role::Up, "feed_forward.w3.weight", "ffn_up.weight"},
                  {Role::Down, "feed_forward.w2.weight", "ffn_down.weight"},
                  {Role::Router, "feed_forward.gate.weight", "ffn_gate_inp.weight"},
                  {Role::ExpertBias, "feed_forward.expert_bias", "exp_probs_b.bias"},
                  {Role::ExpertGate, "feed_forward.experts.{}.w1.weight", "ffn_gate_exps.weight"},
                  {Role::ExpertUp, "feed_forward.experts.{}.w3.weight", "ffn_up_exps.weight"},
                  {Role::ExpertDown, "feed_forward.experts.{}.w2.weight", "ffn_down_exps.weight"}},
      .defaults = {.vocabulary = 65536,
                   .hidden = 2560,
                   .layer_count = 32,
                   .context = 128000,
                   .norm_epsilon = 1e-5F,
                   .tied_head = true,
                   .heads = 32,
                   .kv_heads = 8,
                   .qk_norm = true,
                   .rope_theta = 1e6F,
                   .conv_taps = 3,
                   .dense_width = 12288},
      .keys = {{&Settings::norm_epsilon, {"norm_eps"}},
               {&Settings::tied_head, {"tie_embedding", "tie_word_embeddings"}},
               {&Settings::conv_taps, {"conv_L_cache"}}},
      .fixed_keys = {{"conv_bias", "false"}, {"block_use_swiglu", "true"}, {"use_pos_enc", "true"}},
      .echoes = {{&Settings::hidden, {"block_dim", "conv_dim", "conv_dim_out"}},
                 {&Settings::heads, {"num_heads"}},
                 {&Settings::norm_epsilon, {"block_norm_eps", "rms_norm_eps"}},
                 {&Settings::conv_taps, {"conv_l_cache"}}},
      .inert_keys = {"block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"},
      .gguf_square_attention = true,
  };
}

}  // namespace

Family lfm2_family() {
  Family family = common_family();
  family.model_type = family.gguf_architecture = "lfm2";
  family.class_name = "Lfm2ForCausalLM";
  family.keys.push_back({&Settings::dense_width, {"block_ff_dim", "intermediate_size"}});
  family.read_config = [](ConfigReader& config, Settings& settings) {
    read_mixers(config, settings);
    adjust_dense_width(config, settings);
  };
  family.write_config = [](const Settings& settings, Json& config) {
    write_mixers(settings, config);
    config["block_auto_adjust_ff_dim"] = false;
  };
  return family;
}

Family lfm2_moe_family() {
  Family family = common_family();
  family.model_type = "lfm2_moe";
  family.gguf_architecture = "lfm2moe";
  family.class_name = "Lfm2MoeForCausalLM";
  family.gguf_leading_dense = true;
  Settings& defaults = family.defaults;
  defaults.hidden = 2048;
  defaults.dense_width = 7168;
  defaults.experts = 32;
  defaults.experts_used = 4;
  defaults.expert_width = 1792;
  defaults.gating = Gating::Sigmoid;
  defaults.expert_bias = defaults.normalize_routing = true;
  defaults.routing_epsilon = 1e-6F;
  family.keys.insert(family.keys.end(), {{&Settings::dense_width, {"intermediate_size"}},
                                         {&Settings::experts, {"num_experts"}},
                                         {&Settings::experts_used, {"num_experts_per_tok"}},
                                         {&Settings::expert_width, {"moe_intermediate_size"}},
                                         {&Settings::expert_bias, {"use_expert_bias"}},
                                         {&Settings::normalize_routing, {"norm_topk_prob"}},
                                         {&Settings::routed_scale, {"routed_scaling_factor"}}});
  family.echoes.push_back({&Settings::experts, {"num_local_experts"}});
  family.read_config = [](ConfigReader& config, Settings& settings) {
    read_mixers(config, settings);
    const int64_t dense = config.get<int64_t>("num_dense_layers").value_or(2);
    for (int64_t i = std::max<int64_t>(dense, 0); i < settings.layer_count; ++i) {
      settings.layers[i].feed_forward = FeedForward::Routed;
    }
  };
  family.write_config = [](const Settings& settings, Json& config) {
    write_mixers(settings, config);
    config["num_dense_layers"] = std::ranges::count(settings.layers, FeedForward::Dense, &LayerKind::feed_forward);
  };
  return family;
}

}  // namespace lfm
