// The likeliest tokens are scored again first, as probes that show how large the row's errors are.
// Then more are, until errors of that size in all the rest would not matter even if they were
// aligned.
#include "cpu/screen.h"

#include <cfloat>
#include <cmath>

#include "cpu/draw.h"
#include "cpu/patches.h"

namespace gemkiln {
namespace {

constexpr int kProbes = 32;
// Half of what the entropy may lose, and a quarter of what the soft embedding may.
constexpr double kEntropyShare = 0.005, kEntropyNats = 0.00025, kWeightShare = 0.0025;
// A token this many errors below another cannot overtake it.
constexpr double kSafeErrors = 8;
// Scoring this share of the vocabulary again costs about as much as a finer pass.
constexpr int kLargestShare = 6;

// At least `probes` logits reach this, or all of them.
float probe_floor(const Kernels& kernels, const float* logits, int count, int probes) {
  const int size = divide_up(count, 8 * probes);
  std::vector<float> peaks;
  for (int at = 0; at < count; at += size) {
    const float peak = kernels.max(logits + at, std::min(size, count - at));
    if (!std::isnan(peak)) peaks.push_back(peak);
  }
  if (peaks.size() < size_t(probes)) return -INFINITY;
  std::ranges::nth_element(peaks, peaks.end() - probes);
  return *(peaks.end() - probes);
}

// The most probability that may be left with errors of `error` nats.
double allowed_mass(double error, double entropy, int tokens) {
  const double nats = std::max(kEntropyShare * entropy, kEntropyNats);
  // A mass m spread over the vocabulary moves the entropy by at most error * m * log(tokens / m).
  const double guess = std::min(1.0, nats / error / 32);
  return std::min(kWeightShare, nats / std::log(tokens / guess)) / error;
}

}  // namespace

ScreenedRow::ScreenedRow(const Kernels& kernels, const float* hidden, const Table& table,
                         float soft_cap, float* logits)
    : kernels_(kernels), table_(table), soft_cap_(soft_cap), logits_(logits), placed_(table.width) {
  for (int i = 0; i < table.width; ++i) placed_[dot_place<Bf16>(i, table.width)] = hidden[i];
}

bool ScreenedRow::choose_for_softmax(float temperature) {
  if (!probe(kProbes)) return false;
  const int count = table_.tokens;
  const double error = error_ / temperature + 1e-9;
  thread_local Scratch scratch;
  const Weights weights = exponentiate(kernels_, logits_, count, std::ranges::max(exact_),
                                       temperature, scratch.take<float>(count));
  if (!std::isfinite(error + weights.entropy)) return false;

  const float spare = allowed_mass(error, weights.entropy, count) * weights.total;
  // Independent errors move the soft embedding by error * sqrt(sum of squared weights), and the
  // likeliest token alone gives it a length of 1.
  double squares = 0;
  for (const int32_t token : tokens_) squares += std::pow(weights.values[token], 2);
  squares = std::max(squares, weights.total * weights.total / count);
  const double left = std::min<double>(spare, weights.total);
  const float ceiling =
      std::min(std::exp(-kSafeErrors * error), std::pow(kWeightShare / error, 2) * squares / left);
  // When it is so cold that weights vanish, only the logits still tell the candidates apart.
  if (ceiling < 1e-30f) return choose(logits_, std::ranges::max(exact_) - 2 * kSafeErrors * error_);
  return choose(weights.values,
                highest_threshold(kernels_, weights, std::min(spare / count, ceiling), ceiling, 5,
                                  [&](Tail tail) { return tail.mass <= spare; }));
}

bool ScreenedRow::choose_for_top(int count) {
  if (!probe(std::max(count, kProbes))) return false;
  const auto last = exact_.end() - std::min<size_t>(count, exact_.size());
  std::ranges::nth_element(exact_, last);
  return choose(logits_, *last - kSafeErrors * error_);
}

void ScreenedRow::rescore(const Machine& machine, std::span<ScreenedRow* const> rows) {
  if (rows.empty()) return;
  const Table& table = rows[0]->table_;
  TokenLists lists;
  for (const ScreenedRow* row : rows) lists.push_back(row->tokens_);
  const int length = machine.piece(table.tokens, 1, 32 * kPatchTokens, 2 * kPatchTokens);
  machine.for_ranges(table.tokens, length, [&](int begin, int end) {
    const Patches patches(lists, begin, end);
    for (int column = 0; column < table.width; column += kPatchColumns) {
      patches.walk(
          static_cast<const Bf16*>(table.data) + column, table.width,
          std::min(kPatchColumns, table.width - column),
          [&](int row, size_t first, int count) { rows[row]->add_dots(column, first, count); });
    }
  });
  machine.parallel(rows.size(), [&](int index) {
    ScreenedRow& row = *rows[index];
    row.cap();
    for (size_t i = 0; i < row.tokens_.size(); ++i) row.logits_[row.tokens_[i]] = row.exact_[i];
  });
}

// Mends at least `count` of the likeliest logits, and measures their errors.
bool ScreenedRow::probe(int count) {
  if (!choose(logits_, probe_floor(kernels_, logits_, table_.tokens, count))) return false;
  kernels_.chosen_dots(placed_.data(), static_cast<const Bf16*>(table_.data), table_.width,
                       tokens_.data(), tokens_.size(), table_.width, exact_.data());
  cap();
  double squares = 0;
  for (size_t i = 0; i < tokens_.size(); ++i) {
    // Near the cap an error shrinks, and less likely tokens would not share in that.
    const double near_cap = soft_cap_ > 0 ? exact_[i] / soft_cap_ : 0;
    squares +=
        std::pow((exact_[i] - logits_[tokens_[i]]) / std::max(1 - near_cap * near_cap, 1e-3), 2);
    logits_[tokens_[i]] = exact_[i];
  }
  error_ = std::sqrt(squares / tokens_.size());
  return std::isfinite(error_);
}

bool ScreenedRow::choose(const float* values, float floor) {
  thread_local Scratch scratch;
  int32_t* tokens = scratch.take<int32_t>(table_.tokens);
  const int count = kernels_.select(values, table_.tokens, std::max(floor, -FLT_MAX), tokens);
  if (count > std::max(8 * kProbes, table_.tokens / kLargestShare)) return false;
  tokens_.assign(tokens, tokens + count);
  exact_.assign(count, 0);
  return true;
}

void ScreenedRow::add_dots(int column, size_t first, int count) {
  kernels_.chosen_dots(&placed_[column], static_cast<const Bf16*>(table_.data) + column,
                       table_.width, &tokens_[first], count,
                       std::min(kPatchColumns, table_.width - column), &exact_[first]);
}

void ScreenedRow::cap() {
  if (soft_cap_ > 0) kernels_.soft_cap(exact_.data(), exact_.size(), soft_cap_);
}

}  // namespace gemkiln
