// What every kernel uses: bf16, shared memory, and reductions across threads.
#pragma once

#include <cuda_bf16.h>

#include <cmath>
#include <cstring>

#include "cuda/arguments.h"

extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace gemkiln::cuda {

template <typename T>
__device__ __forceinline__ T& shared_as() {
  return *reinterpret_cast<T*>(dynamic_shared);
}

__device__ __forceinline__ size_t thread_in_grid() {
  return size_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ float widen(Bf16 value) {
  return __uint_as_float(static_cast<uint32_t>(value) << 16);
}

__device__ __forceinline__ Bf16 narrow(float value) {
  return static_cast<Bf16>(__bfloat16_as_ushort(__float2bfloat16(value)));
}

// What to subtract before exponentiating. Without a finite value, infinities would give NaN.
__device__ __forceinline__ float shift_for(float peak) { return peak == -INFINITY ? 0 : peak; }

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

template <typename T>
struct Entrant {
  T score;
  int index;
};

struct Winner {
  template <typename T>
  __device__ Entrant<T> operator()(Entrant<T> a, Entrant<T> b) const {
    return b.score > a.score || (b.score == a.score && b.index < a.index) ? b : a;
  }
};

// Over each group of `Lanes` neighbours. The whole warp must call it.
template <int Lanes = kWarp, typename T, typename Combine>
__device__ __forceinline__ T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(0xFFFFFFFF, word, distance);
    T other;
    memcpy(&other, words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

// The whole block must call it. Every thread gets the same bits, so all branch alike on them.
template <int Warps, int Words, typename T, typename Combine>
__device__ __forceinline__ T across_block(uint32_t (&exchange)[Warps][Words], T value,
                                          Combine combine) {
  static_assert(sizeof(T) <= sizeof(exchange[0]));
  value = across_lanes(value, combine);
  if (threadIdx.x % kWarp == 0) memcpy(exchange[threadIdx.x / kWarp], &value, sizeof(T));
  __syncthreads();
  memcpy(&value, exchange[0], sizeof(T));
#pragma unroll 1
  for (int warp = 1; warp < Warps; ++warp) {
    T other;
    memcpy(&other, exchange[warp], sizeof(T));
    value = combine(value, other);
  }
  __syncthreads();
  return value;
}

}  // namespace gemkiln::cuda
