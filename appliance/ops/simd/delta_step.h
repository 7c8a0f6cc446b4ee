// A step of the gated delta rule, written once for every vector width.
#pragma once

#include "simd/vector_math.h"

namespace gemkiln {
namespace {

// A state's columns do not mix, so a few take the whole step with their sums in registers.
template <int Vectors, typename Lanes>
inline void delta_columns(const DeltaStep& step, size_t first, Lanes lanes, float* state,
                          float* read) {
  const size_t stride = step.value_size;
  const Vec decay = splat(step.decay);
  Vec changes[Vectors] = {}, sums[Vectors] = {};
  for (int k = 0; k < step.key_size; ++k) {
    const float* row = state + k * stride + first;
    const Vec key = splat(step.key[k]);
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v)
      changes[v] = fma(key, lanes.read(row + v * kLanes), changes[v]);
  }
  GEMKILN_UNROLL
  for (int v = 0; v < Vectors; ++v)
    changes[v] = step.strength * (lanes.read(step.value + first + v * kLanes) - decay * changes[v]);
  for (int k = 0; k < step.key_size; ++k) {
    float* row = state + k * stride + first;
    const Vec key = splat(step.key[k]), query = splat(step.query[k]);
    GEMKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec cell = fma(key, changes[v], decay * lanes.read(row + v * kLanes));
      lanes.write(row + v * kLanes, cell);
      sums[v] = fma(query, cell, sums[v]);
    }
  }
  GEMKILN_UNROLL
  for (int v = 0; v < Vectors; ++v) lanes.write(read + first + v * kLanes, sums[v]);
}

void delta_step(const DeltaStep& step, float* state, float* read) {
  constexpr int kVectors = 4;
  int first = 0;
  for (; first + kVectors * kLanes <= step.value_size; first += kVectors * kLanes)
    delta_columns<kVectors>(step, first, Whole{}, state, read);
  for_each_vector(step.value_size - first, [&](size_t i, auto lanes) {
    delta_columns<1>(step, first + i, lanes, state, read);
  });
}

}  // namespace
}  // namespace gemkiln
