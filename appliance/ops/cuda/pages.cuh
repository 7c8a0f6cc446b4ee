// Which keys a run of queries reads, where they lie, and how a row joins them.
#pragma once

#include "cuda/threads.cuh"

namespace gemkiln::cuda {

__device__ __forceinline__ bool holds(Span span, int index) {
  return index >= span.begin && index < span.end;
}

__device__ __forceinline__ Span cover(Span a, Span b) {
  if (a.begin >= a.end) return b;
  return b.begin >= b.end ? a : Span{min(a.begin, b.begin), max(a.end, b.end)};
}

// Negative if there is none.
__device__ __forceinline__ int page_at(const Attention& a, int sequence, int position) {
  const int index = position / kPage;
  const bool listed =
      sequence >= 0 && sequence < a.table_height && position >= 0 && index < a.table_width;
  const int page = listed ? a.table[size_t(sequence) * a.table_width + index] : -1;
  return page < a.pages ? page : -1;
}

__device__ __forceinline__ size_t page_offset(const Attention& a, int page, int head) {
  return (size_t(page) * a.kv_heads + head) * a.size * kPage;
}

// In an 8-bit cache, a head's codes in a page are followed by a scale for each slot.
struct Codes {
  int8_t* codes;
  float* scales;
};

__device__ __forceinline__ Codes codes_at(const Attention& a, Bf16* cache, int page, int head) {
  const size_t offset = (size_t(page) * a.kv_heads + head) * (a.size + sizeof(float)) * kPage;
  int8_t* codes = reinterpret_cast<int8_t*>(cache) + offset;
  return {codes, reinterpret_cast<float*>(codes + a.size * kPage)};
}

// A warp rounds one head as cpu/pages.h does. A value that is not finite makes the scale NaN.
__device__ __forceinline__ void store_codes(const Attention& a, int row, int page, int slot) {
  const int lane = threadIdx.x % kWarp;
  for (int at = threadIdx.x / kWarp; at < 2 * a.kv_heads; at += blockDim.x / kWarp) {
    const bool is_key = at < a.kv_heads;
    const int head = at % a.kv_heads;
    const Bf16* from = (is_key ? a.keys : a.values) + (size_t(row) * a.kv_heads + head) * a.size;
    float peak = 0;
    for (int i = lane; i < a.size; i += kWarp) {
      const float size = fabsf(widen(from[i]));
      peak = fmaxf(peak, size == size ? size : INFINITY);
    }
    peak = across_lanes(peak, Larger{});
    const bool usable = peak > 1e-30f && peak < INFINITY;
    const Codes to = codes_at(a, is_key ? a.key_cache : a.value_cache, page, head);
    for (int i = lane; i < a.size; i += kWarp) {
      const int8_t code = usable ? int8_t(rintf(widen(from[i]) * (127 / peak))) : 0;
      to.codes[is_key ? i * kPage + slot : slot * a.size + i] = code;
    }
    if (lane == 0) to.scales[slot] = peak < INFINITY ? peak / 127 : NAN;
  }
}

__device__ __forceinline__ void store_row(const Attention& a, int row) {
  if (!a.writes[row]) return;
  const int page = page_at(a, a.sequences[row], a.positions[row]);
  if (page < 0) return;
  const int slot = a.positions[row] % kPage, width = a.kv_heads * a.size;
  if (a.has_codes) return store_codes(a, row, page, slot);
  for (int at = threadIdx.x; at < width; at += blockDim.x) {
    const size_t offset = page_offset(a, page, at / a.size), from = size_t(row) * width + at;
    const int i = at % a.size;
    a.key_cache[offset + i * kPage + slot] = a.keys[from];
    a.value_cache[offset + slot * a.size + i] = a.values[from];
  }
}

__device__ __forceinline__ Sight read_sight(const Attention& a, int row) {
  const int32_t* ranges = a.visible + size_t(row) * (a.keys ? 4 : 2);
  const Span cached{ranges[0], max(ranges[0], ranges[1])};
  const Span batch = a.keys ? Span{ranges[2], ranges[3]} : Span{0, 0};
  const bool listed = cached.begin == cached.end || (cached.end - 1) / kPage < a.table_width;
  if (cached.begin < 0 || !listed || batch.begin < 0 || batch.end < 0 || batch.end > a.rows) {
    return {{-1, -1}, {0, 0}, 0};
  }
  return {cached, {batch.begin, max(batch.begin, batch.end)}, a.sequences ? a.sequences[row] : row};
}

// Neighbouring queries that share tiles. Some query sees each key in `sight`, so a NaN that none
// of them sees is never read.
struct Run {
  int first, count;
  Sight sight;

  __device__ int cached_tiles() const {
    const Span cached = sight.cached;
    return cached.begin < cached.end ? (cached.end - 1) / kPage - cached.begin / kPage + 1 : 0;
  }
  __device__ int tiles() const {
    return cached_tiles() + (sight.batch.end - sight.batch.begin + kPage - 1) / kPage;
  }
};

__device__ __forceinline__ Run find_run(const Sight* sights, int first, int end) {
  Sight all = sights[first];
  Span last = all.cached;
  int at = first + 1;
#pragma unroll 1
  for (; at < end; ++at) {
    const Sight next = sights[at];
    if (next.sequence != all.sequence || next.batch.begin != all.batch.begin ||
        next.cached.begin > last.end || next.cached.end < last.begin) {
      break;
    }
    last = next.cached;
    all.cached = cover(all.cached, last);
    all.batch.end = max(all.batch.end, next.batch.end);
  }
  return {first, at - first, all};
}

// A page of the cache, or as many rows of the batch.
struct KeyTile {
  bool cached;
  int origin;  // the position or row of its first key
  int page;    // negative if it is missing
};

__device__ __forceinline__ KeyTile key_tile(const Attention& a, const Run& run, int index) {
  const int in_batch = index - run.cached_tiles();
  if (in_batch >= 0) return {false, run.sight.batch.begin + in_batch * kPage, 0};
  const int origin = (run.sight.cached.begin / kPage + index) * kPage;
  return {true, origin, page_at(a, run.sight.sequence, origin)};
}

// The keys in sight, counted from the tile's first.
__device__ __forceinline__ Span within(const KeyTile& tile, const Sight& sight) {
  const Span span = tile.cached ? sight.cached : sight.batch;
  return {span.begin - tile.origin, span.end - tile.origin};
}

}  // namespace gemkiln::cuda
