// The operators of the CUDA provider. docs/operators.md describes their inputs.
#include "cuda/fatbin.h"
#include "cuda/launch.h"
#include "ort/call.h"

namespace gemkiln::ort {
namespace {

cuda::Stream stream_of(const Call& call) { return {cuda::fatbin(), call.stream()}; }

// The elements that one head of one token takes in a cache.
int stored_size(int size, bool has_codes) { return size + has_codes * sizeof(float); }

// The queries, the output, and the two caches and the page table from input `cache` on.
cuda::Attention reading(const Call& call, size_t cache) {
  const Tensor queries = call.input(0, {kAnySize, kAnySize, kAnySize});
  const int rows = queries.size(0), heads = queries.size(1), size = queries.size(2);
  const bool has_codes =
      call.input(cache, {kAnySize, kAnySize, kAnySize, kAnySize}).type == Type::kInt8;
  const int stored = stored_size(size, has_codes);
  const Tensor keys = call.input(cache, {kAnySize, kAnySize, stored, cuda::kPage});
  const int pages = keys.size(0), kv_heads = keys.size(1);
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
          "the query heads must be a multiple of the key heads");
  const Tensor values = call.input(cache + 1, {pages, kv_heads, cuda::kPage, stored});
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
          .out = call.output<Bf16>(0, {rows, heads * size}),
          .has_codes = has_codes};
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
      const size_t bytes = (a.has_codes ? 1 : sizeof(Bf16)) * a.pages * a.kv_heads * lines * width;
      if (data != cache) stream.copy(data, cache, bytes);
      return data;
    };
    const int stored = stored_size(a.size, a.has_codes);
    a.key_cache = updated(1, a.key_cache, stored, cuda::kPage);
    a.value_cache = updated(2, a.value_cache, cuda::kPage, stored);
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

Compute create_add_norm(const Attributes& attributes) {
  return [epsilon = attributes.real("epsilon")](const Call& call) {
    const Tensor residual = call.input(0, {kAnySize, kAnySize});
    const int rows = residual.size(0), width = residual.size(1);
    const Tensor scalars = call.input(4, {kAnySize}), kinds = call.input(5, {kAnySize, 1});
    require(kinds.size(0) == 1 || kinds.size(0) == rows, "give a kind for every row, or one");
    cuda::add_norm(stream_of(call), {.rows = rows,
                                     .width = width,
                                     .residual = residual.as<Bf16>(),
                                     .update = call.input(1, residual.shape).as<Bf16>(),
                                     .weight = call.input(2, {width}).as<Bf16>(),
                                     .next_weight = call.input(3, {width}).as<Bf16>(),
                                     .scalars = scalars.as<Bf16>(),
                                     .kinds = kinds.as<int32_t>(),
                                     .scalar_count = scalars.size(0),
                                     .kind_count = kinds.size(0),
                                     .epsilon = epsilon,
                                     .sum = call.output<Bf16>(0, residual.shape),
                                     .normed = call.output<Bf16>(1, residual.shape)});
  };
}

Compute create_norm_heads(const Attributes& attributes) {
  return [epsilon = attributes.real("epsilon")](const Call& call) {
    const Tensor queries = call.input(0, {kAnySize, kAnySize}), weight = call.input(3, {kAnySize});
    const int rows = queries.size(0), size = weight.size(0);
    const Tensor keys = call.input(1, {rows, kAnySize});
    const Tensor cosines = call.input(5, {rows, kAnySize, kAnySize});
    require(size > 0 && queries.size(1) % size == 0 && keys.size(1) % size == 0,
            "queries and keys must be whole heads");
    require(2 * cosines.size(1) * cosines.size(2) == size,
            "give an angle for every pair of a head");
    const int heads = queries.size(1) / size, kv_heads = keys.size(1) / size;
    const Shape split{rows, kv_heads, size};
    cuda::norm_heads(
        stream_of(call),
        {.rows = rows,
         .heads = heads,
         .kv_heads = kv_heads,
         .size = size,
         .pairs = cosines.size(2),
         .queries = {queries.as<Bf16>(), weight.as<Bf16>(),
                     call.output<Bf16>(0, {rows, heads, size})},
         .keys = {keys.as<Bf16>(), call.input(4, {size}).as<Bf16>(), call.output<Bf16>(1, split)},
         .values = {call.input(2, keys.shape).as<Bf16>(), nullptr, call.output<Bf16>(2, split)},
         .cosines = cosines.as<Bf16>(),
         .sines = call.input(6, cosines.shape).as<Bf16>(),
         .epsilon = epsilon});
  };
}

Compute create_gated_gelu(const Attributes&) {
  return [](const Call& call) {
    const Tensor gate = call.input(0, {kAnySize, kAnySize});
    cuda::gated_gelu(stream_of(call), {.count = size_t(gate.size(0)) * gate.size(1),
                                       .gate = gate.as<Bf16>(),
                                       .up = call.input(1, gate.shape).as<Bf16>(),
                                       .out = call.output<Bf16>(0, gate.shape)});
  };
}

Compute create_route(const Attributes& attributes) {
  return [chosen = attributes.integer("chosen"),
          passed_over = attributes.real("passed_over")](const Call& call) {
    const Tensor logits = call.input(0, {kAnySize, kAnySize});
    cuda::route(stream_of(call), {.rows = logits.size(0),
                                  .experts = logits.size(1),
                                  .chosen = chosen,
                                  .logits = logits.as<float>(),
                                  .passed_over = passed_over,
                                  .kept = call.output<Bf16>(0, logits.shape),
                                  .routes = call.output<int32_t>(1, {logits.size(0), chosen})});
  };
}

Compute create_soft_embedding(const Attributes& attributes) {
  return [dropped_mass = attributes.real("dropped_mass")](const Call& call) {
    const Tensor probabilities = call.input(0, {kAnySize, kAnySize});
    const int rows = probabilities.size(0), tokens = probabilities.size(1);
    const Tensor table = call.input(1, {tokens, kAnySize});
    std::shared_ptr<void> scratch;
    cuda::embed_softly(stream_of(call),
                       {.rows = rows,
                        .tokens = tokens,
                        .width = table.size(1),
                        .probabilities = probabilities.as<Bf16>(),
                        .table = table.as<Bf16>(),
                        .dropped_mass = dropped_mass,
                        .out = call.output<Bf16>(0, {rows, table.size(1)})},
                       [&](size_t bytes) { return (scratch = call.device_scratch(bytes)).get(); });
  };
}

Operator attention_operator(Type cache) {
  using enum Type;
  return {"MaskedAttention",
          {kBf16, kBf16, kBf16, cache, cache, kInt32, kInt32, kInt32, kInt32, kInt32},
          {kBf16, cache, cache},
          create_attention};
}

Operator shared_attention_operator(Type cache) {
  using enum Type;
  return {
      "SharedAttention", {kBf16, cache, cache, kInt32, kInt32}, {kBf16}, create_shared_attention};
}

}  // namespace

std::vector<Operator> cuda_operators() {
  using enum Type;
  if (!cuda::fatbin()) return {};
  return {attention_operator(kBf16),
          attention_operator(kInt8),
          shared_attention_operator(kBf16),
          shared_attention_operator(kInt8),
          {"Sample",
           {kBf16, kFloat, kFloat, kInt32, kFloat, kUint64},
           {kInt32, kInt32, kFloat, kBf16},
           create_sample},
          {"Draw", {kFloat, kFloat, kInt32, kFloat, kUint64, kInt32}, {kInt32}, create_draw},
          {"AddNorm", {kBf16, kBf16, kBf16, kBf16, kBf16, kInt32}, {kBf16, kBf16}, create_add_norm},
          {"NormHeads", std::vector(7, kBf16), std::vector(3, kBf16), create_norm_heads},
          {"GatedGelu", {kBf16, kBf16}, {kBf16}, create_gated_gelu},
          {"Route", {kFloat}, {kBf16, kInt32}, create_route},
          {"SoftEmbedding", {kBf16, kBf16}, {kBf16}, create_soft_embedding},
          cuda_delta_net_operator()};
}

}  // namespace gemkiln::ort
