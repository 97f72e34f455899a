#include "lib/hub/hub_name.h"

#include <algorithm>
#include <cctype>

#include "lib/hub/url.h"

namespace lfm {
namespace {

/// Removes and returns what stands before the first slash.
std::string_view take_segment(std::string_view& text) {
  const std::string_view segment = text.substr(0, text.find('/'));
  text.remove_prefix(std::min(text.size(), segment.size() + 1));
  return segment;
}

std::string take_revision(std::string_view& text) {
  std::string revision;
  for (const std::string_view prefix : {"refs/pr/", "refs/convert/"}) {
    if (!text.starts_with(prefix)) continue;
    revision = prefix;
    text.remove_prefix(prefix.size());
    break;
  }
  return revision + percent_decoded(take_segment(text));
}

/// The Hub's rule for an owner or a repository.
bool is_identifier(std::string_view word) {
  const auto inner = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.'; };
  const auto edge = [](char c) { return c != '-' && c != '.'; };
  return !word.empty() && word.size() <= 96 && std::ranges::all_of(word, inner) && edge(word.front()) &&
         edge(word.back()) && !word.contains("--") && !word.contains("..");
}

std::optional<HubName> checked(std::string_view owner, std::string_view repo, HubName name) {
  if (repo.ends_with(".git")) repo.remove_suffix(4);
  name.path.erase(name.path.find_last_not_of('/') + 1);
  if (!is_identifier(owner) || !is_identifier(repo) || !is_inner_path(name.revision)) return std::nullopt;
  if (!name.path.empty() && !is_inner_path(name.path)) return std::nullopt;
  name.repo = std::string(owner) + "/" + std::string(repo);
  return name;
}

std::string take_selector(std::string_view& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || !is_identifier(text.substr(colon + 1))) return {};
  std::string selector(text.substr(colon + 1));
  text = text.substr(0, colon);
  return selector;
}

}  // namespace

std::optional<HubName> parse_hub_name(std::string_view text) {
  HubName name;
  name.selector = take_selector(text);
  const std::string_view owner = take_segment(text);
  std::string_view repo = text.substr(0, text.find_first_of("@/"));
  const bool pinned = text.substr(repo.size()).starts_with('@');
  text.remove_prefix(std::min(text.size(), repo.size() + 1));
  if (pinned) name.revision = take_revision(text);
  name.path = text;
  if (std::string_view bare = repo; name.selector.empty()) {  // owner/repo:selector@revision
    name.selector = take_selector(bare);
    repo = bare;
  }
  return checked(owner, repo, std::move(name));
}

std::optional<HubName> parse_hub_page(std::string_view path) {
  HubName name;
  take_segment(path);
  name.selector = take_selector(path);
  const std::string_view owner = take_segment(path), repo = take_segment(path), view = take_segment(path);
  if (view == "tree" || view == "blob" || view == "resolve" || view == "raw" || view == "commit") {
    name.revision = take_revision(path);
    name.path = percent_decoded(path);
  } else if (!view.empty()) {
    return std::nullopt;
  }
  return checked(owner, repo, std::move(name));
}

bool is_inner_path(std::string_view path) {
  if (path.empty() || path.contains('\0')) return false;
  while (!path.empty()) {
    const std::string_view segment = take_segment(path);
    if (segment.empty() || segment == "." || segment == "..") return false;
  }
  return true;
}

}  // namespace lfm
