// GeGLU feed-forward layers: routed experts, and the dense MLP as one expert that takes every row.
#pragma once

#include <vector>

#include "cpu/linear.h"
#include "cpu/low_rank.h"

namespace gemkiln {

struct Choice {
  int expert;
  float weight;
};

// For each row, the top_k experts by logit, weighted by their softmax times the expert's scale.
std::vector<Choice> route(const Machine& machine, const float* logits, const float* expert_scales,
                          int rows, int experts, int top_k);

// Each matrix is the first of a stack. The panels of gate_up alternate between gate and up.
struct ExpertWeights {
  Matrix gate_up;
  Matrix down;
  int experts;
  LowRank gate_up_adapter = {};
  LowRank down_adapter = {};
  bool silu = false;  // the gate's function, in place of GELU
};

// out[row] = the weighted sum of down(gelu(gate(x)) * up(x)) over the row's top_k choices.
void mix_experts(const Machine& machine, const float* x, int rows, int width,
                 const ExpertWeights& weights, const std::vector<Choice>& choices, int top_k,
                 float* out);

}  // namespace gemkiln
