#include "lib/hub/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <initializer_list>

#include "formats/ascii.h"
#include "formats/json.h"
#include "lib/hub/url.h"

namespace lfm {
namespace {

/// The first of these variables that is set and not blank.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && !trimmed(value).empty()) return std::string(trimmed(value));
  }
  return {};
}

bool flag(std::initializer_list<const char*> names) {
  const std::string value = lowercase(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// Expands a leading `~`, `$NAME` and `${NAME}`, which files of variables leave as they are.
std::string expanded(std::string path) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, "$HOME");
  for (size_t at = path.find('$'); at != std::string::npos; at = path.find('$', at)) {
    const size_t braces = path.compare(at, 2, "${") == 0 ? 1 : 0;
    const size_t begin = at + 1 + braces;
    size_t end = begin;
    while (end < path.size() && (std::isalnum(static_cast<unsigned char>(path[end])) != 0 || path[end] == '_')) ++end;
    const std::string value = variable({path.substr(begin, end - begin).c_str()});
    if (!value.empty()) path.replace(at, end + braces - at, value);
    at += std::max<size_t>(value.size(), 1);
  }
  return path;
}

std::filesystem::path path_or(std::initializer_list<const char*> names, const std::filesystem::path& fallback) {
  const std::string value = variable(names);
  return value.empty() ? fallback : std::filesystem::path(expanded(value));
}

std::string find_token(const std::filesystem::path& home) {
  if (flag({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  if (std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}); !token.empty()) return token;
  std::ifstream file(path_or({"HF_TOKEN_PATH"}, home / "token"));
  std::string content;
  std::getline(file, content, '\0');
  return std::string(trimmed(without_bom(content)));
}

}  // namespace

HubSettings HubSettings::from_environment() {
  HubSettings settings;
  if (std::string endpoint = variable({"HF_ENDPOINT"}); !endpoint.empty()) {
    settings.endpoint = endpoint.erase(endpoint.find_last_not_of('/') + 1);
  }
  const auto home = path_or({"HF_HOME"}, path_or({"XDG_CACHE_HOME"}, expanded("~/.cache")) / "huggingface");
  settings.token = find_token(home);
  settings.cache = path_or({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  settings.offline = flag({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  settings.ca_file = variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE"});
  settings.ca_folder = variable({"SSL_CERT_DIR"});
  constexpr double kDay = 86'400;  // People write enormous numbers for "never".
  if (const double seconds = std::strtod(variable({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str(), nullptr); seconds > 0) {
    settings.timeout = std::chrono::milliseconds(static_cast<int64_t>(std::min(seconds, kDay) * 1000));
  }
  return settings;
}

}  // namespace lfm
