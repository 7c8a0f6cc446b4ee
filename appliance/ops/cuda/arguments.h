// What the host and the kernels agree on: arguments, block sizes and shared memory.
#pragma once

#include "cpu/delta_arguments.h"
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
  bool has_codes = false;  // both caches hold 8-bit codes and their scales, in place of bf16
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

inline constexpr int kTileThreads = 256;
// Shifts each line of a matrix in shared memory by 16 bytes, so that eight lines share no bank.
inline constexpr int kSkew = 8;

// The shared memory of a block that takes `Queries` heads of up to `Size`, and a page of keys or
// values `Chunk` dimensions at a time, in a ring of `Stages` buffers.
template <int Size, int Queries, int Chunk, int Stages>
struct Tiling {
  static constexpr int kSize = Size, kQueries = Queries, kChunk = Chunk, kStages = Stages;
  // The narrowest tiling has no registers to spare for an 8-bit cache.
  static constexpr bool kReadsCodes = Size > 80;
  static_assert(Size % Chunk == 0 && Chunk >= kPage);

  Bf16 queries[Queries][Size + kSkew];
  Bf16 staged[Stages][Chunk * (kPage + kSkew)];  // as [Chunk][kPage] or as [kPage][Chunk]
  ScoreRow rows[Queries];
  Sight sights[Queries];
};

using Tiling80 = Tiling<80, 128, 80, 2>;
using Tiling256 = Tiling<256, 64, 128, 2>;
// With few queries, the time goes into reading the cache, so room goes to loads in flight.
using Tiling256Few = Tiling<256, 32, 128, 4>;
using Tiling512 = Tiling<512, 32, 128, 3>;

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

inline constexpr int kRowThreads = 256;

struct RowExchange {
  uint32_t words[kRowThreads / kWarp][1];
};

// sum = (residual + norm(update) * weight) * scalars[kind], and normed = norm(sum) * next_weight.
struct AddNorm {
  int rows, width;
  const Bf16 *residual, *update, *weight, *next_weight;
  const Bf16* scalars;
  const int32_t* kinds;  // one for each row, or one for all
  int scalar_count, kind_count;
  float epsilon;
  Bf16 *sum, *normed;
};

struct HeadTensors {
  const Bf16 *from, *weight;
  Bf16* to;
};

// Norms every head, and turns queries and keys. A head is parts of 2 * `pairs` dimensions, in which
// each of the first half is paired with one of the second. Values have no weight.
struct NormHeads {
  int rows, heads, kv_heads, size, pairs;
  HeadTensors queries, keys, values;
  const Bf16 *cosines, *sines;  // [rows][size / 2]
  float epsilon;
};

struct GatedGelu {
  size_t count;
  const Bf16 *gate, *up;
  Bf16* out;
};

// `kept` is the chosen experts' logits less the best one, and `passed_over` for the others.
struct Route {
  int rows, experts, chosen;
  const float* logits;
  float passed_over;
  Bf16* kept;
  int32_t* routes;
};

// Each row of `out` may leave out `dropped_mass` of its probability.
struct SoftEmbedding {
  int rows, tokens, width;
  const Bf16 *probabilities, *table;
  float dropped_mass;
  Bf16* out;
};

// The vocabulary is in groups of kDrawBlock tokens.
struct PlannedSoftEmbedding : SoftEmbedding {
  bool aligned;     // every row of the table starts on a 16-byte edge
  Bf16* packed;     // [groups][rows][kDrawBlock]: the probabilities of the listed tokens
  int32_t* listed;  // [groups][kDrawBlock]
  int32_t* counts;  // [groups]
  float* floors;    // [rows]: the least probability that a row keeps
};

inline constexpr int kFloors = 8;
inline constexpr int kMixRows = 64, kMixColumns = 128, kMixDepth = 64;

struct TailExchange {
  uint32_t words[kDrawBlock / kWarp][kFloors];
};

struct MixTiles {
  Bf16 weights[2][kMixRows * (kMixDepth + kSkew)];
  union {
    Bf16 embeddings[2][kMixDepth * (kMixColumns + kSkew)];
    float sums[kMixRows][kMixColumns];
  };
};

using gemkiln::DeltaNet;

// The largest key or value head of a DeltaNet, and the threads of its block.
inline constexpr int kDeltaSize = 128;

struct DeltaState {
  float state[kDeltaSize][kDeltaSize];
  float query[kDeltaSize], key[kDeltaSize];
  uint32_t exchange[kDeltaSize / kWarp][1];
};

// X(name, arguments, threads, bytes of shared memory)
#define GEMKILN_CUDA_KERNELS(X)                                           \
  X(store_rows, Attention, 256, 0)                                        \
  X(attend_80, PlannedAttention, kTileThreads, sizeof(Tiling80))          \
  X(attend_256, PlannedAttention, kTileThreads, sizeof(Tiling256))        \
  X(attend_256_few, PlannedAttention, kTileThreads, sizeof(Tiling256Few)) \
  X(attend_512, PlannedAttention, kTileThreads, sizeof(Tiling512))        \
  X(merge_splits, PlannedAttention, 128, 0)                               \
  X(sample_rows, Sample, kDrawBlock, sizeof(BlockSums))                   \
  X(draw_rows, Draw, kDrawBlock, sizeof(BlockSums))                       \
  X(add_norm_rows, AddNorm, kRowThreads, sizeof(RowExchange))             \
  X(norm_heads, NormHeads, kRowThreads, 0)                                \
  X(open_gates, GatedGelu, kRowThreads, 0)                                \
  X(route_rows, Route, kRowThreads, 0)                                    \
  X(delta_heads, DeltaNet, kDeltaSize, sizeof(DeltaState))                \
  X(find_floors, PlannedSoftEmbedding, kDrawBlock, sizeof(TailExchange))  \
  X(list_tokens, PlannedSoftEmbedding, kDrawBlock, sizeof(TailExchange))  \
  X(mix_tokens, PlannedSoftEmbedding, kTileThreads, sizeof(MixTiles))

}  // namespace gemkiln::cuda
