// Runs a vision tower, on the CPU whatever device the language model has.
#pragma once

#include <memory>
#include <vector>

#include "lib/model/vision.h"
#include "lib/run/backend.h"

namespace lfm {

struct EncodedImage {
  Tiling tiling;
  /// For each crop, a row of the language model's width for each of its tokens.
  std::vector<std::vector<float>> crops;
};

class ImageEncoder {
 public:
  /// The pool outlives the encoder.
  ImageEncoder(const Vision& vision, Precision precision, ThreadPool& pool, const Progress& progress = {});
  ~ImageEncoder();

  EncodedImage encode(const Image& image, const Progress& progress = {});

 private:
  class Tower;

  std::unique_ptr<Tower> tower_;
};

}  // namespace lfm
