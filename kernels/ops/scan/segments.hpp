// A scan that is parallel over steps. A segment's last state is linear in its first, so a first
// pass scans every segment from zero, the steps here carry the true states across the segments, and
// a second pass scans them again from those.
#pragma once

#include "kernels/ops/scan/scan.hpp"

namespace mla {

// Sums dt over each segment of each channel, which gives the decay of a state across it.
struct SumTimeSteps {
  Scan s;

  int64_t count() const { return int64_t{s.sequences()} * s.channels; }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [sequence, channel] = Cell(index, s.channels);
    const ScanSequence own = s.sequence(static_cast<int>(sequence));
    double sum = 0;
    MLA_NO_UNROLL
    for (int step = 0; step < own.steps; ++step) sum += s.time_step(own, channel, step);
    s.segment_times[index] = static_cast<float>(sum);
  }
};

// Replaces each segment's last state, as scanned from zero, by its true first state.
struct CarryStates {
  Scan s;

  int64_t count() const { return int64_t{s.batch} * s.channels * s.states; }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [row, state] = Cell(index, s.states);
    const auto [request, channel] = Cell(row, s.channels);
    const ScanSequence own = s.request(static_cast<int>(request));
    float h = own.initial.read(s.state_index(channel, state));
    MLA_NO_UNROLL
    for (int segment = 0; own.exists && segment < s.segments.value(); ++segment) {
      const int64_t at = (request * s.segments.value() + segment) * s.channels + channel;
      const float added = s.carries[at * s.states + state];
      s.carries[at * s.states + state] = h;
      h = fmaf(fast_exp2(s.segment_times[at] * s.rate_log2(channel, state)), h, added);
    }
  }
};

// Runs a whole call. `scan` scans every sequence of one pass.
template <class ScanSequences, class ForEachItem>
void scan_in_passes(Scan s, ScanSequences scan, ForEachItem for_each_item) {
  if (s.segments.value() > 1) {
    s.pass = ScanPass::kSegmentEnds;
    scan(s);
    for_each_item(SumTimeSteps{s});
    for_each_item(CarryStates{s});
    s.pass = ScanPass::kSegments;
  }
  scan(s);
}

}  // namespace mla
