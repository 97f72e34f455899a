// Encoders and drafts, which are converted but never run, and SLC2, which is run but has no GGUF.
#include <fmt/core.h>

#include "tests/convert/models.h"
#include "tests/support/program.h"

namespace lfm::testing {
namespace {

Draft encoder(const std::string& name) {
  Draft draft(name, "encoders");
  for (const auto& file : cases("encoders")[name]["files"].items()) draft.files[file.key()] = file.value().dump();
  if (draft.files.contains("1_Dense/config.json"))
    draft.files["1_Dense/model.safetensors"] = to_safetensors(make_arrays({{"linear.weight", {32, 64}}}));
  return draft;
}

class Unrun : public Converting {
 protected:
  static std::string quote(const std::filesystem::path& path) { return " '" + path.string() + "'"; }

  /// Returns all that the program prints.
  std::string expect_status(int status, const std::string& arguments) {
    const Printed printed = run_program(out.path(), arguments);
    EXPECT_EQ(printed.status, status) << arguments << "\n" << printed.out << printed.err;
    return printed.out + printed.err;
  }

  void expect_says(int status, const std::string& arguments, const std::string& words) {
    const std::string printed = expect_status(status, arguments);
    EXPECT_NE(printed.find(words), std::string::npos) << printed;
  }
};

TEST_F(Unrun, EachGivesTheTensorsAndKeysOfLlamaCppsConverterAndIsNeverRun) {
  for (const auto& entry : cases("encoders").items()) {
    SCOPED_TRACE(entry.key());
    const std::string source = quote(save(encoder(entry.key())));
    expect_status(0, "convert -o m.gguf --type bf16 --force" + source);
    expect_like_llama_cpp(out / "m.gguf", entry.value());
    const Checkpoint file = open_checkpoint(out / "m.gguf");
    for (const char* key : {"lfm2.attention.causal", "lfm2.pooling_type", "lfm2.embedding_length_out"})
      EXPECT_EQ(file.metadata.find(key) != nullptr, entry.value()["keys"].contains(key)) << key;
    expect_status(0, "convert m.gguf -o q.gguf --type q4_k_m --verify --force");
    expect_says(0, "verify q.gguf --against" + source, "it was not run");
    expect_says(2, "verify q.gguf", "Add --against");
    for (const std::string& model : {source, std::string(" q.gguf")}) {
      for (const char* command : {"run -p a", "bench"}) expect_says(2, command + model, "cannot generate text");
      expect_says(1, "check" + model, "cannot generate text");
      expect_says(2, "convert -o m.lfm" + model, "GGUF only");
      expect_says(2, "convert -o c.gguf --type q4_0 --calibrate" + model, "calibration cannot run it");
    }
  }
}

TEST_F(Unrun, AMaskedLanguageModelGivesTheFileOfItsEncoder) {
  Draft draft = encoder("encoder");
  draft.config["architectures"] = {"Lfm2BidirectionalForMaskedLM"};
  for (const auto& [name, array] : std::exchange(draft.tensors, {})) draft.tensors["lfm2." + name] = array;
  draft.tensors["lm_head.weight"] = draft.tensors.at("lfm2.embed_tokens.weight");
  expect_like_llama_cpp(gguf(draft), cases("encoders")["encoder"]);
}

TEST_F(Unrun, RefusesWhatAGgufCannotState) {
  const std::tuple<const char*, const char*, const char*, const char*> faults[] = {
      {"embedder", "1_Pooling/config.json", R"({"pooling_mode_max_tokens": true})", "none of those"},
      {"embedder", "1_Pooling/config.json", R"({"pooling_mode": "mean", "pooling_mode_cls_token": true})",
       "none of those"},
      {"embedder", "modules.json", R"([{"path": "2_LayerNorm", "type": "LayerNorm"}])", "2_LayerNorm"},
      {"embedder", "modules.json", R"([{"path": "1_Dense", "type": "Dense"}])", "1_Dense are missing"},
      {"embedder", "modules.json", R"([{"path": "../x", "type": "Pooling"}])", "not a folder beside"},
      {"colbert", "1_Dense/config.json", R"({"activation_function": "torch.nn.Tanh"})", "activation"}};
  for (const auto& [name, file, content, words] : faults) {
    Draft draft = encoder(name);
    draft.files[file] = content;
    expect_says(2, "convert -o m.gguf" + quote(save(draft)), words);
  }
  Draft draft = encoder("causal embedder");
  draft.config["is_causal"] = false;
  expect_says(2, "convert -o m.gguf" + quote(save(draft)), "Bidirectional classes only");
}

TEST_F(Unrun, VerifyFindsEachLostSettingAndAChangedTensor) {
  const std::tuple<const char*, const char*, const char*> faults[] = {
      {"embedder", "--remove lfm2.attention.causal", "both directions"},
      {"embedder", "--set lfm2.pooling_type=1", "pooling type"},
      {"encoder", "--remove lfm2.attention.causal", "purpose"},
      {"draft", "--set dflash.block_size=8", "block size"},
      {"draft", "--set tokenizer.ggml.mask_token_id=4", "mask token"}};
  for (const auto& [name, edit, words] : faults) {
    const std::string file = quote(gguf(encoder(name)));
    expect_status(0, "edit --force" + file + " " + edit);
    expect_says(1, "verify" + file + " --against" + quote(save(encoder(name))), words);
  }
  expect_says(1, "diff" + quote(save(encoder("embedder"))) + quote(gguf(encoder("mean embedder"))), "pooling_type");
  Draft other = encoder("colbert");
  other.files["1_Dense/model.safetensors"] =
      to_safetensors(make_arrays({{"linear.weight", {32, 64}}}, {{"linear.weight", "other"}}));
  expect_says(1, "verify" + quote(gguf(encoder("colbert"))) + " --against" + quote(save(other)),
              "dense_2.weight is off");
}

TEST_F(Unrun, LiquidsDraftTakesItsTargetsTokenizerAndHasItsPairsMovedApart) {
  Draft draft = encoder("draft");
  draft.files.clear();
  draft.config.update({{"architectures", {"Lfm2DSparkDraftModel"}}, {"rope_is_neox_style", false}});
  for (auto& [name, array] : draft.tensors) {
    if (!name.contains("attn.q_") && !name.contains("attn.k_")) continue;
    const std::vector<float> halves = array.values;
    const int64_t length = std::ssize(halves) / array.shape[0];
    for (int64_t row = 0; row < array.shape[0]; ++row)
      std::copy_n(&halves[(row / 32 * 32 + row % 2 * 16 + row % 32 / 2) * length], length, &array.values[row * length]);
  }
  const std::string source = quote(save(draft)), command = "convert -o m.gguf --type bf16 --verify" + source;
  const std::filesystem::path target = gguf(Draft("lfm2"));
  expect_says(2, command, "Add --target");
  expect_says(2, command + " --target" + quote(data_path("tiny-lfm2")), "hidden_size gives 256");
  expect_says(2, "convert" + source + " --force --target" + quote(target) + " -o" + quote(target),
              "would replace the input");
  expect_status(0, command + " --target" + quote(target));
  const std::string headed = quote(gguf(Draft("qwen3_moe")));
  expect_status(1, "verify" + headed + " --against" + source);
  expect_status(1, "verify m.gguf --against" + headed);
  expect_like_llama_cpp(out / "m.gguf", cases("encoders")["draft"]);
  EXPECT_TRUE(load_vocabulary(open_checkpoint(out / "m.gguf")) == load_vocabulary(open_checkpoint(target)));
  expect_says(0, "inspect" + source, "this is a draft");
  const Json report = Json::parse(expect_status(0, "verify m.gguf --json --quiet --against" + source));
  std::string statuses;
  for (const Json& stage : report["stages"]) statuses += stage["status"].get<std::string>() + " ";
  EXPECT_EQ(statuses, "passed passed passed passed skipped skipped ");
}

TEST_F(Converting, CalibrationBringsAnSlc2CloserToItsSource) {
  Draft draft("lfm2");
  draft.config = {{"model_type", "slc2"}, {"vocab_size", 1024}, {"n_embd", 64},
                  {"n_layer", 2},         {"n_head", 2},        {"intermediate_size", 256}};
  Json shapes = {{"transformer.wte.weight", {1024, 64}}, {"lm_head.weight", {1024, 64}}};
  const auto add = [&](int layer, std::initializer_list<const char*> names, const Shape& shape) {
    for (const char* name : names) shapes[fmt::format("transformer.h.{}.{}.weight", layer, name)] = shape;
  };
  add(0, {"attn.x_proj", "attn.B_proj", "attn.c_proj"}, {64, 64});
  add(0, {"attn.alpha_proj"}, {2, 64});
  add(0, {"attn.A_proj"}, {32, 64});
  add(0, {"attn.conv1d"}, {64, 1, 3});
  add(1, {"attn.c_q", "attn.c_k", "attn.c_v", "attn.c_proj"}, {64, 64});
  for (const int layer : {0, 1}) {
    add(layer, {"mlp.c_fc"}, {256, 64});
    add(layer, {"mlp.c_proj"}, {64, 256});
  }
  draft.tensors = make_arrays(shapes);
  const auto source = save(draft);
  options.verify = true;
  const auto divergence = [&] {
    convert(source, fresh_name() + ".lfm", "q4_0");
    EXPECT_FALSE(result.rejected);
    return result.verifications.at(0).divergence.value().kl_mean;
  };
  const double plain = divergence();
  options.calibration.emplace().most_tokens = 2048;
  EXPECT_LT(divergence(), 0.9 * plain);
}

}  // namespace
}  // namespace lfm::testing
