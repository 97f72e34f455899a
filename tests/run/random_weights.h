#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "lib/run/program.h"
#include "quant/codec.h"

namespace lfm::testing {

inline std::vector<float> random_values(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

struct Weights {
  Weights(Type type, int64_t rows, int64_t columns, unsigned seed = 2, float scale = 1)
      : bytes(bytes_for(type, rows * columns)), values(random_values(rows * columns, seed)) {
    for (float& value : values) value *= scale;
    if (can_encode(type)) {
      encode({type}, values, bytes);
    } else {  // MXFP4: any codes, under a moderate exponent.
      std::mt19937 random(seed + 1);
      for (size_t i = 0; i < bytes.size(); ++i)
        bytes[i] = static_cast<std::byte>(i % 17 == 0 ? 124 + std::ilogb(scale) + random() % 4 : random());
    }
    decode(type, bytes, values);
    matrix = {type, rows, columns, bytes.data()};
  }

  std::vector<std::byte> bytes;
  std::vector<float> values;
  Matrix matrix;
};

inline std::vector<Type> multiplied_types() {
  std::vector<Type> types;
  for (const TypeInfo& entry : all_types()) {
    if (is_plain_float(entry.type) || (is_quantized(entry.type) && can_decode(entry.type))) types.push_back(entry.type);
  }
  return types;
}

}  // namespace lfm::testing
