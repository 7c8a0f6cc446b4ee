// Brings a matrix from global memory into shared memory, as bf16.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/threads.cuh"

namespace gemkiln::cuda {

// Starts to fill to[Lines][Width + kSkew] with `width` elements from each `line(i)`. The rest, and
// a line that is null, become zeros: a weight of zero would not hide a NaN. The caller commits.
template <int Lines, int Width, typename Line>
__device__ __forceinline__ void stage(Bf16* to, int width, bool aligned, Line line) {
  constexpr int kPiece = 16 / sizeof(Bf16), kPieces = Width / kPiece;
#pragma unroll 1
  for (unsigned piece = threadIdx.x; piece < Lines * kPieces; piece += kTileThreads) {
    const int index = piece / kPieces, column = piece % kPieces * kPiece;
    const Bf16* from = line(index);
    Bf16* into = to + index * (Width + kSkew) + column;
    if (!from || column >= width) {
      *reinterpret_cast<uint4*>(into) = uint4{0, 0, 0, 0};
    } else if (aligned) {
      __pipeline_memcpy_async(into, from + column, 16);
    } else {
#pragma unroll 1
      for (int i = 0; i < kPiece; ++i) into[i] = column + i < width ? from[column + i] : Bf16{};
    }
  }
}

// The same from 8-bit codes, each times `scale(line, column)`. It is done when it returns.
template <int Lines, int Width, typename Line, typename Scale>
__device__ __forceinline__ void stage_codes(Bf16* to, int width, bool aligned, Line line,
                                            Scale scale) {
  constexpr int kPiece = 16, kPieces = Width / kPiece;
#pragma unroll 1
  for (unsigned piece = threadIdx.x; piece < Lines * kPieces; piece += kTileThreads) {
    const int index = piece / kPieces, column = piece % kPieces * kPiece;
    const int8_t* from = line(index);
    Bf16* into = to + index * (Width + kSkew) + column;
    if (from && aligned && column < width) {
      const uint4 loaded = *reinterpret_cast<const uint4*>(from + column);
      const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        into[i] = narrow(int8_t(words[i / 4] >> i % 4 * 8) * scale(index, column + i));
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kPiece; ++i) {
        const bool present = from && column + i < width;
        into[i] = present ? narrow(from[column + i] * scale(index, column + i)) : Bf16{};
      }
    }
  }
}

}  // namespace gemkiln::cuda
