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

  MLA_INLINE int slot(const int32_t* pages, int position) const {
    return pages[page_size.quotient(position)] * page_size.value() + page_size.remainder(position);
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
  static_assert(kDigitBits >= 8, "a float must hold the other bits of a rank");
  static constexpr int kDigits = 1 << kDigitBits;

  MLA_INLINE explicit Threshold(int k) : wanted_(k) {}

  // Starts with fine digits around a guess at the k-th rank: five binades under it, and three over.
  // The last digit has all that is higher. If the range has under k ranks, fall() must follow.
  MLA_INLINE Threshold(int k, uint32_t guess)
      : low_(clamp(guess, kLowest + kUnderGuess, +kHighest) - kUnderGuess),
        span_(kHighest - low_),
        shift_(kBinadeLog2 + 3 - kDigitBits),
        wanted_(k) {}

  MLA_INLINE int wanted() const { return wanted_; }
  MLA_INLINE bool holds(uint32_t rank) const { return rank - low_ <= span_; }
  MLA_INLINE bool is_below(uint32_t rank) const {
    return rank - (low_ + span_ + 1) < kHighest - (low_ + span_);
  }
  // Whether either of those two is true.
  MLA_INLINE bool is_reached_by(uint32_t rank) const { return rank - low_ <= kHighest - low_; }
  MLA_INLINE int digit(uint32_t rank) const {
    return static_cast<int>(min<uint32_t>((rank - low_) >> shift_, kDigits - 1));
  }

  // Whether a range of `count` ranks still needs narrowing.
  MLA_INLINE bool is_unsettled(int count) const { return count > wanted_ && span_ > 0; }

  // Narrows the range to one digit. `above` is the number of ranks with higher digits.
  MLA_INLINE void narrow(int digit, int above) {
    const uint32_t skipped = static_cast<uint32_t>(digit) << shift_;
    const uint32_t rest = span_ - skipped;
    move_to(low_ + skipped, digit == kDigits - 1 ? rest : min(rest, (1U << shift_) - 1), above);
  }

  MLA_INLINE bool can_fall() const { return low_ > kLowest; }

  // Moves the range to all lower ranks. `above` is the number of ranks that it had.
  MLA_INLINE void fall(int above) { move_to(kLowest, low_ - 1 - kLowest, above); }

 private:
  static constexpr uint32_t kLowest = 0x00800000U;   // the rank of the lowest finite score
  static constexpr uint32_t kHighest = 0xff800000U;  // the rank of +infinity
  static constexpr int kBinadeLog2 = 23;
  static constexpr uint32_t kUnderGuess = 5U << kBinadeLog2;

  MLA_INLINE void move_to(uint32_t low, uint32_t span, int above) {
    low_ = low;
    span_ = span;
    wanted_ -= above;
    // With its low bits cleared a span is exact as a float, whose exponent is then its highest bit.
    const uint32_t high_bits = span >> kDigitBits << kDigitBits;
    const auto exponent = static_cast<int>(bit_cast<uint32_t>(static_cast<float>(high_bits)) >> 23);
    shift_ = max(exponent - 126 - kDigitBits, 0);
  }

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
