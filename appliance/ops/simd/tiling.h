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

// Memory that a kernel pulls towards the cache while it computes. It goes along four quarters at
// once, as memory serves several streams faster than one.
struct Prefetch {
  Prefetch(const void* data, size_t bytes)
      : begin(static_cast<const char*>(data)), quarter((bytes + 255) / 256 * 64) {}

  void fetch_four() {
    GEMKILN_UNROLL
    for (size_t stream = 0; stream < 4; ++stream)
      __builtin_prefetch(begin + stream * quarter, 0, 2);
    begin += 64;
  }

  // One block's lines, or one of several parts of them: a long burst would stall the arithmetic.
  void advance(int parts = 1) {
    for (owed += lines; owed > 0; owed -= 4 * parts) fetch_four();
  }

  const char* begin;
  size_t quarter;
  int lines = 0;  // for each block of weights
  int owed = 0;
};

// Each tile fetches its share of the next panel, so that memory streams at an even rate.
template <int Max, int Bits, typename Tile>
inline void for_each_fetching_tile(int count, int blocks, const void* next_panel,
                                   const Tile& tile) {
  constexpr int kLines = sizeof(WeightBlock<Bits>) / 64;
  const int tiles = (count + Max - 1) / Max, share = (kLines + tiles - 1) / tiles;
  int fetched = 0;
  for_each_tile<Max>(count, [&](auto height, int first) {
    Prefetch prefetch(next_panel, blocks * sizeof(WeightBlock<Bits>));
    prefetch.begin += (fetched * blocks + 3) / 4 * 64;
    prefetch.lines = fetched + share <= kLines ? share : kLines - fetched;
    tile(height, first, prefetch);
    fetched += prefetch.lines;
  });
}

}  // namespace
}  // namespace gemkiln
