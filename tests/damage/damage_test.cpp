#include <random>

#include "formats/error.h"
#include "tests/damage/parsers.h"
#include "tests/support/testing.h"

namespace lfm::testing {
namespace {

/// Most damage goes to the two ends, where headers and directories are.
std::string damaged(std::string content, std::mt19937& random) {
  constexpr const char* kWords[] = {"-1", "0", "1e99", "99999999999999999999", "null", "[]", "\"\"", "\xFF\xFF\xFF\x7F",
                                    "{{"};
  const size_t reach = std::min<size_t>(content.size(), size_t{64} << random() % 12), from = random() % reach;
  const size_t at = random() % 4 == 0 ? content.size() - 1 - from : from, count = 1 + random() % 8;
  const std::string word = kWords[random() % std::size(kWords)];
  switch (random() % 6) {
    case 0:
      return content.substr(0, at);
    case 1:
      return content.erase(at, count);
    case 2:
      return content.replace(at, word.size(), word);
    case 3: {
      const size_t digit = std::min(content.find_first_of("0123456789", at), content.size() - 1);
      return content.replace(digit, 1, random() % 2 == 0 ? word : std::to_string(count));
    }
    default:
      content[at] = static_cast<char>(content[at] ^ 1 << random() % 8);
      return content;
  }
}

TEST(DamagedFiles, AreReadOrRefusedWithAMessage) {
  for (const Parser& parser : all_parsers()) {
    SCOPED_TRACE(parser.name);
    EXPECT_NO_THROW(parser.use(parser.sample));
    int refused = 0;
    for (unsigned seed = 0; seed < 400; ++seed) {
      std::mt19937 random(seed);
      try {
        parser.use(damaged(parser.sample, random));
      } catch (const Error&) {
        ++refused;
      } catch (const std::exception& error) {
        ADD_FAILURE() << "seed " << seed << ": " << error.what();
      }
    }
    EXPECT_GT(refused, 40);
  }
}

}  // namespace
}  // namespace lfm::testing
