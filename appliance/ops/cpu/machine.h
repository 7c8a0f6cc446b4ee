// What every CPU operation runs on: micro-kernels, threads and reusable memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>

#include "cpu/shortcuts.h"
#include "simd/kernels.h"

namespace gemkiln {

using Task = std::function<void(int)>;

constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return divide_up(value, unit) * unit; }

// Threads take tasks as they come free. The order of a sum is fixed by shape alone, never by the
// cut into tasks, so results do not depend on the thread count.
struct Machine {
  const Kernels& kernels;
  std::function<void(int count, const Task&)> parallel;
  Shortcuts shortcuts = {};
  int threads = 1;  // the most that may take tasks

  // The size, halved from `most` down to `least`, of the pieces of `total` that give each thread
  // several tasks when there are `others` for each piece. A slow core then holds up little.
  int piece(int total, int others, int most, int least) const {
    int size = most;
    while (size / 2 >= least && int64_t{divide_up(total, size)} * others < 4 * threads) size /= 2;
    return size;
  }

  // Runs body(begin, end) over [0, total) in pieces of `step`.
  template <typename Body>
  void for_ranges(int total, int step, const Body& body) const {
    parallel((total + step - 1) / step,
             [&](int task) { body(task * step, std::min(total, (task + 1) * step)); });
  }

  // The same for work that is cheap on each row.
  template <typename Body>
  void for_rows(int rows, const Body& body) const {
    for_ranges(rows, piece(rows, 1, 8, 1), body);
  }
};

// Uninitialised memory that only grows. Held thread_local, it spares each step its page faults.
// Tasks must be given the pointer: naming the variable in one would reach that thread's own.
class Scratch {
 public:
  template <typename T>
  T* take(size_t count) {
    if (count * sizeof(T) > size_) grow(count * sizeof(T));
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };

  void grow(size_t size) {
    data_.reset();
    size_ = 0;
    void* data = nullptr;
    if (posix_memalign(&data, size >= kHugePage ? kHugePage : 64, size)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
#endif
    data_.reset(data);
    size_ = size;
  }

  std::unique_ptr<void, Free> data_;
  size_t size_ = 0;
};

// The kernel for weights of type T.
template <typename T>
FloatProduct<T>* float_product(const Kernels& kernels) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return kernels.product_f32;
  } else {
    return kernels.product_bf16;
  }
}

// out[depth][kPanel] = the first `columns` of each row in fp32, and then zeros.
template <typename T>
void copy_panel(const Kernels& kernels, const T* rows, size_t stride, int depth, int columns,
                float* out) {
  if constexpr (sizeof(T) == sizeof(float)) {
    kernels.copy_panel_f32(rows, stride, depth, columns, out);
  } else {
    kernels.copy_panel_bf16(rows, stride, depth, columns, out);
  }
}

}  // namespace gemkiln
