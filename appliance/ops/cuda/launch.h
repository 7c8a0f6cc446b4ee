// Plans each operation's launches, from shapes alone. All throw on a shape they cannot take.
#pragma once

#include <functional>

#include "cuda/driver.h"

namespace gemkiln::cuda {

// Device memory that stays ours until the stream has passed the operation.
using Allocate = std::function<void*(size_t bytes)>;

// Stores the writing rows, then fills `out`. With too few queries to occupy `multiprocessors`, it
// splits their keys among blocks, and allocates once.
void attend(const Stream& stream, const Attention& attention, int multiprocessors,
            const Allocate& allocate);
void sample(const Stream& stream, const Sample& arguments);
void draw(const Stream& stream, const Draw& arguments);

}  // namespace gemkiln::cuda
