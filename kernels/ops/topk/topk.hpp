// One validated top-k, and the radix search that every back end does for it.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla {

struct Topk {
  int rows = 0;
  int len = 0;
  int k = 0;
  const float* scores = nullptr;
  int64_t scores_stride = 0;
  const int32_t* lengths = nullptr;  // null if every row is full
  int32_t* indices = nullptr;
  int64_t indices_stride = 0;
  int32_t* counts = nullptr;  // null if not wanted
  // Each row's pages, which turn its positions into slots; or null.
  const int32_t* const* tables = nullptr;
  Divisor page_size;
  FaultFlags faults;

  MLA_INLINE int length(int row) const {
    if (lengths == nullptr) return len;
    const int given = lengths[row];
    if (given < 0 || given > len) faults.raise(Fault::kKvLength);
    return clamp(given, 0, len);
  }

  MLA_INLINE int slot(int row, int position) const {
    return tables[row][page_size.quotient(position)] * page_size.value() +
           page_size.remainder(position);
  }
};

// Maps a score to an unsigned integer with the same order. The ranks of NaN and -infinity are
// outside any Threshold.
MLA_INLINE uint32_t rank_of(float score) {
  const auto bits = bit_cast<int32_t>(score + 0.0F);  // which makes -0 into +0
  return static_cast<uint32_t>(bits) ^ (static_cast<uint32_t>(bits >> 31) | 0x80000000U);
}

// The state of a radix select. All ranks above its range are chosen, and so are the first `wanted`
// of those within it. Each pass counts the ranks in the range by digit, and narrows the range to
// one digit.
template <int kDigitBits>
class Threshold {
 public:
  static constexpr int kDigits = 1 << kDigitBits;

  MLA_INLINE explicit Threshold(int k) : wanted_(k) {}

  // For scores of which none is under `least` or over `largest`. Its digits are as fine as that
  // allows.
  MLA_INLINE Threshold(int k, float least, float largest)
      : low_(rank_of(least)), span_(max(rank_of(largest), low_) - low_), shift_(0), wanted_(k) {
    // The exponent of the span as a float is its highest bit, or one more if it rounds up.
    if (span_ >> kDigitBits > 0)
      shift_ =
          static_cast<int>(bit_cast<uint32_t>(static_cast<float>(span_)) >> 23) - 126 - kDigitBits;
  }

  MLA_INLINE int wanted() const { return wanted_; }
  // The lowest score in the range.
  MLA_INLINE float least() const {
    return bit_cast<float>(low_ >= 0x80000000U ? low_ - 0x80000000U : ~low_);
  }
  MLA_INLINE bool holds(uint32_t rank) const { return rank - low_ <= span_; }
  MLA_INLINE bool is_below(uint32_t rank) const {
    return rank - (low_ + span_ + 1) < kHighest - (low_ + span_);
  }
  MLA_INLINE int digit(uint32_t rank) const { return static_cast<int>((rank - low_) >> shift_); }

  // Whether a range of `count` ranks still needs narrowing.
  MLA_INLINE bool is_unsettled(int count) const { return count > wanted_ && span_ > 0; }

  // Narrows the range to one digit. `above` is the number of ranks with higher digits.
  MLA_INLINE void narrow(int digit, int above) {
    const uint32_t skipped = static_cast<uint32_t>(digit) << shift_;
    low_ += skipped;
    span_ = min(span_ - skipped, (1U << shift_) - 1);
    shift_ = max(shift_ - kDigitBits, 0);
    wanted_ -= above;
  }

 private:
  static constexpr uint32_t kLowest = 0x00800000U;   // the rank of the lowest finite score
  static constexpr uint32_t kHighest = 0xff800000U;  // the rank of +infinity

  uint32_t low_ = kLowest;
  uint32_t span_ = kHighest - kLowest;
  int shift_ = 32 - kDigitBits;
  int wanted_;
};

inline constexpr Features kPortableTopk{Feature::kRowLengths, Feature::kSlotOutput};

namespace cpu {
Kernel topk_kernel();
}

namespace gpu {
Kernel topk_kernel();
}

}  // namespace mla
