// Only the screen is packed. For a product with the table itself the roles are swapped: the hidden
// states are packed into panels, the table's rows are broadcast, and each tile is transposed on the
// way out.
#include "cpu/logits.h"

#include <cmath>

#include "simd/bf16.h"

namespace gemkiln {
namespace {

constexpr int kTokensPerTask = 64;
using Rows = std::span<const int>;

// Panels of [width / Group][kPanel][Group].
template <typename T, int Group>
const T* pack_hidden(const Machine& machine, const float* hidden, Rows rows, int width) {
  thread_local Scratch scratch;
  T* packed = scratch.take<T>(size_t(round_up(rows.size(), kPanel)) * width);
  machine.for_ranges(rows.size(), kPanel, [&](int begin, int end) {
    T* panel = packed + size_t(begin) * width;
    std::fill_n(panel, kPanel * width, T{});
    for (int row = begin; row < end; ++row) {
      for (int i = 0; i < width; ++i) {
        panel[(i / Group * kPanel + row - begin) * Group + i % Group] =
            round_to<T>(hidden[size_t(rows[row]) * width + i]);
      }
    }
  });
  return packed;
}

void quantize_column(const float* x, int count, int column, WeightBlock<8>& block) {
  float peak = 0, poison = 0;
  for (int i = 0; i < count; ++i) peak = std::max(peak, std::abs(x[i])), poison += x[i] * 0;
  // The margin keeps a scale that rounds down from clipping the largest value.
  block.scales[column] = round_to<Bf16>(peak * (1.004f / 127) + poison);
  const float scale = to_float(block.scales[column]);
  for (int i = 0; i < kBlock; ++i) {
    const long code = i < count && scale > 1e-30f ? std::lrint(x[i] / scale) : 0;
    block.codes[i / 4][column * 4 + i % 4] = code + block.kZero;
  }
}

const WeightBlock<8>* quantize_hidden(const Machine& machine, const float* hidden, Rows rows,
                                      int width) {
  const int blocks = divide_up(width, kBlock), panels = divide_up(rows.size(), kPanel);
  thread_local Scratch scratch;
  WeightBlock<8>* packed = scratch.take<WeightBlock<8>>(size_t(panels) * blocks);
  machine.parallel(panels * blocks, [&](int task) {
    const int first = task / blocks * kPanel, input = task % blocks * kBlock;
    packed[task] = {};
    for (int column = 0; column < std::min<int>(kPanel, rows.size() - first); ++column) {
      quantize_column(hidden + size_t(rows[first + column]) * width + input,
                      std::min(kBlock, width - input), column, packed[task]);
    }
  });
  return packed;
}

// `product(first_row, tile)` fills tile[tokens][kPanel].
template <typename Product>
void fill_logits(Rows rows, int tokens, float* logits, size_t stride, const Product& product) {
  alignas(64) float tile[kTokensPerTask * kPanel];
  for (size_t first = 0; first < rows.size(); first += kPanel) {
    const size_t last = std::min(rows.size(), first + kPanel);
    // The rows lie far apart, and each write would otherwise wait for memory.
    for (size_t row = first; row < last; ++row) {
      for (int at = 0; at < tokens; at += 16)
        __builtin_prefetch(logits + rows[row] * stride + at, 1, 2);
    }
    product(first, tile);
    for (size_t row = first; row < last; ++row) {
      float* out = logits + rows[row] * stride;
      for (int token = 0; token < tokens; ++token) out[token] = tile[token * kPanel + row - first];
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

void in_int4(const Machine& machine, const float* hidden, Rows rows, const Table& table,
             float* logits, size_t stride) {
  const Matrix screen{table.screen, Format::kInt4, divide_up(table.tokens, kPanel),
                      divide_up(table.width, kBlock)};
  thread_local Scratch scratch;
  const Activations states(machine.kernels, screen, std::ranges::max(rows) + 1, scratch);
  states.store_all(machine, hidden, rows, table.width);
  states.multiply_all(machine, rows, rows, table.tokens, logits, stride);
}

// Each task quantises its own tokens.
void in_int8(const Machine& machine, const float* hidden, Rows rows, const Table& table,
             float* logits, size_t stride) {
  const Kernels& kernels = machine.kernels;
  const int width = table.width, whole = width / kBlock, blocks = divide_up(width, kBlock);
  const WeightBlock<8>* packed = quantize_hidden(machine, hidden, rows, width);
  machine.for_ranges(table.tokens, kTokensPerTask, [&](int begin, int end) {
    thread_local Scratch scratch;
    ActivationBlock* codes = scratch.take<ActivationBlock>(kTokensPerTask * blocks);
    const Bf16* source = static_cast<const Bf16*>(table.data) + size_t(begin) * width;
    const ActivationBlock* tokens[kTokensPerTask];
    for (int token = begin; token < end; ++token, source += width, codes += blocks) {
      constexpr int kZero = WeightBlock<8>::kZero;
      kernels.quantize_bf16(source, whole, kZero, codes,
                            token + 2 < end ? source + 2 * width : source);
      if (whole < blocks) {
        Bf16 padded[kBlock] = {};
        std::copy(source + whole * kBlock, source + width, padded);
        kernels.quantize_bf16(padded, 1, kZero, codes + whole, padded);
      }
      tokens[token - begin] = codes;
    }
    fill_logits(rows, end - begin, logits + begin, stride, [&](size_t first, float* tile) {
      const size_t next = first + kPanel < rows.size() ? first + kPanel : 0;
      kernels.product_int8(tokens, end - begin, packed + first / kPanel * blocks, blocks, tile,
                           packed + next / kPanel * blocks);
    });
  });
}

void in_bf16(const Machine& machine, const float* hidden, Rows rows, const Table& table,
             float* logits, size_t stride) {
  const int width = table.width;
  const Bf16* packed = pack_hidden<Bf16, 2>(machine, hidden, rows, width);
  machine.for_ranges(table.tokens, kTokensPerTask, [&](int begin, int end) {
    const Bf16* tokens = static_cast<const Bf16*>(table.data) + size_t(begin) * width;
    fill_logits(rows, end - begin, logits + begin, stride, [&](size_t first, float* tile) {
      machine.kernels.pairs->product(tokens, width, end - begin, packed + first * width, width,
                                     kPanel, tile, kPanel, false);
    });
  });
}

void in_float(const Machine& machine, const float* hidden, Rows rows, const Table& table,
              float* logits, size_t stride) {
  const int width = table.width;
  const float* packed = pack_hidden<float, 1>(machine, hidden, rows, width);
  machine.for_ranges(table.tokens, kTokensPerTask, [&](int begin, int end) {
    const float* floats = as_floats(machine.kernels, table, begin, end - begin);
    const float* tokens[kTokensPerTask];
    for (int token = 0; token < end - begin; ++token) tokens[token] = floats + token * width;
    fill_logits(rows, end - begin, logits + begin, stride, [&](size_t first, float* tile) {
      machine.kernels.product_f32(tokens, end - begin, packed + first * width, kPanel, width, tile,
                                  kPanel, false);
    });
  });
}

}  // namespace

void compute_logits(const Machine& machine, const float* hidden, std::span<const int> rows,
                    const Table& table, Arithmetic arithmetic, float* logits, size_t stride) {
  const auto compute = arithmetic == Arithmetic::kInt4   ? in_int4
                       : arithmetic == Arithmetic::kInt8 ? in_int8
                       : arithmetic == Arithmetic::kBf16 ? in_bf16
                                                         : in_float;
  compute(machine, hidden, rows, table, logits, stride);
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
