#pragma once

namespace lfm {

enum class Device { Cpu, Cuda };

/// Throws, saying why, if this build or this machine cannot compute there.
void require_device(Device device);

}  // namespace lfm
