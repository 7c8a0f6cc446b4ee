#include <climits>
#include <cstdio>
#include <numeric>

#include "check.h"
#include "cpu/attention.h"

namespace gemkiln {
namespace {

using Ints = std::vector<int32_t>;
const Bf16 kNan = round_to<Bf16>(NAN);

// Pages are shuffled, and every slot that holds no key holds NaN.
struct Batch {
  Batch(const char* batch_name, HeadShape head_shape, const Ints& lengths, int table_width)
      : name(batch_name),
        shape(head_shape),
        height(lengths.size()),
        width(table_width),
        table(height * width),
        key_cache(table.size() * shape.kv_heads * shape.size * kPage, kNan),
        value_cache(key_cache) {
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, generator);
    const Pages<Bf16> pages{key_cache.data(), value_cache.data(), shape};
    for (int sequence = 0; sequence < height; ++sequence) {
      for (int at = 0; at < lengths[sequence]; ++at) {
        for (int head = 0; head < shape.kv_heads; ++head) {
          const std::vector<float> both = widened(normal(2 * shape.size, 1));
          pages.store(&both[0], &both[shape.size], table[sequence * width + at / kPage], head,
                      at % kPage);
        }
      }
    }
  }

  int rows() const { return sequences.size(); }

  // A row writes if it has a position. Its scores have a spread of about 3.
  void add(int sequence, int position, Visible sight, bool poisoned = false) {
    sequences.push_back(sequence);
    positions.push_back(position);
    writes.push_back(position >= 0);
    visible.push_back(sight);
    const auto extend = [&](std::vector<Bf16>& tensor, int heads, float spread) {
      for (const Bf16 value : normal(heads * shape.size, spread)) {
        tensor.push_back(poisoned ? kNan : value);
      }
    };
    extend(queries, shape.heads, 3 / std::sqrt(shape.size));
    extend(keys, shape.kv_heads, 1);
    extend(values, shape.kv_heads, 1);
  }

  void add_canvas(int sequence, int begin, int end, int length, bool poisoned = false) {
    const int first = rows();
    for (int i = 0; i < length; ++i) {
      add(sequence, -1, {begin, end, first, first + length}, poisoned);
    }
  }

  const char* name;
  HeadShape shape;
  int height, width;
  Ints table;
  std::vector<Bf16> key_cache, value_cache, queries, keys, values;
  Ints sequences, positions, writes;
  std::vector<Visible> visible;
  bool read_only = false, misaligned = false;
};

struct Due {
  std::vector<float> out, magnitudes;  // the weighted means of the values, and of their sizes
  std::vector<Bf16> key_cache, value_cache;
};

Due on_cpu(Batch b) {
  const auto run = [&] {
    const std::vector<float> queries = widened(b.queries), keys = widened(b.keys),
                             values = widened(b.values);
    std::vector<float> out(queries.size());
    attend<Bf16>(cpu(),
                 {b.rows(), queries.data(), keys.data(), values.data(), b.positions.data(),
                  b.sequences.data(), b.writes.data(), b.visible.data()},
                 b.shape,
                 {b.key_cache.data(), b.value_cache.data(), int(b.table.size()), b.table.data(),
                  b.height, b.width},
                 out.data());
    return out;
  };
  Due due{run(), {}, b.key_cache, b.value_cache};
  for (std::vector<Bf16>* tensor : {&b.values, &b.value_cache}) {
    for (Bf16& value : *tensor) value = Bf16(uint16_t(value) & 0x7FFF);
  }
  due.magnitudes = run();
  return due;
}

cuda::Attention upload(DeviceMemory& memory, const Batch& b) {
  cuda::Attention a{.rows = b.rows(),
                    .heads = b.shape.heads,
                    .kv_heads = b.shape.kv_heads,
                    .size = b.shape.size,
                    .queries = memory.upload(b.queries),
                    .key_cache = memory.upload(b.key_cache),
                    .value_cache = memory.upload(b.value_cache, b.misaligned),
                    .pages = int(b.table.size()),
                    .table = memory.upload(b.table),
                    .table_height = b.height,
                    .table_width = b.width,
                    .out = nullptr};
  Ints ranges;
  for (const Visible& sight : b.visible) {
    ranges.insert(ranges.end(), {sight.cache_begin, sight.cache_end});
    if (!b.read_only) ranges.insert(ranges.end(), {sight.batch_begin, sight.batch_end});
  }
  a.visible = memory.upload(ranges);
  if (b.read_only) return a;
  a.keys = memory.upload(b.keys);
  a.values = memory.upload(b.values);
  a.positions = memory.upload(b.positions);
  a.sequences = memory.upload(b.sequences);
  a.writes = memory.upload(b.writes);
  return a;
}

// Runs unsplit, then as planned for a large device, and then so again: a second run must give the
// same bits, although the cache is written and threads come in another order.
void compare(const cuda::Stream& stream, const Batch& b, const Due& due) {
  std::printf("attention, %s, %d/%d heads of %d:", b.name, b.shape.heads, b.shape.kv_heads,
              b.shape.size);
  DeviceMemory memory;
  cuda::Attention a = upload(memory, b);
  const auto run = [&](int multiprocessors) {
    bool split = false;
    a.out = memory.upload(std::vector(due.out.size(), round_to<Bf16>(1e30f)));
    cuda::attend(stream, a, multiprocessors, [&](size_t bytes) {
      split = true;
      return memory.unwritten<uint8_t>(bytes);
    });
    const std::vector<Bf16> out = download(a.out, due.out.size());
    expect(split == (multiprocessors > 0), "the keys were not split as planned");
    float worst = 0;
    for (size_t i = 0; i < out.size(); ++i) {
      // The weights are rounded to bf16, and then the result. The rest is for sums in fp32.
      const float bound = 1.02f * kBf16Error * (due.magnitudes[i] + std::abs(due.out[i]));
      worst = std::max(worst, excess(to_float(out[i]), due.out[i], bound));
    }
    std::printf(" %.2f", worst);
    expect(worst <= 1, "attention differs from the CPU's");
    return out;
  };
  run(0);
  expect(run(1000) == run(1000), "a second run gave other bits");
  expect(download(a.key_cache, b.key_cache.size()) == due.key_cache &&
             download(a.value_cache, b.value_cache.size()) == due.value_cache,
         "the cache differs from the CPU's");
  std::puts(" of the error bound");
}

void compare(const cuda::Stream& stream, const Batch& b) { compare(stream, b, on_cpu(b)); }

// A windowed chunk with a picture, canvases on both sides of a request that is all NaN, tokens on
// both sides of a page's edge, and a row that sees nothing.
Batch mixed(HeadShape shape) {
  Batch b("mixed rows", shape, {110, 130, 63, 64, 5, 0}, 3);
  b.table[1 * b.width] = -1;
  for (int at = 110; at < 131; ++at) b.add(0, at, {at - 50, at + 1, 0, 0});
  for (int at = 131; at < 140; ++at) b.add(0, at, {at - 50, 140, 0, 0});
  b.add_canvas(1, 70, 130, 67);
  b.add_canvas(4, 0, 5, 3, true);
  b.add_canvas(5, 0, 0, 2);
  b.add(2, 63, {0, 64, 0, 0});
  b.add(4, 5, {0, 6, 0, 0}, true);
  b.add(3, 64, {1, 65, 0, 0});
  b.add(0, -1, {0, 0, 0, 0});
  return b;
}

Batch picture(HeadShape shape, int patches) {
  Batch b("a picture", shape, {0}, 0);
  b.add_canvas(0, 0, 0, patches);
  return b;
}

Batch drafts(HeadShape shape) {
  const Ints lengths{300, 1, 128};
  Batch b("a cache that is only read", shape, lengths, 5);
  for (int row = 0; row < 3; ++row) b.add(row, -1, {lengths[row] / 2, lengths[row], 0, 0});
  b.read_only = true;
  return b;
}

// More pages than splits, and scores so far apart that their exponentials overflow.
Batch long_context(HeadShape shape) {
  Batch b("a long context", shape, {4500}, 72);
  b.add(0, 4500, {0, 4501, 0, 0});
  for (Bf16& value : b.queries) value = round_to<Bf16>(16 * to_float(value));
  return b;
}

// Neighbours in one sequence, with NaN in the slots between their ranges.
Batch gap(HeadShape shape) {
  Batch b("a gap between ranges", shape, {10}, 1);
  b.add(0, -1, {0, 10, 0, 0});
  b.add(0, 20, {20, 21, 0, 0});
  b.add(0, -1, {3, 7, 0, 0});
  b.add(0, -1, {9, 2, 3, 1});
  b.misaligned = true;
  return b;
}

// One sequence's rows, with ranges of the batch that differ in their starts and in their ends.
Batch overlapping(HeadShape shape) {
  Batch b("overlapping batch ranges", shape, {3}, 1);
  b.add(0, -1, {0, 3, 2, 68});
  for (int row = 0; row < 70; ++row) b.add(0, -1, {0, 3, 0, row + 1});
  b.add_canvas(0, 0, 3, 4);
  return b;
}

Batch canvas(HeadShape shape, int begin, int end) {
  Batch b("a whole canvas", shape, {end}, divide_up(end, kPage));
  b.add_canvas(0, begin, end, 256);
  return b;
}

// Where the CPU throws, the row must be NaN, and every other row as it was.
void check_bad_rows(const cuda::Stream& stream, HeadShape shape) {
  const std::vector<std::pair<int, Visible>> faults{
      {0, {-1, 5, 0, 0}},    {0, {0, INT_MAX, 0, 0}}, {0, {0, 65, 0, 0}},
      {0, {128, 130, 0, 0}}, {0, {0, 5, -1, 2}},      {0, {0, 5, 0, 1000}},
      {1, {0, 5, 0, 0}},     {-1, {0, 5, 0, 0}},      {0, {0, 5, 0, INT_MIN}}};
  Batch b("bad ranges", shape, {64}, 3);
  for (size_t row = 0; row < 2 * faults.size(); ++row) b.add(0, -1, {0, 64, 0, 0});
  Due due = on_cpu(b);
  b.table[1] = -1;
  b.table[2] = b.table.size();
  const int row_size = shape.heads * shape.size;
  for (size_t i = 0; i < faults.size(); ++i) {
    std::tie(b.sequences[2 * i], b.visible[2 * i]) = faults[i];
    std::fill_n(&due.out[2 * i * row_size], row_size, NAN);
    b.writes[2 * i] = 1;
    b.positions[2 * i] = Ints{-1, 64, 128, 192}[i % 4];
  }
  compare(stream, b, due);
}

// The batch's cache, rounded to 8 bits. The kernel widens codes to bf16 where the CPU has fp32,
// which moves each score by a rounding of every key.
void compare_with_codes(const cuda::Stream& stream, const Batch& b) {
  const HeadShape shape = b.shape;
  const size_t heads = b.table.size() * shape.kv_heads;
  std::vector<int8_t> keys(heads * (shape.size + sizeof(float)) * kPage, -1), values = keys;
  for (size_t head = 0; head < heads; ++head) {
    for (int slot = 0; slot < kPage; ++slot) {
      std::vector<float> key, value;
      for (int i = 0; i < shape.size; ++i) {
        key.push_back(to_float(b.key_cache[(head * shape.size + i) * kPage + slot]));
        value.push_back(to_float(b.value_cache[(head * kPage + slot) * shape.size + i]));
      }
      Pages<int8_t>{keys.data(), values.data(), shape}.store(
          key.data(), value.data(), head / shape.kv_heads, head % shape.kv_heads, slot);
    }
  }
  DeviceMemory memory;
  cuda::Attention a = upload(memory, b);
  int8_t *key_codes = memory.upload(keys), *value_codes = memory.upload(values);
  a.key_cache = reinterpret_cast<Bf16*>(key_codes);
  a.value_cache = reinterpret_cast<Bf16*>(value_codes);
  a.has_codes = true;
  a.out = memory.unwritten<Bf16>(b.queries.size());
  cuda::attend(stream, a, 48, [&](size_t bytes) { return memory.unwritten<uint8_t>(bytes); });
  std::vector<float> due(b.queries.size());
  attend<int8_t>(
      cpu(),
      {b.rows(), widened(b.queries).data(), widened(b.keys).data(), widened(b.values).data(),
       b.positions.data(), b.sequences.data(), b.writes.data(), b.visible.data()},
      shape, {keys.data(), values.data(), int(b.table.size()), b.table.data(), b.height, b.width},
      due.data());
  const std::vector<Bf16> out = download(a.out, due.size());
  float worst = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    worst =
        std::max(worst, excess(to_float(out[i]), due[i], 8 * kBf16Error * (1 + std::abs(due[i]))));
  }
  std::printf("attention, %s, 8 bits, size %d: %.2f of the error bound\n", b.name, shape.size,
              worst);
  expect(worst <= 1, "attention on an 8-bit cache differs from the CPU's");
  expect(download(key_codes, keys.size()) == keys && download(value_codes, values.size()) == values,
         "the 8-bit cache differs from the CPU's");
}

// At long context, one token's blocks must leave no more than a twentieth of a device idle.
void check_splits_fill_the_device() {
  for (const int multiprocessors : {48, 108}) {
    for (const int kv_heads : {2, 8}) {
      const int blocks = kv_heads * cuda::choose_splits(kv_heads, 2048, multiprocessors);
      expect(20 * blocks >= 19 * round_up(blocks, multiprocessors), "the last wave is part empty");
    }
  }
}

void check_shapes(const cuda::Stream& stream) {
  const auto run = [&](int size) {
    DeviceMemory memory;
    try {
      cuda::attend(stream, upload(memory, Batch("no rows", {2, 1, size}, {0}, 1)), 108, nullptr);
      return true;
    } catch (const std::invalid_argument&) {
      return false;
    }
  };
  expect(run(512) && !run(513), "heads must be taken up to a size of 512, and no further");
}

}  // namespace

void check_attention(const cuda::Stream& stream) {
  for (const HeadShape shape :
       {HeadShape{4, 2, 256}, {2, 1, 512}, {2, 2, 72}, {3, 1, 7}, {1, 1, 81}, {1, 1, 264}}) {
    compare(stream, mixed(shape));
  }
  compare(stream, picture({2, 2, 72}, 135));
  compare(stream, picture({1, 1, 80}, 128));
  for (const HeadShape shape : {HeadShape{4, 2, 256}, {16, 2, 512}, {40, 1, 300}}) {
    compare(stream, drafts(shape));
  }
  compare(stream, long_context({2, 1, 16}));
  compare(stream, gap({2, 1, 64}));
  compare(stream, overlapping({2, 1, 24}));
  check_bad_rows(stream, {2, 1, 32});
  check_shapes(stream);
  compare_with_codes(stream, mixed({2, 1, 272}));
  compare_with_codes(stream, mixed({3, 1, 7}));
  compare_with_codes(stream, drafts({4, 2, 256}));
  check_splits_fill_the_device();
}

void check_real_sizes(const cuda::Stream& stream) {
  compare(stream, canvas({16, 8, 256}, 77, 1100));
  compare(stream, canvas({16, 2, 512}, 0, 700));
  compare(stream, picture({16, 16, 72}, 630));
}

}  // namespace gemkiln
