// mla_prepare on the CPU. Each thread takes an even share of the tokens, through every transform.
#include <array>
#include <span>

#include "kernels/ops/for_each_row.hpp"
#include "kernels/ops/prepare/row.hpp"

namespace mla::cpu {
namespace {

// See row.hpp.
class ArrayLanes {
 public:
  template <class Body>
  void each(Body body) {
    for (int lane = 0; lane < kStepLanes; ++lane) body(lane * kChunkValues, chunks_[lane]);
  }

  template <class Body>
  void exchange(int mask, Body body) {
    const std::array before = chunks_;
    each([&](int col, Values& own) { body(col, own, before[col / kChunkValues ^ mask]); });
  }

  template <class Body>
  float sum(int width, Body body) {
    float total = 0;
    each([&](int first, Values& /*own*/) {
      float own = 0;
      for (int col = first; col < width; col += kStepWidth) own = body(col, own);
      total += own;
    });
    return total;
  }

  template <class Choose, class Body>
  void by_group(int lanes, Choose choose, Body body) {
    uint32_t chosen = 0;
    each([&](int col, Values& own) {
      if (const int lane = col / kChunkValues; (lane & (lanes - 1)) == 0) {
        uint32_t largest = 0;
        for (const Values& chunk : std::span(chunks_).subspan(lane, lanes))
          largest = max(largest, largest_magnitude(chunk));
        chosen = choose(largest);
      }
      body(col, own, chosen);
    });
  }

 private:
  std::array<Values, kStepLanes> chunks_{};
};

void pool_token(const Prepare& p, const Transform& t, int token, ArrayLanes& lanes) {
  const PoolToken own = t.pool.find(token, p.positions);
  const RowPlace place = RowPlace::of(p, t, token, own.state != nullptr);
  std::array<Values, kMaxPoolWidth / kChunkValues> pooled;
  for (int col = 0; col < t.width && place.is_wanted; col += kChunkValues)
    pooled[col / kChunkValues] = t.pool.sum(own, col, 0, 1).mean();
  if (place.is_written)
    TransformedRow(p, t, place)
        .run(lanes, reinterpret_cast<const char*>(pooled.data()), RowFormats::of(t));
  if (t.pool.saves_at_once) t.pool.save(own, 0, 1);
}

void transform_token(const Prepare& p, const Transform& t, int token, ArrayLanes& lanes) {
  if (t.pool.exists()) return pool_token(p, t, token, lanes);
  for (int head = 0; head < t.heads.value(); ++head) {
    const RowPlace place = RowPlace::of(p, t, token * t.heads.value() + head);
    if (place.is_written) TransformedRow(p, t, place).run(lanes, place.source, RowFormats::of(t));
  }
}

}  // namespace

void prepare(const Prepare& p, Device& device, void* /*stream*/) {
  constexpr int64_t kMinValues = 8192;  // fewer are not worth waking a thread for
  const std::span transforms(p.transforms, p.count);
  int64_t token_values = 0;
  for (const Transform& t : transforms) token_values += int64_t{t.heads.value()} * t.width;
  share_out(
      device, p.tokens, static_cast<int>(ceil_div(kMinValues, max<int64_t>(token_values, 1))),
      [&](int begin, int end) {
        ArrayLanes lanes;
        for (const Transform& t : transforms) {
          for (int token = begin; token < end; ++token) transform_token(p, t, token, lanes);
        }
      },
      Subnormals::kKeep);
  for (const Transform& t : transforms) {
    const SaveTokens saves{t.pool, p.positions};
    if (t.pool.exists() && !t.pool.saves_at_once)
      for_each_row(device, saves.rows(), t.pool.row, saves);
  }
}

}  // namespace mla::cpu
