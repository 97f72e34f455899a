// Expected figures are published ones, or worked out in the test from the shapes that it makes.
#include "lib/ledger/ledger.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "formats/gguf_metadata.h"
#include "lib/ledger/cache.h"
#include "lib/ledger/taps.h"
#include "lib/plan/plan.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using Shapes = std::vector<std::pair<std::string, Shape>>;

constexpr const char* kPlainConfig = R"({"model_type": "plain"})";

struct Headers {
  std::vector<Tensor> tensors;

  Headers& add(const std::string& prefix, const Shapes& shapes, Type type = Type::BF16) {
    static const SourcePtr nothing = memory_source("headers", "");
    for (const auto& [name, shape] : shapes) {
      Tensor& tensor = tensors.emplace_back(Tensor{prefix + name, type, shape, nothing});
      tensor.bytes = bytes_for(type, tensor.elements());
    }
    return *this;
  }
  Headers& layer(int index, const Shapes& shapes, Type type = Type::BF16) {
    return add(fmt::format("model.layers.{}.", index), shapes, type);
  }
  Ledger ledger(std::string_view config = kPlainConfig) const {
    return make_ledger(tensors, Hints(parse_json_object(config, "config")));
  }
};

/// 64 wide, with 100 tokens.
Headers small() { return Headers().add("model.", {{"embed_tokens.weight", {100, 64}}}); }

/// 12,288 parameters; caches 64 values per token.
const Shapes kAttention = {{"self_attn.q_proj.weight", {64, 64}},
                           {"self_attn.k_proj.weight", {32, 64}},
                           {"self_attn.v_proj.weight", {32, 64}},
                           {"self_attn.o_proj.weight", {64, 64}}};

Headers attention_stack(int layers) {
  Headers model = small();
  for (int i = 0; i < layers; ++i) model.layer(i, kAttention);
  return model;
}

CacheLedger cache_at(const Ledger& ledger, int64_t context) {
  return cache_ledger(ledger, {.context = context}).value();
}

Headers lfm_24b() {
  Headers model;
  model.add("model.", {{"embed_tokens.weight", {128000, 2048}}, {"embedding_norm.weight", {2048}}});
  for (int i = 0; i < 40; ++i) {
    const std::string prefix = fmt::format("model.layers.{}.", i);
    const auto swiglu = [&](const std::string& module, int64_t width) {
      model.add(prefix + module,
                {{"w1.weight", {width, 2048}}, {"w3.weight", {width, 2048}}, {"w2.weight", {2048, width}}});
    };
    model.layer(i, {{"operator_norm.weight", {2048}}, {"ffn_norm.weight", {2048}}});
    if (i % 4 == 2) {
      model.add(prefix + "self_attn.", {{"q_proj.weight", {2048, 2048}},
                                        {"k_proj.weight", {512, 2048}},
                                        {"v_proj.weight", {512, 2048}},
                                        {"out_proj.weight", {2048, 2048}},
                                        {"q_layernorm.weight", {64}},
                                        {"k_layernorm.weight", {64}}});
    } else {
      model.add(prefix + "conv.",
                {{"in_proj.weight", {6144, 2048}}, {"conv.weight", {2048, 1, 3}}, {"out_proj.weight", {2048, 2048}}});
    }
    if (i < 2) {
      swiglu("feed_forward.", 11776);
      continue;
    }
    model.layer(i, {{"feed_forward.gate.weight", {64, 2048}}})
        .layer(i, {{"feed_forward.expert_bias", {64}}}, Type::F32);
    for (int expert = 0; expert < 64; ++expert) swiglu(fmt::format("feed_forward.experts.{}.", expert), 1536);
  }
  return model;
}

std::string lfm_24b_config() {
  Json config =
      Json::parse(R"({"model_type": "lfm2_moe", "vocab_size": 128000, "num_hidden_layers": 40, "num_experts": 64,
      "intermediate_size": 11776, "moe_intermediate_size": 1536, "num_experts_per_tok": 4, "max_position_embeddings": 131072})");
  for (int i = 0; i < 40; ++i) config["layer_types"].push_back(i % 4 == 2 ? "full_attention" : "conv");
  return config.dump();
}

void expect_published_24b(const Ledger& ledger) {
  EXPECT_EQ(ledger.total.value, 23'971'587'712);
  EXPECT_EQ(ledger[Part::RoutedExperts].parameters.value, 22'951'231'488);
  EXPECT_EQ(ledger.active.value, 2'454'808'192);
  EXPECT_EQ(ledger.active_without_head.value, 2'192'664'192);
  EXPECT_EQ(ledger[Part::RoutedExperts].active.value, 1'434'451'968);
  EXPECT_EQ(ledger[Part::Convolution].active.value, 503'500'800);
  EXPECT_EQ(ledger[Part::DenseFfn].active.value, 144'703'488);
  EXPECT_EQ(ledger[Part::Attention].active.value, 104'857'600);
  EXPECT_EQ(ledger[Part::Small].active.value, 5'150'336);
  EXPECT_EQ(ledger[Part::Head].active.value, 262'144'000);
  const CacheLedger cache = cache_at(ledger, 131072);
  EXPECT_EQ(cache.bytes_per_token, 20'480);
  EXPECT_EQ(cache.fixed_bytes, 368'640);
  EXPECT_EQ(cache.kv_bytes, 2'684'354'560);
  EXPECT_EQ(cache.all_attention_bytes, int64_t{10} << 30);
}

TEST(Ledger, GivesThePublishedFiguresOfLfm24B) {
  const Ledger ledger = lfm_24b().ledger(lfm_24b_config());
  EXPECT_EQ(ledger.inventory.tensor_count, 7610);
  expect_published_24b(ledger);
  EXPECT_EQ(ledger.layers[2].mixer, "attention");
  EXPECT_EQ(ledger.layers[3].mixer, "conv");
  EXPECT_EQ(ledger.layers[1].feed_forward, "dense");
  EXPECT_EQ(ledger.layers[2].experts, 64);
}

TEST(Ledger, GivesThemForItsQ4KMPlanToo) {
  const Checkpoint checkpoint{.tensors = lfm_24b().tensors, .asset = [](const std::string& name) {
                                return name == "config.json" ? std::optional(lfm_24b_config()) : std::nullopt;
                              }};
  const Plan plan = make_plan(describe_model(checkpoint), preset("q4_k_m"), Container::Gguf);
  std::vector<Tensor> tensors(plan.tensors.size());
  std::ranges::transform(plan.tensors, tensors.begin(), &PlannedTensor::output);
  const Ledger ledger = make_ledger(tensors, Hints::of(checkpoint));
  expect_published_24b(ledger);
  EXPECT_EQ(ledger.tensor_bytes, 14'518'008'320);
  std::map<std::string, double> bits;
  for (const RoleEntry& role : ledger.roles) bits[role.name] = bits_per_weight(role.bytes, role.parameters).value();
  EXPECT_NEAR(bits["expert gate, up"], 4.50, 0.005);
  EXPECT_NEAR(bits["expert down"], 5.48, 0.005);
  EXPECT_NEAR(bits["embedding"], 6.56, 0.005);
  EXPECT_NEAR(ledger.bits().value(), 4.85, 0.005);
  EXPECT_NEAR(ledger.speed_ceiling(154).value(), 100, 0.3);  // 1.54 GB per token.
}

TEST(Ledger, CountsATiedHeadOnceAndAnUntiedEmbeddingAsIdle) {
  Headers model = attention_stack(1);
  EXPECT_EQ(model.ledger().active.value, 6400 + 12288);
  EXPECT_EQ(model.ledger(R"({"tie_word_embeddings": false})").active.value, std::nullopt);
  model.add("", {{"lm_head.weight", {100, 64}}, {"model.rotary_emb.inv_freq", {8}}});
  const Ledger untied = model.ledger(), tied = model.ledger(R"({"tie_word_embeddings": true})");
  EXPECT_EQ(untied.total.value, 2 * 6400 + 12288);
  EXPECT_EQ(untied.active.value, 6400 + 12288);
  EXPECT_EQ(untied.active_without_head.value, 12288);
  EXPECT_EQ(tied.total.value, 6400 + 12288);
  EXPECT_EQ(tied.stored_elements, 2 * 6400 + 12288 + 8);
}

TEST(Ledger, SetsTowersAndPredictionLayersApart) {
  Headers model = attention_stack(3);
  model.add("", {{"model.visual.blocks.0.attn.qkv.weight", {30, 10}},
                 {"multi_modal_projector.linear_1.weight", {64, 10}},
                 {"audio_tower.layers.0.fc1.weight", {7, 10}},
                 {"mtp.fc.weight", {64, 128}}});
  const Ledger ledger = model.ledger(R"({"text_config": {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}})");
  EXPECT_EQ(ledger[Part::Vision].parameters.value, 300 + 640);
  EXPECT_EQ(ledger[Part::Audio].parameters.value, 70);
  EXPECT_EQ(ledger[Part::Prediction].parameters.value, 12288 + 8192);
  EXPECT_EQ(ledger.language.value, 6400 + 2 * 12288);
  EXPECT_EQ(ledger.active.value, ledger.language.value);
  EXPECT_EQ(cache_at(ledger, 1).bytes_per_token, 2 * 128);
}

TEST(Ledger, FindsTheLanguageModelAmongTheStacksOfLfm3Audio) {
  Headers model;
  model.add("lfm.model.", {{"embed_tokens.weight", {100, 64}}});
  for (const std::string stack : {"lfm.model", "encoder.lfm.lfm", "depthformer.model"})
    model.add(stack + ".layers.0.", kAttention);
  model.add("", {{"mlp.model.1.weight", {64, 10}}, {"depth_embeddings.0.embedding.weight", {7, 10}}});
  const Ledger ledger = model.ledger(R"({"lfm": {"layer_types": ["sliding_attention"], "sliding_window": 4}})");
  EXPECT_EQ(ledger[Part::Audio].parameters.value, 2 * 12288 + 640 + 70);
  EXPECT_EQ(ledger.language.value, 6400 + 12288);
  EXPECT_EQ(cache_at(ledger, 100).bytes_per_token, 0);
}

TEST(Ledger, SeesThroughEveryPacking) {
  struct Stored {
    const char* suffix;
    Type type;
    Shape shape;
  };
  struct Case {
    const char *format, *config;
    std::vector<Stored> tensors;  // Of a matrix of 32 by 64; the values first.
  };
  using enum Type;
  const std::vector<Case> cases = {
      {"GPTQ/AWQ 4-bit",
       kPlainConfig,
       {{"qweight", I32, {8, 32}}, {"qzeros", I32, {2, 4}}, {"scales", F16, {2, 32}}, {"g_idx", I32, {64}}}},
      {"GPTQ/AWQ 3-bit", kPlainConfig, {{"qweight", I32, {6, 32}}, {"qzeros", I32, {2, 3}}, {"scales", F16, {2, 32}}}},
      {"F8_E4M3",
       kPlainConfig,
       {{"weight", F8_E4M3, {32, 64}}, {"weight_scale_inv", F32, {1, 1}}, {"input_scale", F32, {}}}},
      {"NVFP4",
       kPlainConfig,
       {{"weight", U8, {32, 32}}, {"weight_scale", F8_E4M3, {32, 4}}, {"weight_scale_2", F32, {}}}},
      {"NVFP4",
       kPlainConfig,
       {{"weight_packed", U8, {32, 32}}, {"weight_scale", F8_E4M3, {32, 4}}, {"weight_global_scale", F32, {1}}}},
      {"packed 8-bit",
       R"({"quantization_config": {"config_groups": {"a": {"weights": {"num_bits": 8}}}}})",
       {{"weight_packed", I32, {32, 16}}, {"weight_scale", F16, {32, 1}}, {"weight_shape", I64, {2}}}},
      {"MLX 6-bit",
       R"({"quantization": {"bits": 4, "model.layers.0.self_attn.k_proj": {"bits": 6}}})",
       {{"weight", U32, {32, 12}}, {"scales", F16, {32, 1}}, {"biases", F16, {32, 1}}}},
      {"bitsandbytes 4-bit",
       kPlainConfig,
       {{"weight", U8, {1024, 1}}, {"weight.absmax", F32, {32}}, {"weight.quant_state.bitsandbytes__nf4", U8, {80}}}},
  };
  for (const Case& test : cases) {
    SCOPED_TRACE(test.format);
    Headers model = small().layer(0, {kAttention[0], kAttention[2], kAttention[3]});
    int64_t overhead = 0;
    for (const Stored& stored : test.tensors) {
      model.layer(0, {{std::string("self_attn.k_proj.") + stored.suffix, stored.shape}}, stored.type);
      if (&stored != &test.tensors.front()) overhead += model.tensors.back().elements();
    }
    const Ledger ledger = model.ledger(test.config);
    EXPECT_EQ(ledger.total.value, 6400 + 12288);
    EXPECT_EQ(ledger.overhead_elements, overhead);
    EXPECT_TRUE(ledger.roles.back().formats.contains(test.format));
    EXPECT_EQ(cache_at(ledger, 1).bytes_per_token, 128);
    EXPECT_EQ(with_uniform_type(ledger, Hints(Json::parse(test.config)), Q8_0).tensor_bytes, (6400 + 12288) / 32 * 34);
  }
}

TEST(Ledger, CountsStackedMxfp4ExpertsAndALearnedScale) {
  Headers model = attention_stack(1);
  model.layer(0, {{"mlp.router.weight", {8, 64}}, {"mlp.router.scale", {64}}, {"mlp.experts.down_proj_bias", {8, 64}}});
  model.layer(0, {{"mlp.experts.down_proj_blocks", {8, 64, 3, 16}}, {"mlp.experts.down_proj_scales", {8, 64, 3}}},
              Type::U8);
  const Ledger ledger = model.ledger(R"({"num_experts_per_tok": 2})");
  EXPECT_EQ(ledger[Part::RoutedExperts].parameters.value, 8 * (64 * 96 + 64));
  EXPECT_EQ(ledger[Part::RoutedExperts].active.value, 2 * (64 * 96 + 64));
  EXPECT_EQ(ledger[Part::RoutedExperts].active_bytes.value, 2 * (64 * 3 * 17 + 128));
  EXPECT_EQ(ledger[Part::Small].parameters.value, 512 + 64);
}

TEST(Ledger, SaysWhatItCannotKnow) {
  const Ledger stranger = attention_stack(2).layer(1, {{"oracle.memory.weight", {10, 64}}}).ledger();
  EXPECT_EQ(stranger.total.value, 6400 + 2 * 12288 + 640);
  EXPECT_EQ(stranger.active.reason, "model.layers.1.oracle.memory.weight is unclassified");
  EXPECT_FALSE(stranger.weight_bytes_per_token.value || cache_ledger(stranger, {}));

  const Ledger packed = attention_stack(1).layer(0, {{"mlp.up_proj.weight", {10, 8}}}, Type::I32).ledger();
  EXPECT_FALSE(packed.total.value || packed.active.value);
  EXPECT_EQ(packed.weight_bytes_per_token.value, 2 * (6400 + 12288) + 320);

  const Headers routed =
      attention_stack(1).layer(0, {{"mlp.experts.0.w1.weight", {8, 64}}, {"mlp.experts.1.w1.weight", {8, 64}}});
  EXPECT_FALSE(routed.ledger().active.value);
  EXPECT_EQ(routed.ledger(R"({"num_experts_per_tok": 1})").active.value, 6400 + 12288 + 512);
  EXPECT_EQ(routed.ledger(R"({"num_experts_per_tok": 1, "num_experts": 4})").active.reason,
            "layer 0 holds 2 experts where 4 are expected");
  EXPECT_FALSE(
      attention_stack(1).layer(0, {{"mlp.gate.weight", {4, 64}}, {"mlp.bank.weight", {32, 64}}}).ledger().active.value);

  for (const char* config :
       {"{}", R"({"num_hidden_layers": 3})", R"({"sliding_window": 8})", R"({"model_type": "bert"})",
        R"({"layer_types": ["full_attention", "sparse_attention"]})"}) {
    EXPECT_FALSE(cache_ledger(attention_stack(2).ledger(config), {})) << config;
  }
  EXPECT_FALSE(Headers().ledger().active.value);
}

TEST(Cache, FollowsEachWayOfStatingWindows) {
  const std::vector<std::pair<const char*, int>> full_layers = {
      {R"("model_type": "mistral")", 0},
      {R"("model_type": "gemma2")", 2},
      {R"("sliding_window_pattern": 4)", 1},
      {R"("sliding_window_pattern": [true, false, false, false])", 3},
      {R"("layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"])", 1},
      {R"("model_type": "qwen2", "use_sliding_window": false, "max_window_layers": 1)", 4},
      {R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1)", 1},
      {R"("model_type": "phi3", "max_position_embeddings": 16)", 4}};
  for (const auto& [settings, full] : full_layers) {
    SCOPED_TRACE(settings);
    const Ledger ledger = attention_stack(4).ledger(fmt::format(R"({{"sliding_window": 16, {}}})", settings));
    const CacheLedger cache = cache_at(ledger, 100);
    EXPECT_EQ(cache.bytes_per_token, 128 * full);
    EXPECT_EQ(cache.fixed_bytes, 128 * 16 * (4 - full));
    EXPECT_EQ(cache.fully_allocated_bytes, 128 * 4 * 100);
    EXPECT_EQ(cache_at(ledger, 10).total_bytes, 128 * 4 * 10);
  }
}

TEST(Cache, ScalesWithBatchAndTypeAndFindsTheLongestContext) {
  const Ledger ledger = attention_stack(2).ledger(R"({"model_type": "gemma2", "sliding_window": 16})");
  EXPECT_EQ(cache_ledger(ledger, {100, 3, Type::Q8_0})->total_bytes, 3 * 68 * (100 + 16));
  EXPECT_EQ(longest_context(ledger, {.context = 1000}, 128 * (16 + 77) + 127), 77);
  EXPECT_EQ(longest_context(ledger, {.context = 50}, 1 << 20), 50);
  EXPECT_EQ(longest_context(ledger, {.context = 50}, 255), 0);
  EXPECT_TRUE(testing::refuses([&] { cache_ledger(ledger, {int64_t{1} << 31, int64_t{1} << 31}); }, {"too large"}));
}

TEST(Cache, KnowsLatentFusedAndSharedAttention) {
  Headers model = small();
  model.layer(0, {{"self_attn.kv_a_proj_with_mqa.weight", {24, 64}}, {"self_attn.kv_b_proj.weight", {512, 16}}});
  model.layer(1, {{"attn.c_attn.weight", {64, 80}}, {"attn.c_proj.weight", {64, 64}}});
  model.layer(2, {kAttention[0], kAttention[1], kAttention[3]}).layer(3, kAttention);
  const Ledger ledger = model.ledger(R"({"num_kv_shared_layers": 1})");
  EXPECT_EQ(ledger.layers[0].mixer, "latent attention");
  EXPECT_EQ(cache_at(ledger, 1).bytes_per_token, 2 * (24 + 16 + 64 + 0));
}

TEST(Cache, KnowsRecurrentStates) {
  Headers model = small();
  model.layer(0,
              {{"mixer.A_log", {128, 4}}, {"mixer.conv1d.weight", {128, 1, 4}}, {"mixer.out_proj.weight", {64, 128}}});
  model.layer(1, {{"mamba.A_log", {8}}, {"mamba.conv1d.weight", {160, 1, 4}}, {"mamba.out_proj.weight", {64, 128}}})
      .layer(1, kAttention);
  const Ledger ledger = model.ledger(R"({"mamba_d_state": 16})");
  EXPECT_EQ(ledger.layers[0].mixer, "mamba");
  EXPECT_EQ(ledger.layers[1].mixer, "attention + mamba2");
  const CacheLedger cache = cache_at(ledger, 1);
  EXPECT_EQ(cache.recurrent_state_bytes, 4 * 128 * (4 + 16));
  EXPECT_EQ(cache.conv_state_bytes, 2 * 4 * (128 + 160));
  EXPECT_EQ(cache.bytes_per_token, 128);
  EXPECT_FALSE(cache_ledger(model.ledger(), {}));
}

TEST(Cache, GivesThePublishedFiguresOfQwen36FromGgufNames) {
  GgufMetadata metadata;
  metadata.set("general.architecture", std::string("qwen35moe"));
  metadata.set("qwen35moe.block_count", uint32_t{41});
  metadata.set("qwen35moe.nextn_predict_layers", uint32_t{1});
  metadata.set("qwen35moe.ssm.state_size", uint32_t{128});
  Headers model;
  model.add("", {{"token_embd.weight", {248320, 2048}}});
  const Shapes attention = {{"attn_q.weight", {8192, 2048}},
                            {"attn_k.weight", {512, 2048}},
                            {"attn_v.weight", {512, 2048}},
                            {"attn_output.weight", {2048, 4096}}};
  const Shapes delta = {
      {"attn_qkv.weight", {8192, 2048}}, {"attn_gate.weight", {4096, 2048}}, {"ssm_a", {32}},
      {"ssm_beta.weight", {32, 2048}},   {"ssm_conv1d.weight", {8192, 4}},   {"ssm_out.weight", {2048, 4096}}};
  for (int i = 0; i <= 40; ++i) model.add(fmt::format("blk.{}.", i), i % 4 == 3 || i == 40 ? attention : delta);
  const Ledger ledger = make_ledger(model.tensors, Hints(metadata));
  EXPECT_EQ(ledger.layers[0].mixer, "gated deltanet");
  EXPECT_EQ(cache_at(ledger, 1).bytes_per_token, 20'480);
  EXPECT_EQ(cache_at(ledger, 1).recurrent_state_bytes, 60 << 20);
}

TEST(Taps, TakeTheLastTapAsTheCurrentToken) {
  Headers model = small();
  for (const std::vector<float>& taps : {std::vector<float>{0, 1, -2, 2, 0, 1}, std::vector<float>(6)}) {
    model.layer(static_cast<int>(model.tensors.size()) - 1, {{"conv.conv.weight", {2, 1, 3}}}, Type::F32);
    model.tensors.back().source = memory_source("taps", std::string(reinterpret_cast<const char*>(taps.data()), 24));
  }
  const std::vector<TapEntry> taps = measure_taps(model.ledger().inventory);
  ASSERT_EQ(taps.size(), 2);
  EXPECT_EQ(taps[0].energy_by_lag, (std::vector{0.5, 0.1, 0.4}));
  EXPECT_DOUBLE_EQ(taps[0].mean_lag.value(), 0.9);
  EXPECT_EQ(taps[1].mean_lag, std::nullopt);
}

TEST(SizeClaim, ReadsNames) {
  const SizeClaim claim = size_claim("7B/LFM2.5-24B-A2B-GGUF").value();
  EXPECT_EQ(claim.text, "24B-A2B");
  EXPECT_EQ(claim.total, 24'000'000'000);
  EXPECT_EQ(claim.active, 2'000'000'000);
  EXPECT_EQ(size_claim("smol-1.7b.gguf")->total, 1'700'000'000);
  EXPECT_EQ(size_claim("SmolLM2-135M-AWQ")->active, std::nullopt);
  EXPECT_FALSE(size_claim("Mixtral-8x7B-Q4_K_M") || size_claim("model-4bit") || size_claim(""));
}

}  // namespace
}  // namespace lfm
