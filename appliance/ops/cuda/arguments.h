// What the host and the kernels agree on: arguments, block sizes and shared memory.
#pragma once

#include "simd/kernels.h"

namespace gemkiln::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kPage = 64;
inline constexpr int kDrawBlock = 512;

// The tensors are those of cpu/attention.h, in device memory.
struct Attention {
  int rows, heads, kv_heads, size;
  const Bf16* queries;
  // These five are null where the cache is only read. Row i is then sequence i.
  const Bf16* keys = nullptr;
  const Bf16* values = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* sequences = nullptr;
  const int32_t* writes = nullptr;
  const int32_t* visible = nullptr;  // [rows][4], or [rows][2] without keys
  Bf16* key_cache;
  Bf16* value_cache;
  int pages;
  const int32_t* table;
  int table_height, table_width;
  Bf16* out;
};

// A softmax so far, over one share of a query's keys.
struct Partial {
  float peak, total;
};

struct PlannedAttention : Attention {
  bool aligned;       // every head starts on a 16-byte edge
  int splits;         // the blocks that share a query's keys
  Partial* partials;  // [rows][heads][splits], if there are several splits
  float* sums;        // [rows][heads][splits][size], likewise
};

struct Span {
  int begin, end;
};

// What a query sees. `cached` starts below zero if the row's ranges are out of bounds.
struct Sight {
  Span cached, batch;
  int sequence;
};

struct ScoreRow {
  union {
    float scores[kPage];
    Bf16 weights[kPage];
  };
  float shrink;      // for the sums so far, after a higher peak
  float normaliser;  // for the finished sums
  size_t place;      // of the result, among [rows][heads][splits]
};

inline constexpr int kAttentionThreads = 256;
// Shifts each line of a matrix in shared memory by 16 bytes, so that eight lines share no bank.
inline constexpr int kSkew = 8;

// The shared memory of a block that takes `Queries` heads of up to `Size`, and a page of keys or
// values `Chunk` dimensions at a time.
template <int Size, int Queries, int Chunk>
struct Tiling {
  static constexpr int kSize = Size, kQueries = Queries, kChunk = Chunk;
  static_assert(Size % Chunk == 0 && Chunk >= kPage);

  Bf16 queries[Queries][Size + kSkew];
  Bf16 staged[2][Chunk * (kPage + kSkew)];  // as [Chunk][kPage] or as [kPage][Chunk]
  ScoreRow rows[Queries];
  Sight sights[Queries];
};

using Tiling80 = Tiling<80, 128, 80>;
using Tiling256 = Tiling<256, 64, 128>;
using Tiling512 = Tiling<512, 32, 128>;

// One entry per row.
struct Shaping {
  const float* temperature;  // 0 takes the argmax
  const int32_t* top_k;
  const float* top_p;
  const uint64_t* counters;
};

struct Sample {
  int rows, tokens;
  const Bf16* logits;
  float soft_cap;
  const float* temperature;
  Shaping shaping;
  int32_t* argmax;
  int32_t* drawn;
  float* entropy;
  Bf16* probabilities;
};

struct Draw {
  int rows, tokens;
  const float* logits;
  Shaping shaping;
  const int32_t* allowed;  // null for all
  int32_t* drawn;
};

inline constexpr int kMaxDrawBlocks = 2048;

// The shared memory of a block that takes a row of logits, with a thread for each token of a
// kDrawBlock.
struct BlockSums {
  float peaks[kMaxDrawBlocks];
  float masses[kMaxDrawBlocks];
  float exponents[kMaxDrawBlocks];
  uint32_t exchange[kDrawBlock / kWarp][4];
};

// X(name, arguments, threads, bytes of shared memory)
#define GEMKILN_CUDA_KERNELS(X)                                         \
  X(store_rows, Attention, 256, 0)                                      \
  X(attend_80, PlannedAttention, kAttentionThreads, sizeof(Tiling80))   \
  X(attend_256, PlannedAttention, kAttentionThreads, sizeof(Tiling256)) \
  X(attend_512, PlannedAttention, kAttentionThreads, sizeof(Tiling512)) \
  X(merge_splits, PlannedAttention, 128, 0)                             \
  X(sample_rows, Sample, kDrawBlock, sizeof(BlockSums))                 \
  X(draw_rows, Draw, kDrawBlock, sizeof(BlockSums))

}  // namespace gemkiln::cuda
