// Stands in for NVIDIA's header of this name.
#pragma once

#include "builtins.h"
#include "simd/bf16.h"

using __nv_bfloat16 = gemkiln::Bf16;

inline __nv_bfloat16 __float2bfloat16(float x) { return gemkiln::round_to<gemkiln::Bf16>(x); }
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return static_cast<uint16_t>(x); }
