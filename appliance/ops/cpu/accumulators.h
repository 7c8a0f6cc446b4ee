// Attention's online softmax over tiles of keys, in fp32.
//
// A key that a query does not see adds an exact zero, so its result is the same in any company.
#pragma once

#include <climits>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/attention.h"

namespace gemkiln {

inline constexpr int kQueriesPerTask = 64;

struct Span {
  int begin = INT_MAX, end = 0;

  bool empty() const { return begin >= end; }
  void cover(Span other) {
    if (!other.empty()) *this = {std::min(begin, other.begin), std::max(end, other.end)};
  }
  Span within_page(int page) const {
    return {std::max(begin - page * kPage, 0), std::min(end - page * kPage, kPage)};
  }
};

// The queries that some neighbouring rows put to one key head.
struct Queries {
  const AttentionRows& rows;
  HeadShape shape;
  int first_row, row_count, head;
  int group = shape.heads / shape.kv_heads;
  int count = row_count * group;

  size_t offset(int q) const {
    const size_t row = first_row + q / group;
    return (row * shape.heads + head * group + q % group) * shape.size;
  }
};

class FloatAccumulator {
 public:
  FloatAccumulator(const Kernels& kernels, const Queries& queries)
      : kernels_(kernels),
        own_(queries),
        size_(queries.shape.size),
        count_(queries.count),
        stride_(round_up(size_, kPairLanes)),
        softmax_(count_, {{}, -INFINITY, 0, 0}),
        queries_(count_),
        weights_(count_) {
    thread_local Scratch scratch;
    const int panel = kPanel * std::max(size_, kPage);
    sums_ = scratch.take<float>(count_ * (stride_ + kPage + size_) + panel);
    scores_ = sums_ + count_ * stride_;
    wide_ = scores_ + count_ * kPage;
    std::fill_n(sums_, count_ * stride_, 0.0f);
    // Rows of the batch lie a power of two apart, and in place would evict each other.
    float* copy = wide_ + panel;
    for (int q = 0; q < count_; ++q, copy += size_) {
      std::copy_n(own_.rows.queries + own_.offset(q), size_, copy);
      queries_[q] = copy;
    }
  }

  template <typename T>
  void add(const Tile<T>& tile, int index, Span all, Span select(const Visible&)) {
    // Only used slots are read: the rest may hold another request's NaN.
    const Span used = all.within_page(index);
    const int depth = used.end - used.begin;
    const T* values = tile.values + used.begin * size_;
    if (count_ < kQueriesPerTask) {
      pull_in(tile.keys, size_ * kPage);
      pull_in(values, depth * size_);
    }
    for (int key = used.begin / kPanel * kPanel; key < used.end; key += kPanel) {
      multiply(queries_, tile.keys + key, kPage, size_, kPanel, scores_ + key, kPage, false);
    }
    weigh(index, select);
    for (int q = 0; q < count_; ++q) weights_[q] = scores_ + q * kPage + used.begin;
    for (int column = 0; column < size_; column += kPanel) {
      multiply(weights_, values + column, size_, depth, std::min(kPanel, size_ - column),
               sums_ + column, stride_, true);
    }
  }

  void finish(float* out) const {
    for (int q = 0; q < count_; ++q) {
      const float total = std::accumulate(softmax_[q].totals, std::end(softmax_[q].totals), 0.0f);
      kernels_.scale(sums_ + q * stride_, stride_, total == 0 ? 0 : 1 / total);
      std::copy_n(sums_ + q * stride_, size_, out + own_.offset(q));
    }
  }

 private:
  static_assert(kPage == kStrip, "a tile of keys is one strip");

  // Weighs the `index`th page of the keys that `select` picks for each row.
  void weigh(int index, Span select(const Visible&)) {
    for (int row = 0, q = 0; row < own_.row_count; ++row) {
      const Span seen = select(own_.rows.visible[own_.first_row + row]).within_page(index);
      for (int i = 0; i < own_.group; ++i, ++q) {
        softmax_[q].begin = seen.begin;
        softmax_[q].end = seen.end;
      }
    }
    kernels_.weigh(scores_, count_, softmax_.data(), sums_, stride_, scores_);
  }

  // The products walk a tile in strides, so with few queries they would wait on memory. These are
  // reads in order, since a processor may drop a burst of prefetches.
  template <typename T>
  static void pull_in(const T* data, int count) {
    const volatile char* bytes = reinterpret_cast<const char*>(data);
    for (int at = 0; at < count * int(sizeof(T)); at += 64) bytes[at];
  }

  // A panel is first copied out as fp32 if it is ragged, or if many queries share the cost.
  template <typename T>
  void multiply(const std::vector<const float*>& rows, const T* panel, int panel_stride, int depth,
                int columns, float* out, int out_stride, bool accumulate) const {
    if (columns == kPanel && count_ < kQueriesPerTask / 2) {
      return float_product<T>(kernels_)(rows.data(), count_, panel, panel_stride, depth, out,
                                        out_stride, accumulate);
    }
    copy_panel(kernels_, panel, panel_stride, depth, columns, wide_);
    const auto product = columns > kPanel / 2 ? kernels_.product_f32 : kernels_.half_product_f32;
    product(rows.data(), count_, wide_, kPanel, depth, out, out_stride, accumulate);
  }

  const Kernels& kernels_;
  const Queries own_;
  const int size_, count_, stride_;
  std::vector<RunningSoftmax> softmax_;
  std::vector<const float*> queries_, weights_;
  float *sums_, *scores_, *wide_;
};

}  // namespace gemkiln
