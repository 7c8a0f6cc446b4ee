// Counter-based random numbers: Widynski's "Squares" generator. It needs only 64-bit
// multiplication, addition and division, so standard ONNX operators can compute it on any device.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace gemkiln {

inline constexpr uint64_t kNoiseKey = 0x9E3C6B5AD7F41A2B;

// Constexpr, so that the CUDA kernels can call it too.
constexpr uint32_t random_bits(uint64_t counter) {
  const uint64_t first = counter * kNoiseKey, second = first + kNoiseKey;
  uint64_t state = first;
  for (const uint64_t addend : {first, second, first}) {
    state = state * state + addend;
    state = state << 32 | state >> 32;
  }
  return (state * state + second) >> 32;
}

}  // namespace gemkiln
