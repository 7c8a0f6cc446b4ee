// The entry points that cuda/arguments.h lists.
#include "cuda/attention.cuh"
#include "cuda/delta_net.cuh"
#include "cuda/distribution.cuh"
#include "cuda/rows.cuh"
#include "cuda/soft_embedding.cuh"

namespace gemkiln::cuda {
extern "C" {

__global__ void store_rows(const Attention a) { store_row(a, blockIdx.x); }

// Two of these blocks fit an A100's shared memory, if they also fit its registers.
__global__ void __launch_bounds__(kTileThreads, 2) attend_80(const PlannedAttention a) {
  AttentionBlock<Tiling80>(a).attend();
}

__global__ void __launch_bounds__(kTileThreads, 1) attend_256(const PlannedAttention a) {
  AttentionBlock<Tiling256>(a).attend();
}

__global__ void __launch_bounds__(kTileThreads, 1) attend_256_few(const PlannedAttention a) {
  AttentionBlock<Tiling256Few>(a).attend();
}

__global__ void __launch_bounds__(kTileThreads, 1) attend_512(const PlannedAttention a) {
  AttentionBlock<Tiling512>(a).attend();
}

__global__ void merge_splits(const PlannedAttention a) { merge_head(a, blockIdx.x); }

__global__ void __launch_bounds__(kDrawBlock, 2) sample_rows(const Sample s) {
  sample_row(s, blockIdx.x);
}

__global__ void __launch_bounds__(kDrawBlock, 1) draw_rows(const Draw d) {
  draw_row(d, blockIdx.x);
}

__global__ void add_norm_rows(const AddNorm n) { add_norm_row(n, blockIdx.x); }

__global__ void norm_heads(const NormHeads h) { norm_head(h, thread_in_grid() / kWarp); }

__global__ void open_gates(const GatedGelu g) { open_gate(g, thread_in_grid()); }

__global__ void route_rows(const Route r) { route_row(r, thread_in_grid() / kWarp); }

__global__ void __launch_bounds__(kDeltaSize, 1) delta_heads(const DeltaNet n) {
  DeltaBlock(n).run();
}

__global__ void __launch_bounds__(kDrawBlock) find_floors(const PlannedSoftEmbedding s) {
  find_floor(s, blockIdx.x);
}

__global__ void __launch_bounds__(kDrawBlock) list_tokens(const PlannedSoftEmbedding s) {
  list_group(s, blockIdx.x);
}

__global__ void __launch_bounds__(kTileThreads) mix_tokens(const PlannedSoftEmbedding s) {
  MixBlock(s).mix();
}
}
}  // namespace gemkiln::cuda
