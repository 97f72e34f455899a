#include <cstdlib>
#include <random>

#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "lib/hub/hub_name.h"
#include "lib/hub/location.h"
#include "lib/model/checkpoint.h"
#include "tests/hub/test_hub.h"
#include "tests/support/testing.h"

namespace lfm {
namespace {

using testing::kCommit;
using testing::refuses;
using testing::TempDir;
using testing::write_file;

constexpr size_t kMiB = 1 << 20;

/// Letters, so that the first can serve as an ETag.
std::string noise(size_t size) {
  std::string text(size, '\0');
  std::minstd_rand random(1);
  for (size_t i = 0; i < size; ++i) text[i] = static_cast<char>('a' + random() % 26);
  return text;
}

std::string read_range(const ByteSource& source, uint64_t offset, size_t size) {
  std::string text(size, '\0');
  source.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

class Hub : public ::testing::Test {
 protected:
  void SetUp() override { hub.files = {{"config.json", "{}"}, {"empty", ""}, {"q4/w.gguf", "GGUF"}, {"w.bin", big}}; }
  Location open(const std::string& source = "acme/model") { return locate(source, hub.settings()); }
  bool reads_right(const ByteSource& file, size_t offset, size_t size) {
    return read_range(file, offset, size) == big.substr(offset, size);
  }

  const std::string big = noise(3 * kMiB);
  testing::TestHub hub;
};

TEST(HubName, ParsesEveryForm) {
  EXPECT_EQ(parse_hub_name("a/b"), (HubName{"a/b", "main", "", ""}));
  EXPECT_EQ(parse_hub_name("a/b-1.5@v2"), (HubName{"a/b-1.5", "v2", "", ""}));
  EXPECT_EQ(parse_hub_name("a/b:Q4_K_M"), (HubName{"a/b", "main", "", "Q4_K_M"}));
  EXPECT_EQ(parse_hub_name("a/b:Q8_0@v2"), (HubName{"a/b", "v2", "", "Q8_0"}));
  EXPECT_EQ(parse_hub_name("a/b@refs/pr/4/x/y.gguf"), (HubName{"a/b", "refs/pr/4", "x/y.gguf", ""}));
  EXPECT_EQ(parse_hub_name("a/b@fix%2Frope/sub/"), (HubName{"a/b", "fix/rope", "sub", ""}));
  EXPECT_EQ(parse_hub_page("/a/b/blob/v2/x%20y.gguf"), (HubName{"a/b", "v2", "x y.gguf", ""}));
  EXPECT_EQ(parse_hub_page("/a/b.git"), (HubName{"a/b", "main", "", ""}));
  for (const char* bad : {"", "a", "a/", "/a/b", "./a", "a/b c", "a--b/c", "a/b/../c", "a/b@", "a/b@..%2Fx", "~/a"}) {
    EXPECT_EQ(parse_hub_name(bad), std::nullopt) << bad;
  }
}

TEST(Locate, FindsLocalPaths) {
  const TempDir dir;
  std::filesystem::create_directory(dir / "model");
  write_file(dir / "model/a.gguf", "x");
  const Location file = locate(dir / "model/a.gguf"), folder = locate(dir / "model/");
  EXPECT_EQ(file.file, "a.gguf");
  EXPECT_EQ(read_all(*file.files->open(file.file)), "x");
  EXPECT_EQ(folder.name, "model");
  EXPECT_TRUE(folder.file.empty() && !folder.remote && folder.files->contains("a.gguf"));
  EXPECT_EQ(locate(dir / "model:Q4_0").selector, "Q4_0");
}

TEST(Settings, FollowTheEnvironment) {
  const TempDir dir;
  write_file(dir / "token", "\xEF\xBB\xBFhf_from_file\r\n");
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE",
                           "HUGGINGFACE_HUB_CACHE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
    unsetenv(name);
  }
  setenv("LFM_TEST_HOME", dir.path().c_str(), 1);
  setenv("HF_HOME", "${LFM_TEST_HOME}", 1);
  setenv("HF_ENDPOINT", "http://127.0.0.1:1//", 1);
  setenv("HF_HUB_OFFLINE", "Yes", 1);
  setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1e30", 1);
  const HubSettings settings = HubSettings::from_environment();
  EXPECT_EQ(settings.token, "hf_from_file");
  EXPECT_EQ(settings.cache, dir / "hub");
  EXPECT_EQ(settings.endpoint, "http://127.0.0.1:1");
  EXPECT_TRUE(settings.offline);
  EXPECT_EQ(settings.timeout, std::chrono::hours(24));
  setenv("HF_TOKEN", " hf_from_variable\n", 1);
  EXPECT_EQ(HubSettings::from_environment().token, "hf_from_variable");
  setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", 1);
  EXPECT_EQ(HubSettings::from_environment().token, "");
}

TEST_F(Hub, KeepsMistypedPathsOffTheNetwork) {
  const TempDir dir;
  const auto before = std::filesystem::current_path();
  std::filesystem::current_path(dir.path());
  std::filesystem::create_directory("acme");
  for (const char* source : {"model", "./a/b", "out/model.gguf", "acme/model"}) {
    EXPECT_TRUE(refuses([&] { open(source); }, {source, "no such file or folder"}));
  }
  EXPECT_TRUE(hub.seen().empty());
  EXPECT_EQ(open("hf://acme/model").name, "acme/model");
  std::filesystem::current_path(before);
}

TEST_F(Hub, PinsTheCommitAndFindsFilesAndFolders) {
  const Location whole = open("acme/model@refs/pr/4:Q4_0");
  EXPECT_EQ(hub.seen()[0].path, "/api/models/acme/model/revision/refs/pr/4");
  EXPECT_EQ(whole.files->revision(), kCommit);
  EXPECT_EQ(whole.selector, "Q4_0");
  EXPECT_EQ(read_all(*whole.files->open("config.json")), "{}");
  EXPECT_EQ(whole.files->open("empty")->size(), 0);
  EXPECT_EQ(whole.transfer().requests, 3);

  const Location file = open(hub.url() + "/acme/model/blob/main/q4/w.gguf?download=true");
  EXPECT_EQ(file.file, "w.gguf");
  EXPECT_EQ(read_all(*file.files->open(file.file)), "GGUF");
  EXPECT_EQ(open("acme/model/q4").files->list().size(), 1);
  EXPECT_TRUE(refuses([&] { open("acme/model/q5"); }, {"acme/model/q5", "no such file"}));
  EXPECT_TRUE(refuses([&] { whole.files->open("../other"); }, {"leads outside"}));
}

TEST_F(Hub, FetchesPrefixesTogetherAndKeepsThem) {
  std::vector<FileSet::Prefix> prefixes;
  for (int i = 0; i < 5; ++i) {
    prefixes.push_back({"shard" + std::to_string(i), 1000});
    hub.files[prefixes.back().path] = big.substr(0, 5000);
  }
  hub.gather = prefixes.size();
  const Location location = open();
  location.files->prefetch(prefixes);
  for (const FileSet::Prefix& prefix : prefixes) {
    const SourcePtr file = location.files->open(prefix.path);
    EXPECT_EQ(file->size(), 5000);
    EXPECT_TRUE(reads_right(*file, 8, 992) && reads_right(*file, 0, 8));
  }
  EXPECT_EQ(location.transfer().requests, 1 + prefixes.size());
  EXPECT_TRUE(reads_right(*location.files->open("shard0"), 900, 200));
  EXPECT_EQ(hub.seen().back().range, "bytes=1000-1099");
  EXPECT_TRUE(refuses([&] { read_range(*location.files->open("shard0"), 4999, 2); }, {"shard0", "truncated"}));
}

TEST_F(Hub, TakesOnlyAsMuchOfAPrefixAsIsRead) {
  const Location location = open();
  location.files->prefetch({{{"w.bin", 3 * kMiB}}});
  for (size_t at = 0; at < kMiB; at += 65536) EXPECT_TRUE(reads_right(*location.files->open("w.bin"), at, 65536));
  EXPECT_EQ(location.transfer().requests, 2);
  EXPECT_LT(location.transfer().bytes, 3 * kMiB / 2);
}

TEST_F(Hub, SignsOnceAndKeepsTheTokenFromTheCdn) {
  hub.redirect = true;
  const SourcePtr file = open().files->open("w.bin");
  for (size_t i = 0; i < 10; ++i) EXPECT_TRUE(reads_right(*file, kMiB + 1000 * i, 100));
  EXPECT_EQ(std::ranges::count(hub.seen(), false, &testing::TestHub::Seen::cdn), 3);  // List, prefix, signature.
  ++hub.key;
  EXPECT_TRUE(reads_right(*file, 2 * kMiB, 100));
  hub.cdn_needs_bound_range = true;
  EXPECT_TRUE(reads_right(*file, 2 * kMiB + 7, 100));
  for (const auto& request : hub.seen()) EXPECT_EQ(request.authorization, request.cdn ? "" : "Bearer hf_madeup");
}

TEST_F(Hub, ResumesDroppedAndShortResponsesOnManyThreads) {
  hub.redirect = true;
  hub.drop_after = 100'000;
  hub.longest_range = 150'000;
  const SourcePtr file = open().files->open("w.bin");
  std::vector<std::jthread> readers(6);
  for (size_t i = 0; i < readers.size(); ++i) {
    readers[i] = std::jthread([&, i] { EXPECT_TRUE(reads_right(*file, i * kMiB / 2, kMiB / 2)); });
  }
}

TEST_F(Hub, GivesUpOnAConnectionThatMakesNoProgress) {
  const SourcePtr file = open().files->open("w.bin");
  hub.drop_after = 0;
  EXPECT_TRUE(refuses([&] { read_range(*file, kMiB, 10); }, {"acme/model/w.bin", "keeps failing"}));
}

TEST_F(Hub, NoticesAFileThatChanges) {
  const SourcePtr file = open().files->open("w.bin");
  EXPECT_TRUE(reads_right(*file, 0, 256 << 10));
  hub.files["w.bin"][0] = 'X';
  EXPECT_TRUE(refuses([&] { read_range(*file, kMiB, 10); }, {"w.bin", "changed on the server"}));
}

TEST_F(Hub, ReadsOnlyTheHeadWhereRangesAreIgnored) {
  hub.ignore_ranges = true;
  hub.files["w.bin"].resize(64 * kMiB);
  const Location location = open();
  const SourcePtr file = location.files->open("w.bin");
  EXPECT_EQ(file->size(), 64 * kMiB);
  EXPECT_TRUE(reads_right(*file, 0, 8) && reads_right(*file, 8, kMiB));
  EXPECT_TRUE(refuses([&] { read_range(*file, 60 * kMiB, 10); }, {"ignores range requests"}));
  EXPECT_LT(location.transfer().bytes, 2 * kMiB);
}

TEST_F(Hub, RetriesPassingFailures) {
  hub.scripted = {{503, {}}, {429, {{"RateLimit", R"("api";r=0;t=0)"}}}, {502, {{"Retry-After", "0"}}}};
  EXPECT_EQ(open().transfer().requests, 4);
  hub.scripted = {{429, {{"RateLimit", R"("api";r=0;t=250)"}}}};
  EXPECT_TRUE(refuses([&] { open(); }, {"rate limit", "250 s"}));
  hub.scripted.assign(7, {500, {}});
  EXPECT_TRUE(refuses([&] { open(); }, {"HTTP 500"}));
}

TEST_F(Hub, ExplainsEachRefusal) {
  const auto explains = [&](int status, const httplib::Headers& headers, std::string_view phrase) {
    hub.scripted = {{status, headers}};
    return refuses([&] { open(); }, {"acme/model", phrase});
  };
  EXPECT_TRUE(explains(401, {{"X-Error-Code", "GatedRepo"}}, "Accept its terms"));
  EXPECT_TRUE(explains(403, {{"X-Error-Code", "GatedRepo"}}, "no access yet"));
  EXPECT_TRUE(explains(404, {{"X-Error-Code", "RepoNotFound"}}, "misspelt"));
  EXPECT_TRUE(explains(404, {{"X-Error-Code", "RevisionNotFound"}}, "no such revision"));
  EXPECT_TRUE(explains(401, {{"X-Error-Message", "Invalid credentials in Authorization header"}}, "accept the token"));
  EXPECT_TRUE(explains(403, {{"X-Error-Message", "hf_madeup lacks a scope"}}, "HTTP 403. Use a token"));
  EXPECT_TRUE(explains(302, {{"Location", "ftp://127.0.0.1/"}}, "not valid"));
  EXPECT_TRUE(explains(200, {}, "not a Hub repository's list"));

  HubSettings settings = hub.settings();
  settings.token = "hf_madeup\r\nX: y";
  EXPECT_TRUE(refuses([&] { locate("acme/model", settings); }, {"no token has"}));
  settings = testing::TestHub().settings();  // Its port is closed again.
  EXPECT_TRUE(refuses([&] { locate("acme/model", settings); }, {"cannot reach http://127.0.0.1"}));
}

TEST_F(Hub, GivesUpOnASilentServer) {
  HubSettings settings = hub.settings();
  settings.timeout = std::chrono::milliseconds(20);
  hub.gather = SIZE_MAX;
  const Location location = locate(hub.url() + "/plain/files/w.bin", settings);
  EXPECT_TRUE(refuses([&] { location.files->open("w.bin")->size(); }, {"no answer for 0.02 s"}));
  hub.stop_gathering();
}

TEST_F(Hub, UsesTheLocalCache) {
  const TempDir dir;
  const auto repo = dir / "models--acme--model";
  std::filesystem::create_directories(repo / "snapshots" / kCommit);
  std::filesystem::create_directories(repo / "refs");
  write_file(repo / "refs/main", kCommit);
  write_file(repo / "snapshots" / kCommit / "config.json", "cached");
  HubSettings settings = hub.settings();
  settings.cache = dir.path();
  EXPECT_EQ(read_all(*locate("acme/model", settings).files->open("config.json")), "cached");
  settings.offline = true;
  const Location offline = locate("acme/model", settings);
  EXPECT_EQ(read_all(*offline.files->open("config.json")), "cached");
  EXPECT_TRUE(refuses([&] { offline.files->open("w.bin"); }, {"w.bin", "HF_HUB_OFFLINE"}));
  EXPECT_TRUE(refuses([&] { locate("acme/model@v2", settings); }, {"not in the local Hub cache"}));
  EXPECT_EQ(hub.seen().size(), 1);
}

TEST_F(Hub, ServesPlainUrlsWithoutTheToken) {
  hub.files["my model.safetensors"] = "weights";
  const Location location = open(hub.url() + "/plain/files/my%20model.safetensors?key=secret");
  EXPECT_EQ(location.file, "my model.safetensors");
  EXPECT_EQ(read_all(*location.files->open(location.file)), "weights");
  EXPECT_TRUE(location.files->contains("config.json") && !location.files->contains("tokenizer.json"));
  EXPECT_TRUE(reads_right(*location.files->open("w.bin"), kMiB, 10));
  EXPECT_TRUE(
      refuses([&] { location.files->open("gone")->size(); }, {"/plain/files/gone: the server has no such file"}));
  for (const auto& request : hub.seen()) EXPECT_EQ(request.authorization, "");
}

Checkpoint opened(const Location& location) {
  Findings findings;
  Checkpoint checkpoint = open_checkpoint(location, findings);
  findings.throw_first_error();
  return checkpoint;
}

TEST_F(Hub, OpensShardsWithoutWaitingForTheirIndex) {
  std::string weight_map;
  for (const std::string part : {"1", "2", "3"}) {
    const std::string file = "model-0000" + part + "-of-00003.safetensors";
    hub.files[file] = safetensors_header({{{part, Type::U8, {3 * kMiB}, nullptr, 0, 3 * kMiB}}}, {}) + big;
    weight_map.append(weight_map.empty() ? "\"" : ",\"").append(part).append("\":\"").append(file).append("\"");
  }
  hub.files["model.safetensors.index.json"] = R"({"weight_map":{)" + weight_map + "}}";
  hub.gather = 5;  // Config, index and shards are answered only once all have been asked for.
  const Location location = open();
  EXPECT_EQ(opened(location).tensors.size(), 3);
  EXPECT_EQ(location.transfer().requests, 6);
  EXPECT_LT(location.transfer().bytes, kMiB);
  EXPECT_EQ(opened(locate(hub.url() + "/plain/files/", {.endpoint = hub.url() + "/hub"})).tensors.size(), 3);
}

TEST_F(Hub, ReadsALongGgufHeaderInOneRequestAndListsTheChoices) {
  GgufMetadata metadata;
  metadata.set("tokenizer.ggml.tokens", GgufArray(std::vector<std::string>(80'000, std::string(92, 't'))));
  const GgufLayout layout = lay_out_gguf(metadata, {{{"t", Type::I8, {3 * kMiB}, nullptr, 0, 3 * kMiB}}});
  hub.files["m-Q4_0.gguf"] = layout.header + big;
  hub.redirect = true;
  const Location location = open("acme/model:q4_0");
  EXPECT_EQ(opened(location).tensors.size(), 1);
  EXPECT_EQ(location.transfer().requests, 3);  // List, redirect, header.
  EXPECT_LT(location.transfer().bytes, layout.header.size() * 11 / 10);
  try {
    opened(open());
    ADD_FAILURE() << "one of two models was picked";
  } catch (const SeveralModels& several) {
    ASSERT_EQ(several.models.size(), 2);
    EXPECT_EQ(several.models[0].size, layout.file_bytes);
  }
}

TEST_F(Hub, OpensPyTorchShardsInARepositoryAndBehindAUrl) {
  const std::filesystem::path folder = testing::data_path("pytorch/llama");
  for (const auto& file : std::filesystem::directory_iterator(folder))
    hub.files[file.path().filename()] = testing::read_file(file);
  const Checkpoint local = open_checkpoint(folder);
  for (const Location& location : {open(), locate(hub.url() + "/plain/files/", {.endpoint = hub.url() + "/hub"})}) {
    Findings findings;
    const Checkpoint remote = open_checkpoint(location, findings);
    findings.throw_first_error();
    EXPECT_EQ(remote.asset("config.json"), local.asset("config.json"));
    ASSERT_EQ(remote.tensors.size(), 12U);
    for (size_t i = 0; i < remote.tensors.size(); ++i)
      EXPECT_EQ(remote.tensors[i].read_floats(), local.tensors[i].read_floats());
  }
}

}  // namespace
}  // namespace lfm
