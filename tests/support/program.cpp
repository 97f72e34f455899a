#include "tests/support/program.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include "tests/support/testing.h"

namespace lfm::testing {

Printed run_program(const std::filesystem::path& folder, const std::string& arguments, const std::string& before) {
  const TempDir logs;
  // NOLINTNEXTLINE(bugprone-command-processor): tests use pipes and redirections.
  const int status = std::system(fmt::format("cd '{0}' && {{ {1} '{2}' {3}; }} </dev/null >'{4}/out' 2>'{4}/err'",
                                             folder.string(), before, LFM_PROGRAM, arguments, logs.path().string())
                                     .c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(logs / "out"), read_file(logs / "err")};
}

}  // namespace lfm::testing
