// Times each kernel at the published models' shapes, against the bandwidth of a copy on the device.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "check.h"

namespace gemkiln {
namespace {

constexpr int kTokens = 262144, kWidth = 2816, kCanvas = 256, kRound = 5, kRepeats = 20;
// Data comes from beyond the L2 cache only if it is several times that large, so the small kernels'
// figures show the cost of a launch, and not bandwidth.
constexpr size_t kCopiedBytes = 256 << 20;

class Bench {
 public:
  explicit Bench(const cuda::Stream& stream) : stream_(stream) {
    uint8_t *from = reserve<uint8_t>(kCopiedBytes), *to = reserve<uint8_t>(kCopiedBytes);
    bandwidth_ = 2 * kCopiedBytes / seconds_of([&] { stream.copy(to, from, kCopiedBytes); }, 2);
    std::printf("speed: a copy moves %.0f GB/s\n", bandwidth_ / 1e9);
  }

  // `bytes` is what the operation must read and write.
  void time(const std::string& name, double bytes, const std::function<void()>& run) {
    const double seconds = seconds_of(run, kRepeats);
    std::printf("%-52s %9.1f us %7.0f GB/s %4.0f%%\n", name.c_str(), seconds * 1e6,
                bytes / seconds / 1e9, 100 * bytes / seconds / bandwidth_);
  }

  template <typename T>
  T* reserve(size_t count) {
    return static_cast<T*>(memory.reserve(count * sizeof(T)));
  }

  // `count` elements, which repeat `pattern`.
  template <typename T>
  T* repeated(const std::vector<T>& pattern, size_t count) {
    T* data = reserve<T>(count);
    size_t filled = std::min(count, pattern.size());
    stream_.copy(data, memory.upload(pattern), filled * sizeof(T));
    for (; filled < count; filled *= 2) {
      stream_.copy(data + filled, data, std::min(filled, count - filled) * sizeof(T));
    }
    return data;
  }

  Bf16* random(size_t count, float spread = 1) { return repeated(normal(100003, spread), count); }

  DeviceMemory memory;
  const cuda::Allocate scratch = [data = reserve<uint8_t>(kCopiedBytes)](size_t bytes) {
    expect(bytes <= kCopiedBytes, "the scratch memory is too small");
    return data;
  };

 private:
  static double seconds_of(const std::function<void()>& run, int repeats) {
    run();
    driver::cuCtxSynchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) run();
    driver::cuCtxSynchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
           repeats;
  }

  const cuda::Stream& stream_;
  double bandwidth_;
};

void time_attention(const cuda::Stream& stream, Bench& b, int kv_heads, int size, int context) {
  const int heads = 16, pages = context / cuda::kPage;
  const size_t elements = size_t(context) * kv_heads * size;
  std::vector<int32_t> table(pages);
  std::iota(table.begin(), table.end(), 0);
  // Read as codes and scales, these bytes are small numbers too.
  Bf16 *keys = b.random(elements, 0.1f), *values = b.random(elements, 0.1f);
  for (const int rows : {1, kRound, kCanvas}) {
    for (const bool has_codes : {false, true}) {
      const cuda::Attention a{.rows = rows,
                              .heads = heads,
                              .kv_heads = kv_heads,
                              .size = size,
                              .queries = b.random(rows * heads * size),
                              .keys = b.random(rows * kv_heads * size),
                              .values = b.random(rows * kv_heads * size),
                              .positions = b.repeated<int32_t>({0}, rows),
                              .sequences = b.repeated<int32_t>({0}, rows),
                              .writes = b.repeated<int32_t>({0}, rows),
                              .visible = b.repeated<int32_t>({0, context, 0, rows}, 4 * rows),
                              .key_cache = keys,
                              .value_cache = values,
                              .pages = pages,
                              .table = b.memory.upload(table),
                              .table_height = 1,
                              .table_width = pages,
                              .out = b.reserve<Bf16>(rows * heads * size),
                              .has_codes = has_codes};
      b.time("attention: size " + std::to_string(size) + ", " + std::to_string(rows) + " rows, " +
                 std::to_string(context) + " keys" + (has_codes ? ", 8 bits" : ""),
             (has_codes ? 2. : 4.) * elements,
             [&] { cuda::attend(stream, a, stream.multiprocessors(), b.scratch); });
    }
  }
}

void time_heads(const cuda::Stream& stream, Bench& b) {
  const size_t logits = size_t(kCanvas) * kTokens;
  const float* temperature = b.repeated<float>({0.6f}, kCanvas);
  const uint64_t* counters = b.repeated<uint64_t>({1, 1 << 20}, kCanvas);
  const cuda::Shaping all{temperature, b.repeated<int32_t>({0}, kCanvas),
                          b.repeated<float>({1}, kCanvas), counters};
  int32_t* ids = b.reserve<int32_t>(2 * kCanvas);
  const cuda::Sample s{kCanvas,
                       kTokens,
                       b.random(logits, 4),
                       30,
                       temperature,
                       all,
                       ids,
                       ids + kCanvas,
                       b.reserve<float>(kCanvas),
                       b.reserve<Bf16>(logits)};
  b.time("Sample: a canvas", 6. * logits, [&] { cuda::sample(stream, s); });
  const cuda::SoftEmbedding soft{kCanvas,
                                 kTokens,
                                 kWidth,
                                 s.probabilities,
                                 b.random(size_t(kTokens) * kWidth),
                                 0x1p-10f,
                                 b.reserve<Bf16>(kCanvas * kWidth)};
  b.time("SoftEmbedding: a canvas, against the whole table", 2. * kTokens * kWidth,
         [&] { cuda::embed_softly(stream, soft, b.scratch); });
  const cuda::Shaping cut{temperature, b.repeated<int32_t>({64}, kRound),
                          b.repeated<float>({0.95f}, kRound), counters};
  const float* wide = b.repeated(widened(normal(100003, 4)), kRound * kTokens);
  b.time("Draw: a round", 4. * kRound * kTokens,
         [&] { cuda::draw(stream, {kRound, kTokens, wide, cut, nullptr, ids}); });
}

void time_rows(const cuda::Stream& stream, Bench& b, int rows) {
  const std::string shape = ": " + std::to_string(rows) + " rows";
  const int room = rows * 16 * 256;
  const Bf16 *x = b.random(room), *y = b.random(room);
  Bf16* out = b.reserve<Bf16>(3 * room);
  int32_t* ints = b.repeated<int32_t>({0}, rows * 8);
  const cuda::AddNorm n{rows, kWidth, x, y, x, y, x, ints, 1, 1, 1e-6f, out, out + room};
  b.time("AddNorm" + shape, 8. * rows * kWidth, [&] { cuda::add_norm(stream, n); });
  const cuda::NormHeads h{
      rows, 16, 8,    256, 128, {x, y, out}, {y, x, out + room}, {x, nullptr, out + 2 * room},
      x,    y,  1e-6f};
  b.time("NormHeads" + shape, 8. * room, [&] { cuda::norm_heads(stream, h); });
  const cuda::GatedGelu g{size_t(rows) * 2112, x, y, out};
  b.time("GatedGelu" + shape, 6. * g.count, [&] { cuda::gated_gelu(stream, g); });
  const cuda::Route r{rows,  128, 8,   b.memory.upload(widened(normal(rows * 128, 1))),
                      -1e4f, out, ints};
  b.time("Route" + shape, 6. * rows * 128, [&] { cuda::route(stream, r); });
}

// One layer of Qwen3.5-27B, which replays `kept` rows of the round before.
void time_delta_net(const cuda::Stream& stream, Bench& b, int kept, int rows) {
  DeltaNet net = delta_net_of({16, 48, 128, 128, 4}, rows, 1, 2);
  const size_t state = size_t(net.value_heads) * net.key_size * net.value_size;
  const std::vector<float> pattern = widened(normal(100003, 1));
  net.mixed = net.decays = net.strengths = net.gates = net.filter = net.log_rates = net.biases =
      net.weight = b.repeated(pattern, size_t(std::max(rows, net.taps)) * net.channels);
  net.passages = b.memory.upload(std::vector<Passage>{{0, kept, 1, std::min(rows, 8), 0, rows}});
  net.states = b.repeated(pattern, 2 * state);
  net.logs = b.repeated(pattern, size_t(2) * net.log_lines * net.line_width());
  net.out = b.reserve<float>(size_t(rows) * net.value_heads * net.value_size);
  b.time("DeltaNet: " + std::to_string(rows) + " rows after " + std::to_string(kept) + " replayed",
         8. * state + 4. * (kept + rows) * net.line_width(), [&] { cuda::delta_net(stream, net); });
}

}  // namespace

void time_kernels(const cuda::Stream& stream) {
  Bench bench(stream);
  time_attention(stream, bench, 8, 256, 1024);
  time_attention(stream, bench, 2, 512, 1024);
  time_attention(stream, bench, 2, 512, 131072);
  time_heads(stream, bench);
  for (const int rows : {kRound, kCanvas}) time_rows(stream, bench, rows);
  time_delta_net(stream, bench, 1, 1);
  time_delta_net(stream, bench, 8, 8);
  time_delta_net(stream, bench, 0, 512);
}

}  // namespace gemkiln
