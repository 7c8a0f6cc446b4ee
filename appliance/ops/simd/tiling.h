// Splits rows into register tiles whose height is known at compile time.
//
// Headers that are compiled once per instruction set keep everything in an unnamed namespace and
// use no library templates: the linker must not merge their code with the baseline's.
#pragma once

#include "simd/kernels.h"

#define GEMKILN_UNROLL _Pragma("GCC unroll 16")

namespace gemkiln {
namespace {

template <int N>
struct Height {
  static constexpr int rows = N;
};

template <int Max, typename Tile>
inline void with_height(int rows, int first, const Tile& tile) {
  if (rows == Max) return tile(Height<Max>{}, first);
  if constexpr (Max > 1) with_height<Max - 1>(rows, first, tile);
}

// Tiles are as even as can be: 9 rows run as 5 and 4, since a tile of 1 leaves the pipes idle.
template <int Max, typename Tile>
inline void for_each_tile(int count, const Tile& tile) {
  for (int first = 0, left = (count + Max - 1) / Max; left > 0; --left) {
    const int rows = (count - first + left - 1) / left;
    with_height<Max>(rows, first, tile);
    first += rows;
  }
}

inline int32_t four_codes(const ActivationBlock& block, int group) {
  int32_t codes;
  __builtin_memcpy(&codes, block.codes + 4 * group, sizeof codes);
  return codes;
}

inline void advance(Prefetch& prefetch) {
  for (int line = 0; line < prefetch.lines; ++line, prefetch.next += 64) {
    __builtin_prefetch(prefetch.next, 0, 2);
  }
}

}  // namespace
}  // namespace gemkiln
