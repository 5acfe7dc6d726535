// S^T = K Q^T for one tile, with keys widened in registers.
//
// Of every 64 columns a thread takes 16 adjacent ones, which is one load and has one scale in any
// format. That is not the order in which a wgmma counts its depth, so Q is stored to match.
//
// A scale times a code need not fit fp16. So each key's sum is kept in some unit, and is converted
// wherever the unit changes: a float scale is the unit of its group, and e8m0 scales are multiplied
// in relative to the key's largest.
#pragma once

#include "kernels/hopper/quantized/queries.cuh"
#include "kernels/hopper/quantized/widen.cuh"

namespace mla::hopper::quantized {

template <Format kFormat, int kRows>
class KeyProduct {
 public:
  // `rows` is the first of this thread's two keys, and `quarter` says which columns are its own.
  MLA_DEVICE KeyProduct(const char* rows, int quarter) : rows_(rows), quarter_(quarter) {}

  // Calls `meanwhile` while the last wgmmas run, if there are registers for that, or else after.
  template <class Meanwhile>
  MLA_DEVICE void run(const Problem& p, const Part<kMaxAtoms, kRows>& q, Accumulator<kRows>& scores,
                      Meanwhile meanwhile) {
    if (kFormat == Format::kFp8Of656 || (!Read::kIsBlock && p.d_qk == kMaxDqk)) {
      multiply<kMaxAtoms>(q, scores, meanwhile);
    } else {
      multiply<kMaxAtoms - 1>(q, scores, meanwhile);
    }
  }

 private:
  using Read = Reading<kFormat>;

  // Reads of shared memory are slow while wgmmas and copies run, so they go as far ahead as there
  // are registers for.
  static constexpr int kAtomsAhead = kMmaRows / kRows;
  static constexpr bool kHasByteScales = Read::kIsBlock && Read::kScale != Code::kFloat;
  static constexpr bool kHasSpareRegisters = kRows < kMmaRows || !kHasByteScales;
  // 448 times this much still fits fp16.
  static constexpr int kTopScaleLog2 = 7;

  // One atom's worth of a thread's two keys.
  struct Codes {
    uint32_t words[2][kLaneCols / 2];
    uint32_t scales[2];
  };

  template <int kAtoms, class Meanwhile>
  MLA_DEVICE void multiply(const Part<kMaxAtoms, kRows>& q, Accumulator<kRows>& scores,
                           Meanwhile meanwhile) {
    Codes codes[kAtoms];
    MLA_UNROLL
    for (int atom = 0; atom < kAtomsAhead; ++atom) codes[atom] = load(atom);
    if constexpr (Read::kScale == Code::kE8m0) find_tops();
    MLA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      Fragment fragments[kAtomSteps];
      widen(codes[atom], atom, fragments);
      if (atom + kAtomsAhead < kAtoms) codes[atom + kAtomsAhead] = load(atom + kAtomsAhead);
      if constexpr (Read::kScale == Code::kFloat) {
        if (atom * kAtomCols % (1 << Read::kGroupLog2) == 0) enter_group(codes[atom], atom, scores);
      } else {
        if (atom == Read::kRopeAtom) convert(scores, final_unit(0), final_unit(1));
      }
      begin_mmas();
      MLA_UNROLL
      for (int step = 0; step < kAtomSteps; ++step) {
        if (atom == Read::kRopeAtom) {
          mma_add<Bf16>(scores, fragments[step], operand(q, (kMaxAtoms - 1) * kAtomSteps + step));
        } else {
          mma_add<Fp16>(scores, fragments[step], operand(q, atom * kAtomSteps + step),
                        atom + step > 0);
        }
      }
      commit_mmas();
      wait_for_mmas<1>();
    }
    if constexpr (kHasSpareRegisters) meanwhile();
    wait_for_mmas();
    scores.pin();
    if constexpr (Read::kIsBlock && Read::kRopeAtom == kMaxAtoms)
      convert(scores, final_unit(0), final_unit(1));
    if constexpr (!kHasSpareRegisters) meanwhile();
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
        load_words<kLaneCols / 2>(row + Read::kRopeOffset + quarter_ * kLaneCols * kValueBytes,
                                  codes.words[key]);
        continue;
      }
      load_words<kLaneBytes / 4>(row + atom * Read::kAtomCodeBytes + quarter_ * kLaneBytes,
                                 codes.words[key]);
      if constexpr (Read::kScale == Code::kFloat) {
        codes.scales[key] = bit_cast<uint32_t>(Read::float_scale(row, atom * kAtomCols));
      } else if constexpr (kHasByteScales) {
        codes.scales[key] =
            Read::scale_byte(row + (quarter_ * kLaneCols >> Read::kGroupLog2), atom * kAtomCols);
      }
    }
    return codes;
  }

  MLA_DEVICE void find_tops() {
    constexpr int kScales = packing_of(kFormat).split >> Read::kGroupLog2;
    constexpr int kWords = ceil_div(kScales, 4);
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      uint32_t words[kWords];
      load_words<kWords>(rows_ + key * kPitch + Read::kScaleOffset, words);
      words[kWords - 1] &= ~0U >> (8 * (4 * kWords - kScales));
      // In the high byte of each half.
      uint32_t tops = 0;
      MLA_UNROLL
      for (const uint32_t word : words) tops = __vimax3_u16x2(tops, word, word << 8);
      tops_[key] = static_cast<int>(greater(tops >> 24, tops << 16 >> 24));
    }
  }

  // A scale byte as a pair of fp16.
  MLA_DEVICE uint32_t multipliers(uint32_t scale, int key) const {
    if constexpr (Read::kScale == Code::kE4m3) return e4m3_pair_to_fp16(scale * 0x0101U, 0);
    return greater(static_cast<int>(scale) - tops_[key] + kTopScaleLog2 + 15, 0) *
           (kBothHalves << 10);
  }

  MLA_DEVICE float final_unit(int key) const {
    if constexpr (Read::kScale == Code::kE8m0)
      return E8m0::decode(tops_[key]) * power_of_two(-kTopScaleLog2);
    return power_of_two(Widener::of<Fp16>(Minifloat::e2m1()).loss_log2);
  }

  MLA_DEVICE void widen(const Codes& codes, int atom, Fragment (&fragments)[kAtomSteps]) const {
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const uint32_t* words = codes.words[key];
      MLA_UNROLL
      for (int i = 0; i < kLaneCols / 2; ++i) {
        uint32_t& pair = fragments[i / 2].words[i % 2 * 2 + key];
        if (atom == Read::kRopeAtom) {
          pair = words[i];
          continue;
        }
        if constexpr (Read::kCode == Code::kE2m1) {
          pair = Widener::of<Fp16>(Minifloat::e2m1())(words[i / 4] << 4, words[i / 4],
                                                      select_byte(i % 4));
        } else {
          pair = Read::to_fp16(words[i / 2], i % 2);
        }
        if constexpr (kHasByteScales)
          pair = multiply_pairs<Fp16>(pair, multipliers(codes.scales[key], key));
      }
    }
  }

  MLA_DEVICE void enter_group(const Codes& codes, int atom, Accumulator<kRows>& scores) {
    float ratios[2];
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const float least = power_of_two(-Read::kLossLog2);
      const float scale = atom == Read::kRopeAtom ? 1.0F : bit_cast<float>(codes.scales[key]);
      const float unit = fabsf(scale) < least ? least : scale;
      ratios[key] = __fdividef(units_[key], unit);
      units_[key] = unit;
    }
    if (atom > 0) convert(scores, ratios[0], ratios[1]);
  }

  MLA_DEVICE static void convert(Accumulator<kRows>& scores, float first, float second) {
    wait_for_mmas();
    scores.pin();
    MLA_UNROLL
    for (int i = 0; i < Accumulator<kRows>::kPerRow; ++i) {
      scores.at(0, i) *= first;
      scores.at(1, i) *= second;
    }
    scores.pin();
  }

  const char* rows_;
  int quarter_;
  float units_[2] = {};  // for float scales
  int tops_[2] = {};     // for e8m0 scales
};

}  // namespace mla::hopper::quantized
