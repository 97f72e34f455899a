// A compressed tensor: zstd frames that each hold a fixed number of its bytes, then each frame's size as a u32.
#pragma once

#include <vector>

#include "formats/tensor.h"

namespace lfm {

std::vector<std::byte> compress_frame(Type type, Bytes bytes);

/// The `bytes` of a tensor of `type`, whose frames and sizes lie in `stored`.
SourcePtr open_frames(const Tensor& stored, Type type, uint64_t bytes, uint64_t frame_bytes);

}  // namespace lfm
