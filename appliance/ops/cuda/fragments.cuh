// The tensor cores' 16 by 16 matrices.
#pragma once

#include <mma.h>

#include <type_traits>

#include "cuda/threads.cuh"

namespace gemkiln::cuda {

namespace wmma = nvcuda::wmma;

inline constexpr int kEdge = 16;

template <typename Use, typename Layout>
using Operand = wmma::fragment<Use, kEdge, kEdge, kEdge, __nv_bfloat16, Layout>;
using Accumulator = wmma::fragment<wmma::accumulator, kEdge, kEdge, kEdge, float>;

// From shared memory. For bf16, nvcc leaves `.shared` off load_matrix_sync's instruction, which
// then becomes four generic loads and up to four transposes. With it, there is one matrix load.
template <typename Use, typename Layout = wmma::row_major>
__device__ __forceinline__ Operand<Use, Layout> load(const Bf16* from, int stride) {
  Operand<Use, Layout> operand;
#ifdef __CUDA_ARCH__
  const uint32_t address = __cvta_generic_to_shared(from);
  uint32_t words[4];
  static_assert(sizeof(words) == sizeof(operand));
#define GEMKILN_LOAD(form)                                                            \
  asm volatile("wmma.load." form ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])       \
               : "r"(address), "r"(stride)                                            \
               : "memory")
  if constexpr (std::is_same_v<Use, wmma::matrix_a>) {
    static_assert(std::is_same_v<Layout, wmma::row_major>);
    GEMKILN_LOAD("a.sync.aligned.row");
  } else if constexpr (std::is_same_v<Layout, wmma::row_major>) {
    GEMKILN_LOAD("b.sync.aligned.row");
  } else {
    GEMKILN_LOAD("b.sync.aligned.col");
  }
#undef GEMKILN_LOAD
  memcpy(&operand, words, sizeof(words));
#else
  wmma::load_matrix_sync(operand, reinterpret_cast<const __nv_bfloat16*>(from), stride);
#endif
  return operand;
}

}  // namespace gemkiln::cuda
