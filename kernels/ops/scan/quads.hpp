// Reading and writing four consecutive steps of a row, in any of a scan's formats.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

// Loads four steps of several rows, so that one branch on the format serves them all. Only the
// first `count` steps are read, and the rest are 0. `stride_of(row)` gives the values from one of a
// row's steps to the next, which is 1 if the rows are `aligned`.
template <int kRows, class StrideOf>
MLA_DEVICE void load_quads(Chunk (&codes)[kRows], const char* const (&rows)[kRows], int step,
                           int count, Code code, bool aligned, StrideOf stride_of) {
  const auto load_as = [&]<class Word>(Word) MLA_INLINE_LAMBDA {
    constexpr int kPerWord = sizeof(Word) == sizeof(uint16_t) ? 2 : 1;
    if (aligned && count >= kQuadValues) {
      MLA_UNROLL
      for (int row = 0; row < kRows; ++row)
        codes[row] = load_codes(rows[row] + step * sizeof(Word), 16 / kPerWord);
      return;
    }
    MLA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      codes[row] = {};
      MLA_UNROLL
      for (int i = 0; i < kQuadValues; ++i)
        codes[row].at[i / kPerWord] |=
            (i < count
                 ? uint32_t{reinterpret_cast<const Word*>(rows[row])[(step + i) * stride_of(row)]}
                 : 0)
            << (i % kPerWord * 16);
    }
  };
  code == Code::kFloat ? load_as(uint32_t{}) : load_as(uint16_t{});
}

template <int kRows>
MLA_DEVICE void decode_quads(Quad (&values)[kRows], const Chunk (&codes)[kRows], Code code) {
  const auto decode_all = [&](auto decode_one) MLA_INLINE_LAMBDA {
    MLA_UNROLL
    for (int i = 0; i < kRows * kQuadValues; ++i)
      values[i / kQuadValues].at[i % kQuadValues] =
          decode_one(codes[i / kQuadValues], i % kQuadValues);
  };
  if (code == Code::kFloat) {
    decode_all([](const Chunk& chunk, int i) { return bit_cast<float>(chunk.at[i]); });
  } else if (code == Code::kBf16) {
    decode_all([](const Chunk& chunk, int i) {
      return PairsOf<Bf16>::decode_pair(chunk.at[i / 2]).at[i % 2];
    });
  } else {
    decode_all([](const Chunk& chunk, int i) {
      return PairsOf<Fp16>::decode_pair(chunk.at[i / 2]).at[i % 2];
    });
  }
}

// Stores the first `count` of four steps, which are `stride` values apart.
MLA_DEVICE void store_quad(char* row, int step, int64_t stride, int count, Code code, bool aligned,
                           const Quad values) {
  const bool is_whole = aligned && count >= kQuadValues;
  if (code == Code::kFloat) {
    float* first = reinterpret_cast<float*>(row) + step * stride;
    if (is_whole) *reinterpret_cast<Quad*>(first) = values;
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) {
      if (!is_whole && i < count) first[i * stride] = values.at[i];
    }
    return;
  }
  uint16_t* first = reinterpret_cast<uint16_t*>(row) + step * stride;
  const auto pairs = code == Code::kBf16 ? rounded<Bf16>(values) : rounded<Fp16>(values);
  if (is_whole) *reinterpret_cast<Vector<uint32_t, 2>*>(first) = pairs;
  MLA_UNROLL
  for (int i = 0; i < kQuadValues; ++i) {
    if (!is_whole && i < count)
      first[i * stride] = static_cast<uint16_t>(pairs.at[i / 2] >> (i % 2 * 16));
  }
}

}  // namespace mla::gpu
