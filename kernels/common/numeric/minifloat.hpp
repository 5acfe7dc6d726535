// The 8-bit and 4-bit number formats. Each converts to float exactly. From float it rounds to
// nearest even and saturates.
#pragma once

#include <cmath>

#include "kernels/common/numeric/numbers.hpp"

namespace mla {

#ifdef __CUDACC__
// Converts two OCP e4m3 codes to two fp16 values. Needs sm_89 or later.
MLA_DEVICE uint32_t e4m3_to_fp16(uint16_t codes) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}
#endif

struct Minifloat {
  int bits;
  int mantissa_bits;
  int bias;
  float largest;
  // The codes that equal `nan` under `nan_mask` are NaN, beyond those that IEEE rules make so.
  uint32_t nan_mask;
  uint32_t nan;

  MLA_INLINE static constexpr Minifloat e4m3(bool fnuz) {
    return fnuz ? Minifloat{8, 3, 8, 240, 0xff, 0x80} : Minifloat{8, 3, 7, 448, 0x7f, 0x7f};
  }
  MLA_INLINE static constexpr Minifloat e5m2() { return {8, 2, 15, 57344, 0x7f, 0x7f}; }
  // e2m1 has no NaN, so a NaN is encoded as its largest value.
  MLA_INLINE static constexpr Minifloat e2m1() { return {4, 1, 1, 6, 0, 0x7}; }

  MLA_INLINE constexpr uint32_t sign_bit() const { return 1U << (bits - 1); }

  // Builds the fp16 that has the same sign, exponent and mantissa, and then corrects for its bias.
  MLA_INLINE float decode(uint32_t code) const {
    const uint32_t half = (code & (sign_bit() - 1)) << (10 - mantissa_bits) | (code & sign_bit())
                                                                                  << (16 - bits);
    const uint32_t nan_bits = 0U - uint32_t{(code & nan_mask) == nan};
    return Fp16::decode(static_cast<uint16_t>(half | nan_bits)) * power_of_two(15 - bias);
  }

  MLA_INLINE uint32_t encode(float value) const {
    if (value != value) return nan;
    const float magnitude = min(fabsf(value), largest);
    // Subnormals share the spacing of the least normal exponent.
    const uint32_t least = (128U - bias) << 23;
    const uint32_t exponent = max(bit_cast<uint32_t>(magnitude) & 0x7f800000U, least);
    // A float whose last place is that spacing, so that the addition rounds.
    const uint32_t anchor = exponent + ((23U - mantissa_bits) << 23);
    const uint32_t code = bit_cast<uint32_t>(magnitude + bit_cast<float>(anchor)) - anchor +
                          ((exponent - least) >> (23 - mantissa_bits));
    const uint32_t sign = (bit_cast<uint32_t>(value) >> (32 - bits)) & sign_bit();
    // FNUZ spends its negative zero on NaN.
    return code == 0 && nan == sign_bit() ? 0 : sign | code;
  }

  // The pair functions pack two codes into a word, the first in the low bits.
  MLA_INLINE Vector<float, 2> decode_pair(uint32_t codes) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if (bias == e4m3(false).bias) {
      const uint32_t halves = e4m3_to_fp16(static_cast<uint16_t>(codes));
      return {Fp16::decode(static_cast<uint16_t>(halves)), Fp16::decode(halves >> 16)};
    }
#endif
    const uint32_t mask = (1U << bits) - 1;
    return {decode(codes & mask), decode(codes >> bits & mask)};
  }

  MLA_INLINE uint32_t encode_pair(float low, float high) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t codes;
    if (bias == e4m3(false).bias) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
      return codes;
    }
    if (bias == e5m2().bias) {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
      return codes;
    }
#endif
    return encode(low) | encode(high) << bits;
  }
};

// The format of power-of-two scales: eight exponent bits and nothing else.
struct E8m0 {
  MLA_INLINE static float decode(uint32_t code) {
    return code == 0xff ? kNan : bit_cast<float>(code == 0 ? 1U << 22 : code << 23);
  }
  // `value` must be a normal power of two, or NaN.
  MLA_INLINE static uint32_t encode(float value) { return bit_cast<uint32_t>(value) >> 23 & 0xffU; }
};

}  // namespace mla
