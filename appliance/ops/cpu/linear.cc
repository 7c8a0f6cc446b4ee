#include "cpu/linear.h"

#include <cstring>

namespace gemkiln {
namespace {

template <typename T>
struct RowPointers {
  RowPointers(const T* base, size_t stride, const int* rows, int count) {
    for (int i = 0; i < count; ++i) at[i] = base + rows[i] * stride;
  }
  const T* at[kRowTile];
};

}  // namespace

size_t Matrix::panel_bytes() const {
  if (format == Format::kInt4) return blocks * sizeof(WeightBlock<4>);
  if (format == Format::kInt8) return blocks * sizeof(WeightBlock<8>);
  return blocks * (format == Format::kBf16 ? sizeof(Bf16) : sizeof(float)) * kBlock * kPanel;
}

Activations::Activations(const Kernels& kernels, const Matrix& matrix, int rows, Scratch& scratch)
    : kernels_(kernels), matrix_(matrix) {
  const size_t blocks = static_cast<size_t>(rows) * matrix.blocks;
  if (matrix.quantized()) {
    codes_ = scratch.take<ActivationBlock>(blocks);
  } else {
    floats_ = scratch.take<float>(blocks * kBlock);
  }
}

void Activations::store(int row, int first_block, const float* values, int width) const {
  const int whole = width / kBlock;
  const size_t at = static_cast<size_t>(row) * matrix_.blocks + first_block;
  if (matrix_.quantized()) {
    kernels_.quantize_f32(values, whole, zero(), codes_ + at, values + width);
  } else {
    std::copy_n(values, whole * kBlock, floats_ + at * kBlock);
  }
  if (width % kBlock) {
    float padded[kBlock] = {};
    std::copy_n(values + whole * kBlock, width % kBlock, padded);
    store(row, first_block + whole, padded, kBlock);
  }
}

void Activations::store_tile(int first_row, int block, const float* tile, int count) const {
  if (!matrix_.quantized()) {
    for (int i = 0; i < count; ++i) store(first_row + i, block, tile + i * kBlock, kBlock);
    return;
  }
  ActivationBlock codes[kRowTile];
  kernels_.quantize_f32(tile, count, zero(), codes, tile);
  for (int i = 0; i < count; ++i) codes_[size_t(first_row + i) * matrix_.blocks + block] = codes[i];
}

void Activations::store_all(const Machine& machine, const float* x, std::span<const int> rows,
                            int width) const {
  machine.for_rows(rows.size(), [&](int begin, int end) {
    for (int i = begin; i < end; ++i) store(rows[i], 0, x + size_t(rows[i]) * width, width);
  });
}

void Activations::multiply(const int* rows, int count, size_t panel, size_t next_panel,
                           float* out) const {
  const void* weights = matrix_.panel(panel);
  const int blocks = matrix_.blocks, depth = blocks * kBlock;
  if (matrix_.quantized()) {
    const RowPointers<ActivationBlock> x(codes_, blocks, rows, count);
    const void* next = matrix_.panel(next_panel);
    if (matrix_.format == Format::kInt4) {
      kernels_.product_int4(x.at, count, static_cast<const WeightBlock<4>*>(weights), blocks, out,
                            next);
    } else {
      kernels_.product_int8(x.at, count, static_cast<const WeightBlock<8>*>(weights), blocks, out,
                            next);
    }
    return;
  }
  const RowPointers<float> x(floats_, depth, rows, count);
  if (matrix_.format == Format::kBf16) {
    kernels_.product_bf16(x.at, count, static_cast<const Bf16*>(weights), kPanel, depth, out,
                          kPanel, false);
  } else {
    kernels_.product_f32(x.at, count, static_cast<const float*>(weights), kPanel, depth, out,
                         kPanel, false);
  }
}

void Activations::multiply_all(const Machine& machine, std::span<const int> rows,
                               std::span<const int> places, int columns, float* out,
                               size_t out_stride) const {
  const int total = rows.size(), panels = matrix_.panels;
  const int height = machine.piece(total, panels, kRowTile, 4);
  // A thread's consecutive tasks share their rows and walk along the weights.
  machine.parallel(divide_up(total, height) * panels, [&](int task) {
    const int first = task / panels * height, panel = task % panels;
    const int count = std::min(height, total - first);
    alignas(64) float tile[kRowTile * kPanel];
    multiply(&rows[first], count, panel, (panel + 1) % panels, tile);
    const int kept = std::min(kPanel, columns - panel * kPanel);
    for (int i = 0; i < count; ++i) {
      float* own = out + places[first + i] * out_stride + panel * kPanel;
      // The rows lie far apart, and the next panel's writes would otherwise wait for memory.
      __builtin_prefetch(own + kPanel, 1, 2), __builtin_prefetch(own + kPanel + kPanel / 2, 1, 2);
      if (kept == kPanel) {
        std::memcpy(own, tile + i * kPanel, sizeof(float[kPanel]));  // a known size is inlined
      } else {
        std::copy_n(tile + i * kPanel, kept, own);
      }
    }
  });
}

std::vector<int> nonzero_rows(const float* x, int rows, int width) {
  std::vector<int> listed;
  for (int row = 0; row < rows; ++row, x += width) {
    if (std::any_of(x, x + width, [](float value) { return value != 0; })) listed.push_back(row);
  }
  return listed;
}

void linear(const Machine& machine, const float* x, int rows, int width, const Matrix& matrix,
            int columns, float* out) {
  thread_local Scratch scratch;
  const std::vector<int> live = nonzero_rows(x, rows, width);
  if (live.size() < size_t(rows)) std::fill_n(out, size_t(rows) * columns, 0.0f);
  const Activations input(machine.kernels, matrix, rows, scratch);
  input.store_all(machine, x, live, width);
  input.multiply_all(machine, live, live, columns, out, columns);
}

}  // namespace gemkiln
