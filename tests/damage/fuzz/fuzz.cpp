// libFuzzer's entry. LFM_PARSER names the parser, and LFM_SAMPLE a file to write its sample to.
#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "formats/error.h"
#include "tests/damage/parsers.h"
#include "tests/support/testing.h"

namespace {

const lfm::testing::Parser& chosen_parser() {
  const auto& parsers = lfm::testing::all_parsers();
  const char *name = std::getenv("LFM_PARSER"), *sample = std::getenv("LFM_SAMPLE");
  const auto found = std::ranges::find(parsers, name == nullptr ? "" : name, &lfm::testing::Parser::name);
  if (found == parsers.end()) {
    for (const lfm::testing::Parser& parser : parsers) std::cout << parser.name << "\n";
    std::exit(0);
  }
  if (sample != nullptr) lfm::testing::write_file(sample, found->sample);
  return *found;
}

const lfm::testing::Parser* parser = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  parser = &chosen_parser();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    parser->use({data, size});
  } catch (const lfm::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
