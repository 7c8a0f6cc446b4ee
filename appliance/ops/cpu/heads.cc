#include "cpu/heads.h"

#include <cmath>

namespace gemkiln {
namespace {

void rotate(float* head, int size, const Rotation& rotation, const float* cosines,
            const float* sines) {
  const int part = size / rotation.axes;
  for (int axis = 0; axis < rotation.axes;
       ++axis, cosines += rotation.pairs, sines += rotation.pairs) {
    float* low = head + axis * part;
    float* high = low + part / 2;
    for (int i = 0; i < rotation.pairs; ++i) {
      const float x = low[i], y = high[i];
      low[i] = x * cosines[i] - y * sines[i];
      high[i] = y * cosines[i] + x * sines[i];
    }
  }
}

}  // namespace

void split_heads(const Machine& machine, const HeadInputs& in, int rows, const HeadShape& shape,
                 const Rotation& rotation, float* queries, float* keys, float* values) {
  const size_t query_width = shape.heads * shape.size, key_width = shape.kv_heads * shape.size;
  const size_t width = query_width + key_width * (in.has_values ? 2 : 1);
  const int angles = rotation.axes * rotation.pairs;
  machine.for_rows(rows, [&](int begin, int end) {
    thread_local Scratch scratch;
    float* cosines = scratch.take<float>(2 * angles);
    float* sines = cosines + angles;
    const auto prepare = [&](const float* x, int heads, const float* weight, float* out) {
      for (int head = 0; head < heads; ++head, x += shape.size, out += shape.size) {
        if (in.normed == Normed::kAll || (weight && in.normed == Normed::kQueriesAndKeys)) {
          machine.kernels.rms_norm(x, weight, shape.size, in.epsilon, out);
        } else {
          for (int i = 0; i < shape.size; ++i) out[i] = weight ? x[i] * weight[i] : x[i];
        }
        if (weight) rotate(out, shape.size, rotation, cosines, sines);
      }
    };
    for (int row = begin; row < end; ++row) {
      for (int i = 0; i < angles; ++i) {
        // The angle is an fp32 product, as in the reference: far positions round the same way.
        const float position = rotation.positions[row * rotation.axes + i / rotation.pairs];
        const float angle = position * rotation.frequencies[i % rotation.pairs];
        cosines[i] = std::cos(angle);
        sines[i] = std::sin(angle);
      }
      const float* x = in.projected + row * width;
      prepare(x, shape.heads, in.query_weight, queries + row * query_width);
      prepare(x + query_width, shape.kv_heads, in.key_weight, keys + row * key_width);
      prepare(x + width - key_width, shape.kv_heads, nullptr, values + row * key_width);
    }
  });
}

}  // namespace gemkiln
