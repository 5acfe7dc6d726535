// Reducing a long row to a few thousand candidates in smem, which include its k best scores. It
// reads the row twice with a few instructions for each score, where a radix select needs four
// passes with an atomic each.
//
// The first pass takes the maxima of kGroups interleaved groups of scores. At least k scores reach
// the k-th largest of those maxima, and seldom many more. The second pass lists them in order. The
// blocks of a cluster share out both passes, and the first block gets all the candidates.
//
// `scores` in smem holds the maxima and then the candidates. The cluster's three barriers publish
// the maxima, each block's number of candidates, and the candidates.
#pragma once

#include "kernels/gpu/cluster.hpp"
#include "kernels/ops/topk/row_search.hpp"

namespace mla::gpu {

class RowFilter {
 public:
  using Search = RowSearch<11>;
  static constexpr int kThreads = Search::kThreads;
  static constexpr int kGroups = kMaxClusterBlocks * kThreads;
  static constexpr int kRoom = 6656;
  // With this k, about 4,000 scores of a random row reach the k-th largest maximum.
  static constexpr int kMaxK = kGroups * 5 / 8;

  struct SharedStorage {
    Search::SharedStorage search;
    float scores[kRoom];
    int32_t positions[kRoom];
    int counts[kMaxClusterBlocks];
  };

  MLA_DEVICE RowFilter(SharedStorage& smem, const float* scores, int length)
      : smem_(smem), scores_(scores), length_(length) {}

  // Returns the number of candidates. If that is over kRoom, as it is with many ties, smem holds
  // none. Every block of the cluster must call it, after a barrier of the cluster.
  MLA_DEVICE int run(int k) const {
    share_maxima();
    Cluster::sync();
    Search search(smem_.search, smem_.scores, kGroups, k);
    search.find_threshold(kGroups / 8);
    const int own = list_own(search.least());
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

 private:
  static constexpr int kAtOnce = 32;  // the loads that a thread has in flight

  // Loads kAtOnce scores that are `step` apart. Those from `end` on are -infinity.
  MLA_DEVICE Vector<float, kAtOnce> load(int first, int step, int end) const {
    Vector<float, kAtOnce> scores;
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      scores.at[i] = i * step < end - first ? scores_[first + i * step] : -kInfinity;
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

  // Lists the positions in this block's share of the row whose scores reach `least`, and returns
  // their number.
  MLA_DEVICE int list_own(float least) const {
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
        const LaneBits run = lanes_where(scores.at[i] >= least);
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
    constexpr int kOwn = kRoom / kThreads;
    SharedStorage& all = Cluster::in_block(0, smem_);
    int positions[kOwn];
    float scores[kOwn];
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int index = i * kThreads + thread_index();
      positions[i] = index < count ? smem_.positions[index] : -1;
      scores[i] = index < count ? scores_[positions[i]] : 0;
    }
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (positions[i] < 0) continue;
      all.positions[first + i * kThreads + thread_index()] = positions[i];
      all.scores[first + i * kThreads + thread_index()] = scores[i];
    }
  }

  SharedStorage& smem_;
  const float* scores_;
  int length_;
};

}  // namespace mla::gpu
