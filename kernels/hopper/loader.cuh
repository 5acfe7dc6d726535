// The loader role: walks the block's segments and fills the ring.
//
// Each warp owns 16 rows of every tile and needs nothing from the other three. If all its keys are
// there and pages hold whole bands, TMA fetches them. Otherwise the warp gathers them itself, and
// writes zeros for the absent ones, so that no unused slot is ever read.
#pragma once

#include "kernels/hopper/pipeline.cuh"
#include "kernels/hopper/tensor_map.hpp"

namespace mla::hopper {

template <int kDqk>
class Loader {
 public:
  MLA_DEVICE Loader(const Problem& p, const Schedule& s, const CacheMaps& maps, Shared& shared)
      : p_(p), s_(s), maps_(maps), shared_(shared) {}

  MLA_DEVICE void run(int worker, int member, bool paired) {
    SegmentWalker walker(p_, s_, worker);
    Segment segment;
    for (int open = 0; walker.next(p_, s_, member, segment);) {
      // Half of a pair must load its share of the keys even with no rows of its own.
      if (segment.block.rows == 0 && !paired) continue;
      int key = segment.begin_key;
      int entry = p_.keys.entry(segment.pages, key + lane_row(), segment.end_key);
      load_queries(segment, shared_.segments[open]);
      open = next_open_segment(open);

      const int unmasked_end = segment.visible_end(p_, 0);
      while (key < segment.end_key) {
        const KeySlot slot = p_.keys.resolve(entry, key + lane_row(), segment.end_key, p_.faults);
        const int next = key + kTileKeys;
        entry = p_.keys.entry(segment.pages, next + lane_row(), segment.end_key);
        const uint32_t flags = (next >= segment.end_key ? TileLabel::kLast : 0U) |
                               (next > unmasked_end ? TileLabel::kMasked : 0U);
        load_keys(slot, segment.block.kv_head, key, flags, paired);
        key = next;
      }
    }
    acquire_left(0, TileLabel::kStop);
    publish(kLeft, 0);
  }

 private:
  static constexpr bool kHasRope = kDqk > kMaxDv;
  static constexpr int kWarpBands = kWarpRows / kBandRows;
  static constexpr int kRowLanes = kAtomCols / kChunkValues;  // that gather one row
  static constexpr uint32_t kAllPresent = (1U << kWarpRows) - 1;

  // The tile row that this lane looks up. The upper half of the warp repeats the lower.
  MLA_DEVICE static int lane_row() { return warp_in_group() * kWarpRows + lane_index() % kWarpRows; }

  MLA_DEVICE static bool is_leader() { return threadIdx.x % kGroupThreads == 0; }

  MLA_DEVICE void acquire_left(int first_key, uint32_t flags) {
    shared_.freed[cursor_.stage][kRight].wait(cursor_.parity ^ 1);
    if (is_leader()) {
      shared_.labels[cursor_.stage].first_key = first_key;
      shared_.labels[cursor_.stage].flags = flags;
    }
  }

  MLA_DEVICE void acquire_right() {
    const Cursor next = cursor_.next();
    shared_.freed[next.stage][kLeft].wait(next.parity ^ 1);
  }

  MLA_DEVICE void publish(Side side, int tma_bytes) {
    __syncwarp();
    if (lane_index() == 0) shared_.loaded[cursor_.stage][side].arrive_expecting(tma_bytes);
  }

  MLA_DEVICE void load_queries(const Segment& segment, OpenSegment& open) {
    RowIndex row = segment.block.locate(p_, lane_row());
    if (lane_row() >= segment.block.rows) row.outer = -1;
    acquire_left(0, segment.begin_key == segment.end_key ? TileLabel::kLast : 0U);
    if (is_leader()) open.segment = segment;
    gather_tile(p_.q, row);
  }

  MLA_DEVICE void load_keys(KeySlot slot, int kv_head, int key, uint32_t flags, bool paired) {
    const uint32_t present = __ballot_sync(kAllLanes, slot.present()) & kAllPresent;
    const bool by_tma = maps_.usable && present == kAllPresent;
    // One lane asks for each band. The blocks of a pair each fetch one of the two, for both.
    const bool asks = paired ? lane_index() == static_cast<int>(blockIdx.x % 2) * kBandRows
                             : lane_index() == 0 || lane_index() == kBandRows;
    const BoxOrigin left{slot.token, 0, kv_head, slot.page};
    const BoxOrigin right{slot.token, kHalfAtoms, kv_head, slot.page};
    if (by_tma && asks && (maps_.tune & 1)) {
      prefetch_box(maps_.halves, left, maps_.policy);
      prefetch_box(maps_.halves, right, maps_.policy);
      if constexpr (kHasRope) prefetch_box(maps_.rope, left, maps_.policy);
    }

    acquire_left(key, flags);
    if (lane_index() == 0) shared_.labels[cursor_.stage].present[warp_in_group()] = present;
    if (!by_tma) {
      gather_tile(p_.cache, {slot.page, slot.token, kv_head});
      return;
    }
    if (asks) {
      fetch_band(shared_.halves[cursor_.half(kLeft)], maps_.halves, left, kLeft, paired);
      if constexpr (kHasRope) fetch_band(shared_.ropes[cursor_.stage], maps_.rope, left, kLeft, paired);
      if (maps_.tune & 2) prefetch_box(maps_.halves, right, maps_.policy);
    }
    publish(kLeft, kWarpBands * (HalfPart::kBandBytes + (kHasRope ? RopePart::kBandBytes : 0)));
    acquire_right();
    if (asks) fetch_band(shared_.halves[cursor_.half(kRight)], maps_.halves, right, kRight, paired);
    publish(kRight, kWarpBands * HalfPart::kBandBytes);
    cursor_ = cursor_.next();
  }

  template <int kAtoms>
  MLA_DEVICE void fetch_band(Part<kAtoms>& part, const CUtensorMap& map, BoxOrigin origin, Side side,
                             bool paired) {
    const uint32_t band = shared_address(&part) + lane_row() / kBandRows * Part<kAtoms>::kBandBytes;
    Barrier& loaded = shared_.loaded[cursor_.stage][side];
    if (paired) {
      copy_box_to_pair(band, map, origin, loaded, maps_.policy);
    } else {
      copy_box(band, map, origin, loaded, maps_.policy);
    }
  }

  // Fills the warp's rows from those that its lanes name; a negative `outer` gives zeros.
  MLA_DEVICE void gather_tile(const SplitTensor& tensor, RowIndex mine) {
    gather<kLeft>(tensor, mine);
    acquire_right();
    gather<kRight>(tensor, mine);
    cursor_ = cursor_.next();
  }

  template <Side kSide>
  MLA_DEVICE void gather(const SplitTensor& tensor, RowIndex mine) {
    MLA_NO_UNROLL
    for (int row = lane_index() / kRowLanes; row < kWarpRows; row += kWarpLanes / kRowLanes) {
      const int outer = __shfl_sync(kAllLanes, mine.outer, row);
      const int token = __shfl_sync(kAllLanes, mine.token, row);
      const int head = __shfl_sync(kAllLanes, mine.head, row);
      const bool present = outer >= 0;
      const SplitRow source = tensor.row(present ? RowIndex{outer, token, head} : RowIndex{});
      copy_row(shared_.halves[cursor_.half(kSide)], row, source, kSide * kHalfCols, present);
      if constexpr (kHasRope && kSide == kLeft) {
        copy_row(shared_.ropes[cursor_.stage], row, source, kMaxDv, present);
      }
    }
    shared_.loaded[cursor_.stage][kSide].await_chunks();
    publish(kSide, 0);
  }

  template <int kAtoms>
  MLA_DEVICE static void copy_row(Part<kAtoms>& part, int warp_row, SplitRow source, int first_col,
                                  bool present) {
    const int chunk = lane_index() % kRowLanes;
    const uint32_t first = shared_address(&part) +
                           Part<kAtoms>::chunk_offset(warp_in_group() * kWarpRows + warp_row, chunk);
    MLA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      // Only a row's last atom can be in a second buffer.
      const int col = first_col + atom * kAtomCols;
      const char* from = col < kDqk - kAtomCols ? source.latent + ptrdiff_t{col} * kValueBytes
                                                : source.column(col);
      copy_chunk(first + atom * kAtomBytes, from + ptrdiff_t{chunk} * kChunkBytes, present);
    }
  }

  const Problem& p_;
  const Schedule& s_;
  const CacheMaps& maps_;
  Shared& shared_;
  Cursor cursor_;
};

}  // namespace mla::hopper
