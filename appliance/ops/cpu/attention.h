// Attention over a paged cache and over rows of the batch, with an online softmax.
#pragma once

#include "cpu/heads.h"

namespace gemkiln {

// Tokens per page, and so keys per tile: tiles fall on the same positions in any chunking.
inline constexpr int kPage = 64;

// What one row sees, as half-open ranges. A row that writes finds its own key in the cache.
struct Visible {
  int32_t cache_begin, cache_end;  // positions in its sequence
  int32_t batch_begin, batch_end;  // rows of this batch
};

struct AttentionRows {
  int count;
  const float* queries;  // [rows][heads][size]
  const float* keys;     // [rows][kv_heads][size]
  const float* values;
  const int32_t* positions;
  const int32_t* sequences;
  const int32_t* writes;
  const Visible* visible;
};

template <typename T>
struct PagedCache {
  T* keys;    // [pages][kv_heads][size][kPage]: transposed, so that a vector spans keys
  T* values;  // [pages][kv_heads][kPage][size]
  int pages;
  const int32_t* table;  // [sequences][table_width]; negative where no page is held
  int sequences;
  int table_width;
};

// Stores the writing rows, then fills out[rows][heads][size]. Throws on a range without a page.
template <typename T>
void attend(const Machine& machine, const AttentionRows& rows, const HeadShape& shape,
            const PagedCache<T>& cache, float* out);

}  // namespace gemkiln
