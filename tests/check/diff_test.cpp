#include "lib/check/diff.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "lib/model/forms.h"
#include "lib/model/gguf_settings.h"
#include "lib/model/views.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using Assets = std::map<std::string, std::string>;

/// `base`, with these files in place of its own.
Checkpoint with_assets(Checkpoint base, const Assets& assets) {
  base.asset = [assets, others = base.asset](const std::string& name) -> std::optional<std::string> {
    if (assets.contains(name)) return assets.at(name);
    return others ? others(name) : std::nullopt;
  };
  return base;
}

Checkpoint bare(std::vector<Tensor> tensors, const Assets& assets = {}) {
  return with_assets({.tensors = std::move(tensors)}, assets);
}

Checkpoint tiny() { return open_checkpoint(testing::data_path("tiny-lfm2")); }

TEST(DiffKeys, TellsMovesFromOtherChanges) {
  const Json a = parse_json_object(R"({"rope_theta": 1000000, "rope_scaling": {"factor": 2}, "torch_dtype": "bfloat16",
      "gone": 1, "size": 2, "same": 1e3, "limit": NaN})",
                                   "a");
  const Json b = parse_json_object(R"({"rope_parameters": {"rope_theta": 1e6, "factor": 4}, "dtype": "bfloat16",
      "new": [1], "size": 3, "same": 1000, "limit": NaN})",
                                   "b");
  const std::vector<KeyChange> expected = {
      {Change::Removed, "gone", "", "1", ""},
      {Change::Added, "new", "", "", "[1]"},
      {Change::Moved, "rope_scaling.factor", "rope_parameters.factor", "2", "4"},
      {Change::Moved, "rope_theta", "rope_parameters.rope_theta", "1000000", "1000000"},
      {Change::Changed, "size", "", "2", "3"},
      {Change::Moved, "torch_dtype", "dtype", "\"bfloat16\"", "\"bfloat16\""}};
  EXPECT_EQ(diff_keys(a, b), expected);
}

TEST(Diff, FindsNothingBetweenAModelAndItself) {
  const Difference difference = diff_models(tiny(), tiny(), {.values = true});
  EXPECT_FALSE(difference.any());
  EXPECT_EQ(difference.values_compared, std::ssize(tiny().tensors));
  EXPECT_TRUE(difference.notes.empty());
}

TEST(Diff, ListsTensorsAndMeasuresValues) {
  const Checkpoint a = bare({constant("gone", {1}), constant("longer", {1}), constant("moved", {3, 4}),
                             constant("broken", {1}), constant("same", {NAN, 2})});
  const Checkpoint b = bare({constant("new", {1}), constant("longer", {1, 2}), constant("moved", {3, 5}),
                             constant("broken", {NAN}), constant("same", {NAN, 2})});
  EXPECT_TRUE(diff_models(a, b).values.empty());
  const Difference difference = diff_models(a, b, {.values = true});
  ASSERT_EQ(difference.tensors.size(), 3);
  EXPECT_EQ(difference.tensors[0].change, Change::Removed);
  EXPECT_EQ(difference.tensors[1].after, "F32 [2]");
  EXPECT_EQ(difference.tensors[2].change, Change::Added);
  ASSERT_EQ(difference.values.size(), 2);
  EXPECT_EQ(difference.values[0].name, "broken");
  EXPECT_EQ(difference.values[0].relative_error, std::nullopt);
  EXPECT_DOUBLE_EQ(difference.values[1].relative_error.value(), 0.2);
  EXPECT_EQ(difference.values[1].max_error, 1);
}

TEST(Diff, ComparesTokenizersAndTemplates) {
  const Checkpoint a = with_assets(tiny(), {{"chat_template.jinja", "one\ntwo"}});
  Json tokenizer = json_asset(a, "tokenizer.json");
  std::swap(tokenizer["model"]["merges"][3], tokenizer["model"]["merges"][4]);
  const Difference difference =
      diff_models(a, with_assets(a, {{"tokenizer.json", tokenizer.dump()}, {"chat_template.jinja", "one\ntoo"}}));
  ASSERT_EQ(difference.tokenizer.size(), 1);
  EXPECT_TRUE(difference.tokenizer[0].starts_with("merges: 2 changed, first at 3")) << difference.tokenizer[0];
  ASSERT_EQ(difference.chat_template.size(), 1);
  EXPECT_NE(difference.chat_template[0].find("line 2"), std::string::npos);

  const Difference unread = diff_models(bare({}, {{"tokenizer.model", "a"}}), bare({}, {{"tokenizer.model", "b"}}));
  EXPECT_EQ(unread.tokenizer, std::vector<std::string>{"tokenizer.model differs"});
}

TEST(Diff, MatchesTensorsAcrossFormats) {
  const Checkpoint source = tiny();
  const Model model = in_gguf_form(describe_model(source));
  Checkpoint gguf = bare({});
  gguf.container = Container::Gguf;
  write_gguf_settings(model, gguf.metadata);
  write_vocabulary(load_vocabulary(source), model.settings.vocabulary, "lfm2", gguf.metadata);
  for (const Weight& weight : model.weights) gguf.tensors.push_back(weight.tensor);
  EXPECT_FALSE(diff_models(source, gguf, {.values = true}).any());

  gguf.metadata.set("lfm2.rope.freq_base", 123.0F);
  Tensor& changed = *std::ranges::find(gguf.tensors, "blk.1.attn_q.weight", &Tensor::name);
  changed = transform(changed, [](int64_t, std::span<float> values) {
    for (float& value : values) value *= 1.5F;
  });
  const Difference difference = diff_models(source, gguf, {.values = true});
  EXPECT_FALSE(difference.keys.empty());
  for (const KeyChange& change : difference.keys) EXPECT_TRUE(change.key.ends_with("rope_theta")) << change.key;
  ASSERT_EQ(difference.values.size(), 1);
  EXPECT_EQ(difference.values[0].name, "model.layers.1.self_attn.q_proj.weight");
  EXPECT_NEAR(difference.values[0].relative_error.value(), 0.5, 1e-6);
}

}  // namespace
}  // namespace lfm
