// PyTorch archives, names inside files, and models that are not chat models.
// tests/oracle/make_pytorch_cases.py makes the files.
#include <nlohmann/json.hpp>

#include "formats/memory_files.h"
#include "formats/pickle.h"
#include "formats/pytorch.h"
#include "formats/safetensors.h"
#include "lib/model/model.h"

#include "tests/support/program.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::data_path;
using testing::read_file;
using testing::refuses;
using testing::write_file;

std::string archive(const std::string& name) { return read_file(data_path("pytorch/" + name)); }

std::string bytes_of(const Tensor& tensor, uint64_t skip = 0) {
  std::string bytes(tensor.bytes - skip, '\0');
  tensor.source->read(tensor.offset + skip, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void read_whole(std::string content) {
  for (const Tensor& tensor : read_pytorch(memory_source("model.pt", std::move(content)))) bytes_of(tensor);
}

TEST(PyTorch, GivesEachViewTheValuesThatPyTorchDoes) {
  const std::vector<Tensor> expected = open_checkpoint(data_path("pytorch/views.safetensors")).tensors;
  for (const std::string file : {"views.pt", "training.pt", "zip64.pt"}) {
    const std::vector<Tensor> tensors = open_checkpoint(data_path("pytorch/" + file)).tensors;
    ASSERT_EQ(tensors.size(), expected.size()) << file;
    for (const Tensor& right : expected) {
      const auto found = std::ranges::find(tensors, right.name, &Tensor::name);
      ASSERT_NE(found, tensors.end()) << right.name;
      EXPECT_TRUE(found->type == right.type && found->shape == right.shape) << right.name;
      for (uint64_t skip = 0; skip < right.bytes; skip += 7)
        EXPECT_EQ(bytes_of(*found, skip), bytes_of(right, skip)) << right.name;
    }
  }
}

TEST(PyTorch, RefusesByNameWhatItCannotRead) {
  EXPECT_TRUE(refuses([] { read_whole(archive("object.pt")); }, {"model.pt", "argparse.Namespace", "Nothing was run"}));
  EXPECT_TRUE(refuses([] { read_whole(archive("expanded.pt")); }, {"expanded view"}));
  EXPECT_TRUE(refuses([] { open_checkpoint(data_path("pytorch/old.pt")); }, {"before 1.6"}));
  const std::string whole = archive("views.pt");
  EXPECT_TRUE(refuses([&] { read_whole(whole.substr(0, whole.size() / 2)); }, {"truncated"}));
  const auto changed = [&](const std::string& from, const std::string& to) {
    read_whole(std::string(whole).replace(whole.find(from), from.size(), to));
  };
  EXPECT_TRUE(refuses([&] { changed("K\x06K\x0A\x86", "K\x07K\x0A\x86"); }, {"plain", "past the end"}));
  EXPECT_TRUE(refuses([&] { changed("little", "big   "); }, {"big-endian"}));
}

TEST(PyTorch, ADamagedByteGivesTensorsOrAnError) {
  const std::string whole = archive("views.pt");
  int refused = 0;
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << at % 8));
    refused += Findings().attempt("damaged", [&] { read_whole(damaged); }) ? 0 : 1;
  }
  EXPECT_GT(refused, 500);
}

TEST(Pickle, SurvivesCirclesAndDepthAndRefusesWhatIsNotData) {
  const auto read = [](const std::string& body) {
    const Pickle pickle("\x80\x02" + body, "a.pkl", [](std::string_view) { return false; });
    return pickle.root().items.at(0) == &pickle.root();
  };
  EXPECT_TRUE(read("]q\0h\0a."s));
  EXPECT_FALSE(read("N" + std::string(300'000, '\x85') + "."));
  EXPECT_TRUE(refuses([&] { read("cbuiltins\nprint\n)R."); }, {"a.pkl", "builtins.print"}));
  EXPECT_TRUE(refuses([&] { read("(ibuiltins\nprint\n."); }, {"instruction 0x69"}));
  for (const char* body : {".", "h\x01.", "Nt.", "}(Nu.", "NNa.", "X\xFF\xFF\xFF\x7F."}) {
    EXPECT_TRUE(refuses([&] { read(body); }, {"cannot be read"})) << body;
  }
}

/// An adapter for the tiny model that trains its last norm.
void make_adapter(const fs::path& folder, const Json& config = Json::object()) {
  const std::vector<float> gains(256, 1);
  const Tensor norm = constant("base_model.model.model.embedding_norm.weight", gains);
  fs::create_directory(folder);
  write_file(folder / "adapter_model.safetensors", safetensors_header({&norm, 1}, {}) + bytes_of(norm));
  write_file(folder / "adapter_config.json", config.dump());
}

class Folders : public ::testing::Test {
 protected:
  void copy(const std::string& source) {
    fs::remove_all(dir / "m");
    fs::copy(data_path(source), dir / "m");
  }

  Json json(const std::string& arguments) {
    const testing::Printed printed = testing::run_program(dir.path(), arguments + " --json");
    EXPECT_EQ(printed.status, 0) << arguments << ": " << printed.err << printed.out;
    return Json::parse(printed.out);
  }

  void patch_config(const std::string& patch) {
    Json config = Json::parse(read_file(dir / "m/config.json"));
    config.merge_patch(Json::parse(patch));
    write_file(dir / "m/config.json", config.dump());
  }

  void expect_refused(const std::string& model, const std::string& kind) {
    for (const std::string command : {"run -p a ", "bench ", "convert -o refused.lfm ", "verify ", "check "}) {
      const testing::Printed printed = testing::run_program(dir.path(), command + model + " --json");
      EXPECT_NE(printed.status, 0) << command;
      EXPECT_NE((printed.out + printed.err).find(kind), std::string::npos) << command << printed.out << printed.err;
    }
    EXPECT_FALSE(fs::exists(dir / "refused.lfm"));
  }

  const Json expected = Json::parse(archive("expected.json"));
  testing::TempDir dir;
};

TEST_F(Folders, ASentencePieceLlamaInPyTorchShardsConvertsAndAnswersAsInTransformers) {
  copy("pytorch/llama");
  EXPECT_EQ(json("check m")["passed"], true);
  json("convert m -o m.gguf --type bf16");
  json("convert m.gguf -o back");
  for (const std::string model : {"m", "m.gguf", "back"}) {
    EXPECT_EQ(json("run --exact -n 8 -p Hello " + model)["text"], expected["llama"]["chat"]) << model;
    EXPECT_EQ(json("run --exact -n 8 -p Hello --raw " + model)["text"], expected["llama"]["raw"]) << model;
  }
  EXPECT_EQ(json("verify m.gguf --against m --tokens 64")["passed"], true);
}

TEST_F(Folders, AMistralsGgufVerifiesAndOnlyAWindowIsWarnedOf) {
  for (const int window : {8, 1 << 20}) {
    copy("pytorch/llama");
    patch_config(Json{{"model_type", "mistral"}, {"architectures", nullptr}, {"sliding_window", window}}.dump());
    EXPECT_EQ(json("check m").dump().find("window-ignored") != std::string::npos, window == 8);
    json("convert m -o m.gguf --force");
    EXPECT_EQ(json("inspect m.gguf")["cache"]["fixed_bytes"], window == 8 ? 8 * 64 * 2 : 0);
    EXPECT_EQ(json("verify m.gguf --against m --tokens 64")["passed"], true);
  }
}

// The frequencies are transformers' `inv_freq`.
TEST_F(Folders, UnusualRotaryScalingIsThatOfTransformersInEveryContainer) {
  const std::pair<const char*, std::vector<float>> cases[] = {
      {R"({"rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1000000000}})",
       {0.25F, 0.114966F, 0.0528686F, 0.0243123F}},
      {R"({"rope_parameters": {"rope_type": "yarn", "factor": 4}, "original_max_position_embeddings": 16})",
       {1, 0.287415F, 0.0528686F, 0.0243123F}},
      {R"({"rope_parameters": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 100,
                               "low_freq_factor": 2, "high_freq_factor": 5}})",
       {1, 0.459863F, 0.110672F, 0.0121562F}}};
  for (const auto& [patch, frequencies] : cases) {
    copy("pytorch/llama");
    patch_config(R"({"rope_parameters": {"rope_theta": 500}})");
    patch_config(patch);
    json("convert m -o m.gguf --force");
    json("convert m.gguf -o back --force");
    for (const char* model : {"m", "m.gguf", "back"}) {
      const std::vector<float> found = rope_frequencies(describe_model(open_checkpoint(dir / model)).settings);
      for (size_t i = 0; i < frequencies.size(); ++i) EXPECT_NEAR(found[i], frequencies[i], 1e-6) << model << patch;
    }
  }
}

TEST_F(Folders, ANullIsNotTakenForAnAbsentKeyWhereTransformersTellsThemApart) {
  copy("run/qwen3_5");
  const Json original = Json::parse(read_file(dir / "m/config.json"));
  const auto with = [&](const char* path, const Json& value) {
    Json config = original;
    config["rope_parameters"].erase("partial_rotary_factor");
    config[Json::json_pointer(path)] = value;
    write_file(dir / "m/config.json", config.dump());
    return describe_model(open_checkpoint(dir / "m")).settings;
  };
  EXPECT_EQ(with("/rope_parameters/truncate", true).rotary_size(), 4);
  EXPECT_EQ(with("/partial_rotary_factor", nullptr).rotary_size(), 16);
  EXPECT_TRUE(refuses([&] { with("/is_causal", nullptr); }, {"is_causal is null"}));
  EXPECT_TRUE(refuses([&] { with("/rope_parameters/truncate", nullptr); }, {"truncate is null"}));
  const Json crossed = {{"rope_type", "llama3"}, {"factor", 8}, {"low_freq_factor", 8}, {"high_freq_factor", 4}};
  EXPECT_TRUE(refuses([&] { with("/rope_parameters", crossed); }, {"below low_freq_factor"}));
}

TEST_F(Folders, RunAndTokenizeWarnOfATokenizersFilesThatDisagree) {
  copy("tiny-lfm2");
  write_file(dir / "m/special_tokens_map.json", R"({"eos_token": "<|pad|>"})");
  for (const char* command : {"run m -n 1 -p a", "tokenize m -p a"})
    EXPECT_NE(testing::run_program(dir.path(), command).err.find("special_tokens_map.json"), std::string::npos);
}

/// An adapter of rank 1, all ones, adds its alpha to each weight of one matrix.
class Adapted : public Folders {
 protected:
  testing::Printed merge(const std::string& options, bool with_lengths = false) {
    const std::string stem = "base_model.model.model.layers.0.self_attn.q_proj.lora_";
    const Tensor ones = constant("", std::vector<float>(32, 1));
    std::vector<Tensor> tensors(with_lengths ? 3 : 2, ones);
    std::string data;
    for (size_t i = 0; i < tensors.size(); ++i) {
      tensors[i].name = stem + std::array{"A.weight", "B.weight", "magnitude_vector"}[i];
      tensors[i].shape = std::array{Shape{1, 32}, Shape{32, 1}, Shape{32}}[i];
      data += bytes_of(ones);
    }
    copy("pytorch/llama");
    fs::create_directory(dir / "adapter");
    write_file(dir / "adapter/adapter_model.safetensors", safetensors_header(tensors, {}) + data);
    write_file(dir / "adapter/adapter_config.json", R"({"r": 1, "lora_alpha": 2, )" + options + "}");
    return testing::run_program(dir.path(), "convert m --lora adapter -o out --type f32 --force");
  }

  float added(const std::string& options) {
    EXPECT_EQ(merge(options).status, 0) << options;
    const auto first = [&](const char* name) {
      return describe_model(open_checkpoint(dir / name)).find(Role::Query, 0)->read_floats()[0];
    };
    return first("out") - first("m");
  }
};

// The sums are those of PEFT's merge.
TEST_F(Adapted, APatternIsMatchedAgainstTheNameThatIsTargeted) {
  const std::string parameter = R"("target_parameters": ["q_proj.weight"], )";
  EXPECT_NEAR(added(parameter + R"("alpha_pattern": {"q_proj.weight": 5})"), 5, 1e-5);
  EXPECT_NEAR(added(parameter + R"("alpha_pattern": {"q_proj": 5})"), 2, 1e-5);
  EXPECT_NEAR(added(R"("target_modules": ".*q_proj", "alpha_pattern": {"q_proj": 5})"), 5, 1e-5);
  EXPECT_NEAR(added(R"("target_modules": ["q_proj"], "layers_to_transform": 0)"), 2, 1e-5);
  EXPECT_NEAR(added(R"("target_modules": ["model.layers.0.self_attn.q_proj"], "layers_to_transform": [1])"), 2, 1e-5);
}

// PEFT would drop or make up tensors for each of these.
TEST_F(Adapted, AConfigThatContradictsItsTensorsIsRefused) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("target_modules": ["v_proj"])", "target_modules leaves out"},
      {R"("target_modules": "model.layers.0")", "target_modules leaves out"},
      {R"("target_modules": "all-linear", "exclude_modules": ["q_proj"])", "exclude_modules leaves out"},
      {R"("target_modules": ["q_proj"], "layers_to_transform": [1])", "layers_to_transform leaves out"},
      {R"("use_dora": true)", "use_dora is true"}};
  for (const auto& [options, cause] : cases) EXPECT_NE(merge(options).err.find(cause), std::string::npos) << options;
  EXPECT_NE(merge(R"("use_dora": false)", true).err.find("use_dora is false"), std::string::npos);
}

TEST_F(Folders, AnAdaptersTemplatesReplaceAllOfTheBases) {
  copy("tiny-lfm2");
  make_adapter(dir / "adapter");
  write_file(dir / "adapter/chat_template.jinja", "tuned");
  const std::string tool_use = "additional_chat_templates/tool_use.jinja";
  for (const char* folder : {"m", "adapter"}) {
    fs::create_directories((dir / folder / tool_use).parent_path());
    write_file(dir / folder / tool_use, folder);
  }
  json("convert m -o m.gguf");
  for (const StringMap& named : {StringMap{{"tool_use", "adapter"}}, StringMap()}) {
    for (const std::string base : {"m", "m.gguf"}) {
      json("convert --lora adapter -o tuned.gguf --force " + base);
      EXPECT_EQ(load_vocabulary(open_checkpoint(dir / "tuned.gguf")).named_templates, named) << base;
    }
    fs::remove(dir / "adapter" / tool_use);
  }
}

/// Beside the model lies a folder that its files name. It holds real files, which would be read or replaced.
class Confined : public Folders {
 protected:
  void SetUp() override {
    copy("tiny-lfm2");
    fs::copy(dir / "m", dir / "outside");
    fs::create_directory(dir / "work");
    write_file(dir / "outside/LICENSE", kSecret);
  }

  /// Converts `source` to a folder, and expects nothing of the other one in it, nor anything new beside it.
  void expect_confined(const std::string& source) {
    json("convert -o work/out --force " + source);
    EXPECT_EQ(read_file(dir / "outside/LICENSE"), kSecret);
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(dir / "work")) {
      EXPECT_EQ(*entry.path().lexically_relative(dir / "work").begin(), "out") << entry;
      EXPECT_TRUE(entry.is_directory() || read_file(entry).find(kSecret) == std::string::npos) << entry;
    }
  }

  static constexpr const char* kSecret = "not the model's";
};

TEST_F(Confined, AShardIndexNamesNothingOutsideItsFolder) {
  fs::remove(dir / "m/model.safetensors");
  const std::string whole = dir / "outside/model.safetensors";
  for (const std::string& name :
       {"../outside/model.safetensors"s, "./../outside/model.safetensors"s, whole, "/" + whole}) {
    write_file(dir / "m/model.safetensors.index.json", Json{{"weight_map", {{"a", name}}}}.dump());
    for (const char* source : {"m", "m/model.safetensors.index.json"})
      EXPECT_TRUE(refuses([&] { open_checkpoint(dir / source); }, {"outside the folder"})) << name;
  }
}

TEST_F(Confined, ABundlesAssetsAreNotWrittenUnderTheirOwnNames) {
  json("convert m -o m.lfm");
  std::vector<BundleEntry> entries = open_checkpoint(dir / "m.lfm").bundle->entries;
  std::string data;
  for (const BundleEntry& entry : entries) data += bytes_of(entry.tensor);
  for (const std::string& name : {"../escaped"s, "../../outside/LICENSE"s, (dir / "work/escaped").string(),
                                  "additional_chat_templates/../../escaped.jinja"s}) {
    entries.push_back({{std::string(kAssetPrefix) + name, Type::U8, {1}, nullptr, 0, 1},
                       1,
                       checksum_of(*memory_source("", "x"), 0, 1)});
    data += "x";
  }
  write_file(dir / "m.lfm", bundle_header({}, entries, bundle_header_room({}, entries)) + data);
  expect_confined("m.lfm");
}

TEST_F(Confined, TemplatesAndAGgufsKeysNameNoFiles) {
  Json config = Json::parse(read_file(dir / "m/tokenizer_config.json"));
  for (const char* name : {"default", "../../escaped", "../../../outside/LICENSE"})
    config["chat_template"].push_back({{"name", name}, {"template", "{{ messages[0].content }}"}});
  config["tokenizer_file"] = config["vocab_file"] = "../outside/LICENSE";
  write_file(dir / "m/tokenizer_config.json", config.dump());
  fs::remove(dir / "m/chat_template.jinja");
  expect_confined("m");
  json("convert m -o m.gguf");
  json("edit m.gguf --set general.name=../escaped --set general.license.link=outside/LICENSE");
  expect_confined("m.gguf");
  EXPECT_TRUE(load_vocabulary(open_checkpoint(dir / "work/out")).named_templates.contains("../../escaped"));
}

TEST_F(Confined, AnAdaptersBaseIsNotLookedUp) {
  make_adapter(dir / "adapter", {{"base_model_name_or_path", dir / "outside"}});
  expect_confined("m --lora adapter");
}

TEST_F(Confined, AZipMemberIsOnlyAKey) {
  // The archive's folder, which every member's name starts with, becomes one of the same length.
  std::string content = archive("views.pt");
  for (size_t at = 0; (at = content.find("views/", at)) != std::string::npos;) content.replace(at, 6, "../../");
  write_file(dir / "work/m.pt", content);
  EXPECT_TRUE(refuses([&] { open_checkpoint(dir / "work/m.pt"); }, {"not written by torch.save"}));
  EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 3);
}

TEST_F(Folders, SafetensorsWinOverPyTorchArchives) {
  copy("pytorch/llama");
  fs::copy(data_path("pytorch/views.safetensors"), dir / "m/model.safetensors");
  EXPECT_EQ(open_checkpoint(dir / "m").weight_files.at(0)->name(), dir / "m/model.safetensors");
}

TEST_F(Folders, ANanochatRunIsInspectedAtItsLastStepInEitherLayout) {
  copy("pytorch/nanochat");
  fs::copy(data_path("pytorch/views.pt"), dir / "m/model_000099.pt");
  for (const bool nested : {false, true}) {
    const Json report = json("inspect m");
    EXPECT_EQ(report["parameters"]["total"], expected["nanochat"]["parameters"]) << nested;
    EXPECT_EQ(report["parameters"]["active"], expected["nanochat"]["parameters"].get<int>() - 405 * 8);
    // Two layers cache a key and a value of 8, and two keep 3 columns of 8.
    EXPECT_EQ(report["cache"]["bytes_per_token"], 2 * 16 * 2);
    EXPECT_EQ(report["cache"]["fixed_bytes"], 2 * 24 * 2);
    EXPECT_EQ(json("tokenize m -p '<|bos|> is text here'")["ids"], expected["nanochat"]["ids"].back());
    if (nested) break;
    for (const std::string file :
         {"pytorch_model.bin/model_000650.pt", "pytorch_model.bin/meta_000650.json", "tokenizer.json/tokenizer.pkl"}) {
      const fs::path path = dir / "m" / file;
      fs::create_directories(path.parent_path());
      fs::rename(dir / "m" / path.filename(), path);
    }
  }
  EXPECT_EQ(json("tokenize m/tokenizer.json -p ''")["ids"], Json::array());
}

TEST(Nanochat, ARunInASubfolderOfARepositoryHasItsSettings) {
  std::map<std::string, SourcePtr> files;
  for (const std::string name : {"model_000650.pt", "meta_000650.json"})
    files["base/" + name] = memory_source(name, archive("nanochat/" + name));
  Findings findings;
  const Location location{.files = std::make_shared<MemoryFiles>("owner/repo", files), .file = "base/model_000650.pt"};
  EXPECT_EQ(describe_model(open_checkpoint(location, findings)).family->model_type, "slc2");
}

TEST_F(Folders, ANanochatRunAndItsConversionsChatAsThePassOverTheWholeTextDoes) {
  copy("pytorch/nanochat");
  const Json checked = json("check m");
  for (const Json& finding : checked["findings"]) EXPECT_EQ(finding["severity"], "note") << finding;
  json("convert m -o m.lfm --verify");
  json("convert m.lfm -o back");
  const std::vector<Tensor> results = open_checkpoint(data_path("pytorch/nanochat.safetensors")).tensors;
  for (const std::string model : {"m", "m.lfm", "back"}) {
    EXPECT_EQ(json("run --exact --temperature 0 --ignore-eos -n 12 --system 'Be brief.' -p Hello " + model)["ids"],
              Json(std::ranges::find(results, "greedy", &Tensor::name)->read_floats()))
        << model;
  }
  EXPECT_EQ(json("verify m.lfm --against m")["kl_mean"], 0);
  const testing::Printed refusal = testing::run_program(dir.path(), "convert m -o m.gguf");
  EXPECT_EQ(refusal.status, 2);
  EXPECT_NE(refusal.err.find("GGUF has no architecture for slc2"), std::string::npos) << refusal.err;
  EXPECT_FALSE(fs::exists(dir / "m.gguf"));
}

TEST_F(Folders, AnSlc2WithAnotherWidthMustSayWhetherItNormsItsResult) {
  copy("run/slc2_normed");
  Json meta = Json::parse(read_file(dir / "m/meta_000001.json"));
  meta["model_config"].erase("conv_output_norm");
  write_file(dir / "m/meta_000001.json", meta.dump());
  EXPECT_TRUE(
      refuses([&] { describe_model(open_checkpoint(dir / "m")); }, {"conv_output_norm is missing", "meta file"}));
}

TEST_F(Folders, NoCommandTakesAnEncoderOrADraftForAChatModel) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"architectures": ["Lfm2BidirectionalModel"]})", "bidirectional encoder"},
      {R"({"auto_map": {"AutoModel": "modeling.Lfm2BidirectionalModel"}})", "bidirectional encoder"},
      {R"({"use_bidirectional_attention": true})", "bidirectional encoder"},
      {R"({"auto_map": {"AutoModel": "modeling.D1Model"}})", "scores options"},
      {R"({"dflash_config": {"mask_token_id": 1}})", "draft"}};
  for (const auto& [patch, kind] : cases) {
    copy("tiny-lfm2");
    patch_config(patch);
    expect_refused("m", kind);
  }
  copy("tiny-lfm2");
  patch_config(R"({"auto_map": {"AutoModelForSequenceClassification": "modeling.Lfm2ForSequenceClassification"}})");
  json("convert m -o m.gguf");
  json("edit m.gguf --set lfm2.attention.causal=false --force");
  expect_refused("m.gguf", "bidirectional encoder");
}

TEST_F(Folders, ColbertHasItsProjectionCountedAndNeitherHeadNorCache) {
  copy("tiny-lfm2");
  const int64_t backbone = json("inspect m")["parameters"]["total"];
  patch_config(R"({"architectures": ["Lfm2Model"]})");
  fs::create_directory(dir / "m/1_Dense");
  write_file(
      dir / "m/1_Dense/model.safetensors",
      safetensors_header({{{"linear.weight", Type::F32, {4, 256}, nullptr, 0, 4096}}}, {}) + std::string(4096, '\0'));
  const Json report = json("inspect m");
  EXPECT_EQ(report["parameters"]["total"], backbone + 4 * 256);
  EXPECT_EQ(report["parameters"]["active"], backbone + 4 * 256 - 1024 * 256);
  EXPECT_TRUE(report["cache"]["total_bytes"].is_null());
  expect_refused("m", "embedding model");
}

}  // namespace
}  // namespace lfm
