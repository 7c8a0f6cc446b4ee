// The operators of the CUDA provider. docs/operators.md describes their inputs.
#include "cuda/fatbin.h"
#include "cuda/launch.h"
#include "ort/call.h"

namespace gemkiln::ort {
namespace {

cuda::Stream stream_of(const Call& call) { return {cuda::fatbin(), call.stream()}; }

// The queries, the output, and the two caches and the page table from input `cache` on.
cuda::Attention reading(const Call& call, size_t cache) {
  const Tensor queries = call.input(0, {kAnySize, kAnySize, kAnySize});
  const int rows = queries.size(0), heads = queries.size(1), size = queries.size(2);
  const Tensor keys = call.input(cache, {kAnySize, kAnySize, size, cuda::kPage});
  const int pages = keys.size(0), kv_heads = keys.size(1);
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
          "the query heads must be a multiple of the key heads");
  const Tensor values = call.input(cache + 1, {pages, kv_heads, cuda::kPage, size});
  const Tensor table = call.input(cache + 2, {kAnySize, kAnySize});
  return {.rows = rows,
          .heads = heads,
          .kv_heads = kv_heads,
          .size = size,
          .queries = queries.as<Bf16>(),
          .key_cache = const_cast<Bf16*>(keys.as<Bf16>()),
          .value_cache = const_cast<Bf16*>(values.as<Bf16>()),
          .pages = pages,
          .table = table.as<int32_t>(),
          .table_height = table.size(0),
          .table_width = table.size(1),
          .out = call.output<Bf16>(0, {rows, heads * size})};
}

void attend(const Call& call, const cuda::Stream& stream, const cuda::Attention& attention) {
  std::shared_ptr<void> scratch;
  cuda::attend(stream, attention, stream.multiprocessors(),
               [&](size_t bytes) { return (scratch = call.device_scratch(bytes)).get(); });
}

Compute create_attention(const Attributes&) {
  return [](const Call& call) {
    cuda::Attention a = reading(call, 3);
    a.keys = call.input(1, {a.rows, a.kv_heads, a.size}).as<Bf16>();
    a.values = call.input(2, {a.rows, a.kv_heads, a.size}).as<Bf16>();
    a.positions = call.input(6, {a.rows}).as<int32_t>();
    a.sequences = call.input(7, {a.rows}).as<int32_t>();
    a.writes = call.input(8, {a.rows}).as<int32_t>();
    a.visible = call.input(9, {a.rows, 4}).as<int32_t>();
    const cuda::Stream stream = stream_of(call);
    // The runtime binds a cache's input and output to one buffer; any other caller gets a copy.
    const auto updated = [&](size_t output, const Bf16* cache, int lines, int width) {
      Bf16* data = call.output<Bf16>(output, {a.pages, a.kv_heads, lines, width});
      const size_t bytes = sizeof(Bf16) * a.pages * a.kv_heads * lines * width;
      if (data != cache) stream.copy(data, cache, bytes);
      return data;
    };
    a.key_cache = updated(1, a.key_cache, a.size, cuda::kPage);
    a.value_cache = updated(2, a.value_cache, cuda::kPage, a.size);
    attend(call, stream, a);
  };
}

Compute create_shared_attention(const Attributes&) {
  return [](const Call& call) {
    cuda::Attention a = reading(call, 1);
    require(a.table_height == a.rows, "give a page table for every row");
    a.visible = call.input(4, {a.rows, 2}).as<int32_t>();
    attend(call, stream_of(call), a);
  };
}

cuda::Shaping shaping(const Call& call, size_t first, int rows) {
  return {.temperature = call.input(first, {rows}).as<float>(),
          .top_k = call.input(first + 1, {rows}).as<int32_t>(),
          .top_p = call.input(first + 2, {rows}).as<float>(),
          .counters = call.input(first + 3, {rows}).as<uint64_t>()};
}

Compute create_sample(const Attributes& attributes) {
  return [soft_cap = attributes.real("soft_cap")](const Call& call) {
    const Tensor logits = call.input(0, {kAnySize, kAnySize});
    const int rows = logits.size(0);
    cuda::sample(stream_of(call), {.rows = rows,
                                   .tokens = logits.size(1),
                                   .logits = logits.as<Bf16>(),
                                   .soft_cap = soft_cap,
                                   .temperature = call.input(1, {rows}).as<float>(),
                                   .shaping = shaping(call, 2, rows),
                                   .argmax = call.output<int32_t>(0, {rows}),
                                   .drawn = call.output<int32_t>(1, {rows}),
                                   .entropy = call.output<float>(2, {rows}),
                                   .probabilities = call.output<Bf16>(3, logits.shape)});
  };
}

Compute create_draw(const Attributes&) {
  return [](const Call& call) {
    const Tensor logits = call.input(0, {kAnySize, kAnySize});
    const int rows = logits.size(0), tokens = logits.size(1);
    const Tensor allowed = call.input(5, {kAnySize, divide_up(tokens, 32)});
    require(allowed.size(0) == 0 || allowed.size(0) == rows, "give a mask for every row or none");
    cuda::draw(stream_of(call), {.rows = rows,
                                 .tokens = tokens,
                                 .logits = logits.as<float>(),
                                 .shaping = shaping(call, 1, rows),
                                 .allowed = allowed.size(0) ? allowed.as<int32_t>() : nullptr,
                                 .drawn = call.output<int32_t>(0, {rows})});
  };
}

}  // namespace

std::vector<Operator> cuda_operators() {
  using enum Type;
  if (!cuda::fatbin()) return {};
  return {
      {"MaskedAttention",
       {kBf16, kBf16, kBf16, kBf16, kBf16, kInt32, kInt32, kInt32, kInt32, kInt32},
       {kBf16, kBf16, kBf16},
       create_attention},
      {"SharedAttention", {kBf16, kBf16, kBf16, kInt32, kInt32}, {kBf16}, create_shared_attention},
      {"Sample",
       {kBf16, kFloat, kFloat, kInt32, kFloat, kUint64},
       {kInt32, kInt32, kFloat, kBf16},
       create_sample},
      {"Draw", {kFloat, kFloat, kInt32, kFloat, kUint64, kInt32}, {kInt32}, create_draw}};
}

}  // namespace gemkiln::ort
