#include "lib/hub/repository.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <nlohmann/json.hpp>

#include "formats/json.h"
#include "formats/limits.h"
#include "formats/local_file.h"
#include "lib/hub/remote_files.h"

namespace lfm {
namespace {

namespace fs = std::filesystem;

struct Snapshot {
  std::string commit;
  std::vector<FileEntry> files;
};

bool is_commit(std::string_view text) {
  return text.size() == 40 && std::ranges::all_of(text, [](unsigned char c) { return std::isxdigit(c) != 0; });
}

Error missing(const std::string& where, bool offline) {
  if (offline) {
    return {where, "not in the local Hub cache, and HF_HUB_OFFLINE forbids the network", "Unset HF_HUB_OFFLINE"};
  }
  return {where, "the repository has no such file or folder", "Check the path"};
}

fs::path cache_folder(const HubSettings& settings, std::string repo) {
  return settings.cache / ("models--" + repo.replace(repo.find('/'), 1, "--"));
}

Url hub_url(const HubSettings& settings, const std::string& path) {
  std::optional<Url> url = Url::parse(settings.endpoint + path);
  if (!url) throw Error("HF_ENDPOINT", "this is not an http or https URL", "Set it like https://huggingface.co");
  return std::move(*url);
}

std::optional<Snapshot> cached_snapshot(const HubName& name, const HubSettings& settings) {
  const fs::path folder = cache_folder(settings, name.repo);
  Snapshot snapshot{name.revision, {}};
  if (!is_commit(snapshot.commit)) std::ifstream(folder / "refs" / name.revision) >> snapshot.commit;
  if (!is_commit(snapshot.commit)) return std::nullopt;
  const fs::path root = folder / "snapshots" / snapshot.commit;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root, error)) {
    if (entry.is_regular_file(error)) {
      snapshot.files.push_back({entry.path().lexically_relative(root).generic_string(), entry.file_size(error)});
    }
  }
  return snapshot.files.empty() ? std::nullopt : std::optional(std::move(snapshot));
}

Snapshot listed_snapshot(const HubName& name, const std::shared_ptr<HttpClient>& client) {
  const HubSettings& settings = client->settings();
  if (!std::ranges::all_of(settings.token, [](unsigned char c) { return std::isgraph(c) != 0; })) {
    throw Error("HF_TOKEN or the token file", "the token holds a space or a character that no token has",
                "Copy the token again");
  }
  const std::string where = name.revision == "main" ? name.repo : name.repo + "@" + name.revision;
  const std::string path =
      fmt::format("/api/models/{}/revision/{}?blobs=true", name.repo, percent_encoded(name.revision, false));
  Resource resource(client, hub_url(settings, path), where, true);
  std::optional<std::string> text;
  try {
    text = Download(resource, 0, Download::kWhole).read_rest(limits::kUnrangedBytes);
  } catch (const Unreachable& error) {
    if (!cached_snapshot(name, settings)) throw;
    throw Unreachable(error.where(), error.cause(), "Set HF_HUB_OFFLINE=1 to use the copy in the local Hub cache");
  }

  const Json listing = text && trimmed(*text).starts_with('{') ? parse_json_object(*text, where) : Json::object();
  const auto member = [](const Json& object, const char* key) {
    return object.is_object() ? object.value(key, Json()) : Json();
  };
  const Json commit = member(listing, "sha"), siblings = member(listing, "siblings");
  if (!commit.is_string() || !is_commit(commit.get<std::string>()) || !siblings.is_array()) {
    throw Error(where, "the server's answer is not a Hub repository's list of files",
                "Check HF_ENDPOINT and the proxy");
  }
  Snapshot snapshot{commit, {}};
  for (const Json& sibling : siblings) {
    const Json file = member(sibling, "rfilename"), size = member(sibling, "size");
    if (!file.is_string() || !is_inner_path(file.get<std::string>())) continue;
    snapshot.files.push_back({file, size.is_number_unsigned() ? std::optional(size.get<uint64_t>()) : std::nullopt});
  }
  return snapshot;
}

/// One folder of a repository, with everything below it.
class Repository final : public RemoteFiles {
 public:
  /// `folder` is empty or ends in a slash. There is no `client` when offline.
  Repository(const HubSettings& settings, std::shared_ptr<HttpClient> client, const std::string& repo,
             const Snapshot& snapshot, const std::string& folder)
      : client_(std::move(client)),
        name_(folder.empty() ? repo : repo + "/" + folder.substr(0, folder.size() - 1)),
        commit_(snapshot.commit),
        url_path_(fmt::format("/{}/resolve/{}/{}", repo, commit_, percent_encoded(folder, true))),
        cached_(cache_folder(settings, repo) / "snapshots" / commit_ / folder) {
    for (const FileEntry& file : snapshot.files) {
      if (file.path.starts_with(folder)) files_.push_back({file.path.substr(folder.size()), file.size});
    }
    std::ranges::sort(files_, {}, &FileEntry::path);
  }

  const std::string& name() const override { return name_; }
  std::string revision() const override { return commit_; }
  const std::vector<FileEntry>& list() const override { return files_; }

 private:
  SourcePtr create(const std::string& path) const override {
    const std::string where = name_ + "/" + path;
    const auto entry = std::ranges::lower_bound(files_, path, {}, &FileEntry::path);
    if (entry == files_.end() || entry->path != path) throw missing(where, client_ == nullptr);
    std::error_code error;
    const uint64_t cached_size = fs::file_size(cached_ / path, error);
    if (!client_ || (!error && cached_size == entry->size.value_or(cached_size)))
      return open_local_file(cached_ / path);
    const Url url = hub_url(client_->settings(), url_path_ + percent_encoded(path, true));
    return std::make_shared<RemoteFile>(client_, url, where, true);
  }

  std::shared_ptr<HttpClient> client_;
  std::string name_, commit_, url_path_;
  fs::path cached_;
  std::vector<FileEntry> files_;
};

}  // namespace

Location locate_repository(const HubName& name, const HubSettings& settings) {
  const auto client = settings.offline ? nullptr : std::make_shared<HttpClient>(settings);
  const std::optional<Snapshot> snapshot = client ? listed_snapshot(name, client) : cached_snapshot(name, settings);
  if (!snapshot) throw missing(name.repo + "@" + name.revision, true);

  Location location{.selector = name.selector, .name = name.repo, .remote = client != nullptr};
  if (client) location.transfer = [client] { return client->transfer(); };
  std::string folder = name.path.empty() ? "" : name.path + "/";
  if (std::ranges::contains(snapshot->files, name.path, &FileEntry::path)) {
    folder = name.path.substr(0, name.path.rfind('/') + 1);
    location.file = name.path.substr(folder.size());
  }
  location.files = std::make_shared<Repository>(settings, client, name.repo, *snapshot, folder);
  if (!name.path.empty() && location.files->list().empty()) throw missing(name.repo + "/" + name.path, !client);
  return location;
}

}  // namespace lfm
