// Brings a block's queries into shared memory as the key product wants them.
//
// They are fp16, with columns in the order that key_product.cuh explains. The last atom is always
// the row's last 64 columns, and for block formats is bf16, like their RoPE keys.
#pragma once

#include "kernels/common/coded_row.hpp"
#include "kernels/hopper/quantized/pipeline.cuh"

namespace mla::hopper::quantized {

// Of every atom, a thread takes this many adjacent columns.
inline constexpr int kLaneCols = kAtomCols / 4;

// Only a row's last atom can be in a second buffer.
MLA_DEVICE const char* query_atom(const Problem& p, const SplitRow& row, int atom, int bits) {
  const int col = atom * kAtomCols;
  return col < kMaxDv - kAtomCols ? row.latent + col * bits / 8
                                  : row.column(lesser(col, p.d_qk - kAtomCols), bits);
}

template <class Formats, int kRows>
class QueryStore {
  using Shared = quantized::Shared<Formats, kRows>;
  using Last = std::conditional_t<Formats::First::kIsBlock, Bf16, Fp16>;

 public:
  // Writes the queries times `sign` and a power of two, which it returns. Rows past the block's
  // last are zeros. The warpgroup has met at a barrier afterwards.
  MLA_DEVICE static float run(const Problem& p, const RowBlock& block, int warp, float sign,
                              Shared& shared) {
    float power = 1;
    for (int pass = 0;; ++pass) {
      uint32_t largest = 0;
      MLA_NO_UNROLL
      for (int first = warp * kBandRows; first < kRows; first += kGroupWarps * kBandRows) {
        if (p.q.format == Format::kBf16) {
          store_band<Code::kBf16>(p, block, first, sign * power, shared, largest);
        } else if (std::is_same_v<Last, Fp16> && p.q.format == Format::kFp16) {
          store_band<Code::kFp16>(p, block, first, sign * power, shared, largest);
        } else {
          store_band<Code::kE4m3>(p, block, first, sign * power, shared, largest);
        }
      }
      const uint32_t mine = greater(largest << 17 >> 24, largest << 1 >> 24);
      if (pass == 0) shared.q_exponents.at[warp] = __reduce_max_sync(kAllLanes, mine);
      fence_async_proxy();
      sync_warpgroup(kScorerBarrier);

      // Usual magnitudes of bf16 fit fp16 as they are. Others take a second pass.
      const Chunk all = shared.q_exponents;
      const int exponent = uniform(static_cast<int>(greater(greater(all.at[0], all.at[1]),
                                                            greater(all.at[2], all.at[3])))) -
                           127;
      const bool is_normal = exponent > -127 && exponent < 128;
      if (pass > 0 || !is_normal || (exponent >= kLeastTop && exponent <= kGreatestTop))
        return power;
      power = power_of_two(clamp(-exponent, -126, 126));
    }
  }

 private:
  static constexpr int kLeastTop = -6;
  static constexpr int kGreatestTop = 15;
  static constexpr int kLaneChunks = kLaneCols / kChunkValues;

  // Raises the magnitudes of the pair `largest` to those of any bf16 values.
  template <Code kCode>
  MLA_DEVICE static void store_band(const Problem& p, const RowBlock& block, int first_row,
                                    float factor, Shared& shared, uint32_t& largest) {
    constexpr int kBits = bits_of(kCode);
    const int lane = unhoisted_lane_index();
    const int row = first_row + lane / 4;
    const SplitRow source = p.q.row(block.locate(p, row));
    Chunk chunks[kMaxAtoms * kLaneChunks] = {};
    if (row < block.rows) {
      MLA_UNROLL
      for (int i = 0; i < kMaxAtoms * kLaneChunks; ++i) {
        const char* atom = query_atom(p, source, i / kLaneChunks, kBits);
        chunks[i] = load_codes(atom + (lane % 4 * kLaneChunks + i % kLaneChunks) * kBits, kBits);
      }
    }

    MLA_UNROLL
    for (int i = 0; i < kMaxAtoms * kLaneChunks; ++i) {
      const Values values = scaled(decode(chunks[i], kCode, {}), factor);
      Chunk pairs =
          i / kLaneChunks == kMaxAtoms - 1 ? rounded<Last>(values) : rounded<Fp16>(values);
      if constexpr (kCode == Code::kFp16) {
        MLA_UNROLL
        for (int word = 0; word < 4; ++word)
          pairs.at[word] =
              multiply_pairs<Fp16>(chunks[i].at[word], Fp16::encode_pair(factor, factor));
      }
      const int chunk = i % kLaneChunks * 4 + lane / kBandRows;
      store_fragment(shared_address(&shared.q) +
                         shared.q.chunk_offset(first_row + lane % kBandRows, chunk) +
                         i / kLaneChunks * kAtomBytes,
                     bit_cast<Fragment>(pairs));
      if constexpr (kCode == Code::kBf16) {
        MLA_UNROLL
        for (const uint32_t pair : chunks[i].at) largest = larger_bf16_magnitudes(largest, pair);
      }
    }
  }
};

}  // namespace mla::hopper::quantized
