#include "formats/error.h"

#include <system_error>
#include <utility>

namespace lfm {
namespace {

const char* fix_for(int code) {
  switch (code) {
    case ENOENT:
    case ENOTDIR:
    case EISDIR:
      return "Check the path";
    case EACCES:
    case EPERM:
    case EROFS:
      return "Change the permissions or choose another place";
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return "Free some space or choose another disk";
    case ENOMEM:
      return "Free some memory";
    default:
      return "Check the file and its disk, then try again";
  }
}

}  // namespace

Error::Error(std::string where, std::string cause, std::string fix)
    : std::runtime_error(where + ": " + cause + ". " + fix + "."),
      where_(std::move(where)),
      cause_(std::move(cause)),
      fix_(std::move(fix)) {}

Error system_error(std::string where, const std::string& action, int code) {
  return {std::move(where), action + " (" + std::generic_category().message(code) + ")", fix_for(code)};
}

}  // namespace lfm
