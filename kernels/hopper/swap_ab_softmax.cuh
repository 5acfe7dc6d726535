// The online softmax of a swap-AB QK consumer. Its product is S^T = K Q^T, so a thread has two keys
// of many query rows.
//
// A query row's scores are spread over all four warps, which makes its maximum expensive. So the
// common path only checks that no row needs a rescale (see online_softmax.hpp). The largest weight
// is seldom exactly 1, so with bf16 weights the output is divided by the sum of the rounded
// weights.
#pragma once

#include <bit>

#include "kernels/hopper/producer_mainloop.cuh"

namespace mla::gpu::hopper {

// The order of 16 keys within a wgmma, where they are the rows of a warp's scores, or one step of P
// V. A "place" is an index in that order. The permuted order lets both products read a quantized
// tile with no bank conflict.
struct KeyOrder {
  bool is_natural;  // no permutation, for keys that are read as whole fragments

  // Returns the key at a place below 8.
  MLA_DEVICE constexpr int key(int place) const {
    return is_natural || place % 2 == 0 ? place : 8 + ((place - 1) ^ 4);
  }

  // The key at place + 8 is key(place) + step().
  MLA_DEVICE constexpr int step() const { return is_natural ? 8 : 1; }
};

// Returns the query row of a thread's value `index`. A thread has two of every 8 query rows.
MLA_DEVICE int query_row(int lane, int index) { return lane % 4 * 2 + value_column(index); }

// Reads the entries of a per-row table for the thread's query rows.
template <int kCount>
MLA_DEVICE void read_by_row(int lane, const float* table, float (&mine)[kCount]) {
  MLA_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    const float2 two = *reinterpret_cast<const float2*>(table + query_row(lane, i));
    mine[i] = two.x;
    mine[i + 1] = two.y;
  }
}

// Takes a magnitude for each of a thread's query rows, and replaces it by the row's largest in the
// warp, truncated to bf16. Two rows share each shuffle.
template <int kCount>
MLA_DEVICE void max_by_row(float (&magnitudes)[kCount]) {
  MLA_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    uint32_t both = permute_bytes(bit_cast<uint32_t>(magnitudes[i]),
                                  bit_cast<uint32_t>(magnitudes[i + 1]), 0x7632);
    MLA_UNROLL
    for (int mask = 4; mask < kWarpLanes; mask *= 2) both = __vmaxu2(both, shuffle_xor(both, mask));
    magnitudes[i] = bit_cast<float>(both << 16);
    magnitudes[i + 1] = bit_cast<float>(both & 0xffff0000U);
  }
}

// What the softmax needs from the QK product for each of a thread's two keys.
struct KeyFactors {
  float to_logit[2];  // the factor from the key's scores to logits
  // A gain that is added to the key's logits, so that its weights make up for the power of two that
  // its V values lack.
  int gain_log2[2];

  MLA_DEVICE float gain_as_score(int key) const {
    return static_cast<float>(gain_log2[key]) * fast_reciprocal(to_logit[key]);
  }
};

// The per-row state in smem through which the QK consumer's warps communicate.
template <int kRows, int kSums>
struct SoftmaxTables {
  alignas(8) float offsets[kRows];  // the negated reference of each row
  float max_logits[kRows];          // kept only if the call wants max logits
  float peaks[kRows];               // the largest logits with their gains, as of the last rescale
  alignas(8) float by_warp[kSums][kGroupWarps][kRows];
};

// The softmax state of one split. The warpgroup must sync at kQkBarrier between constructing it and
// using it. With kKeepsMaxima, each thread keeps its own max logits until the epilogue. That is
// faster but takes registers, and all keys must have the same factor to logits.
template <class Weight, int kRows, bool kHasGains = false, bool kKeepsMaxima = false>
class SwapAbSoftmax {
  using Rule = RescaleRule<Weight>;
  static constexpr bool kSumsRounded = std::is_same_v<Weight, Bf16>;
  static constexpr int kCount = Accumulator<kRows>::kPerRow;  // the query rows that a thread has

 public:
  // Blocks of 64 rows have no smem for the second table of sums, which only bf16 weights need.
  using Tables = SoftmaxTables<kRows, !kSumsRounded && kRows == kMmaRows ? 1 : 2>;
  using Scores = Accumulator<kRows>;
  using ByRow = float[kCount];

  MLA_DEVICE SwapAbSoftmax(const Problem& p, Tables& tables, int warp)
      : p_(p), tables_(tables), warp_(warp) {
    if (const int row = own_row(); row < kRows) {
      tables_.offsets[row] = kNoOffset;
      tables_.max_logits[row] = tables_.peaks[row] = -kInfinity;
    }
    MLA_UNROLL
    for (float& top : maxima_) top = -kInfinity;
  }

  // Reads the rows' offsets for the next tile. It is best called while that tile's wgmmas run.
  MLA_DEVICE void read_offsets(int lane, ByRow& offsets) const {
    read_by_row(lane, tables_.offsets, offsets);
  }

  // Masks the scores. If the label has kMasked, `words` holds for each row a bit for each key that
  // it sees.
  MLA_DEVICE void apply_mask(const TileLabel& label, const uint64_t* words, KeyOrder order,
                             int lane, Scores& scores) const {
    const auto present = static_cast<uint32_t>(label.present_bits() >> (warp_ * kWarpRows));
    const bool has_words = (label.flags & TileLabel::kMasked) != 0;
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto* quarters = reinterpret_cast<const uint16_t*>(&words[query_row(lane, i)]);
      const uint32_t seen =
          (has_words ? present & quarters[warp_] : present) >> order.key(lane / 4);
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        if ((seen >> half * order.step() & 1U) == 0) scores.at(half, i) = -kInfinity;
      }
    }
  }

  // Turns a tile's scores into weights, and stores them in `probabilities` after a warpgroup
  // barrier. Sets `has_rescales` if the PV consumers must first multiply their accumulators by
  // `rescales`.
  MLA_DEVICE void apply_softmax(int lane, Scores& scores, const KeyFactors& factors, ByRow& offsets,
                                bool is_first, bool has_keys, const auto& probabilities,
                                bool& has_rescales, float* rescales) {
    if (p_.max_logits.data != nullptr) [[unlikely]]
      track_max_logits(scores, factors);

    Scores exponents = to_exponents(scores, factors, offsets);
    const int largest = max_of_bits<2 * kCount>([&](int i) { return exponents.values[i]; });
    bool is_outside = largest > __float_as_int(Rule::kCeiling) || has_huge_rows_;
    if constexpr (Rule::kFalls) is_outside |= is_under_floor(lane, exponents) && has_keys;
    const bool moves = any_in_warpgroup<kQkBarrier>(is_outside);
    if ((warp_ | lane) == 0) has_rescales = moves && !is_first;
    if (moves) [[unlikely]] {
      move_references(scores, factors, rescales);
      read_offsets(unhoisted_lane_index(), offsets);
      // The logits are rounded before the offset is added, since a row's may be huge.
      MLA_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        exponents.at(i % 2, i / 2) =
            rounded_logit(scores.at(i % 2, i / 2), factors.to_logit[i % 2]) + offsets[i / 2];
      }
    }
    store_weights(lane, exponents, factors, probabilities);
  }

  // Stores a split's normalizers, times `unit`, and its LSE for the PV consumers. Then calls
  // `publish`, and writes the statistics.
  MLA_DEVICE void epilogue(const Schedule& s, auto& open, float unit, auto publish) {
    const int lane = unhoisted_lane_index();
    if (kKeepsMaxima && p_.max_logits.data != nullptr) {
      raise_max_logits(lane, maxima_);
      sync_warpgroup(kQkBarrier);
    }
    const auto add = [](float a, float b) { return a + b; };
    share(0, lane, fold(lane, exact_, add), exact_);
    if constexpr (kSumsRounded) share(1, lane, fold(lane, rounded_, add), rounded_);
    sync_warpgroup(kQkBarrier);
    const int row = own_row();
    float lse2 = 0;
    if (row < kRows) {
      const RowEnd end = Softmax{-tables_.offsets[row], total_of_row(0)}.finish(
          open.split.sink_logit(p_, row), total_of_row(kSumsRounded ? 1 : 0));
      lse2 = open.lse2[row] = end.lse2;
      open.normalizers[row] = end.normalizer * unit;
    }
    publish();
    // NOLINTBEGIN(clang-analyzer-security.ArrayBound): a block has at most kRows
    if (row < open.split.block.rows)
      open.split.store_statistics(p_, s, row, lse2, tables_.max_logits[row]);
    // NOLINTEND(clang-analyzer-security.ArrayBound)
  }

 private:
  static constexpr int kChecked = kCount / kGroupWarps;  // see is_under_floor
  // fold() halves a thread's rows, so it pads them to a power of two.
  static constexpr int kFolded = std::bit_ceil(unsigned{kCount});
  // Stands for infinity, which cannot be subtracted from itself.
  static constexpr float kNoOffset = 1e38F;

  // Thread r of the warpgroup keeps the state of query row r.
  MLA_DEVICE static int own_row() { return unhoisted_thread_in_group(); }

  MLA_DEVICE static Scores to_exponents(Scores& scores, const KeyFactors& factors,
                                        const ByRow& offsets) {
    Scores exponents;
    MLA_UNROLL
    for (int i = 0; i < 2 * kCount; ++i)
      exponents.at(i % 2, i / 2) =
          fmaf(scores.at(i % 2, i / 2), factors.to_logit[i % 2], offsets[i / 2]);
    return exponents;
  }

  // Whether a row that can fall has no exponent above the floor among this warp's keys. One warp's
  // keys are enough to show that a row needs no rescale, so each warp checks a quarter of the rows.
  MLA_DEVICE bool is_under_floor(int lane, Scores& exponents) const {
    uint32_t settled = lowest_rows_;
    MLA_UNROLL
    for (int bit = 0; bit < kChecked; ++bit) {
      float larger[kGroupWarps];
      MLA_UNROLL
      for (int warp = 0; warp < kGroupWarps; ++warp) {
        const int i = warp * kChecked + bit;
        larger[warp] = fmaxf(exponents.at(0, i), exponents.at(1, i));
        materialize(larger[warp]);  // or the choice below would index the exponents in local memory
      }
      const float own =
          warp_ < 2 ? (warp_ == 0 ? larger[0] : larger[1]) : (warp_ == 2 ? larger[2] : larger[3]);
      // NaN counts as above, since no reference would mend it.
      if (!(own < Rule::kFloor)) settled |= 1U << bit;
    }
    return __reduce_or_sync(kAllLanes, settled << (lane % 4 * kChecked)) !=
           (1U << 4 * kChecked) - 1;
  }

  // Returns a bit for each row that this thread checks, which is set if the row's reference can
  // fall no further.
  MLA_DEVICE uint32_t find_lowest_rows() const {
    uint32_t lowest = 0;
    MLA_UNROLL
    for (int bit = 0; bit < kChecked; ++bit) {
      const int row = query_row(unhoisted_lane_index(), warp_ * kChecked + bit);
      if (!Rule::can_fall(-tables_.offsets[row], tables_.peaks[row])) lowest |= 1U << bit;
    }
    return lowest;
  }

  MLA_DEVICE void store_weights(int lane, Scores& exponents, const KeyFactors& factors,
                                const auto& part) {
    const uint32_t address =
        smem_address(&part) + part.chunk_offset(lane / kWarpRows * kBandRows + lane % kBandRows,
                                                warp_ * 2 + lane / kBandRows % 2);
    MLA_UNROLL
    for (int slice = 0; slice < kRows / kWarpRows; ++slice) {
      Fragment fragment;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = slice * 4 + word / 2 * 2;
        const float low = fast_exp2(exponents.at(word % 2, i));
        const float high = fast_exp2(exponents.at(word % 2, i + 1));
        const uint32_t pair = fragment.words[word] = Weight::encode_pair(low, high);
        const float unit = kHasGains ? power_of_two(-factors.gain_log2[word % 2]) : 1.0F;
        exact_[i] += low * unit;
        exact_[i + 1] += high * unit;
        if constexpr (!kSumsRounded) continue;
        rounded_[i] += Weight::decode(static_cast<uint16_t>(pair));
        rounded_[i + 1] += Weight::decode(pair >> 16);
      }
      store_fragment_transposed(address + slice * kWarpRows * kAtomRowBytes, fragment);
    }
  }

  // Reduces each row's values over the eight lanes that share the row. At each step two lanes swap
  // half of their rows, as long as they hold more than two. Returns the index of the first of the
  // two rows that the lane is left with.
  template <int kMask = 4, int kHeld = kFolded, class Combine>
  MLA_DEVICE static int fold(int lane, ByRow& values, Combine combine) {
    constexpr int kKept = max(kHeld / 2, 2);
    const bool keeps_upper = (lane & kMask) != 0;
    MLA_UNROLL
    for (int i = 0; i < kKept; ++i) {
      const float lower = values[i];
      const float upper = values[min(i + kHeld - kKept, kCount - 1)];
      values[i] =
          combine(keeps_upper ? upper : lower, shuffle_xor(keeps_upper ? lower : upper, kMask));
    }
    const int skipped = keeps_upper ? kHeld - kKept : 0;
    if constexpr (2 * kMask < kWarpLanes)
      return skipped + fold<2 * kMask, kKept>(lane, values, combine);
    return skipped;
  }

  // Stores each warp's reduced values in a table, for all warps to read after a barrier.
  MLA_DEVICE void share(int table, int lane, int first, const ByRow& folded) {
    float* mine = tables_.by_warp[table][own_row() / kWarpLanes];
    if (kFolded == kCount || first < kCount)
      *reinterpret_cast<float2*>(&mine[query_row(lane, first)]) = {folded[0], folded[1]};
  }

  // Summarizes the warps' largest logits for the row that this thread keeps.
  MLA_DEVICE TileLogits logits_of_row() const {
    const auto of = [&](int warp) { return tables_.by_warp[0][warp][own_row()]; };
    return {max_of<kGroupWarps>(of), fminf(fminf(of(0), of(1)), fminf(of(2), of(3)))};
  }

  // Gives the thread's larger logit in each row, with or without the gains.
  MLA_DEVICE static void find_tops(Scores& scores, const KeyFactors& factors, bool with_gains,
                                   ByRow& tops) {
    const auto logit = [&](int key, int i) {
      const int gain = with_gains || !kHasGains ? 0 : factors.gain_log2[key];
      return fmaf(scores.at(key, i), factors.to_logit[key], static_cast<float>(-gain));
    };
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) tops[i] = fmaxf(logit(0, i), logit(1, i));
  }

  // Reduces the threads' `tops` for logits_of_row(). It ends with a warpgroup barrier.
  MLA_DEVICE void share_tops(int lane, ByRow& tops) {
    share(0, lane, fold(lane, tops, [](float a, float b) { return fmaxf(a, b); }), tops);
    sync_warpgroup(kQkBarrier);
  }

  MLA_DEVICE void raise_max_logits(int lane, ByRow& tops) {
    share_tops(lane, tops);
    if (const int row = own_row(); row < kRows)
      tables_.max_logits[row] = fmaxf(tables_.max_logits[row], logits_of_row().max);
  }

  MLA_DEVICE void track_max_logits(Scores& scores, const KeyFactors& factors) {
    if constexpr (kKeepsMaxima) {
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i)
        maxima_[i] =
            fmaxf(maxima_[i], fmaxf(scores.at(0, i), scores.at(1, i)) * factors.to_logit[0]);
    } else {
      ByRow tops;
      find_tops(scores, factors, false, tops);
      raise_max_logits(unhoisted_lane_index(), tops);
    }
  }

  MLA_DEVICE void move_references(Scores& scores, const KeyFactors& factors, float* rescales) {
    ByRow values;
    find_tops(scores, factors, true, values);
    share_tops(unhoisted_lane_index(), values);
    bool is_huge_row = false;
    if (const int row = own_row(); row < kRows) {
      const TileLogits tile = logits_of_row();
      const float before = -tables_.offsets[row];
      // Tiles that caused no rescale were under the ceiling, so this is near enough to the maximum.
      float peak = tile.max;
      if constexpr (Rule::kFalls) peak = tables_.peaks[row] = fmaxf(tables_.peaks[row], peak);
      const float after = Rule::next_reference(tile, before, peak);
      tables_.offsets[row] = -after;
      rescales[row] = fast_exp2(before - after);
      is_huge_row = is_huge(after) && after > -kNoOffset;
    }
    has_huge_rows_ = any_in_warpgroup<kQkBarrier>(is_huge_row);
    if constexpr (Rule::kFalls) lowest_rows_ = find_lowest_rows();
    read_by_row(unhoisted_lane_index(), rescales, values);
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      exact_[i] *= values[i];
      if constexpr (kSumsRounded) rounded_[i] *= values[i];
    }
  }

  MLA_DEVICE float total_of_row(int table) const {
    float sum = 0;
    MLA_UNROLL
    for (int warp = 0; warp < kGroupWarps; ++warp) sum += tables_.by_warp[table][warp][own_row()];
    return sum;
  }

  const Problem& p_;
  Tables& tables_;
  int warp_;
  bool has_huge_rows_ = false;  // the same in every thread
  uint32_t lowest_rows_ = 0;
  ByRow exact_{};
  ByRow rounded_{};
  ByRow maxima_;
};

}  // namespace mla::gpu::hopper
