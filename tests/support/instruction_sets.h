#pragma once

#include <string>

#include "quant/targets.h"
#include "tests/support/testing.h"

namespace lfm::testing {

/// Runs each test on every instruction set, and reports those that this CPU lacks as skipped.
class OnEachInstructionSet : public ::testing::TestWithParam<std::string> {
 public:
  static auto all() { return ::testing::Values("avx512", "avx2", "neon", "portable"); }
  static std::string name(const ::testing::TestParamInfo<std::string>& info) { return info.param; }

 protected:
  void SetUp() override {
    if (!force_instruction_set(GetParam())) GTEST_SKIP() << "this CPU has no " << GetParam();
    ASSERT_EQ(active_instruction_set(), GetParam());
  }
  void TearDown() override { force_instruction_set(instruction_sets().front()); }
};

}  // namespace lfm::testing
