#include "cpu/linear.h"

#include <numeric>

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

void Activations::store_all(const Machine& machine, const float* x, int rows, int width) const {
  machine.for_rows(rows, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) store(row, 0, x + size_t(row) * width, width);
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

void Activations::multiply_all(const Machine& machine, int rows, int columns, float* out) const {
  const int panels = matrix_.panels, height = machine.piece(rows, panels, kRowTile, 4);
  // A thread's consecutive tasks share their rows and walk along the weights.
  machine.parallel(divide_up(rows, height) * panels, [&](int task) {
    const int first = task / panels * height, panel = task % panels;
    const int count = std::min(height, rows - first);
    int listed[kRowTile];
    std::iota(listed, listed + count, first);
    alignas(64) float tile[kRowTile * kPanel];
    multiply(listed, count, panel, (panel + 1) % panels, tile);
    const int kept = std::min(kPanel, columns - panel * kPanel);
    for (int i = 0; i < count; ++i) {
      std::copy_n(tile + i * kPanel, kept, out + size_t(first + i) * columns + panel * kPanel);
    }
  });
}

void linear(const Machine& machine, const float* x, int rows, int width, const Matrix& matrix,
            int columns, float* out) {
  thread_local Scratch scratch;
  const Activations input(machine.kernels, matrix, rows, scratch);
  input.store_all(machine, x, rows, width);
  input.multiply_all(machine, rows, columns, out);
}

}  // namespace gemkiln
