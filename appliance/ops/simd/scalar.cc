// The slow twin: plain loops that define what each kernel computes, and run on any processor.
#include <algorithm>
#include <cmath>

#include "simd/bf16.h"
#include "simd/kernels.h"

namespace gemkiln {
namespace {

template <int Bits>
int weight_at(const WeightBlock<Bits>& block, int column, int input) {
  const uint8_t* group = block.codes[input / 4];
  if constexpr (Bits == 8) return group[column * 4 + input % 4] - block.kZero;
  const uint8_t both = group[column % 16 * 4 + input % 4];
  return (column < 16 ? both & 15 : both >> 4) - block.kZero;
}

template <int Bits>
void quantized_product(const ActivationBlock* const* rows, int count,
                       const WeightBlock<Bits>* panel, int blocks, float* out, const void*) {
  std::fill_n(out, count * kPanel, 0.0f);
  for (int b = 0; b < blocks; ++b) {
    for (int column = 0; column < kPanel; ++column) {
      int16_t weights[kBlock];
      for (int i = 0; i < kBlock; ++i) weights[i] = weight_at(panel[b], column, i);
      for (int row = 0; row < count; ++row) {
        const ActivationBlock& x = rows[row][b];
        int dot = 0;
        for (int i = 0; i < kBlock; ++i) dot += x.codes[i] * weights[i];
        out[row * kPanel + column] += dot * (x.scale * to_float(panel[b].scales[column]));
      }
    }
  }
}

template <typename T, int Columns = kPanel>
void float_product(const float* const* rows, int count, const T* panel, size_t panel_stride,
                   int depth, float* out, size_t out_stride, bool accumulate) {
  for (int row = 0; row < count; ++row, out += out_stride) {
    if (!accumulate) std::fill_n(out, Columns, 0.0f);
    for (int i = 0; i < depth; ++i) {
      for (int column = 0; column < Columns; ++column) {
        out[column] += rows[row][i] * to_float(panel[i * panel_stride + column]);
      }
    }
  }
}

template <typename T>
void dots(const float* rows, int count, const T* table, int tokens, int width, float* out,
          size_t out_stride) {
  for (int token = 0; token < tokens; ++token, table += width) {
    for (size_t row = 0; row < size_t(count); ++row) {
      double sum = 0;
      for (int i = 0; i < width; ++i)
        sum += rows[row * width + dot_place<T>(i, width)] * to_float(table[i]);
      out[row * out_stride + token] = sum;
    }
  }
}

void chosen_dots(const float* row, const Bf16* table, size_t stride, const int32_t* ids, int count,
                 int width, float* out) {
  for (int i = 0; i < count; ++i) {
    float dot;
    dots(row, 1, table + ids[i] * stride, 1, width, &dot, 0);
    out[i] += dot;
  }
}

template <typename T>
void add_rows(const T* table, size_t stride, const int32_t* ids, const float* weights, int count,
              float* sum, int width) {
  for (int entry = 0; entry < count; ++entry) {
    const T* row = table + ids[entry] * stride;
    for (int i = 0; i < width; ++i)
      sum[dot_place<T>(i, width)] += weights[entry] * to_float(row[i]);
  }
}

template <typename T>
void quantize(const T* x, int blocks, int zero, ActivationBlock* out, const T*) {
  for (int b = 0; b < blocks; ++b, x += kBlock) {
    float peak = 0;
    bool finite = true;
    for (int i = 0; i < kBlock; ++i) {
      peak = std::max(peak, std::abs(to_float(x[i])));
      finite &= std::isfinite(to_float(x[i]));
    }
    const float inverse = peak > 1e-30f ? 127 / peak : 0;
    out[b] = {{}, finite ? peak / 127 : NAN, kRounderBits};
    for (int i = 0; finite && i < kBlock; ++i) {
      out[b].codes[i] = static_cast<int8_t>(std::nearbyint(to_float(x[i]) * inverse));
      out[b].bias -= zero * out[b].codes[i];
    }
  }
}

void widen(const Bf16* x, size_t n, float* out) {
  for (size_t i = 0; i < n; ++i) out[i] = to_float(x[i]);
}

template <typename T>
void copy_panel(const T* rows, size_t stride, int depth, int columns, float* out) {
  for (int row = 0; row < depth; ++row, rows += stride, out += kPanel) {
    for (int i = 0; i < kPanel; ++i) out[i] = i < columns ? to_float(rows[i]) : 0;
  }
}

void geglu(float* gate, const float* up, size_t n) {
  for (size_t i = 0; i < n; ++i) {
    const float x = gate[i];
    gate[i] = 0.5f * x * (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x))) * up[i];
  }
}

void swiglu(float* gate, const float* up, size_t n) {
  for (size_t i = 0; i < n; ++i) gate[i] = gate[i] / (1 + std::exp(-gate[i])) * up[i];
}

void delta_step(const DeltaStep& step, float* state, float* read) {
  for (int v = 0; v < step.value_size; ++v) {
    const auto cell = [&](int k) -> float& { return state[k * step.value_size + v]; };
    float recalled = 0;
    for (int k = 0; k < step.key_size; ++k) recalled += step.key[k] * cell(k);
    const float change = step.strength * (step.value[v] - step.decay * recalled);
    read[v] = 0;
    for (int k = 0; k < step.key_size; ++k) {
      cell(k) = step.decay * cell(k) + step.key[k] * change;
      read[v] += step.query[k] * cell(k);
    }
  }
}

void soft_cap(float* x, size_t n, float cap) {
  for (size_t i = 0; i < n; ++i) x[i] = cap * std::tanh(x[i] / cap);
}

void scale(float* x, size_t n, float factor) {
  for (size_t i = 0; i < n; ++i) x[i] *= factor;
}

void rms_norm(const float* x, const float* weight, size_t n, float epsilon, float* out) {
  double squares = 0;
  for (size_t i = 0; i < n; ++i) squares += x[i] * x[i];
  const float inverse = 1 / std::sqrt(squares / n + epsilon);
  for (size_t i = 0; i < n; ++i) out[i] = x[i] * inverse * (weight ? weight[i] : 1);
}

float max(const float* x, size_t n) {
  float peak = -INFINITY;
  for (size_t i = 0; i < n; ++i) peak = std::max(peak, x[i]);
  return peak;
}

ExpSums exp(const float* x, size_t n, float shift, float factor, float* out) {
  double weights = 0, exponents = 0;
  for (size_t i = 0; i < n; ++i) {
    const float z = (x[i] - shift) * factor;
    out[i] = std::exp(z);
    weights += out[i];
    if (out[i] != 0) exponents += z * out[i];
  }
  return {static_cast<float>(weights), static_cast<float>(exponents)};
}

void weigh(const float* scores, int count, RunningSoftmax* softmax, float* sums, int width,
           float* weights) {
  for (int q = 0; q < count; ++q, scores += kStrip, weights += kStrip, sums += width) {
    RunningSoftmax& own = softmax[q];
    for (int key = 0; key < kStrip; ++key) {
      if (key < own.begin || key >= own.end) weights[key] = 0;
    }
    if (own.begin >= own.end) continue;
    const int seen = own.end - own.begin;
    if (const float peak = max(scores + own.begin, seen); peak > own.peak) {
      const float shrink = std::exp(own.peak - peak);
      scale(sums, width, shrink);
      own.totals[0] *= shrink;
      own.peak = peak;
    }
    own.totals[0] += exp(scores + own.begin, seen, own.peak, 1, weights + own.begin).weights;
  }
}

Tail below(const float* x, size_t n, float threshold) {
  double mass = 0;
  int64_t count = 0;
  for (size_t i = 0; i < n; ++i) {
    if (x[i] < threshold) mass += x[i], ++count;
  }
  return {static_cast<float>(mass), count};
}

int select(const float* x, int n, float floor, int32_t* places) {
  int count = 0;
  for (int i = 0; i < n; ++i) {
    if (x[i] >= floor) places[count++] = i;
  }
  return count;
}

}  // namespace

Kernels scalar_kernels() {
  return {.name = "scalar",
          .product_int4 = quantized_product<4>,
          .product_int8 = quantized_product<8>,
          .product_f32 = float_product<float>,
          .product_bf16 = float_product<Bf16>,
          .half_product_f32 = float_product<float, kPanel / 2>,
          .weigh = weigh,
          .pairs = nullptr,
          .words = nullptr,
          .dots_f32 = dots<float>,
          .dots_bf16 = dots<Bf16>,
          .chosen_dots = chosen_dots,
          .add_rows_f32 = add_rows<float>,
          .add_rows_bf16 = add_rows<Bf16>,
          .quantize_f32 = quantize<float>,
          .quantize_bf16 = quantize<Bf16>,
          .widen = widen,
          .copy_panel_f32 = copy_panel<float>,
          .copy_panel_bf16 = copy_panel<Bf16>,
          .geglu = geglu,
          .swiglu = swiglu,
          .delta_step = delta_step,
          .soft_cap = soft_cap,
          .scale = scale,
          .rms_norm = rms_norm,
          .max = max,
          .exp = exp,
          .below = below,
          .select = select};
}

}  // namespace gemkiln
