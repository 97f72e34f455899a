// `inspect` and `diff` as a user runs them.
#include <fmt/core.h>
#include <sys/wait.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "formats/json.h"
#include "formats/safetensors.h"
#include "tests/support/program.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using testing::read_file;
using testing::write_file;

class Commands : public ::testing::Test {
 protected:
  /// Runs in `dir`, and returns the exit status.
  int run(const std::string& arguments) {
    const testing::Printed printed = testing::run_program(dir.path(), arguments);
    out = printed.out;
    err = printed.err;
    return printed.status;
  }

  void SetUp() override { std::filesystem::create_directory_symlink(testing::data_path("tiny-lfm2"), dir / "tiny"); }

  void write_model(const std::string& file, const std::string& tensor) {
    write_file(dir / file,
               safetensors_header({{{tensor, Type::F32, {2, 2}, nullptr, 0, 16}}}, {}) + std::string(16, '\0'));
  }

  testing::TempDir dir;
  std::string out, err;
};

TEST_F(Commands, InspectGivesTheFieldsThatScriptsRelyOn) {
  ASSERT_EQ(run("inspect tiny --json --context 100 --batch 2 --memory 1GiB --taps --tensors"), 0) << err;
  const Json report = Json::parse(out);
  EXPECT_EQ(report["tensor_count"], report["tensors"].size());
  EXPECT_EQ(report["tensor_bytes"], 2 * report["parameters"]["total"].get<int64_t>());
  EXPECT_EQ(report["weight_bytes_per_token"], report["tensor_bytes"]);
  EXPECT_EQ(report["parameters"]["routed_experts"], 0);
  // Two layers cache 2 × 128 values a token, and two keep 3 columns of 256.
  EXPECT_EQ(report["cache"]["total_bytes"], 2 * (100 * 2 * 256 * 2 + 2 * 3 * 256 * 2));
  EXPECT_EQ(report["basis"]["parameters.total"], "measured");
  EXPECT_EQ(report["basis"]["cache.total_bytes"], "reasoned");
  EXPECT_EQ(report["memory"]["fits"][0]["longest_context"], 100);
  EXPECT_EQ(report["taps"].size(), 2);

  ASSERT_EQ(run("inspect tiny --json --as Q8_0"), 0) << err;
  EXPECT_EQ(Json::parse(out)["roles"][0]["bits_per_weight"], 8.5);
  EXPECT_EQ(Json::parse(out)["basis"]["tensor_bytes"], "reasoned");
}

TEST_F(Commands, InspectFitsOneScreen) {
  ASSERT_EQ(run("inspect tiny"), 0) << err;
  std::istringstream lines(out);
  for (std::string line; std::getline(lines, line);) EXPECT_LE(line.size(), 80) << line;
  EXPECT_LE(std::ranges::count(out, '\n'), 24);
}

TEST_F(Commands, NamesStayTextAndUnknownFiguresAreNull) {
  write_model("odd.safetensors", "</script><b>\x1b[2J");
  ASSERT_EQ(run("inspect odd.safetensors --tensors --html page.html"), 0) << err;
  EXPECT_NE(out.find("</script><b>"), std::string::npos);
  EXPECT_EQ(out.find('\x1b'), std::string::npos);
  const std::string page = read_file(dir / "page.html");
  EXPECT_NE(page.find(R"(\u003c/script>\u003cb>)"), std::string::npos);
  EXPECT_EQ(page.find("</script>"), page.rfind("</script>"));

  ASSERT_EQ(run("inspect odd.safetensors --json"), 0) << err;
  const Json report = Json::parse(out);
  EXPECT_TRUE(report["parameters"]["active"].is_null());
  EXPECT_NE(report["reasons"]["parameters.active"], "");
}

TEST_F(Commands, InspectRefusesBadOptionsAndKeepsFiles) {
  write_model("m.safetensors", "w");
  write_file(dir / "page.html", "mine");
  for (const char* options : {"--context 0", "--batch 0", "--kv-type q9", "--memory lots", "--bandwidth 0",
                              "--as q4_k_m", "--html page.html", "--html m.safetensors --force"}) {
    EXPECT_EQ(run(std::string("inspect m.safetensors ") + options), 2) << options;
    EXPECT_EQ(out, "");
  }
  EXPECT_EQ(read_file(dir / "page.html"), "mine");
  EXPECT_EQ(run("inspect m.safetensors --html page.html --force"), 0) << err;
  EXPECT_NE(read_file(dir / "page.html"), "mine");
}

TEST_F(Commands, DiffSaysByItsStatusWhetherModelsDiffer) {
  write_model("m.safetensors", "w");
  EXPECT_EQ(run("diff tiny tiny --values"), 0) << err;
  EXPECT_EQ(run("diff tiny missing"), 2);
  EXPECT_EQ(run("diff tiny m.safetensors"), 1) << err;
  ASSERT_EQ(run("diff m.safetensors tiny --json"), 1) << err;
  const Json tensors = Json::parse(out)["ledger"]["tensor_count"];
  EXPECT_EQ(tensors["a"], 1);
  EXPECT_EQ(tensors["ratio"], tensors["b"]);
}

}  // namespace
}  // namespace lfm
