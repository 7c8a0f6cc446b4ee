#include "cpu/soft_embedding.h"

namespace gemkiln {
namespace {

// The vocabulary is summed in a fixed number of segments, which fixes the order of additions.
constexpr int kSegments = 16;
// A patch of the table that stays in the cache while every row takes its tokens from it.
constexpr int kPatchTokens = 384, kPatchColumns = 768;

template <typename T>
void add_segment(AddRows<T>* add_rows, const T* table, int width, int columns, int begin, int end,
                 const Mixture* mixtures, int rows, float* sums) {
  std::vector<size_t> cursors(rows);
  for (int row = 0; row < rows; ++row) {
    const std::vector<int32_t>& tokens = mixtures[row].tokens;
    cursors[row] = std::lower_bound(tokens.begin(), tokens.end(), begin) - tokens.begin();
    std::fill_n(sums + size_t(row) * width, columns, 0.0f);
  }
  for (int patch = begin; patch < end; patch += kPatchTokens) {
    const int patch_end = std::min(end, patch + kPatchTokens);
    for (int row = 0; row < rows; ++row) {
      const Mixture& mixture = mixtures[row];
      const size_t first = cursors[row];
      size_t& last = cursors[row];
      while (last < mixture.tokens.size() && mixture.tokens[last] < patch_end) ++last;
      if (last == first) continue;
      add_rows(table, width, &mixture.tokens[first], mixture.weights + first, last - first,
               sums + size_t(row) * width, columns);
    }
  }
}

}  // namespace

void mix_embeddings(const Machine& machine, const Table& table, const Mixture* mixtures, int rows,
                    float* out) {
  const int width = table.width, slices = divide_up(width, kPatchColumns);
  const int length = std::max(kPatchTokens, divide_up(table.tokens, kSegments));
  const int segments = divide_up(table.tokens, length);
  const size_t size = size_t(rows) * width;
  thread_local Scratch scratch;
  float* partial = scratch.take<float>(segments * size);
  machine.parallel(segments * slices, [&](int task) {
    const int segment = task / slices, column = task % slices * kPatchColumns;
    const auto add = [&]<typename T>(AddRows<T>* add_rows) {
      add_segment(add_rows, static_cast<const T*>(table.data) + column, width,
                  std::min(kPatchColumns, width - column), segment * length, (segment + 1) * length,
                  mixtures, rows, partial + segment * size + column);
    };
    table.bf16 ? add(machine.kernels.add_rows_bf16) : add(machine.kernels.add_rows_f32);
  });
  machine.parallel(rows, [&](int row) {
    float* sum = out + size_t(row) * width;
    std::fill_n(sum, width, 0.0f);
    for (int segment = 0; segment < segments; ++segment) {
      const float* part = partial + segment * size + size_t(row) * width;
      for (int i = 0; i < width; ++i) sum[i] += part[i];
    }
    machine.kernels.scale(sum, width, 1 / mixtures[row].total);
  });
}

}  // namespace gemkiln
