// The gradients of keys and values, which many blocks of queries add to in any order.
//
// They are summed in 64-bit fixed point. Integer addition is associative, so the bits do not depend
// on that order. Each key has its own unit, so no key's magnitude affects another's: a first pass
// finds a bound on the terms that the key will get, and the unit is 2^-30 of that.
#pragma once

#include "kernels/common/attention/paged_keys.hpp"

namespace mla {

// As integers these order magnitudes, with NaN above infinity.
MLA_INLINE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7fffffffU; }

class FixedPoint {
 public:
  // `bound` is the magnitude_bits() of the largest term. 2^33 such terms fit a sum.
  MLA_INLINE explicit FixedPoint(uint32_t bound)
      : unit_log2_(max(static_cast<int>(bound >> 23) - 126 - kTermBits, -126)) {}

  // Whether a sum of many terms is still a finite float. If not, the gradient is NaN.
  MLA_INLINE bool is_finite() const { return unit_log2_ <= 120 - kTermBits; }

  // The bound must be finite. Unsigned sums wrap round as two's complement.
  MLA_INLINE uint64_t encode(float term) const {
    return static_cast<uint64_t>(static_cast<int64_t>(term * power_of_two(-unit_log2_)));
  }

  MLA_INLINE float decode(uint64_t sum) const {
    return is_finite() ? static_cast<float>(static_cast<int64_t>(sum)) * power_of_two(unit_log2_)
                       : kNan;
  }

 private:
  static constexpr int kTermBits = 30;

  int unit_log2_;
};

// The sums of every key, for a few KV heads.
struct KeySums {
  enum Part : int { kKey, kValue };
  static constexpr int kBoundWords = 4;  // which keep the sums aligned to 32 bytes

  // A row starts with its two bounds, in words of their own, and then has `width` sums. In a cache
  // a value is the first columns of its key, so the two parts have the same bound and sums.
  uint64_t* words = nullptr;
  int width = 0;
  int value_col = 0;
  int page_size = 0;
  int64_t slots = 0;
  int first_head = 0;
  int heads = 0;

  MLA_INLINE int row_words() const { return kBoundWords + width; }
  int64_t rows() const { return slots * heads; }

  MLA_INLINE int64_t row_of(KeySlot slot, int kv_head) const {
    return (int64_t{slot.page} * page_size + slot.token) * heads + (kv_head - first_head);
  }

  // Returns the key that a row belongs to.
  MLA_INLINE RowIndex locate(int64_t row) const {
    const auto [slot, head] = Cell(row, heads);
    const auto [page, token] = Cell(slot, page_size);
    return {static_cast<int>(page), token, first_head + head};
  }

  MLA_INLINE uint32_t* bound(int64_t row, Part part) const {
    return reinterpret_cast<uint32_t*>(words + row * row_words()) + (value_col > 0 ? part : kKey);
  }

  MLA_INLINE uint64_t* sums(int64_t row, Part part) const {
    return words + row * row_words() + kBoundWords + (part == kValue ? value_col : 0);
  }
};

}  // namespace mla
