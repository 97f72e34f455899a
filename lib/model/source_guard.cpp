#include "lib/model/source_guard.h"

namespace lfm {

void require_not_source(const std::filesystem::path& output, const Checkpoint& source) {
  namespace fs = std::filesystem;
  std::error_code absent;
  for (const SourcePtr& file : source.weight_files) {
    if (fs::equivalent(output, file->name(), absent) ||
        fs::equivalent(output, fs::absolute(file->name()).parent_path(), absent)) {
      throw Error(output, "the output would replace the input", "Choose another name");
    }
  }
}

}  // namespace lfm
