// O^T += V^T P^T for one tile and 256 columns, with V dequantized in registers.
//
// A warp has 64 columns, and a thread has 8 adjacent ones of those: two in each of four
// accumulators.
#pragma once

#include "kernels/hopper/quantized/dequantize.cuh"

namespace mla::gpu::hopper::quantized {

inline constexpr int kSums = kHalfCols / kMmaRows;
static_assert(2 * kSums == kChunkValues, "a thread's columns are one chunk of the output");

// Returns which of a thread's four pairs of columns an accumulator holds. The mapping is its own
// inverse. It alternates between the two words of 8-bit codes, so that one can be reloaded while
// the other is used.
MLA_DEVICE constexpr int pair_of_sum(int sum) { return sum % 2 * 2 + sum / 2; }

MLA_DEVICE int first_value_col(int atom, int lane) {
  return atom * kAtomCols + lane / 4 * kChunkValues;
}

template <Format kFormat, int kRows, int kTileAtoms>
class PvProduct {
 public:
  // `atom` selects the warp's 64 columns.
  MLA_DEVICE PvProduct(const char* tile, KeyOrder order, int atom, int lane)
      : first_row_(tile + order.key(lane % 4 * 2) * Read::kPitch),
        second_row_(tile + order.key(lane % 4 * 2 + 1) * Read::kPitch),
        order_(order),
        lane_(lane),
        col_(first_value_col(atom, lane)),
        is_rope_(Read::kRopeAtom < kMaxDv / kAtomCols && atom == Read::kRopeAtom),
        offset_(is_rope_ ? Read::kRopeOffset + col_ % kAtomCols * kValueBytes
                         : col_ / (kAtomCols / Read::kAtomCodeBytes)),
        dequantize_(is_rope_ ? Dequantizer{1, ~0U, 0} : kDequantizer) {
    if constexpr (kSharesMultipliers) shared_multipliers_ = multipliers(key_of(lane_ / 4));
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) first_pairs_[half] = load(half);
  }

  // Without `adds`, the product replaces the sums.
  MLA_DEVICE void run(const Part<1, kRows>& probabilities, const auto& scales,
                      Accumulator<kRows> (&sums)[kSums], bool adds) {
    Pair pairs[2] = {first_pairs_[0], first_pairs_[1]};
    MLA_UNROLL
    for (auto& sum : sums) sum.pin();
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      Pair next[2] = {};
      if constexpr (Read::kHasFloatScales) {
        const uint2 both =
            *reinterpret_cast<const uint2*>(scales.at[step][col_ >> Read::kGroupLog2][lane_ % 4]);
        pairs[0].multipliers = both.x;
        pairs[1].multipliers = both.y;
      }
      MLA_UNROLL
      for (int first = 0; first < kSums; first += kBatch) {
        Fragment fragments[kBatch];
        MLA_UNROLL
        for (int i = 0; i < kBatch; ++i) fragments[i] = take_fragment(step, first + i, pairs, next);
        wgmma_fence();
        MLA_UNROLL
        for (int i = 0; i < kBatch; ++i)
          mma_add<T>(sums[first + i], fragments[i], operand(probabilities, step), adds || step > 0);
        wgmma_commit();
        wgmma_wait<kPending>();
      }
    }
    wgmma_wait();
    MLA_UNROLL
    for (auto& sum : sums) sum.pin();
  }

 private:
  using Read = Reading<kFormat, kTileAtoms>;
  using T = Read::Weight;

  static constexpr bool kIsFp4 = Read::kCode == Code::kE2m1;
  static constexpr Dequantizer kE4m3Dequantizer = Dequantizer::of<Bf16>(Minifloat::e4m3(false));
  static constexpr Dequantizer kDequantizer =
      kIsFp4 ? Dequantizer::of<Bf16>(Minifloat::e2m1()) : kE4m3Dequantizer;
  static constexpr int kGainLog2 =
      // Log2 of the factor that is folded into the scales.
      kDequantizer.loss_log2 - Read::kLossLog2;

  // kBatch wgmmas are issued together, and kPending batches stay in flight meanwhile. Each holds on
  // to registers, of which 64 rows leave few.
  static constexpr int kBatch = kRows == kMmaRows ? 1 : kRows > kMmaRows / 2 ? 2 : kSums;
  static constexpr int kPending = kRows == kMmaRows && Read::kIsBlock ? 0 : 1;

  // The next step's keys are read after the fragment of this accumulator.
  static constexpr int kLoadingSum = Read::kHasByteScales ? kSums - 1 : 1;

  // If all of a warp's columns share a scale, each lane computes the multipliers of one pair of
  // keys and shuffles them to the others.
  static constexpr bool kSharesMultipliers =
      Read::kHasByteScales && 1 << Read::kGroupLog2 >= kAtomCols;

  // The two keys whose values share a register.
  struct Pair {
    uint32_t words[2][2];
    uint32_t multipliers;
  };

  // Dequantizes one A fragment. After a step's last fragment, `pairs` holds the next step's keys.
  MLA_DEVICE Fragment take_fragment(int step, int sum, Pair (&pairs)[2], Pair (&next)[2]) const {
    Fragment fragment;
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int index = 2 * step + half;
      fragment.words[2 * half] = dequantize(pairs[half], 2 * pair_of_sum(sum));
      fragment.words[2 * half + 1] = dequantize(pairs[half], 2 * pair_of_sum(sum) + 1);
      if (sum + 2 < kSums) load_rope(key_of(index), sum + 2, pairs[half]);
      if (sum == kLoadingSum && step + 1 < kAtomSteps) next[half] = load(index + 2);
      if (sum == kSums - 1) pairs[half] = next[half];
    }
    return fragment;
  }

  MLA_DEVICE static uint32_t bf16_scales(uint32_t first, uint32_t second) {
    if constexpr (Read::kScale == Code::kE8m0) return (first | second << 16) << 7;
    constexpr Dequantizer kDequantize = kE4m3Dequantizer;
    return times_power(kDequantize(first, second, select_byte(0)), kDequantize.loss_log2);
  }

  // Returns how many keys a thread's pair number `index` lies beyond its first pair.
  MLA_DEVICE int key_of(int index) const {
    return index / 2 * kMmaDepth + index % 2 * order_.step();
  }

  // Returns the row of the first (index 0) or the second key of a pair.
  MLA_DEVICE const char* row(int index, int key) const {
    return (index == 0 ? first_row_ : second_row_) + key * Read::kPitch;
  }

  MLA_DEVICE uint32_t multipliers(int key) const {
    const uint32_t given = times_power(
        bf16_scales(Read::scale_byte(row(0, key), col_), Read::scale_byte(row(1, key), col_)),
        kGainLog2);
    const float loss = power_of_two(-Read::kLossLog2);
    return is_rope_ ? T::encode_pair(loss, loss) : given;
  }

  MLA_DEVICE Pair load(int index) const {
    const int key = key_of(index);
    Pair pair{};
    const char* const rows[2] = {row(0, key), row(1, key)};
    MLA_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kIsFp4) {
        pair.words[i][1] = *reinterpret_cast<const uint32_t*>(rows[i] + offset_);
        pair.words[i][0] = pair.words[i][1] << 4;
      } else {
        const uint2 two = *reinterpret_cast<const uint2*>(rows[i] + offset_);
        pair.words[i][0] = two.x;
        pair.words[i][1] = two.y;
      }
    }
    load_rope(key, 1, pair);
    if constexpr (kSharesMultipliers) {
      pair.multipliers = __shfl_sync(kAllLanes, shared_multipliers_, index * 4 + lane_ % 4);
    } else if constexpr (Read::kHasByteScales) {
      pair.multipliers = multipliers(key);
    }
    return pair;
  }

  // A warp whose columns are bf16 RoPE values must run the same instructions as the others. So it
  // loads each accumulator's two values into the word that those instructions read, and has a
  // Dequantizer that changes nothing.
  MLA_DEVICE void load_rope(int key, int sum, Pair& pair) const {
    MLA_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (is_rope_)
        pair.words[i][sum % 2] =
            reinterpret_cast<const uint32_t*>(row(i, key) + offset_)[pair_of_sum(sum)];
    }
  }

  MLA_DEVICE uint32_t dequantize(const Pair& pair, int col) const {
    constexpr uint32_t kLowHalves = 0x5410;
    constexpr uint32_t kHighHalves = 0x7632;
    const int word = kIsFp4 ? col % 2 : col / 4;
    const int byte = kIsFp4 ? col / 2 : col % 4;
    const uint32_t first = pair.words[0][word];
    const uint32_t second = pair.words[1][word];
    const uint32_t halves = col % 2 == 0 ? kLowHalves : kHighHalves;
    const uint32_t values =
        Read::kHasByteScales
            ? dequantize_(first, second, is_rope_ ? halves : select_byte(byte))
            : Read::to_fp16(permute_bytes(first, second, byte < 2 ? 0x5140 : 0x7362), byte % 2);
    return Read::kIsBlock ? multiply_pairs<T>(values, pair.multipliers) : values;
  }

  const char* first_row_;
  const char* second_row_;
  KeyOrder order_;
  int lane_;
  int col_;
  bool is_rope_;
  int offset_;
  Dequantizer dequantize_;
  uint32_t shared_multipliers_ = 0;
  Pair first_pairs_[2];
};

}  // namespace mla::gpu::hopper::quantized
