// Plans each operation's launches, from shapes alone. All throw on a shape they cannot take.
#pragma once

#include <functional>

#include "cuda/driver.h"

namespace gemkiln::cuda {

// Device memory that stays ours until the stream has passed the operation.
using Allocate = std::function<void*(size_t bytes)>;

// Among how many blocks to divide the `tiles` that each of `blocks` reads, so that they end
// soonest. A multiprocessor runs one block at a time, so a last wave that is part empty costs a
// whole one.
int choose_splits(int blocks, int tiles, int multiprocessors);

// Stores the writing rows, then fills `out`. With too few queries to occupy `multiprocessors`, it
// splits their keys among blocks, and allocates once.
void attend(const Stream& stream, const Attention& attention, int multiprocessors,
            const Allocate& allocate);
void sample(const Stream& stream, const Sample& arguments);
void draw(const Stream& stream, const Draw& arguments);
void add_norm(const Stream& stream, const AddNorm& arguments);
void norm_heads(const Stream& stream, const NormHeads& arguments);
void gated_gelu(const Stream& stream, const GatedGelu& arguments);
void route(const Stream& stream, const Route& arguments);
// A passage that does not fit is skipped, since only the device can read it.
void delta_net(const Stream& stream, const DeltaNet& arguments);
// Allocates once, about as much as the probabilities take.
void embed_softly(const Stream& stream, const SoftEmbedding& arguments, const Allocate& allocate);

}  // namespace gemkiln::cuda
