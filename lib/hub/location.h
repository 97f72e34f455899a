// From what the user typed to a set of files, on this machine, on the Hub or behind a URL.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "formats/byte_source.h"

namespace lfm {

struct HubSettings;

/// Network use so far. `bytes` counts bodies, not headers.
struct Transfer {
  uint64_t requests = 0, bytes = 0;
};

struct Location {
  /// Where one file is named, the folder that holds it. Behind a plain URL, `open` also finds files that `list` lacks.
  std::shared_ptr<const FileSet> files;
  std::string file;      ///< The one file named inside `files`, or empty for a whole folder or repository.
  std::string selector;  ///< "Q4_K_M" of owner/repo:Q4_K_M.
  std::string name;      ///< For display: owner/repo, or the folder's or file's name.
  bool remote = false;
  std::function<Transfer()> transfer = [] { return Transfer{}; };
};

/// `source` is a path, `owner/repo[@revision][/path][:selector]`, an `hf://` name, a Hub page's URL or any http(s) URL.
/// An existing path wins, and touches no network. A Hub name costs one request, which pins it to a commit.
Location locate(const std::string& source);

/// The same, with these settings in place of the environment's.
Location locate(const std::string& source, const HubSettings& settings);

}  // namespace lfm
