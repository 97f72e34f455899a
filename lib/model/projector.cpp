#include "lib/model/projector.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "formats/ascii.h"
#include "formats/gguf.h"
#include "lib/model/vision_settings.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;

/// Such as "bf16", "q4_k_m" or "iq4_xs".
bool names_a_type(std::string_view word) {
  const size_t digit = word.find_first_of("0123456789");
  constexpr std::string_view kKinds[] = {"f", "bf", "fp", "q", "iq", "int"};
  return digit != std::string_view::npos && std::ranges::contains(kKinds, word.substr(0, digit));
}

struct FileName {
  explicit FileName(const std::string& whole) : path(whole) {
    const std::optional<SplitName> split = SplitName::parse(whole);
    stem = split ? fs::path(split->prefix).filename() : fs::path(whole).stem();
    const std::string name = lowercase(stem);
    for (size_t start = 0, end = 0; start < name.size(); start = end + 1) {
      end = std::min(name.find_first_of("-.", start), name.size());
      const std::string word = name.substr(start, end - start);
      is_projector |= word == "mmproj";
      if (word != "mmproj") (names_a_type(word) ? type : model) += word + "-";
    }
  }

  std::string path, stem;
  std::string model, type;  ///< The words that are left of the name.
  bool is_projector = false;
};

bool can_see(const Model& model) {
  return std::ranges::any_of(model.family->wrappers, [](const Wrapper& wrapper) { return wrapper.vision != nullptr; });
}

/// Another model's tower may fit and would give nonsense, so the names must agree, but for their types.
std::optional<Location> find_beside(const Checkpoint& checkpoint) {
  const Location& location = checkpoint.location;
  const FileName own(location.file.empty() ? checkpoint.where : location.file);
  const fs::path folder = fs::path(location.file).parent_path();
  std::vector<FileName> projectors;
  std::set<std::string> models;
  for (const FileEntry& file : location.files->list()) {
    if (!lowercase(file.path).ends_with(".gguf") || fs::path(file.path).parent_path() != folder) continue;
    const FileName name(file.path);
    if (name.is_projector) {
      projectors.push_back(name);
    } else {
      models.insert(name.model);
    }
  }
  const auto fit = [&](const FileName& name) {
    if (name.stem == projector_path(own.stem)) return 4;
    if (name.model == own.model) return name.type == own.type ? 3 : 2;
    // Without a type, mmproj-model.gguf is the companion of some model.gguf.
    const bool is_bare = name.model.empty() || (name.model == "model-" && !name.type.empty());
    return is_bare && models.size() == 1 ? 1 : 0;
  };
  const auto best = std::ranges::max_element(projectors, {}, fit);
  if (best == projectors.end() || fit(*best) == 0) return std::nullopt;
  return Location{.files = location.files, .file = best->path, .name = best->path, .remote = location.remote};
}

}  // namespace

fs::path projector_path(const fs::path& model) {
  return fs::path(model).replace_filename("mmproj-" + model.filename().string());
}

void require_no_stale_projector(const Model& model, const fs::path& output) {
  std::error_code absent;
  if (model.vision || !can_see(model) || !fs::exists(projector_path(output), absent)) return;
  throw Error(projector_path(output), "this would pass for the vision tower of the output, which has none",
              "Remove it, or choose another name");
}

void attach_projector(Checkpoint& checkpoint, Model& model, const std::optional<Location>& named, Findings& findings) {
  const std::vector<Wrapper>& wrappers = model.family->wrappers;

  if (named && checkpoint.container != Container::Gguf)
    throw Error("--mmproj", "only a GGUF keeps its vision tower in another file", "Leave the option out");
  if (checkpoint.container != Container::Gguf || (!named && !can_see(model))) return;
  const std::optional<Location> location = named ? named : find_beside(checkpoint);
  if (!location) return;
  Findings own;
  own.attempt("mmproj", [&] {
    const Checkpoint file = open_checkpoint(*location, own);
    if (own.first_error()) return;
    const std::string type = projector_type(file.metadata);
    if (type.empty())
      throw Error(file.where, "this is not an mmproj file", "Name the model's vision file with --mmproj");
    const Wrapper* wrapper = find_vision_wrapper(type, true);
    if (std::ranges::none_of(wrappers, [&](const Wrapper& one) { return &one == wrapper; })) {
      return own.add(
          "mmproj-kind", named ? Severity::Error : Severity::Warning, file.where,
          fmt::format("its projector {:.60} is not implemented for {} models", type, model.family->model_type),
          "Use the language model alone");
    }
    Vision vision = describe_vision(file, *wrapper, model.settings.hidden, own);
    if (own.first_error()) return;
    model.vision = std::make_shared<const Vision>(std::move(vision));
    checkpoint.weight_files.append_range(file.weight_files);
  });
  findings.all.append_range(own.all);
}

}  // namespace lfm
