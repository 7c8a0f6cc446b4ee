#include "cpu/attention.h"

#include <map>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "cpu/word_accumulator.h"

namespace gemkiln {
namespace {

Span cached_keys(const Visible& visible) { return {visible.cache_begin, visible.cache_end}; }

// Counted from the range's own start, so that a canvas's tiles do not move with its place.
Span batch_keys(const Visible& visible) { return {0, visible.batch_end - visible.batch_begin}; }

// Neighbouring rows that read the same pages, and so share each tile.
struct Run {
  int first, count;
  Span cached, batch;
  bool in_words;
};

// The most rows of a run in each arithmetic. With none in words, all rows are in fp32.
struct RunLimits {
  int floats, words;
};

// Rows in words share their rounded values, so a run of them must see exactly the same keys.
std::vector<Run> find_runs(const AttentionRows& rows, RunLimits limits) {
  std::vector<Run> runs;
  for (int row = 0; row < rows.count; ++row) {
    const Visible& visible = rows.visible[row];
    if (visible.cache_begin < 0 || visible.batch_begin < 0 || visible.batch_end < 0 ||
        visible.batch_end > rows.count) {
      throw std::invalid_argument("row " + std::to_string(row) + " has a range out of bounds");
    }
    const bool in_words = limits.words && !rows.writes[row] && !batch_keys(visible).empty();
    if (row == 0 || runs.back().count == (in_words ? limits.words : limits.floats) ||
        in_words != runs.back().in_words || (in_words && visible != rows.visible[row - 1]) ||
        rows.sequences[row] != rows.sequences[row - 1] ||
        visible.batch_begin != rows.visible[row - 1].batch_begin ||
        visible.cache_begin > rows.visible[row - 1].cache_end ||
        visible.cache_end < rows.visible[row - 1].cache_begin) {
      runs.push_back({row, 0, {}, {}, in_words});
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

// Takes the queries of one run on one key head through every tile that they see.
template <typename Sums, typename T, typename Element>
void mix(const Kernels& kernels, const AttentionRows& rows, const Run& run, int head,
         const PagedCache<T>& cache, const BatchPages<Element>& batch, float* out) {
  const HeadShape& shape = batch.pages.shape;
  const Pages<T> cached{cache.keys, cache.values, shape};
  Sums sums(kernels, {rows, shape, run.first, run.count, head});
  for (int index = run.cached.begin / kPage; index * kPage < run.cached.end; ++index) {
    const size_t page = page_at(cache, rows.sequences[run.first], index * kPage);
    sums.add(cached.tile(page, head), index, run.cached, cached_keys);
  }
  const int first_page = batch.first_page(rows.visible[run.first].batch_begin);
  for (int index = 0; index * kPage < run.batch.end; ++index) {
    sums.add(batch.pages.tile(first_page + index, head), index, run.batch, batch_keys);
  }
  sums.finish(out);
}

template <typename T>
RunLimits run_limits(const Machine& machine, int rows, const HeadShape& shape,
                     const PagedCache<T>& cache) {
  const int group = shape.heads / shape.kv_heads;
  const auto limit = [&](int most, int least) {
    return std::max(1, machine.piece(rows * group, shape.kv_heads, most, least) / group);
  };
  // Only the vision tower has no cache at all.
  const bool wanted = cache.pages ? machine.shortcuts.int16_canvas : machine.shortcuts.int16_tower;
  const bool in_words = wanted && machine.kernels.words && std::is_same_v<T, Bf16>;
  return {limit(kQueriesPerTask, 16),
          in_words ? limit(word_queries_per_task(shape.size), kStrip) : 0};
}

}  // namespace

template <typename T>
void attend(const Machine& machine, const AttentionRows& rows, const HeadShape& shape,
            const PagedCache<T>& cache, float* out) {
  const std::vector<Run> runs = find_runs(rows, run_limits(machine, rows.count, shape, cache));
  const Pages<T> cached{cache.keys, cache.values, shape};
  // Neighbouring rows share the cache lines of transposed keys, so a task takes many of one head.
  const int height = machine.piece(rows.count, shape.kv_heads, kPage, kPage / 2);
  machine.parallel(divide_up(rows.count, height) * shape.kv_heads, [&](int task) {
    const int first = task / shape.kv_heads * height, head = task % shape.kv_heads;
    for (int row = first; row < std::min(rows.count, first + height); ++row) {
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
    if constexpr (std::is_same_v<T, Bf16>) {
      if (run.in_words)
        return mix<WordAccumulator>(machine.kernels, rows, run, head, cache, batch, out);
    }
    mix<FloatAccumulator>(machine.kernels, rows, run, head, cache, batch, out);
  });
}

template void attend(const Machine&, const AttentionRows&, const HeadShape&,
                     const PagedCache<float>&, float*);
template void attend(const Machine&, const AttentionRows&, const HeadShape&,
                     const PagedCache<Bf16>&, float*);
template void attend(const Machine&, const AttentionRows&, const HeadShape&,
                     const PagedCache<int8_t>&, float*);

}  // namespace gemkiln
