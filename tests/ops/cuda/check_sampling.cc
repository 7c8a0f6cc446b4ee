#include <cstdio>

#include "check.h"
#include "cpu/draw.h"
#include "cpu/sample.h"

namespace gemkiln {
namespace {

using Ints = std::vector<int32_t>;
using Floats = std::vector<float>;

// The error of a logit in fp32, up to 30 in size, over a temperature of 0.4 is about a fifth of it.
constexpr float kExponentError = 1e-4f;

struct Setting {
  float temperature, draw_temperature;
  int top_k;
  float top_p;
};

const std::vector<Setting> kSettings{{0.8f, 0.8f, 0, 1}, {0.4f, 1, 64, 0.95f}, {0.6f, 0, 5, 0.9f},
                                     {0.8f, 3, 2, 1},    {0.8f, 2, 0, 0.5f},   {1, 9, 5, 0.5f},
                                     {1, 4, 1, 1},       {0, 2, 0, 0},         {1, 30, 600, 1},
                                     {1, 1e-3f, 0, 1},   {1, 5, 1 << 30, 1},   {0.4f, 0.4f, -1, 1}};

enum class Kind {
  kSpread,
  kFlat,
  kTied,
  kMostlyMasked,
  kMaskedBlocks,
  kOneNan,
  kAllNan,
  kAllMasked
};

struct Rows {
  explicit Rows(int vocabulary) : tokens(vocabulary) {}

  void add(Kind kind, Setting setting) {
    const std::vector<Bf16> row = normal(tokens, kind == Kind::kFlat ? 0.3f : 5);
    const int chosen = generator() % tokens;
    for (int token = 0; token < tokens; ++token) {
      float logit = to_float(row[token]);
      if (kind == Kind::kTied) logit = std::min(std::round(logit), token < tokens / 2 ? 3.f : 4.f);
      if (kind == Kind::kMostlyMasked && (token - chosen) % 401) logit = -INFINITY;
      if (kind == Kind::kMaskedBlocks && token < tokens * 3 / 4) logit = -INFINITY;
      if ((kind == Kind::kOneNan && token == chosen) || kind == Kind::kAllNan) logit = NAN;
      logits.push_back(round_to<Bf16>(kind == Kind::kAllMasked ? -INFINITY : logit));
    }
    temperature.push_back(setting.temperature);
    draw_temperature.push_back(setting.draw_temperature);
    top_k.push_back(setting.top_k);
    top_p.push_back(setting.top_p);
    counters.push_back(count++ == 0 ? -300 : uint64_t(generator()) << 32 | generator());
  }

  cuda::Shaping upload(DeviceMemory& memory) const {
    return {memory.upload(draw_temperature), memory.upload(top_k), memory.upload(top_p),
            memory.upload(counters)};
  }

  int tokens, count = 0;
  std::vector<Bf16> logits;
  Floats temperature, draw_temperature, top_p;
  Ints top_k;
  std::vector<uint64_t> counters;
};

// Where a row has NaN, any token will do.
void expect_token(int found, int due, bool nan, const Rows& rows, int row, const char* what) {
  expect(nan ? found >= 0 && found < rows.tokens : found == due,
         "row " + std::to_string(row) + " has " + what + " " + std::to_string(found) + ", not " +
             std::to_string(due));
}

void check_sample(const cuda::Stream& stream, const Rows& rows, float soft_cap) {
  std::printf("sample, %d rows of %d, cap %g:", rows.count, rows.tokens, soft_cap);
  DeviceMemory memory;
  const cuda::Sample s{rows.count,
                       rows.tokens,
                       memory.upload(rows.logits),
                       soft_cap,
                       memory.upload(rows.temperature),
                       rows.upload(memory),
                       memory.unwritten<int32_t>(rows.count),
                       memory.unwritten<int32_t>(rows.count),
                       memory.upload(Floats(rows.count, -1)),
                       memory.upload(std::vector(rows.logits.size(), round_to<Bf16>(-1)))};
  cuda::sample(stream, s);
  const Ints argmax = download(s.argmax, s.rows), drawn = download(s.drawn, s.rows);
  const Floats entropy = download(s.entropy, s.rows);
  const Floats probabilities = widened(download(s.probabilities, rows.logits.size()));
  Floats logits = widened(rows.logits);
  const Kernels& kernels = cpu().kernels;
  if (soft_cap > 0) kernels.soft_cap(logits.data(), logits.size(), soft_cap);
  float worst_entropy = 0, worst_probability = 0;
  for (int row = 0; row < s.rows; ++row) {
    // To the CPU's operation, the logits are a table of width 1 and the hidden state is 1.
    const size_t first = size_t(row) * s.tokens;
    const float one = 1;
    int32_t due_argmax, due_drawn;
    float due_entropy, soft_embedding;
    sample(cpu(), &one, 1, {&rows.logits[first], true, s.tokens, 1}, soft_cap, false,
           {&rows.temperature[row], &rows.draw_temperature[row], &rows.top_k[row], &rows.top_p[row],
            &rows.counters[row], &one},
           {&due_argmax, &due_drawn, &due_entropy, &soft_embedding});
    expect_token(argmax[row], due_argmax, std::isnan(due_entropy), rows, row, "argmax");
    expect_token(drawn[row], due_drawn, std::isnan(due_entropy), rows, row, "drawn");
    worst_entropy = std::max(worst_entropy, excess(entropy[row], due_entropy, kExponentError));
    float* own = &logits[first];
    const Weights weights = exponentiate(kernels, own, s.tokens, kernels.max(own, s.tokens),
                                         rows.temperature[row], own);
    for (int token = 0; token < s.tokens; ++token) {
      const float due = own[token] / weights.total;
      const float bound = (kBf16Error + kExponentError) * due + 0x1p-126f;
      worst_probability =
          std::max(worst_probability, excess(probabilities[first + token], due, bound));
    }
  }
  std::printf(" the same tokens; entropy %.2f and probabilities %.2f of the error bound\n",
              worst_entropy, worst_probability);
  expect(worst_entropy <= 1 && worst_probability <= 1, "Sample differs from the CPU's");
}

void check_draw(const cuda::Stream& stream, const Rows& rows, bool masked) {
  std::printf("draw, %d rows of %d%s:", rows.count, rows.tokens, masked ? ", masked" : "");
  const Floats logits = widened(rows.logits);
  Ints allowed(masked * rows.count * divide_up(rows.tokens, 32));
  for (int32_t& bits : allowed) bits = generator() & generator();
  DeviceMemory memory;
  const cuda::Draw d{rows.count,
                     rows.tokens,
                     memory.upload(logits),
                     rows.upload(memory),
                     memory.upload(allowed),
                     memory.unwritten<int32_t>(rows.count)};
  cuda::draw(stream, d);
  Ints due(rows.count);
  draw_rows(cpu(), logits.data(), rows.count, rows.tokens,
            {rows.draw_temperature.data(), rows.top_k.data(), rows.top_p.data(),
             rows.counters.data(), masked ? allowed.data() : nullptr},
            due.data());
  const Ints drawn = download(d.drawn, d.rows);
  for (int row = 0; row < rows.count; ++row) {
    const float* own = &logits[size_t(row) * rows.tokens];
    const bool nan = std::any_of(own, own + rows.tokens, [](float x) { return std::isnan(x); });
    expect_token(drawn[row], due[row], nan, rows, row, "drawn");
  }
  std::puts(" the same tokens");
}

Rows every_setting(int tokens, std::initializer_list<Kind> kinds, size_t settings = SIZE_MAX) {
  Rows rows(tokens);
  for (const Kind kind : kinds) {
    for (size_t i = 0; i < std::min(settings, kSettings.size()); ++i) rows.add(kind, kSettings[i]);
  }
  return rows;
}

}  // namespace

void check_sampling(const cuda::Stream& stream) {
  using enum Kind;
  const Rows ragged = every_setting(1301, {kSpread, kFlat, kTied, kMostlyMasked, kMaskedBlocks});
  check_sample(stream, ragged, 0);
  check_draw(stream, ragged, true);
  check_sample(stream, every_setting(9216, {kSpread, kMaskedBlocks}), 30);
  // The real vocabulary has a block for each thread; the next has more.
  for (const int tokens : {1, 7, 512, 513, 262144, 262144 + 700}) {
    const Rows rows = every_setting(tokens, {tokens > 262144 ? kMaskedBlocks : kSpread}, 2);
    check_sample(stream, rows, 30);
    check_draw(stream, rows, false);
  }
  const Rows broken = every_setting(300, {kOneNan, kAllNan, kAllMasked}, 3);
  check_sample(stream, broken, 0);
  check_draw(stream, broken, false);
  check_sample(stream, Rows(5), 30);
  try {
    cuda::draw(stream, {0, (1 << 20) + 1, nullptr, {}, nullptr, nullptr});
  } catch (const std::invalid_argument&) {
    return;
  }
  expect(false, "a vocabulary beyond the shared memory was taken");
}

}  // namespace gemkiln
