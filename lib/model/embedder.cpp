#include "lib/model/embedder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lfm {
namespace {

constexpr const char* kModules = "modules.json";
constexpr const char* kFix = "Use this model with sentence-transformers";

struct Module {
  std::string type, folder;
};

std::vector<Module> modules_of(const Checkpoint& checkpoint) {
  const std::string where = checkpoint.where + "/" + kModules;
  std::vector<Module> modules;
  const std::string list(without_bom(checkpoint.asset(kModules).value_or("[]")));
  const Json wrapped = parse_json_object(R"({"list":)" + list + "}", where);
  for (const Json& entry : wrapped["list"]) {
    if (!entry.is_object() || !entry.value("type", Json()).is_string() || !entry.value("path", Json()).is_string())
      throw Error(where, "this is not a list of modules, each with a type and a path", "Download it again");
    const std::string type = entry["type"], folder = entry["path"];
    if (folder.find_first_of("/\\") != std::string::npos || folder == "..")
      throw Error(where, "a module's path is not a folder beside the weights", "Download it again");
    modules.push_back({type.substr(type.rfind('.') + 1), folder});
  }
  return modules;
}

int64_t read_pooling(const Checkpoint& checkpoint, const std::string& name) {
  // In the order of GGUF's numbers, as a flag and as the value of `pooling_mode`.
  constexpr std::pair<std::string_view, const char*> kModes[] = {
      {"pooling_mode_mean_tokens", "mean"}, {"pooling_mode_cls_token", "cls"}, {"pooling_mode_lasttoken", "lasttoken"}};
  const Json config = json_asset(checkpoint, name);
  std::vector<int64_t> chosen;
  for (const auto& item : config.items()) {
    const bool is_flag = item.key().starts_with("pooling_mode_") && item.value() == true;
    if (!is_flag && item.key() != "pooling_mode") continue;
    const auto* mode = std::ranges::find_if(
        kModes, [&](const auto& known) { return is_flag ? item.key() == known.first : item.value() == known.second; });
    chosen.push_back(mode == std::end(kModes) ? 0 : mode - kModes + 1);
  }
  if (chosen.empty() || std::ranges::min(chosen) == 0 || std::ranges::min(chosen) != std::ranges::max(chosen) ||
      config.value("include_prompt", Json()) == false) {
    throw Error(checkpoint.where + "/" + name,
                "a GGUF pools the whole text by its mean, first token or last token, and this asks for none of those",
                kFix);
  }
  return chosen.front();
}

void require_linear(const Checkpoint& checkpoint, const std::string& name) {
  const Json config = json_asset(checkpoint, name);
  const Json activation = config.value("activation_function", Json());
  if ((!activation.is_null() && !dump_json(activation).ends_with("Identity\"")) ||
      config.value("use_residual", Json()) == true)
    throw Error(checkpoint.where + "/" + name,
                "the projection has an activation or a residual, which a GGUF cannot state", kFix);
}

}  // namespace

std::optional<std::string> pooling_folder(const Checkpoint& checkpoint) {
  const std::vector<Module> modules = modules_of(checkpoint);
  const auto found = std::ranges::find(modules, "Pooling", &Module::type);
  return found == modules.end() ? std::nullopt : std::optional(found->folder);
}

void read_embedder_files(const Checkpoint& checkpoint, Model& model) {
  if (!checkpoint.location.files->lists_everything())
    throw Error(checkpoint.where, "the server lists no files, so pooling or a projection could be missed",
                "Download the folder first");
  const std::string name = model.family->checkpoint_name(Role::Projection, kNoLayer),
                    folder = name.substr(0, name.find('.'));
  const auto projection = std::ranges::find(checkpoint.tensors, name, &Tensor::name);
  const bool projects = projection != checkpoint.tensors.end();
  if (projects) {
    require_linear(checkpoint, folder + "/config.json");
    model.settings.projection_width = projection->rows();
    model.origins.push_back({&Settings::projection_width, "the height of " + name, false});
  }
  for (const Module& module : modules_of(checkpoint)) {
    if (module.type == "Pooling") {
      const std::string config = module.folder + "/config.json";
      model.settings.pooling = read_pooling(checkpoint, config);
      model.origins.push_back({&Settings::pooling, config, false});
    } else if (module.type == "Dense" && module.folder == folder) {
      if (!projects)
        throw Error(checkpoint.where, "the weights of " + folder + " are missing", "Give the whole folder");
    } else if (module.type != "Transformer" && module.type != "Normalize") {  // llama.cpp's tools normalize on request.
      throw Error(checkpoint.where + "/" + kModules, "llama.cpp has no place for the module " + module.folder, kFix);
    }
  }
}

}  // namespace lfm
