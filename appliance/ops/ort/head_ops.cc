// Sample, Logits, Draw and ScreenedDraw. docs/operators.md describes their inputs.
#include "cpu/next_token.h"
#include "cpu/sample.h"
#include "ort/call.h"

namespace gemkiln::ort {
namespace {

Table table_input(const Call& call, int width) {
  const Tensor table = call.input(1, {kAnySize, width});
  require((table.type == Type::kFloat || table.type == Type::kBf16) && table.size(0) > 0,
          "the table must hold fp32 or bf16 rows");
  return {table.data, table.type == Type::kBf16, table.size(0), width};
}

const void* screen_input(const Call& call, size_t index, const Table& table) {
  require(table.bf16, "only a bf16 table can have a screen");
  return call
      .input(index, {divide_up(table.tokens, kPanel), divide_up(table.width, kBlock),
                     sizeof(WeightBlock<4>)})
      .data;
}

DrawSettings draw_settings(const Call& call, size_t first, int rows, int tokens) {
  const Tensor allowed = call.input(first + 4, {kAnySize, divide_up(tokens, 32)});
  require(allowed.size(0) == 0 || allowed.size(0) == rows, "give a mask for every row or none");
  return {.temperature = call.input(first, {rows}).as<float>(),
          .top_k = call.input(first + 1, {rows}).as<int32_t>(),
          .top_p = call.input(first + 2, {rows}).as<float>(),
          .counters = call.input(first + 3, {rows}).as<uint64_t>(),
          .allowed = allowed.size(0) ? allowed.as<int32_t>() : nullptr};
}

Compute create_sample(const Attributes& attributes) {
  return [soft_cap = attributes.real("soft_cap"),
          allow_bf16 = attributes.integer("allow_bf16") != 0](const Call& call) {
    const Tensor hidden = call.input(0, {kAnySize, kAnySize});
    const int rows = hidden.size(0), width = hidden.size(1);
    Table table = table_input(call, width);
    if (call.has_input(8)) table.screen = screen_input(call, 8, table);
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
    sample(call.machine, hidden.as<float>(), rows, table, soft_cap, allow_bf16, settings, results);
  };
}

Compute create_logits(const Attributes& attributes) {
  return [soft_cap = attributes.real("soft_cap")](const Call& call) {
    const Tensor hidden = call.input(0, {kAnySize, kAnySize});
    const Table table = table_input(call, hidden.size(1));
    stream_logits(call.machine, hidden.as<float>(), hidden.size(0), table, soft_cap,
                  call.output<float>(0, {hidden.size(0), table.tokens}));
  };
}

Compute create_draw(const Attributes&) {
  return [](const Call& call) {
    const Tensor logits = call.input(0, {kAnySize, kAnySize});
    const int rows = logits.size(0), tokens = logits.size(1);
    require(tokens > 0, "there must be a token to draw");
    draw_rows(call.machine, logits.as<float>(), rows, tokens, draw_settings(call, 1, rows, tokens),
              call.output<int32_t>(0, {rows}));
  };
}

Compute create_screened_draw(const Attributes& attributes) {
  return [soft_cap = attributes.real("soft_cap")](const Call& call) {
    const Tensor hidden = call.input(0, {kAnySize, kAnySize});
    const int rows = hidden.size(0);
    Table table = table_input(call, hidden.size(1));
    table.screen = screen_input(call, 2, table);
    draw_screened(call.machine, hidden.as<float>(), rows, table, soft_cap,
                  draw_settings(call, 3, rows, table.tokens), call.output<int32_t>(0, {rows}));
  };
}

}  // namespace

std::vector<Operator> head_operators() {
  using enum Type;
  return {{"Sample",
           {kFloat, kAny, kFloat, kFloat, kInt32, kFloat, kUint64, kFloat, kUint8},
           {kInt32, kInt32, kFloat, kFloat},
           create_sample,
           1},
          {"Logits", {kFloat, kAny}, {kFloat}, create_logits},
          {"Draw", {kFloat, kFloat, kInt32, kFloat, kUint64, kInt32}, {kInt32}, create_draw},
          {"ScreenedDraw",
           {kFloat, kAny, kUint8, kFloat, kInt32, kFloat, kUint64, kInt32},
           {kInt32},
           create_screened_draw}};
}

}  // namespace gemkiln::ort
