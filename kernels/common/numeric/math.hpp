// Scalar helpers and small vectors, for host and device code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numbers>

#include "src/runtime/qualifiers.hpp"

namespace mla {

inline constexpr float kNan = __builtin_nanf("");
inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLn2 = std::numbers::ln2_v<float>;
inline constexpr float kLog2e = std::numbers::log2e_v<float>;

template <class T>
MLA_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MLA_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
MLA_INLINE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T>
MLA_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
MLA_INLINE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class To, class From>
MLA_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
  __builtin_memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

MLA_INLINE float power_of_two(int exponent) {
  return bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

// An index into an array of rows, as its row and its column.
struct Cell {
  MLA_INLINE Cell(int64_t index, int cols)
      : row(index / cols), col(static_cast<int>(index - row * cols)) {}

  int64_t row;
  int col;
};

// A short array that is aligned so that one instruction loads or stores it.
template <class T, int kCount>
struct alignas(min<size_t>(sizeof(T) * kCount, 16)) Vector {
  T at[kCount];
};
using Chunk = Vector<uint32_t, 4>;

// Division of a non-negative int by a launch constant, as a multiply and a shift.
class Divisor {
 public:
  Divisor() = default;
  MLA_INLINE constexpr explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value));
  }

  MLA_INLINE int value() const { return value_; }
  MLA_INLINE int quotient(int n) const {
    const uint64_t product = uint64_t{static_cast<uint32_t>(n) * 2U} * multiplier_;
    return static_cast<int>(static_cast<uint32_t>(product >> 32) >> shift_);
  }
  MLA_INLINE int remainder(int n) const { return n - quotient(n) * value_; }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1U << 31;
  uint32_t shift_ = 0;
};

}  // namespace mla
