// The quantised product for x86 without VNNI. The including file first defines its vectors,
// load_codes, splat_code and widen_pairs.
#pragma once

namespace gemkiln {
namespace {

using Codes = decltype(splat_code(0));
using Words = uint32_t __attribute__((vector_size(sizeof(Codes))));

// Written as assembly because GCC copies the accumulators around the intrinsics, and spills them.
inline Codes add_pairs(Codes sum, Codes weights, Codes codes) {
  Codes pairs;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
      : "+v"(sum), "=v"(pairs)
      : "v"(weights), "v"(codes));
  return sum;
}

inline Codes pairs_of(Codes weights, Codes codes) {
  Codes pairs;
  asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(weights), "v"(codes));
  return pairs;
}

// One block's dot products with the low and the high nibbles of one vector in each group. They fit
// 16-bit sums, as 16 * 15 * 127 < 2^15; whole bytes would saturate even a pair's.
template <int Rows, int Bits>
inline void nibble_dots(const ActivationBlock* const* rows, int b, const WeightBlock<Bits>& weights,
                        int first_byte, Codes (&dots)[Rows][2]) {
  const Codes nibble = splat_code(0x0F0F0F0F);
  GEMKILN_UNROLL
  for (int group = 0; group < kBlock / 4; ++group) {
    const Codes both = load_codes(weights.codes[group] + first_byte);
    const Codes low = both & nibble, high = (Codes)((Words)both >> 4) & nibble;
    GEMKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Codes codes = splat_code(four_codes(rows[r][b], group));
      dots[r][0] = group ? add_pairs(dots[r][0], low, codes) : pairs_of(low, codes);
      dots[r][1] = group ? add_pairs(dots[r][1], high, codes) : pairs_of(high, codes);
    }
  }
}

template <int Bits, int Rows>
void quantized_tile(const ActivationBlock* const* rows, const WeightBlock<Bits>* panel, int blocks,
                    float* out, Prefetch prefetch) {
  Vec sums[Rows][kPanel / kLanes] = {};
  for (int b = 0; b < blocks; ++b) {
    const auto add = [&](int r, int v, Words dot) {
      const ActivationBlock& x = rows[r][b];
      const Scales scales(load(panel[b].scales + v * kLanes));
      sums[r][v] = scales.add(sums[r][v], dot + (Words)splat_code(x.bias), splat(x.scale));
    };
    constexpr int kParts = sizeof panel->codes[0] / sizeof(Codes);
    for (int v = 0; v < kParts; ++v) {
      prefetch.advance(kParts);
      Codes dots[Rows][2];
      nibble_dots<Rows>(rows, b, panel[b], v * sizeof(Codes), dots);
      GEMKILN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words low = (Words)widen_pairs(dots[r][0], 1);
        if constexpr (Bits == 4) {
          add(r, v, low);
          add(r, v + kParts, (Words)widen_pairs(dots[r][1], 1));
        } else {
          add(r, v, low + (Words)widen_pairs(dots[r][1], 16));
        }
      }
    }
  }
  __builtin_memcpy(out, sums, sizeof sums);
}

}  // namespace
}  // namespace gemkiln
