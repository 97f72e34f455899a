#include "lib/verify/tensors.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "lib/check/chunks.h"
#include "lib/model/rescale.h"
#include "lib/model/views.h"
#include "lib/verify/thresholds.h"
#include "lib/verify/twin.h"
#include "quant/codec.h"

namespace lfm {
namespace {

/// The square of what a value may lose by passing through a half float's subnormal range, whatever its final type.
constexpr double kLeastLoss = 0x1p-48;
/// The same as a share of a value that some library has computed, to within two units in the last place.
constexpr double kComputedLoss = 0x1p-44;
constexpr int64_t kLeastBlock = 32;

/// Sums of squares.
struct Sums {
  double energy = 0, error = 0, expected = 0;
  double worst_block = 0;
  int64_t worst_row = 0;
  std::optional<int64_t> zeroed_row;
};

struct Buffers {
  std::vector<float> source, file, twin;
  std::vector<std::byte> bytes;
  std::vector<Sums> blocks;
};

Sums sum_block(const float* source, const float* file, const float* twin, int64_t count) {
  constexpr int64_t kLanes = 8;
  float energy[kLanes] = {}, error[kLanes] = {}, expected[kLanes] = {};
  const auto add = [&](int64_t i, int64_t lane) {
    energy[lane] += source[i] * source[i];
    error[lane] += (file[i] - source[i]) * (file[i] - source[i]);
    expected[lane] += (twin[i] - source[i]) * (twin[i] - source[i]);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) add(i + lane, lane);
  }
  for (; i < count; ++i) add(i, 0);
  const auto total = [](const float* lanes) { return double{std::accumulate(lanes, lanes + kLanes, 0.0F)}; };
  return {total(energy), total(error), total(expected) + kLeastLoss * count + kComputedLoss * total(energy)};
}

Sums compare_chunk(const Tensor& source, const Tensor& file, const RowChunk& chunk, double leeway, Buffers& buffers) {
  for (std::vector<float>* buffer : {&buffers.source, &buffers.file, &buffers.twin}) buffer->resize(chunk.values);
  source.read_floats(chunk.first_row, buffers.source);
  if (!std::isfinite(max_magnitude(buffers.source)))
    throw Error(source.source->name(), "tensor " + source.name + " holds NaN or infinity", "Use a sound source");
  if (!Findings().attempt("read", [&] { file.read_floats(chunk.first_row, buffers.file); }) ||
      !std::isfinite(max_magnitude(buffers.file)))
    return {.error = HUGE_VAL};

  const Type type = encodable_like(file.type);
  const bool rounds = file.type != source.type && type != Type::F32;
  if (rounds) {
    buffers.bytes.resize(bytes_for(type, chunk.values));
    encode({type}, buffers.source, buffers.bytes);
    decode(type, buffers.bytes, buffers.twin);
  }
  const std::vector<float>& twin = rounds ? buffers.twin : buffers.source;
  const int64_t block = std::max<int64_t>(info(type).block_values, kLeastBlock);
  Sums sums;
  buffers.blocks.clear();
  for (int64_t at = 0; at < chunk.values; at += block) {
    const Sums& one = buffers.blocks.emplace_back(
        sum_block(&buffers.source[at], &buffers.file[at], &twin[at], std::min(block, chunk.values - at)));
    sums = {sums.energy + one.energy, sums.error + one.error, sums.expected + one.expected};
  }
  // A block that our encoder happens to fit well may still lose its neighbours' share under another.
  double usual_share = sums.energy > 0 ? sums.expected / sums.energy : 0;
  if (rounds && is_quantized(type) && type != Type::Q8_0)
    usual_share = std::max(usual_share, std::pow(thresholds::kSearchedBlockLoss, 2));
  const double moved = is_quantized(file.type) ? leeway * leeway : 0,
               mean_energy = sums.energy / static_cast<double>(buffers.blocks.size());
  sums.expected += moved * sums.energy;
  const auto row_of = [&](int64_t i) { return chunk.first_row + i * block / file.row_length(); };
  for (int64_t i = 0; i < std::ssize(buffers.blocks); ++i) {
    const Sums& one = buffers.blocks[i];
    // At two or three bits even a block of zeros is within the limit, so it is looked for by itself.
    if (one.error == one.energy && one.expected < one.energy / 4 && !sums.zeroed_row) sums.zeroed_row = row_of(i);
    const double allowed = std::max(one.expected, usual_share * one.energy) + moved * std::max(one.energy, mean_energy);
    if (one.error <= sums.worst_block * allowed) continue;
    sums.worst_block = one.error / allowed;
    sums.worst_row = row_of(i);
  }
  return sums;
}

struct Pairs {
  std::vector<Tensor> sources, files;
  int undecodable = 0;
};

Pairs match(const Model& source, const Model& file, Stage& stage) {
  Pairs pairs;
  const auto add = [&](const Tensor& right, const Tensor& found) {
    if (right.shape != found.shape) {
      stage.failures.push_back(fmt::format("{} has the shape {}, and {} in the source", found.name,
                                           to_string(found.shape), to_string(right.shape)));
    } else if (!can_decode(found.type)) {
      ++pairs.undecodable;
    } else if (const std::optional<ValueMap> map = map_of(found)) {  // What was rounded is the stored form.
      pairs.sources.push_back(map_values(right, inverse(*map)));
      pairs.files.push_back(map_values(found, inverse(*map)));
    } else {
      pairs.sources.push_back(right);
      pairs.files.push_back(found);
    }
  };
  // An absent expert bias is one of zeros.
  const auto zeros = [](const Tensor& like) { return constant(like.name, std::vector<float>(like.elements())); };
  for (const Weight& weight : source.weights) {
    const Tensor* found = counterpart_in(file, weight);
    if (found != nullptr || weight.role == Role::ExpertBias) {
      add(weight.tensor, found != nullptr ? *found : zeros(weight.tensor));
    } else {
      stage.failures.push_back(weight.tensor.name + " is only in the source");
    }
  }
  for (const Weight& weight : file.weights) {
    if (source.find(weight.role, weight.layer) != nullptr) continue;
    if (weight.role == Role::ExpertBias) {
      add(zeros(weight.tensor), weight.tensor);
    } else {
      stage.failures.push_back(weight.tensor.name + " is only in the file");
    }
  }
  return pairs;
}

void judge(const TensorError& tensor, std::optional<int64_t> zeroed_row, double leeway, Stage& stage) {
  const std::string_view type = name_of(tensor.type);
  if (!std::isfinite(tensor.error)) {
    stage.failures.push_back(tensor.name + " holds NaN, infinity or bytes that cannot be decoded");
  } else if (tensor.error > thresholds::kTensorError * tensor.expected) {
    stage.failures.push_back(fmt::format("{} is off by {:.3g}% where {} should lose {:.2f}%, most of all in row {}",
                                         tensor.name, 100 * tensor.error, type, 100 * tensor.expected,
                                         tensor.worst_row));
  } else if (zeroed_row) {
    stage.failures.push_back(fmt::format("{} has a block in row {} that is all zeros", tensor.name, *zeroed_row));
  } else if (tensor.worst_block > thresholds::kBlockError) {
    stage.failures.push_back(fmt::format("{} has a block in row {} that is off by {:.0f} times what {} should lose",
                                         tensor.name, tensor.worst_row, tensor.worst_block, type));
  } else if (is_quantized(tensor.type) && tensor.error > 8 * std::exp2(-bits_per_value(tensor.type)) + 2 * leeway) {
    // This bound owes nothing to our encoder, so it also stands if that is at fault.
    stage.warnings.push_back(
        fmt::format("{} loses {:.3g}%, which is far more than {} usually does", tensor.name, 100 * tensor.error, type));
  }
}

}  // namespace

std::vector<TensorError> compare_tensors(const Model& source, const Model& file, ThreadPool& pool,
                                         const Progress& progress, Stage& stage) {
  const Pairs pairs = match(source, file, stage);
  std::vector<Sums> totals(pairs.files.size());
  std::vector<Buffers> buffers(pool.size());
  const double leeway =
      file.calibration.empty() ? 0 : calibration_leeway(file, [](const Weight& weight) { return weight.tensor.type; });
  std::mutex mutex;
  for_each_chunk(pairs.files, pool, "comparing tensors", progress, [&](const RowChunk& chunk, int thread) {
    const Sums sums =
        compare_chunk(pairs.sources[chunk.tensor], pairs.files[chunk.tensor], chunk, leeway, buffers[thread]);
    const std::lock_guard lock(mutex);
    Sums& total = totals[chunk.tensor];
    const Sums& worse = sums.worst_block > total.worst_block ? sums : total;
    total = {
        total.energy + sums.energy, total.error + sums.error, total.expected + sums.expected,
        worse.worst_block,          worse.worst_row,          total.zeroed_row ? total.zeroed_row : sums.zeroed_row};
  });

  std::vector<TensorError> errors;
  double largest = 0;
  for (size_t i = 0; i < totals.size(); ++i) {
    const Sums& total = totals[i];
    const double energy = total.energy > 0 ? total.energy : static_cast<double>(pairs.files[i].elements());
    errors.push_back({pairs.files[i].name, pairs.files[i].type, std::sqrt(total.error / energy),
                      std::sqrt(total.expected / energy), std::sqrt(total.worst_block), total.worst_row});
    judge(errors.back(), total.zeroed_row, leeway, stage);
    largest = std::max(largest, errors.back().error);
  }
  stage.ran = pairs.undecodable == 0;
  stage.summary = !stage.ran ? fmt::format("{} tensors have types that cannot be decoded", pairs.undecodable)
                  : largest == 0
                      ? fmt::format("{} compared, and their values are equal", errors.size())
                      : fmt::format("{} compared; the largest error is {:.3g}%", errors.size(), 100 * largest);
  return errors;
}

}  // namespace lfm
