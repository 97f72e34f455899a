// What a conversion writes, and what it leaves behind when it is stopped.
#include <fmt/core.h>
#include <sys/wait.h>

#include <cmath>
#include <csignal>
#include <set>

#include "lib/check/check.h"
#include "lib/convert/importance.h"
#include "lib/verify/verify.h"
#include "tests/convert/models.h"
#include "tests/hub/test_hub.h"
#include "tests/support/program.h"

namespace lfm::testing {
namespace {

namespace fs = std::filesystem;

class Outputs : public Converting {
 protected:
  int64_t entries() const { return std::distance(fs::directory_iterator(out.path()), {}); }

  /// Runs the program in `out`, after the shell commands `before`. Returns its exit status.
  int run(const std::string& arguments, const std::string& before = "") {
    const testing::Printed ran = testing::run_program(out.path(), "convert " + arguments, before);
    printed = ran.out;
    errors = ran.err;
    return ran.status;
  }

  /// Calls `action` once three quarters of the weights are converted.
  void near_the_end(const std::function<void()>& action) {
    progress = [action](std::string_view, uint64_t done, uint64_t total) {
      if (4 * done > 3 * total) action();
    };
  }

  const std::string tiny = data_path("tiny-lfm2");
  std::string printed, errors;
};

TEST_F(Outputs, SeveralTypesFromOneReadEqualSeparateRunsOnOneThread) {
  options.threads = 5;
  convert(tiny, "m.gguf", "q4_k_m,iq4_xs,q8_0,int8hu");
  options.threads = 1;
  for (const std::string type : {"Q4_K_M", "IQ4_XS", "Q8_0", "INT8HU"})
    EXPECT_TRUE(read_file(out / ("m-" + type + ".gguf")) == read_file(convert(tiny, "{type}.gguf", type))) << type;
}

TEST_F(Outputs, ATensorOfTheWantedTypeIsCopied) {
  const fs::path first = convert(tiny, "a.gguf", "q4_k_m");
  EXPECT_TRUE(read_file(convert(first, "b.gguf", "q4_k_m")) == read_file(first));
  EXPECT_EQ(run("a.gguf -o c.gguf --type q4_k_m"), 0);
  EXPECT_EQ(errors, "");
  EXPECT_EQ(run("a.gguf -o d.gguf --type q4_0"), 0);
  EXPECT_NE(errors.find("lost twice"), std::string::npos);
}

TEST_F(Outputs, ADryRunGivesTheExactSizesAndWritesNothing) {
  for (const std::string name : {"m.gguf", "m.lfm"}) {
    const std::string arguments = fmt::format("'{}' -o {} --type Q5_K_M --json", tiny, name);
    ASSERT_EQ(run(arguments + " --dry-run"), 0) << errors;
    const Json planned = Json::parse(printed)["outputs"];
    EXPECT_EQ(entries(), 0);
    ASSERT_EQ(run(arguments), 0) << errors;
    EXPECT_EQ(Json::parse(printed)["outputs"], planned);
    EXPECT_EQ(planned[0]["bytes"], fs::file_size(out / name));
    fs::remove(out / name);
  }
}

TEST_F(Outputs, PartsWrittenAloneEqualThoseOfOneRun) {
  const Arrays whole = read_arrays(convert(tiny, "whole.gguf", "q8_0"));
  options.packaging.split_size = 700'000;
  EXPECT_TRUE(read_arrays(convert(tiny, "split.gguf", "q8_0")) == whole);
  const std::vector<Artifact> parts = result.artifacts;
  ASSERT_GT(parts.size(), 3);
  for (int i = 0; i < std::ssize(parts); ++i) {
    options.packaging = {.part = SplitPart{i + 1, static_cast<int>(parts.size())}};
    EXPECT_LE(fs::file_size(parts[i].path), 700'000);
    EXPECT_TRUE(read_file(convert(tiny, "alone.gguf", "q8_0")) == read_file(parts[i].path)) << i;
    EXPECT_EQ(result.artifacts.size(), 1);
  }
  options.packaging.part = {1, 999};
  EXPECT_TRUE(refuses([&] { convert(tiny, "x.gguf"); }, {"not 999"}));
}

TEST_F(Outputs, ACompressedBundleReturnsTheSourceBitForBit) {
  options.packaging.compress = true;
  const fs::path bundle = convert(tiny, "m.lfm");
  EXPECT_LT(fs::file_size(bundle), 0.72 * result.artifacts[0].bytes());
  options.threads = 3;
  EXPECT_TRUE(read_file(convert(tiny, "n.lfm")) == read_file(bundle));
  options = {};
  EXPECT_TRUE(read_arrays(convert(bundle, "back")) == read_arrays(tiny));
  for (const char* name : {"config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json"})
    EXPECT_EQ(read_file(out / "back" / name), read_file(fs::path(tiny) / name));
}

TEST_F(Outputs, ADamagedBundleIsNotConverted) {
  for (const bool compress : {false, true}) {
    options.packaging.compress = compress;
    std::string content = read_file(convert(tiny, fresh_name() + ".lfm"));
    content[content.size() / 2] ^= 1;
    write_file(in / "m.lfm", content);
    options = {};
    EXPECT_TRUE(refuses([&] { convert(in / "m.lfm", "m.gguf"); }, {"damaged"}));
  }
}

TEST_F(Outputs, TheFrozenBundlesHoldTheirModel) {
  const Draft draft("lfm2");
  for (const char* name : {"v1.lfm", "v1-compressed.lfm"}) {
    const Arrays arrays = read_arrays(convert(data_path("convert") / name, fresh_name(), "f32"));
    ASSERT_EQ(arrays.size(), draft.tensors.size());
    for (const auto& [tensor, array] : arrays) {
      const auto close = [](float a, float b) { return std::abs(a - b) < 0.002; };
      EXPECT_TRUE(std::ranges::equal(array.values,
                                     std::span(draft.tensors.at(tensor).values).first(array.values.size()), close))
          << tensor;
    }
  }
}

TEST_F(Outputs, NothingIsReplacedWithoutForceAndNeverTheInput) {
  const fs::path source = save(Draft("lfm2")), file = convert(source, "m.gguf");
  EXPECT_TRUE(refuses([&] { convert(source, "m.gguf"); }, {"--force"}));
  options.replace = true;
  fs::create_symlink(file, out / "link.gguf");
  EXPECT_TRUE(refuses([&] { convert(file, "link.gguf"); }, {"replace the input"}));
  EXPECT_TRUE(refuses([&] { convert(source, source.string() + "/"); }, {"replace the input"}));
  convert(source, "folder");
  EXPECT_EQ(read_arrays(convert(source, "folder", "f16")).begin()->second.type, Type::F16);
  write_file(out / "folder/notes.txt", "mine");
  EXPECT_TRUE(refuses([&] { convert(source, "folder"); }, {"notes.txt"}));
  EXPECT_TRUE(refuses([&] { convert(source, "absent/m.gguf"); }, {"absent"}));
  EXPECT_EQ(entries(), 3);
}

TEST_F(Outputs, AStoppedJobLeavesTheOlderOutputWhole) {
  options.replace = true;
  for (const std::string name : {"m.gguf", "m.lfm", "m"}) {
    progress = {};
    const Arrays older = read_arrays(convert(tiny, name));
    const int64_t before = entries();
    near_the_end([] { throw Cancelled(); });
    EXPECT_THROW(convert(tiny, name, "f16"), Cancelled);
    EXPECT_EQ(run(fmt::format("'{}' -o {} --type f32 --force", tiny, name), "ulimit -f 1000;"), 2);
    EXPECT_NE(errors.find("cannot write"), std::string::npos) << errors;
    EXPECT_EQ(entries(), before);
    near_the_end([] { std::raise(SIGKILL); });
    EXPECT_EXIT(convert(tiny, name, "f16"), ::testing::KilledBySignal(SIGKILL), "");
    EXPECT_TRUE(read_arrays(out / name) == older);
    progress = {};
    convert(tiny, name);
    EXPECT_EQ(entries(), before);
  }
}

TEST_F(Outputs, OldAndNewPartsNeverStandTogether) {
  options.packaging.split_size = 1'000'000;
  options.replace = true;
  convert(tiny, "m.gguf", "q8_0");
  const std::set<fs::path> parts(fs::directory_iterator(out.path()), {});
  ASSERT_GT(parts.size(), 2U);
  // A folder in the second part's place stops the job between two renames.
  const fs::path second = *std::next(parts.begin());
  for (const fs::path& part : parts) write_file(part, "old");
  near_the_end([&] {
    if (fs::is_regular_file(second)) fs::remove(second);
    fs::create_directories(second / "inner");
  });
  EXPECT_THROW(convert(tiny, "m.gguf", "q8_0"), Error);
  std::set<bool> ages;
  for (const fs::path& part : parts) {
    if (fs::is_regular_file(part)) ages.insert(read_file(part) == "old");
  }
  EXPECT_EQ(ages.size(), 1U);
}

TEST_F(Outputs, AModelThatShrinksWhileItRunsEndsWithAMessage) {
  convert(tiny, "m.gguf", "q8_0");
  const Printed ran = run_program(out.path(), "run m.gguf --chat --ignore-eos -n 4 >answer",
                                  "{ echo Hi; until [ -s answer ]; do sleep 0.01; done; : >m.gguf; echo More; } |");
  EXPECT_EQ(ran.status, 2);
  EXPECT_NE(ran.err.find("shrank"), std::string::npos) << ran.err;
}

TEST_F(Outputs, MemoryDoesNotGrowWithTheModel) {
#ifdef LFM_SANITIZED
  GTEST_SKIP() << "a sanitizer's shadow memory exceeds the limit";
#endif
  Draft draft("lfm2");
  constexpr int64_t kRows = 3'000'000;  // 384 MB of holes.
  draft.config["vocab_size"] = kRows;
  std::vector<Tensor> tensors;
  uint64_t bytes = 0;
  for (const auto& [name, array] : std::exchange(draft.tensors, {})) {
    Tensor& tensor = tensors.emplace_back(Tensor{name, Type::BF16, array.shape});
    if (name == "model.embed_tokens.weight") tensor.shape[0] = kRows;
    bytes += tensor.bytes = 2 * tensor.elements();
  }
  const std::string header = draft.files["model.safetensors"] = safetensors_header(tensors, {});
  const fs::path folder = save(draft);
  fs::resize_file(folder / "model.safetensors", header.size() + bytes);
  ASSERT_EQ(run(fmt::format("'{}' -o m.lfm --compress --threads 2", folder.string()), "ulimit -d 200000;"), 0)
      << errors;
}

TEST_F(Outputs, AnInterruptedRemoteJobCarriesOnWhereItStopped) {
  TestHub hub;
  Draft draft("qwen3_moe");  // Enough tensors for several waves of chunks.
  hub.files = draft.all_files();
  hub.redirect = true;
  hub.drop_after = 30'000;
  const fs::path local = save(draft);
  options.threads = 2;
  const auto remote = [&](const std::string& source, const std::string& name, const char* type) {
    Findings findings;
    const Checkpoint checkpoint = open_checkpoint(locate(source, hub.settings()), findings);
    ConvertOptions all = options;
    all.output = out / name;
    all.recipes = {preset(type)};
    const size_t before = hub.seen().size();
    result = lfm::convert(checkpoint, describe_model(checkpoint), all, progress);
    return hub.seen().size() - before;
  };
  const std::string url = hub.url() + "/plain/files/model.safetensors";
  const std::pair<std::string, std::string> jobs[] = {{"acme/model", "a"}, {"acme/model", "b.lfm"}, {url, "c.lfm"}};
  for (const auto& [source, name] : jobs) {
    near_the_end([] { throw Cancelled(); });
    EXPECT_THROW(remote(source, name, "f16"), Cancelled);
    EXPECT_FALSE(fs::exists(out / name));
    progress = {};
    const size_t resumed = remote(source, name, "f16");
    EXPECT_TRUE(result.resumed) << name;
    EXPECT_LT(resumed, remote(source, "whole-" + name, "f16"));
    EXPECT_TRUE(read_arrays(out / name) == read_arrays(convert(local, "local-" + name, "f16"))) << name;
  }
  near_the_end([] { throw Cancelled(); });
  EXPECT_THROW(remote(url, "d.lfm", "f16"), Cancelled);
  progress = {};
  remote(url, "d.lfm", "f32");
  EXPECT_FALSE(result.resumed);
  EXPECT_EQ(entries(), 10);
}

TEST_F(Outputs, VerifyingOrCalibratingFetchesARemoteFileOnce) {
  TestHub hub;
  const fs::path bundle = convert(tiny, "source.lfm");
  hub.files["m.lfm"] = read_file(bundle);
  const auto expect_one_fetch = [&](const std::function<void(const Location&)>& job) {
    const Location location = locate("acme/model/m.lfm", hub.settings());
    job(location);
    EXPECT_LT(location.transfer().bytes, 1.3 * static_cast<double>(fs::file_size(bundle)));
  };
  const auto convert_with = [&](ConvertOptions all) {
    all.output = out / (fresh_name() + ".gguf");
    all.recipes = {preset("q8_0")};
    expect_one_fetch([&](const Location& location) {
      Findings findings;
      const Checkpoint checkpoint = open_checkpoint(location, findings);
      result = lfm::convert(checkpoint, describe_model(checkpoint), all);
    });
    return read_file(all.output);
  };
  const std::string remote = convert_with({.verify = true});
  EXPECT_EQ(result.verifications.at(0).verdict(), Verdict::Lossy);
  EXPECT_TRUE(remote == read_file(convert(bundle, "local.gguf", "q8_0")));
  convert_with({.calibration = CalibrationOptions{.most_tokens = 128, .keep_types = true}});
  expect_one_fetch([](const Location& location) { EXPECT_TRUE(Verifier({.tokens = 64}).verify(location).passed()); });
  hub.files["m.lfm"][fs::file_size(bundle) / 2] ^= 1;
  EXPECT_TRUE(refuses([&] { convert_with({.verify = true}); }, {"checksum"}));
}

TEST_F(Outputs, AFileOutOfReachIsNotCalledBroken) {
  TestHub hub;
  hub.files = Draft("lfm2").all_files();
  for (const int status : {401, 503}) {
    hub.scripted.clear();
    const Location location = locate("acme/model", hub.settings());
    hub.scripted.assign(200, {status, {{"X-Error-Code", "GatedRepo"}}});
    EXPECT_TRUE(refuses([&] { check_model(location, {}); }, {status == 401 ? "gated" : "keeps failing"}));
  }
}

TEST_F(Outputs, ARequantizedGgufDropsALabelThatNoLongerHolds) {
  const fs::path source = convert(tiny, "source.gguf", "bf16");
  write_file(out / "mine.ini", "[recipe]\ndefault = q8_0\n");
  ASSERT_EQ(run("source.gguf -o mine.gguf --recipe mine.ini"), 0) << errors;
  EXPECT_EQ(open_checkpoint(source).metadata.integer("general.file_type"), 32);  // llama.cpp's MOSTLY_BF16.
  EXPECT_EQ(open_checkpoint(out / "mine.gguf").metadata.integer("general.file_type"), std::nullopt);
}

TEST_F(Outputs, VerificationRunsOnTheChosenDevice) {
  if (!refuses([] { require_device(Device::Cuda); }, {})) GTEST_SKIP() << "only a missing GPU shows";
  options.verify = true;
  options.device = Device::Cuda;
  EXPECT_TRUE(refuses([&] { convert(tiny, "m.gguf"); }, {"--device cuda"}));
}

TEST_F(Outputs, ANameLikeALaterPartsIsRefused) {
  options.verify = true;
  EXPECT_TRUE(refuses([&] { convert(tiny, "m-00002-of-00003.gguf"); }, {"part of a split model"}));
  EXPECT_EQ(entries(), 0);
}

TEST_F(Outputs, AnEmptyTypeIsRefused) {
  EXPECT_EQ(run(fmt::format("'{}' -o m.gguf --type ''", tiny)), 2);
  EXPECT_EQ(entries(), 0);
}

TEST(Importance, GoesToSmallColumnsThatReadTheResidualStream) {
  std::vector<float> values(64 * 32, -1);
  for (size_t row = 0; row < 64; ++row) std::ranges::copy(std::vector{0.5F, 0.01F, 0.0F, 2.0F}, &values[row * 32]);
  const Tensor tensor{"t", Type::F32, {64, 32}};
  std::vector<float> expected(32, 1);
  expected[0] = 8, expected[1] = 50;
  EXPECT_EQ(guess_importance(Role::Value, tensor, std::as_bytes(std::span(values))), expected);
  EXPECT_TRUE(guess_importance(Role::Down, tensor, std::as_bytes(std::span(values))).empty());
}

}  // namespace
}  // namespace lfm::testing
