#include "cpu/next_token.h"

#include <numeric>
#include <optional>

#include "cpu/screen.h"

namespace gemkiln {
namespace {

// Bounds the logits that are held at once.
constexpr int kRowsAtOnce = 32;
// A larger top_k is screened by mass, like none.
constexpr int kLargestTop = 1024;

bool choose(ScreenedRow& row, float temperature, int top_k) {
  if (temperature == 0) return row.choose_for_top(1);
  if (top_k > 0 && top_k <= kLargestTop) return row.choose_for_top(top_k);
  return row.choose_for_softmax(temperature);
}

// Returns the rows that screening could not serve.
std::vector<int> screen(const Machine& machine, const float* hidden, std::span<const int> rows,
                        const Table& table, float soft_cap, const DrawSettings& settings,
                        float* logits) {
  const size_t tokens = table.tokens;
  compute_logits(machine, hidden, rows, table, Arithmetic::kInt4, logits, tokens);
  std::vector<std::optional<ScreenedRow>> screened(rows.size());
  machine.parallel(rows.size(), [&](size_t row) {
    float* own = logits + row * tokens;
    if (soft_cap > 0) machine.kernels.soft_cap(own, tokens, soft_cap);
    // First, since the likeliest tokens that a grammar allows may be unlikely among all.
    if (settings.allowed) forbid(own, tokens, settings.from(row, tokens).allowed, own);
    screened[row].emplace(machine.kernels, hidden + row * table.width, table, soft_cap, own);
    if (!choose(*screened[row], settings.temperature[row], settings.top_k[row])) {
      screened[row].reset();
    }
  });
  std::vector<ScreenedRow*> served;
  std::vector<int> left;
  for (const int row : rows)
    screened[row] ? served.push_back(&*screened[row]) : left.push_back(row);
  ScreenedRow::rescore(machine, served);
  return left;
}

void score_exactly(const Machine& machine, const float* hidden, std::span<const int> rows,
                   const Table& table, float soft_cap, float* logits) {
  const size_t width = table.width, tokens = table.tokens;
  std::vector<float> states(rows.size() * width), exact(rows.size() * tokens);
  for (size_t i = 0; i < rows.size(); ++i) {
    std::copy_n(hidden + rows[i] * width, width, &states[i * width]);
  }
  stream_logits(machine, states.data(), rows.size(), table, soft_cap, exact.data());
  for (size_t i = 0; i < rows.size(); ++i) {
    std::copy_n(&exact[i * tokens], tokens, logits + rows[i] * tokens);
  }
}

}  // namespace

void draw_screened(const Machine& machine, const float* hidden, int rows, const Table& table,
                   float soft_cap, const DrawSettings& settings, int32_t* drawn) {
  thread_local Scratch scratch;
  float* logits = scratch.take<float>(size_t(std::min(rows, kRowsAtOnce)) * table.tokens);
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int count = std::min(kRowsAtOnce, rows - first);
    const float* states = hidden + size_t(first) * table.width;
    const DrawSettings own = settings.from(first, table.tokens);
    std::vector<int> left(count);
    std::iota(left.begin(), left.end(), 0);
    if (machine.shortcuts.int4_head) {
      left = screen(machine, states, left, table, soft_cap, own, logits);
    }
    if (!left.empty()) score_exactly(machine, states, left, table, soft_cap, logits);
    draw_rows(machine, logits, count, table.tokens, own, drawn + first);
  }
}

}  // namespace gemkiln
