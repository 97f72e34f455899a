// Kernels that work value by value along rows.
#pragma once

#include <cstdint>

namespace lfm::cpu {

/// out = x / sqrt(mean(x²) + epsilon) * gain. `out` may be `x`.
void rms_norm(const float* x, const float* gain, float epsilon, int64_t count, float* out);

/// out = (x - mean) / sqrt(variance + epsilon) * gain + bias. `out` may be `x`.
void layer_norm(const float* x, const float* gain, const float* bias, float epsilon, int64_t count, float* out);

/// GELU in its tanh form.
void tanh_gelu(const float* x, int64_t count, float* out);

/// Whether BF16 holds each value exactly.
bool fits_bfloat(const float* x, int64_t count);

/// sum += factor * x
void add_scaled(const float* x, float factor, int64_t count, float* sum);

/// Rotates pair i of a head by the angle whose cosine and sine are entry i. The result has the first values of all
/// pairs, then the second ones, whichever layout `head` had: queries and keys only have to agree with each other.
void rotate(const float* head, bool adjacent, const float* cosines, const float* sines, int64_t pairs, float* out);

/// values *= sigmoid(gates), and with `silu` also by the gates themselves.
void apply_gates(const float* gates, bool silu, int64_t count, float* values);

/// Multiplies value d of head h by silu(silu(by_head[h]) * within_head[d]).
void apply_outer_gates(const float* by_head, int64_t heads, const float* within_head, int64_t size, float* values);

/// out = a * b
void multiply_values(const float* a, const float* b, int64_t count, float* out);

/// values = max(values, 0)²
void square_positives(int64_t count, float* values);

/// values = cap * tanh(values / cap). An infinity becomes NaN, so that the cap hides no overflow.
void apply_cap(float cap, int64_t count, float* values);

/// What becomes of a block of products, `kUnitRows` wide, on its way into rows that are `stride` apart.
struct Epilogue {
  const float* block;
  const float* gates;  ///< If not null, each product is multiplied by silu of its gate.
  const float* bias;   ///< May be null.
  bool add;            ///< Add to what `out` holds.
  int64_t tokens, width, stride;
  float* out;
};
void finish_block(const Epilogue& epilogue);

/// One token of a short convolution, over `count` of `channels` channels. Every pointer is at the first of those.
struct ConvToken {
  const float* projected;  ///< Input gate, output gate and input, `channels` apart.
  const float* taps;       ///< `tap_count` rows.
  float* history;          ///< A ring of `depth` rows of gated inputs.
  int64_t tap_count, depth, position, channels, count;
  float* out;
};
void convolve(const ConvToken& token);
/// The same without gates: `projected` is the input alone, and the result is silu(sum + bias). `bias` may be null.
void filter(const ConvToken& token, const float* bias);

/// The place of the first value above `floor`, or `count`.
int64_t first_above(const float* values, int64_t count, float floor);

/// Replaces each of `count` values by exp(value - largest), and returns their sum.
float exponentiate(float* values, int64_t count);

}  // namespace lfm::cpu
