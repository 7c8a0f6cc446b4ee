#include "cuda/fatbin.h"

#ifdef GEMKILN_FATBIN
asm(".pushsection .rodata\n"
    ".balign 64\n"
    ".globl gemkiln_fatbin\n"
    ".hidden gemkiln_fatbin\n"
    "gemkiln_fatbin:\n"
    ".incbin \"" GEMKILN_FATBIN
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char gemkiln_fatbin[];
#else
constexpr const char* gemkiln_fatbin = nullptr;
#endif

namespace gemkiln::cuda {

const void* fatbin() { return gemkiln_fatbin; }

const char* build_description() { return GEMKILN_CUDA_BUILD; }

}  // namespace gemkiln::cuda
