// The loader role: copies the rows that feed() names into the ring as they are, and zeros for the
// absent ones. It goes row by row, so no page size or order of keys is slower than another. TMA
// does the copying unless one of a warp's keys is absent, which keeps it out of the other roles'
// way.
#pragma once

#include "kernels/common/launch_order.hpp"
#include "kernels/hopper/quantized/pipeline.cuh"

namespace mla::hopper::quantized {

template <int kRows>
class Loader {
 public:
  static constexpr bool kNeedsEverySegment = false;

  MLA_DEVICE Loader(const Problem& p, uint64_t policy, Shared<kRows>& shared)
      : p_(p), policy_(policy), shared_(shared), warp_(uniform(warp_in_group())) {}

  MLA_DEVICE void open(const Destination& segment, bool has_keys) {
    prefetch_queries(segment.block);
    announce(segment, true);
    if (!has_keys) load(p_.sources[0], {-1, 0}, 0, TileLabel::kLast, 0);
  }

  MLA_DEVICE RowView* views() const { return shared_.views; }

  MLA_DEVICE void reopen() {
    Destination next{};
    if (warp_ == 0)
      next =
          shared_.segments[(segment_.index > 0 ? segment_.index : Shared<kRows>::kOpenSegments) - 1]
              .segment;
    announce(next.after_break(), false);
  }

  MLA_DEVICE void load(const KeySource& source, KeySlot slot, int kv_head, uint32_t flags,
                       int first_key) {
    const CodedTensor& rows = source.rows;
    const RowIndex at{slot.page, slot.token, kv_head};
    const uint32_t present = present_rows(slot);
    auto& stage = shared_.stages[tile_.index];
    stage.freed.sleep_until(tile_.parity ^ 1);
    if (elect_one()) {
      stage.label.present[warp_] = present;
      if (warp_ == 0) {
        stage.label.flags = flags;
        stage.format = rows.format;
      }
    }

    if ((flags & TileLabel::kMasked) != 0 && looked_up_row(warp_) < kRows)
      stage.seen[looked_up_row(warp_)] = shared_.views[looked_up_row(warp_)].seen(first_key);

    const uint32_t tile = shared_address(shared_.tiles[tile_.index]);
    const uint32_t own_row = tile + looked_up_row(warp_) * kPitch;
    const int lane_half = unhoisted_lane_index() / kWarpRows;
    const Packing packing = packing_of(rows.format);
    const int bytes = packing.is_block() ? packing.row_bytes() : rows.split;
    const bool in_bulk = present == kAllPresent;
    if (!in_bulk) {
      copy_rows(tile + warp_ * kWarpRows * kPitch, rows.latent.row(at), bytes, present);
    } else if (lane_half == 0) {
      copy_bytes(own_row, rows.latent.row(at), bytes, stage.loaded, policy_);
    }
    if (packing.trailing_bytes != 0) {
      if (lane_half == 0)
        copy_half_chunk(own_row + packing.row_bytes(), rows.scales.row(at), slot.present());
    } else if (!packing.is_block() && rows.split < p_.d_qk) {
      MLA_UNROLL
      for (int first = 0; first < kAtomCols; first += 2 * kChunkBytes) {
        const int byte = first + lane_half * kChunkBytes;
        copy_chunk(own_row + rows.split + byte, rows.rope.row(at) + byte, slot.present());
      }
    }
    stage.loaded.await_chunks();
    stage.loaded.arrive_expecting(in_bulk ? bytes * kWarpRows / kWarpLanes : 0);
    tile_.advance();
  }

  MLA_DEVICE void stop() { announce({}, false); }

 private:
  MLA_DEVICE void announce(const Destination& segment, bool has_new_queries) {
    shared_.stages[tile_.index].freed.sleep_until(tile_.parity ^ 1);
    if (warp_ == 0 && elect_one()) {
      shared_.segments[segment_.index].segment = segment;
      shared_.segments[segment_.index].has_new_queries = has_new_queries;
      shared_.announced[segment_.index].arrive_if(true);
    }
    segment_.advance();
  }

  // The scorer reads them once it has finished the segment before.
  MLA_DEVICE void prefetch_queries(const RowBlock& block) const {
    const int row = looked_up_row(warp_);
    if (row >= block.rows) return;
    const char* first = p_.q.latent.row(block.locate(p_, row));
    const int bytes = p_.q.split * bits_of(p_.q.coding.latent) / 8;
    MLA_NO_UNROLL
    for (int byte = lane_index() / kWarpRows * kAtomRowBytes; byte < bytes;
         byte += 2 * kAtomRowBytes)
      prefetch_to_l2(first + byte);
  }

  // Fills the warp's rows from those that its lanes name.
  MLA_DEVICE static void copy_rows(uint32_t rows, const char* mine, int bytes, uint32_t present) {
    const int lane = unhoisted_lane_index();
    const int first_byte = lane % kRowLanes * kChunkBytes;
    MLA_UNROLL
    for (int first_row = 0; first_row < kWarpRows; first_row += kWarpLanes / kRowLanes) {
      const int row = first_row + lane / kRowLanes;
      const char* source = pointer_of_lane(mine, row) + first_byte;
      MLA_UNROLL
      for (int byte = 0; byte < kPitch; byte += kAtomRowBytes) {
        if (first_byte + byte < bytes)
          copy_chunk(rows + row * kPitch + first_byte + byte, source + byte,
                     (present >> row & 1U) != 0);
      }
    }
  }

  const Problem& p_;
  uint64_t policy_;  // for L2
  Shared<kRows>& shared_;
  int warp_;
  RingCursor<Shared<kRows>::kStages> tile_;
  RingCursor<Shared<kRows>::kOpenSegments> segment_;
};

}  // namespace mla::hopper::quantized
