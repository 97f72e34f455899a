#include "lib/verify/verify.h"

#include <cmath>
#include <numeric>

#include "lib/run/session.h"
#include "lib/verify/probes.h"
#include "lib/verify/samples.h"
#include "lib/verify/thresholds.h"
#include "tests/verify/models.h"

namespace lfm::testing {
namespace {

using Values = std::vector<float>;

const VerifyOptions kShort{.tokens = 192, .threads = 1};

Verifier verifier_for(const fs::path& source, const VerifyOptions& options = kShort) {
  const Checkpoint checkpoint = open_checkpoint(source.string());
  return {checkpoint, describe_model(checkpoint), options};
}

Verification verify(Verifier& verifier, const fs::path& file) { return verifier.verify(locate(file.string())); }

std::string first_failure(const Verification& result) {
  const Stage* stage = result.first_failed();
  return stage == nullptr ? "none" : stage->name + ": " + stage->failures.front();
}

struct Fault {
  const char *name, *stage, *phrase;
  std::function<void(Gguf&)> plant;
};

template <class T>
std::function<void(Gguf&)> set(const char* key, T value) {
  return [key, value = std::move(value)](Gguf& file) { file.metadata.set(key, value); };
}

std::function<void(Gguf&)> swap(const char* a, const char* b) {
  return [=](Gguf& file) { std::swap(file.bytes.at(a), file.bytes.at(b)); };
}

std::function<void(Gguf&)> change(const char* name, const std::function<void(Values&)>& action) {
  return [=](Gguf& file) { file.change(name, action); };
}

std::function<void(Gguf&)> each(const char* name, float times, float plus) {
  return change(name, [=](Values& values) {
    for (float& value : values) value = value * times + plus;
  });
}

std::function<void(Gguf&)> in_template(const std::string& old, const std::string& text) {
  return [=](Gguf& file) {
    std::string source = *file.metadata.string("tokenizer.chat_template");
    file.metadata.set("tokenizer.chat_template", source.replace(source.find(old), old.size(), text));
  };
}

void reverse_taps(Values& taps) {
  for (size_t i = 0; i < taps.size(); i += 3) std::swap(taps[i], taps[i + 2]);
}

void expect_each_fails_at_its_stage(const fs::path& source, const std::vector<Fault>& faults) {
  const TempDir dir;
  const fs::path clean = convert_to(source, dir / "clean.gguf", "q4_k_m");
  Verifier verifier = verifier_for(source);
  ASSERT_EQ(first_failure(verify(verifier, clean)), "none");
  for (const Fault& fault : faults) {
    SCOPED_TRACE(fault.name);
    Gguf file(clean);
    fault.plant(file);
    const Verification result = verify(verifier, file.save(dir / "faulty.gguf"));
    EXPECT_EQ(result.verdict(), Verdict::Broken);
    const std::string failure = first_failure(result);
    EXPECT_TRUE(failure.starts_with(fault.stage) && failure.contains(fault.phrase)) << failure;
    EXPECT_NE(result.logits.status(), Status::Skipped);  // It still loads, and later stages still run.
    EXPECT_NE(result.generation.status(), Status::Skipped);
  }
}

TEST(PlantedFaults, InSettingsTokenizerAndTemplate) {
  expect_each_fails_at_its_stage(
      kTiny,
      {{"theta ten times off", "structure", "RoPE theta", set("lfm2.rope.freq_base", 1e7F)},
       {"theta dropped", "structure", "RoPE theta", [](Gguf& file) { file.metadata.erase("lfm2.rope.freq_base"); }},
       {"rope scaled", "structure", "RoPE scaling", set("lfm2.rope.scaling.factor", 2.0F)},
       {"epsilon", "structure", "epsilon", set("lfm2.attention.layer_norm_rms_epsilon", 1e-6F)},
       {"context too long", "structure", "context", set("lfm2.context_length", 4096U)},
       {"wrong BOS", "tokenizer", "BOS", set("tokenizer.ggml.bos_token_id", 0U)},
       {"wrong EOS", "tokenizer", "EOS", set("tokenizer.ggml.eos_token_id", 0U)},
       {"BOS not added", "tokenizer", "added to every text", set("tokenizer.ggml.add_bos_token", false)},
       {"EOS added", "tokenizer", "added to every text", set("tokenizer.ggml.add_eos_token", true)},
       {"a word stops", "tokenizer", "stops generation", set("tokenizer.ggml.eot_token_id", 500U)},
       {"wrong split", "tokenizer", "split pattern", set("tokenizer.ggml.pre", std::string("gpt-2"))},
       {"tokens swapped", "tokenizer", "token 1000",
        [](Gguf& file) {
          auto& tokens = file.array<std::string>("tokenizer.ggml.tokens");
          std::swap(tokens[1000], tokens[1001]);
        }},
       {"a merge lost", "tokenizer", "merges",
        [](Gguf& file) { file.array<std::string>("tokenizer.ggml.merges").pop_back(); }},
       {"marker made ordinary", "tokenizer", "<|im_end|>",
        [](Gguf& file) { file.array<int32_t>("tokenizer.ggml.token_type")[2] = 1; }},
       {"template dropped", "template", "no chat template",
        [](Gguf& file) { file.metadata.erase("tokenizer.chat_template"); }},
       {"template without BOS", "template", "one turn", in_template("bos_token", "''")},
       {"template that fails", "template", "only the source's", in_template("endfor", "endif")},
       {"template wrong with tools", "template", "with tools",
        in_template("bos_token", "bos_token ~ ('!' if tools else '')")},
       {"template drops thinking", "template", "earlier thinking",
        in_template("turn.content", "turn.content.split('</think>')[-1]")}});
}

TEST(PlantedFaults, InTensors) {
  const char *down = "blk.2.ffn_down.weight", *gate = "blk.1.ffn_gate.weight";
  expect_each_fails_at_its_stage(
      kTiny, {{"gate and up swapped", "tensors", "blk.1.ffn_", swap(gate, "blk.1.ffn_up.weight")},
              {"layers swapped", "tensors", "attn_q", swap("blk.1.attn_q.weight", "blk.3.attn_q.weight")},
              {"query and key norms swapped", "tensors", "_norm",
               swap("blk.1.attn_q_norm.weight", "blk.1.attn_k_norm.weight")},
              {"taps reversed", "tensors", "shortconv.conv", change("blk.0.shortconv.conv.weight", reverse_taps)},
              {"norm off by one", "tensors", "ffn_norm", each("blk.3.ffn_norm.weight", 1, 1)},
              {"matrix scaled", "tensors", down, each(down, 1.25F, 0)},
              {"convolution's gates in another order", "tensors", "in_proj",
               change("blk.2.shortconv.in_proj.weight",
                      [](Values& values) { std::rotate(values.begin(), values.begin() + 256 * 256, values.end()); })},
              {"embedding shifted by a row", "tensors", "token_embd",
               change("token_embd.weight",
                      [](Values& values) { std::rotate(values.begin(), values.begin() + 256, values.end()); })},
              {"one block zeroed", "tensors", "a block in row 100",
               [=](Gguf& file) { file.bytes.at(gate).replace(100 * 144, 144, 144, '\0'); }},
              {"one block's codes scrambled", "tensors", "a block in row 7",
               [=](Gguf& file) { std::reverse(&file.bytes.at(gate)[7 * 144 + 16], &file.bytes.at(gate)[8 * 144]); }},
              {"NaN", "tensors", "NaN", change("blk.0.attn_norm.weight", [](Values& values) { values[5] = NAN; })}});
}

TEST(PlantedFaults, InAMixtureOfExperts) {
  const TempDir dir;
  expect_each_fails_at_its_stage(
      make_mixture(dir / "moe"),
      {{"top-k", "structure", "top-k", set("lfm2moe.expert_used_count", 1U)},
       {"gating", "structure", "gating", set("lfm2moe.expert_gating_func", 1U)},
       {"untied head built tied", "structure", "tied", [](Gguf& file) { file.remove("output.weight"); }},
       {"experts out of order", "tensors", "ffn_up_exps",
        [](Gguf& file) {
          std::string& bytes = file.bytes.at("blk.2.ffn_up_exps.weight");
          std::rotate(bytes.begin(), bytes.begin() + std::ssize(bytes) / 4, bytes.end());
        }},
       {"expert bias lost", "tensors", "exp_probs_b", each("blk.3.exp_probs_b.bias", 0, 0)},
       {"routed scale not folded in", "tensors", "ffn_down_exps", each("blk.2.ffn_down_exps.weight", 0.8F, 0)}});
}

TEST(PlantedFaults, AZeroedBlockShowsEvenAtTwoBits) {
  const TempDir dir;
  Gguf file(convert_to(kTiny, dir / "clean.gguf", "q2_k"));
  file.bytes.at("blk.0.ffn_up.weight").replace(9 * 84, 84, 84, '\0');
  Verifier verifier = verifier_for(kTiny);
  EXPECT_EQ(first_failure(verify(verifier, file.save(dir / "faulty.gguf"))),
            "tensors: blk.0.ffn_up.weight has a block in row 9 that is all zeros");
}

TEST(Verify, EveryPresetPasses) {
  const TempDir dir;
  Verifier verifier = verifier_for(kTiny);
  for (const std::string& type : preset_names()) {
    const Verification result = verify(verifier, convert_to(kTiny, dir / (type + ".gguf"), type));
    EXPECT_EQ(first_failure(result), "none") << type;
    for (const Stage* stage : result.stages()) EXPECT_EQ(stage->status(), Status::Passed) << type << " " << stage->name;
    const bool exact = type == "source" || type == "f32" || type == "f16" || type == "bf16";
    EXPECT_EQ(result.verdict(), exact ? Verdict::Faithful : Verdict::Lossy) << type;
  }
}

TEST(Verify, AMixturePassesInEveryContainerAndAgainstAGguf) {
  const TempDir dir;
  const fs::path source = make_mixture(dir / "moe");
  Verifier verifier = verifier_for(source);
  EXPECT_EQ(first_failure(verify(verifier, convert_to(source, dir / "a.lfm", "q5_k_m"))), "none");
  EXPECT_EQ(first_failure(verify(verifier, convert_to(source, dir / "b.gguf", "bf16"))), "none");
  Verifier from_gguf = verifier_for(dir / "b.gguf");
  EXPECT_EQ(first_failure(verify(from_gguf, convert_to(dir / "b.gguf", dir / "c", "source"))), "none");
  EXPECT_EQ(first_failure(verify(from_gguf, convert_to(dir / "b.gguf", dir / "d.gguf", "q4_0"))), "none");
}

TEST(Verify, NamesTheFirstLayerThatDiverges) {
  const TempDir dir;
  Gguf file(convert_to(kTiny, dir / "clean.gguf", "q8_0"));
  file.change("blk.2.shortconv.conv.weight", reverse_taps);
  Verifier verifier = verifier_for(kTiny);
  const Verification result = verify(verifier, file.save(dir / "faulty.gguf"));
  EXPECT_EQ(result.logits.status(), Status::Failed);
  EXPECT_EQ(result.first_diverging_layer, 2);
  EXPECT_GT(result.gate->flips(), 0);
}

TEST(Verify, BadTextFailsOnlyAFileThatAlsoLosesTooMuch) {
  const TempDir dir;
  Gguf file(convert_to(kTiny, dir / "clean.gguf", "q8_0"));
  Verifier verifier = verifier_for(kTiny);
  file.metadata.set("tokenizer.ggml.eos_token_id", 0U);
  const Verification endless = verify(verifier, file.save(dir / "a.gguf"));
  EXPECT_EQ(endless.generation.status(), Status::Passed);
  EXPECT_EQ(endless.generation.warnings.size(), 3);
  file.metadata.set("lfm2.rope.freq_base", 1e3F);
  EXPECT_EQ(verify(verifier, file.save(dir / "b.gguf")).generation.status(), Status::Failed);
}

/// Log-probabilities at every position, by a session and the textbook formula.
std::vector<std::vector<double>> log_probabilities(const fs::path& path, const std::vector<TokenId>& ids) {
  const Program program = lower(describe_model(open_checkpoint(path.string())));
  ThreadPool pool(1);
  std::vector<std::vector<double>> rows;
  Session(program, Precision::Standard, pool).feed_all(ids, [&](int64_t /*first*/, std::span<const float> logits) {
    for (auto start = logits.begin(); start != logits.end(); start += 1024) {
      std::vector<double>& row = rows.emplace_back(start, start + 1024);
      double sum = 0;
      for (const double logit : row) sum += std::exp(logit);
      for (double& logit : row) logit -= std::log(sum);
    }
  });
  return rows;
}

TEST(Verify, FiguresFollowTheirDefinitions) {
  const TempDir dir;
  const fs::path file = convert_to(kTiny, dir / "a.gguf", "q3_k_m");
  std::vector<TokenId> ids = Tokenizer(load_vocabulary(open_checkpoint(kTiny.string()))).encode(built_in_text());
  double kl = 0, loss = 0, agreed = 0;
  for (const int start : {0, 160}) {
    std::vector<TokenId> window(ids.begin() + start, ids.begin() + start + 160);
    window[0] = ids[0];
    const auto right = log_probabilities(kTiny, window), found = log_probabilities(file, window);
    for (size_t at = 59; at < 159; ++at) {
      for (size_t id = 0; id < 1024; ++id) kl += std::exp(right[at][id]) * (right[at][id] - found[at][id]);
      loss -= found[at][window[at + 1]];
      const auto best = [&](const auto& rows) { return std::ranges::max_element(rows[at]) - rows[at].begin(); };
      agreed += best(right) == best(found) ? 1 : 0;
    }
  }
  Verifier verifier = verifier_for(kTiny, {.tokens = 320, .context = 160, .skip = 59, .threads = 2});
  const Verification result = verify(verifier, file);
  ASSERT_EQ(result.positions, 200);
  EXPECT_NEAR(result.divergence->kl_mean, kl / 200, 1e-4);
  EXPECT_NEAR(std::log(*result.perplexity), loss / 200, 1e-4);
  EXPECT_EQ(result.divergence->top1_agreement, agreed / 200);
  EXPECT_EQ(result.gate->positions, 16);
}

TEST(Verify, QuantilesAndTheirErrors) {
  std::vector<Score> scores(1001);
  for (size_t i = 0; i < scores.size(); ++i) scores[i].kl = static_cast<double>(i * 10 % 1001);
  const Divergence found = divergence_of(scores);
  EXPECT_DOUBLE_EQ(found.kl_mean, 500);
  EXPECT_DOUBLE_EQ(found.kl_median, 500);
  EXPECT_DOUBLE_EQ(found.kl_p99, 990);
  EXPECT_NEAR(found.kl_p99_error, 3.14, 0.01);
  EXPECT_GT(found.kl_mean_error, 3 * 289 / std::sqrt(1001));  // Far more than if the positions were independent.
}

TEST(Verify, ALostConvolutionStateLiesPastTheSteppingLimit) {
  const Checkpoint checkpoint = open_checkpoint(kTiny.string());
  const Program sound = lower(describe_model(checkpoint));
  Program forgetful = sound;
  std::fill_n(std::get<ConvStep>(forgetful.steps[4].operation).taps.begin(), 2 * 256, 0.0F);
  const std::vector<TokenId> ids = Tokenizer(load_vocabulary(checkpoint)).encode("The ferry left the harbour");
  ThreadPool pool(1);
  Session right(sound, Precision::Standard, pool), found(forgetful, Precision::Standard, pool);
  EXPECT_GT(relative_distance(right.feed(ids), found.feed(ids)), thresholds::kSteppingError);
}

TEST(Verify, LoopsAreToldFromOrdinaryRepetition) {
  const auto repeated = [](int period, int length) {
    std::vector<TokenId> ids = {90, 91};
    for (int i = 0; i < length; ++i) ids.push_back(i % period);
    return ids;
  };
  EXPECT_TRUE(ends_in_loop(repeated(1, 32)));
  EXPECT_TRUE(ends_in_loop(repeated(20, 60)));
  EXPECT_FALSE(ends_in_loop(repeated(1, 31)));
  EXPECT_FALSE(ends_in_loop(repeated(20, 59)));
}

TEST(Verify, ASavedReferenceStandsInForTheSource) {
  const TempDir dir;
  Verifier live = verifier_for(kTiny);
  const std::string saved = live.save_reference();
  Verifier verifier(read_reference(*memory_source("saved", saved)), kShort);
  for (const std::string type : {"q2_k", "q4_k_m", "q6_k", "f16"}) {
    const Verification result = verify(verifier, convert_to(kTiny, dir / (type + ".gguf"), type));
    EXPECT_EQ(first_failure(result), "none") << type;
    EXPECT_EQ(result.tensors.status(), Status::Skipped);
    const double full = verify(live, dir / (type + ".gguf")).divergence->kl_mean;
    EXPECT_NEAR(result.divergence->kl_mean, full, 0.05 * full + 1e-6) << type;
  }
  Gguf file(dir / "q4_k_m.gguf");
  file.change("blk.0.shortconv.conv.weight", reverse_taps);
  EXPECT_EQ(verify(verifier, file.save(dir / "a.gguf")).first_failed()->name, "logits");
  file.metadata.set("lfm2.rope.freq_base", 1e5F);
  EXPECT_EQ(verify(verifier, file.save(dir / "b.gguf")).first_failed()->name, "structure");
  EXPECT_TRUE(
      refuses([&] { read_reference(*memory_source("cut", saved.substr(0, saved.size() / 2))); }, {"cut", "reference"}));
}

TEST(Verify, AReferenceSavedByTheFirstReleaseStillJudges) {
  const TempDir dir;
  Verifier verifier(read_reference(*open_local_file(data_path("verify/v1.reference"))), kShort);
  Gguf file(convert_to(kTiny, dir / "a.gguf", "q8_0"));
  EXPECT_EQ(first_failure(verify(verifier, dir / "a.gguf")), "none");
  file.change("blk.0.shortconv.conv.weight", reverse_taps);
  EXPECT_EQ(verify(verifier, file.save(dir / "b.gguf")).logits.status(), Status::Failed);
}

TEST(Verify, WithoutASourceComparisonsAreSkippedAndDamageStillFails) {
  const TempDir dir;
  Verifier verifier(kShort);
  const Verification result = verify(verifier, convert_to(kTiny, dir / "a.gguf", "q8_0"));
  EXPECT_EQ(result.verdict(), Verdict::Works);
  EXPECT_EQ(result.tensors.status(), Status::Skipped);
  EXPECT_EQ(result.logits.status(), Status::Skipped);
  EXPECT_FALSE(result.divergence);
  EXPECT_EQ(result.samples.front().answer, "The capital of France is Paris.");
  Gguf file(dir / "a.gguf");
  file.change("blk.0.attn_norm.weight", [](Values& values) { values[0] = INFINITY; });
  EXPECT_EQ(verify(verifier, file.save(dir / "b.gguf")).first_failed()->name, "tensors");
  fs::resize_file(dir / "a.gguf", 1'000'000);
  EXPECT_EQ(verify(verifier, dir / "a.gguf").first_failed()->name, "structure");
}

}  // namespace
}  // namespace lfm::testing
