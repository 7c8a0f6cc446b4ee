// What every CPU operation runs on: micro-kernels, threads and reusable memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>

#include "simd/kernels.h"

namespace gemkiln {

using Task = std::function<void(int)>;

// Work is cut into tasks by shape alone, never by thread count, so results do not depend on it.
struct Machine {
  const Kernels& kernels;
  std::function<void(int count, const Task&)> parallel;

  // Runs body(begin, end) over [0, total) in pieces of `step`.
  template <typename Body>
  void for_ranges(int total, int step, const Body& body) const {
    parallel((total + step - 1) / step,
             [&](int task) { body(task * step, std::min(total, (task + 1) * step)); });
  }
};

constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return divide_up(value, unit) * unit; }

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

}  // namespace gemkiln
