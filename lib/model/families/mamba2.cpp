// Mamba2, as transformers and the mamba_ssm package save it. A layer is a state-space mixer and nothing else.
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/limits.h"
#include "lib/model/config.h"
#include "lib/model/family.h"

namespace lfm {
namespace {

void read_layers(ConfigReader& config, Settings& settings) {
  settings.layers.assign(settings.layer_count, {Mixer::StateSpace, FeedForward::None});
  if (config.get<double>("expand").value_or(2) * settings.hidden !=
      static_cast<double>(settings.state_heads) * settings.state_head_size)
    config.refuse("expand", "times hidden_size is not num_heads times head_dim");
  const Json* limit = config.find("time_step_limit");
  if (limit != nullptr && !limit->is_null() && *limit != Json::array({0.0, HUGE_VAL}))
    config.refuse("time_step_limit", "is implemented only as [0, Infinity]");
}

void write_expansion(const Settings& settings, Json& config) {
  const int64_t inner = settings.state_heads * settings.state_head_size;
  config["expand"] =
      inner % settings.hidden == 0 ? Json(inner / settings.hidden) : Json(static_cast<double>(inner) / settings.hidden);
}

}  // namespace

Json config_from_mamba_ssm(const Json& original, ConfigReader& config) {
  if (config.get<std::string>("ssm_cfg.layer") != "Mamba2")
    config.refuse("ssm_cfg.layer", "is not Mamba2, the only kind that is implemented");
  if (config.get<int64_t>("d_intermediate").value_or(0) != 0)
    config.refuse("d_intermediate", "is implemented only as 0");
  if (!config.get<std::vector<int64_t>>("attn_layer_idx").value_or(std::vector<int64_t>()).empty())
    config.refuse("attn_layer_idx", "is implemented only as []");
  const auto size = [&](const char* key, int64_t usual) {
    const int64_t value = config.get<int64_t>(key).value_or(usual);
    if (value < 1 || value > limits::kDimension) config.refuse(key, "is out of range");
    return value;
  };
  const int64_t hidden = size("d_model", 2560), expand = size("ssm_cfg.expand", 2),
                head_size = size("ssm_cfg.headdim", 64);
  const int64_t multiple = size("pad_vocab_size_multiple", 8);
  Json result = {{"architectures", {"Mamba2ForCausalLM"}},
                 {"model_type", "mamba2"},
                 {"vocab_size", (size("vocab_size", 50277) + multiple - 1) / multiple * multiple},
                 {"hidden_size", hidden},
                 {"num_hidden_layers", size("n_layer", 64)},
                 {"expand", expand},
                 {"head_dim", head_size},
                 {"num_heads", expand * hidden / head_size},
                 {"n_groups", size("ssm_cfg.ngroups", 1)},
                 {"state_size", size("ssm_cfg.d_state", 128)},
                 {"conv_kernel", size("ssm_cfg.d_conv", 4)},
                 {"chunk_size", size("ssm_cfg.chunk_size", 256)},
                 {"rms_norm", config.get<bool>("rms_norm").value_or(true)},
                 {"tie_word_embeddings", config.get<bool>("tie_embeddings").value_or(true)}};
  for (const auto& item : original["ssm_cfg"].items()) {
    if (!config.was_read("ssm_cfg." + item.key())) config.refuse("ssm_cfg." + item.key(), "is not implemented");
  }
  return result;
}

Family mamba2_family() {
  return {
      .model_type = "mamba2",
      .class_name = "Mamba2ForCausalLM",
      .gguf_architecture = "mamba2",
      .layer_stem = "backbone.layers.",
      .tensors = {{Role::Embedding, "backbone.embeddings.weight", "token_embd.weight", {}, "backbone.embedding.weight"},
                  {Role::FinalNorm, "backbone.norm_f.weight", "output_norm.weight"},
                  {Role::Head, "lm_head.weight", "output.weight"},
                  {Role::MixerNorm, "norm.weight", "attn_norm.weight"},
                  {Role::StateIn, "mixer.in_proj.weight", "ssm_in.weight"},
                  {Role::RecurrentTaps, "mixer.conv1d.weight", "ssm_conv1d.weight"},
                  {Role::StateTapsBias, "mixer.conv1d.bias", "ssm_conv1d.bias"},
                  {Role::StepBias, "mixer.dt_bias", "ssm_dt.bias"},
                  {Role::Decay, "mixer.A_log", "ssm_a", ValueMap::NegativeExp},
                  {Role::StateSkip, "mixer.D", "ssm_d"},
                  {Role::StateNorm, "mixer.norm.weight", "ssm_norm.weight"},
                  {Role::RecurrentOut, "mixer.out_proj.weight", "ssm_out.weight"}},
      .other_mixer = Mixer::StateSpace,
      .defaults = {.vocabulary = 32768,
                   .hidden = 4096,
                   .layer_count = 64,
                   .context = 1 << 20,  // The model has no limit. This is the figure that llama.cpp's converter writes.
                   .norm_epsilon = 1e-5F,
                   .conv_taps = 4,
                   .state_heads = 128,
                   .state_groups = 8,
                   .state_size = 128,
                   .state_head_size = 64},
      .keys = {{&Settings::norm_epsilon, {"layer_norm_epsilon"}},
               {&Settings::tied_head, {"tie_word_embeddings"}},
               {&Settings::conv_taps, {"conv_kernel"}},
               {&Settings::state_heads, {"num_heads"}},
               {&Settings::state_groups, {"n_groups"}},
               {&Settings::state_size, {"state_size"}},
               {&Settings::state_head_size, {"head_dim"}}},
      .fixed_keys = {{"hidden_act", R"("silu")"},
                     {"use_bias", "false"},
                     {"use_conv_bias", "true"},
                     {"rms_norm", "true"}},
      .echoes = {{&Settings::norm_epsilon, {"rms_norm_eps"}}, {&Settings::tied_head, {"tie_embeddings"}}},
      .inert_keys = {"chunk_size", "intermediate_size", "norm_before_gate", "rescale_prenorm_residual",
                     "residual_in_fp32", "time_step_floor", "time_step_init_scheme", "time_step_max", "time_step_min",
                     "time_step_rank", "time_step_scale"},
      .read_config = read_layers,
      .write_config = write_expansion,
  };
}

}  // namespace lfm
