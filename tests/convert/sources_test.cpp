// Every family against llama.cpp's converter, adapters against PEFT, and checkpoints as people save and break them.
#include <fmt/core.h>

#include <array>
#include <cmath>
#include <numeric>

#include "lib/model/forms.h"
#include "tests/convert/models.h"

namespace lfm::testing {
namespace {

const std::string kEmbedding = "model.embed_tokens.weight", kHead = "lm_head.weight";
const std::string kMatrix = "model.layers.0.feed_forward.w2.weight";
using Edit = std::function<void(Draft&)>;
using Sources = Converting;

Edit patch(const char* json) {
  return [json](Draft& draft) { draft.config.merge_patch(Json::parse(json)); };
}

/// Deals the tensors out in turn, so that no layer sits in one file.
void shard(Draft& draft) {
  std::map<std::string, Arrays> shards;
  Json index;
  for (const auto& [name, array] : std::exchange(draft.tensors, {})) {
    const std::string file = fmt::format("model-0000{}-of-00003.safetensors", index.size() % 3 + 1);
    index[name] = file;
    shards[file][name] = array;
  }
  for (const auto& [file, arrays] : shards) draft.files[file] = to_safetensors(arrays);
  draft.files["model.safetensors.index.json"] = Json{{"weight_map", index}}.dump();
}

void fuse_experts(Draft& draft) {
  const std::string stem = "model.layers.1.feed_forward.experts.";
  Array gate_up{{11, 64, 64}}, down{{11, 64, 32}};
  for (int expert = 0; expert < 11; ++expert) {
    for (const int matrix : {1, 3, 2}) {
      const auto part = draft.tensors.extract(fmt::format("{}{}.w{}.weight", stem, expert, matrix));
      std::ranges::copy(part.mapped().values, std::back_inserter((matrix == 2 ? down : gate_up).values));
    }
  }
  draft.tensors.insert({{stem + "gate_up_proj", gate_up}, {stem + "down_proj", down}});
}

/// A GGUF holds the exponential of a decay, which does not come back to the bit.
void forgive_logarithm(const std::string& name, const std::vector<float>& right, std::vector<float>& found) {
  if (name.ends_with("A_log") &&
      std::ranges::equal(right, found, [](float a, float b) { return std::abs(a - b) < 2e-7; }))
    found = right;
}

/// Makes the draft the language model of a larger one.
void wrap(Draft& draft, Json outer, const std::string& section, const std::string& prefix,
          const std::string& stranger) {
  Arrays tensors = {{stranger, draft.tensors.at(kEmbedding)}};
  for (const auto& [name, array] : draft.tensors) tensors[name == kHead ? name : prefix + name.substr(6)] = array;
  draft.tensors = std::move(tensors);
  outer[section] = draft.config;
  draft.config = std::move(outer);
}

void add_token(StringMap& files) {
  Json tokenizer = Json::parse(files["tokenizer.json"]);
  Json token = tokenizer["added_tokens"][0];
  token.update({{"id", 1024}, {"content", "<|extra|>"}});
  tokenizer["added_tokens"].push_back(token);
  files["tokenizer.json"] = tokenizer.dump();
}

TEST_F(Sources, EveryFamilyGivesTheTensorsAndKeysOfLlamaCppsConverter) {
  ASSERT_EQ(cases("families").size(), std::ranges::count_if(all_families(), [](const Family& family) {
              return family.purpose == Purpose::Text && !family.gguf_architecture.empty();
            }));
  for (const auto& family : cases("families").items()) {
    if (!family.value().contains("gguf")) continue;  // Newer than that converter.
    SCOPED_TRACE(family.key());
    expect_like_llama_cpp(gguf(Draft(family.key())), family.value());
  }
}

TEST_F(Sources, EveryFamilyComesBackThroughEveryContainer) {
  for (const auto& family : cases("families").items()) {
    const Draft draft(family.key());
    std::string path = save(draft);
    for (const char* ending : {"", ".lfm", ".lfm", ".gguf"}) path = convert(path, fresh_name() + ending);
    for (const char* ending : {".gguf", "", ".gguf", ".lfm", ""}) path = convert(path, fresh_name() + ending, "bf16");
    Arrays back = read_arrays(path);
    for (auto& entry : back) entry.second.type = Type::BF16;  // Expert biases are kept wide.
    for (auto& [name, array] : back) forgive_logarithm(name, draft.tensors.at(name).values, array.values);
    EXPECT_TRUE(back == draft.tensors) << family.key();
    const Checkpoint first = open_checkpoint(save(draft)), last = open_checkpoint(path);
    EXPECT_EQ(rope_frequencies(describe_model(last).settings), rope_frequencies(describe_model(first).settings));
    EXPECT_TRUE(load_vocabulary(last) == load_vocabulary(first)) << family.key();
  }
}

TEST_F(Sources, EveryFamilyPassesVerificationAndKeepsItsBitsInABundle) {
  options.verify = true;
  for (const char* family : {"lfm3", "qwen3_5", "qwen3_5_moe", "mamba2"}) {
    Draft draft(family);
    for (auto& [name, array] : draft.tensors) {
      if (name.ends_with("norm.weight")) array.values[0] = 0x1p-30F;  // Adding one would lose it.
    }
    const auto source = save(draft);
    const std::string quantized = convert(source, fresh_name() + ".gguf", "q8_0");
    EXPECT_FALSE(result.rejected) << family;
    convert(quantized, fresh_name() + ".lfm");
    EXPECT_FALSE(result.rejected) << family;
    EXPECT_TRUE(read_arrays(convert(source, fresh_name() + ".lfm")) == draft.tensors) << family;
  }
}

TEST_F(Sources, CalibrationRoundsEachMixerOnceAndItsImatrixHasOneOrder) {
  options.verify = true;
  options.calibration.emplace().most_tokens = 1024;
  options.calibration->keep_types = options.calibration->makes_imatrix = true;
  for (const char* family : {"lfm3", "mamba2", "qwen3_5_moe"}) {
    const auto source = save(Draft(family));
    std::vector<std::vector<float>> sums;
    for (const char* ending : {".gguf", ".lfm"}) {
      convert(source, fresh_name() + ending, "q8_0");
      EXPECT_FALSE(result.rejected) << family;
      for (const PlannedTensor& tensor : result.artifacts[0].tensors)
        EXPECT_TRUE(tensor.is_copied() || !is_quantized(tensor.encoding.type)) << tensor.source.tensor.name;
      const Model model = with_tiled_heads(describe_model(open_checkpoint(source)), true);
      const Activities activities = read_imatrix(memory_source("imatrix", result.calibration->imatrix), model);
      sums.push_back(activities.at({0, model.settings.has_recurrence() ? Role::RecurrentOut : Role::ConvOut}).sums);
    }
    EXPECT_TRUE(std::ranges::equal(sums[0], sums[1], [](float a, float b) { return std::abs(a - b) <= 1e-3 * a; }))
        << family;
  }
}

TEST_F(Sources, ASlashAfterAGgufsNameChangesNothing) {
  options.calibration = {.most_tokens = 256, .keep_types = true};
  const auto source = save(Draft("qwen3_5"));
  EXPECT_TRUE(read_file(convert(source, "a.gguf/", "q8_0")) == read_file(convert(source, "b.gguf", "q8_0")));
}

TEST_F(Sources, Lfm3GetsTheKeysAndNamesThatLlamaCppIsReportedToRead) {
  const auto path = gguf(Draft("lfm3"));
  const GgufMetadata metadata = open_checkpoint(path).metadata;
  const Json keys = Json::parse(R"({"attention.head_count_kv": [0, 2, 2], "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [false, true, false], "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4,
    "rope.dimension_count": 32, "shortconv.l_cache": 7})");
  for (const auto& key : keys.items()) {
    ASSERT_NE(metadata.find("lfm3." + key.key()), nullptr) << key.key();
    EXPECT_EQ(to_json(*metadata.find("lfm3." + key.key())), key.value()) << key.key();
  }
  Arrays arrays = read_arrays(path);
  std::vector<float> divisors(8, 1);
  divisors.resize(16, 1e30F);
  EXPECT_EQ(arrays["rope_freqs.weight"].values, divisors);
  EXPECT_EQ(arrays["blk.0.shortconv.conv.weight"].shape, (Shape{64, 7}));
  const Arrays source = Draft("lfm3").tensors;
  for (const auto& [ours, theirs] : {std::pair{"output_norm", "embedding_norm"},
                                     {"blk.0.post_attention_norm", "layers.0.post_operator_norm"},
                                     {"blk.0.post_ffw_norm", "layers.0.post_ffn_norm"},
                                     {"blk.1.attn_gate", "layers.1.self_attn.gate_proj"}}) {
    EXPECT_EQ(arrays[std::string(ours) + ".weight"].values, source.at(fmt::format("model.{}.weight", theirs)).values)
        << ours;
  }
}

TEST_F(Sources, AWrappersLanguageModelConvertsAndTheRestIsNamed) {
  const std::array<std::string, 6> wrappers[] = {
      {"lfm3", "lfm3_vl", "text_config", "model.language_model.", "model.vision_tower", ".patchifier.weight"},
      {"lfm3", "lfm3_omni", "text_config", "model.language_model.", "model.audio_encoder", ".lfm.weight"},
      {"lfm3", "lfm3_audio", "lfm", "lfm.model.", "depthformer", ".model.weight"},
      {"qwen3_5", "qwen3_5", "text_config", "model.language_model.", "model.visual", ".merger.weight"},
      {"qwen3_5_moe", "qwen3_5_moe", "text_config", "model.language_model.", "mtp", ".fc.weight"}};
  for (const auto& [family, type, section, prefix, part, leaf] : wrappers) {
    const Draft plain(family);
    Draft draft = plain;
    wrap(draft, {{"model_type", type}}, section, prefix, part + leaf);
    EXPECT_TRUE(read_file(gguf(draft)) == read_file(gguf(plain))) << type;
    EXPECT_TRUE(read_arrays(convert(convert(save(draft), fresh_name() + ".lfm"), fresh_name())) == plain.tensors)
        << type;
    Findings findings;
    describe_model(open_checkpoint(save(draft)), findings);
    ASSERT_EQ(findings.all.size(), 1) << type;
    EXPECT_NE(findings.all[0].cause.find(part + " are left out"), std::string::npos) << findings.all[0].cause;
    draft.tensors[prefix + "side.weight"] = draft.tensors[part + leaf];
    EXPECT_TRUE(refuses([&] { gguf(draft); }, {"side.weight has no place"}));
  }
}

TEST_F(Sources, BlocksThatPredictFurtherTokensAreLeftOutOfAGguf) {
  const auto plain = gguf(Draft("qwen3_5"));
  Checkpoint file = open_checkpoint(plain);
  file.metadata.set("qwen35.block_count", uint32_t{3});
  file.metadata.set("qwen35.nextn_predict_layers", uint32_t{1});
  file.tensors.emplace_back(Tensor(file.tensors.back())).name = "blk.2.nextn.eh_proj.weight";
  lfm::convert(file, describe_model(file), {.output = out / "less.gguf", .recipes = {preset("bf16")}}, {});
  EXPECT_TRUE(read_file(out / "less.gguf") == read_file(plain));
}

TEST_F(Sources, AnUnevenPatternOfLayersAndAnInfiniteLimitSurvive) {
  Draft draft("qwen3_5");
  for (const auto& [name, array] : Arrays(draft.tensors)) {
    if (name.starts_with("model.layers.1.")) draft.tensors["model.layers.2." + name.substr(15)] = array;
  }
  draft.config["layer_types"].push_back("full_attention");
  draft.config["num_hidden_layers"] = 3;
  EXPECT_EQ(describe_model(open_checkpoint(gguf(draft))).settings.layers,
            describe_model(open_checkpoint(save(draft))).settings.layers);

  Draft mamba("mamba2");
  mamba.files["config.json"] = R"({"time_step_limit": [0.0, Infinity],)" + mamba.config.dump().substr(1);
  EXPECT_NE(read_file(convert(save(mamba), "wide", "f32") / "config.json").find(" Infinity\n"), std::string::npos);
}

TEST_F(Sources, AMistralIsALlamaInAGgufUnlessItHasAWindow) {
  const std::pair<Json, int64_t> windows[] = {{8, 8}, {"absent", 4096}, {nullptr, 0}, {32768, 0}};
  for (const auto& [stated, window] : windows) {
    Draft draft("mistral");
    draft.config.update({{"max_position_embeddings", 32768}, {"sliding_window", stated}});
    if (stated.is_string()) draft.config.erase("sliding_window");
    const Model back = describe_model(open_checkpoint(convert(gguf(draft), fresh_name())));
    EXPECT_EQ(back.family->model_type, window > 0 ? "mistral" : "llama") << stated;
    EXPECT_EQ(back.settings.window, window) << stated;
    EXPECT_EQ(back.settings.has_window(), window > 0) << stated;
  }
}

TEST_F(Sources, OtherWaysOfSavingGiveTheSameFile) {
  const auto retype = [](Draft& d) {
    for (auto& entry : d.tensors) entry.second.type = entry.first.size() % 2 == 0 ? Type::F16 : Type::F32;
  };
  const std::pair<const char*, Edit> edits[] = {
      {"lfm2",
       [](Draft& d) { d.files["config.json"] = "\xEF\xBB\xBF{\"limit\": Infinity,\r\n" + d.config.dump().substr(1); }},
      {"lfm2", patch(R"({"rope_parameters": null, "rope_theta": 500000})")},
      {"lfm2", patch(R"({"layer_types": null, "full_attn_idxs": [1]})")},
      {"lfm2", patch(R"({"tie_word_embeddings": null, "tie_embedding": true})")},
      {"lfm2", patch(R"({"intermediate_size": null, "block_ff_dim": 130, "block_auto_adjust_ff_dim": true})")},
      {"lfm2", [](Draft& d) { d.tensors[kHead] = d.tensors[kEmbedding]; }},
      {"lfm2", [](Draft& d) { d.tensors[kHead] = d.tensors.extract(kEmbedding).mapped(); }},
      {"lfm2", [](Draft& d) { d.files["consolidated.safetensors"] = to_safetensors({{"x", d.tensors[kMatrix]}}); }},
      {"lfm2", [](Draft& d) { d.files["model.safetensors.index.json"] = R"({"weight_map": {"a": "gone"}})"; }},
      {"lfm2",
       [](Draft& d) {
         Json config = Json::parse(d.files["tokenizer_config.json"]);
         config["chat_template"] = d.files.extract("chat_template.jinja").mapped();
         d.files["tokenizer_config.json"] = config.dump();
       }},
      {"lfm3", patch(R"({"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1000000}}})")},
      {"lfm3",
       [](Draft& d) {
         d.tensors["model.layers.1.self_attn.g_proj.weight"] =
             d.tensors.extract("model.layers.1.self_attn.gate_proj.weight").mapped();
       }},
      {"qwen3_5", patch(R"({"layer_types": null})")},
      {"qwen3_5", [](Draft& d) { d.tensors["mtp.fc.weight"] = d.tensors[kEmbedding]; }},
      {"mamba2",
       [](Draft& d) {
         d.config = Json::parse(R"({"d_model": 64, "n_layer": 2, "vocab_size": 1017, "tie_embeddings": false,
           "ssm_cfg": {"layer": "Mamba2", "headdim": 16, "ngroups": 2, "d_state": 32}})");
         d.tensors["backbone.embedding.weight"] = d.tensors.extract("backbone.embeddings.weight").mapped();
       }},
      {"lfm2_moe", retype},
      {"lfm2_moe", shard},
      {"lfm2_moe", fuse_experts}};
  int index = 0;
  for (const auto& [family, edit] : edits) {
    Draft draft(family);
    const std::string clean = read_file(gguf(draft));
    edit(draft);
    EXPECT_TRUE(read_file(gguf(draft)) == clean) << "edit " << index;
    ++index;
  }
}

TEST_F(Sources, ExpertsQuantizeAlikeWhetherFusedApartOrStacked) {
  Draft draft("lfm2_moe");
  const auto apart = save(draft);
  fuse_experts(draft);
  const std::string expected = read_file(convert(apart, "apart.gguf", "q4_0"));
  EXPECT_TRUE(read_file(convert(save(draft), "fused.gguf", "q4_0")) == expected);
  EXPECT_TRUE(read_file(convert(convert(apart, "experts.lfm", "q4_0"), "bundled.gguf", "q4_0")) == expected);
}

TEST_F(Sources, BrokenCheckpointsAreRefusedAndLeaveNothing) {
  const std::string second = "model-00002-of-00003.safetensors";
  const std::tuple<const char*, Edit, const char*> edits[] = {
      {"lfm2", [](Draft& d) { d.files["model.safetensors"] = "version https://git-lfs.github.com/spec/v1\n"; }, "LFS"},
      {"lfm2", [&](Draft& d) { shard(d), d.files[second].pop_back(); }, "truncated"},
      {"lfm2", [&](Draft& d) { shard(d), d.files.erase(second); }, "00002-of-00003.safetensors is missing"},
      {"lfm2", [](Draft& d) { d.tensors[kMatrix].values[300] = NAN; }, "ffn_down.weight holds NaN in row 3"},
      {"lfm2", [](Draft& d) { d.tensors[kEmbedding].values.back() = -HUGE_VALF; }, "not finite"},
      {"lfm2", [](Draft& d) { d.tensors["side.weight"] = d.tensors[kMatrix]; }, "side.weight has no place"},
      {"lfm2", [](Draft& d) { d.tensors.erase(kMatrix); }, "w2.weight is missing"},
      {"lfm2", [](Draft& d) { d.tensors[kMatrix] = {{64, 96}, {}, Type::I8, std::string(6144, 1)}; }, "I8"},
      {"lfm2", [](Draft& d) { d.tensors.erase(kMatrix), d.config["quantization_config"]["quant_method"] = "awq"; },
       "awq"},
      {"lfm2", [](Draft& d) { add_token(d.files); }, "<|extra|>"},
      {"lfm2", patch(R"({"tie_word_embeddings": false})"), "head"},
      {"lfm2", patch(R"({"intermediate_size": 128})"), "intermediate_size"},
      {"lfm2", patch(R"({"conv_bias": true})"), "conv_bias"},
      {"lfm2", patch(R"({"hidden_size": "64"})"), "hidden_size"},
      {"lfm2", patch(R"({"model_type": "mamba"})"), "mamba"},
      {"lfm2", patch(R"({"rope_parameters": null, "rope": {"rope_theta": 5}})"), "rope.rope_theta"},
      {"llama", patch(R"({"rope_parameters": {"rope_type": "longrope"}})"), "longrope"},
      {"lfm2", patch(R"({"layer_types": ["conv", "sliding_attention"]})"), "sliding_attention"},
      {"lfm3", patch(R"({"auto_map": {"AutoModel": "modeling.D1Model"}})"), "D1Model"},
      {"lfm3", patch(R"({"sliding_window": 0})"), "sliding_window"},
      {"lfm3", patch(R"({"layer_types": ["conv", "full_attention", "full_attention"]})"), "a layer with a window"},
      {"lfm3", patch(R"({"rope_parameters": {"full_attention": {"factor": 2}}})"), "full_attention.factor"},
      {"lfm3", patch(R"({"rope_parameters": {"sliding_attention": null}})"), "sliding_attention.rope_theta"},
      {"qwen3_5", patch(R"({"linear_num_key_heads": 0})"), "linear_num_key_heads"},
      {"qwen3_5", patch(R"({"linear_value_head_dim": 32})"), "linear_value_head_dim gives 32"},
      {"qwen3_5", patch(R"({"rope_parameters": {"mrope_section": [4, 0, 0]}})"), "rotary sections"},
      {"mamba2", patch(R"({"time_step_limit": [0, 0.1]})"), "time_step_limit"},
      {"mamba2", patch(R"({"expand": 3})"), "expand"},
      {"lfm2_moe", patch(R"({"norm_topk_prob": false})"), "norm_topk_prob"}};
  for (const auto& entry : edits) {
    Draft draft(std::get<0>(entry));
    std::get<1>(entry)(draft);
    EXPECT_TRUE(refuses([&] { gguf(draft); }, {std::get<2>(entry)}));
  }
  Draft large("lfm2");
  large.tensors[kMatrix].values[0] = 70000;
  EXPECT_TRUE(refuses([&] { convert(save(large), "folder", "f16"); }, {kMatrix, "overflows F16"}));
  EXPECT_TRUE(std::filesystem::is_empty(out.path()));
}

TEST_F(Sources, ATiedHeadThatDiffersIsKept) {
  Draft draft("lfm2");
  (draft.tensors[kHead] = draft.tensors[kEmbedding]).values.back() = 3;
  EXPECT_TRUE(read_arrays(gguf(draft)).at("output.weight") == draft.tensors[kHead]);
  EXPECT_EQ(Json::parse(read_file(convert(save(draft), "folder") / "config.json"))["tie_word_embeddings"], false);
}

TEST_F(Sources, SettingsThatLlamaCppLacksAreFoldedIn) {
  Draft draft("lfm2_moe");
  Arrays expected = read_arrays(gguf(draft));
  for (float& value : expected.at("blk.1.ffn_down_exps.weight").values) value *= 2;
  std::ranges::fill(expected.at("blk.1.exp_probs_b.bias").values, 0);
  draft.config.update({{"routed_scaling_factor", 2}, {"use_expert_bias", false}});
  draft.tensors.erase("model.layers.1.feed_forward.expert_bias");
  EXPECT_TRUE(read_arrays(gguf(draft)) == expected);
}

TEST_F(Sources, Float8IsScaledByTensorRowOrBlock) {
  const std::pair<const char*, Shape> layouts[] = {{"_scale", {}}, {"_scale", {64, 1}}, {"_scale_inv", {2, 3}}};
  for (const auto& [suffix, shape] : layouts) {
    Draft draft("lfm2");
    draft.config["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {40, 40}}};
    draft.tensors[kMatrix] = {{64, 96}, {}, Type::F8_E4M3, std::string(6144, '\xBC')};  // -1.5
    Array& scales = draft.tensors[kMatrix + suffix] = {shape, std::vector<float>(Tensor{.shape = shape}.elements())};
    std::iota(scales.values.begin(), scales.values.end(), 2);
    const auto folder = convert(save(draft), fresh_name(), "f32");
    const std::vector<float> values = read_arrays(folder).at(kMatrix).values;
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t scale = shape.empty() ? 0 : shape[0] == 64 ? i / 96 : i / 96 / 40 * 3 + i % 96 / 40;
      ASSERT_EQ(values[i], -1.5F * scales.values[scale]) << i;
    }
    EXPECT_FALSE(Json::parse(read_file(folder / "config.json")).contains("quantization_config"));
  }
}

TEST_F(Sources, SamplingLicenceAndBaseModelReachTheGgufAndComeBack) {
  Draft draft("qwen3");
  draft.files["README.md"] = "---\r\nlicense: other\r\nlicense_name: 'lfm1.0'\r\nbase_model:\r\n- acme/base\r\n---\r\n";
  draft.files["generation_config.json"] = R"({"do_sample": true, "temperature": 0.25, "repetition_penalty": 1.125})";
  const GgufMetadata keys = open_checkpoint(convert(convert(gguf(draft), "folder"), "again.gguf")).metadata;
  EXPECT_EQ(keys.string("general.license.name"), "lfm1.0");
  EXPECT_EQ(keys.string("general.base_model.0.repo_url"), "https://huggingface.co/acme/base");
  EXPECT_EQ(keys.real("general.sampling.temp"), 0.25);
  EXPECT_EQ(keys.real("general.sampling.penalty_repeat"), 1.125);
}

StringMap adapter_files(const std::string& name, const char* config_patch = "{}") {
  const Json& entry = cases("adapters").at(name);
  Json config = entry["config"];
  config.merge_patch(Json::parse(config_patch));
  return {{"adapter_config.json", config.dump()},
          {"adapter_model.safetensors", to_safetensors(make_arrays(entry["shapes"], entry["copies"]))}};
}

TEST_F(Sources, AdaptersMergeAsInPeftWhateverHoldsTheBase) {
  ASSERT_EQ(cases("adapters").size(), 16);
  for (const auto& entry : cases("adapters").items()) {
    Draft base(entry.value()["family"]);
    adapter.clear();
    const std::string sources[] = {save(base), gguf(base)};
    base.tensors.emplace(kHead, base.tensors[kEmbedding]);
    adapter = save(adapter_files(entry.key()));
    for (const std::string& source : sources) {
      SCOPED_TRACE(entry.key() + " on " + source);
      Arrays merged = read_arrays(convert(source, fresh_name(), "f32"));
      merged.emplace(kHead, merged[kEmbedding]);
      ASSERT_EQ(merged.size(), base.tensors.size());
      for (auto& [name, array] : merged) {
        forgive_logarithm(name, base.tensors[name].values, array.values);
        const std::vector<float> probe = noise("probe", array.values.size());
        if (entry.value()["probes"].contains(name)) {
          EXPECT_NEAR(std::inner_product(probe.begin(), probe.end(), array.values.begin(), 0.0) / 128,
                      entry.value()["probes"][name].get<double>(), 1e-4)
              << name;
        } else {
          EXPECT_TRUE(array.values == base.tensors[name].values) << name;
        }
      }
    }
  }
}

TEST_F(Sources, AnAdapterTrainedOnAWrapperMergesIntoItsLanguageModel) {
  const auto base = save(Draft("qwen3_5"));
  StringMap files = adapter_files("delta_rule");
  adapter = save(files);
  const Arrays expected = read_arrays(convert(base, "plain", "f32"));
  const Json& entry = cases("adapters")["delta_rule"];
  Arrays nested;
  for (const auto& [name, array] : make_arrays(entry["shapes"], entry["copies"]))
    nested[std::string(name).insert(name.find("layers."), "language_model.")] = array;
  files["adapter_model.safetensors"] = to_safetensors(nested);
  adapter = save(files);
  EXPECT_TRUE(read_arrays(convert(base, "nested", "f32")) == expected);
}

TEST_F(Sources, AnAdaptersTokensAndTemplateReplaceTheBases) {
  Draft base("lfm2");
  const std::string sources[] = {save(base), gguf(base)};
  add_token(base.files);
  base.files["chat_template.jinja"] = "tuned";
  StringMap files = adapter_files("added_tokens"), unresized = adapter_files("all_linear");
  for (StringMap* each : {&files, &unresized}) each->insert(base.files.begin(), base.files.end());
  for (const std::string& source : sources) {
    adapter = save(files);
    for (const char* ending : {".gguf", ".lfm", ""}) {
      const Checkpoint merged = open_checkpoint(convert(source, fresh_name() + ending));
      EXPECT_EQ(describe_model(merged).settings.vocabulary, 1032);
      EXPECT_EQ(load_vocabulary(merged).tokens.back(), "<|extra|>");
      EXPECT_EQ(load_vocabulary(merged).chat_template, "tuned");
    }
    adapter = save(unresized);
    EXPECT_TRUE(refuses([&] { convert(source, "no"); }, {"1025 tokens", "save_embedding_layers"}));
  }
}

TEST_F(Sources, AdaptersThatWouldMergeWronglyAreRefusedByName) {
  const std::tuple<const char*, const char*, const char*, const char*> refused[] = {
      {"lfm2", "all_linear", R"({"init_lora_weights": "pissa"})", "init_lora_weights"},
      {"lfm2", "all_linear", R"({"peft_type": "IA3"})", "peft_type"},
      {"lfm2", "all_linear", R"({"layer_replication": [[0, 2]]})", "layer_replication"},
      {"lfm2", "all_linear", R"({"use_something_new": true})", "use_something_new"},
      {"lfm2", "all_linear", R"({"rank_pattern": {"(": 2}})", "rank_pattern"},
      {"lfm2", "all_linear", R"({"r": 8})", "has the shape"},
      {"lfm2", "added_tokens_trained_alone", R"({"trainable_token_indices": [1, 1032]})", "trainable_token_indices"},
      {"llama", "all_linear", "{}", "has no place"},
      {"qwen3", "embedding_and_head", "{}", "own_head"}};
  for (const auto& entry : refused) {
    adapter = save(adapter_files(std::get<1>(entry), std::get<2>(entry)));
    EXPECT_TRUE(refuses([&] { gguf(Draft(std::get<0>(entry))); }, {std::get<3>(entry)}));
  }
  adapter = save(StringMap{{"adapter_config.json", "{}"}, {"adapter_model.bin", ""}});
  EXPECT_TRUE(refuses([&] { gguf(Draft("lfm2")); }, {"adapter_model.safetensors"}));
}

}  // namespace
}  // namespace lfm::testing
