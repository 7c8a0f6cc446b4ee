// Attention's online softmax in 16-bit integers, for queries that all see the same keys.
#pragma once

#include <utility>

#include "cpu/accumulators.h"

namespace gemkiln {

// Each task rounds the keys and values again, so it takes as many queries as the cache holds.
constexpr int word_queries_per_task(int size) { return std::max(1, 2048 / size) * kStrip; }

class WordAccumulator {
 public:
  WordAccumulator(const Kernels& kernels, const Queries& queries)
      : kernels_(*kernels.words), own_(queries), size_(queries.shape.size) {
    const int strips = divide_up(own_.count, kStrip), pairs = divide_up(size_, 2);
    const int stride = round_up(size_, kPairLanes);
    thread_local Scratch word_scratch, float_scratch;
    int32_t* words = word_scratch.take<int32_t>((strips + 1) * pairs * kStrip + kPage / 2 * stride);
    float* floats = float_scratch.take<float>(strips * (size_ + 3) * kStrip + kPage + stride);
    const auto cut = [](auto*& from, int count) { return std::exchange(from, from + count); };
    keys_ = {cut(words, pairs * kPage), kPage, cut(floats, kPage)};
    values_ = {cut(words, kPage / 2 * stride), stride, cut(floats, stride)};
    for (int first = 0; first < own_.count; first += kStrip) {
      const WordStrip& strip =
          strips_.emplace_back(WordStrip{{cut(words, pairs * kStrip), kStrip, cut(floats, kStrip)},
                                         cut(floats, kStrip),
                                         cut(floats, kStrip),
                                         cut(floats, size_ * kStrip)});
      start(strip, first);
    }
  }

  void add(const Tile<Bf16>& tile, int index, Span all, Span(const Visible&)) {
    const Span used = all.within_page(index);
    const int count = used.end - used.begin;
    kernels_.quantize_bf16(tile.keys + used.begin, kPage, size_, count, kKeyLength, keys_);
    kernels_.quantize_bf16(tile.values + used.begin * size_, size_, count, size_, kValueLength,
                           values_);
    for (const WordStrip& strip : strips_) kernels_.attend(keys_, values_, count, size_, strip);
  }

  void finish(float* out) const {
    for (int q = 0; q < own_.count; ++q) {
      const WordStrip& strip = strips_[q / kStrip];
      const float *sums = strip.sums + q % kStrip, inverse = 1 / strip.totals[q % kStrip];
      float* mixed = out + own_.offset(q);
      fetch(out, q + kAhead);
      for (int i = 0; i < size_; ++i) mixed[i] = sums[i * kStrip] * inverse;
    }
  }

 private:
  // Euclidean lengths of the codes. No dot product can then pass 2^31: a query is as long as a key,
  // and a tile's weights are at most 8 * 2^15 long.
  static constexpr float kKeyLength = 32700, kValueLength = 8150;

  static constexpr int kAhead = 8;

  // A head's rows lie too far apart for the processor to foresee.
  void fetch(const float* rows, int q) const {
    const float* row = rows + own_.offset(std::min(q, own_.count - 1));
    for (int i = 0; i < size_ + 15; i += 16) __builtin_prefetch(row + i, 0, 2);
  }

  void start(const WordStrip& strip, int first) const {
    float* columns = strip.sums;  // not yet in use
    std::fill_n(columns, size_ * kStrip, 0.0f);
    for (int q = first; q < std::min(own_.count, first + kStrip); ++q) {
      fetch(own_.rows.queries, q + kAhead);
      const float* query = own_.rows.queries + own_.offset(q);
      for (int i = 0; i < size_; ++i) columns[i * kStrip + q - first] = query[i];
    }
    kernels_.quantize_f32(columns, kStrip, size_, kStrip, kKeyLength, strip.queries);
    std::fill_n(strip.sums, size_ * kStrip, 0.0f);
    std::fill_n(strip.peaks, kStrip, -INFINITY);
    std::fill_n(strip.totals, kStrip, 0.0f);
  }

  const WordKernels& kernels_;
  const Queries own_;
  const int size_;
  WordMatrix keys_, values_;
  std::vector<WordStrip> strips_;
};

}  // namespace gemkiln
