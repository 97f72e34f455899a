// Runs the built lfmtool, for tests of what a user sees. Link with `lfm_test_program`.
#pragma once

#include <filesystem>
#include <string>

namespace lfm::testing {

struct Printed {
  int status;
  std::string out, err;
};

/// `arguments` and `before`, which precedes the program's name, are shell text. Standard input is empty unless they say
/// otherwise.
Printed run_program(const std::filesystem::path& folder, const std::string& arguments, const std::string& before = "");

}  // namespace lfm::testing
