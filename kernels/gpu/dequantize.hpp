// Exact conversion of a quantized row's codes to 16-bit values.
#pragma once

#include <type_traits>

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

// A float scale as a power of two times a residue. A code times the power is exact in 16 bits, so
// only the power goes into a tile. Rounding the full product would spoil the LSE.
struct FactoredScale {
  MLA_INLINE explicit FactoredScale(float scale)
      : power(bit_cast<float>(bit_cast<uint32_t>(scale) & ~kFraction)),
        residue(
            bit_cast<float>((bit_cast<uint32_t>(scale) & kFraction) | bit_cast<uint32_t>(1.0F))) {}

  static constexpr uint32_t kFraction = (1U << 23) - 1;
  float power;    // carries the scale's sign
  float residue;  // from 1 to 2
};

// The per-tensor scale of an e4m3 or e5m2 buffer, as two factors. Only `sign` is multiplied into a
// 16-bit tile, whose range the scaled values might not fit. `magnitude` is applied to float
// results.
struct WholeScale {
  // Both factors are 1 for a buffer with no per-tensor scale.
  MLA_INLINE explicit WholeScale(const QuantizedTensor& tensor) {
    const float scale = tensor.scheme.group_log2 == kWholeRowLog2 ? tensor.whole_scale() : 1.0F;
    sign = sign_of(scale);
    magnitude = scale == 0 ? 1 : fabsf(scale);
  }

  MLA_INLINE static float sign_of(float scale) { return scale == 0 ? 0 : copysignf(1, scale); }

  float sign;
  float magnitude;
};

// Packs two values that are exact in T. Most AMD GPUs have no instruction that converts to bf16.
template <class T>
MLA_DEVICE uint32_t pack_exact(float low, float high) {
  if constexpr (MLA_GPU_CUDA || !std::is_same_v<T, Bf16>) return T::encode_pair(low, high);
  return zip_halves(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high), true);
}

#if MLA_GPU_CUDA
inline constexpr uint32_t kBothHalves = 0x00010001U;

// Dequantizes the codes in the high bits of two bytes without a conversion instruction, by shifting
// their fields into place in a 16-bit number. That number's larger bias makes the result the true
// value divided by 2^loss_log2.
struct Dequantizer {
  uint32_t multiplier;  // a left shift, as a power of two
  uint32_t mask;
  int loss_log2;

  template <class T>
  MLA_DEVICE static constexpr Dequantizer of(Minifloat from) {
    constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
    const int lowest = (kIsBf16 ? 7 : 10) - from.mantissa_bits;
    return {1U << (lowest - (8 - from.bits)),
            (0x8000U | (from.sign_bit() - 1) << lowest) * kBothHalves,
            (kIsBf16 ? 127 : 15) - from.bias};
  }

  MLA_DEVICE uint32_t operator()(uint32_t first, uint32_t second, uint32_t selector) const {
    return permute_bytes(first, second, selector) * multiplier & mask;
  }
};

// Converts eight OCP e4m3 codes, with instructions that sm_80 has. A NaN makes all eight NaN.
template <class T>
MLA_DEVICE Chunk shift_e4m3(const Vector<uint32_t, 2>& codes) {
  constexpr Dequantizer kShift = Dequantizer::of<T>(Minifloat::e4m3(false));
  constexpr uint32_t kMakeUp =
      std::is_same_v<T, Bf16> ? (127U + kShift.loss_log2) << 7 : (15U + kShift.loss_log2) << 10;
  constexpr uint32_t kSigns = 0x80808080U;
  // Adding 1 to a magnitude carries into the sign only for NaN.
  const auto raised = [](uint32_t word) { return (word & ~kSigns) + 0x01010101U; };
  const bool has_nan = ((raised(codes.at[0]) | raised(codes.at[1])) & kSigns) != 0;
  const uint32_t factor = has_nan ? ~0U : kMakeUp * kBothHalves;
  Chunk values;
  MLA_UNROLL
  for (int i = 0; i < 4; ++i)
    values.at[i] = multiply_pairs<T>(kShift(codes.at[i / 2], 0, 0x9180 + i % 2 * 0x2222), factor);
  return values;
}
#endif

#if MLA_CDNA >= 3 || MLA_RDNA >= 4
// Converts four OCP codes to the FNUZ codes of half their values. -0 becomes 0, and NaN takes the
// code of -0.
MLA_DEVICE uint32_t as_halved_fnuz(uint32_t codes) {
  constexpr uint32_t kSigns = 0x80808080U;
  const uint32_t raised = (codes & ~kSigns) + 0x01010101U;
  const uint32_t nans = raised & kSigns;
  const uint32_t magnitudes = raised - 0x01010101U + (nans >> 7);
  return magnitudes | (codes & kSigns & (raised + 0x7e7e7e7eU));
}

template <class T>
MLA_DEVICE Chunk dequantize_native_e4m3(uint32_t first, uint32_t second, float factor) {
  Chunk values;
  MLA_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto codes = static_cast<int>(i == 0 ? first : second);
    const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(codes, false) * factor;
    const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(codes, true) * factor;
    values.at[2 * i] = pack_exact<T>(low[0], low[1]);
    values.at[2 * i + 1] = pack_exact<T>(high[0], high[1]);
  }
  return values;
}
#endif

// Dequantizes eight codes in the target's own e4m3 by a power of two. `power` is a float's bits, of
// which only the exponent is read, as an e8m0 code. Without kIsScaled it must be 1.
template <class T, bool kIsScaled>
MLA_DEVICE Chunk dequantize_e4m3_by_exponent([[maybe_unused]] const Vector<uint32_t, 2>& codes,
                                             [[maybe_unused]] uint32_t power) {
  Chunk values{};
#if MLA_GPU_CUDA
  values = shift_e4m3<T>(codes);
  if constexpr (kIsScaled) {
    const float scale = E8m0::decode(power >> 23 & 0xffU);
    MLA_UNROLL
    for (uint32_t& pair : values.at) pair = multiply_pairs<T>(pair, T::encode_pair(scale, scale));
  }
#elif MLA_CDNA >= 4
  const auto scale = bit_cast<float>(power);
  MLA_UNROLL
  for (int i = 0; i < 2; ++i) {
    if constexpr (std::is_same_v<T, Bf16>) {
      values.at[2 * i] =
          bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes.at[i], scale, false));
      values.at[2 * i + 1] =
          bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes.at[i], scale, true));
    } else {
      values.at[2 * i] =
          bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes.at[i], scale, false));
      values.at[2 * i + 1] =
          bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes.at[i], scale, true));
    }
  }
#elif MLA_CDNA == 3
  values = dequantize_native_e4m3<T>(codes.at[0], codes.at[1], E8m0::decode(power >> 23 & 0xffU));
#endif
  return values;
}

// Dequantizes eight codes from load_codes(). `factor` must leave them exact, and `format` comes
// from with_code().
template <class T, class CodeFormat>
MLA_DEVICE Chunk dequantize(CodeFormat format, const Chunk& codes, float factor) {
#if MLA_CDNA >= 3 || MLA_RDNA >= 4
  if constexpr (std::is_same_v<CodeFormat, Minifloat>) {
    constexpr bool kIsFnuz = MLA_CDNA == 3;
    if (format.bias == Minifloat::e4m3(kIsFnuz).bias)
      return dequantize_native_e4m3<T>(codes.at[0], codes.at[1], factor);
    if (format.bias == Minifloat::e4m3(false).bias)
      return dequantize_native_e4m3<T>(as_halved_fnuz(codes.at[0]), as_halved_fnuz(codes.at[1]),
                                       2 * factor);
  }
#endif
  Chunk values;
  MLA_UNROLL
  for (int i = 0; i < kChunkValues; i += 2) {
    const auto two = format.decode_pair(codes.at[i * format.bits / 32] >> (i * format.bits % 32));
    values.at[i / 2] = pack_exact<T>(two.at[0] * factor, two.at[1] * factor);
  }
  return values;
}

// Selects between two words by value. Selecting between their addresses, or indexing, would move
// them out of registers.
MLA_DEVICE uint32_t choose(bool is_second, uint32_t first, uint32_t second) {
  return is_second ? second : first;
}

// Extracts the eight codes at column `col` from the aligned 16-byte chunk that holds them.
MLA_DEVICE Chunk codes_at(const Chunk& chunk, int col, int bits) {
  if (bits == 16) return chunk;
  const bool is_upper = (col * bits & 64) != 0;
  const uint32_t first = choose(is_upper, chunk.at[0], chunk.at[2]);
  const uint32_t second = choose(is_upper, chunk.at[1], chunk.at[3]);
  return {(col * bits & 32) != 0 ? second : first, second};
}

// Returns the byte offset of the aligned 16-byte chunk that holds column `col`.
MLA_DEVICE int chunk_offset(int col, int bits) { return col * bits >> 7 << 4; }

}  // namespace mla::gpu
