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
  for_each_fetching_tile<kQuantizedRows, Bits>(
      count, blocks, next_panel, [&](auto height, int first, Prefetch prefetch) {
        quantized_tile<Bits, height.rows>(rows + first, panel, blocks, out + first * kPanel,
                                          prefetch);
      });
}

template <int Rows, int Vectors, typename T>
void float_tile(const float* const* rows, const T* panel, size_t panel_stride, int depth,
                float* out, size_t out_stride, bool accumulate) {
  Vec sums[Rows][Vectors];
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = accumulate ? load(out + r * out_stride + v * kLanes) : Vec{};
    }
  }
  for (int i = 0; i < depth; ++i, panel += panel_stride) {
    Vec weights[Vectors];
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = load(panel + v * kLanes);
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec x = splat(rows[r][i]);
      GEMKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(x, weights[v], sums[r][v]);
    }
  }
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
  }
}

template <typename T, int Columns = kPanel>
void float_product(const float* const* rows, int count, const T* panel, size_t panel_stride,
                   int depth, float* out, size_t out_stride, bool accumulate) {
  for_each_tile<kFloatRows>(count, [&](auto height, int first) {
    constexpr int kAll = Columns / kLanes;
    // A low tile takes the whole panel, or its few sums would wait on each other.
    constexpr int kVectors = height.rows <= 2 || kAll < kFloatVectors ? kAll : kFloatVectors;
    for (int column = 0; column < Columns; column += kVectors * kLanes) {
      float_tile<height.rows, kVectors>(rows + first, panel + column, panel_stride, depth,
                                        out + first * out_stride + column, out_stride, accumulate);
    }
  });
}

// Left alone, the compiler would load a value again for each instruction that uses it.
inline Vec in_register(Vec x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#endif
  return x;
}

// Adds `length` inputs to the sums of two tokens, while as many bytes are fetched ahead.
template <int Rows, typename T>
inline void add_dots(const float* rows, size_t width, const T* one, const T* other, size_t length,
                     Vec (&sums)[2][Rows], Prefetch& ahead) {
  Vec left[Rows], right[Rows];
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) left[r] = sums[0][r], right[r] = sums[1][r];
  const auto add = [&](size_t i, auto lanes, Vec first, Vec second) __attribute__((always_inline)) {
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec x = in_register(lanes.read(rows + r * width + i));
      left[r] = fma(x, first, left[r]);
      right[r] = fma(x, second, right[r]);
    }
  };
  constexpr size_t kRun = kDotRun<T>;
  size_t done = 0;
  for (; done + kRun <= length; done += kRun) {
    ahead.fetch_four();
    const auto *firsts = reinterpret_cast<const float*>(one + done),
               *seconds = reinterpret_cast<const float*>(other + done);
#pragma GCC unroll 1
    for (size_t i = 0; i < 32; i += kLanes) {
      const Vec first = load(firsts + i), second = load(seconds + i);
      if constexpr (sizeof(T) == sizeof(float)) {
        add(done + i, Whole{}, first, second);
      } else {
        add(done + i, Whole{}, (Vec)((Ints)first << 16), (Vec)((Ints)second << 16));
        add(done + i + 32, Whole{}, (Vec)((Ints)first & ~0xFFFF), (Vec)((Ints)second & ~0xFFFF));
      }
    }
  }
  for_each_vector(length - done, [&](size_t i, auto lanes) __attribute__((always_inline)) {
    add(done + i, lanes, lanes.read(one + done + i), lanes.read(other + done + i));
  });
  GEMKILN_UNROLL
  for (int r = 0; r < Rows; ++r) sums[0][r] = left[r], sums[1][r] = right[r];
}

inline constexpr int kDotTokens = 16;

// The inputs go in slices, so that the rows' share stays in the first cache for all the tokens.
template <int Rows, typename T>
void dots_tile(const float* rows, const T* table, int tokens, size_t width, float* out,
               size_t out_stride) {
  constexpr size_t kSlice = 1024;
  Prefetch ahead(table + kDotTokens * width, kDotTokens * width * sizeof(T));
  Vec sums[kDotTokens / 2][2][Rows] = {};
  for (size_t at = 0; at < width; at += kSlice) {
    const size_t length = width - at < kSlice ? width - at : kSlice;
    for (int token = 0; token < tokens; token += 2) {
      const T* one = table + token * width + at;
      add_dots(rows + at, width, one, token + 1 < tokens ? one + width : one, length,
               sums[token / 2], ahead);
    }
  }
  for (int token = 0; token < tokens; ++token) {
    for (int r = 0; r < Rows; ++r)
      out[r * out_stride + token] = sum_lanes(sums[token / 2][token % 2][r]);
  }
}

template <typename T>
void dots(const float* rows, int count, const T* table, int tokens, int width, float* out,
          size_t out_stride) {
  for (size_t token = 0; token < size_t(tokens); token += kDotTokens) {
    const int together = tokens - token < kDotTokens ? tokens - token : kDotTokens;
    for_each_tile<kFloatRows>(count, [&](auto height, size_t first) {
      dots_tile<height.rows>(rows + first * width, table + token * width, together, width,
                             out + first * out_stride + token, out_stride);
    });
  }
}

// Four tokens at a time, while the next four are fetched: their rows lie anywhere in the table.
void chosen_dots(const float* row, const Bf16* table, const int32_t* ids, int count, int width,
                 float* out) {
  constexpr int kTogether = 4, kRun = kDotRun<Bf16>;
  for (int first = 0; first < count; first += kTogether) {
    const Bf16* tokens[2 * kTogether];
    for (int t = 0; t < 2 * kTogether; ++t) {
      tokens[t] = table + size_t(ids[first + t < count ? first + t : count - 1]) * width;
    }
    Vec evens[kTogether] = {}, odds[kTogether] = {};
    int done = 0;
    for (; done + kRun <= width; done += kRun) {
      GEMKILN_UNROLL
      for (int t = 0; t < kTogether; ++t) {
        __builtin_prefetch(tokens[kTogether + t] + done, 0, 2);
        __builtin_prefetch(tokens[kTogether + t] + done + kRun / 2, 0, 2);
        GEMKILN_UNROLL
        for (int i = 0; i < 32; i += kLanes) {
          const Ints both = (Ints)load(reinterpret_cast<const float*>(tokens[t] + done) + i);
          evens[t] = fma(load(row + done + i), (Vec)(both << 16), evens[t]);
          odds[t] = fma(load(row + done + i + 32), (Vec)(both & ~0xFFFF), odds[t]);
        }
      }
    }
    GEMKILN_UNROLL
    for (int t = 0; t < kTogether; ++t) {
      float sum = sum_lanes(evens[t] + odds[t]);
      for (int i = done; i < width; ++i) sum += row[i] * to_float(tokens[t][i]);
      if (first + t < count) out[first + t] = sum;
    }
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
          .half_product_f32 = float_product<float, kPanel / 2>,
          .weigh = weigh,
          .pairs = nullptr,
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
          .soft_cap = soft_cap,
          .scale = scale,
          .rms_norm = rms_norm,
          .max = max,
          .exp = exp,
          .below = below,
          .select = select};
}

}  // namespace
}  // namespace gemkiln
