// Scalar conversions between fp32 and bf16.
#pragma once

#include "simd/kernels.h"

namespace gemkiln {

// Static, so that the linker never picks a copy compiled for a newer instruction set.
static inline float to_float(float value) { return value; }

static inline float to_float(Bf16 value) {
  return __builtin_bit_cast(float, static_cast<uint32_t>(value) << 16);
}

template <typename T>
static inline T round_to(float value) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    const uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return static_cast<Bf16>(value != value ? 0x7FC0 : nearest_even);
  }
}

}  // namespace gemkiln
