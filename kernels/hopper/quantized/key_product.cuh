// S^T = K Q^T for one tile, with keys widened in registers.
//
// Of every 64 columns a thread takes 16 adjacent ones, which is one load and has one scale in any
// format. That is not the order in which a wgmma counts its depth, so Q is stored to match.
#pragma once

#include "kernels/common/coded_row.hpp"
#include "kernels/hopper/quantized/widen.cuh"

namespace mla::hopper::quantized {

inline constexpr int kLaneCols = kAtomCols / 4;

MLA_DEVICE int first_lane_col() { return lane_index() % 4 * kLaneCols; }

// Writes a block's queries, times `factor`. Rows past its last are zeros.
template <class T, int kRows>
class QueryStore {
 public:
  MLA_DEVICE static void run(const Problem& p, const RowBlock& block, float factor,
                             Part<kMaxAtoms, kRows>& q) {
    MLA_NO_UNROLL
    for (int first = warp_in_group() * kBandRows; first < kRows; first += kGroupWarps * kBandRows) {
      if (p.q.format == Format::kE4m3) {
        store_band<Code::kE4m3>(p, block, first, factor, q);
      } else {
        store_band<std::is_same_v<T, Bf16> ? Code::kBf16 : Code::kFp16>(p, block, first, factor, q);
      }
    }
  }

 private:
  template <Code kCode>
  MLA_DEVICE static void store_band(const Problem& p, const RowBlock& block, int first_row,
                                    float factor, Part<kMaxAtoms, kRows>& q) {
    constexpr int kLaneChunks = kLaneCols / kChunkValues;
    constexpr int kBits = bits_of(kCode);
    const int lane = unhoisted_lane_index();
    const int row = first_row + lane / 4;
    const SplitRow source = p.q.row(block.locate(p, row));
    Chunk chunks[kMaxAtoms * kLaneChunks] = {};
    MLA_UNROLL
    for (int atom = 0; atom < kMaxAtoms; ++atom) {
      // Only a row's last atom can be in a second buffer.
      const bool may_be_last = atom >= kMaxAtoms - 2;
      const char* first = may_be_last ? source.column(atom * kAtomCols, kBits)
                                      : source.latent + atom * kAtomCols * kBits / 8;
      if (row >= block.rows || (may_be_last && atom * kAtomCols >= p.d_qk)) break;
      MLA_UNROLL
      for (int i = 0; i < kLaneChunks; ++i)
        chunks[atom * kLaneChunks + i] =
            load_codes(first + (lane % 4 * kLaneChunks + i) * kBits, kBits);
    }

    const uint32_t factors = T::encode_pair(factor, factor);
    MLA_UNROLL
    for (int i = 0; i < kMaxAtoms * kLaneChunks; ++i) {
      const Values values = decode(chunks[i], kCode, p.q.coding);
      Fragment fragment;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        const uint32_t pair = kCode == Code::kE4m3
                                  ? T::encode_pair(values.at[2 * word], values.at[2 * word + 1])
                                  : chunks[i].at[word];
        fragment.words[word] = multiply_pairs<T>(pair, factors);
      }
      const int chunk = i % kLaneChunks * 4 + lane / kBandRows;
      store_fragment(shared_address(&q) + q.chunk_offset(first_row + lane % kBandRows, chunk) +
                         i / kLaneChunks * kAtomBytes,
                     fragment);
    }
  }
};

template <class T, Format kFormat, int kRows>
class KeyProduct {
 public:
  MLA_DEVICE KeyProduct(const Problem& p, const char* tile)
      : p_(p),
        rows_(tile + (warp_in_group() * kWarpRows + key_in_place(lane_index() / 4)) * kPitch),
        widen_(Read::widener(p)) {}

  // Returns whether this thread met a NaN code.
  MLA_DEVICE bool run(const Part<kMaxAtoms, kRows>& q, Accumulator<kRows>& scores) {
    if (kFormat == Format::kFp8Of656 || (!Read::kIsBlock && p_.d_qk == kMaxDqk)) {
      multiply<kMaxAtoms>(q, scores);
    } else {
      multiply<kMaxAtoms - 1>(q, scores);
    }
    return watch_.found();
  }

 private:
  using Read = Reading<T, kFormat>;

  // One atom's worth of a thread's two keys.
  struct Codes {
    uint32_t words[2][kLaneCols / 2];
    uint32_t scales[2];
  };

  template <int kAtoms>
  MLA_DEVICE void multiply(const Part<kMaxAtoms, kRows>& q, Accumulator<kRows>& scores) {
    Codes codes = load(0);
    MLA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      Fragment fragments[kAtomSteps];
      widen(codes, atom, fragments);
      if constexpr (Read::kHasFloatScales) {
        if (atom > 0 && atom * kAtomCols % (1 << Read::kGroupLog2) == 0)
          change_unit(atom * kAtomCols, scores);
      }
      begin_mmas();
      MLA_UNROLL
      for (int step = 0; step < kAtomSteps; ++step)
        mma_add<T>(scores, fragments[step], operand(q, atom * kAtomSteps + step), atom + step > 0);
      commit_mmas();
      wait_for_mmas<1>();
      if (atom + 1 < kAtoms) codes = load(atom + 1);
    }
    wait_for_mmas();
    scores.pin();
  }

  template <int kCount>
  MLA_DEVICE static void load_words(const char* from, uint32_t* words) {
    const auto loaded = *reinterpret_cast<const Vector<uint32_t, kCount>*>(from);
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) words[i] = loaded.at[i];
  }

  MLA_DEVICE Codes load(int atom) const {
    constexpr int kLaneBytes = Read::kAtomCodeBytes / 4;
    Codes codes{};
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const char* row = rows_ + key * kPitch;
      if (atom == Read::kRopeAtom) {
        load_words<kLaneCols / 2>(row + Read::kRopeOffset + first_lane_col() * kValueBytes,
                                  codes.words[key]);
        continue;
      }
      load_words<kLaneBytes / 4>(row + atom * Read::kAtomCodeBytes + lane_index() % 4 * kLaneBytes,
                                 codes.words[key]);
      if constexpr (Read::kHasByteScales)
        codes.scales[key] = Read::scale_byte(row, atom * kAtomCols + first_lane_col());
    }
    return codes;
  }

  MLA_DEVICE void widen(const Codes& codes, int atom, Fragment (&fragments)[kAtomSteps]) {
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const uint32_t* words = codes.words[key];
      const uint32_t multipliers =
          Read::kHasByteScales ? Read::multipliers(codes.scales[key], codes.scales[key]) : 0;
      if constexpr (Read::kIsFp4) watch_.check(codes.scales[key]);
      MLA_UNROLL
      for (int i = 0; i < kLaneCols / 2; ++i) {
        uint32_t& pair = fragments[i / 2].words[i % 2 * 2 + key];
        if (atom == Read::kRopeAtom) {
          pair = times_power(words[i], -kGainLog2<T>);
          continue;
        }
        if constexpr (Read::kIsFp4) {
          pair = widen_(words[i / 4] << 4, words[i / 4], select_bytes(i % 4, i % 4));
        } else {
          // e5m2 has an infinity and three NaNs of each sign.
          if (i % 2 == 0) watch_.check(words[i / 2], Read::is_e5m2(p_) ? 4 : 1);
          pair = widen_(words[i / 2], words[i / 2], select_bytes(i % 2 * 2, i % 2 * 2 + 1));
        }
        if constexpr (Read::kHasByteScales) pair = multiply_pairs<T>(pair, multipliers);
      }
    }
  }

  // A float scale times a code does not fit bf16. So the sum is kept in units of the current
  // group's scale, and converted here before the group that starts at `col`.
  MLA_DEVICE void change_unit(int col, Accumulator<kRows>& scores) const {
    const auto unit = [&](int key, int of_col) {
      const float least = power_of_two(-kGainLog2<T>);
      if (of_col >= Read::kRopeAtom * kAtomCols) return least;
      const float scale = Read::float_scale(rows_ + key * kPitch, of_col);
      return fabsf(scale) < least ? least : scale;
    };
    const float ratios[2] = {__fdividef(unit(0, col - 1), unit(0, col)),
                             __fdividef(unit(1, col - 1), unit(1, col))};
    wait_for_mmas();
    scores.pin();
    MLA_UNROLL
    for (int i = 0; i < 2 * Accumulator<kRows>::kPerRow; ++i)
      scores.at(i % 2, i / 2) *= ratios[i % 2];
    scores.pin();
  }

  const Problem& p_;
  const char* rows_;  // the first of this thread's two
  Widener widen_;
  NanWatch watch_;
};

}  // namespace mla::hopper::quantized
