// Takes a block's integer dot products into the fp32 sums. The including file first defines Vec
// and fma.
#pragma once

#include "simd/kernels.h"

namespace gemkiln {
namespace {

class Scales {
 public:
  // The product is exact, since the scales are bf16.
  explicit Scales(Vec scales) : scales_(scales), excess_(scales * -kRounder) {}

  // `dots` were summed from kRounderBits.
  template <typename Ints>
  Vec add(Vec sums, Ints dots, Vec row_scales) const {
    return fma(fma((Vec)dots, scales_, excess_), row_scales, sums);
  }

 private:
  Vec scales_, excess_;
};

}  // namespace
}  // namespace gemkiln
