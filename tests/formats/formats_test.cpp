// Containers that are malformed, the frozen bundle format, and output that is whole or absent.
#include <sys/fsuid.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>

#include "formats/bundle.h"
#include "formats/error.h"
#include "formats/frames.h"
#include "formats/gguf.h"
#include "formats/json.h"
#include "formats/output_file.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;
using testing::read_file;
using testing::refuses;

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

std::string content_of(const Tensor& tensor) {
  std::string content(tensor.bytes, '\0');
  tensor.read_rows(0, std::as_writable_bytes(std::span(content)));
  return content;
}

/// Damage anywhere in the first `count` bytes gives a result or an `Error`. Returns how often it was the latter.
int refusals_among_damaged(const std::string& file, size_t count, const std::function<void(const std::string&)>& read) {
  int refusals = 0;
  for (size_t i = 0; i < count; ++i) {
    for (const char byte : {'\xFF', '9', '\0'}) {
      std::string damaged = file;
      damaged[i] = byte;
      try {
        read(damaged);
      } catch (const Error&) {
        ++refusals;
      }
    }
  }
  return refusals;
}

TEST(Safetensors, MalformedFilesAreRefusedWithTheirCause) {
  const std::string header = R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                             R"("b":{"dtype":"F16","shape":[1,4],"data_offsets":[8,16]}})";
  const auto file = [](const std::string& text, size_t data = 16) {
    return bytes_of<uint64_t>(text.size()) + text + std::string(data, '\0');
  };
  EXPECT_EQ(read_safetensors(memory_source("f", file(header))).tensors.at(1).offset, 8 + header.size() + 8);
  const std::pair<std::string, const char*> cases[] = {
      {"", "too short"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS"},
      {"<!DOCTYPE html><html>", "no safetensors"},
      {bytes_of(uint64_t{1} << 40) + header, "header claims"},
      {file(header, 15), "truncated"},
      {file(header, 17), "too long"},
      {file(header.substr(0, 40)), "malformed"},
      {file(replaced(header, "[2]", "\"2\"")), "malformed"},
      {file(replaced(header, "[2]", "[3]")), "do not span"},
      {file(replaced(header, "[2]", "[-2]")), "shape"},
      {file(replaced(header, "[1,4]", "[4294967296,4294967296]")), "too large"},
      {file(replaced(header, "[8,16]", "[4,12]")), "overlap"},
      {file(replaced(header, "[8,16]", "[12,20]"), 20), "gap"},
      {file(replaced(header, "\"b\"", "\"a\"")), "twice"}};
  for (const auto& entry : cases)
    EXPECT_TRUE(refuses([&] { read_safetensors(memory_source("f.st", entry.first)); }, {"f.st", entry.second}));
  EXPECT_TRUE(refuses([] { read_shard_index(*memory_source("i", R"({"weight_map":{"a":"../x"}})")); }, {"outside"}));
}

/// Two keys and two tensors, spelt out from the format's description.
std::string small_gguf() {
  const auto text = [](const std::string& value) { return bytes_of<uint64_t>(value.size()) + value; };
  const auto u32 = bytes_of<uint32_t>;
  const auto u64 = bytes_of<uint64_t>;
  std::string file = "GGUF" + u32(3) + u64(2) + u64(2);
  file += text("general.alignment") + u32(4) + u32(32);
  file += text("list") + u32(9) + u32(8) + u64(2) + text("x") + text("yz");
  file += text("one") + u32(2) + u64(32) + u64(3) + u32(8) + u64(0);
  file += text("two") + u32(1) + u64(8) + u32(0) + u64(128);
  file.resize((file.size() + 31) / 32 * 32 + 160);
  return file;
}

TEST(Gguf, ReadsAndWritesTheDescribedLayout) {
  const GgufFile file = read_gguf(memory_source("f", small_gguf()));
  EXPECT_EQ(*file.metadata.strings("list"), (std::vector<std::string>{"x", "yz"}));
  EXPECT_EQ(file.tensors.at(0).shape, (Shape{3, 32}));
  EXPECT_EQ(file.tensors.at(0).type, Type::Q8_0);
  const GgufLayout layout = lay_out_gguf(file.metadata, file.tensors);
  EXPECT_EQ(layout.header + std::string(160, '\0'), small_gguf());
  EXPECT_EQ(layout.offsets.at(1), file.tensors.at(1).offset);
}

TEST(Gguf, MalformedFilesAreRefusedWithTheirCause) {
  const std::string good = small_gguf();
  const auto after = [&](std::string_view mark, size_t skip, const std::string& bytes) {
    return std::string(good).replace(good.find(mark) + mark.size() + skip, bytes.size(), bytes);
  };
  const std::string huge = bytes_of(uint64_t{1} << 60);
  const std::pair<std::string, const char*> cases[] = {
      {after("GGUF", 0, bytes_of(1)), "version 1"},     {after("GGUF", 0, bytes_of(3 << 24)), "big-endian"},
      {after("GGUF", 4, huge), "count of tensors"},     {after("GGUF", 12, huge), "count of keys"},
      {after("GGUF", 20, huge), "truncated"},           {after("alignment", 4, bytes_of(0)), "alignment"},
      {after("list", 0, bytes_of(99)), "unknown type"}, {after("list", 4, bytes_of(9)), "holds arrays"},
      {after("list", 8, huge), "array elements"},       {after("one", 0, bytes_of(5)), "5 dimensions"},
      {after("one", 4, bytes_of(33)), "whole number"},  {after("one", 12, huge), "too large"},
      {after("two", 16, bytes_of(96)), "offset 96"},    {replaced(good, "two", "one"), "twice"}};
  for (const auto& entry : cases)
    EXPECT_TRUE(refuses([&] { read_gguf(memory_source("f.gguf", entry.first)); }, {"f.gguf", entry.second}));
  for (size_t size = 0; size < good.size(); ++size)
    EXPECT_TRUE(refuses([&] { read_gguf(memory_source("f", good.substr(0, size))); }, {"truncated"})) << size;
  EXPECT_GT(refusals_among_damaged(good, 180, [](const std::string& file) { read_gguf(memory_source("f", file)); }),
            200);
}

Bundle open_bundle(const std::string& content) {
  const SourcePtr source = memory_source("f.lfm", content);
  return read_bundle(source, read_safetensors(source));
}

void read_whole_bundle(const std::string& content) {
  const Bundle bundle = open_bundle(content);
  for (const BundleEntry& entry : bundle.entries) {
    require_checksum(bundle, entry);
    content_of(entry.tensor);
  }
}

// These two files stand for every version 1 bundle that exists. They are never written again.
std::string frozen(const char* name) { return read_file(testing::data_path("convert") / name); }

TEST(Bundle, VersionOneStaysReadable) {
  const Bundle plain = open_bundle(frozen("v1.lfm")), packed = open_bundle(frozen("v1-compressed.lfm"));
  EXPECT_EQ(plain.info.source, "frozen");
  EXPECT_EQ(plain.info.recipe_name, "mixed");
  ASSERT_EQ(plain.entries.size(), packed.entries.size());
  for (const BundleEntry& entry : plain.entries) {
    const auto other =
        std::ranges::find(packed.entries, entry.tensor.name, [](const BundleEntry& e) { return e.tensor.name; });
    ASSERT_NE(other, packed.entries.end());
    require_checksum(plain, entry);
    require_checksum(packed, *other);
    EXPECT_EQ(content_of(entry.tensor), content_of(other->tensor)) << entry.tensor.name;
    EXPECT_EQ(entry.tensor.shape, other->tensor.shape);
    EXPECT_EQ(entry.tensor.mapped().size(), entry.tensor.bytes);
  }
  EXPECT_EQ(plain.entries.front().stored_offset % 4096, 0);
  EXPECT_EQ(bundle_header(plain.info, plain.entries, plain.entries.front().stored_offset),
            frozen("v1.lfm").substr(0, plain.entries.front().stored_offset));
}

TEST(Bundle, MalformedFilesAreRefusedWithTheirCause) {
  const std::string good = frozen("v1.lfm");
  std::string flipped = good;
  flipped[good.size() / 2] ^= 1;
  const std::pair<std::string, const char*> cases[] = {
      {replaced(good, R"("lfm.version":"1")", R"("lfm.version":"2")"), "Update lfmtool"},
      {replaced(good, "lfm.tensors", "lfm.tensorz"), "lacks lfm.tensors"},
      {replaced(good, R"("[[)", R"("{[)"), "malformed"},
      {replaced(good, "embed_tokens", "embed_tokenz"), "does not hold"},
      {replaced(good, R"(\"Q8_0\")", R"(\"Q4_0\")"), "disagree"},
      {replaced(good, R"(\"Q8_0\")", R"(\"Q9_0\")"), "disagree"},
      {good.substr(0, good.size() - 1), "truncated"},
      {flipped, "checksum"}};
  for (const auto& entry : cases)
    EXPECT_TRUE(refuses([&] { read_whole_bundle(entry.first); }, {"f.lfm", entry.second}));
  EXPECT_GT(refusals_among_damaged(frozen("v1-compressed.lfm"), 1500, read_whole_bundle), 3500);
}

TEST(Frames, AnyRangeReadsBackAndDamageIsNoticed) {
  std::string original(1000, '\0'), stored, sizes;
  for (size_t i = 0; i < original.size(); ++i) original[i] = static_cast<char>(i * i % 251);
  for (size_t start = 0; start < original.size(); start += 384) {
    const std::string part = original.substr(start, 384);
    const std::vector<std::byte> frame = compress_frame(Type::F32, std::as_bytes(std::span(part)));
    stored.append(reinterpret_cast<const char*>(frame.data()), frame.size());
    sizes += bytes_of<uint32_t>(frame.size());
  }
  stored += sizes;
  const auto read = [](const std::string& file, size_t offset, size_t size) {
    std::string out(size, '\0');
    open_frames({"t", Type::U8, {}, memory_source("f", file), 0, file.size()}, Type::F32, 1000, 384)
        ->read(offset, std::as_writable_bytes(std::span(out)));
    return out;
  };
  EXPECT_EQ(read(stored, 0, 1000), original);
  EXPECT_EQ(read(stored, 383, 500), original.substr(383, 500));
  for (const size_t place : {size_t{100}, stored.size() - 4}) {
    std::string damaged = stored;
    damaged[place] ^= 1;
    EXPECT_TRUE(refuses([&] { read(damaged, 0, 1000); }, {"does not decompress"}));
  }
}

TEST(Output, GetsItsNameOnlyWhenCommitted) {
  for (const auto staging : {OutputFile::Staging::Anonymous, OutputFile::Staging::Named}) {
    const testing::TempDir dir;
    OutputFile(dir / "a", staging).write(0, "abandoned");
    EXPECT_TRUE(fs::is_empty(dir.path()));
    OutputFile file(dir / "a", staging);
    file.write(0, "new");
    testing::write_file(dir / "a", "old");
    EXPECT_TRUE(refuses([&] { file.commit(false); }, {"--force"}));
    EXPECT_EQ(read_file(dir / "a"), "old");
    file.commit(true);
    EXPECT_EQ(read_file(dir / "a"), "new");
    EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 1);
  }
}

TEST(Output, TwoWritersDoNotShareAPartial) {
  const testing::TempDir dir;
  const OutputFile file(dir / "a", OutputFile::Staging::Named);
  const OutputFolder folder(dir / "b", false);
  EXPECT_TRUE(refuses([&] { OutputFile(dir / "a", OutputFile::Staging::Named).sync(); }, {"another process"}));
  EXPECT_TRUE(refuses([&] { OutputFolder(dir / "b", false).staging(); }, {"another process"}));
  EXPECT_TRUE(fs::exists(partial_path(dir / "a")) && fs::exists(folder.staging()));
}

TEST(Tensors, AnUnknownTypeIsRefusedBeforeRoomIsMadeForItsValues) {
  const Tensor huge{"huge", Type::Unknown, {int64_t{1} << 40}, memory_source("file", "")};
  EXPECT_THROW(huge.read_floats(), Error);
}

TEST(Json, ReadsAsPythonDoes) {
  // From json.dumps(json.loads(text), separators=(",", ":")).
  EXPECT_EQ(dump_json(parse_json_object(R"({"b":1,"a":[{},[-2,null],{"c":0.5}],"b":{"d":true}})", "x")),
            R"({"b":{"d":true},"a":[{},[-2,null],{"c":0.5}]})");
  const Json limits = parse_json_object(R"({"a":[-Infinity,{"__float__":"Infinity"}]})", "x")["a"];
  EXPECT_EQ(limits, Json::array({-HUGE_VAL, HUGE_VAL}));
  EXPECT_TRUE(testing::refuses([] { parse_json_object("{} 1", "x.json"); }, {"x.json", "not valid"}));
  EXPECT_TRUE(testing::refuses([] { parse_json_object("[]", "x.json"); }, {"not an object"}));
}

TEST(LocalFolder, NamesAPartOfTheModelThatItCannotList) {
  namespace fs = std::filesystem;
  const testing::TempDir folder;
  const fs::path templates = folder / "additional_chat_templates";
  fs::permissions(folder.path(), fs::perms::all);
  fs::create_directory(templates);
  fs::permissions(templates, fs::perms::none);
  const uid_t user = setfsuid(65534);  // Root could list it anyway.
  EXPECT_TRUE(
      testing::refuses([&] { open_local_folder(folder.path()); }, {"additional_chat_templates", "cannot list"}));
  setfsuid(user);
  fs::permissions(templates, fs::perms::owner_all);
}

}  // namespace
}  // namespace lfm
