// Images and vision towers. tests/oracle/make_vision_cases.py makes the expected values with transformers.
#include "lib/model/vision.h"

#include "formats/safetensors.h"
#include "lib/run/image_encoder.h"
#include "lib/verify/pass.h"
#include "lib/verify/verify.h"
#include "tests/support/instruction_sets.h"
#include "tests/support/program.h"
#include "tests/verify/models.h"

namespace lfm::testing {
namespace {

const fs::path kData = data_path("vision");

const std::vector<Tensor>& all_expected() {
  static const std::vector<Tensor> kTensors = read_safetensors(open_local_file(kData / "expected.safetensors")).tensors;
  return kTensors;
}

const Tensor& expected(const std::string& name) {
  const auto found = std::ranges::find(all_expected(), name, &Tensor::name);
  if (found == all_expected().end()) throw std::runtime_error("nothing is expected of " + name);
  return *found;
}

Image image_at(const fs::path& path) { return read_image(*open_local_file(path)); }

void expect_pixels(const Image& image, const Tensor& right) {
  EXPECT_EQ(Shape({image.size.height, image.size.width, 3}), right.shape) << right.name;
  EXPECT_EQ(std::string(image.values.begin(), image.values.end()), bytes_of(right)) << right.name;
}

TEST(Images, EveryKindHasThePixelsThatTransformersSees) {
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(kData / "kinds")) {
    expect_pixels(image_at(entry), expected("kinds/" + entry.path().filename().string()));
    ++count;
  }
  EXPECT_EQ(count, 19);
}

TEST(Images, DamagedAndHugeOnesAreRefused) {
  const auto refused = [](const std::string& content, std::string_view cause) {
    return refuses([&] { read_image(*memory_source("photo", content)); }, {"photo", cause});
  };
  const std::string png = read_file(kData / "small.png");
  std::string jpeg = read_file(kData / "wide.jpg");
  EXPECT_TRUE(refused("", "neither a JPEG nor a PNG"));
  EXPECT_TRUE(refused("GIF89a", "neither a JPEG nor a PNG"));
  EXPECT_TRUE(refused(png.substr(0, png.size() / 2), "PNG cannot be decoded"));
  EXPECT_TRUE(refused(jpeg.substr(0, jpeg.size() / 2), "JPEG cannot be decoded"));
  EXPECT_TRUE(refused(jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60"), "60000 x 60000 pixels"));
  ThreadPool pool(1);
  const Image strip = Image::blank("strip", {200000, 1});
  EXPECT_TRUE(refuses([&] { cut_crops(strip, choose_tiling(strip.size, {}), {}, pool); }, {"strip", "too thin"}));
}

TEST(Images, EachFilterGivesTorchvisionsLevels) {
  ThreadPool pool(2);
  for (const Filter filter : {Filter::Lanczos, Filter::Bilinear, Filter::Bicubic}) {
    for (const Extent size : {Extent{8, 31}, {37, 5}}) {
      expect_pixels(resize(image_at(kData / "small.png"), size, filter, pool),
                    expected(fmt::format("resized/{}/{}", static_cast<int>(filter), size.width)));
    }
  }
}

TEST(Images, TilingIsTheProcessors) {
  const std::vector<float> values = expected("tilings").read_floats();
  const std::vector<int64_t> rows(values.begin(), values.end());
  for (size_t i = 0; i < rows.size(); i += 6) {
    const Tiling tiling = choose_tiling({rows[i], rows[i + 1]}, {});
    EXPECT_EQ(Shape({std::max<int64_t>(tiling.grid.width, 1), std::max<int64_t>(tiling.grid.height, 1),
                     tiling.whole->width, tiling.whole->height}),
              Shape(&rows[i + 2], &rows[i + 2] + 4))
        << rows[i] << " x " << rows[i + 1];
  }
}

Vision vision_of(const fs::path& path) {
  const Checked checked = check_model(locate(path));
  checked.findings().throw_first_error();
  return *checked.model->vision;
}

double embedding_error(const Vision& vision, const std::string& model, Precision precision = Precision::Exact) {
  ThreadPool pool(2);
  const std::vector<float> right = expected(model + "/embeddings").read_floats(),
                           found =
                               ImageEncoder(vision, precision, pool).encode(image_at(kData / "small.png")).crops.at(0);
  if (found.size() != right.size()) throw std::runtime_error("the number of rows differs");
  return relative_distance(right, found);
}

using Tower = OnEachInstructionSet;
INSTANTIATE_TEST_SUITE_P(All, Tower, Tower::all(), Tower::name);

TEST_P(Tower, GivesTransformersEmbeddings) {
  const TempDir dir;
  for (const std::string model : {"plain", "normed"}) {
    EXPECT_LT(embedding_error(vision_of(kData / model), model), 1e-5) << model;
    EXPECT_LT(embedding_error(vision_of(kData / model), model, Precision::Standard), 2e-3) << model;
    for (const std::string type : {"bf16", "f16", "q8_0"}) {
      const Vision vision = vision_of(convert_to(kData / model, dir / fmt::format("{}-{}.gguf", model, type), type));
      EXPECT_LT(embedding_error(vision, model, Precision::Fast), type == "q8_0" ? 0.06 : 0.03) << model << type;
    }
  }
}

TEST(TowerControls, EachMechanismMatters) {
  const std::function<void(Vision&)> faults[] = {
      [](Vision& vision) { vision.settings.projector_norm = false; },
      [](Vision& vision) { vision.settings.image.filter = Filter::Bilinear; },
      [](Vision& vision) { vision.settings.epsilon = 1e-6F; },
      [](Vision& vision) { vision.settings.heads = 1; },
      [](Vision& vision) { vision.planar = true; },
  };
  for (const auto& fault : faults) {
    Vision vision = vision_of(kData / "normed");
    fault(vision);
    EXPECT_GT(embedding_error(vision, "normed"), 1e-4) << &fault - faults;
  }
}

class Sighted : public ::testing::Test {
 protected:
  void SetUp() override { fs::copy(kData, dir.path(), fs::copy_options::recursive); }

  Printed run(const std::string& arguments) const { return run_program(dir.path(), arguments); }
  Json json(const std::string& arguments) const {
    const Printed printed = run(arguments + " --json");
    if (printed.out.empty()) throw std::runtime_error(printed.err);
    return Json::parse(printed.out);
  }

  void expect_refusal(const std::string& arguments, const std::string& cause) const {
    const Printed printed = run(arguments);
    EXPECT_EQ(printed.status, 2) << arguments;
    EXPECT_NE(printed.err.find(cause), std::string::npos) << printed.err;
  }

  void expect_transformers_answers(const std::string& file, const std::string& model) const {
    constexpr std::pair<const char*, const char*> kCases[] = {
        {"small", "--image small.png -p 'What is it?'"},
        {"tiled", "--image wide.jpg -p 'What is it?'"},
        {"two", "--image wide.jpg --image small.png -p 'Is <image> like <image>?'"}};
    for (const auto& [name, prompt] : kCases) {
      const std::string stem = fmt::format("{}/{}/", model, name);
      SCOPED_TRACE(fmt::format("{} {}", file, name));
      const Json result = json(fmt::format("run {} {} -n 6 --ignore-eos --exact --logits out --force", file, prompt));
      EXPECT_EQ(result["prompt_tokens"], expected(stem + "ids").elements());
      EXPECT_EQ(result["ids"].get<std::vector<float>>(), expected(stem + "greedy").read_floats());
      std::vector<float> right = expected(stem + "logits").read_floats(), found(right.size());
      const std::string bytes = read_file(dir / "out");
      std::memcpy(found.data(), bytes.data() + bytes.size() - 4 * found.size(), 4 * found.size());
      EXPECT_LT(relative_distance(right, found), 2e-5);
    }
  }

  std::string findings(const std::string& arguments) const {
    std::string ids;
    const Json report = json("check " + arguments);
    for (const Json& finding : report["findings"]) ids += finding["id"].get<std::string>() + " ";
    return ids;
  }

  TempDir dir;
};

TEST_F(Sighted, EveryContainerGivesTransformersLogits) {
  for (const std::string model : {"plain", "normed"}) {
    std::string source = model;
    expect_transformers_answers(source, model);
    for (const char* next : {"{}-a.lfm", "{}-b.gguf", "{}-c", "{}-d.gguf", "{}-e.lfm"}) {
      const std::string output = fmt::format(fmt::runtime(next), model);
      ASSERT_EQ(run(fmt::format("convert {} -o {}", source, output)).status, 0) << output;
      EXPECT_EQ(findings(output), "") << output;
      expect_transformers_answers(source = output, model);
    }
  }
}

TEST_F(Sighted, AFolderKeepsEveryTensorAndConfig) {
  ASSERT_EQ(run("convert normed -o copy").status, 0);
  EXPECT_EQ(run("diff normed copy --values").status, 0);
  for (const char* name : {"config.json", "processor_config.json", "preprocessor_config.json"})
    EXPECT_EQ(read_file(dir / "copy" / name), read_file(dir / "normed" / name)) << name;
}

TEST_F(Sighted, AChatKeepsItsImageInTheCache) {
  write_file(dir / "turns", "What is it?\nAnd now?\n/clear\nWhat is it?\n");
  std::istringstream out(
      run("run plain --image wide.jpg --chat -n 6 --exact --ignore-eos --repetition-penalty 1.0001 --json < turns")
          .out);
  Json first, second, third;
  out >> first >> second >> third;
  EXPECT_EQ(first["ids"].get<std::vector<float>>(), expected("plain/tiled/greedy").read_floats());
  EXPECT_GT(second["reused_tokens"], first["image_tokens"]);
  EXPECT_EQ(third["ids"], first["ids"]);
}

TEST_F(Sighted, TheMmprojIsPlannedAndGuardedLikeAnyOutput) {
  const Json planned = json("convert plain -o m.gguf --type q4_0 --dry-run")["outputs"];
  ASSERT_EQ(planned.size(), 2);
  EXPECT_EQ(planned[1]["path"], "mmproj-m.gguf");
  EXPECT_EQ(planned[1]["type"], "q8_0");
  write_file(dir / "mmproj-m.gguf", "mine");
  expect_refusal("convert plain -o m.gguf --type q4_0", "mmproj-m.gguf: the output already exists");
  EXPECT_FALSE(fs::exists(dir / "m.gguf"));
  EXPECT_EQ(json("convert plain -o m.gguf --type q4_0 --force")["outputs"], planned);
  EXPECT_EQ(planned[1]["bytes"], fs::file_size(dir / "mmproj-m.gguf"));

  const Gguf file(dir / "mmproj-m.gguf");
  EXPECT_EQ(file.tensor("v.patch_embd.weight").shape, Shape({32, 3, 4, 4}));
  EXPECT_EQ(file.tensor("v.patch_embd.weight").type, Type::F32);
  EXPECT_EQ(file.tensor("v.blk.1.ffn_up.weight").type, Type::Q8_0);
  EXPECT_EQ(file.tensor("v.blk.1.ffn_down.weight").type, Type::F16);

  fs::rename(dir / "m.gguf", dir / "m-Q4_0.gguf");
  expect_refusal("convert m-Q4_0.gguf -o m.gguf --force", "would replace the input");
  expect_refusal("run m-Q4_0.gguf --image small.png -p x --logits mmproj-m.gguf --force", "would replace the input");
  expect_refusal("run m-Q4_0.gguf --image small.png -p x --logits small.png --force", "would replace the image");
  EXPECT_EQ(json("convert plain -o p.gguf --part 1/2 --dry-run")["outputs"][1]["path"], "mmproj-p.gguf");
  EXPECT_EQ(json("convert plain -o p.gguf --part 2/2 --dry-run")["outputs"].size(), 1);
  write_file(dir / "r.ini", "[recipe]\nname = r\ndefault = q4_0\n[types]\nvision = f16\n");
  EXPECT_EQ(json("convert plain -o r.gguf --recipe r.ini --dry-run")["outputs"][1]["type"], "f16");
}

TEST_F(Sighted, OnlyAnMmprojWithAMatchingNameIsTakenUnasked) {
  ASSERT_EQ(run("convert plain -o One-1.6B-Q8_0.gguf").status, 0);
  const std::string command = "run One-1.6B-Q8_0.gguf --image small.png -p x -n 1";
  fs::rename(dir / "mmproj-One-1.6B-Q8_0.gguf", dir / "One-1.6B.mmproj-f16.gguf");
  EXPECT_EQ(run(command).status, 0);
  fs::rename(dir / "One-1.6B.mmproj-f16.gguf", dir / "mmproj-F16.gguf");
  EXPECT_EQ(run(command).status, 0);
  ASSERT_EQ(run("convert normed -o One-3B-Q8_0.gguf").status, 0);
  expect_refusal(command, "--mmproj");
  EXPECT_EQ(run(command + " --mmproj mmproj-F16.gguf").status, 0);
  expect_refusal(command + " --mmproj One-3B-Q8_0.gguf", "not an mmproj file");
  expect_refusal("verify mmproj-F16.gguf", "holds no language model");
  convert_to(kTiny, dir / "wider.gguf", "q8_0");
  expect_refusal("run wider.gguf --image small.png -p x --mmproj mmproj-F16.gguf", "rows of 32 values");
  expect_refusal(fmt::format("run '{}' --image small.png -p x", kTiny.string()), "no vision tower");
  expect_refusal("run plain --image small.png -p '<image><image>'", "2 <image> for 1 --image");
  expect_refusal("run plain --image absent.png -p x", "absent.png");
}

TEST_F(Sighted, NoOtherModelsTowerIsTakenUp) {
  const auto logits_of = [&](const std::string& model) {
    EXPECT_EQ(run("run --image small.png -p x -n 0 --logits out --force " + model).status, 0);
    return read_file(dir / "out");
  };
  ASSERT_EQ(run("convert plain -o model.gguf").status, 0);
  ASSERT_EQ(run("convert normed -o MODEL.gguf").status, 0);
  for (const std::string name : {"model.gguf", "MODEL.gguf"})
    EXPECT_TRUE(logits_of(name) == logits_of(fmt::format("{0} --mmproj mmproj-{0}", name))) << name;
  expect_refusal(fmt::format("convert '{}' -o model.gguf --force", kTiny.string()), "would pass for the vision tower");
  fs::rename(dir / "MODEL.gguf", dir / "other.gguf");
  fs::remove(dir / "model.gguf");
  expect_refusal("run other.gguf --image small.png -p x", "--mmproj");
}

TEST_F(Sighted, ALaterTurnMaySpellTheImagesMark) {
  const Printed printed =
      run_program(dir.path(), "run plain --image small.png --chat -n 2", "printf 'Hi\\nAn <image> tag\\n' |");
  EXPECT_EQ(printed.status, 0) << printed.err;
}

TEST_F(Sighted, ASavedReferenceDoesNotVouchForATower) {
  ASSERT_EQ(run("convert plain -o m.gguf").status, 0);
  ASSERT_EQ(run("verify m.gguf --tokens 64 --against plain --save-reference saved").status, 0);
  for (const char* warning : {"holds no vision tower", "the file does not"}) {
    const Json stage = json("verify m.gguf --against saved")["stages"][6];
    EXPECT_EQ(stage["status"], "skipped");
    EXPECT_NE(stage["warnings"].dump().find(warning), std::string::npos) << stage;
    fs::remove(dir / "mmproj-m.gguf");
  }
}

TEST_F(Sighted, ADamagedTowerStopsEverythingButText) {
  ASSERT_EQ(run("convert plain -o m.gguf").status, 0);
  const Json answer = json("run plain -p x -n 4 --exact --ignore-eos")["ids"];
  const auto expect_text_alone = [&](const std::string& model, const std::string& cause) {
    SCOPED_TRACE(model);
    for (const std::string command : {"tokenize -p x ", "bench -p 4 -n 1 "}) EXPECT_EQ(run(command + model).status, 0);
    for (const std::string command : {"check ", "verify "}) EXPECT_EQ(run(command + model).status, 1) << command;
    expect_refusal("convert -o out.lfm " + model, cause);
    expect_refusal("run --image small.png -p x " + model, cause);
    EXPECT_EQ(json("run -p x -n 4 --exact --ignore-eos " + model)["ids"], answer);
  };
  fs::resize_file(dir / "mmproj-m.gguf", 2000);
  expect_text_alone("m.gguf", "truncated");
  fs::copy(dir / "plain", dir / "deeper");
  edit_json(dir / "deeper/config.json", [](Json& config) { config["vision_config"]["num_hidden_layers"] = 3; });
  expect_text_alone("deeper", "is missing");
  write_file(dir / "plain/processor_config.json", "{");
  expect_text_alone("plain", "processor_config.json");
  EXPECT_NE(run("run plain -p x -n 1").err.find("the vision tower cannot be used"), std::string::npos);
}

TEST_F(Sighted, ASettingOfTheProcessorIsNeverIgnoredSilently) {
  const std::tuple<const char*, const char*, Json, const char*> places[] = {
      {"plain/processor_config.json", "/max_tiles", 6, ""},
      {"plain/processor_config.json", "/image_mean", 0.5, ""},
      {"plain/processor_config.json", "/video_processor/max_tiles", 4, ""},
      {"normed/processor_config.json", "/image_processor", nullptr, ""},
      {"plain/processor_config.json", "/max_tiles", 4, "conflicting-keys "},
      {"plain/processor_config.json", "/image_processor/tiling/use_thumbnail", false, "conflicting-keys "},
      {"plain/preprocessor_config.json", "/resample", 3, "conflicting-keys "},
      {"plain/config.json", "/do_image_splitting", false, "conflicting-keys "},
      {"plain/processor_config.json", "", {{"max_tiles", 4}}, "no-image-processor misplaced-key "},
      {"plain/processor_config.json", "/image_processor", {{"images_kwargs", {{"tile_size", 32}}}}, "misplaced-key "},
      {"normed/preprocessor_config.json", "", {{"image_processor", {{"max_tiles", 4}}}}, "misplaced-key "}};
  write_file(dir / "plain/preprocessor_config.json", "{}");
  for (const auto& place : places) {
    const fs::path path = dir / std::get<0>(place);
    const std::string before = read_file(path);
    edit_json(path, [&](Json& config) { config[Json::json_pointer(std::get<1>(place))] = std::get<2>(place); });
    EXPECT_EQ(findings(path.parent_path()), std::get<3>(place)) << std::get<1>(place) << std::get<2>(place);
    write_file(path, before);
  }
  ASSERT_EQ(run("convert plain -o m.gguf").status, 0);
  ASSERT_EQ(run(R"(edit mmproj-m.gguf --set 'lfmtool.vision.tiling={"max_tile": 4, "max_tiles": 6}')").status, 0);
  EXPECT_EQ(findings("mmproj-m.gguf"), "unknown-key ");
}

TEST_F(Sighted, DiffLeavesOutNeitherTheTowerNorItsProcessor) {
  ASSERT_EQ(run("convert plain -o m.gguf").status, 0);
  EXPECT_NE(json("diff plain m.gguf")["notes"].dump().find("are not compared"), std::string::npos);

  // Under the other names that checkpoints use, and with one value changed.
  fs::copy(dir / "plain", dir / "other");
  std::vector<Tensor> tensors = open_checkpoint(dir / "plain").tensors;
  std::string data;
  for (Tensor& tensor : tensors) {
    data += bytes_of(tensor);
    if (tensor.name.ends_with("post_layernorm.bias")) data.back() ^= 1;
    const std::string_view level = "vision_model.", tower = "vision_tower.";
    if (const size_t at = tensor.name.find(level); at != std::string::npos) {
      tensor.name.erase(at, level.size());
    } else if (const size_t start = tensor.name.find(tower); start != std::string::npos) {
      tensor.name.insert(start + tower.size(), level);
    }
  }
  write_file(dir / "other/model.safetensors", safetensors_header(tensors, {}) + data);
  EXPECT_EQ(run("diff plain other").status, 0);
  const Printed values = run("diff plain other --values");
  EXPECT_EQ(values.status, 1);
  EXPECT_NE(values.out.find("post_layernorm.bias"), std::string::npos) << values.out;

  edit_json(dir / "other/processor_config.json", [](Json& config) { config["image_processor"]["max_tiles"] = 4; });
  EXPECT_NE(run("diff plain other").out.find("max_tiles: 6 -> 4"), std::string::npos);
}

TEST_F(Sighted, CheckFindsWhatDisagrees) {
  const std::tuple<const char*, const char*, Json, const char*> faults[] = {
      {"plain/config.json", "/projector_use_layernorm", true, "projector-layernorm "},
      {"normed/config.json", "/projector_use_layernorm", false, "projector-layernorm "},
      {"plain/config.json", "/projector_bias", false, "unknown-tensor "},
      {"plain/config.json", "/vision_config/intermediate_size", 48, "shape-mismatch "},
      {"plain/config.json", "/vision_config/num_hidden_layers", 3, "missing-tensor "},
      {"plain/config.json", "/vision_config/hidden_act", "relu", "settings "},
      {"plain/config.json", "/vision_feature_layer", -2, "feature-layer "},
      {"plain/config.json", "/vision_config/use_rope", true, "unknown-key "},
      {"plain/config.json", "/rope_scaling", {{"rope_type", "yarn"}, {"factor", 4}}, "misplaced-key "},
      {"plain/config.json", "/head_dim", 64, "misplaced-key "},
      {"plain/config.json", "/rope_theta", 5000, "conflicting-keys "},
      {"plain/config.json", "/hidden_size", 32, ""},
      {"plain/config.json", "/image_token_id", 5, "image-token "},
      {"plain/processor_config.json", "/image_processor/resample", 0, "settings "},
      {"plain/processor_config.json", "/image_processor/encoder_patch_size", 8, "settings "},
      {"plain/processor_config.json", "/image_processor/tile_size", 36, "settings "},
      {"plain/processor_config.json", "/image_processor/max_tiles", 11, "image-markers "},
      {"plain/processor_config.json", "/use_image_special_tokens", false, "image-markers "},
      {"normed/preprocessor_config.json", "/image_std/1", 0, "settings "},
      {"plain/processor_config.json", "", Json::object(), "no-image-processor "}};
  for (const auto& fault : faults) {
    const fs::path path = dir / std::get<0>(fault);
    const std::string before = read_file(path);
    edit_json(path, [&](Json& config) { config[Json::json_pointer(std::get<1>(fault))] = std::get<2>(fault); });
    EXPECT_EQ(findings(path.parent_path()), std::get<3>(fault)) << std::get<1>(fault);
    write_file(path, before);
  }
  edit_json(dir / "plain/config.json", [](Json& config) {
    config["vision_feature_layer"] = -2;
    config["vision_config"]["num_hidden_layers"] = 3;
  });
  EXPECT_LT(embedding_error(vision_of(dir / "plain"), "plain"), 1e-5);

  ASSERT_EQ(run("convert plain -o m.gguf").status, 0);
  EXPECT_EQ(findings("mmproj-m.gguf --values"), "");
  Gguf file(dir / "mmproj-m.gguf");
  file.change("mm.1.bias", [](std::vector<float>& values) { values[3] = NAN; });
  file.save(dir / "mmproj-m.gguf");
  EXPECT_EQ(findings("m.gguf --values"), "not-finite ");
  expect_refusal("run m.gguf --image small.png -p x", "not finite");
  file.remove("v.post_ln.bias");
  file.save(dir / "mmproj-m.gguf");
  EXPECT_EQ(findings("m.gguf"), "missing-tensor ");
  EXPECT_EQ(findings("mmproj-m.gguf"), "missing-tensor ");
}

TEST_F(Sighted, VerifyPassesSoundTowersAndFailsPlantedFaults) {
  const auto vision_stage = [&](const std::string& arguments) {
    const Json report = json("verify --tokens 64 " + arguments);
    EXPECT_EQ(report["passed"], report["stages"][6]["status"] != "failed") << report["stages"];
    return report["stages"][6];
  };
  for (const std::string model : {"plain", "normed"}) {
    for (const std::string output : {".gguf --type q4_0", ".lfm --type q8_0", "-half --type f16"}) {
      ASSERT_EQ(run(fmt::format("convert {0} -o {0}{1}", model, output)).status, 0);
      const std::string file = model + output.substr(0, output.find(' '));
      EXPECT_EQ(vision_stage(fmt::format("{} --against {}", file, model))["status"], "passed") << file;
    }
  }
  EXPECT_EQ(vision_stage("plain.lfm")["status"], "passed");
  const Json verified = json("convert plain -o v.gguf --type q8_0 --verify")["verifications"];
  ASSERT_EQ(verified.size(), 1);
  EXPECT_GT(verified[0]["image_embedding_error"], 0);

  const std::pair<std::function<void(Gguf&)>, const char*> faults[] = {
      {[](Gguf& file) { std::swap(file.bytes["v.blk.1.attn_q.weight"], file.bytes["v.blk.1.attn_k.weight"]); },
       "attn_q.weight is off"},
      {[](Gguf& file) { file.change("v.patch_embd.weight", [](auto& values) { std::swap(values[0], values[16]); }); },
       "patch_embd"},
      {[](Gguf& file) { file.change("mm.2.bias", [](auto& values) { values[0] += 1; }); }, "embeddings are off"},
      {[](Gguf& file) {
         for (const char* name : {"mm.input_norm.weight", "mm.input_norm.bias"}) file.remove(name);
       },
       "projector_use_layernorm"},
      {[](Gguf& file) { file.metadata.set("clip.vision.image_resize_algo", std::string("bilinear")); }, "resample"},
      {[](Gguf& file) { file.metadata.set("clip.vision.attention.head_count", uint32_t{7}); }, "num_attention_heads"}};
  for (const auto& [plant, cause] : faults) {
    Gguf file(dir / "mmproj-normed.gguf");
    plant(file);
    file.save(dir / "bad.gguf");
    const Json stage = vision_stage("normed.gguf --mmproj bad.gguf --against normed");
    EXPECT_NE(stage["failures"].dump().find(cause), std::string::npos) << stage;
  }

  Gguf theirs(dir / "mmproj-normed.gguf");  // As llama.cpp's converter writes it.
  for (const char* key : {"clip.vision.image_resize_algo", "lfmtool.vision.tiling"}) theirs.metadata.erase(key);
  theirs.save(dir / "mmproj-normed.gguf");
  const Json stage = vision_stage("normed.gguf --against normed");
  EXPECT_EQ(stage["status"], "passed");
  EXPECT_NE(stage["warnings"].dump().find("resample"), std::string::npos);
  fs::remove(dir / "mmproj-normed.gguf");
  EXPECT_EQ(vision_stage("normed.gguf --against normed")["status"], "skipped");
}

}  // namespace
}  // namespace lfm::testing
