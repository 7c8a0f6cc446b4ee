#include "cpu/shortcuts.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string>

namespace gemkiln {
namespace {

struct Named {
  const char* name;
  bool Shortcuts::* flag;
  bool usual = true;
};

constexpr Named kShortcuts[] = {{"int4_head", &Shortcuts::int4_head},
                                {"int8_head", &Shortcuts::int8_head},
                                {"bf16_head", &Shortcuts::bf16_head},
                                {"sparse_embedding", &Shortcuts::sparse_embedding},
                                {"bf16_embedding", &Shortcuts::bf16_embedding},
                                {"int16_tower", &Shortcuts::int16_tower, false},
                                {"int16_canvas", &Shortcuts::int16_canvas, false}};

}  // namespace

const char* shortcut_name(size_t index) {
  return index < std::size(kShortcuts) ? kShortcuts[index].name : nullptr;
}

Shortcuts chosen_shortcuts() {
  const char* variable = std::getenv("GEMKILN_SHORTCUTS");
  const std::string wanted = variable ? variable : "";
  Shortcuts chosen;
  for (const Named& shortcut : kShortcuts)
    chosen.*shortcut.flag = wanted == "all" || (wanted.empty() && shortcut.usual);
  std::istringstream names(wanted == "none" || wanted == "all" ? "" : wanted);
  for (std::string name; std::getline(names, name, ',');) {
    const Named* found = std::ranges::find(kShortcuts, name, &Named::name);
    if (found == std::end(kShortcuts)) {
      throw std::invalid_argument("GEMKILN_SHORTCUTS names \"" + name + "\", which is no shortcut");
    }
    chosen.*found->flag = true;
  }
  return chosen;
}

}  // namespace gemkiln
