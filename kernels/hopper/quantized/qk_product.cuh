// S^T = K Q^T for one tile, with K dequantized in registers.
//
// Of every 64 columns a thread takes 16 adjacent ones, which need one load and have one scale in
// any format. That is not the order in which a wgmma counts its depth, so Q is stored permuted to
// match.
//
// A scale times a code need not fit fp16, so each key's score is accumulated in a unit of its own.
// e8m0 scales are multiplied in relative to the key's largest. A float scale is the unit while its
// group of columns is accumulated. With 64 rows, the score is converted from one group's unit to
// the next while the tensor cores wait. Fewer rows leave enough registers to accumulate each group
// apart, and add it in while the next group's wgmmas run.
#pragma once

#include "kernels/hopper/quantized/queries.cuh"

namespace mla::gpu::hopper::quantized {

template <Format kFormat, int kRows, int kTileAtoms>
class QkProduct {
 public:
  // `rows` points at the warp's keys, and `scale` turns an unscaled score into a logit. Without
  // `adds_gains`, the caller must add the keys' gains to the scores.
  MLA_DEVICE QkProduct(const char* rows, int lane, float scale, bool adds_gains)
      : rows_(rows + KeyOrder{}.key(lane / 4) * Read::kPitch),
        quarter_(lane % 4),
        adds_gains_(adds_gains),
        factors_{{scale, scale}, {}} {}

  // Computes the scores. Calls `signal_pv` when the PV consumers may start on the tile before.
  // Calls `meanwhile` while the last wgmmas run if there are registers for that, and else after
  // them.
  template <int kAtoms, class Cue, class Meanwhile>
  MLA_DEVICE KeyFactors run(const Part<kMaxAtoms, kRows>& q, Accumulator<kRows>& scores,
                            Cue signal_pv, Meanwhile meanwhile) {
    Codes codes[kAtoms];
    Accumulator<kRows> apart[2];
    MLA_UNROLL
    for (int atom = 0; atom < min(kAtomsAhead, kAtoms); ++atom) codes[atom] = load(atom);
    if constexpr (Read::kScale == Code::kE8m0) find_tops();
    if constexpr (Read::kHasFloatScales) {
      MLA_UNROLL
      for (int key = 0; key < 2; ++key)
        scales_[key] = Read::float_scales(rows_ + key * Read::kPitch);
    }
    MLA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      Fragment fragments[kAtomSteps];
      MLA_UNROLL
      for (int step = 0; step < kAtomSteps; ++step)
        fragments[step] = dequantize(codes[atom], atom, step);
      if (atom + kAtomsAhead < kAtoms) codes[atom + kAtomsAhead] = load(atom + kAtomsAhead);
      const int group = atom / kGroupAtoms;
      const bool starts_group = Read::kHasFloatScales && atom > 0 && atom % kGroupAtoms == 0;
      if (!kSumsApart && starts_group) enter_group(group, scores);
      wgmma_fence();
      MLA_UNROLL
      for (int step = 0; step < kAtomSteps; ++step) {
        if (atom == Read::kRopeAtom) {
          mma_add<Bf16>(scores, fragments[step], operand(q, (kMaxAtoms - 1) * kAtomSteps + step));
        } else {
          mma_add<Fp16>(kSumsApart ? apart[group % 2] : scores, fragments[step],
                        operand(q, atom * kAtomSteps + step),
                        step > 0 || (atom > 0 && !(kSumsApart && starts_group)));
        }
      }
      wgmma_commit();
      if (atom == max(kAtoms - kAtomsAfterSignal - 1, 0)) signal_pv();
      wgmma_wait<1>();
      if (kSumsApart && starts_group && group < kGroups) add_group(group - 1, apart, scores);
    }
    // A key with no RoPE part has yet to leave the unit of its last group.
    if constexpr (Read::kHasFloatScales && !kSumsApart && kAtoms < kMaxAtoms)
      enter_group(kGroups, scores);
    if constexpr (kHasSpareRegisters) meanwhile();
    if constexpr (Read::kHasByteScales) {
      MLA_UNROLL
      for (int key = 0; key < 2; ++key)
        factors_.to_logit[key] = max(factors_.to_logit[key] * unit(key), kMinLogitScale);
    }
    wgmma_wait();
    scores.pin();
    if constexpr (kSumsApart) add_group(kGroups - 1, apart, scores);
    if constexpr (!kHasSpareRegisters) meanwhile();
    if constexpr (Read::kScale == Code::kE8m0) {
      if (any_lane(has_faint_groups_)) [[unlikely]]
        add_faint_groups(q, scores);
    }
    return factors_;
  }

  // Stores the keys' float scales for the PV product; it is called from `meanwhile`. Each of the
  // four lanes that share two keys takes one group of columns.
  MLA_DEVICE void leave_scales(int warp, int lane, ValueScales& scales) const {
    const auto relative = [&](int key) {
      const auto* groups =
          reinterpret_cast<const float*>(rows_ + key * Read::kPitch + Read::kScaleOffset);
      return groups[quarter_] *
             power_of_two(-factors_.gain_log2[key] - kUsualScaleLog2 - Read::kLossLog2);
    };
    const uint32_t both = Fp16::encode_pair(relative(0), relative(1));
    MLA_UNROLL
    for (int key = 0; key < 2; ++key)
      scales.of(warp, lane, key) = static_cast<uint16_t>(both >> 16 * key);
  }

 private:
  using Read = Reading<kFormat, kTileAtoms>;

  // Smem reads are slow while wgmmas and copies run, so they are issued as far ahead as registers
  // allow. FP8_528_F32 has registers for half as many.
  static constexpr int kAtomsAhead =
      kFormat == Format::kFp8Of528F32 ? max(kMmaRows / kRows / 2, 1) : kMmaRows / kRows;
  // P V is signaled this many atoms before Q K^T ends, since it takes longer than the softmax that
  // it overlaps. That is not so with 64 rows and no group scales.
  static constexpr int kAtomsAfterSignal = kRows < kMmaRows || Read::kIsBlock ? 4 : 0;
  static constexpr bool kHasSpareRegisters = kRows < kMmaRows || !Read::kHasByteScales;

  // The scales of one key.
  static constexpr int kScales = packing_of(kFormat).rope_col >> Read::kGroupLog2;

  // The groups of columns that have a float scale each.
  static constexpr int kGroups = 4;
  static constexpr int kGroupAtoms = kMaxDv / kGroups / kAtomCols;
  static constexpr bool kSumsApart = Read::kHasFloatScales && kRows < kMmaRows;

  // The codes and scales of a thread's two keys in one atom.
  struct Codes {
    uint32_t words[2][kLaneCols / 2];
    uint32_t scales[2];
  };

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
      const char* row = rows_ + key * Read::kPitch;
      if (atom == Read::kRopeAtom) {
        load_words<kLaneCols / 2>(row + Read::kRopeOffset + quarter_ * kLaneCols * kValueBytes,
                                  codes.words[key]);
        continue;
      }
      load_words<kLaneBytes / 4>(row + atom * Read::kAtomCodeBytes + quarter_ * kLaneBytes,
                                 codes.words[key]);
      if constexpr (Read::kHasByteScales) {
        codes.scales[key] =
            Read::scale_byte(row + (quarter_ * kLaneCols >> Read::kGroupLog2), atom * kAtomCols);
      }
    }
    return codes;
  }

  MLA_DEVICE void find_tops() {
    constexpr int kWords = ceil_div(kScales, 4);
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      uint32_t words[kWords];
      load_words<kWords>(rows_ + key * Read::kPitch + Read::kScaleOffset, words);
      // A byte that holds no scale is replaced by its neighbour.
      if constexpr (kScales % 4 == 3)
        words[kWords - 1] = permute_bytes(words[kWords - 1], 0, 0x2210);
      // The largest and smallest scale end up in the high byte of each 16-bit half.
      uint32_t tops = 0;
      uint32_t bottoms = ~0U;
      MLA_UNROLL
      for (const uint32_t word : words) {
        tops = __vimax3_u16x2(tops, word, word << 8);
        bottoms = __vimin3_u16x2(bottoms, word, word << 8);
      }
      const auto top = static_cast<int>(max(tops, tops << 16) >> 24);
      tops_[key] = max(top, 127 + kMinScaleLog2);
      has_faint_groups_ |= is_faint(static_cast<int>(min(bottoms, bottoms << 16) >> 24), top);
    }
  }

  // Whether an e8m0 scale is too far under its key's largest to be multiplied in as an fp16.
  MLA_DEVICE static bool is_faint(int scale, int top) { return scale - top + kTopScaleLog2 <= -15; }

  // Adds what the wgmmas left out of the scores, with plain multiply-adds. Real keys seldom have
  // such a group, so this is written for size.
  MLA_DEVICE void add_faint_groups(const Part<kMaxAtoms, kRows>& q,
                                   Accumulator<kRows>& scores) const {
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const char* row = rows_ + key * Read::kPitch;
      MLA_NO_UNROLL
      for (int col = 0; col < kScales << Read::kGroupLog2; col += 2) {
        const auto scale = static_cast<int>(Read::scale_byte(row, col));
        if (!is_faint(scale, tops_[key])) {
          col += (1 << Read::kGroupLog2) - 2;
          continue;
        }
        const Vector<float, 2> values = scaled(
            Minifloat::e4m3(false).decode_pair(*reinterpret_cast<const uint16_t*>(row + col)),
            fast_exp2(static_cast<float>(scale - tops_[key] + kTopScaleLog2)));
        // Pair i of a thread's 16 columns is that thread's word in chunk i of Q's atom.
        const char* word = q.bytes + col / kAtomCols * kAtomBytes + col % kAtomCols / kLaneCols * 4;
        MLA_UNROLL
        for (int i = 0; i < Accumulator<kRows>::kPerRow; ++i) {
          const Vector<float, 2> query =
              PairsOf<Fp16>::decode_pair(*reinterpret_cast<const uint32_t*>(
                  word + q.chunk_offset(query_row(quarter_, i), col % kLaneCols / 2)));
          scores.at(key, i) += query.at[0] * values.at[0] + query.at[1] * values.at[1];
        }
      }
    }
  }

  // Converts a scale byte to a pair of equal fp16 multipliers.
  MLA_DEVICE uint32_t multipliers(uint32_t scale, int key) const {
    if constexpr (Read::kScale == Code::kE4m3) return e4m3_pair_to_fp16(scale * 0x0101U, 0);
    return max(static_cast<int>(scale) - tops_[key] + kTopScaleLog2 + 15, 0) * (kBothHalves << 10);
  }

  MLA_DEVICE float unit(int key) const {
    if constexpr (Read::kScale == Code::kE8m0)
      return E8m0::decode(tops_[key]) * power_of_two(-kTopScaleLog2);
    return power_of_two(Dequantizer::of<Fp16>(Minifloat::e2m1()).loss_log2);
  }

  MLA_DEVICE Fragment dequantize(const Codes& codes, int atom, int step) const {
    Fragment fragment;
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const uint32_t* words = codes.words[key];
      MLA_UNROLL
      for (int i = 2 * step; i < 2 * step + 2; ++i) {
        uint32_t& pair = fragment.words[i % 2 * 2 + key];
        if (atom == Read::kRopeAtom) {
          // The RoPE values are converted to the key's unit, which is a power of two, so this is
          // exact.
          pair = Read::kHasByteScales ? times_power(words[i], 127 + kTopScaleLog2 - tops_[key])
                                      : words[i];
          continue;
        }
        if constexpr (Read::kCode == Code::kE2m1) {
          pair = Dequantizer::of<Fp16>(Minifloat::e2m1())(words[i / 4] << 4, words[i / 4],
                                                          select_byte(i % 4));
        } else {
          pair = Read::to_fp16(words[i / 2], i % 2);
        }
        if constexpr (Read::kHasByteScales)
          pair = multiply_pairs<Fp16>(pair, multipliers(codes.scales[key], key));
      }
    }
    return fragment;
  }

  // Chooses a key's gain (see KeyFactors). Returns what to add to its scores for that.
  MLA_DEVICE float choose_gain(int key) {
    factors_.gain_log2[key] = scales_[key].top_log2() - kUsualScaleLog2;
    return adds_gains_ ? factors_.gain_as_score(key) : 0;
  }

  MLA_DEVICE void add_group(int group, Accumulator<kRows> (&apart)[2], Accumulator<kRows>& scores) {
    Accumulator<kRows>& sum = apart[group % 2];
    sum.pin();
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const float gain = group == 0 ? choose_gain(key) : 0;
      MLA_UNROLL
      for (int i = 0; i < Accumulator<kRows>::kPerRow; ++i) {
        float& score = scores.at(key, i);
        score = fmaf(sum.at(key, i), scales_[key].at[group], group == 0 ? gain : score);
      }
    }
    scores.pin();
  }

  // Converts the scores to the unit of the next group of columns. The group after the last is the
  // RoPE part.
  MLA_DEVICE void enter_group(int group, Accumulator<kRows>& scores) {
    float ratios[2];
    float gains[2] = {};
    MLA_UNROLL
    for (int key = 0; key < 2; ++key) {
      const auto unit_of = [&](int index) {
        const float least = power_of_two(kMinScaleLog2);
        return fabsf(scales_[key].at[index]) < least ? least : scales_[key].at[index];
      };
      ratios[key] = unit_of(group - 1);
      if (group < kGroups) {
        ratios[key] *= fast_reciprocal(unit_of(group));
      } else {
        gains[key] = choose_gain(key);
      }
    }
    wgmma_wait();
    scores.pin();
    MLA_UNROLL
    for (int i = 0; i < 2 * Accumulator<kRows>::kPerRow; ++i) {
      float& score = scores.at(i % 2, i / 2);
      score = fmaf(score, ratios[i % 2], gains[i % 2]);
    }
    scores.pin();
  }

  const char* rows_;
  int quarter_;
  bool adds_gains_;
  KeyFactors factors_;
  FloatScales scales_[2] = {};
  int tops_[2] = {};  // the largest e8m0 scale of each key
  bool has_faint_groups_ = false;
};

}  // namespace mla::gpu::hopper::quantized
