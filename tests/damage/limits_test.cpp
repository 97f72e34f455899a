// Files that ask for too much, given to the program under a cap on its memory and processor time.
#include <fmt/core.h>

#include "tests/support/program.h"
#include "tests/support/testing.h"

namespace lfm::testing {
namespace {

namespace fs = std::filesystem;

std::string repeated(const std::string& unit, size_t times) {
  std::string text;
  while (times-- > 0) text += unit;
  return text;
}

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string gguf_start(uint64_t tensors, uint64_t keys) {
  return "GGUF" + bytes_of(uint32_t{3}) + bytes_of(tensors) + bytes_of(keys);
}

std::string gguf_key(const std::string& name, uint32_t type) { return bytes_of(name.size()) + name + bytes_of(type); }

class Limits : public ::testing::Test {
 protected:
  static constexpr uint64_t kHuge = uint64_t{4} << 30;

  void SetUp() override {
#ifdef LFM_SANITIZED
    GTEST_SKIP() << "a sanitizer's shadow memory exceeds the cap";
#endif
  }

  /// Runs `command` beside a model in which `file` has this content, followed by a hole up to `size`.
  static Printed run_with(const std::string& file, const std::string& content, const std::string& command,
                          uint64_t size = 0) {
    const TempDir dir;
    fs::copy(data_path("tiny-lfm2"), dir / "m");
    write_file(dir / "m" / file, content);
    if (size > 0) fs::resize_file(dir / "m" / file, size);
    return run_program(dir.path(), command + " --threads 1", "ulimit -d 500000; ulimit -t 60;");
  }

  static void expect_refusal(const Printed& printed, const std::string& cause) {
    EXPECT_EQ(printed.status, 2) << cause;
    EXPECT_NE(printed.err.find(cause), std::string::npos) << printed.err;
  }
};

TEST_F(Limits, HeadersThatClaimGigabytesAreRefused) {
  constexpr uint32_t kString = 8, kArray = 9;
  const auto gguf = [](const std::string& header) { return run_with("x.gguf", header, "inspect m/x.gguf", kHuge); };
  expect_refusal(run_with("model.safetensors", bytes_of(kHuge / 2) + "{", "inspect m", kHuge), "the header claims");
  expect_refusal(gguf(gguf_start(1 << 26, 0)), "count of tensors");
  expect_refusal(gguf(gguf_start(0, 1 << 26)), "count of keys");
  expect_refusal(gguf(gguf_start(0, 1) + gguf_key("a", kString) + bytes_of(kHuge / 2)), "larger than any real");
  const auto array = [](const std::string& name, uint32_t type, uint64_t count) {
    return gguf_key(name, kArray) + bytes_of(type) + bytes_of(count);
  };
  expect_refusal(gguf(gguf_start(0, 2) + array("a", 0, 1) + '\0' + array("b", kString, 1 << 24)), "array elements");
}

TEST_F(Limits, ConfigsTooLargeOrDeepAreRefused) {
  const std::string command = "run m -p hi";
  expect_refusal(run_with("config.json", "{", command, kHuge), "config.json");
  expect_refusal(run_with("config.json", "{\"a\":" + std::string(1'000'000, '['), command), "nested too deeply");
  expect_refusal(run_with("config.json", "{\"a\":[" + repeated("[],", 12'000'000) + "0]}", command), "more values");
  const std::string templates = repeated(R"({"name":"a","template":"b"},)", 1000);
  expect_refusal(run_with("tokenizer_config.json", "{\"chat_template\":[" + templates + "0]}", command), "at most 256");
}

TEST_F(Limits, AHeaderThatMemoryCannotHoldIsNotCalledDamaged) {
  expect_refusal(run_with("model.safetensors", bytes_of(uint64_t{99'000'000}) + "{", "inspect m", kHuge),
                 "out of memory");
}

// With a search for each key, this takes hours.
TEST_F(Limits, AConfigOfAMillionKeysIsRead) {
  std::string config = read_file(data_path("tiny-lfm2/config.json")), labels = R"("id2label": {"0": {})";
  for (int i = 1; i < 1'000'000; ++i) labels += fmt::format(R"(, "{}": {{}})", i);
  config.insert(1, labels + "},");
  const Printed printed = run_with("config.json", config, "run m -p 'Why is the sky blue?'");
  EXPECT_TRUE(printed.out.starts_with("The sky is blue")) << printed.err;
}

}  // namespace
}  // namespace lfm::testing
