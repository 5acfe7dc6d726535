// Choosing a group's scale, and turning values into codes under it. docs/formats.md has the rules.
#pragma once

#include "kernels/common/numeric/fast_math.hpp"
#include "kernels/common/numeric/quantized_row.hpp"

namespace mla {

// Returns the bits of the largest magnitude. Compared as integers, NaN is above all others, so it
// reaches the scale.
MLA_INLINE uint32_t largest_magnitude(const Values& values) {
  uint32_t largest = 0;
  MLA_UNROLL
  for (const float value : values.at) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("{.reg .f32 m; abs.f32 m, %1; max.NaN.f32 %0, %0, m;}" : "+r"(largest) : "f"(value));
#else
    largest = max(largest, bit_cast<uint32_t>(value) & 0x7fffffffU);
#endif
  }
  return largest;
}

// Clamps a magnitude to 1, which on NVIDIA GPUs is a free instruction modifier.
MLA_INLINE float saturated(float magnitude) {
#ifdef __CUDA_ARCH__
  return __saturatef(magnitude);
#else
  return magnitude == magnitude ? min(magnitude, 1.0F) : 0.0F;
#endif
}

// value / divisor from its reciprocal, corrected to round as a true division does. That matters
// because ties between two codes are common.
MLA_INLINE float divide(float value, float divisor, float reciprocal) {
  const float estimate = value * reciprocal;
  const float exact = fmaf(-fmaf(estimate, divisor, -value), reciprocal, estimate);
  return fabsf(estimate) < kInfinity ? exact : estimate;
}

// Returns log2 of a format's smallest power-of-two scale. For FP8 it is the one that a ratio of
// 1e-4 gives, and for FP4 the smallest normal float.
MLA_INLINE constexpr int min_scale_log2(const QuantScheme& scheme) {
  return scheme.latent == Code::kE2m1 ? -126 : -13;
}

// Returns the code of a block format's scale for a group whose largest_magnitude() is `largest`. A
// scale that is a power of two is at least 2^min_log2.
MLA_INLINE uint32_t choose_scale(const QuantScheme& scheme, uint32_t largest, int min_log2) {
  const float top_code = scheme.minifloat(scheme.latent).largest;
  if (scheme.scale == Code::kE4m3) {
    const float ratio = divide(bit_cast<float>(largest), top_code, 1 / top_code);
    return max(
        with_code(Code::kE4m3, scheme.fnuz, [&](auto e4m3) { return e4m3.encode_pair(ratio, 0); }),
        1U);
  }
  // The scale is 2^ceil(log2(largest / top_code)), computed exactly.
  constexpr int kFraction = (1 << 23) - 1;
  constexpr uint32_t kInfinityBits = 0x7f800000U;
  const int exponent =
      (static_cast<int>(min(largest, kInfinityBits)) - bit_cast<int>(top_code) + kFraction) >> 23;
  const float scale = largest > kInfinityBits ? kNan : power_of_two(max(exponent, min_log2));
  return scheme.scale == Code::kFloat ? bit_cast<uint32_t>(scale) : E8m0::encode(scale);
}

// Returns the byte offset of a group's scale in a row of scales whose 4-byte words are
// `word_stride` bytes apart. A word holds one float, or four byte scales.
MLA_INLINE int64_t scale_offset(int group, int64_t word_stride, bool is_byte) {
  return is_byte ? group / 4 * word_stride + group % 4 : group * word_stride;
}

// The e2m1 codes of values / scale, in far fewer instructions than a division and an encode.
MLA_INLINE uint32_t quantize_e2m1(const Values& values, float scale) {
  constexpr float kCeiling = 6.5F;  // a ratio that surely takes the largest code
  // Adding this rounds a ratio to 2^-18, which undoes the reciprocal's error and so keeps ties
  // ties.
  constexpr float kGrid = 32;
  constexpr float kWhole = 0x1.8p23F;  // and adding this rounds to a whole number
  const float factor = fast_reciprocal(scale * kCeiling);
  uint32_t codes = 0;
  MLA_UNROLL
  for (int i = kChunkValues - 1; i >= 0; --i) {
    const float ratio = fmaf(saturated(fabsf(values.at[i]) * factor), kCeiling, kGrid);
    // A code is the least of three lines in the ratio: steps of 1/2 up to 2, of 1 up to 4, then
    // of 2.
    const auto line = [&](float slope, float start) {
      return bit_cast<uint32_t>(fmaf(ratio, slope, kWhole + start - slope * kGrid));
    };
    const uint32_t magnitude =
        min(min(line(2, 0), line(1, 2)), line(0.5F, 4)) - bit_cast<uint32_t>(float{kWhole});
    codes = (codes << 1 | bit_cast<uint32_t>(values.at[i]) >> 31) * 8 + magnitude;
  }
  return codes;
}

// Returns the codes of values / scale. In a block format, `scale` must come from choose_scale().
MLA_INLINE Chunk quantize(const Packing& packing, Values values, float scale) {
  const Code code = packing.scheme.latent;
  if (packing.scheme.scale == Code::kE4m3) return {quantize_e2m1(values, scale)};
  if (packing.is_block()) {
    const auto reciprocal =
        bit_cast<float>(2 * bit_cast<uint32_t>(1.0F) - bit_cast<uint32_t>(scale));
    values = scaled(values, scale != scale ? scale : reciprocal);
    if (code == Code::kE2m1) return {quantize_e2m1(values, 1)};
    return encode(values, code, packing.scheme);
  }
  const float reciprocal = 1.0F / scale;
  MLA_UNROLL
  for (float& value : values.at) value = divide(value, scale, reciprocal);
  return encode(values, code, packing.scheme);
}

}  // namespace mla
