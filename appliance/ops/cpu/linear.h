// Products of activations with a packed weight matrix.
#pragma once

#include <span>
#include <vector>

#include "cpu/machine.h"

namespace gemkiln {

enum class Format { kFloat, kBf16, kInt8, kInt4 };

// The most rows multiplied with a panel at once: their codes and the panel then fit a 1 MB cache.
inline constexpr int kRowTile = 128;

// Panels of kPanel columns by blocks * kBlock inputs, both padded with zeros.
struct Matrix {
  const void* data;
  Format format;
  int panels;
  int blocks;

  bool quantized() const { return format == Format::kInt8 || format == Format::kInt4; }
  size_t panel_bytes() const;
  // Experts are stacked, so an index past `panels` reaches into the next one.
  const void* panel(size_t index) const {
    return static_cast<const char*>(data) + index * panel_bytes();
  }
};

// Rows in the form that a matrix multiplies: int8 blocks if it is quantised, or else fp32.
class Activations {
 public:
  Activations(const Kernels& kernels, const Matrix& matrix, int rows, Scratch& scratch);

  // Stores tile[count][kBlock] as one block of each row from `first_row` on.
  void store_tile(int first_row, int block, const float* tile, int count) const;
  void store_all(const Machine& machine, const float* x, std::span<const int> rows,
                 int width) const;

  // out[count][kPanel] = the listed rows (at most kRowTile) times one panel.
  void multiply(const int* rows, int count, size_t panel, size_t next_panel, float* out) const;
  // Row places[i] of `out` gets the first `columns` of rows[i] times the whole matrix.
  void multiply_all(const Machine& machine, std::span<const int> rows, std::span<const int> places,
                    int columns, float* out, size_t out_stride) const;

 private:
  // Stores `width` values from block `first_block` on, padding the last block with zeros.
  void store(int row, int first_block, const float* values, int width) const;
  int zero() const {
    return matrix_.format == Format::kInt4 ? WeightBlock<4>::kZero : WeightBlock<8>::kZero;
  }

  const Kernels& kernels_;
  Matrix matrix_;
  ActivationBlock* codes_ = nullptr;
  float* floats_ = nullptr;
};

// Lists the rows of x[rows][width] that are not all zeros. Products skip the others: a prompt has
// no self-conditioning signal, and the last layer gets zeros for rows that nobody reads.
std::vector<int> nonzero_rows(const float* x, int rows, int width);

// out[rows][columns] = x[rows][width] times the matrix.
void linear(const Machine& machine, const float* x, int rows, int width, const Matrix& matrix,
            int columns, float* out);

}  // namespace gemkiln
