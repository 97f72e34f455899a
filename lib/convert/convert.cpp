#include "lib/convert/convert.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "formats/gguf.h"
#include "lib/convert/approval.h"
#include "lib/convert/assets.h"
#include "lib/convert/journal.h"
#include "lib/convert/stream.h"
#include "lib/model/forms.h"
#include "lib/model/projector.h"
#include "lib/model/source_guard.h"
#include "lib/support/thread_pool.h"
#include "lib/verify/resident.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;

/// A remote source is bound by latency, so it gets at least this many ranges in flight.
constexpr int kRemoteThreads = 12;

fs::path named_output(const ConvertOptions& options, const Recipe& recipe) {
  fs::path path = options.output.lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  std::string label = recipe.name, name = path.filename();
  if (name.empty() || name == "." || name == ".." || name == ".gguf" || name == ".lfm")
    throw Error(options.output, "this is no name for an output", "Name a new file or folder");
  if (const std::optional<SplitName> part = SplitName::parse(name); part && part->count > 1) {
    throw Error(path, "this is the name of a part of a split model",
                "Name the whole, as in " + part->prefix + ".gguf; --split-size or --part adds the numbers");
  }
  for (char& letter : label)
    letter = letter == '/' ? '_' : static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  if (const size_t slot = name.find("{type}"); slot != std::string::npos)
    return path.replace_filename(name.replace(slot, 6, label));
  if (options.recipes.size() == 1) return path;
  const size_t stem = container_of(path) == Container::Safetensors ? name.size() : name.rfind('.');
  return path.replace_filename(name.insert(stem, "-" + label));
}

/// A link to a folder is followed, since a folder cannot be renamed onto it.
fs::path output_path(const ConvertOptions& options, const Recipe& recipe) {
  fs::path path = named_output(options, recipe);
  std::error_code absent;
  if (container_of(path) != Container::Safetensors || !fs::is_symlink(path, absent) || !fs::is_directory(path, absent))
    return path;
  const fs::path target = fs::canonical(path);
  return container_of(target) == Container::Safetensors ? target : path;
}

/// The new folder is made beside the old one, and cannot be renamed onto another file system.
void require_no_mount_point(const fs::path& folder) {
  struct stat own{};
  struct stat parent{};
  if (stat(folder.c_str(), &own) == 0 && stat((folder / "..").c_str(), &parent) == 0 && own.st_dev != parent.st_dev)
    throw Error(folder, "a mount point cannot be replaced by the output", "Name a new folder inside it");
}

/// Replacing a folder deletes it, so it must hold nothing but what a conversion would put there.
void require_model_folder(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    if (name == "model.safetensors" || name == "additional_chat_templates" || is_asset_name(name)) continue;
    throw Error(folder, "the folder holds " + name + ", which replacing it would delete",
                "Choose a new folder, or empty this one");
  }
  if (!fs::exists(folder / "model.safetensors"))
    throw Error(folder, "the folder holds files, but no model", "Choose a new folder, or empty this one");
}

void check_destination(const Artifact& artifact, const Checkpoint& source, bool replace) {
  const fs::path& path = artifact.path;
  std::error_code unreadable;
  const fs::file_status status = fs::status(path, unreadable);
  if (!fs::exists(status)) return;
  require_not_source(path, source);
  const bool is_folder = artifact.container == Container::Safetensors;
  if (is_folder ? !fs::is_directory(status) : !fs::is_regular_file(status)) {
    throw Error(path, fmt::format("this exists and is not a {}", is_folder ? "folder" : "regular file"),
                "Choose another name; a file's ends in .gguf or .lfm");
  }
  if (is_folder) {
    require_no_mount_point(path);
    if (fs::is_empty(path)) return;
    require_not_source(path / "model.safetensors", source);  // The source's files may be links into it.
    require_model_folder(path);
  }
  if (!replace) throw Error(path, "the output already exists", "Add --force to replace it");
}

/// Files are renamed one by one. Were the job stopped among them, new and old ones would pass for one model.
void remove_old_companions(std::span<const Artifact> artifacts) {
  for (const Artifact& artifact : artifacts) {
    if (artifact.is_companion && unlink(artifact.path.c_str()) != 0 && errno != ENOENT)
      throw system_error(artifact.path, "cannot replace the file");
  }
}

void check_free_space(std::span<const Artifact> artifacts, int copies) {
  const fs::path folder = fs::absolute(artifacts.front().path).parent_path();
  std::error_code error;
  const uint64_t available = fs::space(folder, error).available;
  if (error) throw system_error(folder, "cannot write into the folder", error.value());
  uint64_t needed = 0;
  for (const Artifact& artifact : artifacts) {
    struct stat partial{};
    stat(Sink::partial_weights(artifact).c_str(), &partial);
    needed += copies * artifact.bytes() - std::min<uint64_t>(artifact.bytes(), partial.st_blocks * 512);
  }
  if (needed > available) {
    throw Error(folder, fmt::format("the output needs {} bytes of disk space and {} are free", needed, available),
                "Free some space or choose another disk");
  }
}

/// Empty for a source whose job is not worth resuming, or that could change unnoticed between two runs.
std::string resumable_identity(const Checkpoint& source) {
  if (!source.location.remote) return "";
  std::string identity = source.location.files->revision();
  const bool pinned = !identity.empty() && source.adapter.empty();
  for (const SourcePtr& file : source.weight_files) {
    if (!pinned && file->version().empty()) return "";
    identity += fmt::format(" {} {} {}", file->name(), file->size(), pinned ? "" : file->version());
  }
  return identity;
}

void require_checksums(const Bundle& bundle, int threads, const Progress& progress) {
  std::mutex mutex;
  uint64_t done = 0;
  ThreadPool(std::min(threads, kRemoteThreads)).for_each(std::ssize(bundle.entries), [&](int64_t index, int) {
    const BundleEntry& entry = bundle.entries[index];
    if (entry.frame_bytes != 0) return;  // Frames are checked as they are read.
    require_checksum(bundle, entry);
    const std::lock_guard lock(mutex);
    if (progress) progress("checking", done += entry.stored_bytes, bundle.file->size());
  });
}

std::vector<CalibrationTarget> targets_of(const Checkpoint& source, const ConvertOptions& options) {
  std::vector<CalibrationTarget> targets;
  for (const Recipe& recipe : options.recipes) {
    const fs::path path = output_path(options, recipe);
    const auto bytes_of = [&source, path](const Model& model, const Recipe& types) {
      return lay_out(source, make_plan(model, types, container_of(path)), path, {}).front().bytes();
    };
    targets.push_back({recipe, container_of(path), bytes_of});
  }
  return targets;
}

std::vector<Artifact> lay_out_all(const Checkpoint& source, std::span<const CalibratedOutput> outputs,
                                  const ConvertOptions& options) {
  std::vector<Artifact> artifacts;
  std::set<fs::path> paths;
  for (const auto& [model, recipe] : outputs) {
    const fs::path path = output_path(options, recipe);
    if (!paths.insert(path).second) throw Error(path, "two outputs would have this name", "Give each type once");
    std::ranges::move(lay_out(source, make_plan(model, recipe, container_of(path)), path, options.packaging),
                      std::back_inserter(artifacts));
  }
  return artifacts;
}

}  // namespace

Conversion plan_conversion(const Checkpoint& source, const Model& model, const ConvertOptions& options) {
  if (options.verify && options.packaging.part)
    throw Error("--verify", "one part of a split model cannot be run", "Use `lfmtool verify` once all parts are there");
  std::vector<CalibratedOutput> outputs;
  outputs.reserve(options.recipes.size());
  for (const Recipe& recipe : options.recipes) outputs.push_back({model, recipe});
  Conversion conversion{lay_out_all(source, outputs, options),
                        options.packaging.compress || options.calibration ||
                            (model.settings.tied_head && model.find(Role::Head) != nullptr)};
  if (!options.calibration) return conversion;
  require_text_model(model, "calibration cannot run it", "Give a --type alone");
  if (options.packaging.part)
    throw Error("--part", "each part would be calibrated apart", "Calibrate once, with --split-size alone");
  for (const CalibrationTarget& target : targets_of(source, options))
    require_calibratable(model, target, *options.calibration);
  return conversion;
}

Converted convert(const Checkpoint& source, Model model, const ConvertOptions& options, const Progress& progress) {
  drop_redundant_head(model);
  const bool is_gguf = container_of(output_path(options, options.recipes.at(0))) == Container::Gguf;
  // Calibration and an imatrix must see the columns in the output's order.
  model = with_tiled_heads(std::move(model), is_gguf);
  Converted result{plan_conversion(source, model, options).artifacts};
  const std::vector<Artifact>& artifacts = result.artifacts;
  const auto check_outputs = [&](int copies) {
    for (const Artifact& artifact : artifacts) check_destination(artifact, source, options.replace);
    check_free_space(artifacts, copies);
  };
  check_outputs(options.calibration ? 2 : 1);
  if (is_gguf) {
    for (const Recipe& recipe : options.recipes) require_no_stale_projector(model, output_path(options, recipe));
  }
  const std::optional<Activities> imatrix =
      options.imatrix ? std::optional(read_imatrix(options.imatrix, model)) : std::nullopt;
  std::optional<Verifier> verifier;
  if (options.verify) {
    verifier.emplace(source, model,
                     VerifyOptions{.threads = options.threads, .progress = progress, .device = options.device});
  }
  const int threads =
      options.threads > 0 ? options.threads : std::max(available_cpus(), source.location.remote ? kRemoteThreads : 1);

  std::optional<OutputFile> spill;
  if (options.calibration) {
    hold_remote_files(source, progress);
    if (source.bundle) require_checksums(*source.bundle, threads, progress);
    ThreadPool pool(options.threads);
    spill.emplace(artifacts.front().path.string() + ".rounded");
    const std::vector<CalibratedOutput> outputs =
        calibrate(source, model, targets_of(source, options), *options.calibration, imatrix ? &*imatrix : nullptr,
                  *spill, {pool, options.device}, progress, result.calibration.emplace());
    result.artifacts = lay_out_all(source, outputs, options);
    check_outputs(1);
  }

  using Staging = OutputFile::Staging;
  const std::string identity = options.calibration || imatrix ? "" : resumable_identity(source);
  const Journal journal(artifacts, identity);
  const std::optional<Journal::State> earlier = identity.empty() ? std::nullopt : journal.load();
  result.resumed = earlier.has_value();
  if (source.bundle && !earlier && !options.calibration) require_checksums(*source.bundle, threads, progress);
  std::deque<Sink> sinks;
  const auto keep_partials = [&](bool keep) {
    for (Sink& sink : sinks) sink.keep_partial(keep);
    if (!keep) journal.remove();
  };
  for (size_t i = 0; i < artifacts.size(); ++i) {
    const Staging staging = earlier ? Staging::Resumed : identity.empty() ? Staging::Anonymous : Staging::Named;
    sinks.emplace_back(artifacts[i], staging, earlier ? earlier->frames[i] : std::vector<WrittenFrame>());
  }
  keep_partials(result.resumed);

  try {
    Stream(artifacts, !options.calibration, imatrix ? &*imatrix : nullptr)
        .run(sinks, earlier ? earlier->chunks : 0, threads, progress, [&](int64_t chunks) {
          if (identity.empty()) return;
          journal.save(chunks, sinks);
          keep_partials(true);
        });
  } catch (const BadValue&) {
    keep_partials(false);
    throw;
  }
  keep_partials(false);
  for (Sink& sink : sinks) {
    sink.finish();
    sink.file().sync();
  }
  if (verifier) result.verifications = verify_outputs(artifacts, sinks, *verifier);
  result.rejected = !std::ranges::all_of(result.verifications, &Verification::passed);
  if (result.rejected) return result;
  if (options.replace) remove_old_companions(artifacts);
  for (Sink& sink : sinks) result.bytes.push_back(sink.commit(options.replace));
  return result;
}

}  // namespace lfm
