// Chooses the kernels for the processor at hand.
#pragma once

#include <vector>

#include "simd/kernels.h"

namespace gemkiln {

// What this processor can run, fastest first. The last is the scalar twin.
const std::vector<Kernels>& supported_kernels();

// The fastest, or the set that GEMKILN_ISA names.
const Kernels& chosen_kernels();

}  // namespace gemkiln
