// How a block's threads hold the states of its channels, and all the arithmetic on those.
#pragma once

#include "kernels/gpu/wave.hpp"
#include "kernels/ops/scan/scan.hpp"

namespace mla::gpu {

inline constexpr int kScanThreads = 128;

// A block's channels, which are all in one group and one sequence.
struct ScanShare {
  ScanSequence sequence;
  int group;
  int first_channel;
  int channels;

  // Returns the channel of a row of the block. Rows past the last repeat the last.
  MLA_DEVICE int channel(int row) const { return first_channel + min(row, channels - 1); }
};

// kLanes lanes share a channel, and each has kOwnStates of its states in registers.
template <int kOwnStates, int kLanes>
class ScanStates {
 public:
  static constexpr int kOwn = kOwnStates;
  static constexpr int kStates = kOwn * kLanes;
  static constexpr int kChannels = kScanThreads / kLanes;

  // The lanes of two channels alternate. Smem serves a wide read twice as fast if neighbouring
  // lanes want the same values, and this order makes that hold both for a state's values and for a
  // channel's.
  MLA_DEVICE static int row() { return thread_index() / (2 * kLanes) * 2 + thread_index() % 2; }
  MLA_DEVICE static int state(int index) { return index * kLanes + thread_index() / 2 % kLanes; }
  MLA_DEVICE static int thread_of(int row, int lane) {
    return (row / 2 * kLanes + lane) * 2 + row % 2;
  }

  MLA_DEVICE ScanStates(const Scan& s, ScanShare share) : s_(s), share_(share) {
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const bool exists = state(i) < s.states;
      rates_[i] = exists ? s.rate_log2(share.channel(row()), state(i)) : 0.0F;
      states_[i] = exists
                       ? share.sequence.initial.read(s.state_index(share.channel(row()), state(i)))
                       : 0.0F;
    }
  }

  // Takes one state through a step, and adds to the lane's part of its output.
  MLA_DEVICE void advance(int index, float dt, float input, float b, float c, float& part) {
    states_[index] = fmaf(fast_exp2(dt * rates_[index]), states_[index], input * b);
    part = fmaf(states_[index], c, part);
  }

  // Returns the outputs of kCount steps. `part(lane)` gives each lane's partial sums for them.
  template <int kCount, class Part>
  MLA_DEVICE static Vector<float, kCount> output(Vector<float, kCount> u, float skip, Part part) {
    MLA_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const Vector<float, kCount> parts = part(lane);
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i)
        u.at[i] = lane == 0 ? fmaf(u.at[i], skip, parts.at[i]) : u.at[i] + parts.at[i];
    }
    return u;
  }

  MLA_DEVICE void store() const {
    if (share_.sequence.final.data == nullptr || row() >= share_.channels) return;
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      if (state(i) < s_.states)
        share_.sequence.final.write(s_.state_index(share_.channel(row()), state(i)), states_[i]);
    }
  }

 private:
  const Scan& s_;
  ScanShare share_;
  float rates_[kOwn];
  float states_[kOwn];
};

}  // namespace mla::gpu
