// Runs a block's threads as fibres, in an order that changes at every meeting.
//
// A warp runs alone until it needs the rest of its block, and a lane until it needs the rest of
// its warp. So a thread gets as far ahead as the barriers let it, and a missing one shows.
#pragma once

#include <cstddef>

struct uint3 {
  unsigned x, y, z;
};
extern uint3 threadIdx, blockIdx, blockDim;

namespace shim {

inline constexpr int kLanes = 32, kMaxThreads = 1024;
// What a block may have on the sm_120 family, the least among our devices.
inline constexpr size_t kMaxSharedBytes = 99 * 1024;

[[noreturn]] void fail(const char* message);
bool is_shared(const void* address);

// Runs once for a warp, with what each of its lanes brought.
using Collective = void (*)(void* const* lanes);

// Both fail unless every thread concerned comes to the same line.
void meet_warp(int line, Collective collective, void* brought);
void meet_block(int line);

// The destination holds NaN from the start of a copy until its own thread waits for it.
void start_copy(void* to, const void* from, size_t bytes);
void commit_copies();
void await_copies(size_t groups_left);

// Blocks run in a random order too, and each finds NaN in its shared memory.
void run_grid(uint3 grid, unsigned threads, size_t shared_bytes, void (*kernel)(void*),
              void* arguments);

}  // namespace shim
