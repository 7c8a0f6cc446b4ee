// The table is too large to repack, so for a canvas the roles are swapped: the hidden states are
// packed into panels, the table's rows are broadcast, and each tile is transposed on the way out.
#include "cpu/logits.h"

#include "simd/bf16.h"

namespace gemkiln {
namespace {

constexpr int kTokensPerTask = 64;

// Panels of [width / Group][kPanel][Group].
template <typename T, int Group>
const T* pack_hidden(const Machine& machine, const float* hidden, int rows, int width) {
  thread_local Scratch scratch;
  T* packed = scratch.take<T>(size_t(round_up(rows, kPanel)) * width);
  machine.for_ranges(rows, kPanel, [&](int begin, int end) {
    T* panel = packed + size_t(begin) * width;
    std::fill_n(panel, kPanel * width, T{});
    for (int row = begin; row < end; ++row) {
      for (int i = 0; i < width; ++i) {
        panel[(i / Group * kPanel + row - begin) * Group + i % Group] =
            round_to<T>(hidden[size_t(row) * width + i]);
      }
    }
  });
  return packed;
}

// `product(first_row, tile)` fills tile[tokens][kPanel].
template <typename Product>
void fill_logits(int rows, int tokens, float* logits, size_t stride, const Product& product) {
  alignas(64) float tile[kTokensPerTask * kPanel];
  for (int first = 0; first < rows; first += kPanel) {
    product(size_t(first), tile);
    for (int row = first; row < std::min(rows, first + kPanel); ++row) {
      for (int token = 0; token < tokens; ++token) {
        logits[row * stride + token] = tile[token * kPanel + row - first];
      }
    }
  }
}

const float* as_floats(const Kernels& kernels, const Table& table, size_t first, size_t count) {
  if (!table.bf16) return static_cast<const float*>(table.data) + first * table.width;
  thread_local Scratch scratch;
  float* wide = scratch.take<float>(count * table.width);
  kernels.widen(static_cast<const Bf16*>(table.data) + first * table.width, count * table.width,
                wide);
  return wide;
}

}  // namespace

void compute_logits(const Machine& machine, const float* hidden, int rows, const Table& table,
                    bool allow_bf16, float* logits, size_t stride) {
  const Kernels& kernels = machine.kernels;
  const int width = table.width;
  if (allow_bf16 && table.bf16 && kernels.product_pairs && width % 2 == 0) {
    const Bf16* packed = pack_hidden<Bf16, 2>(machine, hidden, rows, width);
    machine.for_ranges(table.tokens, kTokensPerTask, [&](int begin, int end) {
      const Bf16* tokens = static_cast<const Bf16*>(table.data) + size_t(begin) * width;
      fill_logits(rows, end - begin, logits + begin, stride, [&](size_t first, float* tile) {
        kernels.product_pairs(tokens, width, end - begin, packed + first * width, width, tile);
      });
    });
    return;
  }
  const float* packed = pack_hidden<float, 1>(machine, hidden, rows, width);
  machine.for_ranges(table.tokens, kTokensPerTask, [&](int begin, int end) {
    const float* floats = as_floats(kernels, table, begin, end - begin);
    const float* tokens[kTokensPerTask];
    for (int token = 0; token < end - begin; ++token) tokens[token] = floats + token * width;
    fill_logits(rows, end - begin, logits + begin, stride, [&](size_t first, float* tile) {
      kernels.product_f32(tokens, end - begin, packed + first * width, kPanel, width, tile, kPanel,
                          false);
    });
  });
}

void stream_logits(const Machine& machine, const float* hidden, int rows, const Table& table,
                   float soft_cap, float* logits) {
  const Kernels& kernels = machine.kernels;
  thread_local Scratch scratch;
  float* placed = scratch.take<float>(size_t(rows) * table.width);
  for (size_t at = 0; at < size_t(rows) * table.width; at += table.width) {
    for (int i = 0; i < table.width; ++i) {
      placed[at + (table.bf16 ? dot_place<Bf16>(i, table.width) : i)] = hidden[at + i];
    }
  }
  machine.for_ranges(table.tokens, 4 * kTokensPerTask, [&](int begin, int end) {
    const auto multiply = [&]<typename T>(Dots<T>* dots) {
      dots(placed, rows, static_cast<const T*>(table.data) + size_t(begin) * table.width,
           end - begin, table.width, logits + begin, table.tokens);
    };
    table.bf16 ? multiply(kernels.dots_bf16) : multiply(kernels.dots_f32);
    for (size_t row = 0; soft_cap > 0 && row < size_t(rows); ++row) {
      kernels.soft_cap(logits + row * table.tokens + begin, end - begin, soft_cap);
    }
  });
}

}  // namespace gemkiln
