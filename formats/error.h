// The one exception type for input that cannot be used and work that cannot be done.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>

namespace lfm {

/// `what()` is one line: "WHERE: CAUSE. FIX." Cause and fix are given without a full stop, the fix with a capital.
class Error : public std::runtime_error {
 public:
  Error(std::string where, std::string cause, std::string fix);

  /// The file, URL or option at fault.
  const std::string& where() const { return where_; }
  const std::string& cause() const { return cause_; }
  const std::string& fix() const { return fix_; }

 private:
  std::string where_, cause_, fix_;
};

/// The error for a failed system call. `action` reads like "cannot open the file".
Error system_error(std::string where, const std::string& action, int code = errno);

}  // namespace lfm
