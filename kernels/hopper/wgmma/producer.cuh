// The producer of the 16-bit kernels: it fills the pipeline with the tiles that producer_mainloop()
// names.
//
// If all 16 of a warp's keys are present and consecutive in one page, TMA loads them. Otherwise the
// warp gathers them with cp.async and writes zeros for the absent ones, so that no unused cache
// slot is ever read.
#pragma once

#include "kernels/hopper/prefetch.cuh"
#include "kernels/hopper/tensor_map.hpp"
#include "kernels/hopper/wgmma/fp8_rows.cuh"

namespace mla::gpu::hopper {

// The variant whose producer also takes a cache that Fp8Rows can read.
template <class W, bool kIsListed, bool kSwapAb>
inline constexpr bool kCanDequantize = kIsListed && !W::kHasRope && !kSwapAb;

// If the Widths `W` are padded, one producer serves every padded width, and takes the call's own
// from CacheMaps::half_atoms.
template <class W, Keys kKeys, bool kSwapAb, bool kDequantizes = false>
class Producer {
  static constexpr bool kMulticast = kKeys == Keys::kPagedMulticast;

 public:
  MLA_DEVICE Producer(const Problem& p, const Schedule& s, const CacheMaps& maps,
                      SharedStorage& smem)
      : p_(p), s_(s), maps_(maps), smem_(smem), warp_(uniform(warp_in_group())) {}

  // A block of a multicast cluster must load its share of the keys even if it has no query rows.
  static constexpr bool kNeedsEverySplit = kMulticast;
  static constexpr bool kTakesMask = kKeys == Keys::kPagedMasked;
  static constexpr bool kTakesUnions = kKeys == Keys::kUnited;

  MLA_DEVICE void open(const Destination& split, bool has_keys) {
    acquire_left(has_keys ? 0U : TileLabel::kLast);
    const bool is_first = open_ < 0;
    open_ = next_open_split(open_);
    if (warp_ == 0 && elect_one()) smem_.splits[open_].split = split;
    if (is_first && claim_prologue_loads()) {
      publish(kLeft, 0);
      publish(kRight, 0);
      cursor_ = cursor_.next();
      return;
    }
    const auto [mine, present] = find_query(split.block);
    // Only sparse calls have splits so short that Q is much of the traffic, so only they prefetch
    // Q's right half.
    if (const int lane = unhoisted_lane_index();
        has_lists(kKeys) && !W::kIsPadded && (present >> lane & 1U) != 0) {
      const char* right =
          mine.latent + ptrdiff_t{kHalfCols} * kValueBytes + lane / kWarpRows * kCacheLineBytes;
      prefetch_to_l2(right);
      if (kHasRope || lane < kWarpRows) prefetch_to_l2(right + 2 * kCacheLineBytes);
    }
    gather_tile<kQueryRows>(mine, present,
                            has_lists(kKeys) && p_.is_prefill ? kEvictFirst : kEvictNormal);
  }

  // Loads the first split's Q, so that it need not wait for the tile scheduler, nor the first keys
  // for it. The QK consumer calls this before its mainloop. Each warp puts its rows where open()
  // would.
  MLA_DEVICE void load_prologue_queries() {
    const RowBlock block = first_rows(p_, s_, has_lists(kKeys) ? Listing::kKeys : Listing::kNone);
    const bool fetches = any_lane(block.rows > 0) && !smem_.plan_check.is_stale(s_);
    if (warp_ == 0 && elect_one()) smem_.has_prologue_queries = fetches;
    smem_.prologue_issued.arrive();
    if (fetches) {
      const auto [mine, present] = find_query(block);
      gather_left<kQueryRows>(mine, present, kEvictNormal);
      gather_right<kQueryRows>(mine, present, kEvictNormal);
      cp_async_wait_all();
    }
    // The warps of a swap-AB QK consumer read each other's rows.
    if constexpr (kSwapAb) sync_warpgroup(kQkBarrier);
    __syncwarp();
  }

  // Starts the TMA loads of the first KV tile, as load() would. A PV consumer calls this before its
  // mainloop. Each warp first prefetches a guess at its keys to L2, since the prior kernel may take
  // a while yet.
  MLA_DEVICE void load_prologue_keys() {
    Box box{};
    MLA_NO_UNROLL
    for (bool is_guess = true;; is_guess = false) {
      const KeySlot slot = first_slot(p_, s_, warp_);
      box = {uniform(slot.page), uniform(slot.token) / kBandRows, 0};
      if (!is_guess) break;
      if (box.page >= 0 && has_prefetch_turn(s_, warp_) && elect_one()) prefetch_tile(box);
      wait_for_prior_kernel();
    }
    cursor_ = cursor_.next();
    if (smem_.plan_check.is_stale(s_)) box.page = -1;
    if (elect_one()) {
      if (box.page >= 0) {
        fetch_left(box);
        fetch_right(box);
      }
      smem_.has_prologue_keys[warp_] = box.page >= 0;
    }
    smem_.prologue_issued.arrive();
  }

  MLA_DEVICE RowMasks& row_masks() const { return smem_.row_masks; }

  MLA_DEVICE void reopen() {
    const Destination& before = smem_.splits[open_].split;
    open_ = next_open_split(open_);
    if (warp_ == 0 && elect_one()) smem_.splits[open_].split = before.after_break();
  }

  MLA_DEVICE void load(const KeySource& source, KeySlot slot, int kv_head, uint32_t flags,
                       int first_key, const MaskTile* mask = nullptr) {
    const uint32_t present = present_rows(slot);
    const bool by_tma = !has_lists(kKeys) && maps_.usable && present == kAllPresent;
    const bool fetches = by_tma && has_turn() && !has_prologue_keys_;
    has_prologue_keys_ = false;
    const Box box{uniform(slot.page), uniform(slot.token) / kBandRows, kv_head};

    acquire_left(flags);
    // A block that shares its KV with no other is bandwidth-bound. More than a tile and a half in
    // flight would only queue, unless the tiles are narrow.
    if (!kMulticast && half_atoms() == kHalfAtoms && by_tma && !maps_.prefetches)
      smem_.full[cursor_.previous_stage()][kLeft].wait(cursor_.previous_parity());
    if ((flags & TileLabel::kMasked) != 0)
      row_masks().template write_seen<has_lists(kKeys)>(p_, source, lane_row(), first_key,
                                                        smem_.seen[cursor_.stage][lane_row()]);
    // The QK consumer has few loads in flight, so it must find its bias in L1. It writes the
    // stage's factors only after the tile has landed.
    if (kTakesMask && !kSwapAb && (flags & TileLabel::kMixed) != 0) {
      mask->touch(p_, lane_row(), smem_address(&smem_.factors[cursor_.stage][lane_row()]));
      smem_.full[cursor_.stage][kLeft].await_chunks();
    }
    if (kTakesMask && warp_ == 0 && elect_one()) {
      smem_.mask_values[cursor_.stage] = mask->values;
      smem_.labels[cursor_.stage].mask = mask->extent;
    }
    if (elect_one()) smem_.labels[cursor_.stage].present[warp_] = present;
    if (kDequantizes && !is_16_bit(source.rows.format)) {
      dequantize_tile(Fp8Rows(source.rows, {slot.page, slot.token, kv_head}, present, warp_));
      return;
    }
    if (!by_tma) {
      gather_tile(source.rows.row({slot.page, slot.token, kv_head}), present, kEvictNormal);
      return;
    }
    if (fetches && elect_one()) fetch_left(box);
    publish(kLeft, warp_bytes(half_atoms() + (kHasRope ? 1 : 0)));
    if (maps_.prefetches && fetches && !right_is_free() && elect_one()) prefetch(box, kRight);
    acquire_right();
    if (fetches && elect_one()) fetch_right(box);
    publish(kRight, warp_bytes(half_atoms()));
    cursor_ = cursor_.next();
  }

  MLA_DEVICE void stop() {
    acquire_left(TileLabel::kStop);
    publish(kLeft, 0);
  }

 private:
  static constexpr bool kHasRope = W::kHasRope;
  // How many of a warp's 16 tile rows can hold queries.
  static constexpr int kQueryRows = kSwapAb ? kBandRows : kWarpRows;

  // The TMA coordinates of a warp's keys.
  struct Box {
    int page;
    int band;
    int kv_head;
  };

  // The two blocks of a cluster issue the loads of alternate warps, each for both blocks.
  MLA_DEVICE bool has_turn() const {
    return !kMulticast || warp_ % 2 == static_cast<int>(blockIdx.x % 2);
  }

  struct Query {
    RowParts mine;
    uint32_t present;  // a bit for each lane
  };

  MLA_DEVICE Query find_query(const RowBlock& block) const {
    const int lane = unhoisted_lane_index();
    const int row = block_row(warp_, lane / kBandRows % 2, lane % kBandRows);
    return {p_.q.row(block.locate(p_, row)), __ballot_sync(kAllLanes, row < block.rows)};
  }

  // Waits until the prologue loads are issued. Returns whether they included the first Q.
  MLA_DEVICE bool claim_prologue_loads() {
    smem_.prologue_issued.wait(0);
    if (kKeys == Keys::kPaged && maps_.has_prologue_keys)
      has_prologue_keys_ = any_lane(smem_.has_prologue_keys[warp_]);
    return any_lane(smem_.has_prologue_queries);
  }

  MLA_DEVICE int lane_row() const { return looked_up_row(warp_); }

  MLA_DEVICE void acquire_left(uint32_t flags) {
    smem_.empty[cursor_.stage][kRight].wait(cursor_.parity ^ 1);
    if (warp_ == 0 && elect_one()) smem_.labels[cursor_.stage].flags = flags;
  }

  MLA_DEVICE bool right_is_free() const {
    const Cursor next = cursor_.next();
    return smem_.empty[next.stage][kLeft].completed_for_warp(next.parity ^ 1);
  }

  MLA_DEVICE void acquire_right() {
    const Cursor next = cursor_.next();
    smem_.empty[next.stage][kLeft].wait(next.parity ^ 1);
  }

  MLA_DEVICE void publish(Side side, int tma_bytes) {
    smem_.full[cursor_.stage][side].arrive_expecting(tma_bytes / kWarpLanes);
  }

  MLA_DEVICE int half_atoms() const { return W::kIsPadded ? maps_.half_atoms : kHalfAtoms; }

  // The bytes of a warp's rows in a tile part that is `atoms` wide.
  MLA_DEVICE static int warp_bytes(int atoms) { return kWarpBands * atoms * kAtomBytes; }

  // These return the smem address of the warp's rows in a part of the tile.
  MLA_DEVICE uint32_t half_rows(Side side) const {
    return smem_address(&smem_.halves[cursor_.half(side)]) + warp_ * warp_bytes(half_atoms());
  }

  MLA_DEVICE uint32_t rope_rows() const {
    return smem_address(&smem_.ropes[cursor_.stage]) + warp_ * warp_bytes(1);
  }

  MLA_DEVICE void fetch(uint32_t rows, const CUtensorMap& map, BoxOrigin origin, Side side) {
    Barrier& full = smem_.full[cursor_.stage][side];
    if constexpr (kMulticast) {
      tma_load_multicast(rows, map, origin, full, maps_.policy);
    } else {
      tma_load(rows, map, origin, full, maps_.policy);
    }
  }

  MLA_DEVICE BoxOrigin origin(Box box, Side side) const {
    return {box.kv_head * maps_.head_cols, 0, side * half_atoms(), box.band, box.page};
  }

  MLA_DEVICE BoxOrigin rope_origin(Box box) const {
    // A key with no RoPE part gets the zeros of an atom that is out of bounds.
    const int atom = W::kIsPadded && maps_.latent_cols == p_.d_qk ? 1 : 0;
    return {box.kv_head * maps_.rope_head_cols, 0, atom, box.band, box.page};
  }

  MLA_DEVICE void fetch_left(Box box) {
    fetch(half_rows(kLeft), maps_.halves, origin(box, kLeft), kLeft);
    if constexpr (kHasRope) fetch(rope_rows(), maps_.rope, rope_origin(box), kLeft);
  }

  MLA_DEVICE void fetch_right(Box box) {
    fetch(half_rows(kRight), maps_.halves, origin(box, kRight), kRight);
  }

  MLA_DEVICE void prefetch(Box box, Side side) const {
    tma_prefetch(maps_.halves, origin(box, side), maps_.policy);
  }

  MLA_DEVICE void prefetch_tile(Box box) const {
    prefetch(box, kLeft);
    if constexpr (kHasRope) tma_prefetch(maps_.rope, rope_origin(box), maps_.policy);
    prefetch(box, kRight);
  }

  // Fills the warp's tile rows, where lane r gives the address of row r. Rows whose bit in
  // `present` is clear get zeros.
  template <int kRows = kWarpRows>
  MLA_DEVICE void gather_tile(RowParts mine, uint32_t present, uint64_t policy) {
    gather_left<kRows>(mine, present, policy);
    publish_gathered(kLeft);
    acquire_right();
    gather_right<kRows>(mine, present, policy);
    publish_gathered(kRight);
    cursor_ = cursor_.next();
  }

  MLA_DEVICE void dequantize_tile(const Fp8Rows& rows) {
    rows.fetch(smem_.halves[cursor_.half(kLeft)], kLeft);
    acquire_right();
    rows.fetch(smem_.halves[cursor_.half(kRight)], kRight);
    MLA_NO_UNROLL
    for (int side = 0; side < kSides; ++side) {
      side == kLeft ? cp_async_wait<1>() : cp_async_wait<0>();
      rows.dequantize(smem_.halves[cursor_.half(side)], side);
      publish(static_cast<Side>(side), 0);
    }
    cursor_ = cursor_.next();
  }

  MLA_DEVICE int latent_cols() const { return W::kIsPadded ? maps_.latent_cols : W::kDv; }

  // Only a row's last atom can be in a second buffer.
  template <int kRows>
  MLA_DEVICE void gather_left(RowParts mine, uint32_t present, uint64_t policy) const {
    gather<kRows, kHalfAtoms>(half_rows(kLeft), half_atoms(), mine.latent, latent_cols(), present,
                              policy);
    if constexpr (kHasRope)
      gather<kRows, 1>(rope_rows(), 1, mine.column(latent_cols()), p_.d_qk - latent_cols(), present,
                       policy);
  }

  template <int kRows>
  MLA_DEVICE void gather_right(RowParts mine, uint32_t present, uint64_t policy) const {
    constexpr int kAtoms = kHasRope ? kHalfAtoms : kHalfAtoms - 1;
    const int half_cols = half_atoms() * kAtomCols;
    gather<kRows, kAtoms>(half_rows(kRight), half_atoms(),
                          mine.latent + ptrdiff_t{half_cols} * kValueBytes,
                          latent_cols() - half_cols, present, policy);
    if constexpr (!kHasRope)
      gather<kRows, 1>(half_rows(kRight) + kAtoms * kAtomBytes, kHalfAtoms,
                       mine.column(W::kDqk - kAtomCols), kAtomCols, present, policy);
  }

  // Fills up to kCount atoms of the warp's `rows`, in a part that is `atoms` wide. In a padded
  // variant, only the first `cols` columns are read.
  template <int kRows, int kCount>
  MLA_DEVICE void gather(uint32_t rows, int atoms, const char* mine, int cols, uint32_t present,
                         uint64_t policy) const {
    const int lane = unhoisted_lane_index();
    const int chunk = lane % kRowLanes;
    MLA_UNROLL
    for (int first_row = 0; first_row < kRows; first_row += kWarpLanes / kRowLanes) {
      const int row = first_row + lane / kRowLanes;
      const char* source = pointer_of_lane(mine, row) + ptrdiff_t{chunk} * kChunkBytes;
      const uint32_t place = rows + first_row / kBandRows * atoms * kAtomBytes +
                             RopePart::chunk_offset(row % kBandRows, chunk);
      MLA_UNROLL
      for (int atom = 0; atom < kCount; ++atom) {
        if (atom >= atoms) break;
        const bool is_inside = !W::kIsPadded || atom * kAtomCols + chunk * kChunkValues < cols;
        cp_async_chunk(place + atom * kAtomBytes, source + ptrdiff_t{atom} * kAtomRowBytes,
                       is_inside && (present >> row & 1U) != 0, policy);
      }
    }
  }

  MLA_DEVICE void publish_gathered(Side side) {
    smem_.full[cursor_.stage][side].await_chunks();
    publish(side, 0);
  }

  const Problem& p_;
  const Schedule& s_;
  const CacheMaps& maps_;
  SharedStorage& smem_;
  int warp_;
  int open_ = -1;
  bool has_prologue_keys_ = false;
  Cursor cursor_;
};

}  // namespace mla::gpu::hopper
