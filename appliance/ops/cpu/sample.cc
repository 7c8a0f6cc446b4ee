#include "cpu/sample.h"

#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/draw.h"
#include "cpu/screen.h"
#include "cpu/soft_embedding.h"

namespace gemkiln {
namespace {

// Bounds the logits that are held at once: 268 MB with a vocabulary of 262,144.
constexpr int kRowsAtOnce = 256;
// The soft embedding always keeps tokens within e^-10 of the likeliest.
constexpr float kAlwaysKept = 4.54e-5f;

// Moves the kept weights to the front of their array, unless so many are kept that it is quicker
// to multiply them all.
void keep_likely(const Kernels& kernels, const Weights& weights, float dropped_mass,
                 int most_sparse, Mixture& mixture) {
  mixture = {{}, weights.values, static_cast<float>(weights.total), false};
  if (dropped_mass >= 1 || std::isnan(weights.total)) return;
  mixture.dense = true;
  if (dropped_mass <= 0) return;
  const float spare = dropped_mass * weights.total;
  const float threshold = highest_threshold(kernels, weights, spare / weights.count, kAlwaysKept, 5,
                                            [&](Tail tail) { return tail.mass <= spare; });
  thread_local Scratch scratch;
  int32_t* tokens = scratch.take<int32_t>(weights.count);
  const int kept =
      kernels.select(weights.values, weights.count, std::min(threshold, kAlwaysKept), tokens);
  if (kept > most_sparse) return;
  mixture.dense = false;
  mixture.tokens.assign(tokens, tokens + kept);
  for (int i = 0; i < kept; ++i) weights.values[i] = weights.values[tokens[i]];
}

Weights sample_row(const Kernels& kernels, float* logits, int count, const SampleSettings& settings,
                   int row, const SampleResults& results) {
  const float peak = kernels.max(logits, count);
  const float temperature = settings.temperature[row];
  const bool greedy = settings.draw_temperature[row] == 0;
  const bool plain = settings.draw_temperature[row] == temperature && settings.top_k[row] == 0 &&
                     settings.top_p[row] >= 1;
  results.argmax[row] = results.drawn[row] = find_peak(kernels, logits, count, peak);
  if (!greedy && !plain) {
    const Shaping shaping{settings.draw_temperature[row], settings.top_k[row], settings.top_p[row]};
    results.drawn[row] = draw_shaped(kernels, logits, count, peak, shaping, settings.counters[row]);
  }
  Weights weights = exponentiate(kernels, logits, count, peak, temperature, logits);
  if (!greedy && plain) results.drawn[row] = draw(weights, settings.counters[row]);
  results.entropy[row] = weights.entropy;
  return weights;
}

// The cheapest first. A row that cannot be trusted in one goes on to the next.
std::vector<Arithmetic> arithmetics(const Machine& machine, const Table& table, bool may_round) {
  std::vector<Arithmetic> all;
  if (may_round && machine.shortcuts.int4_head && table.screen) all.push_back(Arithmetic::kInt4);
  if (may_round && machine.shortcuts.int8_head) all.push_back(Arithmetic::kInt8);
  if (may_round && machine.shortcuts.bf16_head && machine.kernels.pairs && table.width % 2 == 0) {
    all.push_back(Arithmetic::kBf16);
  }
  all.push_back(Arithmetic::kFloat);
  return all;
}

}  // namespace

void sample(const Machine& machine, const float* hidden, int rows, const Table& table,
            float soft_cap, bool allow_bf16, const SampleSettings& settings,
            const SampleResults& results) {
  // The extra cache line keeps rows from falling on the same cache sets.
  const size_t stride = round_up(table.tokens, 16) + 16;
  thread_local Scratch scratch;
  float* logits = scratch.take<float>(std::min(rows, kRowsAtOnce) * stride);
  std::vector<Mixture> mixtures(std::min(rows, kRowsAtOnce));
  const Kernels& kernels = machine.kernels;
  const bool may_round = allow_bf16 && table.bf16;
  const bool in_pairs = may_round && machine.shortcuts.bf16_embedding && kernels.pairs;
  const int most_sparse = table.tokens / (in_pairs ? 5 : 3);
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int count = std::min(kRowsAtOnce, rows - first);
    const size_t offset = size_t(first) * table.width;
    const auto finish = [&](int i) {
      const int row = first + i;
      const float dropped = settings.dropped_mass[row];
      keep_likely(kernels,
                  sample_row(kernels, logits + i * stride, table.tokens, settings, row, results),
                  machine.shortcuts.sparse_embedding || dropped >= 1 ? dropped : 0, most_sparse,
                  mixtures[i]);
    };
    std::vector<int> pending(count);
    std::iota(pending.begin(), pending.end(), 0);
    for (const Arithmetic arithmetic : arithmetics(machine, table, may_round)) {
      // A hotter draw often lands beyond the rescored tokens, where 4 bits are too coarse.
      std::vector<int> tried = pending;
      std::erase_if(tried, [&](int i) {
        return arithmetic == Arithmetic::kInt4 &&
               settings.draw_temperature[first + i] > settings.temperature[first + i];
      });
      if (tried.empty()) continue;
      compute_logits(machine, hidden + offset, tried, table, arithmetic, logits, stride);
      std::vector<std::optional<ScreenedRow>> screened(count);
      machine.parallel(tried.size(), [&](int task) {
        const size_t i = tried[task];
        if (soft_cap > 0) kernels.soft_cap(logits + i * stride, table.tokens, soft_cap);
        if (arithmetic == Arithmetic::kFloat) return finish(i);
        screened[i].emplace(kernels, hidden + offset + i * table.width, table, soft_cap,
                            logits + i * stride);
        if (!screened[i]->choose_for_softmax(settings.temperature[first + i])) screened[i].reset();
      });
      const auto is_screened = [&](int i) { return screened[i].has_value(); };
      std::erase_if(pending, is_screened);
      std::erase_if(tried, std::not_fn(is_screened));
      std::vector<ScreenedRow*> served;
      for (const int i : tried) served.push_back(&*screened[i]);
      ScreenedRow::rescore(machine, served);
      machine.parallel(tried.size(), [&](int task) { finish(tried[task]); });
    }
    mix_embeddings(machine, table, mixtures.data(), count, in_pairs,
                   results.soft_embedding + offset);
  }
}

}  // namespace gemkiln
