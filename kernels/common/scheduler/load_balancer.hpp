// Choosing the cuts of a batch-invariant plan.
//
// Pieces are coarse, so rounding even shares to them can leave a worker a whole piece over. Instead
// the workers are filled in turn up to a limit, and the least limit that needs no more workers than
// there are is found by trying many.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"

namespace mla {

// The pieces of all a request's units.
struct alignas(16) Stack {
  int pieces;
  int unit_pieces;
  float cost;  // of each, in tiles
  float per_cost;

  MLA_INLINE static Stack of(const Problem& p, const Schedule& s, int request) {
    const QueryRange queries = p.queries_of(request);
    const Pieces pieces = Pieces::of(p, request, queries);
    // Half of a unit's overhead is writing it out, which each piece repeats. A merge is a whole
    // one.
    const int halves = pieces.count > 1 ? pieces.count + 3 : 2;
    const float overhead = static_cast<float>(s.unit_cost * halves) / 2;
    const float cost =
        (static_cast<float>(pieces.tiles) + overhead) / static_cast<float>(pieces.count);
    return {greater(s.groups(p, queries), 1) * pieces.count, pieces.count, cost, 1 / cost};
  }

  MLA_INLINE int fitting(float room) const {
    return static_cast<int>(clamp(room * per_cost, 0.0F, static_cast<float>(kMaxKeys)));
  }
};

// The worker that is being filled.
struct Hand {
  int worker;
  float load;
};

class Dealer {
 public:
  static constexpr int kLimits = 256;

  // Takes the `attempt`th limit. The last is high enough for any stacks.
  MLA_INLINE Dealer(const Schedule& s, const Stack* stacks, int attempt)
      : stacks_(stacks), count_(s.end_request - s.first_request) {
    float total = 0;
    float dearest = 0;
    for (int index = 0; index < count_; ++index) {
      total += static_cast<float>(stacks[index].pieces) * stacks[index].cost;
      dearest = fmaxf(dearest, stacks[index].cost);
    }
    limit_ = fmaxf(total / static_cast<float>(s.workers), dearest) +
             dearest * static_cast<float>(attempt + 1) / kLimits;
  }

  // Returns the workers that get any work, and unless `hands` is null, where each stack began.
  MLA_INLINE int deal(Hand* hands) const {
    Hand hand{};
    for (int index = 0; index < count_; ++index) {
      const Stack stack = stacks_[index];
      if (hands != nullptr) hands[index] = hand;
      const int rest = stack.pieces - stack.fitting(limit_ - hand.load);
      if (rest <= 0) {
        hand.load += static_cast<float>(stack.pieces) * stack.cost;
        continue;
      }
      const int full = greater(stack.fitting(limit_), 1);
      const int filled = rest <= full ? 0 : (rest - 1) / full;
      hand = {hand.worker + filled + 1, static_cast<float>(rest - filled * full) * stack.cost};
    }
    return hand.worker + 1;
  }

  // Where a worker starts, if deal() counted it.
  MLA_INLINE Cut cut(const Schedule& s, const Hand* hands, int worker) const {
    int index = 0;
    MLA_UNROLL
    for (int step = kLaunchRequests / 2; step > 0; step /= 2) {
      if (index + step < count_ && hands[index + step].worker < worker) index += step;
    }
    const Stack stack = stacks_[index];
    const int piece =
        worker == 0 ? 0
                    : stack.fitting(limit_ - hands[index].load) +
                          (worker - hands[index].worker - 1) * greater(stack.fitting(limit_), 1);
    return {s.first_request + index, piece / stack.unit_pieces, piece % stack.unit_pieces};
  }

 private:
  const Stack* stacks_;
  int count_;
  float limit_;
};

}  // namespace mla
