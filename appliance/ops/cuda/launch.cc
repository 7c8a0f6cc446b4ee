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
// No more blocks than this for each multiprocessor are split, which bounds the scratch memory.
constexpr int kMaxWaves = 3;
// Loading its queries and writing its sums cost a block about as much as this many tiles.
constexpr int kTilesOfOverhead = 2;

bool is_on_edge(const Bf16* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

bool is_aligned(const Attention& a) {
  const std::initializer_list<const Bf16*> tensors{a.queries, a.keys, a.values, a.key_cache,
                                                   a.value_cache};
  return a.size * (a.has_codes ? 1 : sizeof(Bf16)) % 16 == 0 &&
         std::ranges::all_of(tensors, is_on_edge);
}

template <typename Shared>
void attend_with(const Kernel<PlannedAttention>& tiled, const Stream& stream, const Attention& a,
                 int multiprocessors, const Allocate& allocate) {
  const int query_blocks = divide_up(a.rows * (a.heads / a.kv_heads), Shared::kQueries);
  // The true lengths are on the device. These bound them, and stay fixed in a captured graph.
  const int tiles = a.table_width + (a.keys ? divide_up(a.rows, kPage) : 0);
  const int splits = choose_splits(query_blocks * a.kv_heads, tiles, multiprocessors);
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

Grid for_threads(size_t count) { return {int((count + kRowThreads - 1) / kRowThreads)}; }

void check_vocabulary(int tokens) {
  if (tokens < 1 || tokens > kMaxDrawBlocks * kDrawBlock) {
    throw std::invalid_argument("on CUDA, a vocabulary must have from 1 to 1,048,576 tokens");
  }
}

}  // namespace

int choose_splits(int blocks, int tiles, int multiprocessors) {
  const int most = std::min({kMaxSplits, tiles, kMaxWaves * multiprocessors / blocks});
  const auto time = [&](int splits) {
    const int waves = divide_up(blocks * splits, multiprocessors);
    return waves * (divide_up(tiles, splits) + kTilesOfOverhead);
  };
  int best = 1;
  for (int splits = 2; splits <= most; ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

void attend(const Stream& stream, const Attention& a, int multiprocessors,
            const Allocate& allocate) {
  if (a.size < 1 || a.size > Tiling512::kSize) {
    throw std::invalid_argument("on CUDA, a head's size must be from 1 to 512");
  }
  if (a.rows == 0) return;
  if (a.keys && a.pages > 0) stream.launch(kernel::store_rows, {a.rows}, a);
  if (a.size <= Tiling80::kSize && !a.has_codes) {
    attend_with<Tiling80>(kernel::attend_80, stream, a, multiprocessors, allocate);
  } else if (a.size <= Tiling256Few::kSize &&
             a.rows * (a.heads / a.kv_heads) <= Tiling256Few::kQueries) {
    attend_with<Tiling256Few>(kernel::attend_256_few, stream, a, multiprocessors, allocate);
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

void add_norm(const Stream& stream, const AddNorm& arguments) {
  stream.launch(kernel::add_norm_rows, {arguments.rows}, arguments);
}

void norm_heads(const Stream& stream, const NormHeads& h) {
  if (h.pairs < 1 || h.size % (2 * h.pairs)) {
    throw std::invalid_argument("a head must be a whole number of rotary parts");
  }
  const size_t heads = size_t(h.rows) * (h.heads + 2 * h.kv_heads);
  stream.launch(kernel::norm_heads, for_threads(heads * kWarp), h);
}

void gated_gelu(const Stream& stream, const GatedGelu& arguments) {
  stream.launch(kernel::open_gates, for_threads(arguments.count), arguments);
}

void route(const Stream& stream, const Route& r) {
  if (r.chosen < 1 || r.chosen > r.experts) {
    throw std::invalid_argument("a row must choose from one expert to all of them");
  }
  stream.launch(kernel::route_rows, for_threads(size_t(r.rows) * kWarp), r);
}

void delta_net(const Stream& stream, const DeltaNet& net) {
  if (std::max(net.key_size, net.value_size) > kDeltaSize) {
    throw std::invalid_argument("a DeltaNet's heads can have at most 128 dimensions");
  }
  stream.launch(kernel::delta_heads, {net.value_heads, net.sequences}, net);
}

void embed_softly(const Stream& stream, const SoftEmbedding& s, const Allocate& allocate) {
  check_vocabulary(s.tokens);
  if (s.rows == 0) return;
  const int groups = divide_up(s.tokens, kDrawBlock);
  const size_t places = size_t(groups) * kDrawBlock;
  const size_t bytes =
      places * s.rows * sizeof(Bf16) + (places + groups) * sizeof(int32_t) + s.rows * sizeof(float);
  Bf16* packed = static_cast<Bf16*>(allocate(bytes));
  int32_t* listed = reinterpret_cast<int32_t*>(packed + places * s.rows);
  const bool aligned = is_on_edge(s.table) && s.width * sizeof(Bf16) % 16 == 0;
  const PlannedSoftEmbedding plan{
      s,      aligned,         packed,
      listed, listed + places, reinterpret_cast<float*>(listed + places + groups)};
  stream.launch(kernel::find_floors, {s.rows}, plan);
  stream.launch(kernel::list_tokens, {groups}, plan);
  stream.launch(kernel::mix_tokens, {divide_up(s.width, kMixColumns), divide_up(s.rows, kMixRows)},
                plan);
}

}  // namespace gemkiln::cuda
