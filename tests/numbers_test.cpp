// The kernels' conversions and division against the reference's and the processor's.
#include "kernels/common/numeric/numbers.hpp"

#include <gtest/gtest.h>

#include <climits>
#include <cmath>

#include "src/reference/numbers.hpp"

namespace mla::test {
namespace {

// Every code, and the floats at and on both sides of each rounding boundary.
template <class T>
void check_format(mla_format format) {
  for (uint32_t code = 0; code <= UINT16_MAX; ++code) {
    const auto bits = static_cast<uint16_t>(code);
    const double value = reference::value_of(format, bits);
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(T::decode(bits))) << code;
      ASSERT_TRUE(std::isnan(reference::value_of(format, T::encode(T::decode(bits))))) << code;
      continue;
    }
    ASSERT_EQ(T::decode(bits), value) << code;
    ASSERT_EQ(T::encode(T::decode(bits)), bits);
    if (std::isinf(value)) continue;
    double gap = reference::value_of(format, bits + 1) - value;
    if (std::isinf(gap)) gap = value - reference::value_of(format, bits - 1);
    const auto tie = static_cast<float>(value + gap / 2);
    ASSERT_EQ(T::encode(tie), bits + (bits & 1)) << code;
    for (const float near : {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 4 * tie)}) {
      ASSERT_EQ(T::encode(near), reference::bits_of(format, near)) << near;
    }
  }
}

TEST(Numbers, Bf16) { check_format<Bf16>(MLA_FORMAT_BF16); }

TEST(Numbers, Fp16) {
  check_format<Fp16>(MLA_FORMAT_FP16);
  EXPECT_EQ(Fp16::encode(-1e30F), 0xfc00);
}

TEST(Numbers, Divisor) {
  for (const int value : {1, 2, 3, 7, 48, 64, 126, 641, 65535, (1 << 30) - 1, 1 << 30}) {
    const Divisor divisor(value);
    const int top = INT_MAX / value * value;
    for (const int n : {0, 1, value - 1, value, value + 1, 1000003, top - 1, top, INT_MAX}) {
      EXPECT_EQ(divisor.quotient(n), n / value) << n << " / " << value;
      EXPECT_EQ(divisor.remainder(n), n % value) << n << " % " << value;
    }
  }
}

TEST(Numbers, OutputRoundingsMatchTheirDefinitions) {
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (const uint32_t low : {0U, 1U, 0x7ffeU, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
      const uint32_t bits = high << 16 | low;
      const auto value = bit_cast<float>(bits);
      const uint16_t truncated = Bf16::encode(before_rounding(value, Rounding::kTruncate));
      const uint16_t away = Bf16::encode(before_rounding(value, Rounding::kHalfAway));
      if (std::isnan(value)) {
        ASSERT_TRUE(std::isnan(Bf16::decode(truncated)) && std::isnan(Bf16::decode(away))) << bits;
      } else {
        ASSERT_EQ(truncated, high) << bits;
        ASSERT_EQ(away, (bits + 0x8000) >> 16) << bits;
      }
    }
  }
}

}  // namespace
}  // namespace mla::test
