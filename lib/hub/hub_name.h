// The ways in which people write a Hub repository, or something inside one.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lfm {

struct HubName {
  std::string repo;  ///< "owner/name".
  std::string revision = "main";
  std::string path;  ///< A file or folder inside the repository, or empty.
  std::string selector;

  bool operator==(const HubName&) const = default;
};

/// Parses `owner/repo[@revision][/path][:selector]`. A slash in a revision is written %2F, except in `refs/pr/N`.
std::optional<HubName> parse_hub_name(std::string_view text);

/// Parses the path of a Hub page's URL: `/owner/repo[/tree|blob|resolve|raw|commit/revision[/path]]`.
std::optional<HubName> parse_hub_page(std::string_view path);

/// Whether `path` is relative and stays inside its folder.
bool is_inner_path(std::string_view path);

}  // namespace lfm
