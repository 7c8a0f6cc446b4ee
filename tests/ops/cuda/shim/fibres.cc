#include "fibres.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

uint3 threadIdx, blockIdx, blockDim;
alignas(128) unsigned char dynamic_shared[shim::kMaxSharedBytes];

// Here the sanitizers would only cost time, and would take a switch for a stack's end.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

namespace shim {
namespace {

enum class Waits { kForWarp, kForBlock, kEnded };

struct Copy {
  void* to;
  const void* from;
  size_t bytes, group;
};

struct Fibre {
  void* resume[5];
  bool started;
  Waits waits;
  int line;
  Collective collective;
  void* brought;
  Copy copies[32];
  size_t pending, groups;
};

Fibre fibres[kMaxThreads];
void* scheduler[5];
void (*running_kernel)(void*);
void* running_arguments;

UNCHECKED unsigned random_below(unsigned count) {
  static uint64_t state = 1;
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % count;
}

UNCHECKED void shuffle(unsigned* order, unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    const unsigned other = random_below(i + 1);
    order[i] = i;
    order[i] = order[other];
    order[other] = i;
  }
}

// swapcontext makes a system call, and there are millions of switches.
UNCHECKED __attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

UNCHECKED __attribute__((noinline)) void wait(Waits waits, int line, Collective collective,
                                              void* brought) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.waits = waits;
  fibre.line = line;
  fibre.collective = collective;
  fibre.brought = brought;
  if (!__builtin_setjmp(fibre.resume)) jump(scheduler);
}

UNCHECKED void work() {
  for (;;) {
    running_kernel(running_arguments);
    if (fibres[threadIdx.x].pending) fail("a thread ended with a copy under way");
    wait(Waits::kEnded, 0, nullptr, nullptr);
  }
}

UNCHECKED __attribute__((noinline)) void start(Fibre& fibre) {
  constexpr size_t kStack = 256 << 10;
  static ucontext_t context;
  getcontext(&context);
  void* stack = mmap(nullptr, kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED) fail("there is no memory for a stack");
  context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = kStack};
  makecontext(&context, work, 0);
  fibre.started = true;
  setcontext(&context);
}

UNCHECKED __attribute__((noinline)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  fibres[thread].started ? jump(fibres[thread].resume) : start(fibres[thread]);
}

UNCHECKED bool together(const Fibre& a, const Fibre& b) {
  return a.waits == b.waits && a.line == b.line && a.collective == b.collective;
}

UNCHECKED void run_warp(unsigned first) {
  for (;;) {
    const unsigned flip = random_below(kLanes);
    for (unsigned lane = 0; lane < kLanes; ++lane) resume(first + (lane ^ flip));
    void* brought[kLanes];
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (!together(fibres[first], fibres[first + lane])) fail("a warp's lanes did not all meet");
      brought[lane] = fibres[first + lane].brought;
    }
    if (fibres[first].waits != Waits::kForWarp) return;
    if (fibres[first].collective) fibres[first].collective(brought);
  }
}

UNCHECKED void run_block() {
  const unsigned warps = blockDim.x / kLanes;
  do {
    unsigned order[kMaxThreads / kLanes];
    shuffle(order, warps);
    for (unsigned i = 0; i < warps; ++i) run_warp(order[i] * kLanes);
    for (unsigned warp = 0; warp < warps; ++warp) {
      if (!together(fibres[0], fibres[warp * kLanes])) fail("a block's warps did not all meet");
    }
  } while (fibres[0].waits != Waits::kEnded);
}

}  // namespace

UNCHECKED void fail(const char* message) {
  std::fprintf(stderr, "In block (%u, %u, %u), %s.\n", blockIdx.x, blockIdx.y, blockIdx.z, message);
  std::_Exit(1);
}

bool is_shared(const void* address) {
  return uintptr_t(address) - uintptr_t(dynamic_shared) < kMaxSharedBytes;
}

UNCHECKED void meet_warp(int line, Collective collective, void* brought) {
  wait(Waits::kForWarp, line, collective, brought);
}

UNCHECKED void meet_block(int line) { wait(Waits::kForBlock, line, nullptr, nullptr); }

void start_copy(void* to, const void* from, size_t bytes) {
  Fibre& fibre = fibres[threadIdx.x];
  if (fibre.pending == sizeof(fibre.copies) / sizeof(Copy)) fail("too many copies are under way");
  std::memset(to, 0xFF, bytes);
  fibre.copies[fibre.pending++] = {to, from, bytes, fibre.groups};
}

void commit_copies() { ++fibres[threadIdx.x].groups; }

void await_copies(size_t groups_left) {
  Fibre& fibre = fibres[threadIdx.x];
  size_t kept = 0;
  for (size_t i = 0; i < fibre.pending; ++i) {
    const Copy copy = fibre.copies[i];
    if (copy.group + groups_left < fibre.groups) {
      std::memcpy(copy.to, copy.from, copy.bytes);
    } else {
      fibre.copies[kept++] = copy;
    }
  }
  fibre.pending = kept;
}

void run_grid(uint3 grid, unsigned threads, size_t shared_bytes, void (*kernel)(void*),
              void* arguments) {
  running_kernel = kernel;
  running_arguments = arguments;
  blockDim = {threads, 1, 1};
  ASAN_UNPOISON_MEMORY_REGION(dynamic_shared, shared_bytes);
  ASAN_POISON_MEMORY_REGION(dynamic_shared + shared_bytes, kMaxSharedBytes - shared_bytes);
  const unsigned blocks = grid.x * grid.y * grid.z;
  unsigned* order = new unsigned[blocks];
  shuffle(order, blocks);
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx = {order[i] % grid.x, order[i] / grid.x % grid.y, order[i] / grid.x / grid.y};
    std::memset(dynamic_shared, 0xFF, shared_bytes);
    run_block();
  }
  delete[] order;
}

}  // namespace shim
