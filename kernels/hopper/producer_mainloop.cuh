// The mainloop of a producer warpgroup, over its block's splits and their KV tiles. This is all
// that the Hopper decode kernels know of where keys come from.
//
// Each warp owns 16 rows of every tile, and needs nothing from the other three.
#pragma once

#include "kernels/common/scheduler/tile_scheduler.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/sm90/wgmma.cuh"
#include "kernels/hopper/mask_walker.cuh"
#include "kernels/hopper/plan_check.cuh"

namespace mla::gpu::hopper {

static_assert(kWarpRows * kGroupWarps == kTileKeys && kTileKeys == kMmaRows,
              "a warpgroup's warps cover a tile");

// A block's warpgroups are a PV consumer for each half of V, then the QK consumer, then the
// producer.
inline constexpr int kQkGroup = kSides;
inline constexpr int kProducerGroup = kQkGroup + 1;
inline constexpr int kThreads = (kProducerGroup + 1) * kGroupThreads;

inline constexpr int kQkBarrier = 1;

// The metadata that the producer passes to the consumers with each tile.
struct alignas(16) TileLabel {
  enum : uint32_t {
    kLast = 1,    // the last tile of its split; on a Q tile, the split has no keys
    kMasked = 2,  // some row does not see a key that is present; the stage has the mask bits
    kStop = 4,    // no tile: the block has no more work
    kBreak = 8,   // with kLast: the next tile starts a fixed-size split with the same Q
    kMixed = 16,  // with kMasked: the call's bias must be added
  };

  uint16_t present[kGroupWarps];  // one bit a key; an absent key's row is zeros
  uint32_t flags;
  MaskExtent mask;  // with kMixed

  // Reads the label with one load.
  MLA_DEVICE TileLabel read() const {
    return bit_cast<TileLabel>(*reinterpret_cast<const uint4*>(this));
  }

  MLA_DEVICE uint64_t present_bits() const { return bit_cast<uint64_t>(present); }
  MLA_DEVICE bool all_present() const { return present_bits() == ~uint64_t{0}; }
};

// The tile row that this lane looks up. The upper half of the warp repeats the lower.
MLA_DEVICE int looked_up_row(int warp) {
  return warp * kWarpRows + unhoisted_lane_index() % kWarpRows;
}

inline constexpr uint32_t kAllPresent = (1U << kWarpRows) - 1;

MLA_DEVICE uint32_t present_rows(KeySlot slot) {
  return __ballot_sync(kAllLanes, slot.present()) & kAllPresent;
}

// This many lanes copy one row, 128 bytes at a time.
inline constexpr int kRowLanes = kAtomRowBytes / kChunkBytes;

MLA_DEVICE const char* pointer_of_lane(const char* mine, int lane) {
  return bit_cast<const char*>(__shfl_sync(kAllLanes, bit_cast<uint64_t>(mine), lane));
}

using gpu::uniform;

// Lets the compiler keep a run's bounds in uniform registers.
MLA_DEVICE KeyRun uniform(KeyRun run) {
  run.begin = uniform(run.begin);
  run.end = uniform(run.end);
  return run;
}

// Whether a launch has work to do: see Schedule::is_wanted.
MLA_DEVICE bool is_wanted(const Schedule& s) {
  if (s.is_wanted == nullptr) [[likely]]
    return true;
  wait_for_prior_kernel();
  return load_global(s.is_wanted) != 0;
}

// What a producer keeps in smem about each row of its block.
union RowMasks {
  RowView views[kMmaRows];
  int tokens[kMmaRows];  // with unions of lists: its query among those of the whole batch

  // Writes the mask bits of a row in the tile from entry `first_key` on. With lists they are copied
  // by cp.async, which the tile's barrier must await.
  template <bool kListed>
  MLA_DEVICE void write_seen(const Problem& p, const KeySource& source, int row, int first_key,
                             uint64_t& seen) const {
    if constexpr (kListed) {
      cp_async_half_chunk(smem_address(&seen),
                          p.members.of(tokens[row], &source != p.sources, first_key), true);
    } else {
      seen = views[row].seen(first_key);
    }
  }
};

// Calls producer.open() for each split, producer.load() for each of its tiles, and at last
// producer.stop(). At a break between fixed-size splits it calls producer.reopen(); each of those
// has at least one tile. A tile's page-table or list entries are read while the tile before it is
// loaded. If the producer takes a mask, the tiles which that hides are left out, or if they end a
// split, have no keys.
template <bool kSparse, bool kIsSimple, class Producer>
MLA_DEVICE void producer_mainloop(const Problem& p, const Schedule& s, PlanCheck& plan_check,
                                  Producer producer) {
  // Consumers need not wait for the prior kernel themselves, since they use global memory only
  // after the producer has signaled them.
  wait_for_prior_kernel();
  allow_next_kernel();
  const int warp = uniform(warp_in_group());
  TileScheduler scheduler(p, s, static_cast<int>(blockIdx.y));
  // The wait for the verdict costs little, since the check leaves the lengths in L1.
  if (!kSparse && plan_check.is_stale(s)) [[unlikely]] {
    PlanCheck::replan(p, s);
    scheduler = TileScheduler(p, plan_check.followed(s), static_cast<int>(blockIdx.y));
  }
  for (;;) {
    Split split{};
    bool found = false;
    Span unmasked{0, INT32_MAX};
    const auto step = [&](const Problem& known) __attribute__((always_inline)) {
      found = scheduler.next(known, s, static_cast<int>(blockIdx.x), split, true);
      if (!kSparse && found) unmasked = split.unmasked(known);
    };
    constexpr Listing kListing = kSparse ? Listing::kKeys : Listing::kNone;
    if constexpr (kIsSimple) {
      step(p.as_simple(kListing));
    } else if (s.is_plain) [[likely]] {
      step(p.as_plain(kListing));
    } else {
      __builtin_assume(p.queries.listing == kListing);
      step(p);
    }
    if (!any_lane(found)) break;
    __builtin_assume(found);
    if (!Producer::kNeedsEverySplit && uniform(split.block.rows) == 0) continue;
    const int kv_head = kIsSimple ? 0 : uniform(split.block.kv_head);

    int source = 0;
    KeyRun run = uniform(split.runs[0]);
    const auto read_entry = [&] {
      if (kSparse && !kIsSimple && source == 0 && run.empty()) {
        source = 1;
        run = uniform(split.runs[1]);
      }
      const int key = run.begin + looked_up_row(warp);
      if constexpr (kSparse && kIsSimple) return key < run.end ? load_global(run.list + key) : -1;
      return p.sources[source].entry(run, key);
    };
    int entry = read_entry();
    int breaks = !kIsSimple && p.invariant ? uniform(split.breaks.count) : 0;
    const int break_step = uniform(split.breaks.step);
    int break_due = uniform(split.breaks.due);

    bool has_more = !run.empty() || breaks > 0;
    producer.open(split, has_more);
    // The rows' masks go to smem, since a producer has no registers to spare.
    if (Producer::kTakesMask || unmasked.begin > 0 || unmasked.end < INT32_MAX) {
      __syncwarp();
      const RowView view = split.view(p, looked_up_row(warp));
      if (lane_index() < kWarpRows) producer.row_masks().views[looked_up_row(warp)] = view;
      __syncwarp();
    }
    const bool has_unions = Producer::kTakesUnions && !kIsSimple && p.queries.union_log2 > 0;
    if (has_unions) {
      __syncwarp();
      if (const int row = looked_up_row(warp); lane_index() < kWarpRows)
        producer.row_masks().tokens[row] =
            split.block.request * p.queries.q_len + split.block.token(p, row);
      __syncwarp();
    }

    auto mask = [&] {
      if constexpr (Producer::kTakesMask)
        return MaskWalker(p, split);
      else
        return nullptr;
    }();

    while (has_more) {
      const KeySource& from = p.sources[!kIsSimple && run.empty() ? 0 : source];
      const int key = run.begin;
      KeySlot slot = kSparse && kIsSimple
                         ? from.pages.at_slot(entry)
                         : from.resolve(run, entry, key + looked_up_row(warp), p.faults);
      run.begin += kTileKeys;
      entry = read_entry();
      has_more = !run.empty() || breaks > 0;
      break_due -= kTileParts;
      const bool is_break = breaks > 0 && (break_due < kTileParts || run.empty());
      const bool masked =
          kSparse ? has_unions : key < unmasked.begin || key + kTileKeys > unmasked.end;
      const uint32_t flags = (is_break ? TileLabel::kBreak : 0U) |
                             (is_break || !has_more ? TileLabel::kLast : 0U) |
                             (masked ? TileLabel::kMasked : 0U);
      if constexpr (Producer::kTakesMask) {
        mask.look(p, run.end - key);
        if (mask.is_hidden()) slot = {-1, 0};
        if (!mask.is_hidden() || (flags & TileLabel::kLast) != 0) {
          producer.load(from, slot, kv_head,
                        flags | (mask.is_mixed() ? TileLabel::kMasked | TileLabel::kMixed : 0U),
                        key, &mask.tile());
        }
        mask.advance(p);
      } else {
        producer.load(from, slot, kv_head, flags, key);
      }
      if (!is_break) continue;
      producer.reopen();
      --breaks;
      break_due += break_step;
    }
  }
  producer.stop();
}

}  // namespace mla::gpu::hopper
