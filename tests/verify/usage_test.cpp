// The slips and shell patterns of everyday use, across the commands.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "formats/json.h"
#include "tests/support/program.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;
using testing::data_path;
using testing::Printed;
using testing::read_file;
using testing::write_file;

class Usage : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directory_symlink(data_path("tiny-lfm2"), dir / "tiny"); }

  Printed run(const std::string& arguments, int status = 0, const std::string& before = "") const {
    Printed printed = testing::run_program(dir.path(), arguments, before);
    EXPECT_EQ(printed.status, status) << arguments << "\n" << printed.err;
    return printed;
  }
  Json json(const std::string& arguments, int status = 0) const {
    return Json::parse(run(arguments + " --json", status).out);
  }
  void expect_says(int status, const std::string& arguments, const std::string& phrase) const {
    const std::string err = run(arguments, status).err;
    EXPECT_NE(err.find(phrase), std::string::npos) << arguments << "\n" << err;
  }

  testing::TempDir dir;
};

TEST_F(Usage, AWrongCommandLineNamesTheSlip) {
  expect_says(2, "", "there is no command. Choose from bench, check");
  expect_says(2, "conver tiny", "'conver' is no command");
  expect_says(2, "--json inspect tiny", "'--json' stands before the command");
  expect_says(2, "run tiny -p a --temp 0.5", "run does not take '--temp 0.5'. See `lfmtool run --help`");
  expect_says(2, "run tiny -p a -n ''", "the value is empty");
  run("run tiny -p a -n 1", 0, "LFMTOOL_SIMD=");
}

TEST_F(Usage, AnOptionWithNoEffectSaysSo) {
  const std::string convert = "convert tiny --dry-run --imatrix '" + data_path("calibrate/imatrix.gguf").string() + "'";
  for (const char* type : {"q8_0", "bf16", "source", "int4lin"})
    expect_says(0, fmt::format("{} --type q4_0,{}", convert, type),
                fmt::format("--imatrix has no effect on the {} output", type));
  EXPECT_EQ(run(convert + " --type q4_0 --split-size 1kB").err, "");
  EXPECT_EQ(run(convert + " --type q8_0 --calibrate").err, "");

  expect_says(0, "run tiny -p a -n 1 --top-p 0.9", "Add --temperature");
  EXPECT_EQ(run("run tiny -p a -n 1 --top-p 0.9 --temperature 1 --quiet").err, "");
}

TEST_F(Usage, CalibratingAQuantizedSourceWarns) {
  run("convert tiny -o a.gguf --type q4_0");
  const std::string options = " --force -o b.gguf --type q4_0 --keep-types --calibrate --calibration-tokens 64";
  expect_says(0, "convert a.gguf" + options, "quality is lost twice");
  EXPECT_EQ(run("convert tiny" + options).err, "");
}

TEST_F(Usage, ARecipesOutputIsATiedHeadToo) {
  write_file(dir / "r.ini", "[recipe]\ndefault = q4_0\n[types]\noutput = q8_0\n");
  const Json first = json("convert tiny --recipe r.ini --dry-run --tensors")["outputs"][0]["tensors"][0];
  EXPECT_EQ(first["name"], "token_embd.weight");
  EXPECT_EQ(first["type"], "Q8_0");
}

TEST_F(Usage, AnOutputThatCannotServeIsRefusedBeforeTheWork) {
  fs::create_directory(dir / "folder");
  expect_says(2, "convert tiny -o --force", "looks like an option");
  expect_says(2, "convert tiny -o .gguf", "no name for an output");
  expect_says(2, "convert tiny -o a-00001-of-00003.gguf", "as in a.gguf");
  expect_says(2, "convert tiny --dry-run --part 1/2 --verify", "cannot be run");
  expect_says(2, "convert tiny -o a.gguf --type q4_0 --calibrate --save-recipe folder --force", "not a regular file");
  expect_says(2, "verify tiny --html folder", "not a regular file");
  EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 2);
}

TEST_F(Usage, AMountPointIsRefusedBeforeTheWork) {
  fs::create_directory(dir / "disk");
  const std::string mounted = R"(unshare -rm sh -c 'mount -t tmpfs none disk && "$@"' sh)";
  if (testing::run_program(dir.path(), "--version", mounted).status != 0) GTEST_SKIP() << "no private mounts here";
  EXPECT_NE(run("convert tiny -o disk", 2, mounted).err.find("mount point"), std::string::npos);
  run("convert tiny -o disk/model", 0, mounted);
}

TEST_F(Usage, ForceSparesEveryInput) {
  fs::copy(data_path("calibrate/imatrix.gguf"), dir / "i.gguf");
  expect_says(2, "convert tiny -o i.gguf --type q4_0 --imatrix i.gguf --force", "would replace the input");
  fs::copy(data_path("tiny-lfm2"), dir / "real");
  fs::create_directory(dir / "links");
  for (const fs::directory_entry& file : fs::directory_iterator(dir / "real"))
    fs::create_symlink(file, dir / "links" / file.path().filename());
  expect_says(2, "convert links -o real --type f16 --force", "would replace the input");
}

TEST_F(Usage, ALinkToAFolderIsFollowed) {
  fs::create_directory(dir / "disk");
  fs::create_directory_symlink("disk", dir / "link");
  run("convert tiny -o link");
  run("convert tiny -o link/ --type f32 --force");
  EXPECT_TRUE(fs::is_symlink(dir / "link"));
  EXPECT_EQ(json("inspect disk")["bits_per_weight"], 32);
}

TEST_F(Usage, ASnapshotInTheHubsCacheGoesByItsRepository) {
  const std::string snapshots = "models--acme--Tiny-Chat/snapshots";
  fs::create_directories(dir / snapshots);
  fs::create_directory_symlink(data_path("tiny-lfm2"), dir / snapshots / "0123abcd");
  run("convert " + snapshots + "/0123abcd/ -o a.gguf");
  EXPECT_EQ(json("inspect a.gguf --metadata")["metadata"]["general.name"], "Tiny-Chat");
}

TEST_F(Usage, APatternMayNameAllFilesOfAModel) {
  run("convert '" + data_path("vision/plain").string() + "' -o vl.gguf --split-size 30kB");
  ASSERT_FALSE(fs::exists(dir / "vl.gguf"));
  const Json files = json("verify *.gguf --tokens 32")["files"];
  ASSERT_EQ(files.size(), 1);
  EXPECT_EQ(files[0]["stages"].back()["name"], "vision");
  expect_says(2, "verify mmproj-vl.gguf", "holds no language model");
  expect_says(2, "verify tiny --mmproj mmproj-vl.gguf", "is no GGUF");

  const Json edited = json("edit *.gguf --chat-template tiny/chat_template.jinja")["files"];
  ASSERT_EQ(edited.size(), 2);
  EXPECT_EQ(edited[0]["changes"].size(), 0);
  EXPECT_EQ(edited[1]["changes"].size(), 1);
  expect_says(2, "edit vl-00002-*.gguf --set a.b=1", "only the first part");
}

TEST_F(Usage, EditCatchesWhatWouldPassUnnoticed) {
  run("convert tiny -o a.gguf");
  const std::string text = read_file(dir / "tiny/chat_template.jinja") + "{# new #}";
  write_file(dir / "config.json", Json({{"chat_template", text}}).dump());
  EXPECT_EQ(json("edit a.gguf --chat-template config.json")["files"][0]["changes"][0]["after"], text);
  expect_says(2, "edit a.gguf --chat-template tiny/config.json", "no single chat_template");
  expect_says(2, "edit a.gguf --set 'general.name = Mine'", "has a blank");
  expect_says(0, "edit a.gguf --set llama.context_length=512", "Set lfm2.context_length instead");
}

TEST_F(Usage, ANamedFileIsTakenByItsName) {
  EXPECT_EQ(json("tokenize tiny/tokenizer.json -p Hello"), json("tokenize tiny -p Hello"));
  write_file(dir / "notes.gguf", "This is no model at all.");
  EXPECT_EQ(json("check notes.gguf", 1)["source"], "notes.gguf");
  EXPECT_TRUE(run("verify notes.gguf", 1).out.starts_with("notes.gguf\n"));
}

}  // namespace
}  // namespace lfm
