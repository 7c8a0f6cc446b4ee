// AVX-512 without VNNI.
#include "simd/avx512_vectors.h"

namespace gemkiln {
namespace {

constexpr int kFloatRows = 8, kFloatVectors = 2, kQuantizedRows = 8;

inline __m512i load_codes(const uint8_t* codes) { return _mm512_loadu_si512(codes); }
inline __m512i splat_code(int32_t word) { return _mm512_set1_epi32(word); }
inline __m512i widen_pairs(__m512i x, int16_t factor) {
  return _mm512_madd_epi16(x, _mm512_set1_epi16(factor));
}

}  // namespace
}  // namespace gemkiln

#include "simd/nibble_tile.h"
#include "simd/vector_kernels.h"

gemkiln::Kernels gemkiln::avx512_bw_kernels() { return vector_kernels("avx512-bw"); }
