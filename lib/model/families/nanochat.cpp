// nanochat as transformers saves it, as its own training run does, and that run's variant with the SLC2 mixer.
#include <limits>

#include "lib/model/config.h"
#include "lib/model/family.h"

namespace lfm {
namespace {

/// Changes the names in checkpoints, and keeps the others.
void rename(Family& family, std::initializer_list<std::pair<Role, std::string_view>> names) {
  for (const auto& [role, name] : names) family.name({{role, name, family.names_of(role).gguf}});
}

void read_slc2_layers(ConfigReader& config, Settings& settings) {
  const int64_t rate = config.get<int64_t>("slc_rate").value_or(3);
  if (rate < 1) config.refuse("slc_rate", "is not positive");
  for (int64_t i = 0; i + 1 < settings.layer_count; ++i)
    settings.layers[i].mixer = i % rate == 1 ? Mixer::Attention : Mixer::OuterConv;
  // The Japanese model has this norm, and its files differ from the others' only in their wider feed-forward.
  if (settings.dense_width != 4 * settings.hidden && !config.get<bool>("conv_output_norm")) {
    config.refuse("conv_output_norm",
                  "is missing, and a feed-forward that is not four times as wide as the model marks a variant of SLC2. "
                  "Add it to model_config in the meta file: true for Liquid_Time_nanochat_jp, which norms the mixer's "
                  "result, and otherwise false");
  }
}

}  // namespace

Family nanochat_family() {
  return {
      .model_type = "nanochat",
      .class_name = "NanoChatForCausalLM",
      .tensors = {{Role::Embedding, "model.embed_tokens.weight", "token_embd.weight"},
                  {Role::Head, "lm_head.weight", "output.weight"},
                  {Role::Query, "self_attn.q_proj.weight", "attn_q.weight"},
                  {Role::Key, "self_attn.k_proj.weight", "attn_k.weight"},
                  {Role::Value, "self_attn.v_proj.weight", "attn_v.weight"},
                  {Role::AttentionOut, "self_attn.o_proj.weight", "attn_output.weight"},
                  {Role::Up, "mlp.fc1.weight", "ffn_up.weight"},
                  {Role::Down, "mlp.fc2.weight", "ffn_down.weight"}},
      .defaults = {.vocabulary = 50304,
                   .hidden = 768,
                   .layer_count = 12,
                   .context = 2048,
                   .norm_epsilon = 1e-6F,
                   .weightless_norms = true,
                   .embedding_norm = true,
                   .logit_cap = 15,
                   .heads = 6,
                   .qk_norm = true,
                   .qk_norm_last = true,
                   .rope_reversed = true,
                   .rope_theta = 1e4F,
                   .dense_width = 8192,
                   .squared_relu = true},
      .keys = {{&Settings::norm_epsilon, {"rms_norm_eps"}},
               {&Settings::tied_head, {"tie_word_embeddings"}},
               {&Settings::dense_width, {"intermediate_size"}},
               {&Settings::logit_cap, {"final_logit_softcapping"}}},
      .fixed_keys = {{"hidden_act", R"("relu2")"}, {"attention_bias", "false"}},
      .echoes = {{&Settings::logit_cap, {"logits_soft_cap"}}},
      .read_config =
          [](ConfigReader& config, Settings& settings) {
            if (config.is_null("final_logit_softcapping")) settings.logit_cap = 0;
          },
  };
}

Family nanochat_run_family() {
  Family family = nanochat_family();
  family.model_type = "nanochat_run";
  family.class_name = "GPT";
  family.layer_stem = "transformer.h.";
  rename(family, {{Role::Embedding, "transformer.wte.weight"},
                  {Role::Query, "attn.c_q.weight"},
                  {Role::Key, "attn.c_k.weight"},
                  {Role::Value, "attn.c_v.weight"},
                  {Role::AttentionOut, "attn.c_proj.weight"},
                  {Role::Up, "mlp.c_fc.weight"},
                  {Role::Down, "mlp.c_proj.weight"}});
  family.defaults.norm_epsilon = std::numeric_limits<float>::epsilon();  // PyTorch's default.
  family.defaults.rope_rounded = true;
  family.keys.insert(family.keys.end(), {{&Settings::hidden, {"n_embd"}},
                                         {&Settings::layer_count, {"n_layer"}},
                                         {&Settings::heads, {"n_head"}},
                                         {&Settings::kv_heads, {"n_kv_head"}}});
  family.fixed_keys.push_back({"window_pattern", R"("L")"});
  family.inert_keys = {"sequence_len"};
  return family;
}

Family slc2_family() {
  Family family = nanochat_run_family();
  family.model_type = "slc2";
  family.name({{Role::ConvValue, "attn.x_proj.weight", "conv_value.weight"},
               {Role::ConvGate, "attn.B_proj.weight", "conv_gate.weight"},
               {Role::ConvByHead, "attn.alpha_proj.weight", "conv_by_head.weight"},
               {Role::ConvWithinHead, "attn.A_proj.weight", "conv_within_head.weight"},
               {Role::ConvTaps, "attn.conv1d.weight", "conv_taps.weight"},
               {Role::ConvOut, "attn.c_proj.weight", "conv_output.weight"}});
  family.other_mixer = Mixer::OuterConv;
  family.defaults.conv_taps = 3;
  family.keys.insert(family.keys.end(),
                     {{&Settings::conv_taps, {"n_kernel"}}, {&Settings::conv_norm, {"conv_output_norm"}}});
  family.read_config = read_slc2_layers;
  return family;
}

}  // namespace lfm
