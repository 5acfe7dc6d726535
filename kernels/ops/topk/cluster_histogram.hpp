// A histogram that the blocks of a cluster count apart, each in its own smem, and search together.
//
// A search first finds the group of 64 digits that it wants, and then the digit, so it reads little
// of the other blocks' smem.
#pragma once

#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/cluster.hpp"
#include "kernels/gpu/team_sums.hpp"

namespace mla::gpu {

// A count over the whole cluster, and over the blocks before this one.
struct ClusterCount {
  int all = 0;
  int earlier = 0;

  MLA_DEVICE ClusterCount operator+(ClusterCount other) const {
    return {all + other.all, earlier + other.earlier};
  }
};

struct FoundDigit {
  int digit;           // -1 if the histogram has too few counts
  ClusterCount above;  // of the higher digits, or of all if none was found
  ClusterCount own;
};

template <int kDigits>
class ClusterHistogram {
 public:
  static constexpr int kOwnDigits = 4;
  static constexpr int kThreads = kDigits / kOwnDigits;

  // A block barrier must follow.
  MLA_DEVICE void clear() { own_counts() = {}; }

  // Counts a digit if it `is_wanted`. Each lane has a spare bin for the others, which is faster
  // than a branch.
  MLA_DEVICE void count(int digit, bool is_wanted) {
    atomicAdd(counts_ + (is_wanted ? digit : kDigits + lane_index()), 1);
  }

  // Ends the counting. Every thread of the cluster must call it.
  MLA_DEVICE void publish() {
    __syncthreads();
    const Vector<int, kOwnDigits> own = own_counts();
    const int total = over_lanes<kGroupThreads>(own.at[0] + own.at[1] + own.at[2] + own.at[3],
                                                [](int a, int b) { return a + b; });
    if (thread_index() % kGroupThreads == 0) group_counts_[thread_index() / kGroupThreads] = total;
    Cluster::sync();
  }

  // Finds the digit that has the `wanted`th highest count. One whole wave must call it.
  MLA_DEVICE FoundDigit find(int wanted) {
    const FoundDigit group = search<1>(group_counts_, kGroups, {}, wanted);
    if (group.digit < 0) return group;
    FoundDigit found =
        search<2>(counts_ + group.digit * kGroupDigits, kGroupDigits / 2, group.above, wanted);
    found.digit += group.digit * kGroupDigits;
    return found;
  }

 private:
  static constexpr int kGroupDigits = 64;
  static constexpr int kGroupThreads = kGroupDigits / kOwnDigits;
  static constexpr int kGroups = kDigits / kGroupDigits;
  static_assert(kGroups <= kWaveLanes, "a lane searches one group");

  MLA_DEVICE Vector<int, kOwnDigits>& own_counts() {
    return reinterpret_cast<Vector<int, kOwnDigits>*>(counts_)[thread_index()];
  }

  // Each of the first `lanes` lanes takes kCount bins, from the highest down. `above` counts what
  // is higher than all of them.
  template <int kCount>
  MLA_DEVICE static FoundDigit search(int* bins, int lanes, ClusterCount above, int wanted) {
    const int index = lanes - 1 - unhoisted_lane_index();
    ClusterCount counts[kCount];
    MLA_UNROLL
    for (int block = 0; block < kMaxClusterBlocks; ++block) {
      Vector<int, kCount> theirs{};
      if (block < Cluster::blocks() && index >= 0)
        theirs = Cluster::in_block(block, reinterpret_cast<Vector<int, kCount>*>(bins)[index]);
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i)
        counts[i] =
            counts[i] + ClusterCount{theirs.at[i], block < Cluster::rank() ? theirs.at[i] : 0};
    }
    int sum = 0;
    MLA_UNROLL
    for (const ClusterCount count : counts) sum += count.all;
    int reached = above.all + sum_lanes(sum).before;

    FoundDigit own{0, {}, {}};  // its `digit` counts the bins that are above the wanted one
    MLA_UNROLL
    for (int i = kCount - 1; i >= 0; --i) {
      if (reached + counts[i].all < wanted) {
        own.digit += index >= 0 ? 1 : 0;
        own.above = own.above + counts[i];
      } else if (reached < wanted) {
        own.own = counts[i];
      }
      reached += counts[i].all;
    }
    const auto total = [](ClusterCount count) -> ClusterCount {
      return {sum_over_wave(count.all), sum_over_wave(count.earlier)};
    };
    return {lanes * kCount - 1 - sum_over_wave(own.digit), above + total(own.above),
            total(own.own)};
  }

  alignas(Quad) int counts_[kDigits + kWaveLanes];
  int group_counts_[kGroups];
};

}  // namespace mla::gpu
