// Walks the embedding table in patches that stay in the cache while each row takes its tokens.
#pragma once

#include <span>
#include <vector>

#include "cpu/machine.h"

namespace gemkiln {

inline constexpr int kPatchTokens = 384, kPatchColumns = 512;

// Each row's tokens, in rising order.
using TokenLists = std::vector<std::span<const int32_t>>;

class Patches {
 public:
  // Of the tokens in [begin, end).
  Patches(const TokenLists& lists, int begin, int end)
      : lists_(lists), begin_(begin), end_(end), used_(end - begin) {
    for (const std::span<const int32_t> tokens : lists) {
      auto token = std::ranges::lower_bound(tokens, begin);
      starts_.push_back(token - tokens.begin());
      for (; token != tokens.end() && *token < end; ++token) used_[*token - begin] = 1;
    }
  }

  // Calls take(row, first, count) for runs of each row's list, in order. `table` points at the
  // first of the `columns` that `take` will read.
  template <typename T, typename Take>
  void walk(const T* table, size_t width, int columns, const Take& take) const {
    std::vector<size_t> cursors = starts_;
    const int rows = lists_.size();
    for (int patch = begin_; patch < end_; patch += kPatchTokens) {
      const int patch_end = std::min(end_, patch + kPatchTokens);
      for (int row = 0, ahead = patch_end; row < rows; ++row) {
        // Each row fetches its share of the next patch.
        for (; ahead < std::min(end_, patch_end + kPatchTokens * (row + 1) / rows); ++ahead) {
          if (!used_[ahead - begin_]) continue;
          const T* next = table + ahead * width;
          for (int at = 0; at < columns; at += 64 / sizeof(T)) __builtin_prefetch(next + at, 0, 2);
        }
        const std::span<const int32_t> tokens = lists_[row];
        const size_t first = cursors[row];
        size_t last = first;
        while (last < tokens.size() && tokens[last] < patch_end) ++last;
        if (last > first) take(row, first, last - first);
        cursors[row] = last;
      }
    }
  }

 private:
  const TokenLists& lists_;
  const int begin_, end_;
  std::vector<size_t> starts_;
  std::vector<uint8_t> used_;
};

}  // namespace gemkiln
