// The cache formats, as data. A row is a latent part, a RoPE part and scales, so code that follows
// a Packing serves them all. The exception is q8_0, which has its scales among its values: see
// q8.hpp.
#pragma once

#include "kernels/common/numeric/minifloat.hpp"
#include "kernels/common/numeric/tensors.hpp"

namespace mla {

// How one number is stored.
enum class Code : int32_t { kNone, kBf16, kFp16, kE4m3, kE5m2, kE2m1, kE8m0, kFloat };

MLA_INLINE constexpr int bits_of(Code code) {
  if (code == Code::kBf16 || code == Code::kFp16) return 16;
  if (code == Code::kFloat) return 32;
  return code == Code::kE2m1 ? 4 : 8;
}

// Reads element `index` of a row of float, bf16 or fp16 values.
MLA_INLINE float read_plain(const char* row, int index, Code code) {
  if (code == Code::kFloat) return reinterpret_cast<const float*>(row)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[index];
  return code == Code::kBf16 ? Bf16::decode(bits) : Fp16::decode(bits);
}

MLA_INLINE void write_plain(char* row, int index, Code code, float value) {
  if (code == Code::kFloat) {
    reinterpret_cast<float*>(row)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(row)[index] =
        code == Code::kBf16 ? Bf16::encode(value) : Fp16::encode(value);
  }
}

// How a row's values are quantized. Scales never apply to a part that has 16 bits a value.
struct QuantScheme {
  Code latent = Code::kBf16;
  Code rope = Code::kBf16;
  Code scale = Code::kNone;
  int group_log2 = 0;  // log2 of the number of values that share a scale
  bool fnuz = false;
  bool is_shuffled = false;  // see kShuffledTokens
  // Whether the RoPE part has no scales, and the 32 scales of the latent part are stored as the
  // transpose of an 8 x 4 matrix.
  bool has_352_layout = false;

  MLA_INLINE constexpr Minifloat minifloat(Code code) const {
    if (code == Code::kE4m3) return Minifloat::e4m3(fnuz);
    return code == Code::kE5m2 ? Minifloat::e5m2() : Minifloat::e2m1();
  }
};

// A shuffled format interleaves the rows of this many tokens, 16 bytes at a time.
inline constexpr int kShuffledTokens = 16;

// The group_log2 of a per-tensor scale.
inline constexpr int kWholeRowLog2 = 11;
static_assert(kWideDqk <= 1 << kWholeRowLog2, "no row has a second such group");

struct Packing {
  QuantScheme scheme;

  // The rest describes a block format, whose scales are stored with each token. Offsets are bytes
  // from the start of a row.
  int d_qk = 0;
  int rope_col = 0;
  int token_bytes = 0;
  int rope_offset = 0;
  int scale_offset = 0;
  int trailing_bytes = 0;  // if not 0, each token has this many for scales after the page's rows
  bool is_q8 = false;

  MLA_INLINE constexpr bool is_block() const { return d_qk != 0; }
  // Returns the call's d_qk, which for a block format is a compile-time constant.
  MLA_INLINE constexpr int width(int given) const { return is_block() ? d_qk : given; }
  MLA_INLINE constexpr int row_bytes() const { return token_bytes - trailing_bytes; }
  // Whether a token's one e8m0 scale is repeated to fill a word.
  MLA_INLINE constexpr bool repeats_scale() const {
    return scheme.scale == Code::kE8m0 && d_qk == 1 << scheme.group_log2;
  }
};

MLA_INLINE constexpr Packing packing_of(Format format) {
  constexpr Code kE4m3 = Code::kE4m3;
  switch (format) {
    case Format::kBf16:
      return {{Code::kBf16, Code::kBf16}};
    case Format::kFp16:
      return {{Code::kFp16, Code::kFp16}};
    case Format::kE4m3:
      return {{kE4m3, kE4m3, Code::kFloat, kWholeRowLog2}};
    case Format::kE5m2:
      return {{Code::kE5m2, Code::kE5m2, Code::kFloat, kWholeRowLog2}};
    case Format::kFp8Of656:
      return {{kE4m3, Code::kBf16, Code::kFloat, 7}, 576, 512, 656, 528, 512};
    case Format::kFp8Of584:
      return {{kE4m3, Code::kBf16, Code::kE8m0, 6}, 512, 448, 584, 448, 0, 8};
    case Format::kFp8Of528:
      return {{kE4m3, kE4m3, Code::kE8m0, 5}, 512, 512, 528, 0, 512};
    case Format::kFp4Of288:
      return {{Code::kE2m1, Code::kE2m1, kE4m3, 4}, 512, 512, 288, 0, 256};
    case Format::kFp8Of132:
      return {{kE4m3, kE4m3, Code::kFloat, 7}, 128, 128, 132, 0, 0, 4};
    case Format::kFp8Of528Split:
      return {{kE4m3, kE4m3, Code::kE8m0, 5}, 512, 512, 528, 0, 0, 16};
    case Format::kFp4Of288Split:
      return {{Code::kE2m1, Code::kE2m1, kE4m3, 4}, 512, 512, 288, 0, 0, 32};
    case Format::kFp8Of528F32:
      return {{kE4m3, kE4m3, Code::kFloat, 7}, 512, 512, 528, 0, 512};
    case Format::kFp8Of132Shuffled:
      return {{kE4m3, kE4m3, Code::kFloat, 7, false, true}, 128, 128, 132, 0, 0, 4};
    case Format::kFp8Of132Mx:
      return {{kE4m3, kE4m3, Code::kE8m0, 7}, 128, 128, 132, 0, 0, 4};
    case Format::kFp4Of68:
      return {{Code::kE2m1, Code::kE2m1, Code::kE8m0, 5}, 128, 128, 68, 0, 0, 4};
    case Format::kFp4Of352:
      return {{Code::kE2m1, kE4m3, kE4m3, 4, false, false, true}, 576, 512, 352, 256, 320};
    // Only code that asks for these two by name supports them, so other kernels carry nothing for
    // them.
    case Format::kQ8:
    case Format::kFloat:
      break;
  }
  return {};
}

MLA_INLINE constexpr bool is_16_bit(Format format) {
  return format == Format::kBf16 || format == Format::kFp16;
}

// Queries or keys in any format; a 16-bit tensor is one with no scales. A per-tensor scale has
// strides of 0, and a null pointer if it is 1.
struct QuantizedTensor : TensorParts {
  Tensor scales;
  QuantScheme scheme;
  Format format = Format::kBf16;

  // The scheme of a tensor that is known to be 16-bit. Using it lets the compiler drop the code for
  // quantized formats.
  MLA_INLINE QuantScheme scheme_of_16_bits() const {
    const Code code = format == Format::kFp16 ? Code::kFp16 : Code::kBf16;
    return {code, code};
  }

  // The per-tensor scale of an e4m3 or e5m2 tensor.
  MLA_INLINE float whole_scale() const {
    return scales.data != nullptr ? *reinterpret_cast<const float*>(scales.data) : 1.0F;
  }
};

}  // namespace mla
