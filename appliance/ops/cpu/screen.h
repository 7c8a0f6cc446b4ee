// Makes a row of rounded logits good enough, by scoring its likely tokens again in fp32.
#pragma once

#include "cpu/logits.h"

namespace gemkiln {

// `logits` are soft-capped, and the table is in bf16. Returns false if the row needs so many tokens
// scored again that a finer pass over the whole table is quicker.
bool rescore(const Kernels& kernels, const float* hidden, const Table& table, float soft_cap,
             float temperature, float* logits);

}  // namespace gemkiln
