// Top-k of a long row. It reads the row twice with a few instructions for each score, where a radix
// select needs four passes with an atomic each.
//
// The first pass takes the maxima of kGroups interleaved groups of scores. At least k scores reach
// the k-th largest of those maxima, and seldom many more. The second pass lists those candidates in
// order. The blocks of a cluster share out both passes. The first block then gets all the
// candidates, and chooses among them in registers.
//
// `scores` in smem holds the maxima and then the candidates. The cluster's three barriers publish
// the maxima, each block's number of candidates, and the candidates.
#pragma once

#include "kernels/gpu/cluster.hpp"
#include "kernels/ops/topk/row_search.hpp"

namespace mla::gpu {

class RowFilter {
 public:
  static constexpr int kDigitBits = 11;
  using Search = RowSearch<kDigitBits>;
  static constexpr int kThreads = Search::kThreads;
  static constexpr int kGroups = kMaxClusterBlocks * kThreads;
  static constexpr int kRoom = 12 * kThreads;
  // With this k, about 4,000 scores of a random row reach the k-th largest maximum.
  static constexpr int kMaxK = kGroups * 5 / 8;

  struct SharedStorage {
    Search::SharedStorage search;
    alignas(Quad) float scores[kRoom];
    alignas(Quad) int32_t positions[kRoom];
    float largest[kThreads / kWaveLanes];  // of each wave's maxima
    int counts[kMaxClusterBlocks];
  };

  MLA_DEVICE RowFilter(SharedStorage& smem, const float* scores, int length)
      : smem_(smem), scores_(scores), length_(length) {}

  // Returns the number of candidates. If that is over kRoom, as it is with many ties, smem holds
  // none. Every block of the cluster must call it, after a barrier of the cluster.
  MLA_DEVICE int find_candidates(int k) {
    share_maxima();
    Cluster::sync();
    bound_candidates(k);
    const int own = list_own();
    if (thread_index() < Cluster::blocks())
      Cluster::in_block(thread_index(), smem_.counts[Cluster::rank()]) = own;
    Cluster::sync();

    Prefix place{0, 0};
    for (int block = 0; block < Cluster::blocks(); ++block) {
      place.before += block < Cluster::rank() ? smem_.counts[block] : 0;
      place.total += smem_.counts[block];
    }
    if (place.total <= kRoom) hand_over(own, place.before);
    Cluster::sync();
    return place.total;
  }

  // Leaves the positions of the k best of `count` candidates at the start of `positions` in smem,
  // in order. Returns their number.
  MLA_DEVICE int choose(int count, int k) const {
    constexpr int kOwn = kRoom / kThreads;
    const int first = thread_index() * kOwn;
    const auto scores = reinterpret_cast<const Vector<float, kOwn>&>(smem_.scores[first]);
    const auto positions = reinterpret_cast<const Vector<int32_t, kOwn>&>(smem_.positions[first]);
    uint32_t ranks[kOwn];
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) ranks[i] = first + i < count ? rank_of(scores.at[i]) : 0;
    Threshold<kDigitBits> threshold(k, least_, largest_);
    narrow(threshold, ranks, count, 0, first < count);

    // One scan counts the scores above the threshold in its low half, and the ties in its high
    // half.
    constexpr int kTie = 1 << 16;
    int own = 0;
    MLA_UNROLL
    for (const uint32_t rank : ranks)
      own += threshold.holds(rank) ? kTie : threshold.is_below(rank) ? 1 : 0;
    const Prefix earlier = smem_.search.ties.sum(own);
    int ties_left = threshold.wanted() - earlier.before / kTie;
    int next = earlier.before % kTie + min(earlier.before / kTie, threshold.wanted());
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (threshold.holds(ranks[i]) ? ties_left-- > 0 : threshold.is_below(ranks[i]))
        smem_.positions[next++] = positions.at[i];
    }
    __syncthreads();
    return earlier.total % kTie + min(earlier.total / kTie, threshold.wanted());
  }

 private:
  static constexpr int kAtOnce = 32;  // the loads that a thread has in flight

  // Loads kAtOnce scores that are `step` apart. Those from `end` on are -infinity.
  MLA_DEVICE Vector<float, kAtOnce> load(int first, int step, int end) const {
    Vector<float, kAtOnce> scores;
    const float* own = scores_ + first;
    if ((kAtOnce - 1) * step < end - first) {
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) scores.at[i] = own[i * step];
      return scores;
    }
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      scores.at[i] = i * step < end - first ? own[i * step] : -kInfinity;
    return scores;
  }

  // Score i belongs to group i % kGroups, so that a run of high scores raises many maxima.
  MLA_DEVICE void share_maxima() const {
    constexpr int kOwn = kMaxClusterBlocks;
    const int step = Cluster::blocks() * kThreads;
    const int own_first = Cluster::rank() * kThreads + thread_index();
    float maxima[kOwn];
    MLA_UNROLL
    for (float& maximum : maxima) maximum = -kInfinity;
    MLA_NO_UNROLL
    for (int first = own_first; first < length_; first += kAtOnce * step) {
      const auto scores = load(first, step, length_);
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) maxima[i % kOwn] = fmaxf(maxima[i % kOwn], scores.at[i]);
    }
    // In a larger cluster a thread has fewer groups. This leaves each one's maximum in as many
    // places of the array as there are blocks to send it to.
    MLA_UNROLL
    for (int mask = kOwn / 2; mask > 0; mask /= 2) {
      MLA_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        if (mask * Cluster::blocks() >= kOwn) maxima[i] = fmaxf(maxima[i], maxima[i ^ mask]);
      }
    }
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int index = own_first + i * step;
      Cluster::in_block(index / kGroups, smem_.scores[index % kGroups]) = maxima[i];
    }
  }

  template <int kCount>
  MLA_DEVICE void narrow(Threshold<kDigitBits>& threshold, const uint32_t (&ranks)[kCount],
                         int count, int slack, bool has_any) const {
    smem_.search.passes.narrow(threshold, count, slack, [&](int* counts) MLA_INLINE_LAMBDA {
      if (!has_any) return;
      MLA_UNROLL
      for (const uint32_t rank : ranks) {
        if (threshold.holds(rank)) atomicAdd(counts + threshold.digit(rank), 1);
      }
    });
  }

  // Finds the row's largest score, and a score that at least k of the groups' maxima reach.
  MLA_DEVICE void bound_candidates(int k) {
    uint32_t ranks[kGroups / kThreads];
    float largest = -kInfinity;
    MLA_UNROLL
    for (int i = 0; i < kGroups / kThreads; ++i) {
      const float maximum = smem_.scores[i * kThreads + thread_index()];
      ranks[i] = rank_of(maximum);
      largest = fmaxf(largest, maximum);
    }
    const auto over_lanes = [](float value) {
      MLA_UNROLL
      for (int mask = 1; mask < kWaveLanes; mask *= 2)
        value = fmaxf(value, shuffle_xor(value, mask));
      return value;
    };
    largest = over_lanes(largest);
    if (lane_index() == 0) smem_.largest[thread_index() / kWaveLanes] = largest;
    Threshold<kDigitBits> threshold(k);
    narrow(threshold, ranks, kGroups, kGroups / 8, true);
    least_ = threshold.least();
    largest_ = over_lanes(smem_.largest[lane_index() % (kThreads / kWaveLanes)]);
  }

  // Lists the positions in this block's share of the row whose scores reach least_, and returns
  // their number.
  MLA_DEVICE int list_own() const {
    constexpr int kWaveScores = kAtOnce * kWaveLanes;
    const int share = round_up(ceil_div(length_, Cluster::blocks()), kWaveLanes);
    const int end = min((Cluster::rank() + 1) * share, length_);
    int listed = 0;
    bool is_odd = false;
    MLA_NO_UNROLL
    for (int first = Cluster::rank() * share; first < end; first += kAtOnce * kThreads) {
      const int begin = first + wave_index() * kWaveScores;
      const auto scores = load(begin + lane_index(), kWaveLanes, end);
      LaneBits bits = 0;  // lane i gets those of the wave's run i
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const LaneBits run = lanes_where(scores.at[i] >= least_);
        if (lane_index() == i) bits = run;
      }
      // The rounds take turns with two scans, since a scan needs a barrier between its uses.
      is_odd = !is_odd;
      const Prefix found = (is_odd ? smem_.search.ties : smem_.search.chosen).sum(count_bits(bits));
      for (int next = listed + found.before; bits != 0 && next < kRoom; bits &= bits - 1)
        smem_.positions[next++] = begin + lane_index() * kWaveLanes + lowest_lane(bits);
      listed += found.total;
    }
    return listed;
  }

  // Gives the cluster's first block this block's `count` candidates, from index `first` on.
  MLA_DEVICE void hand_over(int count, int first) const {
    constexpr int kTogether = 3;  // so that one load does not wait for the one before
    SharedStorage& all = Cluster::in_block(0, smem_);
    MLA_NO_UNROLL
    for (int begin = thread_index(); begin < count; begin += kTogether * kThreads) {
      int positions[kTogether];
      float scores[kTogether];
      MLA_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        positions[i] = smem_.positions[begin + i * kThreads < count ? begin + i * kThreads : begin];
        scores[i] = scores_[positions[i]];
      }
      MLA_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        if (begin + i * kThreads >= count) break;
        all.positions[first + begin + i * kThreads] = positions[i];
        all.scores[first + begin + i * kThreads] = scores[i];
      }
    }
  }

  SharedStorage& smem_;
  const float* scores_;
  int length_;
  float least_ = 0;  // no candidate is under this
  float largest_ = 0;
};

}  // namespace mla::gpu
