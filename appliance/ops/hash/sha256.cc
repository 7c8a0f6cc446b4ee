// SHA-256's compression function (FIPS 180-4, 6.2.2), with the state in the caller's hands.
// A pull saves that state to go on hashing a shard after a kill, which hashlib cannot do.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace {

using std::rotr;

constexpr uint32_t kRoundConstants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void compress(uint32_t* state, const uint8_t* block) {
  uint32_t schedule[16];
  for (int t = 0; t < 16; ++t, block += 4) {
    schedule[t] = uint32_t{block[0]} << 24 | block[1] << 16 | block[2] << 8 | block[3];
  }
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 64
  for (int t = 0; t < 64; ++t) {
    uint32_t& word = schedule[t % 16];
    if (t >= 16) {
      const uint32_t far = schedule[(t - 15) % 16], near = schedule[(t - 2) % 16];
      word += (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + schedule[(t - 7) % 16] +
              (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
    }
    const uint32_t choice = g ^ (e & (f ^ g)), majority = (a & b) | (c & (a | b));
    const uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + choice + kRoundConstants[t] + word;
    const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + majority;
    h = g, g = f, f = e, e = d + first;
    d = c, c = b, b = a, a = first + second;
  }
  for (const uint32_t word : {a, b, c, d, e, f, g, h}) *state++ += word;
}

}  // namespace

// Advances the eight words of `state` over `count` blocks of 64 bytes.
extern "C" __attribute__((visibility("default"))) void gemkiln_sha256_blocks(uint32_t* state,
                                                                             const uint8_t* blocks,
                                                                             size_t count) {
  for (size_t block = 0; block < count; ++block) compress(state, blocks + 64 * block);
}
