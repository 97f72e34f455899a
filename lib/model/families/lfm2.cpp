// Liquid AI's LFM2 and LFM2.5, dense and mixture-of-experts, and LFM3.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/limits.h"
#include "lib/model/config.h"
#include "lib/model/family.h"
#include "lib/model/vision.h"

namespace lfm {
namespace {

void read_mixers(ConfigReader& config, Settings& settings) {
  const bool typed = read_layer_types(config, "conv", Mixer::ShortConv, settings);
  const auto attending = config.get<std::vector<int64_t>>("full_attn_idxs");
  for (int64_t i = 0; attending && i < settings.layer_count; ++i) {
    const Mixer listed = std::ranges::contains(*attending, i) ? Mixer::Attention : Mixer::ShortConv;
    if (typed && settings.layers[i].mixer != listed) return config.report_conflict("layer_types", "full_attn_idxs");
    settings.layers[i].mixer = listed;
  }
}

void write_mixers(const Settings& settings, Json& config) { write_layer_types(settings, "conv", config); }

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
      .other_mixer = Mixer::ShortConv,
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
  family.wrappers = {{"lfm2_vl", "Lfm2VlForConditionalGeneration", &lfm2_vision()}};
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

Family lfm2_encoder_family() {
  Family family = lfm2_family();
  family.purpose = Purpose::Encoder;
  family.class_name = "Lfm2Model";
  family.other_classes = {"Lfm2BidirectionalModel", "Lfm2BidirectionalForMaskedLM"};
  family.name({{Role::Projection, "1_Dense.linear.weight", "dense_2.weight"}});
  family.read_config = [](ConfigReader& config, Settings& settings) {
    read_mixers(config, settings);
    adjust_dense_width(config, settings);
    for (const char* key : {"architectures", "auto_map"}) {
      const Json* classes = config.find(key);
      if (classes != nullptr && dump_json(*classes).find("Bidirectional") != std::string::npos)
        settings.bidirectional = true;
    }
    // A GGUF has one switch for attention and the convolution, and only the Bidirectional classes change both.
    for (const auto& [key, causal] : {std::pair{"is_causal", true}, {"use_bidirectional_attention", false}}) {
      if (config.get<bool>(key).value_or(causal) != causal && !settings.bidirectional)
        config.refuse(key,
                      "makes this a bidirectional encoder, which is implemented for the Bidirectional classes only");
    }
  };
  family.write_config = [](const Settings& settings, Json& config) {
    write_mixers(settings, config);
    config.update({{"is_causal", !settings.bidirectional}, {"pooling_type", settings.pooling}});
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

Family lfm3_family() {
  Family family = common_family();
  family.model_type = family.gguf_architecture = "lfm3";
  family.class_name = "Lfm3ForCausalLM";
  family.wrappers = {{"lfm3_vl", "Lfm3VlForConditionalGeneration"},
                     {"lfm3_omni", "Lfm3OmniForConditionalGeneration"},
                     {"lfm3_audio", "Lfm3AudioForConditionalGeneration"}};
  family.name({{Role::FinalNorm, "model.embedding_norm.weight", "output_norm.weight"},
               {Role::MixerPostNorm, "post_operator_norm.weight", "post_attention_norm.weight"},
               {Role::FeedForwardPostNorm, "post_ffn_norm.weight", "post_ffw_norm.weight"},
               {Role::AttentionOut, "self_attn.o_proj.weight", "attn_output.weight"},
               {Role::QueryNorm, "self_attn.q_norm.weight", "attn_q_norm.weight"},
               {Role::KeyNorm, "self_attn.k_norm.weight", "attn_k_norm.weight"},
               {Role::HeadGate, "self_attn.gate_proj.weight", "attn_gate.weight", {}, "self_attn.g_proj.weight"}});
  family.partial_rope = PartialRope::LeavesPairsStill;
  family.default_rotary_share = 0.5F;
  family.gguf_square_attention = false;
  Settings& defaults = family.defaults;
  defaults.vocabulary = 128000;
  defaults.hidden = 2048;
  defaults.layer_count = 24;
  defaults.heads = 16;
  defaults.kv_heads = 4;
  defaults.head_size = 128;
  defaults.window = 256;
  defaults.window_rope_theta = 1e4F;
  defaults.conv_taps = 7;
  defaults.dense_width = 7680;
  defaults.post_norms = defaults.head_gates = true;
  family.keys = {{&Settings::norm_epsilon, {"rms_norm_eps", "norm_eps"}},
                 {&Settings::tied_head, {"tie_word_embeddings"}},
                 {&Settings::conv_taps, {"conv_L_cache"}},
                 {&Settings::dense_width, {"intermediate_size"}},
                 {&Settings::window, {"sliding_window"}},
                 {&Settings::post_norms, {"use_sandwich_norm"}},
                 {&Settings::head_gates, {"use_attention_gate"}}};
  family.fixed_keys.push_back({"attention_bias", "false"});
  family.echoes.push_back({&Settings::tied_head, {"tie_embedding"}});
  family.read_config = [](ConfigReader& config, Settings& settings) {
    if (!read_layer_types(config, "conv", Mixer::ShortConv, settings)) {
      for (int64_t i = 0; i < settings.layer_count; ++i)
        settings.layers[i] = {i % 2 == 0 && i > 0 ? Mixer::Attention : Mixer::ShortConv, FeedForward::Dense,
                              i % 4 == 0 && i > 0};
    }
    if (settings.has_window() && config.is_null("sliding_window"))
      config.refuse("sliding_window", "is null, although some layers have a window");
  };
  family.write_config = write_mixers;
  return family;
}

}  // namespace lfm
