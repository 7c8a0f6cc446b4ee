#include "simd/dispatch.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace gemkiln {
namespace {

std::vector<Kernels> detect() {
  std::vector<Kernels> sets;
#if defined(__x86_64__)
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (avx512_vnni) {
    sets.push_back(avx512_kernels());
    if (__builtin_cpu_supports("avx512bf16")) {
      // On Intel's processors, bf16 dot products are no faster than fp32's, or half as fast.
      sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(), avx512_bf16_kernels());
    }
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef GEMKILN_AVX_VNNI
    // Read by hand, since older compilers do not know the feature's name.
    unsigned features, unused;
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & 1 << 4) {
      sets.push_back(avx_vnni_kernels());
    } else if (avx512_vnni) {
      sets.push_back(avx_vnni_evex_kernels());
    }
#endif
    if (avx512) sets.push_back(avx512_bw_kernels());
    sets.push_back(avx2_kernels());
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
    if (getauxval(AT_HWCAP2) & kI8mm) sets.push_back(i8mm_kernels());
    sets.push_back(neon_kernels());
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back(neon_kernels());
#endif
  sets.push_back(scalar_kernels());
  return sets;
}

}  // namespace

const std::vector<Kernels>& supported_kernels() {
  static const std::vector<Kernels> sets = detect();
  return sets;
}

const Kernels& chosen_kernels() {
  const char* variable = std::getenv("GEMKILN_ISA");
  const std::string wanted = variable ? variable : "";
  for (const Kernels& set : supported_kernels()) {
    if (wanted.empty() || wanted == set.name) return set;
  }
  throw std::invalid_argument("this processor cannot run GEMKILN_ISA=" + wanted);
}

}  // namespace gemkiln
