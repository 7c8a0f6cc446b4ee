// The product kernels' shared tiling, and the table that one instruction set exports.
//
// Beside what vector_math.h needs, the including file first defines kFloatRows and kFloatVectors
// (the fp32 register tile), kQuantizedRows, and the micro-kernel quantized_tile<Bits, Rows>.
#pragma once

#include "simd/delta_step.h"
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

inline Ints load_pairs(const Bf16* x) {
  return (Ints)in_register(load(reinterpret_cast<const float*>(x)));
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

void chosen_dots(const float* row, const Bf16* table, size_t stride, const int32_t* ids, int count,
                 int width, float* out) {
  constexpr int kRun = kDotRun<Bf16>;
  for_each_tile<4>(count, [&](auto height, int first) __attribute__((always_inline)) {
    const Bf16* tokens[height.rows];
    for (int t = 0; t < height.rows; ++t) tokens[t] = table + ids[first + t] * stride;
    Vec evens[height.rows] = {}, odds[height.rows] = {};
    int done = 0;
    for (; done + kRun <= width; done += kRun) {
      GEMKILN_UNROLL
      for (int i = 0; i < 32; i += kLanes) {
        const Vec even = in_register(load(row + done + i));
        const Vec odd = in_register(load(row + done + i + 32));
        GEMKILN_UNROLL
        for (int t = 0; t < height.rows; ++t) {
          const Ints both = load_pairs(tokens[t] + done + 2 * i);
          evens[t] = fma(even, (Vec)(both << 16), evens[t]);
          odds[t] = fma(odd, (Vec)(both & ~0xFFFF), odds[t]);
        }
      }
    }
    GEMKILN_UNROLL
    for (int t = 0; t < height.rows; ++t) {
      float sum = sum_lanes(evens[t] + odds[t]);
      for (int i = done; i < width; ++i) sum += row[i] * to_float(tokens[t][i]);
      out[first + t] += sum;
    }
  });
}

// Adds `Runs` whole runs of each listed row.
template <int Runs, typename T>
inline void add_runs(const T* table, size_t stride, const int32_t* ids, const float* weights,
                     int count, float* sum) {
  constexpr int kVectors = Runs * kDotRun<T> / kLanes, kHalf = 32 / kLanes;
  Vec sums[kVectors];
  GEMKILN_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = load(sum + v * kLanes);
  for (int entry = 0; entry < count; ++entry) {
    const T* row = table + ids[entry] * stride;
    const Vec weight = splat(weights[entry]);
    GEMKILN_UNROLL
    for (int v = 0; v < Runs * kHalf; ++v) {
      if constexpr (sizeof(T) == sizeof(float)) {
        sums[v] = fma(weight, load(row + v * kLanes), sums[v]);
      } else {
        const Ints both = load_pairs(row + 2 * v * kLanes);
        const int even = v / kHalf * 2 * kHalf + v % kHalf;
        sums[even] = fma(weight, (Vec)(both << 16), sums[even]);
        sums[even + kHalf] = fma(weight, (Vec)(both & ~0xFFFF), sums[even + kHalf]);
      }
    }
  }
  GEMKILN_UNROLL
  for (int v = 0; v < kVectors; ++v) store(sum + v * kLanes, sums[v]);
}

template <typename T>
void add_rows(const T* table, size_t stride, const int32_t* ids, const float* weights, int count,
              float* sum, int width) {
  constexpr int kRun = kDotRun<T>, kRuns = kLanes == 16 ? 4 : 1;  // as many as registers hold
  int done = 0;
  for (; done + kRuns * kRun <= width; done += kRuns * kRun) {
    add_runs<kRuns>(table + done, stride, ids, weights, count, sum + done);
  }
  for (; done + kRun <= width; done += kRun) {
    add_runs<1>(table + done, stride, ids, weights, count, sum + done);
  }
  for_each_vector(width - done, [&](size_t i, auto lanes) {
    Vec sums = lanes.read(sum + done + i);
    for (int entry = 0; entry < count; ++entry) {
      sums = fma(splat(weights[entry]), lanes.read(table + ids[entry] * stride + done + i), sums);
    }
    lanes.write(sum + done + i, sums);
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

}  // namespace
}  // namespace gemkiln
