#include "cpu/experts.h"

#include <cmath>
#include <numeric>
#include <span>

namespace gemkiln {
namespace {

constexpr int kPanelsPerTask = 2;
// The experts are summed in this many teams, which fixes the order of additions.
constexpr int kTeams = 4;

// A slot is one choice of one row. Slots are sorted by expert, and a group is a run of them.
struct Group {
  size_t expert;
  int first;
  int count;
};

struct Slots {
  std::vector<int> rows;
  std::vector<float> weights;
  std::vector<Group> groups;
};

Slots sort_by_expert(const std::vector<Choice>& choices, const std::vector<int>& rows, int experts,
                     int top_k, int height) {
  const auto choices_of = [&](size_t row) {
    return std::span(choices).subspan(row * top_k, top_k);
  };
  std::vector<int> next(experts + 1);
  for (const int row : rows) {
    for (const Choice& choice : choices_of(row)) ++next[choice.expert + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  Slots slots{std::vector<int>(next.back()), std::vector<float>(next.back()), {}};
  for (int expert = 0; expert < experts; ++expert) {
    for (int first = next[expert]; first < next[expert + 1]; first += height) {
      slots.groups.push_back({size_t(expert), first, std::min(height, next[expert + 1] - first)});
    }
  }
  for (const int row : rows) {
    for (const Choice& choice : choices_of(row)) {
      const int slot = next[choice.expert]++;
      slots.rows[slot] = row;
      slots.weights[slot] = choice.weight;
    }
  }
  return slots;
}

// An insertion that never trusts a comparison to be consistent, as a logit may be NaN.
void choose_top(const float* logits, int experts, int top_k, Choice* top) {
  for (int expert = 0; expert < experts; ++expert) {
    int place = std::min(expert, top_k);
    for (; place > 0 && logits[expert] > top[place - 1].weight; --place) {
      if (place < top_k) top[place] = top[place - 1];
    }
    if (place < top_k) top[place] = {expert, logits[expert]};
  }
}

// `input_of` gives a slot's `width` inputs.
template <typename Input>
void reduce(const Machine& machine, const LowRankUpdate& update, const Slots& slots, int width,
            const Input& input_of) {
  if (!update) return;
  machine.parallel(slots.groups.size(), [&](int task) {
    const Group& group = slots.groups[task];
    const float* inputs[kRowTile];
    for (int i = 0; i < group.count; ++i) inputs[i] = input_of(group.first + i);
    update.reduce(group.expert, group.first, group.count, inputs, width, &slots.rows[group.first]);
  });
}

// `unrounded`, unless it is null, gets a copy of `inner` in fp32.
void expand(const Machine& machine, const Activations& input, const LowRankUpdate& update,
            const Slots& slots, int blocks, bool silu, const Activations& inner, float* unrounded) {
  const int groups = slots.groups.size();
  machine.parallel(groups * blocks, [&](int task) {
    const auto gate_panel = [&](int of_task) {
      return 2 * (slots.groups[of_task / blocks % groups].expert * blocks + of_task % blocks);
    };
    const Group& group = slots.groups[task / blocks];
    const int* rows = &slots.rows[group.first];
    alignas(64) float gate[kRowTile * kPanel], up[kRowTile * kPanel];
    input.multiply(rows, group.count, gate_panel(task), gate_panel(task) + 1, gate);
    input.multiply(rows, group.count, gate_panel(task) + 1, gate_panel(task + 1), up);
    update.add(group.first, group.count, gate_panel(task), gate);
    update.add(group.first, group.count, gate_panel(task) + 1, up);
    (silu ? machine.kernels.swiglu : machine.kernels.geglu)(gate, up, group.count * kPanel);
    for (int i = 0; unrounded && i < group.count; ++i) {
      const size_t block = size_t(group.first + i) * blocks + task % blocks;
      std::copy_n(gate + i * kPanel, kPanel, unrounded + block * kBlock);
    }
    inner.store_tile(group.first, task % blocks, gate, group.count);
  });
}

// Adds some groups, in order, to sums[row][kPanelsPerTask * kPanel] for panels [begin, end).
void add_groups(const Activations& inner, const LowRankUpdate& update, const Slots& slots,
                std::span<const Group> groups, int panels, int begin, int end, float* sums) {
  for (size_t g = 0; g < groups.size(); ++g) {
    const Group& group = groups[g];
    const size_t following = g + 1 < groups.size() ? groups[g + 1].expert * panels + begin
                                                   : groups[0].expert * panels + end % panels;
    int listed[kRowTile];
    std::iota(listed, listed + group.count, group.first);
    for (int panel = begin; panel < end; ++panel) {
      const size_t index = group.expert * panels + panel;
      alignas(64) float tile[kRowTile * kPanel];
      inner.multiply(listed, group.count, index, panel + 1 < end ? index + 1 : following, tile);
      update.add(group.first, group.count, index, tile);
      for (int i = 0; i < group.count; ++i) {
        float* sum =
            sums + (size_t(slots.rows[listed[i]]) * kPanelsPerTask + panel - begin) * kPanel;
        const float weight = slots.weights[listed[i]];
        for (int column = 0; column < kPanel; ++column) {
          sum[column] += weight * tile[i * kPanel + column];
        }
      }
    }
  }
}

// A task owns one team's sums for some columns of every row: no two threads share a sum, and a
// thread's consecutive tasks find the team's activations in its cache.
void contract(const Machine& machine, const Activations& inner, const LowRankUpdate& update,
              const Slots& slots, int experts, int panels, int rows, int width, float* out) {
  constexpr int kColumns = kPanelsPerTask * kPanel;
  const int strips = divide_up(panels, kPanelsPerTask);
  const size_t size = size_t(rows) * kColumns;
  thread_local Scratch scratch;
  float* partial = scratch.take<float>(kTeams * strips * size);
  const auto team_of = [&](const Group& group) { return int(group.expert * kTeams / experts); };
  machine.parallel(kTeams * strips, [&](int task) {
    const int begin = task % strips * kPanelsPerTask;
    std::fill_n(partial + task * size, size, 0.0f);
    add_groups(inner, update, slots,
               std::ranges::equal_range(slots.groups, task / strips, {}, team_of), panels, begin,
               std::min(panels, begin + kPanelsPerTask), partial + task * size);
  });
  machine.for_rows(rows, [&](size_t begin, size_t end) {
    for (int strip = 0; strip < strips; ++strip) {
      const int kept = std::min(kColumns, width - strip * kColumns);
      for (size_t row = begin; row < end; ++row) {
        const float* parts = partial + strip * size + row * kColumns;
        float* __restrict sums = out + row * width + strip * kColumns;
        for (int column = 0; column < kept; ++column) {
          float sum = 0;
          for (int team = 0; team < kTeams; ++team) sum += parts[team * strips * size + column];
          sums[column] = sum;
        }
      }
    }
  });
}

}  // namespace

std::vector<Choice> route(const Machine& machine, const float* logits, const float* expert_scales,
                          int rows, int experts, int top_k) {
  std::vector<Choice> choices(size_t(rows) * top_k);
  machine.for_rows(rows, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      Choice* top = &choices[size_t(row) * top_k];
      choose_top(logits + size_t(row) * experts, experts, top_k, top);
      const float peak = top[0].weight;
      float total = 0;
      for (int i = 0; i < top_k; ++i) total += top[i].weight = std::exp(top[i].weight - peak);
      for (int i = 0; i < top_k; ++i) top[i].weight *= expert_scales[top[i].expert] / total;
    }
  });
  return choices;
}

void mix_experts(const Machine& machine, const float* x, int rows, int width,
                 const ExpertWeights& weights, const std::vector<Choice>& choices, int top_k,
                 float* out) {
  static_assert(kPanel == kBlock, "one panel of gates becomes one block of the down projection");
  thread_local Scratch input_scratch, inner_scratch, gate_up_scratch, down_scratch,
      unrounded_scratch;
  const int height = machine.piece(choices.size(), weights.down.blocks, kRowTile, 16);
  const std::vector<int> live = nonzero_rows(x, rows, width);
  const Slots slots = sort_by_expert(choices, live, weights.experts, top_k, height);
  const Activations input(machine.kernels, weights.gate_up, rows, input_scratch);
  const Activations inner(machine.kernels, weights.down, choices.size(), inner_scratch);
  input.store_all(machine, x, live, width);
  const LowRankUpdate gate_up(machine.kernels, weights.gate_up_adapter, choices.size(),
                              gate_up_scratch);
  const LowRankUpdate down(machine.kernels, weights.down_adapter, choices.size(), down_scratch);
  const size_t depth = weights.down.blocks * kBlock;
  float* unrounded = down ? unrounded_scratch.take<float>(choices.size() * depth) : nullptr;
  reduce(machine, gate_up, slots, width,
         [&](int slot) { return x + size_t(slots.rows[slot]) * width; });
  expand(machine, input, gate_up, slots, weights.down.blocks, weights.silu, inner, unrounded);
  reduce(machine, down, slots, depth, [&](int slot) { return unrounded + slot * depth; });
  const auto whole = [](const Choice& choice) { return choice.weight == 1; };
  if (weights.experts == 1 && !down && std::ranges::all_of(choices, whole)) {
    if (live.size() < size_t(rows)) std::fill_n(out, size_t(rows) * width, 0.0f);
    std::vector<int> all(live.size());
    std::iota(all.begin(), all.end(), 0);
    inner.multiply_all(machine, all, live, width, out, width);
  } else {
    contract(machine, inner, down, slots, weights.experts, weights.down.panels, rows, width, out);
  }
}

}  // namespace gemkiln
