// Dequantizing cache bytes to wgmma operands, two values at a time.
//
// Both products are in fp16 where possible, since one instruction converts to it and a NaN code
// stays NaN. Scales then stay out of the operands, or are multiplied in relative to the key's
// largest. P V with byte scales multiplies the whole scale in, so it needs the range of bf16, as do
// the RoPE values among its columns.
#pragma once

#include "kernels/gpu/dequantize.hpp"
#include "kernels/hopper/swap_ab_softmax.cuh"

namespace mla::gpu::hopper::quantized {

inline constexpr int kMaxAtoms = kMaxDqk / kAtomCols;
inline constexpr int kFp8Atoms = ceil_div(kMaxAtoms, 2);  // the atoms that kMaxDqk 8-bit codes fill

// Returns the bytes from one key of a tile to the next. An odd number of chunks puts eight
// consecutive rows in different banks.
MLA_INLINE constexpr int pitch_of(Format format, int atoms = kMaxAtoms) {
  return (ceil_div(max(packing_of(format).token_bytes, atoms * kAtomCols), kChunkBytes) | 1) *
         kChunkBytes;
}

MLA_DEVICE uint32_t times_power(uint32_t bf16_pair, int exponent) {
  return multiply_pairs<Bf16>(bf16_pair, ((exponent + 127U) << 7) * kBothHalves);
}

// Returns the prmt selector that picks the same byte of two words, and extends their signs.
MLA_DEVICE constexpr uint32_t select_byte(int byte) { return 0xc480U + byte * 0x1111U; }

// A key's largest e8m0 scale is mapped to this power of two, since 448 times it still fits fp16.
inline constexpr int kTopScaleLog2 = 7;
inline constexpr int kMinScaleLog2 = -60;

// The scale of a group whose values reach about 2. Gains are relative to it, since a gain far from
// 0 costs its logit some bits.
inline constexpr int kUsualScaleLog2 = -8;

// A key's float scales. Its V values are divided by 2^top_log2(), and its weights are multiplied by
// that over the usual scale.
struct FloatScales : Vector<float, 4> {
  MLA_DEVICE int top_log2() const {
    const float top = max_of<4>([&](int i) { return fabsf(at[i]); });
    return max(static_cast<int>(bit_cast<uint32_t>(top) >> 23) - 127, kMinScaleLog2);
  }
};

// The float scales of a tile in fp16, as the QK product leaves them for the PV product.
struct alignas(8) ValueScales {
  // The indices are the step of P V, the group of columns, the lane among four, the half of the
  // step, and the key of a pair.
  uint16_t at[kAtomSteps][4][4][2][2];

  // Returns the scale that a lane of the QK consumer writes for one of its two keys.
  MLA_DEVICE uint16_t& of(int warp, int lane, int key) {
    return at[warp][lane % 4][lane / 8][key][lane / 4 % 2];
  }
};

// How the tiles of a format are read. They have room for kAtoms atoms of a key's columns.
template <Format kFormat, int kAtoms = kMaxAtoms>
struct Reading {
  static constexpr Code kCode = packing_of(kFormat).scheme.latent;
  static constexpr bool kIsBlock = packing_of(kFormat).is_block();
  static constexpr Code kScale = kIsBlock ? packing_of(kFormat).scheme.scale : Code::kNone;
  static constexpr int kGroupLog2 = packing_of(kFormat).scheme.group_log2;
  static constexpr int kPitch = pitch_of(kFormat, kAtoms);
  // Scales that the cache stores after a page's rows are placed after each row in a tile.
  static constexpr int kScaleOffset = packing_of(kFormat).trailing_bytes != 0
                                          ? packing_of(kFormat).row_bytes()
                                          : packing_of(kFormat).scale_offset;
  static constexpr int kRopeOffset = packing_of(kFormat).rope_offset;
  // The atom that holds bf16 RoPE values, or an index past the last atom if there is none.
  static constexpr int kRopeAtom =
      kRopeOffset != 0 ? packing_of(kFormat).rope_col / kAtomCols : kMaxAtoms;
  static constexpr int kAtomCodeBytes = kAtomCols * bits_of(kCode) / 8;

  static constexpr bool kHasFloatScales = kScale == Code::kFloat;
  static constexpr bool kHasByteScales = kIsBlock && !kHasFloatScales;

  // The operand type of P V. Its V values are divided by 2^kLossLog2, which in bf16 is exact for
  // values from 2^-60 to 2^60.
  using Weight = std::conditional_t<kHasByteScales, Bf16, Fp16>;
  static constexpr int kLossLog2 = kHasByteScales    ? -kMinScaleLog2
                                   : kHasFloatScales ? 1 - kTopScaleLog2
                                                     : 0;

  // Converts the low (half 0) or the high two codes of a word to a pair of fp16.
  MLA_DEVICE static uint32_t to_fp16(uint32_t codes, int half) {
    return kCode == Code::kE5m2 ? e5m2_pair_to_fp16(codes, half) : e4m3_pair_to_fp16(codes, half);
  }

  MLA_DEVICE static uint32_t scale_byte(const char* row, int col) {
    return reinterpret_cast<const uint8_t*>(row)[kScaleOffset + (col >> kGroupLog2)];
  }

  MLA_DEVICE static FloatScales float_scales(const char* row) {
    return *reinterpret_cast<const FloatScales*>(row + kScaleOffset);
  }
};

inline constexpr int kMaxTrailingBytes = packing_of(Format::kFp4Of288Split).trailing_bytes;

template <class Formats>
MLA_DEVICE constexpr KeyOrder key_order() {
  return {Formats::kHasFp8Scores};
}

// Only a second cache can make a tile's format differ from the first cache's.
template <class Formats, class Body>
MLA_DEVICE void with_tile_format(const Problem& p, const Format& labelled, Body body) {
  const bool may_differ = Formats::First::kHasByteScales && p.source_count > 1;
  Formats::with_format(may_differ ? static_cast<Format>(uniform(static_cast<int>(labelled)))
                                  : p.sources[0].rows.format,
                       body);
}

// The formats that one kernel serves. A call's two caches must be in the same family.
template <Format kFirst, Format... kOthers>
struct Family {
  using First = Reading<kFirst>;
  static_assert(((pitch_of(kOthers) == First::kPitch) && ...), "a pipeline has one pitch");
  static constexpr bool kHasFp8Scores = false;
  static constexpr bool kIsPadded = false;
  static constexpr int kAtoms = kMaxAtoms;
  static constexpr int kPvSides = kSides;  // the PV consumers that have columns

  template <class Body>
  MLA_DEVICE static void with_format([[maybe_unused]] Format format, Body body) {
    if constexpr (sizeof...(kOthers) > 0) {
      if (format != kFirst) {
        Family<kOthers...>::with_format(format, body);
        return;
      }
    }
    body(std::integral_constant<Format, kFirst>());
  }
};

// e4m3 queries and keys with FP8 products.
struct AllE4m3 : Family<Format::kE4m3> {
  static constexpr bool kHasFp8Scores = true;
};

using WholeScaled = Family<Format::kE4m3, Format::kE5m2>;

// The same for other widths. A tile's rows are padded with zeros to kPaddedAtoms atoms.
template <int kPaddedAtoms>
struct Padded : WholeScaled {
  using First = Reading<Format::kE4m3, kPaddedAtoms>;
  static constexpr bool kIsPadded = true;
  static constexpr int kAtoms = kPaddedAtoms;
  static constexpr int kPvSides = kAtoms < kMaxAtoms ? 1 : kSides;
};

using Blocks576 = Family<Format::kFp8Of656>;
using FloatScaled512 = Family<Format::kFp8Of528F32>;
using Blocks512 = Family<Format::kFp8Of584, Format::kFp8Of528, Format::kFp4Of288>;

// The mainloops of 64 rows nearly fill the instruction cache, and are a tenth slower if those of
// other formats lie in between. So the commonest format of Blocks512 also has a kernel of its own.
using Only584 = Family<Format::kFp8Of584>;

}  // namespace mla::gpu::hopper::quantized
