// Approximations that save time. docs/operators.md gives the bound of each.
#pragma once

#include <cstddef>

namespace gemkiln {

struct Shortcuts {
  bool int4_head = false;
  bool int8_head = false;
  bool bf16_head = false;
  bool sparse_embedding = false;
  bool bf16_embedding = false;
  bool int16_tower = false;
  bool int16_canvas = false;
};

// Null past the last.
const char* shortcut_name(size_t index);

// Those that GEMKILN_SHORTCUTS lists, or else the usual ones. The int16 ones are not among them:
// the layers after them magnify any change, so they have no bound on the entropy.
Shortcuts chosen_shortcuts();

}  // namespace gemkiln
