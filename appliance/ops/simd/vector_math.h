// Elementwise kernels, written once for every vector width.
//
// The including file first defines Vec, kLanes, splat, fma, load (of bf16), sum_lanes, max_lanes,
// unzip, lanes_reaching, which gives a bit for each lane, and store_low_bytes, of a block's
// vectors.
#pragma once

#include "simd/bf16.h"
#include "simd/tiling.h"

namespace gemkiln {
namespace {

using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));

inline Ints wrapping_sum(Ints one, Ints other) { return (Ints)((Words)one + (Words)other); }

constexpr float kInfinity = __builtin_inff();

inline Vec load(const float* x) {
  Vec value;
  __builtin_memcpy(&value, x, sizeof value);
  return value;
}

inline void store(float* out, Vec value) { __builtin_memcpy(out, &value, sizeof value); }

// Loads and stores the first `count` lanes, for the end of an array.
struct Part {
  size_t count;
#ifdef __AVX512F__
  Vec read(const float* x, float fill = 0) const {
    return _mm512_mask_loadu_ps(splat(fill), (1 << count) - 1, x);
  }
  void write(float* out, Vec value) const { _mm512_mask_storeu_ps(out, (1 << count) - 1, value); }
#else
  void write(float* out, Vec value) const {
    for (size_t i = 0; i < count; ++i) out[i] = value[i];
  }
#endif
  template <typename T>
  Vec read(const T* x, float fill = 0) const {
    Vec value = splat(fill);
    for (size_t i = 0; i < count; ++i) value[i] = to_float(x[i]);
    return value;
  }
};

struct Whole {
  template <typename T>
  Vec read(const T* x, float = 0) const {
    return load(x);
  }
  void write(float* out, Vec value) const { store(out, value); }
};

template <typename Body>
inline void for_each_vector(size_t n, const Body& body) {
  size_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Whole{});
  if (i < n) body(i, Part{n - i});
}

// Both pass a NaN in `x` through, so that a fault reaches the output.
inline Vec at_least(Vec x, Vec floor) { return x < floor ? floor : x; }
inline Vec at_most(Vec x, Vec ceiling) { return x > ceiling ? ceiling : x; }

// e^x to about 2 ulp; exactly 0 below e^-80, where products would turn subnormal and slow.
inline Vec exponential(Vec x) {
  const Vec clamped = at_most(at_least(x, splat(-80)), splat(80));
  const Vec shifted = fma(clamped, splat(1.44269504f), splat(kRounder));
  const Vec octaves = shifted - kRounder;
  const Vec rest = fma(octaves, splat(2.12194440e-4f), fma(octaves, splat(-0.693359375f), clamped));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Vec series = splat(1.0f / 5040);
  GEMKILN_UNROLL
  for (const float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  const Vec power = (Vec)((((Ints)shifted + 127) & 0xFF) << 23);
  return x < splat(-80) ? Vec{} : series * power;
}

// Lane i of the result combines all the lanes of x[i]. It overwrites `x`.
template <typename Combine>
inline Ints combine_lanes(Ints (&x)[kLanes], const Combine& combine) {
  GEMKILN_UNROLL
  for (int level = 1; level <= __builtin_ctz(kLanes); ++level) {
    const int pairs = kLanes >> level;
    GEMKILN_UNROLL
    for (int i = 0; i < pairs; ++i) {
      const Vec one = (Vec)x[2 * i], other = (Vec)x[2 * i + 1];
      x[i] = combine((Ints)unzip<0>(one, other), (Ints)unzip<1>(one, other));
    }
  }
  return x[0];
}

// A block to a lane, since each block alone is one long chain of waits.
template <typename T>
void quantize(const T* x, int blocks, int zero, ActivationBlock* out, const T* next) {
  constexpr int kVectors = kBlock / kLanes;
  const auto larger = [](Ints one, Ints other) { return one > other ? one : other; };
  for (int first = 0; first < blocks; first += kLanes, out += kLanes) {
    const int count = blocks - first < kLanes ? blocks - first : kLanes;
    Ints lanes[kLanes];
    for (int b = count; b < kLanes; ++b) lanes[b] = Ints{};
    for (int b = 0; b < count; ++b) {
      GEMKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        // Without their signs, floats are ordered like their bits, and NaN is the largest.
        const Ints size = (Ints)load(x + b * kBlock + v * kLanes) & 0x7FFFFFFF;
        lanes[b] = v ? larger(lanes[b], size) : size;
      }
    }
    const Vec peaks = (Vec)combine_lanes(lanes, larger);
    const Vec inverses = peaks > 1e-30f ? 127 / peaks : Vec{};
    for (int b = 0; b < count; ++b, x += kBlock, next += kBlock) {
      for (size_t at = 0; at < kBlock; at += 64 / sizeof(T)) __builtin_prefetch(next + at, 0, 2);
      Vec shifted[kVectors];
      GEMKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        shifted[v] = load(x + v * kLanes) * inverses[b] + kRounder;
        lanes[b] = v ? wrapping_sum(lanes[b], (Ints)shifted[v]) : (Ints)shifted[v];
      }
      store_low_bytes(out[b].codes, shifted);
    }
    // The bits of kRounder leave the low half alone, and a block's sum fits there.
    const Ints sums = (Ints)((Words)combine_lanes(lanes, wrapping_sum) << 16) >> 16;
    const Ints biases = kRounderBits - zero * sums;
    const Vec scales = peaks < kInfinity ? peaks / 127 : splat(__builtin_nanf(""));
    for (int b = 0; b < count; ++b) out[b].scale = scales[b], out[b].bias = biases[b];
  }
}

void widen(const Bf16* x, size_t n, float* out) {
  for_each_vector(n, [&](size_t i, auto lanes) { lanes.write(out + i, lanes.read(x + i)); });
}

template <typename T>
void copy_panel(const T* rows, size_t stride, int depth, int columns, float* out) {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  for (int row = 0; row < depth; ++row, rows += stride, out += kPanel) {
    // A whole vector may be read where its excess lies in the rows that follow.
    const size_t readable = (depth - 1 - row) * stride + columns;
    GEMKILN_UNROLL
    for (int i = 0; i < kPanel; i += kLanes) {
      if (i + kLanes <= columns) {
        store(out + i, load(rows + i));
      } else if (i >= columns) {
        store(out + i, Vec{});
      } else if (size_t(i + kLanes) <= readable) {
        store(out + i, lanes < columns - i ? load(rows + i) : Vec{});
      } else {
        store(out + i, Part{size_t(columns - i)}.read(rows + i));
      }
    }
  }
}

// 0.5 * (1 + tanh(u)) equals 1 / (1 + e^-2u).
void geglu(float* gate, const float* up, size_t n) {
  for_each_vector(n, [&](size_t i, auto lanes) {
    const Vec x = lanes.read(gate + i);
    const Vec minus_2u = x * fma(x * x, splat(-0.0713548163f), splat(-1.5957691216f));
    lanes.write(gate + i, x / (1 + exponential(minus_2u)) * lanes.read(up + i));
  });
}

void swiglu(float* gate, const float* up, size_t n) {
  for_each_vector(n, [&](size_t i, auto lanes) {
    const Vec x = lanes.read(gate + i);
    lanes.write(gate + i, x / (1 + exponential(-x)) * lanes.read(up + i));
  });
}

void soft_cap(float* x, size_t n, float cap) {
  for_each_vector(n, [&](size_t i, auto lanes) {
    lanes.write(x + i, cap - 2 * cap / (1 + exponential(lanes.read(x + i) * (2 / cap))));
  });
}

void scale(float* x, size_t n, float factor) {
  for_each_vector(n, [&](size_t i, auto lanes) { lanes.write(x + i, lanes.read(x + i) * factor); });
}

void rms_norm(const float* x, const float* weight, size_t n, float epsilon, float* out) {
  Vec squares{};
  for_each_vector(n, [&](size_t i, auto lanes) {
    const Vec value = lanes.read(x + i);
    squares = fma(value, value, squares);
  });
  const float inverse = 1 / __builtin_sqrtf(sum_lanes(squares) / n + epsilon);
  for_each_vector(n, [&](size_t i, auto lanes) {
    const Vec normed = lanes.read(x + i) * inverse;
    lanes.write(out + i, weight ? normed * lanes.read(weight + i) : normed);
  });
}

float max(const float* x, size_t n) {
  Vec peaks = splat(-kInfinity);
  for_each_vector(
      n, [&](size_t i, auto lanes) { peaks = at_least(peaks, lanes.read(x + i, -kInfinity)); });
  return max_lanes(peaks);
}

ExpSums exp(const float* x, size_t n, float shift, float factor, float* out) {
  Vec weights{}, exponents{};
  for_each_vector(n, [&](size_t i, auto lanes) {
    // Finite, or minus infinity times a weight of 0 would be NaN.
    const Vec z = at_least((lanes.read(x + i, -kInfinity) - shift) * factor, splat(-100));
    const Vec weight = exponential(z);
    lanes.write(out + i, weight);
    weights += weight;
    exponents = fma(z, weight, exponents);
  });
  return {sum_lanes(weights), sum_lanes(exponents)};
}

void weigh(const float* scores, int count, RunningSoftmax* softmax, float* sums, int width,
           float* weights) {
  constexpr int kVectors = kStrip / kLanes;
  Ints keys;
  for (int i = 0; i < kLanes; ++i) keys[i] = i;
  for (int q = 0; q < count; ++q, scores += kStrip, weights += kStrip, sums += width) {
    RunningSoftmax& own = softmax[q];
    if (own.begin >= own.end) {
      __builtin_memset(weights, 0, kStrip * sizeof(float));
      continue;
    }
    Vec x[kVectors], peaks = splat(-kInfinity), totals = load(own.totals);
    GEMKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      x[v] = load(scores + v * kLanes);
      if (own.end - own.begin < kStrip) {
        x[v] = keys + v * kLanes >= own.begin ? x[v] : splat(-kInfinity);
        x[v] = keys + v * kLanes < own.end ? x[v] : splat(-kInfinity);
      }
      peaks = at_least(peaks, x[v]);
    }
    if (lanes_reaching(peaks, splat(own.peak))) {
      const float peak = max_lanes(peaks);
      const Vec shrink = exponential(splat(own.peak - peak));
      for (int i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) * shrink);
      totals *= shrink;
      own.peak = peak;
    }
    const Vec peak = splat(own.peak);
    GEMKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec weight = exponential(x[v] - peak);
      store(weights + v * kLanes, weight);
      totals += weight;
    }
    store(own.totals, totals);
  }
}

Tail below(const float* x, size_t n, float threshold) {
  Vec mass{}, count{};
  for_each_vector(n, [&](size_t i, auto lanes) {
    const Vec value = lanes.read(x + i, kInfinity);
    mass += value < threshold ? value : Vec{};
    count += value < threshold ? splat(1) : Vec{};
  });
  return {sum_lanes(mass), static_cast<int64_t>(sum_lanes(count))};
}

int select(const float* x, int n, float floor, int32_t* places) {
  int count = 0, at = 0;
  for (; at + 64 <= n; at += 64) {
    uint64_t bits = 0;
    GEMKILN_UNROLL
    for (int i = 0; i < 64; i += kLanes) {
      bits |= uint64_t{lanes_reaching(load(x + at + i), splat(floor))} << i;
    }
    for (; bits; bits &= bits - 1) places[count++] = at + __builtin_ctzll(bits);
  }
  for (; at < n; ++at) {
    if (x[at] >= floor) places[count++] = at;
  }
  return count;
}

}  // namespace
}  // namespace gemkiln
