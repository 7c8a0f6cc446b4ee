// Attention on tensor cores, a page of keys at a time under an online softmax.
#pragma once

#include "cuda/fragments.cuh"
#include "cuda/pages.cuh"
#include "cuda/staging.cuh"

namespace gemkiln::cuda {

// The grid is (queries, key heads, splits), where a key head's queries are numbered by row and
// then by place in its group. In a block, each strip of 16 queries has its own warps, which
// divide the keys among them for the scores and the dimensions for the sums.
template <typename Shared>
class AttentionBlock {
 public:
  __device__ explicit AttentionBlock(const PlannedAttention& arguments) : a_(arguments) {}

  __device__ __forceinline__ void attend() {
    const int count = min(kQueries, a_.rows * group() - first_query());
    if (thread() < count) {
      shared().sights[thread()] = read_sight(a_, (first_query() + thread()) / group());
    }
    for (int first = 0; first < count; first += run_.count) {
      find_places();
      run_ = find_run(shared().sights, first, count);
      start();
      const int64_t tiles = run_.tiles();
      add_tiles(tiles * blockIdx.z / a_.splits, tiles * (blockIdx.z + 1) / a_.splits);
      finish();
    }
  }

 private:
  static constexpr int kQueries = Shared::kQueries, kChunk = Shared::kChunk;
  static constexpr int kStages = Shared::kStages;
  static constexpr int kChunks = Shared::kSize / kChunk;
  static constexpr int kElements = Accumulator::num_elements;
  static constexpr int kScoreStride = sizeof(ScoreRow) / sizeof(float);
  static constexpr int kWarpsPerStrip = kTileThreads / kWarp / (kQueries / kEdge);
  static constexpr int kKeyFragments = kPage / kEdge / kWarpsPerStrip;
  static constexpr int kSumFragments = kChunk / kEdge / kWarpsPerStrip;
  static constexpr int kLanesPerQuery = kTileThreads / kQueries;
  static_assert(kSumFragments * kWarpsPerStrip * kEdge == kChunk);

  static __device__ Shared& shared() { return shared_as<Shared>(); }
  static __device__ int thread() { return threadIdx.x; }
  static __device__ int first_query() { return blockIdx.x * kQueries; }
  static __device__ int strip() { return threadIdx.x / kWarp / kWarpsPerStrip * kEdge; }
  static __device__ int share() { return threadIdx.x / kWarp % kWarpsPerStrip; }
  // Whose softmax this thread works on. It lies in the warp's own strip.
  static __device__ int own_query() { return threadIdx.x / kLanesPerQuery; }
  static __device__ int own_lane() { return threadIdx.x % kLanesPerQuery; }

  __device__ int group() const { return a_.heads / a_.kv_heads; }
  __device__ bool busy() const { return strip() < run_.count; }

  __device__ int query_of(int element) const {
    return strip() + (places_ >> (8 * element + 4)) % 16;
  }
  __device__ int column_of(int element) const { return (places_ >> 8 * element) % 16; }

  // Where a query of the run lies among [rows][heads].
  __device__ size_t head_of(int query) const {
    const int flat = first_query() + run_.first + query;
    return size_t(flat / group()) * a_.heads + blockIdx.y * group() + flat % group();
  }

  // A fragment's layout is unspecified, so one is loaded from a matrix that numbers its places.
  // The barrier also publishes the sights, and keeps a run from overtaking the one before.
  __device__ __forceinline__ void find_places() {
    static_assert(kTileThreads == kEdge * kEdge && kElements == sizeof(places_));
    shared().rows[thread() / kEdge].scores[thread() % kEdge] = thread();
    __syncthreads();
    Accumulator numbers;
    wmma::load_matrix_sync(numbers, shared().rows[0].scores, kScoreStride, wmma::mem_row_major);
    places_ = 0;
#pragma unroll
    for (int i = 0; i < kElements; ++i) places_ |= uint64_t(numbers.x[i]) << 8 * i;
  }

  __device__ __forceinline__ void start() {
    // The device cannot throw, so a row with a bad range ends as NaN.
    softmax_ = {-INFINITY, run_.sight.cached.begin < 0 ? NAN : 0};
#pragma unroll
    for (auto& chunk : sums_) {
#pragma unroll
      for (Accumulator& sums : chunk) wmma::fill_fragment(sums, 0);
    }
  }

  // The next kStages - 1 chunks are on their way into shared memory while one is multiplied.
  __device__ __forceinline__ void add_tiles(int begin, int end) {
    if (begin == end) return;
    stage<kQueries, Shared::kSize>(shared().queries[0], a_.size, a_.aligned, [&](int query) {
      return query < run_.count ? a_.queries + head_of(query) * a_.size : nullptr;
    });
    staged_ = begin * 2 * chunks();
#pragma unroll 1
    for (int ahead = 1; ahead < kStages; ++ahead) stage_next(end);
#pragma unroll 1
    for (int index = begin; index < end; ++index) {
      const bool cached = index < run_.cached_tiles();
      Accumulator scores[kKeyFragments];
#pragma unroll
      for (Accumulator& fragment : scores) wmma::fill_fragment(fragment, 0);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks(); ++chunk) {
        const Bf16* keys = await_chunk(end);
        if (!busy()) continue;
        cached ? score<true>(keys, chunk, scores) : score<false>(keys, chunk, scores);
      }
      if (busy()) store_scores(scores);
      __syncthreads();
      if (busy()) weigh(key_tile(a_, run_, index));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (chunk >= chunks()) break;
        const Bf16* values = await_chunk(end);
        if (busy()) mix(values, sums_[chunk]);
      }
    }
  }

  __device__ int chunks() const { return kChunks == 1 ? 1 : (a_.size + kChunk - 1) / kChunk; }

  // Past the barrier, the oldest chunk is whole, and nobody still reads the buffer before it.
  __device__ __forceinline__ const Bf16* await_chunk(int end) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();
    stage_next(end);
    return next_buffer();
  }

  // A tile's chunks of keys come first, and then its values. After the last tile it commits empty
  // groups, so that the count of groups in flight stays the same.
  __device__ __forceinline__ void stage_next(int end) {
    const int half = staged_ / unsigned(chunks());
    if (half < 2 * end) {
      const KeyTile tile = key_tile(a_, run_, half / 2);
      const bool are_keys = half % 2 == 0;
      const int first = (staged_ - half * chunks()) * kChunk;
      if (are_keys && tile.cached) {
        stage_by_dimension(tile, first);
      } else {
        stage_by_key(tile, tile.cached ? a_.value_cache : are_keys ? a_.keys : a_.values, first);
      }
    }
    __pipeline_commit();
    ++staged_;
  }

  // It is also the buffer that was filled longest ago.
  __device__ Bf16* next_buffer() const { return shared().staged[staged_ % kStages]; }

  __device__ bool has_codes(const KeyTile& tile) const {
    return Shared::kReadsCodes && a_.has_codes && tile.cached && tile.page >= 0;
  }

  // As [key][dimension], with zeros for the keys that the run does not see.
  __device__ __forceinline__ void stage_by_key(const KeyTile& tile, const Bf16* tensor, int first) {
    Bf16* to = next_buffer();
    const Span used = tile.page < 0 ? Span{0, 0} : within(tile, run_.sight);
    if (has_codes(tile)) {
      const Codes page = codes_at(a_, a_.value_cache, tile.page, blockIdx.y);
      return stage_codes<kPage, kChunk>(
          to, a_.size - first, a_.aligned,
          [&](int key) {
            return holds(used, key) ? page.codes + (key * a_.size + first) : nullptr;
          },
          [&](int key, int) { return page.scales[key]; });
    }
    const int stride = tile.cached ? a_.size : a_.kv_heads * a_.size;
    const size_t offset = tile.cached ? page_offset(a_, tile.page, blockIdx.y)
                                      : size_t(tile.origin) * stride + blockIdx.y * a_.size;
    stage<kPage, kChunk>(to, a_.size - first, a_.aligned, [&](int key) {
      return holds(used, key) ? tensor + (offset + key * stride + first) : nullptr;
    });
  }

  // Cached keys are [dimension][key]. An unused one reaches only its own scores, which are masked.
  __device__ __forceinline__ void stage_by_dimension(const KeyTile& tile, int first) {
    Bf16* to = next_buffer();
    const int lines = tile.page < 0 ? 0 : a_.size - first;
    if (has_codes(tile)) {
      const Codes page = codes_at(a_, a_.key_cache, tile.page, blockIdx.y);
      return stage_codes<kChunk, kPage>(
          to, kPage, a_.aligned,
          [&](int line) { return line < lines ? page.codes + (first + line) * kPage : nullptr; },
          [&](int, int key) { return page.scales[key]; });
    }
    const size_t offset = page_offset(a_, tile.page, blockIdx.y) + first * kPage;
    stage<kChunk, kPage>(to, kPage, a_.aligned, [&](int line) {
      return line < lines ? a_.key_cache + (offset + line * kPage) : nullptr;
    });
  }

  template <bool Transposed>
  __device__ __forceinline__ void score(const Bf16* keys, int chunk,
                                        Accumulator (&scores)[kKeyFragments]) const {
    constexpr int kStride = (Transposed ? kPage : kChunk) + kSkew;
#pragma unroll 2
    for (int depth = 0; depth < kChunk; depth += kEdge) {
      const auto queries = load<wmma::matrix_a>(&shared().queries[strip()][chunk * kChunk + depth],
                                                Shared::kSize + kSkew);
#pragma unroll
      for (int i = 0; i < kKeyFragments; ++i) {
        const int key = (share() * kKeyFragments + i) * kEdge;
        if constexpr (Transposed) {
          const auto part = load<wmma::matrix_b>(keys + depth * kStride + key, kStride);
          wmma::mma_sync(scores[i], queries, part, scores[i]);
        } else {
          const auto part =
              load<wmma::matrix_b, wmma::col_major>(keys + key * kStride + depth, kStride);
          wmma::mma_sync(scores[i], queries, part, scores[i]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_scores(const Accumulator (&scores)[kKeyFragments]) const {
#pragma unroll
    for (int i = 0; i < kKeyFragments; ++i) {
      float* to = &shared().rows[strip()].scores[(share() * kKeyFragments + i) * kEdge];
      wmma::store_matrix_sync(to, scores[i], kScoreStride, wmma::mem_row_major);
    }
  }

  // Turns scores into weights, in place. Each of a query's lanes keeps its own part of the total.
  __device__ __forceinline__ void weigh(const KeyTile& tile) {
    constexpr int kAtOnce = 8;
    ScoreRow& row = shared().rows[own_query()];
    Span seen{0, 0};
    if (own_query() < run_.count) seen = within(tile, shared().sights[run_.first + own_query()]);
    if (tile.page < 0 && max(seen.begin, 0) < min(seen.end, kPage)) softmax_.total = NAN;
    const auto score_at = [&](int key) { return holds(seen, key) ? row.scores[key] : -INFINITY; };
    float peak = softmax_.peak;
#pragma unroll 8
    for (int key = 0; key < kPage; key += kLanesPerQuery) {
      peak = fmaxf(peak, score_at(key + own_lane()));
    }
    peak = across_lanes<kLanesPerQuery>(peak, Larger{});
    const float shift = shift_for(peak), shrink = __expf(softmax_.peak - shift);
    softmax_ = {peak, softmax_.total * shrink};
#pragma unroll 1
    for (int first = 0; first < kPage; first += kAtOnce * kLanesPerQuery) {
      float weights[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        weights[i] = __expf(score_at(first + i * kLanesPerQuery + own_lane()) - shift);
        softmax_.total += weights[i];
      }
      __syncwarp();  // weights are half as wide, so they overwrite only scores that are now read
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        row.weights[first + i * kLanesPerQuery + own_lane()] = narrow(weights[i]);
      }
    }
    if (own_lane() == 0) row.shrink = shrink;
  }

  __device__ __forceinline__ void mix(const Bf16* values,
                                      Accumulator (&sums)[kSumFragments]) const {
    constexpr int kStride = kChunk + kSkew;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const float shrink = shared().rows[query_of(i)].shrink;
#pragma unroll
      for (Accumulator& fragment : sums) fragment.x[i] *= shrink;
    }
#pragma unroll 2
    for (int key = 0; key < kPage; key += kEdge) {
      const auto weights = load<wmma::matrix_a>(&shared().rows[strip()].weights[key],
                                                sizeof(ScoreRow) / sizeof(Bf16));
#pragma unroll
      for (int i = 0; i < kSumFragments; ++i) {
        const int column = (share() * kSumFragments + i) * kEdge;
        const auto part = load<wmma::matrix_b>(values + key * kStride + column, kStride);
        wmma::mma_sync(sums[i], weights, part, sums[i]);
      }
    }
  }

  __device__ __forceinline__ void finish() {
    const float total = across_lanes<kLanesPerQuery>(softmax_.total, Sum{});
    if (own_lane() == 0 && own_query() < run_.count) {
      ScoreRow& row = shared().rows[own_query()];
      row.normaliser = total == 0 ? 0 : 1 / total;
      row.place = head_of(own_query()) * a_.splits + blockIdx.z;
      if (a_.splits > 1) a_.partials[row.place] = {softmax_.peak, total};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      if (query_of(i) >= run_.count) continue;
      const ScoreRow& row = shared().rows[query_of(i)];
      const int first = share() * kSumFragments * kEdge + column_of(i);
      const size_t offset = row.place * a_.size + first;
      if (a_.splits > 1) {
        write(i, a_.sums + offset, a_.size - first, [](float sum) { return sum; });
      } else {
        write(i, a_.out + offset, a_.size - first,
              [factor = row.normaliser](float sum) { return narrow(sum * factor); });
      }
    }
  }

  // One element of every fragment of sums. They all belong to one query.
  template <typename T, typename Convert>
  __device__ __forceinline__ void write(int element, T* to, int width, Convert convert) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < kSumFragments; ++i) {
        const int column = chunk * kChunk + i * kEdge;
        if (column < width) to[column] = convert(sums_[chunk][i].x[element]);
      }
    }
  }

  const PlannedAttention& a_;
  uint64_t places_;  // a byte for each element of an Accumulator, to spare registers
  unsigned staged_;  // the chunks staged so far, counted from the run's first tile
  Run run_;
  Partial softmax_;
  Accumulator sums_[kChunks][kSumFragments];
};

// Joins the splits of one of [rows][heads].
__device__ __forceinline__ void merge_head(const PlannedAttention& a, size_t head) {
  const Partial* partials = a.partials + head * a.splits;
  float peak = -INFINITY;
  for (int split = 0; split < a.splits; ++split) peak = fmaxf(peak, partials[split].peak);
  for (int column = threadIdx.x; column < a.size; column += blockDim.x) {
    float sum = 0, total = 0;
    for (int split = 0; split < a.splits; ++split) {
      const float shrink = __expf(partials[split].peak - shift_for(peak));
      total += shrink * partials[split].total;
      sum += shrink * a.sums[(head * a.splits + split) * a.size + column];
    }
    a.out[head * a.size + column] = narrow(total == 0 ? 0 : sum / total);
  }
}

}  // namespace gemkiln::cuda
