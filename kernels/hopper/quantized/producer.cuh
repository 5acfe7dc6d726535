// The producer of hopper_quantized. It copies the rows that producer_mainloop() names into the
// pipeline unchanged, and zeros for the absent ones.
//
// TMA loads a warp's rows as one box if they are consecutive in a page, and else as one bulk copy
// each. Only if some are absent or not 16-byte aligned does the warp use cp.async, which takes
// issue slots from the consumers.
#pragma once

#include "kernels/hopper/prefetch.cuh"
#include "kernels/hopper/quantized/pipeline.cuh"
#include "kernels/hopper/tensor_map.hpp"

namespace mla::gpu::hopper::quantized {

template <class Formats, int kRows, bool kListed>
class Producer {
  using SharedStorage = quantized::SharedStorage<Formats, kRows>;
  static constexpr int kPitch = SharedStorage::kPitch;
  // More tiles in flight would only queue, and delay Q and other blocks' keys.
  static constexpr int kTilesUnderWay = Formats::kAtoms < kMaxAtoms    ? 4
                                        : kListed && kRows == kMmaRows ? 1
                                                                       : 2;

 public:
  static constexpr bool kNeedsEverySplit = false;
  static constexpr bool kTakesMask = false;
  static constexpr bool kTakesUnions = kListed && kRows == kUnionRows && !Formats::kIsPadded;

  MLA_DEVICE Producer(const Problem& p, const QuantizedMap& codes, SharedStorage& smem)
      : p_(p), codes_(codes), smem_(smem), warp_(uniform(warp_in_group())) {}

  MLA_DEVICE void open(const Destination& split, bool has_keys) {
    if (!is_first_) prefetch_queries(split.block);
    announce(split, true);
    if (is_first_) smem_.queries_issued.sleep_until(0);
    is_first_ = false;
    if (!has_keys) load(p_.sources[0], {-1, 0}, 0, TileLabel::kLast, 0);
  }

  MLA_DEVICE RowMasks& row_masks() const { return smem_.row_masks; }

  MLA_DEVICE void reopen() {
    Destination next{};
    if (warp_ == 0 && elect_one()) next = smem_.splits[split_.before()].split;
    announce(next.after_break(), false);
  }

  MLA_DEVICE void load(const KeySource& source, KeySlot slot, int kv_head, uint32_t flags,
                       int first_key) {
    const uint32_t present = present_rows(slot);
    auto& stage = smem_.stages[tile_.index];
    const uint32_t rows = smem_address(smem_.tiles[tile_.index]) + warp_ * kWarpRows * kPitch;
    const bool is_box = !kListed && codes_.usable && present == kAllPresent;
    const BoxOrigin box{0, uniform(slot.token), kv_head, uniform(slot.page), 0};
    stage.empty.sleep_until(tile_.parity ^ 1);
    const auto oldest = tile_.behind(kTilesUnderWay);
    smem_.stages[oldest.index].full.sleep_until(oldest.parity);
    const auto write_seen = [&] {
      if (const int row = looked_up_row(warp_); (flags & TileLabel::kMasked) != 0 && row < kRows)
        row_masks().template write_seen<kListed>(p_, source, row, first_key,
                                                 smem_.seen(tile_.index)[row]);
    };
    if constexpr (kListed) write_seen();  // copy_keys() awaits it
    int bulk_bytes = kWarpRows * kPitch;
    if (!is_box) {
      const auto& layout = codes_.layouts[kListed && &source != p_.sources ? 1 : 0];
      bulk_bytes = copy_keys(rows, source.rows, layout, {slot.page, slot.token, kv_head}, present,
                             stage.full);
    } else if (elect_one()) {
      tma_load(rows, codes_.map, box, stage.full, codes_.policy);
    }

    if (elect_one()) {
      stage.label.present[warp_] = present;
      if (warp_ == 0) {
        stage.label.flags = flags;
        stage.format = source.rows.format;
      }
    }
    if constexpr (!kListed) write_seen();
    stage.full.arrive_expecting(bulk_bytes / kWarpLanes);
    tile_.advance();
  }

  MLA_DEVICE void stop() { announce({}, false); }

 private:
  MLA_DEVICE void announce(const Destination& split, bool has_new_queries) {
    smem_.stages[tile_.index].empty.sleep_until(tile_.parity ^ 1);
    if (warp_ == 0 && elect_one()) {
      smem_.splits[split_.index].split = split;
      smem_.splits[split_.index].has_new_queries = has_new_queries;
      smem_.split_full[split_.index].arrive_if(true);
    }
    split_.advance();
  }

  // Prefetches a split's Q to L2. The QK consumer loads it once it has finished the split before.
  MLA_DEVICE void prefetch_queries(const RowBlock& block) const {
    const int row = looked_up_row(warp_);
    if (row < block.rows) prefetch_query(p_, block.locate(p_, row), lane_index() / kWarpRows, 2);
  }

  // Copies the warp's keys row by row. Returns the bytes that the barrier must expect.
  MLA_DEVICE int copy_keys(uint32_t rows, const QuantizedTensor& keys,
                           const QuantizedMap::Layout& layout, RowIndex at, uint32_t present,
                           Barrier& full) const {
    // Packed pages of an odd number of FP8_584 tokens leave every other page 8-byte aligned.
    const bool is_off_grid = Formats::First::kHasByteScales && !p_.aligned;
    const bool is_bulk = present == kAllPresent && !is_off_grid;
    if (is_bulk) {
      copy_in_bulk(rows, keys.latent.row(at), layout.bytes, full);
    } else if (is_off_grid) {
      copy_rows<kChunkBytes / 2>(rows, keys.latent.row(at), layout.bytes, present);
    } else {
      copy_rows<kChunkBytes>(rows, keys.latent.row(at), layout.bytes, present);
    }
    const int lane = unhoisted_lane_index();
    const uint32_t rest = rows + lane % kWarpRows * kPitch + layout.bytes;
    if constexpr (Formats::First::kHasByteScales) {
      // Two lanes share a row's scales, and take half a chunk each in turn.
      MLA_UNROLL
      for (int first = 0; first < kMaxTrailingBytes; first += kChunkBytes) {
        if (const int byte = first + lane / kWarpRows * (kChunkBytes / 2);
            byte < layout.trailing_bytes)
          cp_async_half_chunk(rest + byte, keys.scales.row(at) + byte, at.outer >= 0);
      }
    } else if (!Formats::First::kIsBlock && keys.rope_col < p_.d_qk) {
      MLA_UNROLL
      for (int first = 0; first < kAtomCols; first += 2 * kChunkBytes) {
        const int byte = first + lane / kWarpRows * kChunkBytes;
        if (!Formats::kIsPadded || keys.rope_col + byte < p_.d_qk)
          cp_async_chunk(rest + byte, keys.rope.row(at) + byte, at.outer >= 0, codes_.policy);
      }
    }
    full.await_chunks();
    return is_bulk ? kWarpRows * layout.bytes : 0;
  }

  // copy_in_bulk and copy_rows fill the warp's tile rows, where lane r gives the address of row r.
  // One lane issues all the bulk copies, since one from each lane compiles to a loop that stalls at
  // every step.
  MLA_DEVICE void copy_in_bulk(uint32_t rows, const char* mine, int bytes, Barrier& full) const {
    constexpr int kAtOnce = 8;
    MLA_UNROLL
    for (int first = 0; first < kWarpRows; first += kAtOnce) {
      const char* sources[kAtOnce];
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) sources[i] = pointer_of_lane(mine, first + i);
      if (!elect_one()) continue;
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        bulk_copy(rows + (first + i) * kPitch, sources[i], bytes, full, codes_.policy);
    }
  }

  // Each lane copies kBytes at a time.
  template <int kBytes>
  MLA_DEVICE void copy_rows(uint32_t rows, const char* mine, int bytes, uint32_t present) const {
    constexpr int kLanes = kAtomRowBytes / kBytes;  // for each row
    const int lane = unhoisted_lane_index();
    const int first_byte = lane % kLanes * kBytes;
    // Unrolled, this loop takes more registers than the producer has.
    MLA_NO_UNROLL
    for (int first_row = 0; first_row < kWarpRows; first_row += kWarpLanes / kLanes) {
      const int row = first_row + lane / kLanes;
      const char* source = pointer_of_lane(mine, row) + first_byte;
      const uint32_t place = rows + row * kPitch + first_byte;
      const bool is_present = (present >> row & 1U) != 0;
      MLA_UNROLL
      for (int byte = 0; byte < kPitch; byte += kAtomRowBytes) {
        if (first_byte + byte >= bytes) continue;
        if constexpr (kBytes == kChunkBytes) {
          cp_async_chunk(place + byte, source + byte, is_present, codes_.policy);
        } else {
          cp_async_half_chunk(place + byte, source + byte, is_present);
        }
      }
    }
  }

  const Problem& p_;
  const QuantizedMap& codes_;
  SharedStorage& smem_;
  int warp_;
  bool is_first_ = true;
  RingCursor<SharedStorage::kStages> tile_;
  RingCursor<SharedStorage::kOpenSplits> split_;
};

}  // namespace mla::gpu::hopper::quantized
