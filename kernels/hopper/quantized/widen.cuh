// From cache bytes to wgmma operands, two values at a time.
//
// Scores are always computed in fp16, which one instruction converts to, and which keeps a NaN code
// NaN. Scales stay out of the operands there, or go in relative to the key's largest. The values of
// a block format need their scales whole, and so the range of bf16.
#pragma once

#include "kernels/hopper/quantized/pipeline.cuh"

namespace mla::hopper::quantized {

inline constexpr uint32_t kBothHalves = 0x00010001U;

MLA_DEVICE uint32_t times_power(uint32_t bf16_pair, int exponent) {
  return multiply_pairs<Bf16>(bf16_pair, ((exponent + 127U) << 7) * kBothHalves);
}

// Picks the same byte of two words, and extends their signs.
MLA_DEVICE constexpr uint32_t select_byte(int byte) { return 0xc480U + byte * 0x1111U; }

// Widens the codes in the high bits of two bytes with no conversion, by moving their fields to
// their places in a 16-bit number. Its larger bias makes it the value over 2^loss_log2.
struct Widener {
  uint32_t multiplier;  // a shift
  uint32_t mask;
  int loss_log2;

  template <class T>
  MLA_DEVICE static constexpr Widener of(Minifloat from) {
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

// How the tiles of a format are read.
template <Format kFormat>
struct Reading {
  static constexpr Code kCode = packing_of(kFormat).coding.latent;
  static constexpr bool kIsBlock = packing_of(kFormat).is_block();
  static constexpr Code kScale = kIsBlock ? packing_of(kFormat).coding.scale : Code::kNone;
  static constexpr int kGroupLog2 = packing_of(kFormat).coding.group_log2;
  static constexpr int kScaleOffset = scale_offset(kFormat);
  static constexpr int kRopeOffset = packing_of(kFormat).rope_offset;
  // The atom that is bf16, or one that no row has.
  static constexpr int kRopeAtom =
      kRopeOffset != 0 ? packing_of(kFormat).split / kAtomCols : kMaxAtoms;
  static constexpr int kAtomCodeBytes = kAtomCols * bits_of(kCode) / 8;

  // The type of P V. Its values are over 2^kLossLog2, which is exact from 2^-60 to 2^60.
  using Weight = std::conditional_t<kIsBlock, Bf16, Fp16>;
  static constexpr int kLossLog2 = kIsBlock ? 60 : 0;

  // Of the low or the high two bytes of a word.
  MLA_DEVICE static uint32_t to_fp16(uint32_t codes, int half) {
    return kCode == Code::kE5m2 ? e5m2_pair_to_fp16(codes, half) : e4m3_pair_to_fp16(codes, half);
  }

  MLA_DEVICE static uint32_t scale_byte(const char* row, int col) {
    return reinterpret_cast<const uint8_t*>(row)[kScaleOffset + (col >> kGroupLog2)];
  }

  MLA_DEVICE static float float_scale(const char* row, int col) {
    return reinterpret_cast<const float*>(row + kScaleOffset)[col >> kGroupLog2];
  }
};

// The formats that one kernel serves. A call's two caches must be in the same family.
template <Format kFirst, Format... kOthers>
struct Family {
  using First = Reading<kFirst>;

  template <class Body>
  MLA_DEVICE static void with_format([[maybe_unused]] Format format, Body body) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (__any_sync(kAllLanes, format != kFirst)) {
        Family<kOthers...>::with_format(format, body);
        return;
      }
    }
    body(std::integral_constant<Format, kFirst>());
  }
};

using WholeScaled = Family<Format::kE4m3, Format::kE5m2>;
using Blocks576 = Family<Format::kFp8Of656>;
using Blocks512 = Family<Format::kFp8Of584, Format::kFp8Of528, Format::kFp4Of288>;

}  // namespace mla::hopper::quantized
