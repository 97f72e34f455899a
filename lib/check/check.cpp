#include "lib/check/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "lib/model/causal.h"
#include "lib/model/projector.h"
#include "lib/model/vision_settings.h"

namespace lfm {
namespace {

void check_purpose(const Checkpoint& checkpoint, Findings& findings) {
  if (checkpoint.asset("modules.json") || checkpoint.asset("config_sentence_transformers.json")) {
    findings.add("embedding-model", Severity::Warning, checkpoint.where,
                 "there are sentence-transformers files, so this model is trained to embed text and not to write it",
                 "Use it with sentence-transformers");
  }
}

/// An mmproj file by itself.
void check_projector(Checked& checked) {
  const std::string type = projector_type(checked.checkpoint.metadata);
  if (const Wrapper* wrapper = find_vision_wrapper(type, true)) {
    describe_vision(checked.checkpoint, *wrapper, std::nullopt, checked.config.findings);
  } else {
    checked.config.skipped = fmt::format("the projector {:.60} is not implemented", type);
  }
}

/// Sizes that a GGUF states once more, although its tensors fix them.
void repair_sizes(const Checkpoint& checkpoint, const Family& family, std::vector<Repair>& repairs) {
  struct Size {
    const char *key, *tensor;
    size_t from_end;
  };
  for (const Size& size : {Size{"feed_forward_length", ".ffn_down.weight", 1},
                           {"expert_feed_forward_length", ".ffn_down_exps.weight", 1},
                           {"expert_count", ".ffn_down_exps.weight", 3},
                           {"shortconv.l_cache", ".shortconv.conv.weight", 1},
                           {"embedding_length", "token_embd.weight", 1},
                           {"vocab_size", "token_embd.weight", 2}}) {
    std::vector<int64_t> found;
    for (const Tensor& tensor : checkpoint.tensors) {
      if (tensor.name.ends_with(size.tensor) && tensor.shape.size() >= size.from_end)
        found.push_back(tensor.shape[tensor.shape.size() - size.from_end]);
    }
    if (found.empty() || std::ranges::min(found) != std::ranges::max(found)) continue;
    const std::string key = fmt::format("{}.{}", family.gguf_architecture, size.key);
    const std::optional<std::vector<int64_t>> stated = checkpoint.metadata.integers(key);
    if (stated && !std::ranges::contains(*stated, found.front()))
      repairs.push_back({key, static_cast<uint32_t>(found.front())});
  }
}

void check_config(Checked& checked, const CheckOptions& options) {
  const Checkpoint& checkpoint = checked.checkpoint;
  Findings& findings = checked.config.findings;
  const bool gguf = checkpoint.container == Container::Gguf, whole = !checked.files.findings.first_error();
  const Json config = json_asset(checkpoint, "config.json");
  if (!findings.attempt(kNotAChatModel, [&] { require_causal(checkpoint); })) {
    Findings own;
    checked.model = describe_model(checkpoint, own);
    for (const Finding& finding : own.all) {
      if (finding.cause != findings.first_error()->cause) findings.all.push_back(finding);
    }
    return;
  }
  check_purpose(checkpoint, findings);

  const Json stated = config.value("model_type", Json());
  const std::string name = gguf                 ? checkpoint.metadata.string("general.architecture").value_or("")
                           : stated.is_string() ? stated.get<std::string>()
                                                : "";
  const auto key = gguf ? &Family::gguf_architecture : &Family::model_type;
  const Family* family = find_family(name, key);
  if (!name.empty() && family == nullptr) {
    checked.config.skipped = unknown_family(checkpoint.where, name, key).cause();
    return;
  }
  checked.model = describe_model(checkpoint, findings);
  if (checked.model) attach_projector(checked.checkpoint, *checked.model, options.projector, findings);
  if (checked.model && checked.model->family->uniform_window && checked.model->settings.has_window()) {
    findings.add("window-ignored", Severity::Warning, checkpoint.where,
                 fmt::format("each layer sees only the last {} tokens, which llama.cpp ignores in this model's GGUF",
                             checked.model->settings.window),
                 "Give llama.cpp no longer a context than that");
  }
  if (!whole) {
    // The tensors of a file that did not open are reported with that file.
    std::erase_if(findings.all, [](const Finding& finding) { return finding.id.starts_with("missing-"); });
    checked.config.skipped = "not all weight files can be read, so tensors may be missing unnoticed";
  } else if (gguf && !checked.model && family != nullptr) {
    repair_sizes(checkpoint, *family, checked.repairs);
  }
}

void run_checks(Checked& checked, const CheckOptions& options) {
  const Checkpoint& checkpoint = checked.checkpoint;
  const auto run = [](Section& section, const auto& action) { section.findings.attempt(section.name, action); };
  // A single file that is damaged takes its settings and tokenizer with it.
  const bool lost = checkpoint.container == Container::Gguf
                        ? checkpoint.metadata.entries().empty()
                        : checkpoint.weight_files.empty() && !checkpoint.location.file.empty();
  if (lost && checked.files.findings.first_error()) {
    for (Section* section : {&checked.config, &checked.vocabulary, &checked.chat, &checked.checksums, &checked.values})
      section->skipped = "the file cannot be read";
    return;
  }
  bool is_projector = false;
  run(checked.config, [&] {
    is_projector = !projector_type(checkpoint.metadata).empty();
    is_projector ? check_projector(checked) : check_config(checked, options);
  });
  if (is_projector) {
    checked.vocabulary.skipped = checked.chat.skipped = "an mmproj file has no tokenizer";
  } else {
    run(checked.vocabulary, [&] { check_vocabulary(checked, options.portability); });
    run(checked.chat, [&] { check_chat(checked); });
  }
  run(checked.checksums, [&] { check_checksums(checked, options); });
  run(checked.values, [&] { check_values(checked, options); });
}

}  // namespace

Findings Checked::findings() const {
  Findings merged;
  for (const Section* section : sections()) merged.all.append_range(section->findings.all);
  return merged;
}

Checked check_model(const Location& location, const CheckOptions& options) {
  Checked checked;
  checked.checkpoint = open_checkpoint(location, checked.files.findings);
  // A named file that does not open would otherwise go by the name of its folder.
  if (checked.checkpoint.weight_files.empty() && !location.file.empty()) checked.checkpoint.where = location.name;
  run_checks(checked, options);
  return checked;
}

Checked check_model(Checkpoint checkpoint, const CheckOptions& options) {
  Checked checked{.checkpoint = std::move(checkpoint)};
  run_checks(checked, options);
  return checked;
}

Findings require_convertible(const Checked& checked) {
  checked.files.findings.throw_first_error();
  if (!checked.model) {
    // What stands in the way of an encoder or a draft is not that it is one.
    if (!std::ranges::contains(checked.config.findings.all, kNotAChatModel, &Finding::id))
      checked.config.findings.throw_first_error();
    describe_model(checked.checkpoint);  // Throws, naming the families that are known.
  }
  Findings findings = checked.config.findings;
  const auto is_purpose = [](const Finding& finding) { return finding.id == kNotAChatModel; };
  std::erase_if(findings.all, is_purpose);
  findings.throw_first_error();
  findings = checked.findings();
  std::erase_if(findings.all, is_purpose);
  for (Finding& finding : findings.all) {
    if (finding.id == "too-many-tokens") throw Error(finding.where, finding.cause, finding.fix);
    finding.severity = std::min(finding.severity, Severity::Warning);
  }
  // An output that needs the tokenizer refuses it in the same words.
  if (!checked.tokenizer) std::erase_if(findings.all, [](const Finding& finding) { return finding.id == "tokenizer"; });
  return findings;
}

}  // namespace lfm
