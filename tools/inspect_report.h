// What `inspect` has found out, and the three forms in which it is shown.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/json.h"
#include "lib/ledger/cache.h"
#include "lib/ledger/taps.h"
#include "lib/model/checkpoint.h"

namespace lfm::cli {

/// One row of `--memory`.
struct MemoryFit {
  std::string type;
  int64_t weight_bytes = 0;
  bool weights_fit = false;
  std::optional<int64_t> longest_context;
};

struct Inspection {
  Checkpoint checkpoint;
  std::string name;
  std::string planned_type;             ///< Of `--as`. The ledger is then the plan's.
  std::vector<Tensor> planned_tensors;  ///< Empty where no recipe knows the family.
  Ledger ledger;
  CacheOptions cache_options;
  std::optional<CacheLedger> cache;
  std::optional<SizeClaim> claim;
  std::optional<double> bandwidth;  ///< GB/s.
  std::optional<int64_t> memory;
  std::vector<MemoryFit> fits;
  std::optional<std::vector<TapEntry>> taps;

  const std::vector<Tensor>& tensors() const { return planned_tensors.empty() ? checkpoint.tensors : planned_tensors; }
};

/// The optional, long sections.
struct InspectSections {
  bool layers = false, tensors = false, metadata = false;
};

Json to_json(const Inspection& inspection, const InspectSections& sections);
void print(const Inspection& inspection, const InspectSections& sections);
std::string to_html(const Inspection& inspection);

/// The config, or the GGUF keys with long arrays described instead of listed.
Json shown_metadata(const Checkpoint& checkpoint);

}  // namespace lfm::cli
