#include "tests/support/testing.h"

#include <cstdlib>
#include <fstream>

#include "formats/error.h"
#include "formats/local_file.h"

namespace lfm::testing {

std::filesystem::path data_path(std::string_view name) {
  return std::filesystem::path(LFM_SOURCE_DIR) / "tests/data" / name;
}

std::string read_file(const std::filesystem::path& path) { return read_all(*open_local_file(path)); }

void write_file(const std::filesystem::path& path, std::string_view content) {
  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file << content;
}

TempDir::TempDir() {
  std::string pattern = std::filesystem::temp_directory_path() / "lfmtool-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw system_error(pattern, "cannot make the folder");
  path_ = pattern;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

::testing::AssertionResult refuses(const std::function<void()>& action,
                                   std::initializer_list<std::string_view> phrases) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view phrase : phrases) {
      if (std::string_view(error.what()).find(phrase) == std::string_view::npos) {
        return ::testing::AssertionFailure() << "no '" << phrase << "' in: " << error.what();
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was refused";
}

}  // namespace lfm::testing
