// From hidden states to the tokens drawn after them, reading little more than the 4-bit screen.
#pragma once

#include "cpu/draw.h"
#include "cpu/logits.h"

namespace gemkiln {

void draw_screened(const Machine& machine, const float* hidden, int rows, const Table& table,
                   float soft_cap, const DrawSettings& settings, int32_t* drawn);

}  // namespace gemkiln
