// Rows of normal random values in any format.
#pragma once

#include <mla/mla.h>

#include <cstddef>
#include <random>
#include <span>

namespace mla::harness {

// Rows are copied from a pool, since drawing gigabytes value by value takes minutes.
class Draw {
 public:
  Draw() = default;

  // If `uneven`, the groups of a block format differ in magnitude, so that a scale taken from the
  // wrong one shows, and float scales are not powers of two.
  Draw(mla_format format, mla_encoding encoding, bool uneven);

  // The scale that goes with e4m3 and e5m2 rows.
  static constexpr float kScale = 0.037F;

  // A row of a block format is that of a page of one token.
  std::span<const std::byte> row(std::mt19937_64& random, int width) const;

 private:
  mla_format format_ = 0;
  std::span<const std::byte> pool_;
};

}  // namespace mla::harness
