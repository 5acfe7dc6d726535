// An exact radix select by one block of a GPU, which reads its scores again in every pass. Each
// thread has the counts of four digits. The last pass leaves each thread a run of indices as bits,
// so that the list comes out in order.
//
// Smem holds those counts, the waves' sums, and the digit that a pass has found. The barriers of a
// pass separate counting, summing, and finding that digit.
#pragma once

#include "kernels/gpu/block_scan.hpp"
#include "kernels/ops/topk/topk.hpp"

namespace mla::gpu {

// The histogram passes of a radix select.
template <int kDigitBits>
class RadixPasses {
 public:
  static constexpr int kOwnDigits = 4;
  static constexpr int kThreads = (1 << kDigitBits) / kOwnDigits;

  // Narrows `threshold` until it is settled for `length` scores, or at most `slack` more than are
  // wanted reach its range. count_digits(counts) adds the thread's scores to the histogram.
  template <class CountDigits>
  MLA_DEVICE void narrow(Threshold<kDigitBits>& threshold, int length, int slack,
                         CountDigits count_digits) {
    const int own = kThreads - 1 - thread_index();
    counts_[own] = {};
    __syncthreads();
    for (int count = length; threshold.is_unsettled(count - slack);) {
      count_digits(reinterpret_cast<int*>(counts_));
      __syncthreads();
      const Vector<int, kOwnDigits> counts = counts_[own];
      counts_[own] = {};
      Prefix above = scan_.sum(counts.at[0] + counts.at[1] + counts.at[2] + counts.at[3]);
      if (above.total <= threshold.wanted()) return;
      MLA_UNROLL
      for (int i = kOwnDigits - 1; i >= 0; above.before += counts.at[i--]) {
        if (above.before < threshold.wanted() && above.before + counts.at[i] >= threshold.wanted())
          found_ = {own * kOwnDigits + i, above.before, counts.at[i]};
      }
      __syncthreads();
      count = found_.count;
      threshold.narrow(found_.digit, found_.above);
    }
  }

 private:
  // The histogram. Its last few bins may take the scores outside the range, which can be faster
  // than branching around them.
  Vector<int, kOwnDigits> counts_[kThreads + kWaveLanes / kOwnDigits];
  BlockScan<kThreads> scan_;
  struct {
    int digit;
    int above;
    int count;
  } found_;
};

template <int kDigitBits>
class RowSearch {
 public:
  static constexpr int kThreads = RadixPasses<kDigitBits>::kThreads;

  struct SharedStorage {
    RadixPasses<kDigitBits> passes;
    BlockScan<kThreads> ties;
    BlockScan<kThreads> chosen;
  };

  MLA_DEVICE RowSearch(SharedStorage& smem, const Topk& t, int row)
      : smem_(smem),
        scores_(t.scores + row * t.scores_stride),
        length_(t.length(row)),
        threshold_(t.k) {}

  MLA_DEVICE void find_threshold() {
    smem_.passes.narrow(threshold_, length_, 0,
                        [&](int* counts) MLA_INLINE_LAMBDA { count_digits(counts); });
  }

  // Writes the chosen positions in order, and returns their number.
  MLA_DEVICE int list(int32_t* positions, int k) const {
    int wanted = threshold_.wanted();
    int listed = 0;
    MLA_NO_UNROLL
    for (int first = 0; first < length_; first += kThreads * kWaveLanes) {
      const int wave_runs = min(round_up(ceil_div(length_ - first, kThreads), kAtOnce), kWaveLanes);
      const int begin = first + wave_index() * wave_runs * kWaveLanes;
      auto [bits, ties] = classify(begin, wave_runs);
      const Prefix tied = smem_.ties.sum(count_bits(ties));
      for (int taken = tied.before; ties != 0 && taken < wanted; ++taken, ties &= ties - 1)
        bits |= ties & -ties;
      const Prefix chosen = smem_.chosen.sum(count_bits(bits));
      // More than k can be chosen only if something overwrites the scores during the call.
      for (int next = listed + chosen.before; bits != 0 && next < k; bits &= bits - 1)
        positions[next++] = begin + lane_index() * kWaveLanes + lowest_lane(bits);
      wanted -= tied.total;
      listed += chosen.total;
    }
    return min(listed, k);
  }

 private:
  static constexpr int kAtOnce = 8;
  using Ranks = Vector<uint32_t, kAtOnce>;

  // Loads the ranks of the wave's next kAtOnce runs of kWaveLanes scores.
  MLA_DEVICE Ranks load_ranks(int first) const {
    const float* own = scores_ + first + lane_index();
    float scores[kAtOnce];
    if (first + kAtOnce * kWaveLanes <= length_) {
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) scores[i] = own[i * kWaveLanes];
    } else {
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        scores[i] =
            i * kWaveLanes < length_ - first - lane_index() ? own[i * kWaveLanes] : -kInfinity;
    }
    Ranks ranks;
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i) ranks.at[i] = rank_of(scores[i]);
    return ranks;
  }

  MLA_DEVICE void count_digits(int* counts) const {
    const int spare = Threshold<kDigitBits>::kDigits + lane_index();
    MLA_NO_UNROLL
    for (int first = wave_index() * kAtOnce * kWaveLanes; first < length_;
         first += kAtOnce * kThreads) {
      const Ranks ranks = load_ranks(first);
      MLA_UNROLL
      for (const uint32_t rank : ranks.at)
        atomicAdd(counts + (threshold_.holds(rank) ? threshold_.digit(rank) : spare), 1);
    }
  }

  struct Classes {
    LaneBits above = 0;
    LaneBits within = 0;
  };

  // Classifies the wave's runs of scores. Lane i gets the bits of run i.
  MLA_DEVICE Classes classify(int begin, int runs) const {
    Classes own;
    MLA_NO_UNROLL
    for (int run = 0; run < runs && begin + run * kWaveLanes < length_; run += kAtOnce) {
      const Ranks ranks = load_ranks(begin + run * kWaveLanes);
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Classes all{lanes_where(threshold_.is_below(ranks.at[i])),
                          lanes_where(threshold_.holds(ranks.at[i]))};
        if (lane_index() - run == i) own = all;
      }
    }
    return own;
  }

  SharedStorage& smem_;
  const float* scores_;
  int length_;
  Threshold<kDigitBits> threshold_;
};

}  // namespace mla::gpu
