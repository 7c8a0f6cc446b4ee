// What nvcc gives every file, as far as our kernels use it.
#pragma once

#include <math.h>

#include <cstdint>

#include "fibres.h"

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __expf expf
#define __popc __builtin_popcount

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

inline void __syncthreads(int line = __builtin_LINE()) { shim::meet_block(line); }
inline void __syncwarp(int line = __builtin_LINE()) { shim::meet_warp(line, nullptr, nullptr); }

inline uint32_t __shfl_xor_sync(unsigned mask, uint32_t value, int distance,
                                int line = __builtin_LINE()) {
  if (mask != 0xFFFFFFFF) shim::fail("a shuffle leaves lanes out");
  struct Swap {
    uint32_t given, taken;
    int distance;
  } swap{value, 0, distance};
  const auto exchange = [](void* const* lanes) {
    for (int lane = 0; lane < shim::kLanes; ++lane) {
      Swap& own = *static_cast<Swap*>(lanes[lane]);
      own.taken = static_cast<Swap*>(lanes[lane ^ own.distance])->given;
    }
  };
  shim::meet_warp(line, exchange, &swap);
  return swap.taken;
}
