// The 16-bit number formats. Each converts to float exactly, and from float to nearest even.
#pragma once

#include <cmath>

#include "kernels/common/numeric/math.hpp"

namespace mla {

// In the order of mla_format. Arithmetic is in the first two; formats.hpp describes the rest.
enum class Format : int32_t {
  kBf16,
  kFp16,
  kE4m3,
  kE5m2,
  kFp8Of656,
  kFp8Of584,
  kFp8Of528,
  kFp4Of288,
  kFp8Of132,
  kFp8Of528Split,
  kFp4Of288Split,
  kFp8Of528F32,
  kFp8Of132Shuffled,
  kFp8Of132Mx,
  kQ8,
  kFp4Of68,
  kFp4Of352,
  kFloat  // of queries alone
};
inline constexpr int kFormats = static_cast<int>(Format::kFloat);  // those of a cache

inline constexpr int kValueBytes = 2;

struct Bf16 {
  MLA_INLINE static float decode(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

  MLA_INLINE static uint16_t encode(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    return static_cast<uint16_t>(is_nan ? 0x7fffU : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
  }

  MLA_INLINE static uint32_t encode_pair(float low, float high) {
#ifdef __CUDA_ARCH__
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return encode(low) | uint32_t{encode(high)} << 16;
#endif
  }
};

struct Fp16 {
  MLA_INLINE static float decode(uint16_t bits) {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__HIP_DEVICE_COMPILE__)
    return bit_cast<_Float16>(bits);
#else
    // Free of branches and float subnormals, so that loops vectorize and flush-to-zero is harmless.
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    const uint32_t is_subnormal = 0U - uint32_t{shifted < (1U << 23)};
    const uint32_t is_special = 0U - uint32_t{shifted >= (31U << 23)};
    // A subnormal is read with an implicit one, which is then subtracted.
    const uint32_t biased =
        shifted + kRebias + (is_special & kRebias) + (is_subnormal & (1U << 23));
    const float magnitude = bit_cast<float>(biased) - bit_cast<float>(is_subnormal & kMinNormal);
    return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (bits & 0x8000U) << 16);
#endif
  }

  MLA_INLINE static uint16_t encode(float value) {
#ifdef __HIP_DEVICE_COMPILE__
    return bit_cast<uint16_t>(static_cast<_Float16>(value));
#else
    const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000U;
    const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffffU;
    uint32_t bits = 0;
    if (magnitude >= kOverflow) {
      bits = magnitude > 0x7f800000U ? 0x7fffU : 0x7c00U;
    } else if (magnitude < kMinNormal) {
      // One half has an ulp of 2^-24, so the addition does the subnormal's rounding.
      bits = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<uint32_t>(0.5F);
    } else {
      bits = (magnitude - kRebias + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    }
    return static_cast<uint16_t>(sign | bits);
#endif
  }

  MLA_INLINE static uint32_t encode_pair(float low, float high) {
#ifdef __CUDA_ARCH__
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return encode(low) | uint32_t{encode(high)} << 16;
#endif
  }

 private:
  // These constants are the bit patterns of floats.
  static constexpr uint32_t kRebias = (127U - 15U) << 23;
  static constexpr uint32_t kMinNormal = (127U - 14U) << 23;
  static constexpr uint32_t kOverflow = (127U + 16U) << 23;
};

// In the order of mla_rounding.
enum class Rounding : int32_t { kNearestEven, kTruncate, kHalfAway };

// Returns a float that Bf16::encode rounds as `value` is rounded by truncation, or with ties away
// from zero. Setting the lowest bit moves a tie, and nothing else, to the next bf16.
MLA_INLINE float before_rounding(float value, Rounding rounding) {
  const bool truncates = rounding == Rounding::kTruncate;
  const uint32_t bits =
      (bit_cast<uint32_t>(value) & (truncates ? 0xffff0000U : ~0U)) | (truncates ? 0U : 1U);
  return fabsf(value) < kInfinity ? bit_cast<float>(bits) : value;
}

// Calls `body` with a Bf16 or an Fp16, so that it can use the format as a type. Formats left out of
// the build are not compiled.
template <class Body>
void with_format([[maybe_unused]] Format format, Body&& body) {
#if MLA_FP16
  if (format == Format::kFp16) {
    body(Fp16{});
    return;
  }
#endif
  body(Bf16{});
}

template <class Body>
void for_each_format(Body&& body) {
  with_format(Format::kBf16, body);
  with_format(Format::kFp16, body);
}

}  // namespace mla
