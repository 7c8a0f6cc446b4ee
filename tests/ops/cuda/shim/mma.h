// Stands in for NVIDIA's header of this name, and enforces the rules of its manual.
#pragma once

#include <type_traits>

#include "cuda_bf16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = row_major>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  static constexpr int num_elements = 8;
  using Element = T;
  static constexpr bool kByColumn = std::is_same_v<Layout, col_major>;

  // As 16 * row + column. It is like no device's, so a kernel that assumes a layout fails.
  static int place(int lane, int element) {
    return (lane * num_elements + element) * (std::is_same_v<Use, accumulator> ? 37 : 91) % 256;
  }

  T x[num_elements];
};

namespace detail {

template <typename Fragment, typename T>
struct Transfer {
  Fragment* fragment;
  T* matrix;
  unsigned stride;
};

// Loads from a const matrix, and stores to any other.
template <typename Fragment, typename T>
void transfer(void* const* lanes) {
  const auto first = *static_cast<Transfer<Fragment, T>*>(lanes[0]);
  if (uintptr_t(first.matrix) % 32) shim::fail("a matrix is not on a 32-byte edge");
  if (first.stride * sizeof(T) % 16 || first.stride < 16) shim::fail("a matrix has a bad stride");
  if (!shim::is_shared(first.matrix)) shim::fail("a matrix is not in shared memory");
  for (int lane = 0; lane < shim::kLanes; ++lane) {
    const auto own = *static_cast<Transfer<Fragment, T>*>(lanes[lane]);
    if (own.matrix != first.matrix || own.stride != first.stride) {
      shim::fail("a warp's lanes name different matrices");
    }
    for (int i = 0; i < Fragment::num_elements; ++i) {
      const int row = Fragment::place(lane, i) / 16, column = Fragment::place(lane, i) % 16;
      T& entry =
          own.matrix[Fragment::kByColumn ? column * own.stride + row : row * own.stride + column];
      if constexpr (std::is_const_v<T>) {
        own.fragment->x[i] = entry;
      } else {
        entry = own.fragment->x[i];
      }
    }
  }
}

template <typename A, typename B, typename C>
struct Product {
  C* out;
  const A* a;
  const B* b;
  const C* c;
};

// It touches only fragments, and is most of the work, so the sanitizers leave it alone.
template <typename A, typename B, typename C>
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void multiply(
    void* const* lanes) {
  static int places[2][256];
  if (!places[0][1]) {
    for (int at = 0; at < 256; ++at) {
      places[0][at] = A::place(at / 8, at % 8), places[1][at] = C::place(at / 8, at % 8);
    }
  }
  union {
    uint32_t bits[256];
    float values[256];
  } a, b;
  float sums[256];
  for (int at = 0; at < 256; ++at) {
    const auto& own = *static_cast<Product<A, B, C>*>(lanes[at / 8]);
    a.bits[places[0][at]] = uint32_t(own.a->x[at % 8]) << 16;
    b.bits[places[0][at]] = uint32_t(own.b->x[at % 8]) << 16;
    sums[places[1][at]] = own.c->x[at % 8];
  }
  for (int row = 0; row < 256; row += 16) {
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 16; ++i) sums[row + i] += a.values[row + k] * b.values[16 * k + i];
    }
  }
  for (int at = 0; at < 256; ++at) {
    static_cast<Product<A, B, C>*>(lanes[at / 8])->out->x[at % 8] = sums[places[1][at]];
  }
}

}  // namespace detail

template <typename Fragment>
void fill_fragment(Fragment& matrix, float value) {
  for (float& element : matrix.x) element = value;
}

template <typename Fragment>
void load_matrix_sync(Fragment& to, const typename Fragment::Element* from, unsigned stride,
                      layout_t = mem_row_major, int line = __builtin_LINE()) {
  using T = const typename Fragment::Element;
  detail::Transfer<Fragment, T> own{&to, from, stride};
  shim::meet_warp(line, detail::transfer<Fragment, T>, &own);
}

template <typename Fragment>
void store_matrix_sync(float* to, const Fragment& from, unsigned stride, layout_t,
                       int line = __builtin_LINE()) {
  detail::Transfer<const Fragment, float> own{&from, to, stride};
  shim::meet_warp(line, detail::transfer<const Fragment, float>, &own);
}

template <typename A, typename B, typename C>
void mma_sync(C& out, const A& a, const B& b, const C& c, int line = __builtin_LINE()) {
  detail::Product<A, B, C> own{&out, &a, &b, &c};
  shim::meet_warp(line, detail::multiply<A, B, C>, &own);
}

}  // namespace nvcuda::wmma
