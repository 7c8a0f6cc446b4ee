// What Gated DeltaNet takes, on the CPU and on CUDA. docs/families.md explains its pages.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gemkiln {

// Added to the squared length of a query or key before it is normalised.
inline constexpr float kLengthEpsilon = 1e-6f;

// One sequence's part of a batch. Its steps are the `kept` rows of the source's log, and then its
// own rows. The target gets the last `logged` steps as its log, and the state from before them.
struct Passage {
  int32_t source;  // negative at the start of a sequence
  int32_t kept;
  int32_t target;
  int32_t logged;
  int32_t first_row;
  int32_t rows;  // with none, nothing is read or written
};

// A page of `logs` has `taps - 1` lines for the convolution to look back on, and then the logged
// steps. A line is a row of `mixed`, of `decays` and of `strengths`.
struct DeltaNet {
  int rows, sequences, pages;
  int key_heads, value_heads, key_size, value_size;
  int channels, taps, log_lines;
  float epsilon;
  const float* mixed;      // [rows][channels]: queries, keys and values before the convolution
  const float* decays;     // [rows][value_heads]
  const float* strengths;  // [rows][value_heads]
  const float* gates;      // [rows][value_heads][value_size]
  const float* filter;     // [channels][taps]
  const float* log_rates;  // [value_heads]
  const float* biases;     // [value_heads]
  const float* weight;     // [value_size]
  const Passage* passages;
  float* states;  // [pages][value_heads][key_size][value_size]
  float* logs;    // [pages][log_lines][channels + 2 * value_heads]
  float* out;     // like `gates`

  constexpr int line_width() const { return channels + 2 * value_heads; }

  constexpr bool fits(const Passage& p) const {
    const int most = log_lines - (taps - 1);
    return p.source < pages && p.target >= 0 && p.target < pages && p.target != p.source &&
           p.first_row >= 0 && p.rows > 0 && p.rows <= rows - p.first_row && p.kept >= 0 &&
           p.kept <= (p.source < 0 ? 0 : most) && p.logged >= 0 && p.logged <= most &&
           p.logged <= p.kept + p.rows;
  }
};

}  // namespace gemkiln
