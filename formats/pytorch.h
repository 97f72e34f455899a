// The archives that `torch.save` writes: a pickle that describes the tensors, and their storages, in a ZIP file.
#pragma once

#include <vector>

#include "formats/tensor.h"

namespace lfm {

/// By the first bytes. True as well for the format before PyTorch 1.6, which `read_pytorch` refuses by name.
bool is_pytorch(const ByteSource& source);

/// The tensors of a state dict, which may stand under a key such as "model". Reads none of their values.
std::vector<Tensor> read_pytorch(const SourcePtr& source);

}  // namespace lfm
