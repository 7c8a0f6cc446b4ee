#include "cuda/launch.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/draw.h"
#include "cpu/pages.h"

namespace gemkiln::cuda {
namespace {

static_assert(kPage == gemkiln::kPage && kDrawBlock == gemkiln::kDrawBlock);

// Beyond this, merging the splits would take longer than they do.
constexpr int kMaxSplits = 64;

bool is_aligned(const Attention& a) {
  const auto on_edge = [](const Bf16* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; };
  const std::initializer_list<const Bf16*> tensors{a.queries, a.keys, a.values, a.key_cache,
                                                   a.value_cache};
  return a.size * sizeof(Bf16) % 16 == 0 && std::ranges::all_of(tensors, on_edge);
}

template <typename Shared>
void attend_with(const Kernel<PlannedAttention>& tiled, const Stream& stream, const Attention& a,
                 int multiprocessors, const Allocate& allocate) {
  const int query_blocks = divide_up(a.rows * (a.heads / a.kv_heads), Shared::kQueries);
  // The true lengths are on the device. These bound them, and stay fixed in a captured graph.
  const int tiles = a.table_width + (a.keys ? divide_up(a.rows, kPage) : 0);
  const int room = 2 * multiprocessors / (query_blocks * a.kv_heads);
  const int splits = std::clamp(std::min(room, tiles), 1, kMaxSplits);
  PlannedAttention plan{a, is_aligned(a), splits, nullptr, nullptr};
  if (splits > 1) {
    const size_t count = size_t(a.rows) * a.heads * splits;
    plan.partials =
        static_cast<Partial*>(allocate(count * (sizeof(Partial) + a.size * sizeof(float))));
    plan.sums = reinterpret_cast<float*>(plan.partials + count);
  }
  stream.launch(tiled, {query_blocks, a.kv_heads, splits}, plan);
  if (splits > 1) stream.launch(kernel::merge_splits, {a.rows * a.heads}, plan);
}

void check_vocabulary(int tokens) {
  if (tokens < 1 || tokens > kMaxDrawBlocks * kDrawBlock) {
    throw std::invalid_argument("on CUDA, a vocabulary must have from 1 to 1,048,576 tokens");
  }
}

}  // namespace

void attend(const Stream& stream, const Attention& a, int multiprocessors,
            const Allocate& allocate) {
  if (a.size < 1 || a.size > Tiling512::kSize) {
    throw std::invalid_argument("on CUDA, a head's size must be from 1 to 512");
  }
  if (a.rows == 0) return;
  if (a.keys && a.pages > 0) stream.launch(kernel::store_rows, {a.rows}, a);
  if (a.size <= Tiling80::kSize) {
    attend_with<Tiling80>(kernel::attend_80, stream, a, multiprocessors, allocate);
  } else if (a.size <= Tiling256::kSize) {
    attend_with<Tiling256>(kernel::attend_256, stream, a, multiprocessors, allocate);
  } else {
    attend_with<Tiling512>(kernel::attend_512, stream, a, multiprocessors, allocate);
  }
}

void sample(const Stream& stream, const Sample& arguments) {
  check_vocabulary(arguments.tokens);
  stream.launch(kernel::sample_rows, {arguments.rows}, arguments);
}

void draw(const Stream& stream, const Draw& arguments) {
  check_vocabulary(arguments.tokens);
  stream.launch(kernel::draw_rows, {arguments.rows}, arguments);
}

}  // namespace gemkiln::cuda
