// Brings a block's queries into shared memory as the key product wants them.
//
// They are fp16, with columns in the order that key_product.cuh explains. The last atom is always
// the row's last 64 columns, and for block formats is bf16, like their RoPE keys.
//
// Each warp copies its atoms as they are and then converts them in place. Loads into registers
// would be too few at a time, and end up behind the accumulators' stores.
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
  // Starts the copies. Rows past the block's last are zeros.
  MLA_DEVICE static void fetch(const Problem& p, const RowBlock& block, int warp, Shared& shared) {
    const int lane = unhoisted_lane_index();
    const int bits = bits_of(p.q.coding.latent);
    const int chunk = lane % kRowLanes;
    const SplitRow mine = p.q.row(block.locate(p, first_row(warp) + lane % kWarpRows));
    const char* last = query_atom(p, mine, kMaxAtoms - 1, bits);
    MLA_NO_UNROLL
    for (int done = 0; done < kOwnBands * kBandRows; done += kWarpLanes / kRowLanes) {
      const int own = done + lane / kRowLanes;
      const int row = first_row(warp) + own;
      const char* latent_source = pointer_of_lane(mine.latent, own) + chunk * kChunkBytes;
      const char* last_source = pointer_of_lane(last, own) + chunk * kChunkBytes;
      const uint32_t place = shared_address(&shared.q) + shared.q.chunk_offset(row, chunk);
      const bool is_present = row < block.rows && chunk * kChunkBytes < kAtomCols * bits / 8;
      MLA_UNROLL
      for (int first = 0; first < kMaxAtoms; first += kAtomStep) {
        const int atom = first + warp % kAtomStep;
        const bool is_last = atom * kAtomCols >= p.d_qk - kAtomCols && atom >= kMaxAtoms - 2;
        if (atom < kMaxAtoms)
          copy_chunk(place + atom * kAtomBytes,
                     is_last ? last_source : latent_source + atom * kAtomCols * bits / 8,
                     is_present, kEvictNormal);
      }
    }
  }

  // Once they have landed, makes them the queries times `sign` and a power of two, which it
  // returns. The warpgroup has met at a barrier afterwards.
  MLA_DEVICE static float convert(const Problem& p, const RowBlock& block, int warp, float sign,
                                  Shared& shared) {
    float power = 1;
    for (int pass = 0;; ++pass) {
      uint32_t largest = 0;
      wait_for_chunks();
      __syncwarp();
      if (p.q.format == Format::kBf16) {
        convert_from<Code::kBf16>(warp, sign * power, shared, largest);
      } else if (std::is_same_v<Last, Fp16> && p.q.format == Format::kFp16) {
        convert_from<Code::kFp16>(warp, sign * power, shared, largest);
      } else {
        convert_from<Code::kE4m3>(warp, sign * power, shared, largest);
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
      fetch(p, block, warp, shared);
    }
  }

 private:
  static constexpr int kLeastTop = -6;
  static constexpr int kGreatestTop = 15;
  static constexpr int kLaneChunks = kLaneCols / kChunkValues;

  // A warp has whole bands of rows, or if those are too few, every other atom of one.
  static constexpr int kBands = kRows / kBandRows;
  static constexpr int kOwnBands = ceil_div(kBands, kGroupWarps);
  static constexpr int kAtomStep = ceil_div(kGroupWarps, kBands);

  MLA_DEVICE static int first_row(int warp) { return warp / kAtomStep * kOwnBands * kBandRows; }

  // `factor` is a power of two or its negative.
  template <Code kCode, class To>
  MLA_DEVICE static Chunk converted(Chunk codes, float factor) {
    if constexpr (kCode == Code::kE4m3) {
      return rounded<To>(scaled(decode(codes, kCode, {}), factor));
    } else {
      using From = std::conditional_t<kCode == Code::kBf16, Bf16, Fp16>;
      MLA_UNROLL
      for (uint32_t& pair : codes.at)
        pair = multiply_pairs<From>(pair, From::encode_pair(factor, factor));
      return std::is_same_v<From, To> ? codes : rounded<To>(decode(codes, kCode, {}));
    }
  }

  // Raises the magnitudes of the pair `largest` to those of any bf16 values.
  template <Code kCode>
  MLA_DEVICE static void convert_from(int warp, float factor, Shared& shared, uint32_t& largest) {
    constexpr int kBits = bits_of(kCode);
    constexpr int kCount = kOwnBands * kLaneChunks;
    const int lane = unhoisted_lane_index();
    const auto offset = [&](int i, int row, int chunk) {
      return shared.q.chunk_offset(row, chunk) +
             (first_row(warp) / kBandRows + i / kLaneChunks) * shared.q.kBandBytes;
    };
    const auto convert_atom = [&]<class To>(To, int atom) {
      char* first = shared.q.bytes + atom * kAtomBytes;
      Chunk chunks[kCount];
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int byte = (lane % 4 * kLaneChunks + i % kLaneChunks) * kBits;
        chunks[i] =
            load_codes(first + offset(i, lane / 4, byte / kChunkBytes) + byte % kChunkBytes, kBits);
      }
      __syncwarp();
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        store_fragment(shared_address(first) +
                           offset(i, lane % kBandRows, i % kLaneChunks * 4 + lane / kBandRows),
                       bit_cast<Fragment>(converted<kCode, To>(chunks[i], factor)));
        if constexpr (kCode == Code::kBf16) {
          MLA_UNROLL
          for (const uint32_t pair : chunks[i].at) largest = larger_bf16_magnitudes(largest, pair);
        }
      }
    };
    int atom = warp % kAtomStep;
    MLA_NO_UNROLL
    for (; atom < kMaxAtoms - 1; atom += kAtomStep) convert_atom(Fp16(), atom);
    if (atom < kMaxAtoms) convert_atom(Last(), atom);
  }
};

}  // namespace mla::hopper::quantized
