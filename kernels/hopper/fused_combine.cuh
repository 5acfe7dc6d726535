// The fused combine: split work items are combined in the launch that computed their partial
// results.
//
// When a block has finished its splits, it arrives at a global counter for each work item that it
// has a part of. If it has a share of that item's output, it waits for the other parts and then
// combines its share. The other blocks may not be running, if another kernel or a green context
// leaves the launch too few SMs. So a work item that nearly all workers have a part of gives its
// first workers no share, and those free their SMs at once. In case that is not enough, the wait
// has a timeout. A block that times out marks the counter, and the last block to arrive then
// combines everything, with the same bits. In batch-invariant mode a block also holds all the
// fixed-size splits of the work items between its two boundaries, and combines those alone.
//
// The producer finishes first, so it finds the work items and arrives at the counters, and the
// consumers combine. All warpgroups sync at kStoredBarrier once the partial results and the jobs
// are written. `decided_` protects a verdict, and kListBarrier hands over each of the work items in
// between.
#pragma once

#include "kernels/gpu/split_boundaries.hpp"
#include "kernels/hopper/combine.cuh"
#include "kernels/hopper/counter.cuh"
#include "kernels/hopper/producer_mainloop.cuh"

namespace mla::gpu::hopper {

class FusedCombine {
 public:
  // Runs the producer warpgroup: its mainloop, and then the preparation of the combine. The
  // mainloop gets `is_simple` as a constant. A simple call has its own copy of the code to the end,
  // since a short call stalls on every jump to cold code.
  MLA_DEVICE void produce_and_prepare(const Problem& p, const Schedule& s, PlanCheck& plan_check,
                                      bool is_simple, auto producer_mainloop) {
    if (!is_simple) {
      producer_mainloop(std::false_type());
      prepare(p, plan_check.followed(s));
    } else {
      producer_mainloop(std::true_type());
      prepare(p.as_simple(p.queries.sparse() ? Listing::kKeys : Listing::kNone),
              plan_check.followed(s));
    }
  }

  // Each consumer calls one of these two, which even out their registers, and then combine(). The
  // QK consumer syncs first: if it had no work, it could otherwise take registers that a PV
  // consumer has yet to claim.
  MLA_DEVICE static void join_as_qk_consumer() {
    sync_threads<kThreads>(kStoredBarrier);
    grow_registers<kCombineRegisters>();
  }

  MLA_DEVICE static void join_as_pv_consumer() {
    shrink_registers<kCombineRegisters>();
    sync_threads<kThreads>(kStoredBarrier);
  }

  MLA_DEVICE void combine(const Problem& p, const Schedule& s) {
    // A bit for each turn that has work. Turns 0 and 1 are this block's shares of its two work
    // items. Turns 2 and 3 are the whole items, in case another block timed out.
    uint32_t turns = 0;
    MLA_UNROLL
    for (int work_item = 0; work_item < kWorkItems; ++work_item)
      turns |= (jobs_[work_item].share.empty() ? 0U : 1U << work_item) |
               (jobs_[work_item].all.empty() ? 0U : 1U << (kWorkItems + work_item));
    // In batch-invariant mode, the work items between the boundaries come first, at turns -2 and
    // -1.
    MLA_NO_UNROLL
    for (int turn = p.invariant ? -2 : first_turn(turns); turn < 2 * kWorkItems;) {
      if (turn < 0) sync_threads<kCombineThreads + kWarpLanes>(kListBarrier);
      const int work_item = (turn < 0 ? kWorkItems : 0) + (turn % 2 != 0 ? 1 : 0);
      const CombineJob& job = jobs_[work_item];
      const auto ready = [&] {
        if (turn < 0) return true;
        decided_[work_item].wait(0);
        if (verdicts_[work_item] != Verdict::kAll) turns &= ~(1U << (kWorkItems + work_item));
        return verdicts_[work_item] == (turn < kWorkItems ? Verdict::kShare : Verdict::kAll);
      };
      const Span chunks = turn < kWorkItems ? job.share : job.all;
      if (!chunks.empty() && (turn < kWorkItems || ready()))
        job.shape.combine(p, s, job.work_item, chunks, ready);
      if (turn >= 0) turns &= ~(1U << turn);
      turn = turn >= 0 || chunks.empty() ? first_turn(turns) : turn ^ 1;
    }
  }

 private:
  static constexpr int kWorkItems = 2;  // the work items at a worker's two boundaries
  static constexpr int kCombineThreads = kProducerGroup * kGroupThreads;
  static constexpr int kCombineRegisters = 152;
  static constexpr int kStoredBarrier = 2;
  static constexpr int kListBarrier = 3;
  static constexpr int64_t kPatienceCycles = int64_t{256} * 1024;

  // A counter holds the number of arrivals, and a bit that says that a block timed out.
  static constexpr uint32_t kArrivalMask = 2 * kPlanBoundaries - 1;
  static constexpr uint32_t kAbandoned = 2 * kPlanBoundaries;
  using Counter = GlobalCounter<2 * kAbandoned>;

  using Shape = CombineShape<kCombineThreads>;

  struct CombineJob {
    SplitWorkItem work_item;
    BoundaryRange boundaries;
    Span all;  // the output chunks of this block's rows; empty if the block does not arrive
    Span share;
    Shape shape;
  };

  enum class Verdict { kNothing, kShare, kAll };

  MLA_DEVICE static int first_turn(uint32_t turns) {
    return __ffs(static_cast<int>(turns | 1U << 2 * kWorkItems)) - 1;
  }

  // Returns the job of block `place` among the `helpers` blocks that share a work item's output. A
  // block at a negative place has no share.
  MLA_DEVICE static CombineJob job_in(const Problem& p, const Schedule& s,
                                      const SplitBoundary& boundary, BoundaryRange boundaries,
                                      int place, int helpers) {
    const SplitWorkItem work_item = SplitWorkItem::of(p, s, boundary, boundaries);
    const int first_row = static_cast<int>(blockIdx.x) * s.block_rows;
    const int rows = clamp(work_item.block.rows - first_row, 0, s.block_rows);
    const int even = ceil_div(rows * kRowChunks, helpers);
    const Shape shape(work_item.parts(), even, p.invariant);
    const int share = round_up(even, shape.grain());
    const Span all{first_row * kRowChunks, (first_row + rows) * kRowChunks};
    const int begin = place < 0 ? all.end : all.begin + place * share;
    return {work_item, boundaries, all, {begin, min(begin + share, all.end)}, shape};
  }

  // Returns the job at the boundary where the block starts, or with `at_end`, where it stops. Every
  // lane of the warp must call it.
  MLA_DEVICE static CombineJob find_job(const Problem& p, const Schedule& s, int at_end) {
    const int index = static_cast<int>(blockIdx.y) + at_end;
    const SplitBoundary boundary = s.boundary(index);
    const BoundaryRange boundaries = find_boundaries(p, s, boundary);
    const int place = index - boundaries.first + 1 - at_end;
    // A block that starts and stops inside the same work item arrives only once.
    if (boundaries.count == 0 || (at_end == 0 && place < boundaries.count)) return {};
    // The item's last worker takes a share only if it has no share of the next item.
    const int helpers =
        boundaries.count + (s.boundary(boundaries.first + boundaries.count).tile == 0 ? 1 : 0);
    const int leaving = 4 * helpers > 3 * s.workers ? helpers / 5 : 0;
    return job_in(p, s, boundary, boundaries, place - leaving, helpers - leaving);
  }

  // Finds the block's jobs and arrives at their counters. Warps 0 and 1 take one work item each.
  MLA_DEVICE void prepare(const Problem& p, const Schedule& s) {
    const int warp = uniform(warp_in_group());
    if (warp == kWorkItems && p.invariant) {
      list_own_work_items(p, s);
      return;
    }
    const bool arrives = warp < kWorkItems && lane_index() == 0;
    uint64_t word = 0;
    if (warp < kWorkItems) {
      const CombineJob job = find_job(p, s, warp);
      if (arrives) {
        jobs_[warp] = job;
        decided_[warp].init(1);
        if (!job.all.empty()) word = counter_of(s, job).peek();
      }
    }
    sync_threads<kThreads>(kStoredBarrier);
    if (!arrives || jobs_[warp].all.empty()) return;
    counter_of(s, jobs_[warp]).replace_garbage(word);
    verdicts_[warp] = arrive_and_wait(p, s, jobs_[warp]);
    decided_[warp].arrive_if(true);
  }

  // Hands the consumers the work items between the block's boundaries, finding each while the one
  // before is combined. Every lane of the warp must call it.
  MLA_DEVICE void list_own_work_items(const Problem& p, const Schedule& s) {
    signal_threads<kThreads>(kStoredBarrier);
    SplitBoundary at = s.boundary(static_cast<int>(blockIdx.y));
    SplitBoundary end = s.boundary(static_cast<int>(blockIdx.y) + 1);
    at = {at.request, at.group + (at.tile > 0 && at.group < INT32_MAX ? 1 : 0), 0};
    end.tile = 0;
    for (int slot = 0;;) {
      const bool is_done = !at.before(end);
      const CombineJob job = is_done ? CombineJob{} : job_in(p, s, at, {}, 0, 1);
      at = job.work_item.block.rows > 0 ? SplitBoundary{at.request, at.group + 1, 0}
                                        : SplitBoundary{at.request + 1, 0, 0};
      if (!is_done && job.all.empty()) continue;
      if (lane_index() == 0) jobs_[kWorkItems + slot] = job;
      __syncwarp();
      sync_threads<kCombineThreads + kWarpLanes>(kListBarrier);
      if (is_done) return;
      slot ^= 1;
    }
  }

  // A work item uses the counter of the block that has the same rows in the item's first worker.
  MLA_DEVICE static Counter counter_of(const Schedule& s, const CombineJob& job) {
    return {s.scratch,
            (job.boundaries.first - 1) * s.blocks_per_worker + static_cast<int>(blockIdx.x)};
  }

  MLA_DEVICE static Verdict arrive_and_wait(const Problem& p, const Schedule& s,
                                            const CombineJob& job) {
    const Counter counter = counter_of(s, job);
    const auto workers = static_cast<uint32_t>(job.boundaries.count + 1);

    uint64_t seen = counter.increment();
    if ((seen & kArrivalMask) >= workers) {
      counter.reset();
      if ((seen & kArrivalMask) > workers) p.faults.raise(Fault::kPlan);
      return (seen & kAbandoned) != 0 ? Verdict::kAll : Verdict::kShare;
    }
    if (job.share.empty()) return Verdict::kNothing;
    const int64_t deadline = clock64() + kPatienceCycles;
    while (seen != 0 && (seen & kArrivalMask) != workers) {
      if (clock64() > deadline && counter.replace(seen, seen | kAbandoned))
        return Verdict::kNothing;
      seen = counter.read();
    }
    return Verdict::kShare;
  }

  CombineJob jobs_[kWorkItems + 2];
  Verdict verdicts_[kWorkItems];
  Barrier decided_[kWorkItems];
};

}  // namespace mla::gpu::hopper
