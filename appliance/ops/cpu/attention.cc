#include "cpu/attention.h"

#include <climits>
#include <cmath>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace gemkiln {
namespace {

constexpr int kQueriesPerTask = 64;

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

Span cached_keys(const Visible& visible) { return {visible.cache_begin, visible.cache_end}; }

// Counted from the range's own start, so that a canvas's tiles do not move with its place.
Span batch_keys(const Visible& visible) { return {0, visible.batch_end - visible.batch_begin}; }

// Neighbouring rows that read the same pages, and so share each tile.
struct Run {
  int first, count;
  Span cached, batch;
};

std::vector<Run> find_runs(const AttentionRows& rows, int limit) {
  std::vector<Run> runs;
  for (int row = 0; row < rows.count; ++row) {
    const Visible& visible = rows.visible[row];
    if (visible.cache_begin < 0 || visible.batch_begin < 0 || visible.batch_end < 0 ||
        visible.batch_end > rows.count) {
      throw std::invalid_argument("row " + std::to_string(row) + " has a range out of bounds");
    }
    if (row == 0 || runs.back().count == limit || rows.sequences[row] != rows.sequences[row - 1] ||
        visible.batch_begin != rows.visible[row - 1].batch_begin ||
        visible.cache_begin > rows.visible[row - 1].cache_end ||
        visible.cache_end < rows.visible[row - 1].cache_begin) {
      runs.push_back({row, 0, {}, {}});
    }
    ++runs.back().count;
    runs.back().cached.cover(cached_keys(visible));
    runs.back().batch.cover(batch_keys(visible));
  }
  return runs;
}

template <typename T>
size_t page_at(const PagedCache<T>& cache, int sequence, int position) {
  const int index = position / kPage;
  const bool listed =
      sequence >= 0 && sequence < cache.sequences && position >= 0 && index < cache.table_width;
  const int page = listed ? cache.table[size_t(sequence) * cache.table_width + index] : -1;
  if (page < 0 || page >= cache.pages) {
    throw std::invalid_argument("sequence " + std::to_string(sequence) +
                                " has no page for position " + std::to_string(position));
  }
  return page;
}

template <typename T>
void store_row(const Pages<T>& pages, const AttentionRows& rows, size_t row, int head, size_t page,
               int slot) {
  const size_t from = (row * pages.shape.kv_heads + head) * pages.shape.size;
  pages.store(rows.keys + from, rows.values + from, page, head, slot);
}

// Batch rows that others see, rounded and laid out like the cache so that one loop reads both.
template <typename T>
class BatchPages {
 public:
  BatchPages(const Machine& machine, const AttentionRows& rows, const HeadShape& shape,
             const std::vector<Run>& runs) {
    std::map<int, Span> ranges;
    for (const Run& run : runs) ranges[rows.visible[run.first].batch_begin].cover(run.batch);
    std::vector<Span> sources;
    for (const auto& [begin, keys] : ranges) {
      first_page_[begin] = sources.size();
      for (int key = 0; key < keys.end; key += kPage) {
        sources.push_back({begin + key, begin + std::min(key + kPage, keys.end)});
      }
    }
    thread_local Scratch scratch;
    const size_t size = sources.size() * shape.kv_heads * shape.size * kPage;
    T* memory = scratch.take<T>(2 * size);
    pages = {memory, memory + size, shape};
    machine.parallel(sources.size() * shape.kv_heads, [&](int task) {
      const int page = task / shape.kv_heads, head = task % shape.kv_heads;
      const Span source = sources[page];
      std::fill_n(pages.keys + pages.offset(page, head), shape.size * kPage, T{});
      for (int row = source.begin; row < source.end; ++row) {
        store_row(pages, rows, row, head, page, row - source.begin);
      }
    });
  }

  int first_page(int batch_begin) const { return first_page_.at(batch_begin); }

  Pages<T> pages;

 private:
  std::map<int, int> first_page_;
};

// The products walk a tile in strides, so with few queries they would wait on memory. These are
// reads in order, since a processor may drop a burst of prefetches.
template <typename T>
void pull_in(const T* data, int count) {
  const volatile char* bytes = reinterpret_cast<const char*>(data);
  for (int at = 0; at < count * int(sizeof(T)); at += 64) bytes[at];
}

// The running softmax of one run's queries on one key head. A key that a query does not see adds
// an exact zero, so its result is the same in any run.
template <typename T>
class Accumulator {
 public:
  Accumulator(const Kernels& kernels, const AttentionRows& rows, const HeadShape& shape,
              const Run& run, int head)
      : kernels_(kernels),
        rows_(rows),
        shape_(shape),
        run_(run),
        head_(head),
        group_(shape.heads / shape.kv_heads),
        count_(run.count * group_),
        stride_(round_up(shape.size, kPanel)),
        queries_(count_),
        weights_(count_),
        peaks_(count_, -INFINITY),
        totals_(count_) {
    thread_local Scratch scratch;
    sums_ = scratch.take<float>(count_ * (stride_ + shape.size + kPage));
    scores_ = sums_ + count_ * stride_;
    std::fill_n(sums_, count_ * stride_, 0.0f);
    // Rows of the batch lie a power of two apart, and in place would evict each other.
    float* copy = scores_ + count_ * kPage;
    for (int q = 0; q < count_; ++q, copy += shape.size) {
      std::copy_n(rows.queries + offset(q), shape.size, copy);
      queries_[q] = copy;
    }
  }

  // Takes in the `index`th page of the keys that `select` picks for each row.
  void add(const Tile<T>& tile, int index, Span all, Span select(const Visible&)) {
    const auto product = float_product<T>(kernels_);
    const Span used = all.within_page(index);
    if (count_ < kQueriesPerTask) {
      pull_in(tile.keys, shape_.size * kPage);
      pull_in(tile.values + used.begin * shape_.size, (used.end - used.begin) * shape_.size);
    }
    for (int key = used.begin / kPanel * kPanel; key < used.end; key += kPanel) {
      product(queries_.data(), count_, tile.keys + key, kPage, shape_.size, scores_ + key, kPage,
              false);
    }
    for (int q = 0; q < count_; ++q) {
      weigh(q, select(rows_.visible[run_.first + q / group_]).within_page(index));
      weights_[q] = scores_ + q * kPage + used.begin;
    }
    // Only used slots are read: the rest may hold another request's NaN.
    const int depth = used.end - used.begin;
    const T* values = padded(tile.values + used.begin * shape_.size, depth);
    for (int column = 0; column < stride_; column += kPanel) {
      product(weights_.data(), count_, values + column, stride_, depth, sums_ + column, stride_,
              true);
    }
  }

  void finish(float* out) const {
    for (int q = 0; q < count_; ++q) {
      kernels_.scale(sums_ + q * stride_, stride_, totals_[q] == 0 ? 0 : 1 / totals_[q]);
      std::copy_n(sums_ + q * stride_, shape_.size, out + offset(q));
    }
  }

 private:
  size_t offset(int q) const {
    const size_t row = run_.first + q / group_;
    return (row * shape_.heads + head_ * group_ + q % group_) * shape_.size;
  }

  void weigh(int q, Span seen) {
    float* scores = scores_ + q * kPage;
    if (seen.empty()) {
      std::fill_n(scores, kPage, 0.0f);
      return;
    }
    std::fill(scores, scores + seen.begin, -INFINITY);
    std::fill(scores + seen.end, scores + kPage, -INFINITY);
    const float peak = kernels_.max(scores, kPage);
    if (peak > peaks_[q]) {
      const float shrink = std::exp(peaks_[q] - peak);
      kernels_.scale(sums_ + q * stride_, stride_, shrink);
      totals_[q] *= shrink;
      peaks_[q] = peak;
    }
    totals_[q] += kernels_.exp(scores, kPage, peaks_[q], 1, scores).weights;
  }

  // The product kernel reads whole panels.
  const T* padded(const T* values, int count) const {
    if (stride_ == shape_.size) return values;
    thread_local Scratch scratch;
    T* copy = scratch.take<T>(kPage * stride_);
    for (int key = 0; key < count; ++key) {
      T* end = std::copy_n(values + key * shape_.size, shape_.size, copy + key * stride_);
      std::fill_n(end, stride_ - shape_.size, T{});
    }
    return copy;
  }

  const Kernels& kernels_;
  const AttentionRows& rows_;
  const HeadShape shape_;
  const Run run_;
  const int head_, group_, count_, stride_;
  std::vector<const float*> queries_, weights_;
  std::vector<float> peaks_, totals_;
  float* sums_;
  float* scores_;
};

}  // namespace

template <typename T>
void attend(const Machine& machine, const AttentionRows& rows, const HeadShape& shape,
            const PagedCache<T>& cache, float* out) {
  const int group = shape.heads / shape.kv_heads;
  const std::vector<Run> runs = find_runs(rows, std::max(1, kQueriesPerTask / group));
  const Pages<T> cached{cache.keys, cache.values, shape};
  // By head, as neighbouring rows share the cache lines of transposed keys.
  machine.parallel(shape.kv_heads, [&](int head) {
    for (int row = 0; row < rows.count; ++row) {
      if (!rows.writes[row]) continue;
      const int position = rows.positions[row];
      store_row(cached, rows, row, head, page_at(cache, rows.sequences[row], position),
                position % kPage);
    }
  });
  using Element = typename Pages<T>::Element;
  const BatchPages<Element> batch(machine, rows, shape, runs);
  machine.parallel(runs.size() * shape.kv_heads, [&](int task) {
    const Run& run = runs[task % runs.size()];
    const int head = task / runs.size();
    Accumulator<Element> sums(machine.kernels, rows, shape, run, head);
    for (int index = run.cached.begin / kPage; index * kPage < run.cached.end; ++index) {
      const size_t page = page_at(cache, rows.sequences[run.first], index * kPage);
      sums.add(cached.tile(page, head), index, run.cached, cached_keys);
    }
    const int first_page = batch.first_page(rows.visible[run.first].batch_begin);
    for (int index = 0; index * kPage < run.batch.end; ++index) {
      sums.add(batch.pages.tile(first_page + index, head), index, run.batch, batch_keys);
    }
    sums.finish(out);
  });
}

template void attend(const Machine&, const AttentionRows&, const HeadShape&,
                     const PagedCache<float>&, float*);
template void attend(const Machine&, const AttentionRows&, const HeadShape&,
                     const PagedCache<Bf16>&, float*);
template void attend(const Machine&, const AttentionRows&, const HeadShape&,
                     const PagedCache<int8_t>&, float*);

}  // namespace gemkiln
