// Takes the source's weights through read, decode, encode and write, a chunk of rows at a time.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "lib/calibrate/activity.h"
#include "lib/convert/sink.h"
#include "lib/support/progress.h"

namespace lfm {

/// A value that cannot be converted. Trying again would not help.
struct BadValue : Error {
  using Error::Error;
};

class Stream {
 public:
  /// Each tensor is read once, however many of `artifacts` hold it, unless they come from different models.
  /// `imatrix` may be null.
  Stream(std::span<const Artifact> artifacts, bool one_model, const Activities* imatrix);

  /// Converts the chunks from `first_chunk` on into `sinks`, one for each artifact. Now and then it calls `reached`
  /// with a count of leading chunks that are all written.
  void run(std::deque<Sink>& sinks, int64_t first_chunk, int threads, const Progress& progress,
           const std::function<void(int64_t chunks)>& reached) const;

 private:
  struct Target {
    size_t artifact, tensor;
    const PlannedTensor* planned;
  };
  struct Chunk {
    size_t source;  ///< An index into `sources_`.
    int64_t first_row, rows;
  };
  struct Buffers;

  const Tensor& tensor_of(const Chunk& chunk) const { return sources_[chunk.source].front().planned->source.tensor; }
  uint64_t bytes_of(const Chunk& chunk) const { return chunk.rows * tensor_of(chunk).row_bytes(); }
  void convert(int64_t index, std::deque<Sink>& sinks, Buffers& buffers) const;

  const Activities* imatrix_;
  std::vector<std::vector<Target>> sources_;
  std::vector<Chunk> chunks_;
};

}  // namespace lfm
