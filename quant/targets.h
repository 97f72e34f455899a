// The instruction sets that kernels are built for. Include this before any Highway header.
#pragma once

#include <string>
#include <string_view>
#include <vector>

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define HWY_DISABLED_TARGETS (~(HWY_AVX3_DL | HWY_AVX2 | HWY_SSSE3 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_WANT_AVX3_DL

namespace lfm {

/// "avx512", "avx2", "neon" and "portable", as far as this build has them and this CPU runs them. Best first.
std::vector<std::string> instruction_sets();

/// Makes all kernels use `name`. False if it is not among `instruction_sets()`. No kernel may be running or hold state.
bool force_instruction_set(std::string_view name);

/// The one that kernels are using.
std::string active_instruction_set();

}  // namespace lfm
