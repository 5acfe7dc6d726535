// From cache bytes to wgmma operands, two values at a time and with no conversion instruction.
//
// A code's fields are moved to their places in a 16-bit number, whose larger bias makes it the
// code's value times a small power of two. In bf16 that is near underflow, so queries and
// probabilities carry a gain of 2^kGainLog2, and block formats have their scales multiplied in so
// as to leave 2^-kGainLog2. All of this is exact for magnitudes from 2^-60 to 2^60.
#pragma once

#include "kernels/hopper/quantized/pipeline.cuh"

namespace mla::hopper::quantized {

template <class T>
inline constexpr int kGainLog2 = std::is_same_v<T, Bf16> ? 60 : 0;

inline constexpr uint32_t kBothHalves = 0x00010001U;
inline constexpr uint32_t kAllBytes = 0x01010101U;

MLA_DEVICE uint32_t times_power(uint32_t bf16_pair, int exponent) {
  return multiply_pairs<Bf16>(bf16_pair, ((exponent + 127U) << 7) * kBothHalves);
}

// Picks one byte from each of two words, and extends their signs.
MLA_DEVICE constexpr uint32_t select_bytes(int first, int second) {
  return first * 0x11U + 0x80U + ((second + 4) * 0x11U + 0x80U) * 0x100U;
}

// Widens the codes in the high bits of bytes.
struct Widener {
  uint32_t multiplier;  // a shift, but on the multiply pipe, which is otherwise idle
  uint32_t mask;
  int loss_log2;  // the result is the value over this power of two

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

// A widened NaN or infinity is an ordinary number, so the scorer looks for them among the bytes.
// They are the largest magnitudes, and so the only ones that an addition carries into the sign.
class NanWatch {
 public:
  MLA_DEVICE void check(uint32_t bytes, uint32_t special_codes = 1) {
    flipped_ |= (bytes + special_codes * kAllBytes) ^ bytes;
  }
  MLA_DEVICE bool found() const { return (flipped_ & 0x80U * kAllBytes) != 0; }

 private:
  uint32_t flipped_ = 0;
};

// How the tiles of a format are read. kE4m3 also stands for e5m2, which differs only in constants.
template <class T, Format kFormat>
struct Reading {
  static constexpr Code kScale = packing_of(kFormat).coding.scale;
  static constexpr bool kIsBlock = packing_of(kFormat).is_block();
  static constexpr bool kIsFp4 = packing_of(kFormat).coding.latent == Code::kE2m1;
  static constexpr bool kHasFloatScales = kIsBlock && kScale == Code::kFloat;
  static constexpr bool kHasByteScales = kIsBlock && !kHasFloatScales;
  static constexpr int kGroupLog2 = packing_of(kFormat).coding.group_log2;
  static constexpr int kScaleOffset = scale_offset(kFormat);
  // The atom that is bf16, or one that no row has.
  static constexpr int kRopeAtom =
      packing_of(kFormat).rope_offset != 0 ? packing_of(kFormat).split / kAtomCols : kMaxAtoms;
  static constexpr int kRopeOffset = packing_of(kFormat).rope_offset;
  static constexpr int kAtomCodeBytes = kIsFp4 ? kAtomCols / 2 : kAtomCols;
  static_assert(!kIsBlock || std::is_same_v<T, Bf16>, "scales need the range of bf16");

  MLA_DEVICE static bool is_e5m2(const Problem& p) {
    return !kIsBlock && p.sources[0].rows.format == Format::kE5m2;
  }

  MLA_DEVICE static Widener widener(const Problem& p) {
    if (is_e5m2(p)) return Widener::of<T>(Minifloat::e5m2());
    return Widener::of<T>(kIsFp4 ? Minifloat::e2m1() : Minifloat::e4m3(false));
  }

  // The operands are the values over this power of two.
  MLA_DEVICE static int loss_log2(const Problem& p) {
    return kIsBlock ? kGainLog2<T> : widener(p).loss_log2;
  }

  MLA_DEVICE static uint32_t scale_byte(const char* row, int col) {
    return reinterpret_cast<const uint8_t*>(row)[kScaleOffset + (col >> kGroupLog2)];
  }

  MLA_DEVICE static float float_scale(const char* row, int col) {
    return reinterpret_cast<const float*>(row + kScaleOffset)[col >> kGroupLog2];
  }

  // What a widened pair is multiplied by, from its two scale bytes.
  MLA_DEVICE static uint32_t multipliers(uint32_t first, uint32_t second) {
    constexpr Widener kE4m3 = Widener::of<Bf16>(Minifloat::e4m3(false));
    if constexpr (kIsFp4) {
      return times_power(times_power(kE4m3(first, second, select_bytes(0, 0)), kE4m3.loss_log2),
                         Widener::of<Bf16>(Minifloat::e2m1()).loss_log2 - kGainLog2<T>);
    }
    return times_power((first | second << 16) << 7, kE4m3.loss_log2 - kGainLog2<T>);
  }
};

// The formats that one kernel serves. A call's two caches must be in the same family.
template <Format kFirst, Format... kOthers>
struct Family {
  template <class T>
  using First = Reading<T, kFirst>;

  template <class Body>
  MLA_DEVICE static void with_format([[maybe_unused]] const Format& format, Body body) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (uniform(static_cast<int>(format)) != static_cast<int>(kFirst)) {
        Family<kOthers...>::with_format(format, body);
        return;
      }
    }
    body(std::integral_constant<Format, kFirst>());
  }
};

using WholeScaled = Family<Format::kE4m3>;
using Blocks576 = Family<Format::kFp8Of656>;
using Blocks512 = Family<Format::kFp8Of584, Format::kFp8Of528, Format::kFp4Of288>;

}  // namespace mla::hopper::quantized
