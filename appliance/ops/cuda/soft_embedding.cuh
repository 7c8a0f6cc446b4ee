// Probabilities times the embedding table, reading only the tokens that some row needs.
#pragma once

#include "cuda/fragments.cuh"
#include "cuda/staging.cuh"

namespace gemkiln::cuda {

// The probability that lies below each candidate floor.
struct Tails {
  float masses[kFloors];

  __device__ Tails operator+(Tails other) const {
#pragma unroll
    for (int i = 0; i < kFloors; ++i) other.masses[i] += masses[i];
    return other;
  }
};

// A block finds a row's floor: the highest candidate below which no more than `dropped_mass` lies.
__device__ __forceinline__ void find_floor(const PlannedSoftEmbedding& s, size_t row) {
  const auto candidate = [&](int i) { return s.dropped_mass / (4 << 2 * i); };
  Tails tails{};
#pragma unroll 4
  for (int token = threadIdx.x; token < s.tokens; token += kDrawBlock) {
    const float probability = widen(s.probabilities[row * s.tokens + token]);
#pragma unroll
    for (int i = 0; i < kFloors; ++i)
      tails.masses[i] += probability < candidate(i) ? probability : 0;
  }
  tails = across_block(shared_as<TailExchange>().words, tails, Sum{});
  float floor = s.dropped_mass / s.tokens;  // which is safe for any distribution
#pragma unroll
  for (int i = 0; i < kFloors; ++i) {
    if (tails.masses[i] <= s.dropped_mass) floor = fmaxf(floor, candidate(i));
  }
  if (threadIdx.x == 0) s.floors[row] = floor;
}

// A block lists the tokens of one group that reach any row's floor, and packs their probabilities.
// The other tokens take the places after them, and fill the last tile with zeros.
__device__ __forceinline__ void list_group(const PlannedSoftEmbedding& s, size_t group) {
  const int token = group * kDrawBlock + threadIdx.x, lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp, rows = token < s.tokens ? s.rows : 0;
  const auto probability = [&](size_t row) { return s.probabilities[row * s.tokens + token]; };
  bool needed = false;
#pragma unroll 8
  for (int row = 0; row < rows; ++row) needed |= !(widen(probability(row)) < s.floors[row]);
  const uint32_t votes = across_lanes(uint32_t(needed) << lane, Sum{});
  auto& counts = shared_as<TailExchange>().words;
  if (lane == 0) counts[warp][0] = __popc(votes);
  __syncthreads();
  int before = __popc(votes & ((1u << lane) - 1)), count = 0;
  for (int other = 0; other < kDrawBlock / kWarp; ++other) {
    count += counts[other][0];
    before += other < warp ? counts[other][0] : 0;
  }
  if (threadIdx.x == 0) s.counts[group] = count;
  const int place = needed ? before : count + threadIdx.x - before;
  if (place >= (count + kMixDepth - 1) / kMixDepth * kMixDepth) return;
  s.listed[group * kDrawBlock + place] = needed ? token : -1;
#pragma unroll 8
  for (int row = 0; row < s.rows; ++row) {
    s.packed[(group * s.rows + row) * kDrawBlock + place] = needed ? probability(row) : Bf16{};
  }
}

// The grid is (columns, rows) of the result. Each strip of 16 rows has two warps, which divide the
// columns. One tile of listed tokens is on its way in while the one before it is multiplied.
class MixBlock {
 public:
  __device__ explicit MixBlock(const PlannedSoftEmbedding& arguments) : s_(arguments) {}

  __device__ __forceinline__ void mix() {
    Accumulator sums[kFragments];
#pragma unroll
    for (Accumulator& fragment : sums) wmma::fill_fragment(fragment, 0);
    bool staged = stage_next(0);
#pragma unroll 1
    for (int buffer = 0; staged; buffer ^= 1) {
      __pipeline_wait_prior(0);
      __syncthreads();
      staged = stage_next(buffer ^ 1);
      multiply(buffer, sums);
    }
    write(sums);
  }

 private:
  static constexpr int kFragments = kMixColumns / kEdge / 2;
  static_assert(kMixRows / kEdge * 2 * kWarp == kTileThreads);

  static __device__ MixTiles& shared() { return shared_as<MixTiles>(); }
  static __device__ int first_row() { return blockIdx.y * kMixRows; }
  static __device__ int first_column() { return blockIdx.x * kMixColumns; }
  static __device__ int strip() { return threadIdx.x / kWarp / 2 * kEdge; }
  static __device__ int half() { return threadIdx.x / kWarp % 2 * kFragments * kEdge; }

  // False once no tile is left.
  __device__ __forceinline__ bool stage_next(int buffer) {
    const int groups = (s_.tokens + kDrawBlock - 1) / kDrawBlock;
    for (; group_ < groups && place_ >= s_.counts[group_]; ++group_) place_ = 0;
    if (group_ == groups) return false;
    stage<kMixRows, kMixDepth>(shared().weights[buffer], kMixDepth, true, [&](int line) {
      const int row = first_row() + line;
      const size_t offset = (size_t(group_) * s_.rows + row) * kDrawBlock + place_;
      return row < s_.rows ? s_.packed + offset : nullptr;
    });
    const int width = s_.width - first_column();
    stage<kMixDepth, kMixColumns>(shared().embeddings[buffer], width, s_.aligned, [&](int line) {
      const int token = s_.listed[group_ * kDrawBlock + place_ + line];
      return token < 0 ? nullptr : s_.table + (size_t(token) * s_.width + first_column());
    });
    __pipeline_commit();
    place_ += kMixDepth;
    return true;
  }

  __device__ __forceinline__ void multiply(int buffer, Accumulator (&sums)[kFragments]) const {
    constexpr int kWeightStride = kMixDepth + kSkew, kStride = kMixColumns + kSkew;
#pragma unroll
    for (int depth = 0; depth < kMixDepth; depth += kEdge) {
      const Bf16* from = shared().weights[buffer] + strip() * kWeightStride + depth;
      const auto weights = load<wmma::matrix_a>(from, kWeightStride);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        from = shared().embeddings[buffer] + depth * kStride + half() + i * kEdge;
        wmma::mma_sync(sums[i], weights, load<wmma::matrix_b>(from, kStride), sums[i]);
      }
    }
  }

  __device__ __forceinline__ void write(const Accumulator (&sums)[kFragments]) const {
    __syncthreads();  // the sums take the tiles' place
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      float* to = &shared().sums[strip()][half() + i * kEdge];
      wmma::store_matrix_sync(to, sums[i], kMixColumns, wmma::mem_row_major);
    }
    __syncthreads();
    for (int at = threadIdx.x; at < kMixRows * kMixColumns; at += kTileThreads) {
      const int line = at / kMixColumns, place = at % kMixColumns;
      const int row = first_row() + line, column = first_column() + place;
      if (row < s_.rows && column < s_.width) {
        s_.out[size_t(row) * s_.width + column] = narrow(shared().sums[line][place]);
      }
    }
  }

  const PlannedSoftEmbedding& s_;
  int group_ = 0, place_ = 0;
};

}  // namespace gemkiln::cuda
