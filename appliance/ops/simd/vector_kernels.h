// The product kernels' shared tiling, and the table that one instruction set exports.
//
// Beside what vector_math.h needs, the including file first defines kFloatRows and kFloatVectors
// (the fp32 register tile), kQuantizedRows, and the micro-kernel quantized_tile<Bits, Rows>.
#pragma once

#include "simd/vector_math.h"

namespace gemkiln {
namespace {

template <int Bits>
void quantized_product(const ActivationBlock* const* rows, int count,
                       const WeightBlock<Bits>* panel, int blocks, float* out,
                       const void* next_panel) {
  // Each tile fetches its share of the next panel, so that memory streams at an even rate.
  constexpr int kLines = sizeof(WeightBlock<Bits>) / 64;
  const int tiles = (count + kQuantizedRows - 1) / kQuantizedRows;
  const int share = (kLines + tiles - 1) / tiles;
  int fetched = 0;
  for_each_tile<kQuantizedRows>(count, [&](auto height, int first) {
    const int lines = fetched + share <= kLines ? share : kLines - fetched;
    const Prefetch prefetch{static_cast<const char*>(next_panel) + fetched * blocks * 64, lines};
    quantized_tile<Bits, height.rows>(rows + first, panel, blocks, out + first * kPanel, prefetch);
    fetched += lines;
  });
}

template <int Rows, typename T>
void float_tile(const float* const* rows, const T* panel, size_t panel_stride, int depth,
                float* out, size_t out_stride, bool accumulate) {
  Vec sums[Rows][kFloatVectors];
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GEMKILN_UNROLL
    for (int v = 0; v < kFloatVectors; ++v) {
      sums[r][v] = accumulate ? load(out + r * out_stride + v * kLanes) : Vec{};
    }
  }
  for (int i = 0; i < depth; ++i, panel += panel_stride) {
    Vec weights[kFloatVectors];
    GEMKILN_UNROLL
    for (int v = 0; v < kFloatVectors; ++v) weights[v] = load(panel + v * kLanes);
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec x = splat(rows[r][i]);
      GEMKILN_UNROLL
      for (int v = 0; v < kFloatVectors; ++v) sums[r][v] = fma(x, weights[v], sums[r][v]);
    }
  }
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GEMKILN_UNROLL
    for (int v = 0; v < kFloatVectors; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
  }
}

template <typename T>
void float_product(const float* const* rows, int count, const T* panel, size_t panel_stride,
                   int depth, float* out, size_t out_stride, bool accumulate) {
  for_each_tile<kFloatRows>(count, [&](auto height, int first) {
    for (int column = 0; column < kPanel; column += kFloatVectors * kLanes) {
      float_tile<height.rows>(rows + first, panel + column, panel_stride, depth,
                              out + first * out_stride + column, out_stride, accumulate);
    }
  });
}

template <int Rows, int Tokens, typename T>
void dots_tile(const float* rows, const T* table, size_t width, float* out, size_t out_stride) {
  constexpr size_t kAheadBytes = 8192;
  const char* ahead = reinterpret_cast<const char*>(table + Tokens * width) + kAheadBytes;
  Vec sums[Rows][Tokens] = {};
  for_each_vector(width, [&](size_t i, auto lanes) __attribute__((always_inline)) {
    __builtin_prefetch(ahead + i * Tokens * sizeof(T), 0, 2);
    Vec weights[Tokens];
    GEMKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) weights[t] = lanes.read(table + t * width + i);
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec x = lanes.read(rows + r * width + i);
      GEMKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) sums[r][t] = fma(x, weights[t], sums[r][t]);
    }
  });
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GEMKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) out[r * out_stride + t] = sum_lanes(sums[r][t]);
  }
}

template <typename T>
void dots(const float* rows, int count, const T* table, int tokens, int width, float* out,
          size_t out_stride) {
  for (int token = 0; token < tokens; token += 2) {
    with_height<2>(tokens - token > 1 ? 2 : 1, token, [&](auto together, size_t at) {
      for_each_tile<kFloatRows>(count, [&](auto height, size_t first) {
        dots_tile<height.rows, decltype(together)::rows>(rows + first * width, table + at * width,
                                                         width, out + first * out_stride + at,
                                                         out_stride);
      });
    });
  }
}

template <int Vectors, typename T, typename Lanes>
inline void add_columns(const T* table, size_t stride, const int32_t* ids, const float* weights,
                        int count, float* sum, Lanes lanes) {
  Vec sums[Vectors];
  GEMKILN_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[v] = lanes.read(sum + v * kLanes);
  for (int entry = 0; entry < count; ++entry) {
    const T* row = table + ids[entry] * stride;
    const Vec weight = splat(weights[entry]);
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] = fma(weight, lanes.read(row + v * kLanes), sums[v]);
  }
  GEMKILN_UNROLL
  for (int v = 0; v < Vectors; ++v) lanes.write(sum + v * kLanes, sums[v]);
}

template <typename T>
void add_rows(const T* table, size_t stride, const int32_t* ids, const float* weights, int count,
              float* sum, int width) {
  int done = 0;
  for (; done + 8 * kLanes <= width; done += 8 * kLanes) {
    add_columns<8>(table + done, stride, ids, weights, count, sum + done, Whole{});
  }
  for_each_vector(width - done, [&](size_t i, auto lanes) {
    add_columns<1>(table + done + i, stride, ids, weights, count, sum + done + i, lanes);
  });
}

inline Kernels vector_kernels(const char* name) {
  return {.name = name,
          .product_int4 = quantized_product<4>,
          .product_int8 = quantized_product<8>,
          .product_f32 = float_product<float>,
          .product_bf16 = float_product<Bf16>,
          .product_pairs = nullptr,
          .dots_f32 = dots<float>,
          .dots_bf16 = dots<Bf16>,
          .add_rows_f32 = add_rows<float>,
          .add_rows_bf16 = add_rows<Bf16>,
          .quantize = quantize,
          .widen = widen,
          .geglu = geglu,
          .soft_cap = soft_cap,
          .scale = scale,
          .rms_norm = rms_norm,
          .max = max,
          .exp = exp,
          .below = below};
}

}  // namespace
}  // namespace gemkiln
