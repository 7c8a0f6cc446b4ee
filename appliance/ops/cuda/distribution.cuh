// A row of logits as a distribution: its entropy, its argmax, and the draw of cpu/draw.h.
#pragma once

#include "cpu/noise.h"
#include "cuda/threads.cuh"

namespace gemkiln::cuda {

struct Moments {
  float mass;       // the sum of e^z
  float exponents;  // the sum of z * e^z

  __device__ Moments operator+(Moments other) const {
    return {mass + other.mass, exponents + other.exponents};
  }
};

// What a limit on the gap, a token's distance below the peak, keeps and drops.
struct Cut {
  int kept = 0;
  float dropped_mass = 0;
  float last_kept = 0, first_dropped = INFINITY;

  __device__ Cut operator+(Cut other) const {
    return {kept + other.kept, dropped_mass + other.dropped_mass, fmaxf(last_kept, other.last_kept),
            fminf(first_dropped, other.first_dropped)};
  }
};

// `Logits` maps a token to its logit. Every thread of the block must make the same calls.
template <typename Logits>
class Distribution {
 public:
  // The one pass over the vocabulary. Each kDrawBlock is summed about its own peak, and rescaled
  // once the row's is known.
  __device__ __forceinline__ Distribution(Logits logits, int tokens, float temperature)
      : logits_(logits),
        tokens_(tokens),
        blocks_((tokens + kDrawBlock - 1) / kDrawBlock),
        factor_(1 / fminf(fmaxf(temperature, 1e-30f), 1e30f)) {
#pragma unroll 1
    for (int block = warp(); block < blocks_; block += kWarps) measure(block);
    __syncthreads();
    Entrant<float> highest{-INFINITY, 0};
#pragma unroll 1
    for (int block = threadIdx.x; block < blocks_; block += kDrawBlock) {
      highest = Winner{}(highest, {shared().peaks[block], block});
    }
    highest = across_block(shared().exchange, highest, Winner{});
    peak_ = highest.score;
    peak_block_ = highest.index;
    Moments sums{0, 0};
#pragma unroll 1
    for (int block = threadIdx.x; block < blocks_; block += kDrawBlock) {
      const float z = (shared().peaks[block] - peak_) * factor_, scale = expf(z);
      const float mass = shared().masses[block] *= scale;
      sums = sums + Moments{mass, scale > 0 ? scale * shared().exponents[block] + z * mass : 0};
    }
    sums = across_block(shared().exchange, sums, Sum{});
    total_ = sums.mass;
    entropy_ = logf(total_) - sums.exponents / total_;
  }

  __device__ float entropy() const { return entropy_; }

  // With NaN nothing is found, and the first token stands in.
  __device__ __forceinline__ int argmax() const {
    const int token = peak_block_ * kDrawBlock + threadIdx.x;
    const bool found = token < tokens_ && logit(token) == peak_;
    return across_block(shared().exchange, Entrant<int>{found, found ? token : 0}, Winner{}).index;
  }

  __device__ __forceinline__ void write_probabilities(Bf16* out) const {
    const float normaliser = 1 / total_;
#pragma unroll 1
    for (int block = warp(); block < blocks_; block += kWarps) {
      for_gaps<8>(block, [&](int token, float own) {
        if (token < tokens_) out[token] = narrow(weight(own) * normaliser);
      });
    }
  }

  // Leaves the distribution cut to `top_k` and `top_p`.
  __device__ __forceinline__ int draw(int top_k, float top_p, uint64_t counter) {
#pragma unroll 1
    for (int by_mass = 0; by_mass < 2 && total_ == total_; ++by_mass) {
      if (by_mass ? top_p < 1 : top_k > 0 && top_k < tokens_) {
        drop_tail(by_mass ? 1 : top_k, by_mass ? (1 - top_p) * total_ : INFINITY);
      }
    }
    const int first = kDrawBlock * race(blocks_, counter + kDrawBlock,
                                        [&](int block) { return shared().masses[block]; });
    return first + race(min(kDrawBlock, tokens_ - first), counter,
                        [&](int i) { return weight(gap(logit(first + i))); });
  }

 private:
  static constexpr int kWarps = kDrawBlock / kWarp, kPerLane = kDrawBlock / kWarp;

  static __device__ BlockSums& shared() { return shared_as<BlockSums>(); }
  static __device__ int warp() { return threadIdx.x / kWarp; }
  static __device__ int lane() { return threadIdx.x % kWarp; }

  __device__ float logit(int token) const { return logits_.finish(logits_.fetch(token)); }
  // Never minus zero, whose bits would be out of order.
  __device__ float gap(float logit) const { return fabsf(peak_ - logit); }
  __device__ float weight(float gap) const { return gap > limit_ ? 0 : expf(-gap * factor_); }

  // A lane's tokens from `first` on. All the loads come first, so that they are in flight together.
  template <int Count>
  __device__ __forceinline__ void read(int first, float (&logits)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) logits[i] = logits_.fetch(min(first + i * kWarp, tokens_ - 1));
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      logits[i] = first + i * kWarp < tokens_ ? logits_.finish(logits[i]) : -INFINITY;
    }
  }

  template <int AtOnce, typename Visit>
  __device__ __forceinline__ void for_gaps(int block, Visit visit) const {
#pragma unroll 1
    for (int at = 0; at < kDrawBlock; at += AtOnce * kWarp) {
      const int first = block * kDrawBlock + at + lane();
      float logits[AtOnce];
      read(first, logits);
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) visit(first + i * kWarp, gap(logits[i]));
    }
  }

  __device__ __forceinline__ void measure(int block) const {
    float logits[kPerLane], peak = -INFINITY;
    read(block * kDrawBlock + lane(), logits);
#pragma unroll
    for (const float logit : logits) peak = fmaxf(peak, logit);
    peak = across_lanes(peak, Larger{});
    Moments sums{0, 0};
#pragma unroll
    for (const float logit : logits) {
      const float z = (logit - shift_for(peak)) * factor_, weight = expf(z);
      sums = sums + Moments{weight, weight > 0 ? z * weight : 0};
    }
    sums = across_lanes(sums, Sum{});
    if (lane() == 0) {
      shared().peaks[block] = peak;
      shared().masses[block] = sums.mass;
      shared().exponents[block] = sums.exponents;
    }
  }

  // Reads only the blocks whose peak is within the limit, which are usually few.
  __device__ __forceinline__ Cut cut_at(float limit) const {
    Cut cut;
#pragma unroll 1
    for (int block = warp(); block < blocks_; block += kWarps) {
      const float nearest = gap(shared().peaks[block]);
      if (nearest > limit) {
        if (lane() == 0) cut = cut + Cut{0, shared().masses[block], 0, nearest};
        continue;
      }
      for_gaps<4>(block, [&](int, float own) {
        cut = cut + (own > limit ? Cut{0, weight(own), 0, own} : Cut{1, 0, own, INFINITY});
      });
    }
    return across_block(shared().exchange, cut, Sum{});
  }

  // Bisects for the lowest limit that keeps `count` tokens and drops at most `spare`. Gaps are
  // ordered like their bits, and each round moves a bound on to a gap that a token really has.
  __device__ __forceinline__ void drop_tail(int count, float spare) {
    uint32_t low = 0, high = __float_as_uint(limit_);
    while (low < high) {
      const Cut cut = cut_at(__uint_as_float(low + (high - low) / 2));
      if (cut.kept >= count && cut.dropped_mass <= spare) {
        high = __float_as_uint(cut.last_kept);
      } else {
        low = __float_as_uint(cut.first_dropped);
      }
    }
    limit_ = __uint_as_float(high);
    float total = 0;
#pragma unroll 1
    for (int block = warp(); block < blocks_; block += kWarps) {
      float mass = 0;
      if (gap(shared().peaks[block]) <= limit_) {
        for_gaps<4>(block, [&](int, float own) { mass += weight(own); });
        mass = across_lanes(mass, Sum{});
      }
      if (lane() == 0) total += shared().masses[block] = mass;
    }
    total_ = across_block(shared().exchange, total, Sum{});
  }

  template <typename Weight>
  static __device__ __forceinline__ int race(int count, uint64_t counter, Weight weight) {
    Entrant<double> fastest{0, 0};
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kDrawBlock) {
      const double uniform = (random_bits(counter + i) + 0.5) * 0x1p-32;
      fastest = Winner{}(fastest, {weight(i) / -log1p(-uniform), i});
    }
    return across_block(shared().exchange, fastest, Winner{}).index;
  }

  Logits logits_;
  int tokens_, blocks_, peak_block_;
  float factor_, peak_, total_, entropy_;
  float limit_ = INFINITY;
};

struct CappedLogits {
  const Bf16* row;
  float cap, inverse_cap;

  __device__ float fetch(unsigned token) const { return widen(row[token]); }
  __device__ float finish(float logit) const {
    return cap > 0 ? cap * tanhf(logit * inverse_cap) : logit;
  }
};

struct MaskedLogits {
  const float* row;
  const int32_t* allowed;

  __device__ float fetch(unsigned token) const {
    const float logit = row[token];
    const uint32_t bits = allowed ? allowed[token / 32] : ~0u;
    return bits >> token % 32 & 1 ? logit : -INFINITY;
  }
  __device__ float finish(float logit) const { return logit; }
};

__device__ __forceinline__ void sample_row(const Sample& s, size_t row) {
  const CappedLogits logits{s.logits + row * s.tokens, s.soft_cap, 1 / s.soft_cap};
  const float temperature = s.temperature[row], draw_temperature = s.shaping.temperature[row];
  Distribution<CappedLogits> distribution(logits, s.tokens, temperature);
  distribution.write_probabilities(s.probabilities + row * s.tokens);
  int token = distribution.argmax();
  if (threadIdx.x == 0) {
    s.entropy[row] = distribution.entropy();
    s.argmax[row] = token;
  }
  if (draw_temperature != 0) {
    if (draw_temperature != temperature) distribution = {logits, s.tokens, draw_temperature};
    token = distribution.draw(s.shaping.top_k[row], s.shaping.top_p[row], s.shaping.counters[row]);
  }
  if (threadIdx.x == 0) s.drawn[row] = token;
}

__device__ __forceinline__ void draw_row(const Draw& d, size_t row) {
  const MaskedLogits logits{d.logits + row * d.tokens,
                            d.allowed ? d.allowed + row * ((d.tokens + 31) / 32) : nullptr};
  const Shaping& shaping = d.shaping;
  Distribution<MaskedLogits> distribution(logits, d.tokens, shaping.temperature[row]);
  const int token =
      shaping.temperature[row] == 0
          ? distribution.argmax()
          : distribution.draw(shaping.top_k[row], shaping.top_p[row], shaping.counters[row]);
  if (threadIdx.x == 0) d.drawn[row] = token;
}

}  // namespace gemkiln::cuda
