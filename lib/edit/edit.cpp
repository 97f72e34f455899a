#include "lib/edit/edit.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "formats/gguf.h"
#include "formats/output_file.h"
#include "lib/check/check.h"
#include "lib/edit/values.h"
#include "lib/model/vision_settings.h"
#include "lib/text/unicode.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;

struct Rewrite {
  fs::path target;
  GgufFile file;
};

/// A link is followed, except into a Hub cache, whose blobs are named after their content and shared.
fs::path target_of(const fs::path& path) {
  const fs::path real = fs::canonical(path);
  return real.parent_path().filename() == "blobs" ? fs::canonical(fs::absolute(path).parent_path()) / path.filename()
                                                  : real;
}

void apply_options(const EditOptions& options, GgufMetadata& metadata) {
  const auto require_free = [&](const std::string& key) {
    if (key.starts_with("split."))
      throw Error(metadata.where(), key + " ties the parts of a model together", "Use `lfmtool convert` to split anew");
  };
  for (const std::string& key : options.remove) {
    require_free(key);
    if (!metadata.erase(key))
      throw Error(metadata.where(), "there is no key " + key + " to remove",
                  "List the keys with `lfmtool inspect --metadata`");
  }
  for (const std::string& assignment : options.set) {
    GgufMetadata::Entry entry = parse_assignment(assignment, metadata);
    require_free(entry.first);
    metadata.set(std::move(entry.first), std::move(entry.second));
  }
  if (options.chat_template && projector_type(metadata).empty())
    metadata.set("tokenizer.chat_template", unicode::with_unix_newlines(without_bom(*options.chat_template)));
}

/// One repair can uncover the next: a marker must be a special token before it is seen to end a turn.
Checked repair(Checked checked) {
  constexpr int kRounds = 3;
  for (int round = 0; round < kRounds && !checked.repairs.empty(); ++round) {
    GgufMetadata& metadata = checked.checkpoint.metadata;
    for (const Repair& change : checked.repairs) {
      if (change.value) {
        metadata.set(change.key, *change.value);
      } else {
        metadata.erase(change.key);
      }
    }
    checked = check_model(std::move(checked.checkpoint));
  }
  return checked;
}

/// Refuses an edit after which a part of the model no longer loads. What is merely unwise is left to the user.
void require_no_new_damage(const Checked& before, const Checked& after) {
  const auto refuse = [&](const std::string& cause) {
    throw Error(after.checkpoint.where, "after this edit, " + cause, "Correct the edit, or add --force");
  };
  const auto refuse_for = [&](const Section& section) {
    const Finding* error = section.findings.first_error();
    refuse(error != nullptr          ? error->cause
           : section.skipped.empty() ? "the file holds no language model"
                                     : section.skipped);
  };
  const auto has = [](const Section& section, std::string_view id) {
    return std::ranges::contains(section.findings.all, id, &Finding::id);
  };
  if (before.model && !after.model) refuse_for(after.config);
  // llama.cpp knows many more pre-tokenizers than we do, so an unknown one stays a warning.
  if (before.tokenizer && !after.tokenizer && !has(after.vocabulary, "unknown-split")) refuse_for(after.vocabulary);
  for (const Finding& finding : after.chat.findings.all) {
    if (finding.id == "template-fails" && !has(before.chat, finding.id)) refuse(finding.cause);
  }
}

std::vector<KeyEdit> changes_between(const GgufMetadata& before, const GgufMetadata& after) {
  std::vector<KeyEdit> changes;
  std::map<std::string_view, const GgufValue*> olds, news;
  for (const auto& [key, value] : before.entries()) olds[key] = &value;
  for (const auto& [key, value] : after.entries()) news[key] = &value;
  for (const auto& [key, value] : before.entries()) {
    if (!news.contains(key)) changes.push_back({key, value, std::nullopt});
  }
  for (const auto& [key, value] : after.entries()) {
    const GgufValue* old = olds[key];
    if (old == nullptr || *old != value)
      changes.push_back({key, old != nullptr ? std::optional(*old) : std::nullopt, value});
  }
  return changes;
}

/// As when llama.context_length is set in an LFM2.
void warn_of_foreign_keys(const GgufMetadata& metadata, EditedFile& file) {
  const std::string own = metadata.string("general.architecture").value_or("");
  for (const KeyEdit& change : file.changes) {
    const std::string prefix = change.key.substr(0, change.key.find('.'));
    if (!change.after || prefix == own || find_family(prefix, &Family::gguf_architecture) == nullptr) continue;
    file.remaining.add("unknown-key", Severity::Warning, metadata.where(),
                       change.key + " has no effect, because the architecture is " + own,
                       "Set " + own + change.key.substr(prefix.size()) + " instead");
  }
}

EditedFile plan_edit(const std::string& path, const EditOptions& options, GgufFile& file) {
  if (file.metadata.integer("split.no").value_or(0) != 0)
    throw Error(path, "only the first part of a split model holds its metadata", "Edit the part numbered 00001");
  const Checked before = check_model(open_checkpoint(path));
  Checkpoint edited = before.checkpoint;
  apply_options(options, edited.metadata);
  Checked after = check_model(std::move(edited));
  if (options.fix) after = repair(std::move(after));
  if (!options.force) require_no_new_damage(before, after);

  EditedFile result{path, changes_between(file.metadata, after.checkpoint.metadata), after.findings()};
  std::erase_if(result.remaining.all, [](const Finding& finding) { return finding.severity == Severity::Note; });
  warn_of_foreign_keys(after.checkpoint.metadata, result);
  file.metadata = std::move(after.checkpoint.metadata);
  return result;
}

void write(const Rewrite& rewrite, const OutputFile& output, const Progress& progress) {
  const std::vector<Tensor>& tensors = rewrite.file.tensors;
  const GgufLayout layout = lay_out_gguf(rewrite.file.metadata, tensors);
  output.set_permissions(fs::status(rewrite.target).permissions());
  output.resize(layout.file_bytes);
  std::vector<std::byte> buffer(4 << 20);
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (uint64_t done = 0; done < tensors[i].bytes; done += buffer.size()) {
      if (progress) progress("copying tensors", layout.offsets[i] + done, layout.file_bytes);
      const MutableBytes piece = std::span(buffer).first(std::min<uint64_t>(buffer.size(), tensors[i].bytes - done));
      tensors[i].source->read(tensors[i].offset + done, piece);
      output.write(layout.offsets[i] + done, piece);
    }
    output.start_sync();
  }
  output.write(0, layout.header);
  output.sync();
}

}  // namespace

std::vector<EditedFile> edit_files(std::span<const std::string> paths, const EditOptions& options,
                                   const Progress& progress) {
  std::vector<EditedFile> results;
  std::vector<Rewrite> rewrites;
  std::set<fs::path> seen;
  for (const std::string& path : paths) {
    const SourcePtr source = open_local_file(path);
    if (!is_gguf(*source))
      throw Error(path, "this is not a GGUF file", "Edit a folder's own files, and convert it again");
    Rewrite rewrite{target_of(path), read_gguf(source)};
    if (!seen.insert(rewrite.target).second) continue;
    results.push_back(plan_edit(path, options, rewrite.file));
    if (!results.back().changes.empty() && !options.dry_run) rewrites.push_back(std::move(rewrite));
  }
  std::deque<OutputFile> outputs;
  for (const Rewrite& rewrite : rewrites) write(rewrite, outputs.emplace_back(rewrite.target), progress);
  for (OutputFile& output : outputs) output.commit(true);
  return results;
}

}  // namespace lfm
