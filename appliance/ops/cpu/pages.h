// How one head's keys and values lie in a page, for each type of cache.
#pragma once

#include <cmath>

#include "cpu/heads.h"
#include "simd/bf16.h"

namespace gemkiln {

// Tokens per page, and so keys per tile: tiles fall on the same positions in any chunking.
inline constexpr int kPage = 64;

template <typename T>
struct Tile {
  const T* keys;    // [size][kPage]: transposed, so that a vector spans keys
  const T* values;  // [kPage][size]
};

template <typename T>
struct Pages {
  using Element = T;
  static constexpr int kScaleBytes = 0;

  T* keys;
  T* values;
  HeadShape shape;

  size_t offset(size_t page, int head) const {
    return (page * shape.kv_heads + head) * shape.size * kPage;
  }

  void store(const float* key, const float* value, size_t page, int head, int slot) const {
    T* keys_at = keys + offset(page, head) + slot;
    T* values_at = values + offset(page, head) + slot * shape.size;
    for (int i = 0; i < shape.size; ++i) keys_at[i * kPage] = round_to<T>(key[i]);
    for (int i = 0; i < shape.size; ++i) values_at[i] = round_to<T>(value[i]);
  }

  Tile<T> tile(size_t page, int head) const {
    return {keys + offset(page, head), values + offset(page, head)};
  }
};

// A head's codes are followed by a scale for each slot. A tile is widened as it is read, which
// costs little beside the products of all the queries that share it.
template <>
struct Pages<int8_t> {
  using Element = float;
  static constexpr int kScaleBytes = sizeof(float);

  int8_t* keys;
  int8_t* values;
  HeadShape shape;

  void store(const float* key, const float* value, size_t page, int head, int slot) const {
    int8_t *key_codes = keys + offset(page, head), *value_codes = values + offset(page, head);
    scales(key_codes)[slot] = quantize(key, key_codes + slot, kPage);
    scales(value_codes)[slot] = quantize(value, value_codes + slot * shape.size, 1);
  }

  // Valid until this thread asks for another.
  Tile<float> tile(size_t page, int head) const {
    const int size = shape.size;
    thread_local Scratch scratch;
    float* __restrict wide_keys = scratch.take<float>(2 * size * kPage);
    float* __restrict wide_values = wide_keys + size * kPage;
    int8_t *key_codes = keys + offset(page, head), *value_codes = values + offset(page, head);
    const float *key_scales = scales(key_codes), *value_scales = scales(value_codes);
    for (int at = 0; at < size * kPage; at += kPage) {
      for (int i = 0; i < kPage; ++i) wide_keys[at + i] = key_codes[at + i] * key_scales[i];
    }
    for (int slot = 0; slot < kPage; ++slot) {
      const float scale = value_scales[slot];
      for (int i = slot * size; i < (slot + 1) * size; ++i) wide_values[i] = value_codes[i] * scale;
    }
    return {wide_keys, wide_values};
  }

 private:
  size_t offset(size_t page, int head) const {
    return (page * shape.kv_heads + head) * (shape.size + kScaleBytes) * kPage;
  }

  float* scales(int8_t* codes) const {
    return reinterpret_cast<float*>(codes + shape.size * kPage);
  }

  // Returns the scale, which is NaN if any value is not finite: a fault must stay visible.
  float quantize(const float* x, int8_t* codes, int stride) const {
    float peak = 0;
    bool finite = true;
    for (int i = 0; i < shape.size; ++i) {
      peak = std::max(peak, std::abs(x[i]));
      finite &= std::isfinite(x[i]);
    }
    const bool usable = finite && peak > 1e-30f;
    for (int i = 0; i < shape.size; ++i) {
      codes[i * stride] = usable ? std::lrint(x[i] * (127 / peak)) : 0;
    }
    return finite ? peak / 127 : NAN;
  }
};

}  // namespace gemkiln
