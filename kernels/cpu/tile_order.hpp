// The order in which a CPU split takes its keys.
#pragma once

#include <numbers>
#include <numeric>

#include "kernels/common/scheduler/split.hpp"

namespace mla::cpu {

// A bias may hide most of a request's keys, as where one cache holds many sequences, and the
// planner cannot see which. So the splits of such a work item do not take ranges of its tiles, but
// the same ranges of a permutation that spreads any run of tiles evenly: multiples of a
// golden-ratio step.
class TileOrder {
 public:
  TileOrder(const Problem& p, const Split& split) : p_(p), split_(split) {
    const KeyRun& run = split.runs[0];
    if (!p.bias.exists() || !split.is_partial() || p.invariant ||
        p.queries.listing != Listing::kNone || run.empty())
      return;
    origin_ = run.begin - round_up(max(run.begin - run.wanted.begin, 0), kTileKeys);
    tiles_ = ceil_div(run.wanted.end - origin_, kTileKeys);
    step_ = static_cast<int>(tiles_ / std::numbers::phi);
    while (std::gcd(step_, tiles_) != 1) ++step_;
  }

  // Returns the keys that the split takes in place of those from `key` of one of its runs. Only the
  // first kTileKeys of them count.
  KeyRun at(KeyRun run, int key) const {
    if (tiles_ == 0 || key >= run.end) return split_.from(p_, run, key);
    run.begin = origin_ +
                static_cast<int>(int64_t{(key - origin_) / kTileKeys} * step_ % tiles_) * kTileKeys;
    run.end = run.wanted.end;
    return run;
  }

 private:
  const Problem& p_;
  const Split& split_;
  int origin_ = 0;  // the first key of the work item's first tile
  int tiles_ = 0;   // of the work item, or 0 if they are taken in order
  int step_ = 0;
};

}  // namespace mla::cpu
