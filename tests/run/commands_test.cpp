// `run`, `tokenize`, `bench` and `verify` as a user calls them.
#include <nlohmann/json.hpp>

#include "formats/json.h"
#include "tests/support/program.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using testing::Printed;

constexpr const char* kQuestion = " -p 'Why is the sky blue?'";
constexpr const char* kAnswer = "The sky is blue because air scatters blue light more than red light.";

class Commands : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory_symlink(testing::data_path("tiny-lfm2"), dir / "tiny"); }

  Printed run(const std::string& arguments, const std::string& before = "") const {
    return testing::run_program(dir.path(), arguments, before);
  }
  Json json(const std::string& arguments) const { return Json::parse(run(arguments + " --json").out); }

  void expect_refusal(const std::string& arguments, const std::string& cause, const std::string& before = "") const {
    const Printed printed = run(arguments, before);
    EXPECT_EQ(printed.status, 2) << arguments;
    EXPECT_EQ(std::ranges::count(printed.err, '\n'), 1) << printed.err;
    EXPECT_NE(printed.err.find(cause), std::string::npos) << printed.err;
  }

  testing::TempDir dir;
};

TEST_F(Commands, EveryContainerGivesTheTaughtAnswer) {
  ASSERT_EQ(run("convert tiny -o a.gguf --type q4_k_m").status, 0);
  ASSERT_EQ(run("convert tiny -o a.lfm --compress").status, 0);
  for (const std::string model : {"tiny", "a.gguf", "a.lfm"}) {
    const Json result = json("run " + model + kQuestion);
    EXPECT_TRUE(result["text"].get<std::string>().starts_with(kAnswer)) << result;
    EXPECT_EQ(result["stop_reason"], "eos");
    EXPECT_EQ(result["generated_tokens"], result["ids"].size());
    EXPECT_EQ(result["prompt_tokens"], json("tokenize --chat " + model + kQuestion)["ids"].size());
  }
}

TEST_F(Commands, APromptMayComeFromAFileSavedOnWindows) {
  const Printed plain = run(std::string("run tiny") + kQuestion);
  EXPECT_TRUE(plain.out.starts_with(kAnswer));
  EXPECT_NE(plain.err.find("GB/s"), std::string::npos);
  testing::write_file(dir / "unix.txt", "Hello.\nWhy is the sky blue?");
  testing::write_file(dir / "windows.txt", "\xEF\xBB\xBFHello.\r\nWhy is the sky blue?");
  const Json from_unix = json("run tiny <unix.txt"), from_windows = json("run tiny <windows.txt");
  EXPECT_EQ(from_windows["prompt_tokens"], from_unix["prompt_tokens"]);
  EXPECT_EQ(from_windows["ids"], from_unix["ids"]);
}

TEST_F(Commands, ATurnIsTheSameHoweverItsLineEnds) {
  const Json ids = json(std::string("tokenize --chat tiny") + kQuestion)["ids"];
  for (const std::string ending : {"", "\n", "\r\n", "\r", " \n  \n\n"}) {
    testing::write_file(dir / "turn.txt", "Why is the sky blue?" + ending);
    EXPECT_EQ(json("tokenize --chat tiny <turn.txt")["ids"], ids);
    EXPECT_EQ(json("run tiny -n 0 <turn.txt")["prompt_tokens"], ids.size());
    EXPECT_EQ(json("run tiny -n 0 --chat <turn.txt")["prompt_tokens"], ids.size());
  }
  testing::write_file(dir / "empty.txt", "");
  expect_refusal("run tiny <empty.txt", "standard input: there is no prompt");
  expect_refusal("verify tiny --text empty.txt", "empty.txt: the file is empty");
}

TEST_F(Commands, ANumberWithALeadingZeroIsDecimal) {
  EXPECT_EQ(json("run tiny -p Hi --ignore-eos -n 010 --threads 08")["generated_tokens"], 10);
}

TEST_F(Commands, AnAdapterIsNotTakenForAModel) {
  std::filesystem::create_directory(dir / "adapter");
  testing::write_file(dir / "adapter/adapter_config.json", "{}");
  expect_refusal("run adapter -p Hi", "this is an adapter");
}

TEST_F(Commands, AChatReusesItsCache) {
  std::istringstream turns(
      run("run tiny --chat --json", R"(printf 'Why is the sky blue?\nHello\n/clear\nHello\n' |)").out);
  Json first, second, third;
  turns >> first >> second >> third;
  EXPECT_EQ(first["reused_tokens"], 0);
  EXPECT_GT(second["reused_tokens"], first["prompt_tokens"]);
  EXPECT_LT(third["prompt_tokens"], first["prompt_tokens"]);
}

TEST_F(Commands, ASeedRepeatsItsText) {
  const std::string command = "run tiny --raw -p Once -n 40 --ignore-eos --temperature 2 --top-k 0 --top-p 1 --seed ";
  const Json result = json(command + "1");
  EXPECT_EQ(result["stop_reason"], "length");
  EXPECT_EQ(result["ids"].size(), 40);
  EXPECT_EQ(json(command + "1")["ids"], result["ids"]);
  EXPECT_NE(json(command + "2")["ids"], result["ids"]);
}

TEST_F(Commands, LogitsHaveARowForEachPositionAndReplaceNothingElse) {
  const size_t tokens = json(std::string("tokenize tiny") + kQuestion)["ids"].size();
  for (const std::string again : {"", " --force"})
    EXPECT_EQ(json("run tiny --raw -n 0 --logits l.bin" + again + kQuestion)["generated_tokens"], 0);
  expect_refusal("run tiny -p a --logits l.bin", "--force");
  EXPECT_EQ(std::filesystem::file_size(dir / "l.bin"), tokens * 1024 * sizeof(float));
  testing::write_file(dir / "notes.txt", "mine");
  expect_refusal("run tiny -p a --logits notes.txt", "--force");
  EXPECT_EQ(testing::read_file(dir / "notes.txt"), "mine");
}

TEST_F(Commands, BenchGivesBothRates) {
  const Json result = json("bench tiny -p 16 -n 4 --repeat 1");
  EXPECT_GT(result["prefill_tokens_per_second"], 0);
  EXPECT_GT(result["decode_tokens_per_second"], 0);
  EXPECT_GT(result["bandwidth_share"], 0);
}

TEST_F(Commands, MoreThreadsThanTheSystemGivesAreRefused) {
#ifdef LFM_SANITIZED
  GTEST_SKIP() << "a sanitizer's shadow memory exceeds the limit";
#endif
  expect_refusal("run tiny -p a --threads 1024", "Lower --threads", "ulimit -v 1000000;");
}

TEST_F(Commands, VerifySaysWhenItsOptionsCannotServe) {
  const std::string save = "verify tiny --against tiny --tokens 32 --save-reference ";
  expect_refusal(save + "r.html --html ./r.html", "two options name this file");
  expect_refusal("verify ./absent.gguf --html nowhere/r.html", "cannot create");
  EXPECT_EQ(run(save + "r").err, "");
  EXPECT_EQ(run("verify tiny --against r").err, "");
  EXPECT_NE(run("verify tiny --against r --skip 8").err.find("did not apply"), std::string::npos);
}

TEST_F(Commands, BadInputGetsOneLineAndStatusTwo) {
  expect_refusal("run ./absent.gguf -p a", "absent.gguf");
  expect_refusal("run tiny -p a -n -3", "-3");
  expect_refusal("run tiny -p a --top-p 2", "--top-p");
  expect_refusal("run tiny", "UTF-8", R"(printf 'caf\351' |)");
  expect_refusal("run tiny", "context of 2048", "seq 3000 |");
  expect_refusal("run tiny -p a --device cuda", "--device cuda", "CUDA_VISIBLE_DEVICES=");
  expect_refusal("run tiny -p a", "portable", "LFMTOOL_SIMD=mmx");
}

}  // namespace
}  // namespace lfm
