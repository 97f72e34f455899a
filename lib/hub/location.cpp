#include "lib/hub/location.h"

#include <filesystem>

#include "formats/error.h"
#include "formats/local_file.h"
#include "lib/hub/remote_files.h"
#include "lib/hub/repository.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;

bool has_model_extension(std::string_view path) {
  return path.ends_with(".gguf") || path.ends_with(".safetensors") || path.ends_with(".lfm") ||
         path.ends_with(".json") || path.ends_with(".bin") || path.ends_with(".pt") || path.ends_with(".pth") ||
         path.ends_with(".pkl");
}

/// A snapshot in the Hub's cache is named after its commit, and its repository stands two folders up.
std::string folder_name(const fs::path& folder) {
  constexpr std::string_view kPrefix = "models--";
  std::string repo = folder.parent_path().parent_path().filename();
  if (folder.parent_path().filename() != "snapshots" || !repo.starts_with(kPrefix)) return folder.filename();
  repo.erase(0, kPrefix.size());
  if (const size_t dashes = repo.find("--"); dashes != std::string::npos) repo.replace(dashes, 2, "/");
  return repo;
}

std::optional<Location> locate_local(const std::string& source) {
  std::error_code error;
  const fs::path path = source;
  const fs::file_status status = fs::status(path, error);
  if (fs::is_directory(status)) {
    // The absolute path gives "." and "model/" a name.
    const fs::path whole = (fs::absolute(path) / "").lexically_normal().parent_path();
    return Location{.files = open_local_folder(path), .name = folder_name(whole)};
  }
  if (fs::exists(status)) {
    const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
    return Location{.files = open_local_folder(folder), .file = path.filename(), .name = path.filename()};
  }
  if (error == std::errc::permission_denied) throw system_error(source, "cannot open it", error.value());
  if (const size_t colon = source.rfind(':'); colon != std::string::npos && colon + 1 < source.size()) {
    const std::string folder = source.substr(0, colon), selector = source.substr(colon + 1);
    if (selector.contains('/') || !fs::is_directory(folder, error)) return std::nullopt;
    std::optional<Location> location = locate_local(folder);
    if (location) location->selector = selector;
    return location;
  }
  return std::nullopt;
}

Location locate_url(const std::string& source, const HubSettings& settings) {
  const std::optional<Url> url = Url::parse(source);
  if (!url) throw Error("the source", "this is not a valid http or https URL", "Check it, and put it in quotes");

  const bool official = url->origin == "https://huggingface.co" || url->origin == "https://www.huggingface.co" ||
                        url->origin == "https://hf.co";
  const std::optional<Url> endpoint = Url::parse(settings.endpoint + "/");
  const bool mirrored = endpoint && url->display().starts_with(endpoint->display());
  if (official || mirrored) {
    const std::optional<HubName> name = parse_hub_page(url->path.substr(official ? 0 : endpoint->path.size() - 1));
    // A mirror's host may serve plain files as well.
    if (name && (official || !has_model_extension(name->repo))) return locate_repository(*name, settings);
  }
  if (settings.offline && official) {
    throw Error(url->display(), "HF_HUB_OFFLINE forbids the network", "Unset HF_HUB_OFFLINE");
  }

  const auto client = std::make_shared<HttpClient>(settings);
  const std::string file = percent_decoded(url->path.substr(url->path.rfind('/') + 1));
  return {.files = open_web_folder(client, *url, file),
          .file = file,
          .name = file.empty() ? url->display() : file,
          .remote = true,
          .transfer = [client] { return client->transfer(); }};
}

Location locate_elsewhere(const std::string& source, const HubSettings& settings) {
  if (source.starts_with("hf://")) {
    std::string_view rest = std::string_view(source).substr(5);
    if (rest.starts_with("models/")) rest.remove_prefix(7);
    const std::optional<HubName> name = parse_hub_name(rest);
    if (!name || rest.starts_with("datasets/") || rest.starts_with("spaces/")) {
      throw Error(source, "this does not name a model on the Hub", "Write hf://owner/repo[@revision][/path]");
    }
    return locate_repository(*name, settings);
  }
  if (source.starts_with("hf.co/") || source.starts_with("huggingface.co/")) {
    return locate_url("https://" + source, settings);
  }
  if (source.contains("://")) return locate_url(source, settings);

  const std::optional<HubName> name = parse_hub_name(source);
  if (!name) {
    throw Error(source.empty() ? "the source" : source, "no such file or folder",
                "Check the path, or name a Hub repository as owner/repo");
  }
  // The name of a private file should not go to the Hub because of a typing mistake.
  std::error_code error;
  if (has_model_extension(name->repo) || fs::is_directory(source.substr(0, source.find('/')), error)) {
    throw Error(source, "no such file or folder",
                "Check the path; if you mean the Hub repository, write hf://" + source);
  }
  return locate_repository(*name, settings);
}

}  // namespace

Location locate(const std::string& source) {
  std::optional<Location> local = locate_local(source);
  return local ? std::move(*local) : locate_elsewhere(source, HubSettings::from_environment());
}

Location locate(const std::string& source, const HubSettings& settings) {
  std::optional<Location> local = locate_local(source);
  return local ? std::move(*local) : locate_elsewhere(source, settings);
}

}  // namespace lfm
