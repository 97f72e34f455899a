#include "quant/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "quant/targets.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lfm::HWY_NAMESPACE {
int64_t running_target() { return HWY_TARGET; }
}  // namespace lfm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lfm {
namespace {

struct NamedTarget {
  int64_t bit;
  const char* name;
};
constexpr NamedTarget kTargets[] = {
    {HWY_AVX3_DL, "avx512"}, {HWY_AVX2, "avx2"}, {HWY_NEON, "neon"}, {HWY_SSSE3 | HWY_EMU128, "portable"}};

/// What the CPU has, remembered from before anything was forced.
int64_t usable_targets() {
  static const int64_t targets = (hwy::SupportedTargets() | HWY_EMU128) & HWY_TARGETS;
  return targets;
}

}  // namespace

HWY_EXPORT(running_target);

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const NamedTarget& target : kTargets) {
    if ((usable_targets() & target.bit) != 0) names.emplace_back(target.name);
  }
  return names;
}

bool force_instruction_set(std::string_view name) {
  for (const NamedTarget& target : kTargets) {
    if (target.name != name || (usable_targets() & target.bit) == 0) continue;
    hwy::SetSupportedTargetsForTest(usable_targets() & target.bit);
    return true;
  }
  return false;
}

std::string active_instruction_set() {
  const int64_t running = HWY_DYNAMIC_DISPATCH(running_target)();
  for (const NamedTarget& target : kTargets) {
    if ((target.bit & running) != 0) return target.name;
  }
  return hwy::TargetName(running);
}

}  // namespace lfm
#endif
