// Turns the fused query, key and value projection into normed and rotated heads.
#pragma once

#include "cpu/machine.h"

namespace gemkiln {

struct HeadShape {
  int heads;
  int kv_heads;
  int size;
};

// A head is cut into one part per axis. In each, element i turns with element i + part / 2 by
// position * frequencies[i]; elements past the last frequency stay as they are.
struct Rotation {
  const int32_t* positions;  // [rows][axes]
  int axes;
  const float* frequencies;
  int pairs;
};

// Which heads are normed. The others are only multiplied by their weight, if they have one.
enum class Normed { kAll, kQueriesAndKeys, kNone };

struct HeadInputs {
  const float* projected;  // [rows][queries, keys, and values if has_values]
  bool has_values;         // otherwise values are the keys before their norm and rotation
  const float* query_weight;
  const float* key_weight;
  float epsilon;
  Normed normed = Normed::kAll;
};

void split_heads(const Machine& machine, const HeadInputs& in, int rows, const HeadShape& shape,
                 const Rotation& rotation, float* queries, float* keys, float* values);

}  // namespace gemkiln
