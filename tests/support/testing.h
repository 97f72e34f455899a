// Helpers that every test program shares.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

namespace lfm::testing {

/// A path under `tests/data`.
std::filesystem::path data_path(std::string_view name);

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view content);

/// A fresh folder, removed with its content at the end of the scope.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Succeeds if `action` throws an `lfm::Error` whose message holds every one of `phrases`.
::testing::AssertionResult refuses(const std::function<void()>& action,
                                   std::initializer_list<std::string_view> phrases);

}  // namespace lfm::testing
