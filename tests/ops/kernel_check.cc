// Runs every operation with each instruction set that this processor has, against the scalar twin.
// It needs no ONNX Runtime, so it also runs under an emulator and under the sanitizers.
#include <array>
#include <climits>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/attention.h"
#include "cpu/draw.h"
#include "cpu/experts.h"
#include "cpu/next_token.h"
#include "cpu/sample.h"
#include "simd/bf16.h"
#include "simd/dispatch.h"

namespace gemkiln {
namespace {

using Floats = std::vector<float>;
std::mt19937 generator;

template <typename T = float>
std::vector<T> normal(size_t count, float spread = 1) {
  std::normal_distribution<float> distribution(0, spread);
  std::vector<T> values(count);
  for (T& value : values) value = round_to<T>(distribution(generator));
  return values;
}

template <int Bits>
std::vector<WeightBlock<Bits>> random_blocks(size_t count) {
  std::vector<WeightBlock<Bits>> blocks(count);
  for (WeightBlock<Bits>& block : blocks) {
    for (auto& group : block.codes) {
      for (uint8_t& code : group) code = 1 + generator() % 255;
    }
    std::ranges::copy(normal<Bf16>(kPanel, 0.2f / block.kZero), block.scales);
  }
  return blocks;
}

template <Format form>
auto random_weights(size_t blocks) {
  if constexpr (form == Format::kInt4) return random_blocks<4>(blocks);
  if constexpr (form == Format::kInt8) return random_blocks<8>(blocks);
  if constexpr (form == Format::kBf16) return normal<Bf16>(blocks * kBlock * kPanel, 0.1f);
  if constexpr (form == Format::kFloat) return normal(blocks * kBlock * kPanel, 0.1f);
}

template <Format form>
Floats check_linear(const Machine& machine) {
  constexpr int kWidth = 75, kColumns = 45;
  const auto weights = random_weights<form>(2 * 3);
  Floats all;
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 131}) {
    Floats out(rows * kColumns);
    linear(machine, normal(rows * kWidth).data(), rows, kWidth, {weights.data(), form, 2, 3},
           kColumns, out.data());
    all.insert(all.end(), out.begin(), out.end());
  }
  return all;
}

template <Format form>
Floats check_experts(const Machine& machine) {
  constexpr int kRows = 37, kWidth = 75, kExperts = 5, kTop = 2;
  const auto gate_up = random_weights<form>(kExperts * 4 * 3);
  const auto down = random_weights<form>(kExperts * 3 * 2);
  const Floats x = normal(kRows * kWidth), logits = normal(kRows * kExperts), scales(kExperts, 1);
  Floats out(x.size());
  mix_experts(machine, x.data(), kRows, kWidth,
              {{gate_up.data(), form, 4, 3}, {down.data(), form, 3, 2}, kExperts},
              route(machine, logits.data(), scales.data(), kRows, kExperts, kTop), kTop,
              out.data());
  return out;
}

// A windowed chunk of 70 rows, and then a canvas of 70.
template <typename T>
Floats check_attention(const Machine& machine) {
  constexpr int kRows = 140, kSize = 42;
  constexpr HeadShape kShape{4, 2, kSize};
  std::vector<int32_t> positions(kRows), sequences(kRows), writes(kRows), table{1, 0};
  std::vector<Visible> visible(kRows);
  for (int row = 0; row < kRows; ++row) {
    positions[row] = row;
    writes[row] = row < 70;
    visible[row] =
        row < 70 ? Visible{std::max(0, row - 20), row + 1, 0, 0} : Visible{50, 70, 70, kRows};
  }
  const Floats projected = normal(kRows * 8 * kSize), weight = normal(kSize, 0.5f),
               frequencies = normal(9);
  Floats queries(kRows * 4 * kSize), keys(kRows * 2 * kSize), values(keys.size()),
      out(queries.size());
  split_heads(machine, {projected.data(), true, weight.data(), weight.data(), 1e-6f}, kRows, kShape,
              {positions.data(), 1, frequencies.data(), 9}, queries.data(), keys.data(),
              values.data());
  std::vector<T> key_pages(2 * 2 * kSize * kPage), value_pages(key_pages.size());
  attend<T>(machine,
            {kRows, queries.data(), keys.data(), values.data(), positions.data(), sequences.data(),
             writes.data(), visible.data()},
            kShape, {key_pages.data(), value_pages.data(), 2, table.data(), 1, 2}, out.data());
  return out;
}

template <typename T, int Spread = 1>
Floats check_sample(const Machine& machine) {
  constexpr int kRows = 35, kTokens = 1100, kWidth = 150;
  const std::vector<T> table = normal<T>(kTokens * kWidth, 0.3f);
  Floats hidden, temperature(kRows, 0.8f), top_p(kRows, 1), dropped(kRows, 1e-3f);
  for (const Bf16 value : normal<Bf16>(kRows * kWidth, Spread)) hidden.push_back(to_float(value));
  std::vector<int32_t> top_k(kRows), argmax(kRows), drawn(kRows);
  std::vector<uint64_t> counters(kRows);
  for (int row = 0; row < kRows; ++row) {
    counters[row] = row << 16;
    if (row % 2) top_k[row] = 20, top_p[row] = 0.9f;
  }
  Floats out(kRows * (1 + kWidth));
  sample(machine, hidden.data(), kRows, {table.data(), sizeof(T) == 2, kTokens, kWidth}, 30, true,
         {temperature.data(), temperature.data(), top_k.data(), top_p.data(), counters.data(),
          dropped.data()},
         {argmax.data(), drawn.data(), out.data(), out.data() + kRows});
  out.insert(out.end(), argmax.begin(), argmax.end());
  out.insert(out.end(), drawn.begin(), drawn.end());
  return out;
}

template <typename T>
Floats check_next_token(const Machine& machine) {
  constexpr int kTokens = 601, kWidth = 75;
  const std::vector<T> table = normal<T>(kTokens * kWidth, 0.3f);
  Floats all;
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 11}) {
    Floats logits(rows * kTokens);
    stream_logits(machine, normal(rows * kWidth).data(), rows,
                  {table.data(), sizeof(T) == 2, kTokens, kWidth}, 30, logits.data());
    const Floats temperature(rows, 0.8f), top_p(rows, 0.9f);
    const std::vector<int32_t> top_k(rows, 20), allowed(rows * divide_up(kTokens, 32), -0x5A5A5A5A);
    const std::vector<uint64_t> counters(rows, 1 << 16);
    std::vector<int32_t> drawn(rows);
    draw_rows(machine, logits.data(), rows, kTokens,
              {temperature.data(), top_k.data(), top_p.data(), counters.data(), allowed.data()},
              drawn.data());
    all.insert(all.end(), logits.begin(), logits.end());
    all.insert(all.end(), drawn.begin(), drawn.end());
  }
  return all;
}

// The table is its screen's own values, in bf16.
Floats check_screened_draw(const Machine& machine) {
  constexpr int kRows = 35, kTokens = 2001, kWidth = 75, kBlocks = divide_up(kWidth, kBlock);
  const auto screen = random_blocks<4>(divide_up(kTokens, kPanel) * kBlocks);
  std::vector<Bf16> table(kTokens * kWidth);
  for (int token = 0; token < kTokens; ++token) {
    for (int i = 0, column = token % kPanel; i < kWidth; ++i) {
      const WeightBlock<4>& block = screen[token / kPanel * kBlocks + i / kBlock];
      const int code = block.codes[i % kBlock / 4][column % 16 * 4 + i % 4] >> column / 16 * 4 & 15;
      table[token * kWidth + i] = round_to<Bf16>((code - 8) * to_float(block.scales[column]));
    }
  }
  const Floats temperature(kRows, 0.8f), top_p(kRows, 0.9f);
  std::vector<int32_t> top_k(kRows), drawn(kRows);
  for (int row = 0; row < kRows; row += 2) top_k[row] = 20;
  const std::vector<int32_t> allowed(kRows * divide_up(kTokens, 32), -0x5A5A5A5A);
  const std::vector<uint64_t> counters(kRows, 1 << 16);
  draw_screened(machine, normal(kRows * kWidth, 3).data(), kRows,
                {table.data(), true, kTokens, kWidth, screen.data()}, 30,
                {temperature.data(), top_k.data(), top_p.data(), counters.data(), allowed.data()},
                drawn.data());
  return {drawn.begin(), drawn.end()};
}

// The sizes take whole groups of vectors, single ones and a part of one, at every width.
Floats check_delta_step(const Machine& machine) {
  constexpr int kKeys = 10;
  Floats all;
  for (const int size : {7, 87, 128}) {
    Floats state = normal(kKeys * size), read(size);
    const Floats query = normal(kKeys), key = normal(kKeys, 0.3f), value = normal(size);
    machine.kernels.delta_step({query.data(), key.data(), value.data(), 0.9f, 0.6f, kKeys, size},
                               state.data(), read.data());
    all.insert(all.end(), state.begin(), state.end());
    all.insert(all.end(), read.begin(), read.end());
  }
  return all;
}

struct Check {
  const char* name;
  Floats (*run)(const Machine&);
  // Wider where a value in between is rounded to int8 or bf16, and may round either way.
  float tolerance;
  Shortcuts shortcuts = {};
};

constexpr Check kChecks[] = {
    {"linear int4", check_linear<Format::kInt4>, 1e-5f},
    {"linear int8", check_linear<Format::kInt8>, 1e-5f},
    {"linear bf16", check_linear<Format::kBf16>, 1e-5f},
    {"linear fp32", check_linear<Format::kFloat>, 1e-5f},
    {"experts int4", check_experts<Format::kInt4>, 1e-2f},
    {"experts fp32", check_experts<Format::kFloat>, 1e-5f},
    {"delta step", check_delta_step, 1e-5f},
    {"attention bf16", check_attention<Bf16>, 1e-2f},
    {"attention fp32", check_attention<float>, 1e-5f},
    {"sample bf16", check_sample<Bf16>, 1e-4f},
    {"sample, screened",
     check_sample<Bf16, 2>,
     1e-3f,
     {.int8_head = true, .sparse_embedding = true}},
    {"sample, in pairs", check_sample<Bf16>, 2e-3f, {.bf16_head = true, .bf16_embedding = true}},
    {"attention, in words", check_attention<Bf16>, 1e-2f, {.int16_canvas = true}},
    {"screened draw", check_screened_draw, 0, {.int4_head = true}},
    {"sample fp32", check_sample<float>, 1e-4f},
    {"next token bf16", check_next_token<Bf16>, 1e-4f},
    {"next token fp32", check_next_token<float>, 1e-4f},
};

// For many threads the work is cut finer, and its tasks are run backwards.
Floats run(const Check& check, const Kernels& kernels, int threads = 1) {
  generator.seed(1);
  const auto parallel = [&](int count, const Task& task) {
    for (int index = 0; index < count; ++index) task(threads > 1 ? count - 1 - index : index);
  };
  return check.run({kernels, parallel, check.shortcuts, threads});
}

// The fewest tasks in any stage of a layer's products at the published sizes. None is run.
int fewest_tasks(int threads) {
  constexpr int kRows = 256, kWidth = 2816, kPanels = kWidth / kPanel;
  int fewest = INT_MAX;
  const Kernels kernels = scalar_kernels();
  const Machine machine{
      kernels, [&](int count, const Task&) { fewest = std::min(fewest, count); }, {}, threads};
  const Floats x(kRows * kWidth, 1);
  linear(machine, x.data(), kRows, kWidth, {nullptr, Format::kBf16, 4, kPanels}, 128, nullptr);
  for (const auto [experts, top_k, blocks] : {std::array{1, 1, 66}, std::array{128, 8, 22}}) {
    std::vector<Choice> choices(kRows * top_k);
    for (size_t i = 0; i < choices.size(); ++i) choices[i] = {int(i % experts), 1};
    const Matrix gate_up{nullptr, Format::kInt4, 2 * blocks, kPanels},
        down{nullptr, Format::kInt4, kPanels, blocks};
    mix_experts(machine, x.data(), kRows, kWidth, {gate_up, down, experts}, choices, top_k,
                nullptr);
  }
  return fewest;
}

}  // namespace
}  // namespace gemkiln

int main() {
  using namespace gemkiln;
  int failures = 0;
  if (fewest_tasks(64) < 2 * 64) {
    std::fprintf(stderr, "a stage has %d tasks for 64 threads\n", fewest_tasks(64));
    ++failures;
  }
  std::vector<Floats> due;
  for (const Check& check : kChecks) due.push_back(run(check, scalar_kernels()));
  for (const Kernels& kernels : supported_kernels()) {
    const bool twin = &kernels == &supported_kernels().back();
    for (const Check& check : kChecks) {
      // The twin is held against itself, so for it only the cut into tasks can differ.
      const Floats &expected = due[&check - kChecks], actual = run(check, kernels, 64);
      const bool fastest = &kernels == &supported_kernels().front();
      if (twin ? actual != expected : fastest && actual != run(check, kernels)) {
        std::fprintf(stderr, "%s, %s: the thread count matters\n", kernels.name, check.name);
        ++failures;
      }
      for (size_t i = 0; i < expected.size(); ++i) {
        if (std::abs(actual[i] - expected[i]) <= check.tolerance) continue;
        std::fprintf(stderr, "%s, %s, element %zu: %g where %g is due\n", kernels.name, check.name,
                     i, actual[i], expected[i]);
        ++failures;
        break;
      }
    }
    std::puts(kernels.name);
  }
  return failures != 0;
}
