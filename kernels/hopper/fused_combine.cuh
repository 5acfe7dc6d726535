// Merging divided units in the launch that computed their parts.
//
// When a block has done its segments, it signs in at a counter for each unit that it has a part of.
// If it has a share of that unit's output, it waits for the other parts and then merges its share.
// Nothing promises that the other blocks are running, so it waits only so long. It then leaves a
// mark instead, and whoever signs in last merges everything, to the same bits. In batch-invariant
// mode a block also has the pieces of the units in between, which it merges alone.
//
// The loader, which finishes first, finds the units and signs in; the other roles merge. All meet
// at kStoredBarrier once the parts and the duties are written, and `decided` protects a verdict.
// Each of the units in between is handed over at kListBarrier.
#pragma once

#include "kernels/gpu/split_boundaries.hpp"
#include "kernels/hopper/combine.cuh"
#include "kernels/hopper/counter.cuh"
#include "kernels/hopper/producer_mainloop.cuh"

namespace mla::gpu::hopper {

class Meeting {
 public:
  // All that the loader's warpgroup does. `feed` is told `is_simple` as a constant. Such a call
  // has code of its own to the end, since a short call waits for every jump.
  MLA_DEVICE void feed_and_arrange(const Problem& p, const Schedule& s, bool is_simple, auto feed) {
    if (!is_simple) {
      feed(std::false_type());
      arrange(p, s);
    } else {
      feed(std::true_type());
      arrange(p.as_simple(p.queries.sparse() ? Listing::kKeys : Listing::kNone), s);
    }
  }

  // The other roles call one of these two, which even out their registers, and then merge. A scorer
  // with no work must not take registers that an accumulator has yet to claim.
  MLA_DEVICE static void join_as_scorer() {
    sync_threads<kThreads>(kStoredBarrier);
    grow_registers<kMergeRegisters>();
  }

  MLA_DEVICE static void join_as_accumulator() {
    shrink_registers<kMergeRegisters>();
    sync_threads<kThreads>(kStoredBarrier);
  }

  MLA_DEVICE void merge(const Problem& p, const Schedule& s) {
    // A bit for each turn that has work: the shares of the two units, then their wholes.
    uint32_t turns = 0;
    MLA_UNROLL
    for (int unit = 0; unit < kUnits; ++unit)
      turns |= (duties_[unit].share.empty() ? 0U : 1U << unit) |
               (duties_[unit].all.empty() ? 0U : 1U << (kUnits + unit));
    // The units in between come first, at turns -2 and -1.
    MLA_NO_UNROLL
    for (int turn = p.invariant ? -2 : first_turn(turns); turn < 2 * kUnits;) {
      if (turn < 0) sync_threads<kMergeThreads + kWarpLanes>(kListBarrier);
      const int unit = (turn < 0 ? kUnits : 0) + (turn % 2 != 0 ? 1 : 0);
      const Duty& duty = duties_[unit];
      const auto ready = [&] {
        if (turn < 0) return true;
        decided_[unit].wait(0);
        if (verdicts_[unit] != Verdict::kAll) turns &= ~(1U << (kUnits + unit));
        return verdicts_[unit] == (turn < kUnits ? Verdict::kShare : Verdict::kAll);
      };
      const Span chunks = turn < kUnits ? duty.share : duty.all;
      if (!chunks.empty() && (turn < kUnits || ready()))
        duty.shape.merge(p, s, duty.unit, chunks, ready);
      if (turn >= 0) turns &= ~(1U << turn);
      turn = turn >= 0 || chunks.empty() ? first_turn(turns) : turn ^ 1;
    }
  }

 private:
  static constexpr int kUnits = 2;  // those of a worker's two cuts
  static constexpr int kMergeThreads = kLoaderGroup * kGroupThreads;
  static constexpr int kMergeRegisters = 152;
  static constexpr int kStoredBarrier = 2;
  static constexpr int kListBarrier = 3;
  static constexpr int64_t kPatienceCycles = int64_t{256} * 1024;

  // The fields of a count.
  static constexpr uint32_t kSigned = 2 * kPlanCuts - 1;
  static constexpr uint32_t kAbandoned = 2 * kPlanCuts;
  using Counter = GlobalCounter<2 * kAbandoned>;

  using Shape = MergeShape<kMergeThreads>;

  struct Duty {
    SplitUnit unit;
    CutRange cuts;
    Span all;  // the chunks in this block's rows; empty if it does not sign in
    Span share;
    Shape shape;
  };

  enum class Verdict { kNothing, kShare, kAll };

  MLA_DEVICE static int first_turn(uint32_t turns) {
    return __ffs(static_cast<int>(turns | 1U << 2 * kUnits)) - 1;
  }

  // For helper `place` of `helpers`.
  MLA_DEVICE static Duty duty_in(const Problem& p, const Schedule& s, const Cut& cut, CutRange cuts,
                                 int place, int helpers) {
    const SplitUnit unit = SplitUnit::of(p, s, cut, cuts);
    const int first_row = static_cast<int>(blockIdx.x) * s.block_rows;
    const int rows = clamp(unit.block.rows - first_row, 0, s.block_rows);
    const int even = ceil_div(rows * kRowChunks, helpers);
    const Shape shape(unit.parts(), even, p.invariant);
    const int share = round_up(even, shape.grain());
    const Span all{first_row * kRowChunks, (first_row + rows) * kRowChunks};
    const int begin = all.begin + place * share;
    return {unit, cuts, all, {begin, lesser(begin + share, all.end)}, shape};
  }

  // At the cut that the block starts from, or with `at_end`, stops at. For a whole warp.
  MLA_DEVICE static Duty find_duty(const Problem& p, const Schedule& s, int at_end) {
    const int index = static_cast<int>(blockIdx.y) + at_end;
    const Cut cut = s.cut(index);
    const CutRange cuts = find_cuts(p, s, cut);
    const int place = index - cuts.first + 1 - at_end;
    // A block that starts and stops in one unit signs in once.
    if (cuts.count == 0 || (at_end == 0 && place < cuts.count)) return {};
    // The unit's last worker has a share only if it has none of another.
    return duty_in(p, s, cut, cuts, place,
                   cuts.count + (s.cut(cuts.first + cuts.count).tile == 0 ? 1 : 0));
  }

  // The first warps take a unit each.
  MLA_DEVICE void arrange(const Problem& p, const Schedule& s) {
    const int warp = uniform(warp_in_group());
    if (warp == kUnits && p.invariant) {
      list_own_units(p, s);
      return;
    }
    const bool signs = warp < kUnits && lane_index() == 0;
    uint64_t word = 0;
    if (warp < kUnits) {
      const Duty duty = find_duty(p, s, warp);
      if (signs) {
        duties_[warp] = duty;
        decided_[warp].init(1);
        if (!duty.all.empty()) word = counter_of(s, duty).peek();
      }
    }
    sync_threads<kThreads>(kStoredBarrier);
    if (!signs || duties_[warp].all.empty()) return;
    counter_of(s, duties_[warp]).replace_garbage(word);
    verdicts_[warp] = sign_in(p, s, duties_[warp]);
    decided_[warp].arrive_if(true);
  }

  // For a whole warp. It finds each unit while the one before is merged.
  MLA_DEVICE void list_own_units(const Problem& p, const Schedule& s) {
    signal_threads<kThreads>(kStoredBarrier);
    Cut at = s.cut(static_cast<int>(blockIdx.y));
    Cut end = s.cut(static_cast<int>(blockIdx.y) + 1);
    at = {at.request, at.group + (at.tile > 0 && at.group < INT32_MAX ? 1 : 0), 0};
    end.tile = 0;
    for (int slot = 0;;) {
      const bool is_done = !at.before(end);
      const Duty duty = is_done ? Duty{} : duty_in(p, s, at, {}, 0, 1);
      at = duty.unit.block.rows > 0 ? Cut{at.request, at.group + 1, 0} : Cut{at.request + 1, 0, 0};
      if (!is_done && duty.all.empty()) continue;
      if (lane_index() == 0) duties_[kUnits + slot] = duty;
      __syncwarp();
      sync_threads<kMergeThreads + kWarpLanes>(kListBarrier);
      if (is_done) return;
      slot ^= 1;
    }
  }

  // That of the block with the same rows in the unit's first worker.
  MLA_DEVICE static Counter counter_of(const Schedule& s, const Duty& duty) {
    return {s.scratch, (duty.cuts.first - 1) * s.gang + static_cast<int>(blockIdx.x)};
  }

  MLA_DEVICE static Verdict sign_in(const Problem& p, const Schedule& s, const Duty& duty) {
    const Counter counter = counter_of(s, duty);
    const auto workers = static_cast<uint32_t>(duty.cuts.count + 1);

    uint64_t seen = counter.increment();
    if ((seen & kSigned) >= workers) {
      counter.reset();
      if ((seen & kSigned) > workers) p.faults.raise(Fault::kPlan);
      return (seen & kAbandoned) != 0 ? Verdict::kAll : Verdict::kShare;
    }
    if (duty.share.empty()) return Verdict::kNothing;
    const int64_t deadline = clock64() + kPatienceCycles;
    while (seen != 0 && (seen & kSigned) != workers) {
      if (clock64() > deadline && counter.replace(seen, seen | kAbandoned))
        return Verdict::kNothing;
      seen = counter.read();
    }
    return Verdict::kShare;
  }

  Duty duties_[kUnits + 2];
  Verdict verdicts_[kUnits];
  Barrier decided_[kUnits];
};

}  // namespace mla::gpu::hopper
