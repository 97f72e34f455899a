// A warp's products of one input row with rows of weights as stored.
#pragma once

#include "lib/run/cuda/bodies/thread.h"

namespace lfm::cuda {

/// The input in shared memory, in pieces of sixteen. Gaps put the pieces of neighbouring lanes into different banks.
template <bool kRounded>
struct StagedInput;

template <>
struct StagedInput<false> {
  float* values;

  LFM_DEVICE StagedInput(float* memory, int /*pieces*/) : values(memory) {}

  LFM_DEVICE void put(int piece, const Packet<float, 16>& input, float /*squares*/) const {
    input.store(values + 20 * piece);
  }

  /// Too large for registers, so it stays where it is.
  struct Piece {
    const float* values;
    float weight;

    template <Type kType>
    LFM_DEVICE float add_product(const sixteen::Unit<kType>& loaded, int unit, int j, float sum) const {
      const auto input = Packet<float, 16>::at(values), weights = sixteen::decode(loaded, unit, j);
      float products = 0;
      LFM_UNROLL
      for (int i = 0; i < 16; ++i) products += weights[i] * input[i];
      return fmaf(products, weight, sum);
    }
  };

  /// A piece that is not real adds nothing.
  LFM_DEVICE Piece get(int piece, bool is_real) const { return {values + 20 * piece, is_real ? 1.0F : 0.0F}; }
};

template <>
struct StagedInput<true> {
  float *codes, *factors;  ///< A piece's factors are its scale and the sum of its rounded values.

  LFM_DEVICE StagedInput(float* memory, int pieces) : codes(memory), factors(memory + 4 * rounded_slots(pieces)) {}

  static LFM_DEVICE int slot(int piece) { return piece + (piece >> 3); }

  LFM_DEVICE void put(int piece, const Packet<float, 16>& input, float squares) const {
    float largest = 0;
    LFM_UNROLL
    for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(input[i]));
    // The last term keeps a NaN, which `fmaxf` drops.
    const float inverse = largest > 0 ? 127 / largest : 0, scale = largest * (1.0F / 127) + 0 * squares;
    const auto rounded = [&](int i) { return bits_of(fmaf(input[i], inverse, 0x1.8p23F)); };
    const auto pair = [&](int i) { return words::permute(rounded(i), rounded(i + 1), 0x40); };
    Quad bytes;
    int sum = 0;
    LFM_UNROLL
    for (int i = 0; i < 4; ++i) {
      bytes[i] = words::permute(pair(4 * i), pair(4 * i + 2), 0x5410);
      sum = words::add_products(bytes[i], 0x01010101, sum);
    }
    bytes.store(codes + 4 * slot(piece));
    Packet<float, 2>{{scale, scale * static_cast<float>(sum)}}.store(factors + 2 * slot(piece));
  }

  struct Piece {
    Quad bytes;
    float scale, total;

    template <Type kType>
    LFM_DEVICE float add_product(const sixteen::Unit<kType>& loaded, int unit, int j, float sum) const {
      using Unit = sixteen::Unit<kType>;
      const sixteen::Codes weights = loaded.codes(unit, j);
      int products = 0;
      LFM_UNROLL
      for (int i = 0; i < 4; ++i) products = words::add_products(weights.bytes[i], bytes[i], products);
      float scaled = scale * static_cast<float>(products);
      if constexpr (Unit::kZero != 0) scaled = fmaf(total, -Unit::kZero, scaled);
      if constexpr (Unit::kAffine) sum = fmaf(-weights.minimum, total, sum);
      return fmaf(weights.scale, scaled, sum);
    }
  };

  LFM_DEVICE Piece get(int piece, bool is_real) const {
    const auto factor = Packet<float, 2>::at(factors + 2 * slot(piece));
    return {Quad::at(codes + 4 * slot(piece)), is_real ? factor[0] : 0, is_real ? factor[1] : 0};
  }
};

/// A warp's share of a product: of rows `first`, `first + step` and so on, the columns of one chunk. Each further team
/// of lanes takes the rows one further.
struct Assignment {
  Weights rows;
  int first, step, lane_bits, chunk;
  int first_piece;  ///< Of the staged input.
  float* products;
};

template <Type kType, bool kRounded>
class RowWalk {
 public:
  /// Starts loading the first rows.
  LFM_DEVICE RowWalk(const Assignment& assignment, int lane) : work_(assignment), lane_(lane) {
    if (work_.first < work_.rows.rows) load(work_.first);
  }

  template <class Thread>
  LFM_DEVICE void multiply(const StagedInput<kRounded>& input, Thread& thread) {
    const int count = work_.rows.rows;
    if (work_.first >= count) return;
    typename StagedInput<kRounded>::Piece pieces[kUnits][Unit::kPieces];
    LFM_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      LFM_UNROLL
      for (int j = 0; j < Unit::kPieces; ++j)
        pieces[i][j] = input.get(work_.first_piece + Unit::piece(unit(i), j), unit(i) == unbounded_unit(i));
    }
    LFM_ROLLED
    for (int from = work_.first; from < count; from += kRows * work_.step) {
      float sums[kRows] = {};
      LFM_UNROLL
      for (int k = 0; k < kRows * kUnits; ++k) {
        const int r = k / kUnits, i = k % kUnits;
        LFM_UNROLL
        for (int j = 0; j < Unit::kPieces; ++j) sums[r] = pieces[i][j].add_product(loaded_[r][i], unit(i), j, sums[r]);
      }
      if (from + kRows * work_.step < count) load(from + kRows * work_.step);
      add_lanes(sums, thread);
      LFM_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (row(from, r) < count && place_in_team() == 0) work_.products[row(from, r)] = sums[r];
      }
    }
  }

 private:
  using Unit = sixteen::Unit<kType>;
  static constexpr int kUnits = MultiplyRows::lane_pieces(kType) / Unit::kPieces;
  /// As many at a time as the registers hold.
  static constexpr int kRows = kRounded && kUnits * sizeof(Unit) <= 48 ? 2 : 1;

  LFM_DEVICE int place_in_team() const { return lane_ & ((1 << work_.lane_bits) - 1); }
  LFM_DEVICE int row(int from, int r) const { return from + r * work_.step + (lane_ >> work_.lane_bits); }
  LFM_DEVICE int unbounded_unit(int i) const {
    return ((work_.chunk * kUnits + i) << work_.lane_bits) + place_in_team();
  }
  LFM_DEVICE int unit(int i) const {
    return lesser(unbounded_unit(i), sixteen::units_in<kType>(work_.rows.columns) - 1);
  }

  LFM_DEVICE void load(int from) {
    LFM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const sixteen::Row source = row_of(work_.rows, lesser(row(from, r), work_.rows.rows - 1));
      LFM_UNROLL
      for (int i = 0; i < kUnits; ++i) loaded_[r][i].load(source, unit(i));
    }
  }

  template <class Thread>
  LFM_DEVICE void add_lanes(float (&sums)[kRows], Thread& thread) const {
    const auto add = [&](int bit) {
      LFM_UNROLL
      for (float& sum : sums) sum += thread.exchange(sum, 1 << bit);
    };
    if (work_.lane_bits == 5) {
      LFM_UNROLL
      for (int bit = 0; bit < 5; ++bit) add(bit);
    } else {
      LFM_ROLLED
      for (int bit = 0; bit < work_.lane_bits; ++bit) add(bit);
    }
  }

  Assignment work_;
  int lane_;
  Unit loaded_[kRows][kUnits];
};

}  // namespace lfm::cuda
