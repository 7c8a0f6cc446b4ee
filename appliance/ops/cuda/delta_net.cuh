// Gated DeltaNet, as cpu/delta_net.cc computes it. A block takes one value head of one sequence,
// and keeps its state in shared memory, with a column for each thread.
#pragma once

#include "cuda/threads.cuh"

namespace gemkiln::cuda {

class DeltaBlock {
 public:
  __device__ explicit DeltaBlock(const DeltaNet& net)
      : net_(net), passage_(net.passages[blockIdx.y]), head_(blockIdx.x), own_(threadIdx.x) {}

  __device__ __forceinline__ void run() const {
    if (!net_.fits(passage_)) return;
    auto& state = shared_as<DeltaState>().state;
    const int height = own_ < net_.value_size ? net_.key_size : 0;
    for (int k = 0; k < height; ++k) {
      state[k][own_] = passage_.source < 0 ? 0 : stored(passage_.source, k);
    }
    const int count = passage_.kept + passage_.rows;
    for (int step = 0; step <= count; ++step) {
      if (step == count - passage_.logged) {
        for (int k = 0; k < height; ++k) stored(passage_.target, k) = state[k][own_];
      }
      if (step == count) break;
      const float read = advance(step);
      if (step >= passage_.kept) write_row(passage_.first_row + step - passage_.kept, read);
    }
    write_log(count - passage_.logged);
  }

 private:
  __device__ __forceinline__ float& stored(size_t page, int k) const {
    const size_t row = (page * net_.value_heads + head_) * net_.key_size + k;
    return net_.states[row * net_.value_size + own_];
  }

  // Lines are numbered as in the source's log, and the batch's rows follow those that are kept.
  __device__ __forceinline__ float input(int line, int column) const {
    const int row = line - (net_.taps - 1 + passage_.kept);
    if (row < 0) {
      if (passage_.source < 0) return 0;
      const size_t at = size_t(passage_.source) * net_.log_lines + line;
      return net_.logs[at * net_.line_width() + column];
    }
    const size_t at = passage_.first_row + row;
    if (column < net_.channels) return net_.mixed[at * net_.channels + column];
    const int head = column - net_.channels, heads = net_.value_heads;
    return head < heads ? net_.decays[at * heads + head]
                        : net_.strengths[at * heads + head - heads];
  }

  __device__ __forceinline__ float convolved(int step, int channel) const {
    float sum = 0;
    for (int tap = 0; tap < net_.taps; ++tap) {
      sum += net_.filter[channel * net_.taps + tap] * input(step + tap, channel);
    }
    return sum / (1 + expf(-sum));
  }

  __device__ __forceinline__ float squares(float value) const {
    return across_block(shared_as<DeltaState>().exchange, value * value, Sum{});
  }

  // Returns this thread's part of what the step's query reads.
  __device__ __forceinline__ float advance(int step) const {
    DeltaState& shared = shared_as<DeltaState>();
    const int size = net_.key_size, key_width = net_.key_heads * size, line = step + net_.taps - 1;
    const int channel = head_ / (net_.value_heads / net_.key_heads) * size + own_;
    const float query = own_ < size ? convolved(step, channel) : 0;
    const float key = own_ < size ? convolved(step, key_width + channel) : 0;
    // The sums' barriers also keep these from changing while the last step still reads them.
    shared.query[own_] = query / sqrtf((squares(query) + kLengthEpsilon) * size);
    shared.key[own_] = key / sqrtf(squares(key) + kLengthEpsilon);
    __syncthreads();
    if (own_ >= net_.value_size) return 0;
    const float value = convolved(step, 2 * key_width + head_ * net_.value_size + own_);
    const float time = input(line, net_.channels + head_) + net_.biases[head_];
    const float decay =
        expf(-expf(net_.log_rates[head_]) * (time > 20 ? time : log1pf(expf(time))));
    const float strength = 1 / (1 + expf(-input(line, net_.channels + net_.value_heads + head_)));
    float recalled = 0, read = 0;
    for (int k = 0; k < size; ++k) recalled = fmaf(shared.key[k], shared.state[k][own_], recalled);
    const float change = strength * (value - decay * recalled);
    for (int k = 0; k < size; ++k) {
      float& entry = shared.state[k][own_];
      entry = fmaf(shared.key[k], change, decay * entry);
      read = fmaf(shared.query[k], entry, read);
    }
    return read;
  }

  __device__ __forceinline__ void write_row(size_t row, float read) const {
    const float factor = 1 / sqrtf(squares(read) / net_.value_size + net_.epsilon);
    if (own_ >= net_.value_size) return;
    const size_t at = (row * net_.value_heads + head_) * net_.value_size + own_;
    const float gate = net_.gates[at];
    net_.out[at] = gate / (1 + expf(-gate)) * (read * factor * net_.weight[own_]);
  }

  // A sequence's blocks share the columns.
  __device__ __forceinline__ void write_log(int first_line) const {
    const int width = net_.line_width(), stride = net_.value_heads * kDeltaSize;
    float* log = net_.logs + size_t(passage_.target) * net_.log_lines * width;
    for (int line = 0; line < net_.taps - 1 + passage_.logged; ++line) {
      for (int column = head_ * kDeltaSize + own_; column < width; column += stride) {
        log[line * width + column] = input(first_line + line, column);
      }
    }
  }

  const DeltaNet& net_;
  const Passage passage_;
  const int head_, own_;
};

}  // namespace gemkiln::cuda
