// Bounds the work of one rendering. Whatever loops over values or text pays here, so no operation can run away.
#pragma once

#include <cstdint>

namespace lfm::jinja {

/// While one lives, this thread's spending counts against the limit.
class Budget {
 public:
  Budget();
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
};

// Each fails once the limit is passed.
void spend_steps(uint64_t steps);
void spend_bytes(uint64_t bytes);

}  // namespace lfm::jinja
