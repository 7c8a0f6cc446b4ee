#include "cpu/soft_embedding.h"

#include "cpu/patches.h"

namespace gemkiln {
namespace {

// The vocabulary is summed in a fixed number of segments, which fixes the order of additions.
constexpr int kSegments = 16;
constexpr int kDenseTokens = 256;

template <typename T>
void add_segment(AddRows<T>* add_rows, const T* table, int width, int columns,
                 const Patches& patches, const Mixture* mixtures, int rows, float* sums) {
  // Together, since rows of `sums` lie so far apart that they would evict each other.
  thread_local Scratch scratch;
  float* own = scratch.take<float>(rows * columns);
  std::fill_n(own, rows * columns, 0.0f);
  patches.walk(table, width, columns, [&](int row, size_t first, int count) {
    const Mixture& mixture = mixtures[row];
    add_rows(table, width, &mixture.tokens[first], mixture.weights + first, count,
             own + row * columns, columns);
  });
  for (size_t row = 0; row < size_t(rows); ++row) {
    for (int i = 0; i < columns; ++i) {
      sums[row * width + i] = own[row * columns + dot_place<T>(i, columns)];
    }
  }
}

// The same for the dense rows, as products of matrices. Their sums are gathered in `own`.
template <typename T>
void add_dense_segment(const Kernels& kernels, bool in_pairs, const T* table, int width,
                       int columns, int begin, int end, const Mixture* mixtures,
                       const std::vector<int>& dense, float* sums) {
  const int count = dense.size(), stride = round_up(columns, kPanel);
  thread_local Scratch sum_scratch, table_scratch, weight_scratch;
  float* own = sum_scratch.take<float>(count * stride);
  std::fill_n(own, count * stride, 0.0f);
  std::vector<const float*> weights(count);
  for (int patch = begin; patch < end; patch += kDenseTokens) {
    const int tokens = std::min(kDenseTokens, end - patch);
    const T* rows = table + size_t(patch) * width;
    for (int i = 0; i < count; ++i) weights[i] = mixtures[dense[i]].weights + patch;
    if constexpr (sizeof(T) == sizeof(Bf16)) {
      if (in_pairs) {
        const int depth = round_up(tokens, 2);
        Bf16* strips = table_scratch.take<Bf16>(depth * stride);
        Bf16* narrow = weight_scratch.take<Bf16>(count * depth);
        kernels.pairs->interleave(rows, width, 0, tokens, columns, strips);
        for (int i = 0; i < count; ++i) {
          narrow[(i + 1) * depth - 1] = {};
          kernels.pairs->narrow(weights[i], tokens, narrow + i * depth);
        }
        kernels.pairs->product(narrow, depth, count, strips, depth, round_up(columns, kPairLanes),
                               own, stride, true);
        continue;
      }
    }
    float* panel = table_scratch.take<float>(tokens * kPanel);
    for (int column = 0; column < columns; column += kPanel) {
      copy_panel(kernels, rows + column, width, tokens, std::min(kPanel, columns - column), panel);
      kernels.product_f32(weights.data(), count, panel, kPanel, tokens, own + column, stride, true);
    }
  }
  for (int i = 0; i < count; ++i) {
    std::copy_n(own + i * stride, columns, sums + size_t(dense[i]) * width);
  }
}

}  // namespace

void mix_embeddings(const Machine& machine, const Table& table, const Mixture* mixtures, int rows,
                    bool in_pairs, float* out) {
  const int length = std::max(kPatchTokens, divide_up(table.tokens, kSegments));
  const int width = table.width, segments = divide_up(table.tokens, length);
  const int slice = machine.piece(width, segments, kPatchColumns, kPatchColumns / 4);
  const int slices = divide_up(width, slice);
  const size_t size = size_t(rows) * width;
  std::vector<int> dense;
  TokenLists lists;
  for (int row = 0; row < rows; ++row) {
    lists.push_back(mixtures[row].tokens);
    if (mixtures[row].dense) dense.push_back(row);
  }
  thread_local Scratch scratch;
  float* partial = scratch.take<float>(segments * size);
  machine.parallel(segments * slices, [&](int task) {
    const int segment = task / slices, column = task % slices * slice;
    const int begin = segment * length, end = std::min(table.tokens, begin + length);
    const int columns = std::min(slice, width - column);
    float* sums = partial + segment * size + column;
    const auto add = [&]<typename T>(AddRows<T>* add_rows) {
      const T* part = static_cast<const T*>(table.data) + column;
      add_segment(add_rows, part, width, columns, {lists, begin, end}, mixtures, rows, sums);
      if (dense.empty()) return;
      add_dense_segment(machine.kernels, in_pairs, part, width, columns, begin, end, mixtures,
                        dense, sums);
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
