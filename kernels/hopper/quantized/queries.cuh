// Brings a block's Q into smem in the form that the QK product needs.
//
// Q is converted to fp16, with its columns permuted as qk_product.cuh explains. The last atom
// always holds the row's last 64 columns. For block formats it is bf16, like their RoPE keys.
// A padded variant instead has the row's columns in order, and then zeros.
//
// Each warp copies its atoms unchanged with cp.async, and then converts them in place. Loads into
// registers could have too few in flight, and would queue behind the PV consumers' stores.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/gpu/team_sums.hpp"
#include "kernels/hopper/quantized/pipeline.cuh"

namespace mla::gpu::hopper::quantized {

// The adjacent columns that a thread takes of every atom.
inline constexpr int kLaneCols = kAtomCols / 4;

// Only a row's last atom can be in a second buffer.
MLA_DEVICE const char* query_atom(const Problem& p, const RowParts& row, int atom, int bits) {
  const int col = atom * kAtomCols;
  return col < kMaxDv - kAtomCols ? row.latent + col * bits / 8
                                  : row.column(min(col, p.d_qk - kAtomCols), bits);
}

template <class Formats, int kRows>
class QueryStore {
  using SharedStorage = quantized::SharedStorage<Formats, kRows>;
  using Last = std::conditional_t<Formats::First::kIsBlock, Bf16, Fp16>;

 public:
  // Starts the copies. Rows past the block's last are zeros.
  MLA_DEVICE static void fetch(const Problem& p, const RowBlock& block, int warp,
                               SharedStorage& smem) {
    const int lane = unhoisted_lane_index();
    const int bits = bits_of(p.q.scheme.latent);
    const int chunk = lane % kRowLanes;
    const RowParts mine = p.q.row(block.locate(p, first_row(warp) + lane % kWarpRows));
    const char* last = Formats::kIsPadded ? mine.rope : query_atom(p, mine, kMaxAtoms - 1, bits);
    MLA_NO_UNROLL
    for (int done = 0; done < kOwnBands * kBandRows; done += kWarpLanes / kRowLanes) {
      const int own = done + lane / kRowLanes;
      const int row = first_row(warp) + own;
      const char* latent_source = pointer_of_lane(mine.latent, own) + chunk * kChunkBytes;
      const char* last_source = pointer_of_lane(last, own) + chunk * kChunkBytes;
      const uint32_t place = smem_address(&smem.q) + smem.q.chunk_offset(row, chunk);
      const bool is_present = row < block.rows && chunk * kChunkBytes < kAtomCols * bits / 8;
      MLA_UNROLL
      for (int first = 0; first < kAtoms; first += kAtomStep) {
        const int atom = first + warp % kAtomStep;
        const char* source = latent_source + atom * kAtomCols * bits / 8;
        const int col = atom * kAtomCols + chunk * (bits == 8 ? 2 : 1) * kChunkValues;
        if (Formats::kIsPadded) {
          if (col >= mine.rope_col)
            source = last_source + (atom * kAtomCols - mine.rope_col) * bits / 8;
        } else if (atom * kAtomCols >= p.d_qk - kAtomCols && atom >= kMaxAtoms - 2) {
          source = last_source;
        }
        if (atom < kAtoms)
          cp_async_chunk(place + atom * kAtomBytes, source,
                         is_present && (!Formats::kIsPadded || col < p.d_qk), kEvictNormal);
      }
    }
  }

  // What convert() did to the queries.
  struct Scaling {
    float common;          // every row was multiplied by this power of two
    bool has_row_factors;  // and the scores of some must be multiplied by shared.row_factors
  };

  // Waits for the copies, and converts Q to fp16, times `sign`. Ends with a warpgroup barrier.
  //
  // bf16 has more range than fp16. A row of usual magnitude fits once it is multiplied by
  // kBf16Boost. If any row is unusual, a second pass gives that row a power of two of its own.
  // Either way, no value is rounded by more than 2^-25 of its row's largest.
  MLA_DEVICE static Scaling convert(const Problem& p, const RowBlock& block, int warp, float sign,
                                    SharedStorage& smem) {
    const bool is_bf16 = p.q.format == Format::kBf16;
    const float common = is_bf16 ? kBf16Boost : 1;
    const int lane = unhoisted_lane_index();
    const int own_row = first_row(warp) + lane / 4;
    float factors[kOwnBands];
    MLA_UNROLL
    for (float& factor : factors) factor = sign * common;
    for (bool is_retry = false;; is_retry = true) {
      uint32_t largest[kOwnBands] = {};
      cp_async_wait_all();
      __syncwarp();
      if (is_bf16) {
        convert_from<Code::kBf16>(warp, factors, smem, largest);
      } else if (std::is_same_v<Last, Fp16> && p.q.format == Format::kFp16) {
        convert_from<Code::kFp16>(warp, factors, smem, largest);
      } else {
        convert_from<Code::kE4m3>(warp, factors, smem, largest);
      }
      if (!is_retry) store_exponents(warp, largest, smem);
      fence_async_proxy();
      sync_warpgroup(kQkBarrier);
      if (is_retry) return {common, true};

      bool is_usual = true;
      MLA_UNROLL
      for (int first = 0; first < kRows; first += kWarpLanes)
        is_usual &= has_usual_exponent(exponent_of((first + lane) % kRows, smem));
      if (__all_sync(kAllLanes, is_usual)) [[likely]]
        return {common, false};
      MLA_UNROLL
      for (int band = 0; band < kOwnBands; ++band) {
        const int row = own_row + band * kBandRows;
        const int exponent = exponent_of(row, smem);
        const int power =
            has_usual_exponent(exponent) ? kBoostLog2 : min(kTopExponent - exponent, 126);
        factors[band] = sign * power_of_two(power);
        if (warp % kAtomStep == 0 && lane % 4 == 0)
          smem.row_factors[row] = power_of_two(kBoostLog2 - power);
      }
      fetch(p, block, warp, smem);
    }
  }

 private:
  static constexpr int kAtoms = Formats::kAtoms;
  static constexpr int kTopExponent = 15;  // the largest exponent of fp16
  static constexpr int kBoostLog2 = 6;
  static constexpr float kBf16Boost = 1 << kBoostLog2;
  static constexpr int kLaneChunks = kLaneCols / kChunkValues;

  // A warp has whole bands of rows, or if those are too few, every other atom of one.
  static constexpr int kBands = kRows / kBandRows;
  static constexpr int kOwnBands = ceil_div(kBands, kGroupWarps);
  static constexpr int kAtomStep = ceil_div(kGroupWarps, kBands);

  MLA_DEVICE static int first_row(int warp) { return warp / kAtomStep * kOwnBands * kBandRows; }

  // `largest` has a pair of bf16 magnitudes for each of the thread's rows.
  MLA_DEVICE static void store_exponents(int warp, const uint32_t (&largest)[kOwnBands],
                                         SharedStorage& smem) {
    const int lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int band = 0; band < kOwnBands; ++band) {
      const uint32_t biased =
          over_lanes<4>(max(largest[band] << 17 >> 24, largest[band] << 1 >> 24),
                        [](uint32_t a, uint32_t b) { return max(a, b); });
      if (lane % 4 == 0)
        smem.q_exponents[warp % kAtomStep][first_row(warp) + band * kBandRows + lane / 4] =
            static_cast<uint8_t>(biased);
    }
  }

  // Returns the exponent of a row's largest bf16 value.
  MLA_DEVICE static int exponent_of(int row, const SharedStorage& smem) {
    return max(smem.q_exponents[0][row], smem.q_exponents[kAtomStep - 1][row]) - 127;
  }

  // No factor would change a row of zeros, or mend one with an infinity.
  MLA_DEVICE static bool has_usual_exponent(int exponent) {
    return (exponent >= -kBoostLog2 && exponent <= kTopExponent - kBoostLog2) || exponent == -127 ||
           exponent == 128;
  }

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

  // For each of the thread's rows, raises the pair `largest` to the magnitudes of any bf16 values.
  template <Code kCode>
  MLA_DEVICE static void convert_from(int warp, const float (&factors)[kOwnBands],
                                      SharedStorage& smem, uint32_t (&largest)[kOwnBands]) {
    constexpr int kBits = bits_of(kCode);
    constexpr int kCount = kOwnBands * kLaneChunks;
    const int lane = unhoisted_lane_index();
    const auto offset = [&](int i, int row, int chunk) {
      return smem.q.chunk_offset(row, chunk) +
             (first_row(warp) / kBandRows + i / kLaneChunks) * smem.q.kBandBytes;
    };
    const auto convert_atom = [&]<class To>(To, int atom) {
      char* first = smem.q.bytes + atom * kAtomBytes;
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
        store_fragment(
            smem_address(first) +
                offset(i, lane % kBandRows, i % kLaneChunks * 4 + lane / kBandRows),
            bit_cast<Fragment>(converted<kCode, To>(chunks[i], factors[i / kLaneChunks])));
        if constexpr (kCode == Code::kBf16) {
          MLA_UNROLL
          for (const uint32_t pair : chunks[i].at)
            largest[i / kLaneChunks] = larger_bf16_magnitudes(largest[i / kLaneChunks], pair);
        }
      }
    };
    int atom = warp % kAtomStep;
    MLA_NO_UNROLL
    for (; atom < kAtoms - 1; atom += kAtomStep) convert_atom(Fp16(), atom);
    if (atom < kAtoms) convert_atom(Last(), atom);
  }
};

}  // namespace mla::gpu::hopper::quantized
