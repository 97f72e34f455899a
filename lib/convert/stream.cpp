#include "lib/convert/stream.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "lib/convert/importance.h"
#include "lib/support/thread_pool.h"

namespace lfm {
namespace {

/// Decoded at a time: small enough to stay in the cache, and a whole number of every encoder's batches.
constexpr size_t kPieceValues = 8192;
constexpr uint64_t kBufferBudget = 128 << 20;

/// Half floats also hold the scales of every block type.
float largest_value(Type type) { return type == Type::F32 ? HUGE_VALF : type == Type::BF16 ? 3.39e38F : 65519.0F; }

[[noreturn]] void refuse_values(const Tensor& tensor, Type type, std::span<const float> values, int64_t first_index) {
  const auto bad = std::ranges::find_if(values, [&](float value) { return !(std::abs(value) < largest_value(type)); });
  const std::string place =
      fmt::format("tensor {} holds {} in row {}", tensor.name, std::isnan(*bad) ? "NaN" : fmt::format("{}", *bad),
                  (first_index + (bad - values.begin())) / tensor.row_length());
  if (!std::isfinite(*bad))
    throw BadValue(tensor.source->name(), place + ", which is not finite",
                   "The weights are damaged: download or train them again");
  throw BadValue(tensor.source->name(), fmt::format("{}, which overflows {}", place, name_of(type)),
                 "Convert to bf16 or f32 instead");
}

}  // namespace

struct Stream::Buffers {
  std::vector<std::byte> stored;
  std::vector<std::vector<std::byte>> encoded;
  alignas(64) float values[kPieceValues];
};

Stream::Stream(std::span<const Artifact> artifacts, bool one_model, const Activities* imatrix) : imatrix_(imatrix) {
  std::map<std::tuple<int, Role, size_t, std::string_view, size_t>, std::vector<Target>> targets;
  for (size_t artifact = 0; artifact < artifacts.size(); ++artifact) {
    for (size_t tensor = 0; tensor < artifacts[artifact].tensors.size(); ++tensor) {
      const PlannedTensor& planned = artifacts[artifact].tensors[tensor];
      const std::string& name = planned.source.tensor.name;  // By length first, which puts experts in their order.
      targets[{planned.source.layer, planned.source.role, name.size(), name, one_model ? 0 : artifact}].push_back(
          {artifact, tensor, &planned});
    }
  }
  for (auto& [key, list] : targets) {
    const Tensor& tensor = list.front().planned->source.tensor;
    // A chunk holds rows of one expert, so experts are encoded alike whether they are stacked or apart.
    const int64_t run = is_expert(std::get<Role>(key)) ? tensor.shape.end()[-2] : tensor.rows(),
                  step = chunk_rows(tensor);
    for (int64_t row = 0; row < tensor.rows(); row += chunks_.back().rows)
      chunks_.push_back({sources_.size(), row, std::min(step, run - row % run)});
    sources_.push_back(std::move(list));
  }
}

void Stream::convert(int64_t index, std::deque<Sink>& sinks, Buffers& buffers) const {
  const Chunk& chunk = chunks_[index];
  const Tensor& tensor = tensor_of(chunk);
  const std::vector<Target>& targets = sources_[chunk.source];
  const size_t count = chunk.rows * tensor.row_length();
  const auto sized = [](std::vector<std::byte>& buffer, uint64_t size) {
    if (buffer.size() < size) buffer.resize(size);
    return std::span(buffer).first(size);
  };
  const MutableBytes stored = sized(buffers.stored, bytes_of(chunk));
  tensor.read_rows(chunk.first_row, stored);
  buffers.encoded.resize(std::max(buffers.encoded.size(), targets.size()));
  const auto encoded = [&](size_t i) {
    return sized(buffers.encoded[i], bytes_for(targets[i].planned->encoding.type, count));
  };

  const auto searches = [](const Target& target) {
    return !target.planned->is_copied() && is_searched(target.planned->encoding);
  };
  std::vector<float> importance;
  if (std::ranges::any_of(targets, searches)) {
    const Weight& weight = targets.front().planned->source;
    if (imatrix_ != nullptr) importance = measured_importance(*imatrix_, weight, chunk.first_row);
    if (importance.empty()) importance = guess_importance(weight.role, tensor, stored);
  }
  // Repeated, so that a piece may start at any column.
  const size_t columns = importance.size();
  if (columns > 0) importance.resize(columns + kPieceValues);
  for (size_t i = columns; i < importance.size(); ++i) importance[i] = importance[i - columns];

  for (size_t first = 0; first < count; first += kPieceValues) {
    const std::span values(buffers.values, std::min(kPieceValues, count - first));
    const auto piece = [&](MutableBytes bytes, Type type) {
      return bytes.subspan(bytes_for(type, first), bytes_for(type, values.size()));
    };
    decode(tensor.type, piece(stored, tensor.type), values);
    const float magnitude = max_magnitude(values);
    for (size_t i = 0; i < targets.size(); ++i) {
      const PlannedTensor& planned = *targets[i].planned;
      const Type bound = planned.is_copied() ? Type::F32 : planned.encoding.type;
      if (magnitude >= largest_value(bound))
        refuse_values(tensor, bound, values, chunk.first_row * tensor.row_length() + first);
      if (planned.is_copied()) continue;
      encode(planned.encoding, values, piece(encoded(i), planned.encoding.type),
             columns > 0 && searches(targets[i]) ? std::span(importance).subspan(first % columns, values.size())
                                                 : std::span<float>());
    }
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    const PlannedTensor& planned = *targets[i].planned;
    const uint64_t offset = bytes_for(planned.encoding.type, chunk.first_row * tensor.row_length());
    sinks[targets[i].artifact].write(index, targets[i].tensor, offset, planned.is_copied() ? stored : encoded(i));
  }
}

void Stream::run(std::deque<Sink>& sinks, int64_t first_chunk, int threads, const Progress& progress,
                 const std::function<void(int64_t)>& reached) const {
  uint64_t total = 0, done = 0, per_thread = 1;
  for (int64_t i = first_chunk; i < std::ssize(chunks_); ++i) {
    const Chunk& chunk = chunks_[i];
    uint64_t held = bytes_of(chunk);
    total += held;
    for (const Target& target : sources_[chunk.source])
      held += bytes_for(target.planned->encoding.type, chunk.rows * tensor_of(chunk).row_length());
    per_thread = std::max(per_thread, held);
  }
  // Compressed chunks wait in memory for the end of their wave, so there the whole wave has to fit the budget.
  const bool holds_waves = std::ranges::any_of(sinks, &Sink::compresses);
  const int64_t affordable = std::max<int64_t>(kBufferBudget / per_thread, 4);
  ThreadPool pool(static_cast<int>(std::min<int64_t>(threads, holds_waves ? affordable / 4 : affordable)));
  const int64_t wave = holds_waves ? affordable / 2 : std::max(32, 4 * pool.size());
  std::vector<Buffers> buffers(pool.size());
  std::mutex mutex;
  for (int64_t first = first_chunk; first < std::ssize(chunks_); first += wave) {
    const int64_t count = std::min(wave, std::ssize(chunks_) - first);
    pool.for_each(count, [&](int64_t task, int thread) {
      convert(first + task, sinks, buffers[thread]);
      const std::lock_guard lock(mutex);
      if (progress) progress("converting", done += bytes_of(chunks_[first + task]), total);
    });
    for (Sink& sink : sinks) sink.flush();
    reached(first + count);
  }
}

}  // namespace lfm
