// Attention over a paged cache and over rows of the batch, with an online softmax.
#pragma once

#include "cpu/pages.h"

namespace gemkiln {

// What one row sees, as half-open ranges. A row that writes finds its own key in the cache.
struct Visible {
  int32_t cache_begin, cache_end;  // positions in its sequence
  int32_t batch_begin, batch_end;  // rows of this batch

  bool operator==(const Visible&) const = default;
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
  T* keys;  // [pages][kv_heads], each laid out by Pages<T>
  T* values;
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
