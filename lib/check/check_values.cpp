// The checks that read a model's weights.
#include <fmt/core.h>

#include <cmath>

#include "lib/check/check.h"
#include "lib/check/chunks.h"
#include "lib/model/vision.h"
#include "quant/codec.h"

namespace lfm {
namespace {

/// One finding for all of `names`.
void report(Checked& checked, const char* id, Severity severity, const std::vector<std::string>& names,
            std::string_view problem, const char* fix) {
  if (names.empty()) return;
  checked.values.findings.add(
      id, severity, checked.checkpoint.where,
      fmt::format("tensor {} {}{}", names.front(), problem,
                  names.size() > 1 ? fmt::format(" (and {} more like it)", names.size() - 1) : ""),
      fix);
}

}  // namespace

void check_checksums(Checked& checked, const CheckOptions& options) {
  const Bundle* bundle = checked.checkpoint.bundle.get();
  if (bundle == nullptr || !options.checksums) {
    checked.checksums.skipped = bundle == nullptr ? "only a bundle has them" : "they need the weights; add --values";
    return;
  }
  std::vector<Findings> each(bundle->entries.size());
  std::mutex mutex;
  uint64_t done = 0;
  ThreadPool(options.threads).for_each(std::ssize(each), [&](int64_t i, int /*thread*/) {
    each[i].attempt("checksum", [&] { require_checksum(*bundle, bundle->entries[i]); });
    const std::lock_guard lock(mutex);
    if (options.progress) options.progress("checksums", ++done, each.size());
  });
  std::vector<Finding>& all = checked.checksums.findings.all;
  for (const Findings& findings : each) all.append_range(findings.all);
}

void check_values(Checked& checked, const CheckOptions& options) {
  if (!options.values) {
    checked.values.skipped = "add --values to read the weights";
    return;
  }
  std::vector<Tensor> tensors = checked.checkpoint.tensors;
  if (checked.model && checked.model->vision && checked.checkpoint.container == Container::Gguf) {
    for (const VisionWeight& weight : checked.model->vision->weights) tensors.push_back(weight.tensor);
  }
  if (const size_t left_out = std::erase_if(tensors, [](const Tensor& tensor) { return !can_decode(tensor.type); }))
    checked.values.skipped =
        fmt::format("{} tensors have types that cannot be decoded; the others were read", left_out);

  ThreadPool pool(options.threads);
  std::vector<std::vector<float>> buffers(pool.size());
  std::vector<float> largest(tensors.size());
  std::mutex mutex;
  for_each_chunk(tensors, pool, "reading weights", options.progress, [&](const RowChunk& chunk, int thread) {
    buffers[thread].resize(chunk.values);
    tensors[chunk.tensor].read_floats(chunk.first_row, buffers[thread]);
    const float magnitude = max_magnitude(buffers[thread]);
    const std::lock_guard lock(mutex);
    largest[chunk.tensor] = std::max(largest[chunk.tensor], magnitude);
  });
  std::vector<std::string> not_finite, zero;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!std::isfinite(largest[i])) not_finite.push_back(tensors[i].name);
    // Biases start at zero, and so do the norms of unknown families that add one to their gain.
    const bool may_be_zero = tensors[i].name.ends_with("bias") || (!checked.model && tensors[i].shape.size() < 2);
    if (largest[i] == 0 && tensors[i].elements() > 0 && !may_be_zero) zero.push_back(tensors[i].name);
  }
  report(checked, "not-finite", Severity::Error, not_finite, "holds NaN or infinity",
         "Download the model again, or go back to an earlier checkpoint");
  report(checked, "all-zero", Severity::Error, zero, "is all zeros",
         "Download or save the model again: the weights were probably never written");
}

}  // namespace lfm
