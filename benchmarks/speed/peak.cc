// The most int8 arithmetic and memory reading that one thread can do. Built with -march=native.
#include <cstddef>
#include <cstdint>

#if defined(__AVX512VNNI__)
constexpr int kBytes = 64;
#define DOT(sum, x) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x))
#elif defined(__AVXVNNI__)
constexpr int kBytes = 32;
#define DOT(sum, x) asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x))
#elif defined(__AVX2__)
#ifdef __AVX512BW__
constexpr int kBytes = 64;
#define PAIRS "%%zmm15"
#else
constexpr int kBytes = 32;
#define PAIRS "%%ymm15"
#endif
#define DOT(sum, x)                                                       \
  asm volatile("vpmaddubsw %1, %1, " PAIRS "\n\tvpaddw " PAIRS ", %0, %0" \
               : "+v"(sum)                                                \
               : "v"(x)                                                   \
               : "xmm15")
#elif defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kBytes = 16, kProducts = 32;
#define DOT(sum, x) asm volatile("smmla %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(x))
#else
constexpr int kBytes = 16, kProducts = 16;
#define DOT(sum, x) asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(x))
#endif
#ifdef __x86_64__
constexpr int kProducts = kBytes;
#endif

using Vector = int32_t __attribute__((vector_size(kBytes), aligned(4)));

// Each returns how many operations or bytes it went through.
extern "C" double multiply(int64_t repeats) {
  constexpr int kChains = 14;  // more than the instruction's latency times its pipes
  Vector sums[kChains] = {}, x = Vector{} + 0x35C96A17;
  for (int64_t i = 0; i < repeats; ++i) {
#pragma GCC unroll 16
    for (int chain = 0; chain < kChains; ++chain) DOT(sums[chain], x);
  }
  return 2.0 * kProducts * kChains * repeats;
}

extern "C" double read_through(const Vector* data, int64_t bytes) {
  const int64_t quarter = bytes / kBytes / 4;
  Vector sum = {};
  for (int64_t i = 0; i < quarter; ++i) {
    sum += data[i] + data[i + quarter] + data[i + 2 * quarter] + data[i + 3 * quarter];
  }
  asm volatile("" : : "m"(sum));
  return bytes;
}
