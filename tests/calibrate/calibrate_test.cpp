// Calibration of whole models, as a user meets it.
#include <set>
#include <sstream>

#include "lib/calibrate/layer.h"
#include "lib/calibrate/text.h"
#include "lib/model/rescale.h"
#include "lib/verify/probes.h"
#include "lib/verify/verify.h"
#include "tests/run/cases.h"
#include "tests/support/program.h"
#include "tests/verify/models.h"

namespace lfm::testing {
namespace {

Model open_model(const fs::path& path) { return describe_model(open_checkpoint(path.string())); }

Verification verified(const fs::path& file, const fs::path& source = kTiny) {
  const Checkpoint checkpoint = open_checkpoint(source.string());
  return Verifier(checkpoint, describe_model(checkpoint), {.tokens = 512, .threads = 1}).verify(locate(file.string()));
}

/// Infinite for a file that fails.
double kl_of(const fs::path& file, const fs::path& source = kTiny) {
  const Verification result = verified(file, source);
  EXPECT_TRUE(result.passed()) << result.first_failed()->failures.front();
  return result.passed() ? result.divergence.value().kl_mean : HUGE_VAL;
}

class Calibrating : public ::testing::Test {
 protected:
  Printed attempt(const std::string& arguments, const fs::path& source = kTiny) {
    return run_program(dir.path(), fmt::format("convert '{}' --threads 1 {}", source.string(), arguments));
  }

  Json run(const std::string& arguments, const fs::path& source = kTiny) {
    const Printed printed = attempt(arguments + " --json", source);
    EXPECT_EQ(printed.status, 0) << printed.err;
    return Json::parse(printed.out);
  }

  Json calibrate(const std::string& arguments, const fs::path& source = kTiny) {
    return run(arguments + " --calibrate --calibration-tokens 4096", source);
  }

  TempDir dir;
};

TEST(Rescaling, LeavesTransformersLogitsInEveryFamily) {
  for (const char* name : kModels) {
    Case plain(name);
    std::mt19937 random(1);
    std::vector<Rescaling> rescalings;
    for (const Junction& junction : junctions_of(plain.model)) {
      rescalings.push_back({junction, std::vector<float>(junction.channels)});
      for (float& factor : rescalings.back().factors) factor = 0.2F + static_cast<float>(random() % 100) / 20;
    }
    const Model scaled = with_calibration(plain.model, write_calibration(plain.model, rescalings));
    const auto gains = [](const Model& model) {
      return model.find(model.settings.weightless_norms ? Role::Value : Role::MixerNorm, 1)->read_floats();
    };
    EXPECT_GT(difference(gains(scaled), gains(plain.model)), 0.4) << name;
    EXPECT_LT(difference(gains(with_calibration(scaled, "")), gains(plain.model)), 1e-6) << name;
    const Program program = lower(scaled);
    Session session(program, Precision::Exact, plain.pool);
    EXPECT_LT(difference(all_logits(session, plain.ids), plain.logits), 1e-4) << name;
  }
}

TEST(Rescaling, ReadsTheRecordAsTheManualDefinesIt) {
  const Model model = open_model(kTiny);
  const std::string line = "blk.1.attn_v.weight gmaA/" + std::string(123, 'g') + "\r\n";
  const std::vector<Rescaling> read = read_calibration(model, "lfmtool calibration 1\r\n" + line);
  ASSERT_EQ(read.size(), 1U);
  EXPECT_LT(difference(std::span(read[0].factors).first(5), std::vector{1.0F, 2.0F, 0.5F, 0.024803F, 35.9188F}), 1e-5);
  EXPECT_TRUE(refuses([&] { read_calibration(model, "lfmtool calibration 12\n"); }, {"unknown version"}));
  for (const std::string& bad : {line + line, line.substr(0, 40), std::string("blk.9.attn_v.weight g")})
    EXPECT_TRUE(refuses([&] { read_calibration(model, "lfmtool calibration 1\n" + bad); }, {"does not fit"}));
}

TEST(BuiltInText, SharesNoRunOfSixWordsWithWhatVerifyScores) {
  const auto runs = [](const std::string& text) {
    std::istringstream stream(text);
    const std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
    std::set<std::vector<std::string>> found;
    for (auto word = words.begin(); words.end() - word >= 6; ++word) found.emplace(word, word + 6);
    return found;
  };
  const std::string text = built_in_calibration_text(load_vocabulary(open_checkpoint(kTiny.string())));
  EXPECT_NE(text.find("<|im_start|>user\nWas Napoleon really short?<|im_end|>"), std::string::npos);
  std::string scored(built_in_text());
  for (const ChatMessage& message : built_in_chat()) scored += "\n" + message.content;
  const auto calibrated = runs(text);
  for (const std::vector<std::string>& run : runs(scored)) EXPECT_FALSE(calibrated.contains(run)) << run[0] << run[1];
}

TEST_F(Calibrating, HalvesTheDivergenceOfAnLfm2AtTheSameSize) {
  calibrate("-o c.gguf --type q4_k_m,q2_k");
  run("-o p.gguf --type q4_k_m,q2_k");
  for (const std::string type : {"Q4_K_M", "Q2_K"}) {
    const fs::path ours = dir / ("c-" + type + ".gguf"), plain = dir / ("p-" + type + ".gguf");
    EXPECT_LE(fs::file_size(ours), fs::file_size(plain));
    EXPECT_LT(kl_of(ours), 0.5 * kl_of(plain));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 4);
}

TEST_F(Calibrating, AMixtureGainsAndReportsItsCoverageEvenWithAnUnusedExpert) {
  Gguf source(convert_to(make_mixture(dir / "mixture"), dir / "f32.gguf", "f32"));
  source.change("blk.3.exp_probs_b.bias", [](std::vector<float>& bias) { bias[1] = -10; });
  source.save(dir / "source.gguf");
  const Json experts = calibrate("-o c.lfm --type q3_k_m", dir / "source.gguf")["calibration"]["experts"];
  EXPECT_EQ(experts["count"], 8);
  EXPECT_EQ(experts["unseen"], 1);
  run("-o p.lfm --type q3_k_m", dir / "source.gguf");
  EXPECT_LT(kl_of(dir / "c.lfm", dir / "source.gguf"), 0.7 * kl_of(dir / "p.lfm", dir / "source.gguf"));
  // This one has a scale on its experts, which a GGUF must fold in.
  calibrate("-o c.gguf --type q8_0 --keep-types", dir / "mixture");
  EXPECT_LT(kl_of(dir / "c.gguf", dir / "mixture"), 0.002);
}

TEST_F(Calibrating, VerifyStillFindsPlantedFaults) {
  calibrate("-o c.gguf --type q3_k_m");
  const std::function<void(Gguf&)> faults[] = {
      [](Gguf& file) { file.metadata.erase(kCalibrationKey); },
      [](Gguf& file) {
        std::string record = file.metadata.string(kCalibrationKey).value();
        record[record.size() - 2] = 'A';
        file.metadata.set(kCalibrationKey, record);
      },
      [](Gguf& file) { file.change("blk.1.ffn_norm.weight", [](auto& values) { values[5] *= 1.05F; }); },
      [](Gguf& file) { file.change("blk.0.shortconv.conv.weight", [](auto& taps) { std::swap(taps[0], taps[2]); }); },
      [](Gguf& file) { file.change("blk.2.ffn_up.weight", [](auto& values) { std::ranges::reverse(values); }); },
      [](Gguf& file) {
        file.change("blk.2.ffn_down.weight", [](auto& values) { std::fill_n(values.begin() + 512, 256, 0.0F); });
      }};
  for (const auto& plant : faults) {
    Gguf file(dir / "c.gguf");
    plant(file);
    const Verification result = verified(file.save(dir / "broken.gguf"));
    EXPECT_EQ(result.tensors.status(), Status::Failed) << &plant - faults;
  }
}

TEST_F(Calibrating, TheRecordFollowsTheWeightsIntoOtherContainersAndBarsAnAdapter) {
  calibrate("-o c.gguf --type q5_k_m --keep-types --verify");
  run("-o c.lfm", dir / "c.gguf");
  run("-o folder", dir / "c.lfm");
  EXPECT_EQ(open_model(dir / "folder").calibration, open_model(dir / "c.gguf").calibration);
  EXPECT_TRUE(verified(dir / "c.lfm").passed());
  EXPECT_TRUE(verified(dir / "c.gguf", dir / "folder").passed());
  fs::create_directory(dir / "adapter");
  write_file(dir / "adapter/adapter_config.json", "{}");
  EXPECT_NE(attempt("-o m.gguf --lora adapter", dir / "c.gguf").err.find("it is calibrated"), std::string::npos);
}

TEST_F(Calibrating, ASizeIsMetAndItsSavedRecipeGivesTheSameFile) {
  const Json first = calibrate("-o a.gguf --size 1.5MB --save-recipe mix.ini --tensors");
  EXPECT_LE(fs::file_size(dir / "a.gguf"), 1'500'000U);
  EXPECT_GE(fs::file_size(dir / "a.gguf"), 1'470'000U);
  calibrate("-o b.gguf --recipe mix.ini");
  EXPECT_TRUE(read_file(dir / "a.gguf") == read_file(dir / "b.gguf"));
}

TEST_F(Calibrating, ATextGivesTheSameFileHoweverItWasSaved) {
  std::string clean, windows = "\xEF\xBB\xBF";
  for (int i = 0; i < 40; ++i) {
    clean += fmt::format("Line {} is about the café.\n", i * i);
    windows += fmt::format("Line {} is about the café.\r\n", i * i);
  }
  write_file(dir / "clean.txt", clean);
  write_file(dir / "windows.txt", windows);
  run("-o a.gguf --type q4_0 --calibrate --calibration-text clean.txt");
  run("-o b.gguf --type q4_0 --calibrate --calibration-text windows.txt");
  EXPECT_TRUE(read_file(dir / "a.gguf") == read_file(dir / "b.gguf"));
}

/// llama-imatrix made the stored files from the stored text, in windows of 512 tokens.
TEST_F(Calibrating, ImatrixFilesAgreeWithLlamaCppsAndWeighTheColumns) {
  const Model model = open_model(kTiny);
  const auto read = [&](const fs::path& path) { return read_imatrix(open_local_file(path), model); };
  const fs::path stored = data_path("calibrate/imatrix.gguf");
  run(fmt::format("-o c.gguf --type q8_0 --keep-types --calibrate --calibration-text '{}' --save-imatrix ours.gguf",
                  data_path("calibrate/text.txt").string()));
  const Activities theirs = read(stored), older = read(data_path("calibrate/imatrix.dat")),
                   ours = read(dir / "ours.gguf");
  ASSERT_EQ(theirs.size(), 24U);
  EXPECT_TRUE(ours.contains({kNoLayer, Role::Embedding}));
  for (const auto& [key, activity] : theirs) {
    EXPECT_LT(difference(ours.at(key).mean(0), activity.mean(0)), 0.03) << key.first;
    EXPECT_LT(difference(older.at(key).mean(0), activity.mean(0)), 1e-5) << key.first;
  }
  run("-o plain.gguf --type q3_k_s");
  run(fmt::format("-o weighed.gguf --type q3_k_s --imatrix '{}'", stored.string()));
  const auto weighed_error = [&](const char* file) {
    const std::vector<float> right = model.find(Role::Down, 2)->read_floats(),
                             weights = theirs.at({2, Role::Down}).mean(0),
                             found = open_model(dir / file).find(Role::Down, 2)->read_floats();
    double sum = 0;
    for (size_t i = 0; i < right.size(); ++i) sum += weights[i % weights.size()] * std::pow(found[i] - right[i], 2);
    return sum;
  };
  EXPECT_LT(weighed_error("weighed.gguf"), 0.9 * weighed_error("plain.gguf"));
  const Model other = open_model(data_path("run/llama"));
  EXPECT_TRUE(refuses([&] { read_imatrix(open_local_file(stored), other); }, {"imatrix.gguf", "values for"}));
}

TEST_F(Calibrating, ASavedFileNeverReplacesTheSourceOrAnOutput) {
  fs::copy(kTiny, dir / "model");
  for (const std::string option : {"--save-recipe", "--save-imatrix"}) {
    const Printed printed =
        attempt("-o x.gguf --type q4_0 --calibrate --force " + option + " model/model.safetensors", dir / "model");
    EXPECT_NE(printed.err.find("would replace the input"), std::string::npos) << printed.err;
  }
  EXPECT_TRUE(read_file(dir / "model/model.safetensors") == read_file(kTiny / "model.safetensors"));
  write_file(dir / "mix.ini", "[recipe]\nname = mix\ndefault = q4_0\n");
  for (const std::string arguments :
       {"--type q4_0,q2_k --save-imatrix x-Q2_K.gguf", "--recipe mix.ini --save-imatrix mix.ini"}) {
    const Printed printed = attempt("-o x.gguf --calibrate --force " + arguments);
    EXPECT_NE(printed.err.find("two options name this file"), std::string::npos) << printed.err;
  }
}

TEST_F(Calibrating, StopsCleanlyWhereverItIsInterrupted) {
  const Checkpoint source = open_checkpoint(kTiny.string());
  const ConvertOptions options{.output = dir / "c.gguf",
                               .recipes = {preset("q4_0")},
                               .threads = 1,
                               .calibration = CalibrationOptions{.most_tokens = 64}};
  for (const std::string_view wanted : {"surveying", "calibrating"}) {
    for (const int ticks : {1, 2, 3, 4, 8}) {
      int seen = 0;
      const Progress interrupt = [&](std::string_view stage, uint64_t /*done*/, uint64_t /*total*/) {
        if (stage == wanted && ++seen == ticks) throw Cancelled();
      };
      EXPECT_THROW(convert(source, describe_model(source), options, interrupt), Cancelled);
    }
  }
  EXPECT_TRUE(fs::is_empty(dir.path()));
}

TEST_F(Calibrating, WhatCannotWorkIsRefusedBeforeAnyFileIsWritten) {
  write_file(dir / "short.txt", "Too short.");
  write_file(dir / "latin.txt", "caf\xE9 au lait");
  const std::pair<const char*, const char*> cases[] = {
      {"--calibrate", "nothing to calibrate"},
      {"--calibrate --type f16", "nothing to calibrate"},
      {"--size 100kB", "the smallest types take"},
      {"--size 2MB --keep-types", "the types are fixed"},
      {"--type q4_0 --save-recipe r.ini", "Add --calibrate"},
      {"--type q4_0 --calibrate --part 1/2", "--part"},
      {"--type q4_0 --calibrate --save-recipe short.txt", "already exists"},
      {"--type q4_0 --calibrate --save-imatrix ./x.gguf --force", "two options name this file"},
      {"--type q4_0 --calibration-text short.txt", "short.txt: "},
      {"--type q4_0 --calibration-text latin.txt", "byte 3 is not UTF-8"},
      {"--type q4_0 --imatrix short.txt", "this is no imatrix"}};
  for (const auto& [arguments, phrase] : cases) {
    const Printed printed = attempt(std::string("-o x.gguf ") + arguments);
    EXPECT_EQ(printed.status, 2) << arguments;
    EXPECT_NE(printed.err.find(phrase), std::string::npos) << printed.err;
    EXPECT_FALSE(fs::exists(dir / "x.gguf"));
  }
}

}  // namespace
}  // namespace lfm::testing
