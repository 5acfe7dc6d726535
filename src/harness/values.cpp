#include "src/harness/values.hpp"

#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

#include "src/reference/cache.hpp"

namespace mla::harness {
namespace {

constexpr size_t kPoolValues = size_t{1} << 20;
constexpr int kPoolRows = 2039;
constexpr int kWidestRow = 1088;

using Pool = std::vector<std::byte>;

bool has_blocks(mla_format format) {
  return reference::token_bytes(format) != 0 || format == MLA_FORMAT_Q8_0;
}

Pool draw_values(mla_format format, mla_encoding encoding) {
  std::mt19937_64 random(format);
  const reference::Codebook& codes = reference::Codebook::of(format, encoding);
  std::normal_distribution<double> normal(0, codes.bits() >= 16 ? 1 : 1 / Draw::kScale);
  Pool pool(kPoolValues * codes.bits() / 8);
  for (int64_t i = 0; i < int64_t{kPoolValues}; ++i) codes.write(pool.data(), i, normal(random));
  return pool;
}

Pool draw_blocks(mla_format format, mla_encoding encoding, bool uneven) {
  std::mt19937_64 random(format);
  std::normal_distribution<double> normal;
  std::uniform_real_distribution<float> factor(0.7F, 1.3F);
  const int row_bytes = reference::row_elements(format, kWidestRow);
  Pool pool(kPoolRows * row_bytes);
  mla_cache args = MLA_CACHE_INIT;
  // A drawn row is in order; the case shuffles it.
  args.format = format == MLA_FORMAT_FP8_132_SHUFFLED ? MLA_FORMAT_FP8_132 : format;
  args.encoding = encoding;
  args.page_size = 1;
  args.d_qk = kWidestRow;
  args.data = pool.data();
  const reference::Cache cache(args);

  std::vector<double> key(cache.args().d_qk);
  for (int row = 0; row < kPoolRows; ++row) {
    double magnitude = 1;
    for (size_t col = 0; col < key.size(); ++col) {
      if (uneven && col % 16 == 0 && random() % 3 == 0)
        magnitude = std::ldexp(1.7, -static_cast<int>(random() % 4));
      key[col] = normal(random) * magnitude;
    }
    cache.write(row, 0, 0, key);
    if (!uneven || !reference::has_float_scales(format)) continue;
    const size_t scales = key.size() / 128;
    for (float& scale :
         std::span(reinterpret_cast<float*>(&pool[row * row_bytes + scales * 128]), scales))
      scale *= factor(random);
  }
  return pool;
}

}  // namespace

Draw::Draw(mla_format format, mla_encoding encoding, bool uneven) : format_(format) {
  static std::mutex mutex;
  static std::map<std::tuple<mla_format, mla_encoding, bool>, Pool> pools;
  const std::scoped_lock lock(mutex);
  const bool is_block = has_blocks(format);
  Pool& pool = pools[{format, encoding, is_block && uneven}];
  if (pool.empty())
    pool = is_block ? draw_blocks(format, encoding, uneven) : draw_values(format, encoding);
  pool_ = pool;
}

std::span<const std::byte> Draw::row(std::mt19937_64& random, int width) const {
  if (has_blocks(format_))
    return pool_.subspan(random() % kPoolRows * (pool_.size() / kPoolRows),
                         reference::row_elements(format_, width));
  const size_t value_bytes = pool_.size() / kPoolValues;
  return pool_.subspan(random() % (kPoolValues - width) * value_bytes, width * value_bytes);
}

}  // namespace mla::harness
