// Makes rows of rounded logits good enough, by scoring their likely tokens again in fp32.
#pragma once

#include <vector>

#include "cpu/logits.h"

namespace gemkiln {

// One row's soft-capped logits, from a rounded product with a bf16 table. Minus infinity stays.
//
// A choice lists the tokens to score again. It returns false if the row needs so many that a finer
// pass over the whole table is quicker.
class ScreenedRow {
 public:
  ScreenedRow(const Kernels& kernels, const float* hidden, const Table& table, float soft_cap,
              float* logits);

  // Enough for the softmax at this temperature: its entropy, its mean embedding and a draw.
  bool choose_for_softmax(float temperature);
  // Every token that could be among the `count` likeliest.
  bool choose_for_top(int count);

  // Scores the chosen tokens of all rows in one pass over the table, which spares most of the
  // reads.
  static void rescore(const Machine& machine, std::span<ScreenedRow* const> rows);

 private:
  bool probe(int count);
  bool choose(const float* values, float floor);
  void add_dots(int column, size_t first, int count);
  void cap();

  const Kernels& kernels_;
  const Table& table_;
  float soft_cap_;
  float* logits_;
  std::vector<float> placed_;
  std::vector<int32_t> tokens_;
  std::vector<float> exact_;  // for each of the tokens
  double error_ = 0;          // the root mean square of the probes' errors
};

}  // namespace gemkiln
