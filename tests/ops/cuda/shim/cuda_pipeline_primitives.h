// Stands in for NVIDIA's header of this name.
#pragma once

#include "builtins.h"

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  if (bytes != 4 && bytes != 8 && bytes != 16) shim::fail("a copy has a size that does not exist");
  if (uintptr_t(to) % bytes || uintptr_t(from) % bytes) shim::fail("a copy is misaligned");
  if (!shim::is_shared(to) || shim::is_shared(from)) shim::fail("a copy is not global to shared");
  shim::start_copy(to, from, bytes);
}

inline void __pipeline_commit() { shim::commit_copies(); }
inline void __pipeline_wait_prior(size_t groups) { shim::await_copies(groups); }
