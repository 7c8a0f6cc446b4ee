// Linear, GatedMlp, Experts, their adapted forms, and RmsNorm. docs/operators.md describes them.
#include "cpu/experts.h"
#include "ort/call.h"

namespace gemkiln::ort {
namespace {

// The last three axes are [panels, blocks, the elements of one block].
Matrix as_matrix(const Tensor& tensor) {
  const int rank = tensor.shape.size();
  const auto matrix = [&](Format format) {
    return Matrix{tensor.data, format, tensor.size(rank - 3), tensor.size(rank - 2)};
  };
  const size_t block = tensor.size(rank - 1);
  if (tensor.type == Type::kUint8 && block == sizeof(WeightBlock<4>)) return matrix(Format::kInt4);
  if (tensor.type == Type::kUint8 && block == sizeof(WeightBlock<8>)) return matrix(Format::kInt8);
  require((tensor.type == Type::kFloat || tensor.type == Type::kBf16) && block == kBlock * kPanel,
          "the weights are not in a packed format");
  return matrix(tensor.type == Type::kFloat ? Format::kFloat : Format::kBf16);
}

Compute create_linear(const Attributes& attributes) {
  return [columns = attributes.integer("columns")](const Call& call) {
    const Tensor x = call.input(0, {kAnySize, kAnySize});
    const int rows = x.size(0), width = x.size(1);
    const Tensor weights =
        call.input(1, {divide_up(columns, kPanel), divide_up(width, kBlock), kAnySize});
    linear(call.machine, x.as<float>(), rows, width, as_matrix(weights), columns,
           call.output<float>(0, {rows, columns}));
  };
}

// The inputs from `first` on are A, the rows' scales and B, for a stack of matrices like `base`.
LowRank low_rank(const Call& call, size_t first, int rows, int experts, const Matrix& base) {
  const Tensor scales = call.input(first + 1, {rows, kAnySize});
  const int rank = scales.size(1);
  if (rank == 0) return {};
  const Matrix a =
      as_matrix(call.input(first, {experts, divide_up(rank, kPanel), base.blocks, kAnySize}));
  const Matrix b =
      as_matrix(call.input(first + 2, {experts, base.panels, divide_up(rank, kBlock), kAnySize}));
  require(!a.quantized() && !b.quantized(), "an adapter's factors must be in fp32 or bf16");
  return {a, b, scales.as<float>(), rank};
}

// `adapter` is the index of the first of an adapter's inputs, or 0 if there is none.
void run_experts(const Call& call, const Tensor& x, int experts, const std::vector<Choice>& choices,
                 int top_k, size_t adapter, bool silu = false) {
  const int rows = x.size(0), width = x.size(1);
  const Tensor down = call.input(2, {experts, divide_up(width, kPanel), kAnySize, kAnySize});
  const Tensor gate_up =
      call.input(1, {experts, 2 * down.size(2), divide_up(width, kBlock), kAnySize});
  ExpertWeights weights{as_matrix(gate_up), as_matrix(down), experts};
  weights.silu = silu;
  if (adapter) {
    weights.gate_up_adapter = low_rank(call, adapter, rows, experts, weights.gate_up);
    weights.down_adapter = low_rank(call, adapter + 3, rows, experts, weights.down);
  }
  mix_experts(call.machine, x.as<float>(), rows, width, weights, choices, top_k,
              call.output<float>(0, x.shape));
}

template <bool Adapted, bool Silu = false>
Compute create_gated_mlp(const Attributes&) {
  return [](const Call& call) {
    const Tensor x = call.input(0, {kAnySize, kAnySize});
    run_experts(call, x, 1, std::vector<Choice>(x.size(0), {0, 1}), 1, Adapted ? 3 : 0, Silu);
  };
}

template <bool Adapted>
Compute create_experts(const Attributes& attributes) {
  return [top_k = attributes.integer("top_k")](const Call& call) {
    const Tensor x = call.input(0, {kAnySize, kAnySize});
    const Tensor logits = call.input(3, {x.size(0), kAnySize});
    const int experts = logits.size(1);
    require(top_k >= 1 && top_k <= experts, "top_k must be from 1 to the number of experts");
    const float* scales = call.input(4, {experts}).as<float>();
    const std::vector<Choice> choices =
        route(call.machine, logits.as<float>(), scales, x.size(0), experts, top_k);
    run_experts(call, x, experts, choices, top_k, Adapted ? 5 : 0);
    std::ranges::transform(choices, call.output<int32_t>(1, {x.size(0), top_k}), &Choice::expert);
  };
}

Compute create_rms_norm(const Attributes& attributes) {
  return [epsilon = attributes.real("epsilon")](const Call& call) {
    const Tensor x = call.input(0, {kAnySize, kAnySize});
    const size_t width = x.size(1);
    const float* weight = call.input(1, {x.size(1)}).as<float>();
    float* out = call.output<float>(0, x.shape);
    call.machine.for_rows(x.size(0), [&](size_t begin, size_t end) {
      for (size_t at = begin * width; at < end * width; at += width) {
        call.machine.kernels.rms_norm(x.as<float>() + at, weight, width, epsilon, out + at);
      }
    });
  };
}

}  // namespace

std::vector<Operator> matrix_operators() {
  using enum Type;
  return {
      {"Linear", {kFloat, kAny}, {kFloat}, create_linear},
      {"GatedMlp", {kFloat, kAny, kAny}, {kFloat}, create_gated_mlp<false>},
      {"SwigluMlp", {kFloat, kAny, kAny}, {kFloat}, create_gated_mlp<false, true>},
      {"AdaptedMlp",
       {kFloat, kAny, kAny, kAny, kFloat, kAny, kAny, kFloat, kAny},
       {kFloat},
       create_gated_mlp<true>},
      {"Experts", {kFloat, kAny, kAny, kFloat, kFloat}, {kFloat, kInt32}, create_experts<false>},
      {"AdaptedExperts",
       {kFloat, kAny, kAny, kFloat, kFloat, kAny, kFloat, kAny, kAny, kFloat, kAny},
       {kFloat, kInt32},
       create_experts<true>},
      {"RmsNorm", {kFloat, kFloat}, {kFloat}, create_rms_norm}};
}

}  // namespace gemkiln::ort
