// `check` and `edit`, and all three commands as a user runs them.
#include <sys/wait.h>

#include <cmath>
#include <set>

#include "lib/check/check.h"
#include "lib/edit/edit.h"
#include "lib/edit/values.h"
#include "tests/support/program.h"
#include "tests/verify/models.h"

namespace lfm::testing {
namespace {

using Ids = std::set<std::string>;

Checked check(const fs::path& path, bool values = false) {
  return check_model(locate(path.string()), {.checksums = true, .values = values, .portability = true, .threads = 1});
}

Ids ids_of(const Checked& checked) {
  Ids ids;
  for (const Finding& finding : checked.findings().all) {
    ids.insert(finding.id);
    EXPECT_FALSE(finding.fix.empty()) << finding.id;
  }
  return ids;
}

void flip_byte(const fs::path& path, size_t offset) {
  std::string content = read_file(path);
  content.at(offset) ^= 1;
  write_file(path, content);
}

class Check : public ::testing::Test {
 protected:
  void SetUp() override { fs::copy(kTiny, model); }

  void set(const char* file, const char* pointer, const Json& value) const {
    edit_json(model / file, [&](Json& content) { content[Json::json_pointer(pointer)] = value; });
  }
  Ids with_template(const std::string& text) const {
    write_file(model / "chat_template.jinja", text);
    return ids_of(check(model));
  }

  TempDir dir;
  fs::path model = dir / "model";
  const std::string original = read_file(kTiny / "chat_template.jinja");
};

TEST_F(Check, ACorrectModelHasNoFindingInAnyContainer) {
  for (const fs::path& path :
       {model, convert_to(model, dir / "a.gguf", "q4_0"), convert_to(model, dir / "a.lfm", "q8_0")})
    EXPECT_EQ(ids_of(check(path, true)), Ids()) << path;
  EXPECT_FALSE(check(model).values.skipped.empty());
}

TEST_F(Check, ListsEveryProblemAtOnce) {
  set("config.json", "/intermediate_size", 768);
  set("config.json", "/logit_softcap", 30);
  set("config.json", "/tie_word_embeddings", false);
  set("tokenizer_config.json", "/chat_template", "other");
  edit_json(model / "tokenizer.json", [](Json& tokenizer) {
    Json token = tokenizer["added_tokens"][0];
    token.update({{"id", 1024}, {"content", "<|extra|>"}});
    tokenizer["added_tokens"].push_back(token);
  });
  write_file(model / "model.safetensors.index.json", "{}");
  EXPECT_EQ(ids_of(check(model)), (Ids{"shape-mismatch", "unknown-key", "missing-head", "conflicting-templates",
                                       "too-many-tokens", "stale-index"}));
}

TEST_F(Check, ADamagedFileIsOneFindingAndTheRestIsStillChecked) {
  write_file(model / "model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n");
  EXPECT_EQ(with_template("{% if"), (Ids{"damaged-file", "template-fails"}));
  EXPECT_FALSE(check(model).config.skipped.empty());
}

TEST_F(Check, Templates) {
  EXPECT_EQ(with_template("{{ bos_token }}" + original), Ids{"bos-count"});
  EXPECT_EQ(with_template(original.substr(original.find('\n'))), Ids{"bos-count"});
  EXPECT_EQ(with_template("{{ bos_token }}Hello"), Ids{"template-drops-text"});
  EXPECT_EQ(with_template(original + "{{ '<think>\n' if add_generation_prompt }}"), Ids{"open-think"});
  EXPECT_EQ(with_template("{{ bos_token }}{% for m in messages %}{{ m.content }}<|pad|>{% endfor %}"),
            Ids{"turn-does-not-stop"});
  set("generation_config.json", "/eos_token_id", {2, 0});
  EXPECT_EQ(ids_of(check(model)), Ids());
  fs::remove(model / "chat_template.jinja");
  EXPECT_EQ(check(model).chat.findings.all.at(0).severity, Severity::Warning);
}

TEST_F(Check, Tokenizers) {
  set("tokenizer.json", "/pre_tokenizer/pretokenizers/0/pattern/Regex", "\\w+|\\W");
  EXPECT_EQ(ids_of(check(model)), Ids{"unknown-split"});
  set("config.json", "/eos_token_id", 5000);
  EXPECT_TRUE(ids_of(check(model)).contains("tokenizer-settings"));

  Gguf file(convert_to(kTiny, dir / "a.gguf", "q8_0"));
  auto& tokens = file.array<std::string>("tokenizer.ggml.tokens");
  *std::ranges::find(tokens, "ð") = "lost";  // The first byte of an emoji.
  EXPECT_TRUE(check(file.save(dir / "b.gguf")).vocabulary.findings.first_error());
}

TEST_F(Check, ModelsThatOnlyLookLikeChatModels) {
  for (const char* name : {"Lfm2BidirectionalModel", "Lfm2DSparkDraftModel"}) {
    set("config.json", "/architectures", {name});
    EXPECT_TRUE(ids_of(check(model)).contains("not-a-chat-model")) << name;
  }
}

TEST_F(Check, AnUnknownFamilyIsSkipped) {
  write_file(model / "config.json", R"({"model_type": "llava"})");
  EXPECT_EQ(ids_of(check(model)), Ids());
  EXPECT_FALSE(check(model).config.skipped.empty());
}

TEST_F(Check, ValuesAndChecksums) {
  Gguf file(convert_to(model, dir / "a.gguf", "bf16"));
  file.change("blk.0.attn_norm.weight", [](std::vector<float>& values) { values.back() = NAN; });
  std::ranges::fill(file.bytes.at("blk.1.ffn_up.weight"), 0);
  EXPECT_EQ(ids_of(check(file.save(dir / "b.gguf"))), Ids());
  EXPECT_EQ(ids_of(check(dir / "b.gguf", true)), (Ids{"not-finite", "all-zero"}));
  flip_byte(convert_to(model, dir / "a.lfm", "q8_0"), 1'000'000);
  EXPECT_EQ(ids_of(check(dir / "a.lfm")), Ids{"checksum"});
}

class Edit : public ::testing::Test {
 protected:
  std::vector<EditedFile> edit(const EditOptions& options) const { return edit_files({{path.string()}}, options); }

  TempDir dir;
  fs::path path = convert_to(kTiny, dir / "a.gguf", "q4_0");
  const std::string original = read_file(path);
};

TEST_F(Edit, ChangesMetadataOfAnyLengthAndNoTensor) {
  const Gguf before(path);
  const std::string name(100'001, 'x');
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  edit({.set = {"general.name=" + name, "mine.note=a=b"},
        .chat_template = "\xEF\xBB\xBF{{ messages[0].content }}\r\n."});
  const Gguf after(path);
  EXPECT_EQ(after.metadata.string("general.name"), name);
  EXPECT_EQ(after.metadata.string("mine.note"), "a=b");
  EXPECT_EQ(after.metadata.string("tokenizer.chat_template"), "{{ messages[0].content }}\n.");
  EXPECT_TRUE(after.bytes == before.bytes);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  edit({.remove = {"mine.note"},
        .set = {"general.name=" + *before.metadata.string("general.name")},
        .chat_template = before.metadata.string("tokenizer.chat_template")});
  EXPECT_TRUE(read_file(path) == original);
}

TEST_F(Edit, ValuesGetTheTypeThatTheKeyNeeds) {
  const GgufMetadata metadata = Gguf(path).metadata;
  const auto value = [&](const char* assignment) { return parse_assignment(assignment, metadata).second; };
  EXPECT_EQ(value("lfm2.rope.freq_base=10000"), GgufValue(1e4F));
  EXPECT_EQ(value("lfm2.rope.scaling.factor=4"), GgufValue(4.0F));
  EXPECT_EQ(value("general.name=12"), GgufValue(std::string("12")));
  EXPECT_EQ(value("tokenizer.ggml.eot_token_id=<|im_end|>"), GgufValue(2U));
  EXPECT_EQ(value("a.b=true"), GgufValue(true));
  EXPECT_EQ(value("a.b:i8=-3"), GgufValue(int8_t{-3}));
  EXPECT_EQ(value(R"(general.tags=["a","b"])"), GgufValue(GgufArray(std::vector<std::string>{"a", "b"})));
  for (const char* bad :
       {"lfm2.context_length=-1", "lfm2.context_length=1.5", "lfm2.context_length=4294967296", "a:u7=1"})
    EXPECT_TRUE(refuses([&] { value(bad); }, {"not a value of type"})) << bad;
  EXPECT_TRUE(refuses([&] { value("tokenizer.ggml.eos_token_id=1024"); }, {"no token"}));
  EXPECT_TRUE(refuses([&] { value("name"); }, {"KEY=VALUE"}));
}

TEST_F(Edit, ARefusalLeavesEveryFileAsItWas) {
  EXPECT_TRUE(refuses([&] { edit({.set = {"lfm2.block_count=3"}}); }, {"after this edit", "--force"}));
  EXPECT_TRUE(refuses([&] { edit({.chat_template = "{% if"}); }, {"after this edit", "template"}));
  for (const std::string key : {"general.architecture", "tokenizer.ggml.model"})
    EXPECT_TRUE(refuses([&] { edit({.set = {key + "=lmf2"}, .dry_run = true}); }, {"after this edit", "lmf2"}));
  EXPECT_TRUE(refuses([&] { edit({.remove = {"general.nmae"}}); }, {"no key general.nmae"}));
  write_file(dir / "b.gguf", "text");
  const std::vector<std::string> both = {path, dir / "b.gguf"};
  EXPECT_TRUE(refuses([&] { edit_files(both, {.set = {"general.name=x"}}); }, {"b.gguf", "not a GGUF"}));
  const Progress interrupt = [](std::string_view, uint64_t, uint64_t) { throw Cancelled(); };
  EXPECT_THROW(edit_files({{path.string()}}, {.set = {"general.name=x"}}, interrupt), Cancelled);
  EXPECT_EQ(edit({.set = {"general.name=x"}, .dry_run = true}).at(0).changes.size(), 1);
  EXPECT_TRUE(read_file(path) == original);
  EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 2);
}

TEST_F(Edit, FollowsALinkButNotIntoAHubCache) {
  fs::create_symlink(path, dir / "link.gguf");
  edit_files({{dir / "link.gguf"}}, {.set = {"general.name=x"}});
  EXPECT_EQ(Gguf(path).metadata.string("general.name"), "x");
  fs::create_directory(dir / "blobs");
  fs::rename(path, dir / "blobs/0a");
  fs::create_symlink("blobs/0a", path);
  edit({.set = {"general.name=y"}});
  EXPECT_EQ(Gguf(path).metadata.string("general.name"), "y");
  EXPECT_EQ(Gguf(dir / "blobs/0a").metadata.string("general.name"), "x");
}

TEST_F(Edit, FixRestoresWhatCheckIsSureOf) {
  EXPECT_TRUE(edit({.fix = true}).at(0).changes.empty());
  Gguf file(path);
  file.metadata.set("lfm2.feed_forward_length", 768U);
  file.metadata.set("tokenizer.ggml.eos_token_id", 500U);
  file.array<int32_t>("tokenizer.ggml.token_type")[2] = 1;
  EXPECT_EQ(ids_of(check(file.save(path))), (Ids{"shape-mismatch", "special-token-id", "special-token-type"}));
  EXPECT_TRUE(edit({.fix = true}).at(0).remaining.all.empty());
  EXPECT_TRUE(read_file(path) == original);
}

class Commands : public Check {
 protected:
  /// Runs in `dir`, and returns the exit status.
  int run(const std::string& arguments) {
    const testing::Printed result = testing::run_program(dir.path(), arguments + " --threads 1");
    out = result.out;
    err = result.err;
    return result.status;
  }

  std::string out, err;
};

TEST_F(Commands, VerifyGivesTheFieldsAndStatusesThatScriptsRelyOn) {
  ASSERT_EQ(run("convert model -o a.gguf --type q8_0"), 0) << err;
  ASSERT_EQ(run("verify a.gguf --against model --tokens 128 --json"), 0) << err;
  Json report = Json::parse(out);
  EXPECT_EQ(report["passed"], true);
  EXPECT_TRUE(report.at("first_failed_stage").is_null());
  std::string stages;
  for (const Json& stage : report["stages"]) stages += stage["name"].get<std::string>() + " ";
  EXPECT_EQ(stages, "structure tokenizer template tensors logits generation ");
  for (const char* key : {"kl_mean", "top1_agreement", "perplexity"}) EXPECT_GT(report[key].get<double>(), 0) << key;

  fs::copy(dir / "a.gguf", dir / "<b>.gguf");
  ASSERT_EQ(run("edit '<b>.gguf' --remove tokenizer.chat_template"), 0) << err;
  ASSERT_EQ(run("verify a.gguf '<b>.gguf' --against model --tokens 128 --json --html page.html"), 1) << err;
  EXPECT_EQ(Json::parse(out)["files"][1]["first_failed_stage"], "template");
  EXPECT_EQ(read_file(dir / "page.html").find("<b>"), std::string::npos);
  for (const char* bad : {"--tokens 1", "--html a.gguf", "--save-reference a.gguf", "--text a.gguf"})
    EXPECT_EQ(run(std::string("verify a.gguf --against model ") + bad), 2) << bad;
}

TEST_F(Commands, ConvertVerifyLeavesARecordInABundle) {
  ASSERT_EQ(run("convert model -o a.lfm --type q4_0 --verify --json"), 0) << err;
  const double kl = Json::parse(out)["verifications"][0]["kl_mean"];
  fs::remove_all(model);
  ASSERT_EQ(run("verify a.lfm --json"), 0) << err;
  EXPECT_NEAR(Json::parse(out)["kl_mean"].get<double>(), kl, 0.1 * kl);
  flip_byte(dir / "a.lfm", 1'000'000);
  ASSERT_EQ(run("verify a.lfm --json"), 1) << err;
  EXPECT_EQ(Json::parse(out)["first_failed_stage"], "tensors");
}

TEST_F(Commands, ConvertRunsTheChecksFirst) {
  with_template("{% if");
  ASSERT_EQ(run("check model --json"), 1) << err;
  const Json finding = Json::parse(out)["findings"][0];
  EXPECT_EQ(finding["id"], "template-fails");
  EXPECT_EQ(finding["severity"], "error");
  EXPECT_EQ(run("convert model -o a.lfm"), 0);
  EXPECT_NE(err.find(finding["message"].get<std::string>()), std::string::npos) << err;
  set("config.json", "/architectures", {"Lfm2BidirectionalModel"});
  EXPECT_EQ(run("convert model -o b.lfm"), 2);
  EXPECT_FALSE(fs::exists(dir / "b.lfm"));
}

}  // namespace
}  // namespace lfm::testing
