// Sample. docs/operators.md describes its inputs.
#include "cpu/sample.h"
#include "ort/call.h"

namespace gemkiln::ort {
namespace {

Compute create_sample(const Attributes& attributes) {
  return [soft_cap = attributes.real("soft_cap"),
          allow_bf16 = attributes.integer("allow_bf16") != 0](const Call& call) {
    const Tensor hidden = call.input(0, {kAnySize, kAnySize});
    const int rows = hidden.size(0), width = hidden.size(1);
    const Tensor table = call.input(1, {kAnySize, width});
    require((table.type == Type::kFloat || table.type == Type::kBf16) && table.size(0) > 0,
            "the table must hold fp32 or bf16 rows");
    const SampleSettings settings{.temperature = call.input(2, {rows}).as<float>(),
                                  .draw_temperature = call.input(3, {rows}).as<float>(),
                                  .top_k = call.input(4, {rows}).as<int32_t>(),
                                  .top_p = call.input(5, {rows}).as<float>(),
                                  .counters = call.input(6, {rows}).as<uint64_t>(),
                                  .dropped_mass = call.input(7, {rows}).as<float>()};
    const SampleResults results{.argmax = call.output<int32_t>(0, {rows}),
                                .drawn = call.output<int32_t>(1, {rows}),
                                .entropy = call.output<float>(2, {rows}),
                                .soft_embedding = call.output<float>(3, {rows, width})};
    sample(call.machine, hidden.as<float>(), rows,
           {table.data, table.type == Type::kBf16, table.size(0), width}, soft_cap, allow_bf16,
           settings, results);
  };
}

}  // namespace

std::vector<Operator> sample_operators() {
  using enum Type;
  return {{"Sample",
           {kFloat, kAny, kFloat, kFloat, kInt32, kFloat, kUint64, kFloat},
           {kInt32, kInt32, kFloat, kFloat},
           create_sample}};
}

}  // namespace gemkiln::ort
