// SplitHeads, MaskedAttention and SharedAttention. docs/operators.md describes their inputs.
#include "cpu/attention.h"
#include "ort/call.h"

namespace gemkiln::ort {
namespace {

Compute split_heads_with(const Attributes& attributes, Normed normed) {
  return [normed, heads = attributes.integer("heads"), kv_heads = attributes.integer("kv_heads"),
          epsilon = attributes.real("epsilon")](const Call& call) {
    const Tensor projected = call.input(0, {kAnySize, kAnySize});
    const Tensor query_weight = call.input(1, {kAnySize});
    const int rows = projected.size(0), size = query_weight.size(0);
    const Tensor positions = call.input(3, {rows, kAnySize});
    const Tensor frequencies = call.input(4, {kAnySize});
    const Rotation rotation{positions.as<int32_t>(), positions.size(1), frequencies.as<float>(),
                            frequencies.size(0)};
    require(rotation.axes > 0 && 2 * rotation.axes * rotation.pairs <= size,
            "the frequencies do not fit the head");
    const bool has_values = projected.size(1) == (heads + 2 * kv_heads) * size;
    require(has_values || projected.size(1) == (heads + kv_heads) * size,
            "the projection's width does not match the heads");
    const HeadInputs inputs{projected.as<float>(),
                            has_values,
                            query_weight.as<float>(),
                            call.input(2, {size}).as<float>(),
                            epsilon,
                            normed};
    split_heads(call.machine, inputs, rows, {heads, kv_heads, size}, rotation,
                call.output<float>(0, {rows, heads, size}),
                call.output<float>(1, {rows, kv_heads, size}),
                call.output<float>(2, {rows, kv_heads, size}));
  };
}

Compute create_split_heads(const Attributes& attributes) {
  return split_heads_with(attributes, Normed::kAll);
}

Compute create_turn_heads(const Attributes& attributes) {
  const bool normed = attributes.integer("normed");
  return split_heads_with(attributes, normed ? Normed::kQueriesAndKeys : Normed::kNone);
}

// The runtime binds a cache's input and output to one buffer; any other caller gets a copy.
template <typename T>
T* updated(const Call& call, size_t output, const Tensor& cache) {
  T* data = call.output<T>(output, cache.shape);
  const size_t count = cache.shape[0] * cache.shape[1] * cache.shape[2] * cache.shape[3];
  if (data != cache.data) std::copy_n(cache.as<T>(), count, data);
  return data;
}

template <typename T>
std::pair<Tensor, Tensor> cache_inputs(const Call& call, size_t first, const HeadShape& shape) {
  require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0,
          "the query heads must be a multiple of the key heads");
  const int stored = shape.size + Pages<T>::kScaleBytes;
  const Tensor keys = call.input(first, {kAnySize, shape.kv_heads, stored, kPage});
  return {keys, call.input(first + 1, {keys.size(0), shape.kv_heads, kPage, stored})};
}

template <typename T>
Compute create_attention(const Attributes&) {
  return [](const Call& call) {
    const Tensor queries = call.input(0, {kAnySize, kAnySize, kAnySize});
    const int count = queries.size(0);
    const Tensor keys = call.input(1, {count, kAnySize, queries.size(2)});
    const HeadShape shape{queries.size(1), keys.size(1), queries.size(2)};
    const auto [key_cache, value_cache] = cache_inputs<T>(call, 3, shape);
    const Tensor table = call.input(5, {kAnySize, kAnySize});
    const AttentionRows rows{.count = count,
                             .queries = queries.as<float>(),
                             .keys = keys.as<float>(),
                             .values = call.input(2, keys.shape).as<float>(),
                             .positions = call.input(6, {count}).as<int32_t>(),
                             .sequences = call.input(7, {count}).as<int32_t>(),
                             .writes = call.input(8, {count}).as<int32_t>(),
                             .visible = call.input(9, {count, 4}).as<Visible>()};
    const PagedCache<T> cache{updated<T>(call, 1, key_cache),
                              updated<T>(call, 2, value_cache),
                              key_cache.size(0),
                              table.as<int32_t>(),
                              table.size(0),
                              table.size(1)};
    attend(call.machine, rows, shape, cache,
           call.output<float>(0, {count, shape.heads * shape.size}));
  };
}

// Reads another model's cache. Having no cache among its outputs, it never copies one.
template <typename T>
Compute create_shared_attention(const Attributes&) {
  return [](const Call& call) {
    const Tensor queries = call.input(0, {kAnySize, kAnySize, kAnySize});
    const int count = queries.size(0);
    const int kv_heads = call.input(1, Shape(4, kAnySize)).size(1);
    const HeadShape shape{queries.size(1), kv_heads, queries.size(2)};
    const auto [keys, values] = cache_inputs<T>(call, 1, shape);
    const Tensor table = call.input(3, {count, kAnySize});
    const int32_t* ranges = call.input(4, {count, 2}).as<int32_t>();
    std::vector<int32_t> sequences(count), none(count);
    std::vector<Visible> visible(count);
    for (int row = 0; row < count; ++row) {
      sequences[row] = row;
      visible[row] = {ranges[2 * row], ranges[2 * row + 1], 0, 0};
    }
    const auto pages = [](const Tensor& cache) { return const_cast<T*>(cache.as<T>()); };
    attend<T>(call.machine,
              {count, queries.as<float>(), nullptr, nullptr, none.data(), sequences.data(),
               none.data(), visible.data()},
              shape,
              {pages(keys), pages(values), keys.size(0), table.as<int32_t>(), count, table.size(1)},
              call.output<float>(0, {count, shape.heads * shape.size}));
  };
}

template <typename T>
Operator shared_attention_operator(Type cache) {
  using enum Type;
  return {"SharedAttention",
          {kFloat, cache, cache, kInt32, kInt32},
          {kFloat},
          create_shared_attention<T>};
}

template <typename T>
Operator attention_operator(Type cache) {
  using enum Type;
  return {"MaskedAttention",
          {kFloat, kFloat, kFloat, cache, cache, kInt32, kInt32, kInt32, kInt32, kInt32},
          {kFloat, cache, cache},
          create_attention<T>};
}

}  // namespace

std::vector<Operator> attention_operators() {
  using enum Type;
  return {{"SplitHeads",
           {kFloat, kFloat, kFloat, kInt32, kFloat},
           {kFloat, kFloat, kFloat},
           create_split_heads},
          {"TurnHeads",
           {kFloat, kFloat, kFloat, kInt32, kFloat},
           {kFloat, kFloat, kFloat},
           create_turn_heads},
          attention_operator<float>(kFloat),
          attention_operator<Bf16>(kBf16),
          attention_operator<int8_t>(kInt8),
          shared_attention_operator<float>(kFloat),
          shared_attention_operator<Bf16>(kBf16),
          shared_attention_operator<int8_t>(kInt8)};
}

}  // namespace gemkiln::ort
