// Every parser of ours, each with a sound file to start from. The seeded test and the fuzzer share these.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace lfm::testing {

struct Parser {
  std::string name, sample;
  /// Reads `content` in the sample's place, and uses what it gets. Bad content may only throw `lfm::Error`.
  std::function<void(const std::string& content)> use;
};

const std::vector<Parser>& all_parsers();

}  // namespace lfm::testing
