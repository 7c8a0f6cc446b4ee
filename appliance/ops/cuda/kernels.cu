// The entry points that cuda/arguments.h lists.
#include "cuda/attention.cuh"
#include "cuda/distribution.cuh"

namespace gemkiln::cuda {
extern "C" {

__global__ void store_rows(const Attention a) { store_row(a, blockIdx.x); }

// Two of these blocks fit an A100's shared memory, if they also fit its registers.
__global__ void __launch_bounds__(kAttentionThreads, 2) attend_80(const PlannedAttention a) {
  AttentionBlock<Tiling80>(a).attend();
}

__global__ void __launch_bounds__(kAttentionThreads, 1) attend_256(const PlannedAttention a) {
  AttentionBlock<Tiling256>(a).attend();
}

__global__ void __launch_bounds__(kAttentionThreads, 1) attend_512(const PlannedAttention a) {
  AttentionBlock<Tiling512>(a).attend();
}

__global__ void merge_splits(const PlannedAttention a) { merge_head(a, blockIdx.x); }

__global__ void __launch_bounds__(kDrawBlock, 2) sample_rows(const Sample s) {
  sample_row(s, blockIdx.x);
}

__global__ void __launch_bounds__(kDrawBlock, 1) draw_rows(const Draw d) {
  draw_row(d, blockIdx.x);
}
}
}  // namespace gemkiln::cuda
