// An exact radix select of one row by the blocks of a cluster, each of which has a share of the
// row.
//
// A block takes its share in rounds of kOwn scores for each thread. If there is only one round, the
// scores stay in registers, and the row is read once. A sample of the row places the first pass's
// digits, so that two passes mostly settle the threshold. The passes also tell each block how many
// scores the blocks before it choose, so it then writes its part of the list alone.
//
// Smem holds two histograms that the passes use in turn, and what the latest pass found. A pass has
// the barriers of ClusterHistogram::publish(), and one that publishes `progress`.
#pragma once

#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/team_sums.hpp"
#include "kernels/ops/topk/cluster_histogram.hpp"
#include "kernels/ops/topk/topk.hpp"

namespace mla::gpu {

template <int kDigitBits, int kOwn>
class RowSearch {
  using Histogram = ClusterHistogram<1 << kDigitBits>;
  using Range = Threshold<kDigitBits>;

  struct Progress {
    Range threshold;
    int earlier_above;  // the scores of earlier blocks that are above its range
    ClusterCount ties;  // those within it
    bool is_settled;
  };

 public:
  static constexpr int kThreads = Histogram::kThreads;
  static constexpr int kRoundScores = kOwn * kThreads;

  struct SharedStorage {
    Histogram histograms[2];
    BlockScan<kThreads> scans[2];
    Range first_range;
    Progress progress;
  };

  // Every thread of the cluster must call it. It waits for the prior kernel.
  MLA_DEVICE static void run(const Topk& t, int row) {
    smem().histograms[0].clear();
    __syncthreads();
    wait_for_prior_kernel();
    allow_next_kernel();
    RowSearch search(t, row);
    search.write_list(search.find_threshold());
    // The other blocks may still be reading this one's histogram.
    if (Cluster::blocks() > 1) Cluster::sync();
  }

 private:
  static constexpr int kWaveScores = kOwn * kWaveLanes;
  static_assert(kOwn <= kWaveLanes, "each lane lists at most one of its wave's runs of scores");

  MLA_DEVICE static SharedStorage& smem() { return smem_as<SharedStorage>(); }

  MLA_DEVICE RowSearch(const Topk& t, int row)
      : t_(t),
        row_(row),
        scores_(t.scores + row * t.scores_stride),
        pages_(t.tables != nullptr ? t.tables[row] : nullptr),
        length_(t.length(row)) {
    const int size = round_up(ceil_div(length_, Cluster::blocks()), kWaveScores);
    share_ = {Cluster::rank() * size, min((Cluster::rank() + 1) * size, length_)};
  }

  MLA_DEVICE bool is_held() const { return share_.end - share_.begin <= kRoundScores; }

  // Returns where the wave's scores start, in the round that starts at `first`.
  MLA_DEVICE static int wave_begin(int first) { return first + wave_index() * kWaveScores; }

  // Loads the ranks of the wave's kOwn runs of kWaveLanes scores.
  MLA_DEVICE void load(int begin) {
    const float* own = scores_ + begin + lane_index();
    float scores[kOwn];
    if (kWaveScores <= share_.end - begin) {
      MLA_UNROLL
      for (int i = 0; i < kOwn; ++i) scores[i] = own[i * kWaveLanes];
    } else {
      MLA_UNROLL
      for (int i = 0; i < kOwn; ++i)
        scores[i] =
            i * kWaveLanes < share_.end - begin - lane_index() ? own[i * kWaveLanes] : -kInfinity;
    }
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) ranks_[i] = rank_of(scores[i]);
  }

  // The highest of a wave's samples is near the threshold, unless much of the row is chosen.
  MLA_DEVICE Range first_range(float sample) const {
    const float highest =
        over_lanes<kWaveLanes>(sample, [](float a, float b) { return fmaxf(a, b); });
    return length_ / 4 > t_.k ? Range(t_.k, rank_of(highest)) : Range(t_.k);
  }

  MLA_DEVICE Progress find_threshold() {
    const float sample = length_ > 0 ? scores_[length_ / kWaveLanes * lane_index()] : 0;
    if (is_held() && wave_begin(share_.begin) < share_.end) load(wave_begin(share_.begin));
    Range threshold = first_range(sample);
    if (thread_index() == 0) {
      smem().first_range = threshold;
      smem().progress = {threshold, 0, {}, false};
    }
    MLA_NO_UNROLL
    for (int pass = 0;; ++pass) {
      Histogram& histogram = smem().histograms[pass % 2];
      MLA_NO_UNROLL
      for (int begin = wave_begin(share_.begin); begin < share_.end; begin += kRoundScores) {
        if (!is_held()) load(begin);
        count_digits(threshold, histogram);
      }
      histogram.publish();
      smem().histograms[(pass + 1) % 2].clear();
      if (wave_index() == 0) advance(histogram, threshold, pass == 0);
      __syncthreads();
      if (smem().progress.is_settled) return smem().progress;
      threshold = smem().progress.threshold;
    }
  }

  // After the first pass few ranks are in the range, so it skips runs that have none.
  MLA_DEVICE void count_digits(const Range& threshold, Histogram& histogram) const {
    constexpr int kTogether = 8;
    MLA_UNROLL
    for (int first = 0; first < kOwn; first += kTogether) {
      bool holds_any = false;
      MLA_UNROLL
      for (int i = first; i < first + kTogether; ++i) holds_any |= threshold.holds(ranks_[i]);
      if (!any_lane(holds_any)) continue;
      MLA_UNROLL
      for (int i = first; i < first + kTogether; ++i)
        histogram.count(threshold.digit(ranks_[i]), threshold.holds(ranks_[i]));
    }
  }

  // One whole wave must call it.
  MLA_DEVICE static void advance(Histogram& histogram, const Range& own, bool is_first) {
    Progress& progress = smem().progress;
    // The blocks must agree on the number of passes, even if something overwrites their samples.
    Range threshold = is_first ? Cluster::in_block(0, smem().first_range) : own;
    const FoundDigit found = histogram.find(own.wanted());
    if (lane_index() != 0) return;
    if (found.digit >= 0) {
      threshold.narrow(found.digit, found.above.all);
      progress = {threshold, progress.earlier_above + found.above.earlier, found.own,
                  !threshold.is_unsettled(found.own.all)};
    } else if (is_first && threshold.can_fall()) {
      threshold.fall(found.above.all);
      progress = {threshold, found.above.earlier, {}, false};
    } else {
      progress = {threshold, progress.earlier_above, found.above, true};
    }
  }

  // Lane i gets a bit for each rank of the wave's run i that passes the test.
  template <class Test>
  MLA_DEVICE LaneBits classify(int begin, Test test) const {
    LaneBits own = 0;
    if (begin >= share_.end) return own;
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const LaneBits run = lanes_where(test(ranks_[i]));
      if (lane_index() == i) own = run;
    }
    return own;
  }

  MLA_DEVICE void write_list(const Progress progress) {
    const Range& threshold = progress.threshold;
    int32_t* list = t_.indices + row_ * t_.indices_stride;
    const int count = t_.k - max(threshold.wanted() - progress.ties.all, 0);
    const int own = Cluster::rank() * kThreads + thread_index();
    if (own == 0 && t_.counts != nullptr) t_.counts[row_] = count;
    MLA_NO_UNROLL
    for (int i = count + own; i < t_.k; i += Cluster::blocks() * kThreads) list[i] = -1;

    int listed = progress.earlier_above + min(progress.ties.earlier, threshold.wanted());
    int ties_left = threshold.wanted() - progress.ties.earlier;
    int scans = 0;  // two take turns, since a scan needs a barrier between its uses
    MLA_NO_UNROLL
    for (int first = share_.begin; first < share_.end; first += kRoundScores) {
      const int begin = wave_begin(first);
      if (!is_held() && begin < share_.end) load(begin);
      LaneBits bits = classify(begin, [&](uint32_t rank) { return threshold.is_reached_by(rank); });
      if (progress.ties.all > threshold.wanted()) [[unlikely]] {
        LaneBits ties = classify(begin, [&](uint32_t rank) { return threshold.holds(rank); });
        const Prefix tied = smem().scans[scans++ % 2].sum(count_bits(ties));
        for (int taken = tied.before; ties != 0 && taken < ties_left; ++taken) ties &= ties - 1;
        bits &= ~ties;
        ties_left -= tied.total;
      }
      const Prefix chosen = smem().scans[scans++ % 2].sum(count_bits(bits));
      // More than k can be chosen only if something overwrites the scores during the call.
      for (int next = listed + chosen.before; bits != 0 && next < t_.k; bits &= bits - 1) {
        const int position = begin + lane_index() * kWaveLanes + lowest_lane(bits);
        list[next++] = pages_ != nullptr ? t_.slot(pages_, position) : position;
      }
      listed += chosen.total;
    }
  }

  const Topk& t_;
  int row_;
  const float* scores_;
  const int32_t* pages_;
  int length_;
  Span share_;
  uint32_t ranks_[kOwn] = {};
};

}  // namespace mla::gpu
