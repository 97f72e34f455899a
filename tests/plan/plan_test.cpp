// Recipes, and the presets against llama-quantize's choices.
#include "lib/plan/plan.h"

#include <map>
#include <nlohmann/json.hpp>

#include "lib/model/config.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using testing::refuses;

const Json& cases() {
  static const Json kCases = Json::parse(testing::read_file(testing::data_path("convert/presets.json")));
  return kCases;
}

/// A BF16 model with shapes and no values.
Model hollow(const Json& config) {
  Model model;
  Findings findings;
  read_config(config, "config.json", Purpose::Text, model, findings);
  findings.throw_first_error();
  const auto add = [&](Role role, int layer) {
    Tensor tensor{"", Type::BF16, shape_of(role, model.settings), memory_source("hollow", "")};
    tensor.bytes = 2 * tensor.elements();
    model.weights.push_back({role, layer, tensor});
  };
  add(Role::Embedding, kNoLayer);
  if (!model.settings.tied_head) add(Role::Head, kNoLayer);
  add(Role::FinalNorm, kNoLayer);
  for (int layer = 0; layer < model.settings.layer_count; ++layer) {
    for (const Role role : roles_of(model.settings.layers[layer], model.settings)) add(role, layer);
  }
  return model;
}

std::map<std::string, Encoding> encodings(const Model& model, const Recipe& recipe) {
  std::map<std::string, Encoding> result;
  for (const PlannedTensor& tensor : make_plan(model, recipe, Container::Gguf).tensors)
    result[tensor.source.tensor.name] = tensor.encoding;
  return result;
}

Model hybrid() { return hollow(cases()["hybrid"]["config"]); }

TEST(Presets, ChooseAsLlamaQuantizeDoes) {
  ASSERT_EQ(cases().size(), 9);
  for (const auto& entry : cases().items()) {
    const Model model = hollow(entry.value()["config"]);
    for (const auto& expected : entry.value()["types"].items()) {
      std::string letters;
      for (const auto& tensor : encodings(model, preset(expected.key())))
        letters += static_cast<char>('A' + *info(tensor.second.type).ggml_id);
      EXPECT_EQ(letters, expected.value().get<std::string>()) << entry.key() << " " << expected.key();
    }
  }
}

TEST(Presets, GiveThePublishedSizeOfTheLargeLfm) {
  Json config = Json::parse(R"({"model_type": "lfm2_moe", "vocab_size": 128000, "hidden_size": 2048,
    "intermediate_size": 11776, "moe_intermediate_size": 1536, "num_hidden_layers": 40, "num_experts": 64})");
  for (int layer = 0; layer < 40; ++layer) config["layer_types"].push_back(layer % 4 == 2 ? "full_attention" : "conv");
  const Plan plan = make_plan(hollow(config), preset("Q4_K_M"), Container::Gguf);
  EXPECT_EQ(plan.tensors.size(), 428);
  EXPECT_EQ(plan.parameters(), 23'971'587'712);
  EXPECT_EQ(plan.tensor_bytes(), 14'518'008'320);
}

TEST(Presets, GiveThePublishedSizeOfLfm3) {
  const Model model = hollow(Json{{"model_type", "lfm3"}});  // transformers' defaults are those of the 1.7B.
  const Plan plan = make_plan(model, preset("source"), Container::Bundle);
  EXPECT_EQ(plan.tensors.size(), 286);
  EXPECT_EQ(plan.parameters(), 1'728'801'536);
}

TEST(Presets, OnDeviceModesSpareTheEmbeddingAndAttention) {
  auto types = encodings(hybrid(), preset("int4lin"));
  EXPECT_EQ(types["blk.0.ffn_up.weight"], (Encoding{Type::Q4_0, 7}));
  EXPECT_EQ(types["blk.0.shortconv.in_proj.weight"], (Encoding{Type::Q4_0, 7}));
  EXPECT_EQ(types["blk.1.attn_output.weight"].type, Type::BF16);
  EXPECT_EQ(types["token_embd.weight"].type, Type::BF16);
  EXPECT_EQ(types.at("blk.0.shortconv.conv.weight").type, Type::F32);
  EXPECT_FALSE(types.contains("output.weight"));
  types = encodings(hybrid(), preset("int8hu"));
  EXPECT_EQ(types["output.weight"], Encoding{Type::Q8_0});
  EXPECT_EQ(types["token_embd.weight"].type, Type::BF16);
}

TEST(Recipes, TheLastRuleThatAppliesWins) {
  const Recipe recipe = parse_recipe(
      "\xEF\xBB\xBF[recipe]\r\nbase = Q4_K_S ; a comment\r\n[types]\r\nconv = q8_0\r\n"
      "shortconv.out_proj = q6_k if layers 0, 4-6\r\nmodel.layers.1?.*.w1.weight = f16\r\n"
      "attn_q, attn_k = iq4_xs if first 2 and layer_count >= 17\r\nexperts = q2_k\r\n",
      "dir/mine.ini");
  auto types = encodings(hybrid(), recipe);
  EXPECT_EQ(recipe.name, "mine");
  const std::pair<std::string, Type> expected[] = {{"2.shortconv.out_proj", Type::Q8_0},
                                                   {"6.shortconv.out_proj", Type::Q6_K},
                                                   {"6.shortconv.in_proj", Type::Q8_0},
                                                   {"12.ffn_gate", Type::F16},
                                                   {"1.ffn_gate", Type::Q4_K},
                                                   {"3.attn_k", Type::IQ4_XS},
                                                   {"5.attn_k", Type::Q4_K},
                                                   {"1.attn_v", Type::Q5_K}};
  for (const auto& [name, type] : expected) EXPECT_EQ(types["blk." + name + ".weight"].type, type) << name;
}

TEST(Recipes, AnOptionWinsOverTheBaseWhereverItStands) {
  for (const std::string lines : {"own_head = false\nbase = int8hu", "base = int8hu\nown_head = false"})
    EXPECT_FALSE(parse_recipe("[recipe]\n" + lines, "r.ini").own_head) << lines;
}

TEST(Recipes, SlipsAreRefusedByName) {
  const std::pair<std::string, const char*> slips[] = {{"ffn_dwon = q8_0", "ffn_dwon"},
                                                       {"attn_norm = q8_0", "attn_norm"},
                                                       {"ffn = q4_k_m", "q4_k_m"},
                                                       {"ffn = mxfp4", "mxfp4"},
                                                       {"ffn = q4_0/8", "divisor"},
                                                       {"ffn = q8_0 if", "condition"},
                                                       {"ffn = q8_0 if layers 5-2", "backwards"},
                                                       {"ffn = q8_0 if first 1/0", "condition"},
                                                       {"ffn q8_0", "INI"},
                                                       {"= q8_0", "selector"},
                                                       {"a %invalid_line%", "the line 'a %invalid_line%'"},
                                                       {"[other]\nffn = q8_0", "neither"}};
  for (const auto& slip : slips) {
    const std::string text = "[recipe]\ndefault = q4_0\n[types]\n" + slip.first;
    EXPECT_TRUE(refuses([&] { encodings(hybrid(), parse_recipe(text, "r.ini")); }, {"r.ini", slip.second}));
  }
  EXPECT_TRUE(refuses([] { parse_recipe("", "r.ini"); }, {"neither a base"}));
  EXPECT_TRUE(refuses([] { parse_recipe("[recipe]\nbase = q4", "r.ini"); }, {"r.ini", "q4 is not a preset"}));
  EXPECT_TRUE(refuses([] { preset("q4"); }, {"q4_k_m"}));
  EXPECT_TRUE(refuses([] { make_plan(hybrid(), preset("q8_0"), Container::Safetensors); }, {"folder cannot hold"}));
}

}  // namespace
}  // namespace lfm
