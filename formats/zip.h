// ZIP archives whose entries are stored without compression, as PyTorch writes them.
#pragma once

#include <map>
#include <string>

#include "formats/byte_source.h"

namespace lfm {

/// Each entry as a source with the archive's name. Reads the directory alone: where an entry's data starts is looked up
/// when it is first read, since that costs a request for each entry of a remote file.
std::map<std::string, SourcePtr, std::less<>> read_zip(const SourcePtr& archive);

}  // namespace lfm
