// Replacing a stale plan inside the attention kernel, where a launch for that would slow every
// call.
//
// One warpgroup, which is idle until the first tile, compares the call's lengths with the plan's
// notes, and publishes its verdict with `checked_`. If they have drifted, the producer divides the
// batch into even shares, and writes those boundaries to the workspace. Every block finds the same
// ones and writes them all, so no block waits for another.
#pragma once

#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/plan_notes.hpp"
#include "kernels/gpu/sm90/barriers.cuh"

namespace mla::gpu::hopper {

class PlanCheck {
 public:
  MLA_DEVICE void init() { checked_.init(kGroupThreads); }

  // One whole warpgroup must call it.
  MLA_DEVICE void run(const Problem& p, const Schedule& s) {
    static_assert(kNotedSlots == kGroupThreads, "a thread checks one slot");
    if (s.spare_boundaries == nullptr) return;
    const int slot = unhoisted_thread_in_group();
    bool is_stale = false;
    // The first round is a guess, which only warms the caches of code and data while the prior
    // kernel ends. It bypasses L1, to leave nothing stale there.
    MLA_NO_UNROLL
    for (bool is_guess = true;; is_guess = false) {
      const auto read = [&](const auto* from) {
        return is_guess ? __ldcg(from) : load_global(from);
      };
      const float noted = read(&s.boundaries[slot].note);
      const float share = read(&s.boundaries[kShareNote].note);
      is_stale =
          any_in_warpgroup<kBarrier>(has_drifted(load_of_slot(p, s, slot, read), noted, share));
      if (!is_guess) break;
      wait_for_prior_kernel();
    }
    if (slot == 0) is_stale_ = is_stale;
    checked_.arrive();
  }

  // Waits for the verdict. Every lane of a warp must call it.
  MLA_DEVICE bool is_stale(const Schedule& s) {
    if (s.spare_boundaries == nullptr) return false;
    checked_.wait(0);
    return any_lane(is_stale_);
  }

  // Returns the schedule with the boundaries that the launch follows. If the plan is stale, that
  // must be after replan().
  MLA_DEVICE Schedule followed(Schedule s) {
    if (is_stale(s)) s.boundaries = s.spare_boundaries;
    return s;
  }

  // Writes new boundaries in place of a stale plan. The whole producer warpgroup must call it.
  //
  // Each warp scans the whole batch in every round. The first round gives the size of a share, and
  // in each later one a thread finds one boundary.
  MLA_DEVICE static void replan(const Problem& p, const Schedule& s) {
    // A larger load only costs balance, and this keeps all sums inside an int.
    const int max_load = (1 << 30) / s.end_request;
    int share = 0;
    MLA_NO_UNROLL
    for (int first = -kGroupThreads; first < s.workers; first += kGroupThreads) {
      const int index = min(first + unhoisted_thread_in_group(), s.workers);
      SplitBoundary found = s.last_boundary();
      int total = 0;
      MLA_NO_UNROLL
      for (int request = lane_index(); any_lane(request < s.end_request); request += kWarpLanes) {
        const RoughLoad own = request < s.end_request
                                  ? RoughLoad::of(
                                        p, s, request, [](const int32_t* from) { return *from; })
                                  : RoughLoad{};
        const Prefix loads = sum_lanes(
            static_cast<int>(min<int64_t>(int64_t{own.work_items} * own.item_load, max_load)));
        const int target = index * share - total;
        int owner = 0;
        MLA_NO_UNROLL
        for (int step = kWarpLanes / 2; step > 0; step /= 2)
          owner += __shfl_sync(kAllLanes, loads.before, owner + step) <= target ? step : 0;
        const int within = target - __shfl_sync(kAllLanes, loads.before, owner);
        const int item_load = __shfl_sync(kAllLanes, own.item_load, owner);
        if (target >= 0 && target < loads.total)
          found = {request - lane_index() + owner, within / item_load,
                   max(within % item_load - RoughLoad::kOverhead, 0)};
        total += loads.total;
      }
      share = total / s.workers + 1;
      if (index >= 0 && index < s.workers) s.spare_boundaries[index] = found;
    }
    sync_warpgroup(kBarrier);
  }

 private:
  // The vote has ended before the verdict is published, so replan() can use the same barrier.
  static constexpr int kBarrier = 6;

  Barrier checked_;
  bool is_stale_;
};

}  // namespace mla::gpu::hopper
