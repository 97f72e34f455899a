// The codecs against the gguf package, torch and llama.cpp's encoders, on every instruction set that this CPU has.
#include "quant/codec.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/local_file.h"
#include "formats/safetensors.h"
#include "tests/support/instruction_sets.h"

namespace lfm {
namespace {

constexpr Type kWritten[] = {Type::Q8_0, Type::Q4_0, Type::Q4_1, Type::Q5_0, Type::Q5_1,   Type::Q2_K,
                             Type::Q3_K, Type::Q4_K, Type::Q5_K, Type::Q6_K, Type::IQ4_NL, Type::IQ4_XS};

const Tensor& stored(const std::string& name) {
  static const SafetensorsFile kFile =
      read_safetensors(open_local_file(testing::data_path("convert/blocks.safetensors")));
  const auto found = std::ranges::find(kFile.tensors, name, &Tensor::name);
  if (found == kFile.tensors.end()) throw std::out_of_range(name);
  return *found;
}

std::vector<float> decoded(Type type, Bytes bytes) {
  std::vector<float> values(bytes.size() / info(type).block_bytes * info(type).block_values);
  decode(type, bytes, values);
  return values;
}

std::vector<std::byte> encoded(Encoding encoding, std::span<const float> values,
                               std::span<const float> importance = {}) {
  std::vector<std::byte> bytes(bytes_for(encoding.type, values.size()));
  encode(encoding, values, bytes, importance);
  return bytes;
}

/// Over every `step`th value.
double squared_error(std::span<const float> a, std::span<const float> b, size_t step = 1) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); i += step) sum += std::pow(a[i] - b[i], 2);
  return sum;
}

/// Ordinary weights, then blocks that are zero, constant, tiny, one-sided, spiked or as large as a half float allows.
std::vector<float> awkward_values() {
  std::vector<float> values = stored("weights").read_floats();
  for (size_t i = 0; i < 256; ++i) {
    const float x = values[i];
    size_t block = 0;
    for (const float value : {0.0F, -0.0F, 0.5F, -3.0F, x * 1e-6F, x * 1e-38F, std::abs(x), -std::abs(x) - 1,
                              i % 50 == 0 ? 100 : x, x * 3e5F, i % 2 == 0 ? 0 : x}) {
      values[256 * ++block + i] = value;
    }
  }
  values.resize(values.size() - 768);  // No whole number of batches.
  return values;
}

using Codec = testing::OnEachInstructionSet;

TEST_P(Codec, DecodesAsTheReferencesDo) {
  int checked = 0;
  for (const TypeInfo& entry : all_types()) {
    if (!can_decode(entry.type) || entry.type == Type::F32) continue;
    const std::string name(entry.name);
    const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    EXPECT_TRUE(
        std::ranges::equal(decoded(entry.type, stored(name).mapped()), stored(name + ".values").read_floats(), same))
        << name;
    ++checked;
  }
  EXPECT_EQ(checked, 17);
}

TEST_P(Codec, RoundsSixteenBitFloatsAndQ8AsTheReferencesDo) {
  const std::vector<float> wide = stored("wide").read_floats();
  EXPECT_TRUE(std::ranges::equal(encoded({Type::F16}, wide), stored("F16").mapped()));
  EXPECT_TRUE(std::ranges::equal(encoded({Type::BF16}, wide), stored("BF16").mapped()));
  EXPECT_TRUE(
      std::ranges::equal(encoded({Type::Q8_0}, stored("weights").read_floats()), stored("Q8_0.reference").mapped()));
}

TEST_P(Codec, ErrsNoMoreThanLlamaCpp) {
  const std::vector<float> weights = stored("weights").read_floats();
  for (const Type type : kWritten) {
    const double theirs =
        squared_error(weights, decoded(type, stored(std::string(name_of(type)) + ".reference").mapped()));
    EXPECT_LE(squared_error(weights, decoded(type, encoded({type}, weights))), theirs) << name_of(type);
  }
}

TEST_P(Codec, ImportantColumnsErrLess) {
  const std::vector<float> weights = stored("weights").read_floats();
  std::vector<float> importance(weights.size(), 1);
  for (size_t i = 0; i < importance.size(); i += 32) importance[i] = 50;
  for (const Type type : kWritten) {
    if (type == Type::Q8_0) continue;
    EXPECT_LT(squared_error(weights, decoded(type, encoded({type}, weights, importance)), 32),
              0.8 * squared_error(weights, decoded(type, encoded({type}, weights)), 32))
        << name_of(type);
  }
}

TEST_P(Codec, BytesDependOnNeitherInstructionSetNorNeighbours) {
  const std::vector<float> values = awkward_values();
  std::vector<float> importance(values.size());
  for (size_t i = 0; i < importance.size(); ++i) importance[i] = 1 + i * i % 29;
  for (const Type type : kWritten) {
    force_instruction_set(GetParam());
    const auto tail = encoded({type}, std::span(values).subspan(256), std::span(importance).subspan(256));
    force_instruction_set("portable");
    const auto whole = encoded({type}, values, importance);
    EXPECT_TRUE(std::ranges::equal(tail, std::span(whole).last(tail.size()))) << name_of(type);
  }
}

TEST_P(Codec, AwkwardBlocksComeBackClose) {
  const std::vector<float> values = awkward_values();
  for (const Type type : kWritten) {
    const std::vector<float> back = decoded(type, encoded({type}, values));
    for (size_t first = 0; first < values.size(); first += 256) {
      const std::span block = std::span(values).subspan(first, 256);
      const double energy = std::inner_product(block.begin(), block.end(), block.begin(), 0.0);
      EXPECT_LE(squared_error(block, std::span(back).subspan(first)),
                (type == Type::Q2_K ? 0.2 : 0.05) * energy + 1e-12)
          << name_of(type) << " block " << first / 256;
    }
  }
}

TEST_P(Codec, OnDeviceModesPutTheLargestMagnitudeAtTheirReach) {
  std::vector<float> values(32);
  values[0] = -7, values[1] = 7, values[2] = 2.4F;
  EXPECT_EQ(std::vector(decoded(Type::Q4_0, encoded({Type::Q4_0, 7}, values)))[2], 2);
  values[0] = -127.5F, values[1] = 127.5F;
  const std::vector<float> back = decoded(Type::Q8_0, encoded({Type::Q8_0, 127.5F}, values));
  EXPECT_EQ(back[0], -128);
  EXPECT_EQ(back[1], 127);
}

TEST_P(Codec, LargestMagnitudeSeesNanAnywhere) {
  for (const size_t place : {0, 17, 36}) {
    std::vector<float> values(37, 1);
    values[place] = -5;
    EXPECT_EQ(max_magnitude(values), 5);
    values[place] = NAN;
    EXPECT_EQ(max_magnitude(values), HUGE_VALF);
  }
}

INSTANTIATE_TEST_SUITE_P(On, Codec, Codec::all(), Codec::name);

}  // namespace
}  // namespace lfm
