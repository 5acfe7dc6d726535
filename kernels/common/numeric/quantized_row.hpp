// Reading and writing a row in any format, eight values at a time.
#pragma once

#include "kernels/common/numeric/formats.hpp"

namespace mla {

using Values = Vector<float, kChunkValues>;

// Loads the codes of eight values, of `bits` bits each, into the first words of a Chunk.
MLA_INLINE Chunk load_codes(const char* aligned, int bits) {
  if (bits == 16) return *reinterpret_cast<const Chunk*>(aligned);
  if (bits == 4) return {*reinterpret_cast<const uint32_t*>(aligned)};
  const auto two = *reinterpret_cast<const Vector<uint32_t, 2>*>(aligned);
  return {two.at[0], two.at[1]};
}

// Gives Bf16 or Fp16 the interface that Minifloat has for pairs of values.
template <class T>
struct PairsOf : T {
  int bits = 16;
  MLA_INLINE static Vector<float, 2> decode_pair(uint32_t codes) {
    return {T::decode(static_cast<uint16_t>(codes)), T::decode(static_cast<uint16_t>(codes >> 16))};
  }
};

// Calls `body` with the number format of `code`. Branching once for a whole chunk makes the
// format's fields constants in each branch.
template <class Body>
MLA_INLINE auto with_code(Code code, bool fnuz, Body body) {
  if (code == Code::kBf16) return body(PairsOf<Bf16>());
  if (code == Code::kFp16) return body(PairsOf<Fp16>());
  if (code == Code::kE5m2) return body(Minifloat::e5m2());
  if (code == Code::kE2m1) return body(Minifloat::e2m1());
  if (fnuz) return body(Minifloat::e4m3(true));
  return body(Minifloat::e4m3(false));
}

MLA_INLINE Values decode(const Chunk& codes, Code code, const QuantScheme& scheme) {
  return with_code(code, scheme.fnuz, [&](auto format) MLA_INLINE_LAMBDA {
    Values values;
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; i += 2) {
      const Vector<float, 2> two =
          format.decode_pair(codes.at[i * format.bits / 32] >> (i * format.bits % 32));
      values.at[i] = two.at[0];
      values.at[i + 1] = two.at[1];
    }
    return values;
  });
}

MLA_INLINE Chunk encode(const Values& values, Code code, const QuantScheme& scheme) {
  return with_code(code, scheme.fnuz, [&](auto format) MLA_INLINE_LAMBDA {
    Chunk codes{};
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; i += 2)
      codes.at[i * format.bits / 32] |= format.encode_pair(values.at[i], values.at[i + 1])
                                        << (i * format.bits % 32);
    return codes;
  });
}

template <int kCount>
MLA_INLINE Vector<float, kCount> scaled(Vector<float, kCount> values, float factor) {
  MLA_UNROLL
  for (float& value : values.at) value *= factor;
  return values;
}

template <class T, int kCount>
MLA_INLINE Vector<uint32_t, kCount / 2> rounded(const Vector<float, kCount>& values) {
  Vector<uint32_t, kCount / 2> pairs;
  MLA_UNROLL
  for (int i = 0; i < kCount; i += 2)
    pairs.at[i / 2] = T::encode_pair(values.at[i], values.at[i + 1]);
  return pairs;
}

class QuantizedRow {
 public:
  QuantizedRow() = default;

  // A kernel that is compiled for one format passes that format's scheme, so that it is a constant.
  MLA_INLINE QuantizedRow(const QuantizedTensor& tensor, RowIndex at, const QuantScheme& scheme)
      : parts_(tensor.row(at)), scales_(tensor.scales.row(at)), scheme_(scheme) {
    if (scheme.is_shuffled)
      parts_.latent -= at.token % kShuffledTokens * (tensor.latent.token_stride - kChunkBytes);
  }

  // Takes a whole Packing, so that the offsets within the row are constants too.
  MLA_INLINE QuantizedRow(const QuantizedTensor& tensor, RowIndex at, const Packing& packing)
      : QuantizedRow(tensor, at, packing.scheme) {
    scheme_.fnuz = tensor.scheme.fnuz;
    if (!packing.is_block()) return;
    parts_ = {parts_.latent, parts_.latent + packing.rope_offset, packing.rope_col};
    if (packing.trailing_bytes == 0) scales_ = parts_.latent + packing.scale_offset;
  }

  MLA_INLINE QuantizedRow(const QuantizedTensor& tensor, RowIndex at)
      : QuantizedRow(tensor, at, tensor.scheme) {}

  // A contiguous row of 16-bit values, which are copied without conversion.
  MLA_INLINE explicit QuantizedRow(char* whole) : parts_{whole, whole, kWideDqk} {}

  MLA_INLINE const QuantScheme& scheme() const { return scheme_; }
  MLA_INLINE Code code(int col) const {
    return col < parts_.rope_col ? scheme_.latent : scheme_.rope;
  }
  MLA_INLINE bool is_scaled(int col) const {
    return bits_of(code(col)) < 16 && (!scheme_.has_352_layout || col < parts_.rope_col);
  }
  MLA_INLINE char* start() const { return parts_.latent; }
  MLA_INLINE char* column(int col) const {
    if (scheme_.is_shuffled)
      return parts_.latent + col / kChunkBytes * kShuffledTokens * kChunkBytes + col % kChunkBytes;
    return parts_.column(col, bits_of(code(col)));
  }

  // Loads eight codes from column `col`, a multiple of 8, of a row of `width` values. Codes past
  // the row's end are 0.
  MLA_INLINE Chunk load(int col, int width, bool aligned) const {
    const int bits = bits_of(code(col));
    if (aligned) return load_codes(column(col), bits);
    Chunk codes{};
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      if (col + i >= width) break;
      const auto* at = reinterpret_cast<const uint8_t*>(column(col + i));
      if (bits == 16) {
        codes.at[i / 2] |= uint32_t{*reinterpret_cast<const uint16_t*>(at)} << (i % 2 * 16);
      } else if (bits == 8) {
        codes.at[i / 4] |= uint32_t{*at} << (i % 4 * 8);
      } else if (i % 2 == 0) {
        codes.at[0] |= uint32_t{*at} << (i * 4);
      }
    }
    return codes;
  }

  MLA_INLINE void store(int col, int width, bool aligned, const Chunk& codes) const {
    const int bits = bits_of(code(col));
    if (aligned) {
      if (bits == 16) *reinterpret_cast<Chunk*>(column(col)) = codes;
      if (bits == 8)
        *reinterpret_cast<Vector<uint32_t, 2>*>(column(col)) = {codes.at[0], codes.at[1]};
      if (bits == 4) *reinterpret_cast<uint32_t*>(column(col)) = codes.at[0];
      return;
    }
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      if (col + i >= width) break;
      auto* at = reinterpret_cast<uint8_t*>(column(col + i));
      if (bits == 16) {
        *reinterpret_cast<uint16_t*>(at) = static_cast<uint16_t>(codes.at[i / 2] >> (i % 2 * 16));
      } else if (bits == 8) {
        *at = static_cast<uint8_t>(codes.at[i / 4] >> (i % 4 * 8));
      } else if (i % 2 == 0) {
        *at = static_cast<uint8_t>(codes.at[0] >> (i * 4));
      }
    }
  }

  // A scale is loaded and decoded in separate calls, so that a kernel can hide the load's latency.
  MLA_INLINE uint32_t load_scale(int col) const {
    const int group = scale_index(col);
    if (scheme_.scale != Code::kFloat) return reinterpret_cast<const uint8_t*>(scales_)[group];
    return bit_cast<uint32_t>(scales_ != nullptr ? reinterpret_cast<const float*>(scales_)[group]
                                                 : 1.0F);
  }

  MLA_INLINE float decode_scale(uint32_t code) const {
    if (scheme_.scale == Code::kFloat) return bit_cast<float>(code);
    if (scheme_.scale == Code::kE8m0) return E8m0::decode(code);
    return decode({code}, Code::kE4m3, scheme_).at[0];
  }

  MLA_INLINE float scale(int col) const { return decode_scale(load_scale(col)); }

  MLA_INLINE void store_scale(int col, uint32_t code, bool repeats = false) const {
    const int group = scale_index(col);
    if (scheme_.scale == Code::kFloat) {
      reinterpret_cast<float*>(scales_)[group] = bit_cast<float>(code);
    } else if (repeats) {
      *reinterpret_cast<uint32_t*>(scales_) = code * 0x01010101U;
    } else {
      reinterpret_cast<uint8_t*>(scales_)[group] = static_cast<uint8_t>(code);
    }
  }

 private:
  MLA_INLINE int scale_index(int col) const {
    const int group = col >> scheme_.group_log2;
    return scheme_.has_352_layout ? (group & 3) * 8 + (group >> 2) : group;
  }

  RowParts parts_;
  char* scales_ = nullptr;
  QuantScheme scheme_;
};

}  // namespace mla
