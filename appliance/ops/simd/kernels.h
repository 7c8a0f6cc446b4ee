// The micro-kernels that each instruction set provides, and the data layouts they read.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gemkiln {

// Weights are stored in panels of kPanel output columns; scales cover kBlock inputs.
inline constexpr int kPanel = 32;
inline constexpr int kBlock = 32;

enum class Bf16 : uint16_t {};

// One block of one panel. Codes are unsigned, with kZero standing for 0. Each of the 8 groups
// holds 4 consecutive inputs per column, which is what a dot-product instruction takes.
template <int Bits>
struct WeightBlock {
  static constexpr int kZero = 1 << (Bits - 1);
  // 8 bits: [column][input]. 4 bits: the same for columns 0-15 in the low nibbles, 16-31 high.
  uint8_t codes[kBlock / 4][kPanel * 4 * Bits / 8];
  Bf16 scales[kPanel];
};

// From 1.5 * 2^23, floats go in steps of 1. An integer sum that starts at its bits is therefore
// a float already, and a multiply-add can take kRounder off while it applies a scale.
inline constexpr float kRounder = 12582912.0f;
inline constexpr int32_t kRounderBits = __builtin_bit_cast(int32_t, kRounder);

struct ActivationBlock {
  int8_t codes[kBlock];
  float scale;
  // Where a dot product starts: kRounderBits, less the kZero * sum(codes) that unsigned weights
  // add.
  int32_t bias;
};

// One token's step of the gated delta rule, on a state of [key_size][value_size].
struct DeltaStep {
  const float *query, *key, *value;
  float decay, strength;
  int key_size, value_size;
};

struct ExpSums {
  float weights;    // sum of e^z
  float exponents;  // sum of z * e^z
};

struct Tail {
  float mass;
  int64_t count;
};

// Every product kernel fills out[row][0..kPanel) for `count` rows, summing in input order, so an
// element does not depend on which rows it was computed with.
template <int Bits>
using QuantizedProduct = void(const ActivationBlock* const* rows, int count,
                              const WeightBlock<Bits>* panel, int blocks, float* out,
                              const void* next_panel);
template <typename T>
using FloatProduct = void(const float* const* rows, int count, const T* panel, size_t panel_stride,
                          int depth, float* out, size_t out_stride, bool accumulate);
// The inputs in 32 words of a table. In bf16 a word holds two, so each whole run of a row's inputs
// is given as its even ones and then its odd ones, which spares the kernels a shuffle.
template <typename T>
inline constexpr int kDotRun = 32 * sizeof(float) / sizeof(T);

template <typename T>
static constexpr int dot_place(int input, int width) {
  const int within = input % kDotRun<T>, run = input - within;
  const bool split = sizeof(T) == sizeof(Bf16) && run + kDotRun<T> <= width;
  return split ? run + within / 2 + within % 2 * 32 : input;
}

// out[row * out_stride + token] = rows[row] . table[token], with each input at its dot_place.
template <typename T>
using Dots = void(const float* rows, int count, const T* table, int tokens, int width, float* out,
                  size_t out_stride);
// Adds the listed rows times their weights to `sum`, which has each column at its dot_place.
template <typename T>
using AddRows = void(const T* table, size_t stride, const int32_t* ids, const float* weights,
                     int count, float* sum, int width);

// `next` is as long as `x`, and is fetched meanwhile.
template <typename T>
using Quantize = void(const T* x, int blocks, int zero, ActivationBlock* out, const T* next);

template <typename T>
using CopyPanel = void(const T* rows, size_t stride, int depth, int columns, float* out);

// Products with both sides in bf16. The right side is cut into strips of kStrip columns, the last
// padded to whole vectors, and a strip is [depth / 2][its columns][2].
inline constexpr int kStrip = 64;
inline constexpr int kPairLanes = 16;

// One query's running softmax. Its total is kept by lane, which spares each tile a reduction.
struct RunningSoftmax {
  float totals[kPairLanes];
  float peak;
  int begin, end;  // the keys that it sees in this tile
};

// Turns scores[count][kStrip] into weights, and shrinks sums[count][width] where a peak rises.
// The weights may take the place of the scores.
using Weigh = void(const float* scores, int count, RunningSoftmax* softmax, float* sums, int width,
                   float* weights);

struct PairKernels {
  void (*narrow)(const float* x, size_t n, Bf16* out);
  // Lays out rows [begin, end) as a right side, with zeros to complete the first and last pairs.
  void (*interleave)(const Bf16* rows, size_t stride, int begin, int end, int columns, Bf16* out);
  // `depth` is even, and `columns` a multiple of kPairLanes.
  void (*product)(const Bf16* rows, size_t stride, int count, const Bf16* strips, int depth,
                  int columns, float* out, size_t out_stride, bool accumulate);
};

// Columns in 16-bit codes, with a scale each. A word holds two neighbouring rows of one column.
struct WordMatrix {
  int32_t* words;  // [rows / 2][stride]
  int stride;
  float* scales;
};

// kStrip queries, one to a column, with their running softmax.
struct WordStrip {
  WordMatrix queries;
  float *peaks, *totals;
  float* sums;  // [head size][kStrip]
};

// Scales each column to a Euclidean `length`. It writes whole vectors of kPairLanes columns.
template <typename T>
using QuantizeColumns = void(const T* rows, size_t stride, int depth, int columns, float length,
                             const WordMatrix& out);

struct WordKernels {
  QuantizeColumns<float>* quantize_f32;
  QuantizeColumns<Bf16>* quantize_bf16;
  // Takes in a tile of `count` keys, one to a column, and their values, one to a row.
  void (*attend)(const WordMatrix& keys, const WordMatrix& values, int count, int size,
                 const WordStrip& strip);
};

extern const WordKernels kAvx512Words;

struct Kernels {
  const char* name;
  QuantizedProduct<4>* product_int4;
  QuantizedProduct<8>* product_int8;
  FloatProduct<float>* product_f32;
  FloatProduct<Bf16>* product_bf16;
  FloatProduct<float>* half_product_f32;  // for kPanel / 2 columns
  Weigh* weigh;
  const PairKernels* pairs;  // null without bf16 dot products
  const WordKernels* words;  // null where 16-bit integers are no faster than fp32
  Dots<float>* dots_f32;
  Dots<Bf16>* dots_bf16;
  // out[i] += row . table[ids[i]], with each input at its dot_place.
  void (*chosen_dots)(const float* row, const Bf16* table, size_t stride, const int32_t* ids,
                      int count, int width, float* out);
  AddRows<float>* add_rows_f32;
  AddRows<Bf16>* add_rows_bf16;
  Quantize<float>* quantize_f32;
  Quantize<Bf16>* quantize_bf16;
  void (*widen)(const Bf16* x, size_t n, float* out);
  CopyPanel<float>* copy_panel_f32;
  CopyPanel<Bf16>* copy_panel_bf16;
  void (*geglu)(float* gate, const float* up, size_t n);
  void (*swiglu)(float* gate, const float* up, size_t n);
  // Moves the state on, and then reads it with the query.
  void (*delta_step)(const DeltaStep& step, float* state, float* read);
  void (*soft_cap)(float* x, size_t n, float cap);
  void (*scale)(float* x, size_t n, float factor);
  // out = x / sqrt(mean(x^2) + epsilon) * weight; the weight may be null.
  void (*rms_norm)(const float* x, const float* weight, size_t n, float epsilon, float* out);
  float (*max)(const float* x, size_t n);
  // out = e^z with z = (x - shift) * factor, for x <= shift.
  ExpSums (*exp)(const float* x, size_t n, float shift, float factor, float* out);
  Tail (*below)(const float* x, size_t n, float threshold);
  // Lists the places where x is at least `floor`, and returns how many there are.
  int (*select)(const float* x, int n, float floor, int32_t* places);
};

Kernels scalar_kernels();
Kernels avx2_kernels();
Kernels avx_vnni_kernels();
Kernels avx_vnni_evex_kernels();
Kernels avx512_bw_kernels();
Kernels avx512_kernels();
Kernels avx512_bf16_kernels();
Kernels neon_kernels();
Kernels i8mm_kernels();

}  // namespace gemkiln
