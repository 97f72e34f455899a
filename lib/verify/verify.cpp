#include "lib/verify/verify.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "lib/model/causal.h"
#include "lib/model/draft.h"
#include "lib/model/forms.h"
#include "lib/run/session.h"
#include "lib/text/unicode.h"
#include "lib/text/windows.h"
#include "lib/verify/probes.h"
#include "lib/verify/profile.h"
#include "lib/verify/resident.h"
#include "lib/verify/samples.h"
#include "lib/verify/tensors.h"
#include "lib/verify/thresholds.h"
#include "lib/verify/twin.h"
#include "lib/verify/vision.h"
#include "quant/codec.h"

namespace lfm {
namespace {

constexpr int64_t kGatePositions = 16, kGateStart = 48;
constexpr const char* kSeesKey = "takes_images";
constexpr int64_t kSavedWidth = 256, kRecordWidth = 32;

Corpus make_corpus(const Tokenizer& tokenizer, const Model& model, const VerifyOptions& options) {
  const Vocabulary& vocabulary = tokenizer.vocabulary();
  const int64_t context = std::min(options.context, model.settings.context);
  Corpus corpus{.skip = std::min(options.skip, context)};
  int64_t room = options.tokens;
  const auto add = [&](std::vector<TokenId> ids) {
    for (std::vector<TokenId>& window : cut_windows(vocabulary, std::move(ids), context, room))
      room -= std::ssize(corpus.windows.emplace_back(std::move(window)));
  };
  add(tokenizer.encode_plain(unicode::with_unix_newlines(without_bom(options.text ? *options.text : built_in_text()))));
  if (!options.text) {
    Findings().attempt("template", [&] {
      add(tokenizer.encode_plain(render_chat(vocabulary, built_in_chat(), {.add_generation_prompt = false})));
    });
  }
  if (corpus.targets().empty())
    throw Error("verify", "no position is left to score",
                "Give more text, raise --tokens or --context, or lower --skip");
  return corpus;
}

double narrowest_bits(const Model& model) {
  double bits = bits_per_value(Type::F32);
  for (const Weight& weight : model.weights) bits = std::min(bits, bits_per_value(weight.tensor.type));
  return bits;
}

std::string commonest_type(const Checkpoint& checkpoint) {
  std::map<Type, int64_t> counts;
  for (const Tensor& tensor : checkpoint.tensors) counts[tensor.type] += tensor.elements();
  const auto most = std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
  return most == counts.end() ? "" : std::string(name_of(most->first));
}

void take_findings(const Section& section, Stage& stage) {
  for (const Finding& finding : section.findings.all) {
    if (finding.severity != Severity::Note)
      (finding.severity == Severity::Error ? stage.failures : stage.warnings).push_back(finding.cause);
  }
}

/// For a stage that has nothing to compare with.
void take_section(const Section& section, Stage& stage) {
  take_findings(section, stage);
  stage.ran = section.skipped.empty();
  stage.summary = stage.ran ? "checked by itself" : section.skipped;
}

/// Runs `action`, and fails the stage with any error that it throws.
template <class Action>
void attempt(Stage& stage, const Action& action) {
  Findings findings;
  if (!findings.attempt(stage.name, action)) stage.failures.push_back(findings.first_error()->cause);
}

}  // namespace

/// The stages, for one file.
class Verifier::Job {
 public:
  Job(Verifier& verifier, const Location& location)
      : verifier_(verifier),
        pool_(verifier.pool_),
        progress_(verifier.options_.progress),
        source_(verifier.source_ ? &*verifier.source_ : nullptr),
        reference_(verifier.reference_ ? &*verifier.reference_ : nullptr),
        file_(check_model(location, {.checksums = true,
                                     .values = !source_,
                                     .threads = pool_.size(),
                                     .progress = progress_,
                                     .projector = verifier.options_.projector})) {}

  Verification run() {
    const Checkpoint& checkpoint = file_.checkpoint;
    if (!file_.model && !file_.findings().first_error()) describe_model(checkpoint);  // Names the known families.
    if (file_.model && verifier_.options_.projector && checkpoint.container != Container::Gguf)
      throw Error("--mmproj", checkpoint.where + " is no GGUF, and so has no vision file", "Leave the option out");
    result_.where = checkpoint.where;
    result_.type = commonest_type(checkpoint);
    for (const SourcePtr& file : checkpoint.weight_files) result_.bytes += file->size();
    if (reference_ == nullptr && checkpoint.bundle) attempt(result_.tensors, [&] { load_record(); });
    if (reference_ != nullptr) result_.against = reference_->name;

    structure();
    text();
    timed(result_.tensors, &Job::tensors);
    if (!result_.writes_text) {
      const std::string why = file_.model ? file_.model->why_no_text : "";
      result_.logits.summary = why.empty() ? "the source does not write text" : why;
      result_.generation.summary = "lfmtool does not run encoders or drafts";
      return std::move(result_);
    }
    if (file_.model && std::ranges::all_of(checkpoint.tensors, can_run, &Tensor::type)) {
      attempt(result_.logits, [&] { program_ = lower(*file_.model, {}, progress_); });
    }
    result_.logits.summary = result_.generation.summary = "the file cannot be run";
    if (program_ && (reference_ != nullptr || file_.tokenizer)) timed(result_.logits, &Job::logits);
    if (program_ && file_.tokenizer) timed(result_.generation, &Job::generation);
    if (file_.model && (file_.model->vision || source_sees()))
      timed(result_.vision.emplace(Stage{"vision"}), &Job::vision);
    return std::move(result_);
  }

 private:
  static bool can_run(Type type) { return type != Type::Unknown && (!is_quantized(type) || can_decode(type)); }

  void timed(Stage& stage, void (Job::*work)()) {
    const auto started = std::chrono::steady_clock::now();
    (this->*work)();
    stage.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  }

  void load_record() {
    std::optional<std::string> record = file_.checkpoint.asset(kRecordAsset);
    if (!record || verifier_.options_.text) return;
    reference_ = &record_.emplace(read_reference(*memory_source(file_.checkpoint.where, *std::move(record))));
    record_->name = "its record of " + record_->name;
  }

  void structure() {
    Stage& stage = result_.structure;
    const bool source_is_mute = source_ != nullptr && !source_->model.why_no_text.empty();
    result_.writes_text = !source_is_mute && (!file_.model || file_.model->why_no_text.empty());
    // That is a fault only if the reference writes text.
    if (file_.model && (reference_ == nullptr || source_is_mute))
      std::erase_if(file_.config.findings.all, [](const Finding& finding) { return finding.id == kNotAChatModel; });
    take_findings(file_.files, stage);
    take_section(file_.config, stage);
    if (reference_ == nullptr || !file_.model) return;
    compare_settings(reference_->profile->at("settings"), settings_profile(*file_.model, file_.checkpoint.container),
                     stage);
  }

  void text() {
    if (reference_ == nullptr || !file_.tokenizer || (source_ != nullptr && !source_->tokenizer)) {
      take_section(file_.vocabulary, result_.tokenizer);
      take_section(file_.chat, result_.chat_template);
      // The source's tokenizer did load, so the file's is of another kind.
      if (reference_ != nullptr && file_.model && !file_.tokenizer && result_.tokenizer.failures.empty())
        result_.tokenizer.failures.push_back(file_.vocabulary.skipped);
      return;
    }
    const Json& profile = *reference_->profile;
    attempt(result_.tokenizer, [&] {
      compare_tokenizers(profile.at("tokenizer"), tokenizer_profile(*file_.tokenizer), result_.tokenizer);
    });
    compare_templates(profile.at("template"), template_profile(file_.tokenizer->vocabulary()), result_.chat_template);
  }

  void tensors() {
    Stage& stage = result_.tensors;
    take_findings(file_.checksums, stage);
    if (!file_.model) {
      stage.summary = "the file's tensors do not form a model";
    } else if (source_ != nullptr) {
      result_.tensor_errors = compare_tensors(arranged_source(), *file_.model, pool_, progress_, stage);
    } else {
      take_findings(file_.values, stage);
      stage.ran = record_.has_value();
      stage.summary = record_ ? "checksums compared" : "no source to compare with; looked for NaN and all-zero tensors";
    }
  }

  bool source_sees() const { return reference_ != nullptr && reference_->profile->contains(kSeesKey); }

  void vision() {
    const Vision* right = source_ != nullptr ? source_->model.vision.get() : nullptr;
    verify_vision(right, file_.model->vision.get(), pool_, progress_, result_);
    // A bundle's own record needs no tower, since its checksums cover it.
    if (reference_ == nullptr || record_ || right != nullptr || !file_.model->vision) return;
    Stage& stage = result_.vision.value();
    stage.ran = false;
    stage.warnings.emplace_back(
        source_ != nullptr ? "the file takes images, and the source does not"
                           : "a saved reference holds no vision tower, so give the source to compare this one");
  }

  Model arranged_source() const {
    return arranged_like(source_->model, *file_.model, file_.checkpoint.container == Container::Gguf);
  }

  void logits() {
    Stage& stage = result_.logits;
    const Model& model = *file_.model;
    if (reference_ != nullptr && reference_->vocabulary != model.settings.vocabulary) {
      stage.summary = "the vocabularies differ in size";
      return;
    }
    const Corpus corpus =
        reference_ != nullptr ? reference_->corpus : make_corpus(*file_.tokenizer, model, verifier_.options_);
    const std::vector<TokenId> targets = corpus.targets();
    const Scorer scorer{targets, source_ != nullptr ? &verifier_.source_pass() : nullptr,
                        reference_ != nullptr ? &reference_->top : nullptr};
    std::optional<Pass> pass;
    attempt(stage, [&] { pass.emplace(model, corpus, verifier_.compute(), "running the file", progress_); });
    if (!pass) return;
    const std::vector<Score> scores = scorer.score(*pass, pool_, progress_);
    result_.positions = std::ssize(scores);
    stage.summary = fmt::format("{} positions compared", scores.size());
    if (std::ranges::contains(scores, HUGE_VAL, &Score::loss)) {
      stage.failures.emplace_back("the file computes logits that are not finite");
      if (source_ != nullptr) name_first_layer(*pass, run_twin(corpus));
      return;
    }
    result_.perplexity = perplexity_of(scores);
    step_through(corpus, *pass, scorer);
    if (reference_ != nullptr) return judge_divergence(corpus, *pass, scorer, divergence_of(scores));
    stage.summary = "no source to compare with; the logits are finite";
    if (*result_.perplexity > static_cast<double>(model.settings.vocabulary) / 2)
      stage.warnings.emplace_back("the model predicts the text hardly better than chance");
  }

  Pass run_twin(const Corpus& corpus) const {
    return {twin_of(arranged_source(), *file_.model), corpus, verifier_.compute(), "measuring what these types lose",
            progress_};
  }

  void judge_divergence(const Corpus& corpus, const Pass& pass, const Scorer& scorer, const Divergence& divergence) {
    result_.logits.ran = true;
    result_.divergence = divergence;
    if (divergence.kl_mean <= thresholds::kKlNoise) return;
    std::optional<Pass> twin;
    if (source_ != nullptr) twin.emplace(run_twin(corpus));
    const double expected = twin ? divergence_of(scorer.score(*twin, pool_, progress_)).kl_mean
                                 : reference_->expected_kl(narrowest_bits(*file_.model));
    result_.expected_kl = expected;
    if (divergence.kl_mean <= thresholds::kKl * expected + thresholds::kKlNoise) return;
    result_.logits.failures.push_back(
        fmt::format("the mean KL is {:.3g}, where these types should give {:.3g}", divergence.kl_mean, expected));
    if (twin) name_first_layer(pass, *twin);
  }

  void name_first_layer(const Pass& pass, const Pass& twin) {
    const std::vector<double> found = pass.drift_from(*source_->pass), expected = twin.drift_from(*source_->pass);
    for (int i = 0; i < std::ssize(found); ++i) {
      if (found[i] <= thresholds::kLayerError * expected[i] + thresholds::kLayerNoise) continue;
      result_.first_diverging_layer = i - 1;
      return result_.logits.failures.push_back(
          fmt::format("the hidden states first diverge in {}: by {:.3g}%, where {:.3g}% is expected",
                      i == 0 ? "the embedding" : fmt::format("layer {}", i - 1), 100 * found[i], 100 * expected[i]));
    }
    if (found.size() == expected.size())
      result_.logits.failures.emplace_back("no single layer stands out, so look at the final norm and the head");
  }

  /// Runs some positions a token at a time, as generation does. State that is lost between tokens shows only so.
  void step_through(const Corpus& corpus, const Pass& pass, const Scorer& scorer) {
    const std::span<const TokenId> window = corpus.windows.front();
    const int64_t end =
        std::min({std::ssize(window) - 1, corpus.skip + kGateStart + kGatePositions, program_->settings.context});
    const int64_t start = std::max(end - kGatePositions, corpus.skip), count = end - start, width = pass.vocabulary();
    if (count <= 0) return;
    Session session(*program_, Precision::Standard, verifier_.compute());
    if (start > 0) session.feed(window.first(start));
    const std::vector<float> batched = pass.logits(start - corpus.skip, count);
    std::vector<float> stepped;
    std::vector<double> distances;
    for (int64_t i = 0; i < count; ++i) {
      const std::span<const float> row = session.feed(window.subspan(start + i, 1));
      stepped.append_range(row);
      distances.push_back(relative_distance(std::span(batched).subspan(i * width, width), row));
    }
    std::ranges::sort(distances);
    result_.stepping_error = distances[count / 2];
    const std::vector<Score> scores = scorer.score(start - corpus.skip, count, stepped, pool_);
    if (*result_.stepping_error > thresholds::kSteppingError) {
      // Rounding alone can do this to a touchy model, but it takes neither path further from the source than the other.
      const double batch_kl = divergence_of(scorer.score(start - corpus.skip, count, batched, pool_)).kl_median;
      const bool worse = divergence_of(scores).kl_median > thresholds::kKl * batch_kl + thresholds::kKlNoise;
      (worse ? result_.logits.failures : result_.logits.warnings)
          .push_back(fmt::format("logits computed a token at a time differ from those of a batch by {:.3g}%",
                                 100 * *result_.stepping_error));
    }
    if (reference_ == nullptr) return;
    Gate& gate = result_.gate.emplace();
    for (const Score& score : scores) {
      ++gate.positions;
      gate.agreed += score.agrees ? 1 : 0;
      gate.near_ties += !score.agrees && score.regret < thresholds::kNearTie ? 1 : 0;
    }
  }

  /// Small and very lossy models write badly through no fault of the file, so bad text alone only warns.
  void generation() {
    Stage& stage = result_.generation;
    attempt(stage,
            [&] { result_.samples = generate_samples(*program_, *file_.tokenizer, verifier_.compute(), progress_); });
    if (result_.samples.empty()) return;
    stage.ran = true;
    stage.summary = fmt::format("{} greedy replies", result_.samples.size());
    const bool suspect =
        source_ != nullptr && result_.logits.status() == Status::Failed && fits_in_memory(source_->model, 0.5);
    for (size_t i = 0; i < result_.samples.size(); ++i) {
      const Sample& sample = result_.samples[i];
      if (sample.problem.empty()) continue;
      if (suspect && !source_->samples)
        source_->samples = generate_samples(lower(source_->model, {}, progress_), source_->tokenizer.value(),
                                            verifier_.compute(), progress_);
      const bool fails = suspect && (*source_->samples)[i].problem.empty();
      (fails ? stage.failures : stage.warnings)
          .push_back(fmt::format("the reply to \"{}\" {}{}", sample.prompt, sample.problem,
                                 fails ? ", unlike the source's" : ""));
    }
  }

  Verifier& verifier_;
  ThreadPool& pool_;
  const Progress& progress_;
  Source* source_;
  const Reference* reference_;
  Checked file_;
  std::optional<Reference> record_;
  std::optional<Program> program_;
  Verification result_;
};

const Stage* Verification::first_failed() const {
  for (const Stage* stage : stages()) {
    if (stage->status() == Status::Failed) return stage;
  }
  return nullptr;
}

Verdict Verification::verdict() const {
  if (first_failed() != nullptr) return Verdict::Broken;
  if (!writes_text && tensors.ran) return Verdict::Unrun;
  if (!perplexity) return Verdict::Inconclusive;
  if (!divergence) return Verdict::Works;
  return divergence->kl_mean > thresholds::kKlNoise ? Verdict::Lossy : Verdict::Faithful;
}

Verifier::Verifier(VerifyOptions options) : options_(std::move(options)), pool_(options_.threads) {}

Verifier::Verifier(Reference saved, VerifyOptions options) : Verifier(std::move(options)) {
  reference_ = std::move(saved);
}

Verifier::Verifier(const Checkpoint& source, Model model, VerifyOptions options) : Verifier(std::move(options)) {
  std::optional<Tokenizer> tokenizer;
  Corpus corpus;
  const auto profile = std::make_shared<Json>();
  if (!lacks_tokenizer(source, model)) {
    corpus = make_corpus(tokenizer.emplace(load_vocabulary(source)), model, options_);
    (*profile)["template"] = template_profile(tokenizer->vocabulary());
    (*profile)["tokenizer"] = tokenizer_profile(*tokenizer);
  }
  // A draft is never run, and its target's weights count among its files.
  if (model.family->purpose != Purpose::Draft) hold_remote_files(source, options_.progress);
  drop_redundant_head(model);
  (*profile)["settings"] = settings_profile(model, source.container);
  if (model.vision) (*profile)[kSeesKey] = true;
  reference_ = {source.location.name, profile, model.settings.vocabulary, std::move(corpus)};
  source_.emplace(Source{std::move(model), tokenizer});
}

Verification Verifier::verify(const Location& file) {
  Findings found_again;  // The job opens the same files, and reports what is wrong with them.
  if (file.remote) hold_remote_files(open_checkpoint(file, found_again), options_.progress);
  return Job(*this, file).run();
}

const Pass& Verifier::source_pass() {
  Source& source = source_.value();
  if (source.pass) return *source.pass;
  Pass pass(source.model, reference_->corpus, compute(), "running the source", options_.progress);
  if (!std::isfinite(max_magnitude(pass.logits(std::ssize(reference_->corpus.targets()) - 1, 1))))
    throw Error(source.model.where, "the source computes logits that are not finite",
                "Try `lfmtool check --values` on it");
  return source.pass.emplace(std::move(pass));
}

Reference Verifier::with_top_tokens(int64_t width) {
  Reference saved = reference_.value();
  saved.top = top_tokens(source_pass(), saved.corpus.targets(), width, pool_);
  return saved;
}

ExpectedLoss Verifier::measure_loss(const Reference& reference, const Model& model) {
  const std::vector<TokenId> targets = reference.corpus.targets();
  const Pass pass(model, reference.corpus, compute(), "measuring for the reference", options_.progress);
  return {narrowest_bits(model),
          divergence_of(Scorer{targets, nullptr, &reference.top}.score(pass, pool_, options_.progress)).kl_mean};
}

std::string Verifier::save_reference() {
  Reference saved = with_top_tokens(kSavedWidth);
  for (const Type type : {Type::Q2_K, Type::Q4_0, Type::Q8_0, Type::BF16}) {
    const Model model = rounded(
        source_->model, [&](const Weight& weight) { return is_quantizable(weight.role) ? type : weight.tensor.type; });
    // Rows that do not fit the type, or a source that is narrower already, say nothing about it.
    if (narrowest_bits(model) == bits_per_value(type)) saved.losses.push_back(measure_loss(saved, model));
  }
  if (saved.losses.empty()) saved.losses.push_back(measure_loss(saved, source_->model));
  return write_reference(saved);
}

std::string Verifier::record_for(const Model& file) {
  Reference record = with_top_tokens(kRecordWidth);
  record.losses = {measure_loss(record, file)};
  return write_reference(record);
}

}  // namespace lfm
