// The work between a layer's products, each in one launch: norms, RoPE, the gate and routing.
#pragma once

#include "cuda/threads.cuh"

namespace gemkiln::cuda {

__device__ __forceinline__ float inverse_rms(float squares, int count, float epsilon) {
  return 1 / sqrtf(squares / count + epsilon);
}

// A block takes a row. Each thread reads back only the sums that it wrote itself.
__device__ __forceinline__ void add_norm_row(const AddNorm& n, size_t row) {
  auto& exchange = shared_as<RowExchange>().words;
  const Bf16 *residual = n.residual + row * n.width, *update = n.update + row * n.width;
  Bf16 *sum = n.sum + row * n.width, *normed = n.normed + row * n.width;
  float squares = 0;
  for (int i = threadIdx.x; i < n.width; i += kRowThreads) {
    squares += widen(update[i]) * widen(update[i]);
  }
  float factor = inverse_rms(across_block(exchange, squares, Sum{}), n.width, n.epsilon);
  const int kind = n.kinds[n.kind_count > 1 ? row : 0];
  const float scalar = kind >= 0 && kind < n.scalar_count ? widen(n.scalars[kind]) : NAN;
  squares = 0;
  for (int i = threadIdx.x; i < n.width; i += kRowThreads) {
    const float added = widen(update[i]) * factor * widen(n.weight[i]);
    const Bf16 rounded = sum[i] = narrow((widen(residual[i]) + added) * scalar);
    squares += widen(rounded) * widen(rounded);
  }
  factor = inverse_rms(across_block(exchange, squares, Sum{}), n.width, n.epsilon);
  for (int i = threadIdx.x; i < n.width; i += kRowThreads) {
    normed[i] = narrow(widen(sum[i]) * factor * widen(n.next_weight[i]));
  }
}

// A warp takes one of a row's heads, which are numbered queries first, then keys, then values.
__device__ __forceinline__ void norm_head(const NormHeads& h, size_t index) {
  const int per_row = h.heads + 2 * h.kv_heads, lane = threadIdx.x % kWarp;
  const size_t row = index / per_row;
  if (row >= size_t(h.rows)) return;
  const int head = index % per_row, key = head - h.heads;
  const bool is_query = key < 0, is_value = key >= h.kv_heads;
  const HeadTensors tensors = is_query ? h.queries : is_value ? h.values : h.keys;
  const size_t place = is_query ? row * h.heads + head : row * h.kv_heads + key % h.kv_heads;
  const Bf16* from = tensors.from + place * h.size;
  Bf16* to = tensors.to + place * h.size;
  float squares = 0;
  for (int i = lane; i < h.size; i += kWarp) squares += widen(from[i]) * widen(from[i]);
  const float factor = inverse_rms(across_lanes(squares, Sum{}), h.size, h.epsilon);
  if (is_value) {
    for (int i = lane; i < h.size; i += kWarp) to[i] = narrow(widen(from[i]) * factor);
    return;
  }
  const auto normed = [&](int i) { return widen(from[i]) * factor * widen(tensors.weight[i]); };
  for (int pair = lane; pair < h.size / 2; pair += kWarp) {
    const int first = pair / h.pairs * 2 * h.pairs + pair % h.pairs, second = first + h.pairs;
    const size_t angle = row * (h.size / 2) + pair;
    const float cosine = widen(h.cosines[angle]), sine = widen(h.sines[angle]);
    const float x = normed(first), y = normed(second);
    to[first] = narrow(x * cosine - y * sine);
    to[second] = narrow(y * cosine + x * sine);
  }
}

// GELU's tanh form, written as a sigmoid so that a negative gate does not cancel.
__device__ __forceinline__ void open_gate(const GatedGelu& g, size_t at) {
  if (at >= g.count) return;
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f, kCubic = 0.044715f;
  const float x = widen(g.gate[at]), inner = kTwiceRootOfTwoOverPi * (x + kCubic * x * x * x);
  g.out[at] = narrow(x / (1 + expf(-inner)) * widen(g.up[at]));
}

// A warp takes a row. Each round finds the best expert that ranks after the last one found.
__device__ __forceinline__ void route_row(const Route& r, size_t row) {
  if (row >= size_t(r.rows)) return;
  const int lane = threadIdx.x % kWarp;
  const float* logits = r.logits + row * r.experts;
  Entrant<float> last{INFINITY, -1};
  float best = 0;
  for (int place = 0; place < r.chosen; ++place) {
    Entrant<float> found{-INFINITY, r.experts};
    for (int expert = lane; expert < r.experts; expert += kWarp) {
      const float logit = logits[expert];
      if (logit < last.score || (logit == last.score && expert > last.index)) {
        found = Winner{}(found, {logit, expert});
      }
    }
    last = across_lanes(found, Winner{});
    if (place == 0) best = last.score;
    // With NaN nothing is found, and the first expert stands in.
    if (lane == 0) r.routes[row * r.chosen + place] = last.index < r.experts ? last.index : 0;
  }
  for (int expert = lane; expert < r.experts; expert += kWarp) {
    const float logit = logits[expert];
    r.kept[row * r.experts + expert] = narrow(logit >= last.score ? logit - best : r.passed_over);
  }
}

}  // namespace gemkiln::cuda
