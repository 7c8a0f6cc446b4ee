// The likeliest tokens are scored again first, which shows how large the row's errors are. Then
// more are, until errors of that size in all the rest would not matter even if they were aligned.
#include "cpu/screen.h"

#include <cmath>
#include <vector>

#include "cpu/draw.h"

namespace gemkiln {
namespace {

constexpr int kProbes = 32;
// Half of what the entropy may lose, and a quarter of what the soft embedding may.
constexpr double kEntropyShare = 0.005, kEntropyNats = 0.00025, kWeightShare = 0.0025;
// A token this many errors from the top cannot be the argmax.
constexpr double kArgmaxErrors = 8;

class Scorer {
 public:
  Scorer(const Kernels& kernels, const float* hidden, const Table& table, float soft_cap)
      : kernels_(kernels), table_(table), soft_cap_(soft_cap), placed_(table.width) {
    for (int i = 0; i < table.width; ++i) placed_[dot_place<Bf16>(i, table.width)] = hidden[i];
  }

  // Mends the listed logits, and returns the root mean square of their errors.
  double mend(const int32_t* tokens, int count, float* logits) const {
    std::vector<float> exact(count);
    kernels_.chosen_dots(placed_.data(), static_cast<const Bf16*>(table_.data), tokens, count,
                         table_.width, exact.data());
    if (soft_cap_ > 0) kernels_.soft_cap(exact.data(), count, soft_cap_);
    double squares = 0;
    for (int i = 0; i < count; ++i) {
      // Near the cap an error shrinks, and less likely tokens would not share in that.
      const double near_cap = soft_cap_ > 0 ? exact[i] / soft_cap_ : 0;
      const double error = (exact[i] - logits[tokens[i]]) / std::max(1 - near_cap * near_cap, 1e-3);
      squares += error * error;
      logits[tokens[i]] = exact[i];
    }
    return std::sqrt(squares / count);
  }

 private:
  const Kernels& kernels_;
  const Table& table_;
  float soft_cap_;
  std::vector<float> placed_;
};

// At least kProbes logits reach this, or all of them.
float probe_floor(const Kernels& kernels, const float* logits, int count) {
  const int size = divide_up(count, 8 * kProbes);
  std::vector<float> peaks;
  for (int at = 0; at < count; at += size) {
    const float peak = kernels.max(logits + at, std::min(size, count - at));
    if (!std::isnan(peak)) peaks.push_back(peak);
  }
  if (peaks.size() < kProbes) return -INFINITY;
  std::ranges::nth_element(peaks, peaks.end() - kProbes);
  return *(peaks.end() - kProbes);
}

// The most probability that may be left with errors of `error` nats.
double allowed_mass(double error, double entropy, int tokens) {
  const double nats = std::max(kEntropyShare * entropy, kEntropyNats);
  // A mass m spread over the vocabulary moves the entropy by at most error * m * log(tokens / m).
  const double guess = std::min(1.0, nats / error / 32);
  return std::min(kWeightShare, nats / std::log(tokens / guess)) / error;
}

}  // namespace

bool rescore(const Kernels& kernels, const float* hidden, const Table& table, float soft_cap,
             float temperature, float* logits) {
  // A row of the table fetched for one dot product costs about as much as 32 in a full pass.
  const int count = table.tokens, most = std::max(8 * kProbes, count / 32);
  thread_local Scratch token_scratch, weight_scratch;
  int32_t* tokens = token_scratch.take<int32_t>(count);
  const Scorer scorer(kernels, hidden, table, soft_cap);
  const float probed = probe_floor(kernels, logits, count);
  const int probes = kernels.select(logits, count, probed, tokens);
  if (probes > most) return false;
  const double error = scorer.mend(tokens, probes, logits) / temperature + 1e-9;
  float peak = -INFINITY;
  for (int i = 0; i < probes; ++i) peak = std::max(peak, logits[tokens[i]]);
  const Weights weights =
      exponentiate(kernels, logits, count, peak, temperature, weight_scratch.take<float>(count));
  if (!std::isfinite(error + weights.entropy)) return false;

  const float spare = allowed_mass(error, weights.entropy, count) * weights.total;
  // Independent errors move the soft embedding by error * sqrt(sum of squared weights), and the
  // likeliest token alone gives it a length of 1.
  double squares = 0;
  for (int i = 0; i < probes; ++i) squares += std::pow(weights.values[tokens[i]], 2);
  squares = std::max(squares, weights.total * weights.total / count);
  const double left = std::min<double>(spare, weights.total);
  const float ceiling = std::min(std::exp(-kArgmaxErrors * error),
                                 std::pow(kWeightShare / error, 2) * squares / left);
  const float floor = highest_threshold(kernels, weights, std::min(spare / count, ceiling), ceiling,
                                        5, [&](Tail tail) { return tail.mass <= spare; });
  const int needed = kernels.select(weights.values, count, floor, tokens);
  if (needed > most) return false;
  if (needed > 0) scorer.mend(tokens, needed, logits);
  return true;
}

}  // namespace gemkiln
