// The producer for 16-bit keys. It brings them into smem ahead of the arithmetic.
//
// NVIDIA GPUs copy them with cp.async. On AMD GPUs the next tile waits in registers.
#pragma once

#include "kernels/hip/tuned/addresses.hpp"
#include "kernels/hip/tuned/stages.hpp"

#if MLA_NVIDIA_SCHEDULE
#include "kernels/hip/tuned/swizzled_tile.hpp"
#endif

namespace mla::gpu::hip {

// A key has kMainCols columns and perhaps a slice of RoPE. Its V starts at column kValueCol of the
// tile: that is 0 for a latent key, which is its own value.
struct LatentWidths {
  static constexpr int kMainCols = kMaxDv;
  static constexpr int kValueCol = 0;
};

struct WideWidths {
  static constexpr int kMainCols = kWideDv;
  static constexpr int kValueCol = 0;
};

struct ExpandedWidths {
  static constexpr int kMainCols = 128;
  static constexpr int kValueCol = kMainCols + kSliceCols;
};

// The kWidth of a producer whose keys may or may not have the slice of RoPE.
inline constexpr int kAnyWidth = 0;

template <class Widths>
bool has_widths(const Problem& p) {
  return p.has_cache() == (Widths::kValueCol == 0) && p.d_v == Widths::kMainCols &&
         (p.d_qk == Widths::kMainCols || p.d_qk == Widths::kMainCols + kSliceCols);
}

template <class Widths>
inline constexpr int kPlainCols = Widths::kMainCols + max(kSliceCols, Widths::kValueCol);

#if MLA_NVIDIA_SCHEDULE
template <class Widths>
struct PlainTile {
  SwizzledRows<kPlainCols<Widths> / kSliceCols> rows;  // the rows of absent keys are zeros
};

template <class Widths, int kCount>
using PlainStages = CopiedStages<PlainTile<Widths>, kCount, Widths::kValueCol == 0>;
#else
template <class Widths>
using PlainTile = Tile<kPlainCols<Widths>>;

template <class Widths, int kCount>
using PlainStages = RegisterStages<PlainTile<Widths>, kCount>;
#endif

template <class KeyWidths, int kThreads, int kStages>
class PlainProducer : public PlainStages<KeyWidths, kStages> {
  using Base = PlainStages<KeyWidths, kStages>;
  using Lanes = Fetcher<kThreads>;

 public:
  using Widths = KeyWidths;
  using Stage = PlainTile<Widths>;
  using Address = KeyAddress<Widths::kValueCol == 0 ? 2 : 3>;
  static constexpr bool kIsQuantized = false;
  static constexpr bool kMayHaveResidues = false;
  static constexpr bool kLacksSign = false;
  static constexpr int kWidth = kAnyWidth;
  static constexpr int kMainSlices = Widths::kMainCols / kSliceCols;
  static constexpr int kSlices = (Widths::kValueCol == 0 ? 1 : 2) * kMainSlices + 1;

  MLA_DEVICE PlainProducer(const Problem& p, const QuantizedTensor& /*keys*/,
                           typename Base::Stages& stages, const LaunchTuning& tuning)
      : Base(stages, tuning), has_rope_(p.d_qk > Widths::kMainCols) {}

  MLA_DEVICE static Address absent() { return Address::of_zeros(); }

  MLA_DEVICE static Address locate(const Problem& p, const QuantizedTensor& keys, RowIndex at) {
    const RowParts row = keys.row(at);
    Address address{{row.latent, row.column(p.d_qk - kSliceCols)}};
    if constexpr (Widths::kValueCol != 0) address.at[Address::kThird] = p.values.row(at);
    return address;
  }

  // Starts loading a tile. If the call has no RoPE part, that slice is unused.
  MLA_DEVICE void fetch(const Address* keys) {
    Address own[Lanes::kPasses];
    MLA_UNROLL
    for (int pass = 0; pass < Lanes::kPasses; ++pass) own[pass] = keys[lanes_.row(pass)];
#if MLA_NVIDIA_SCHEDULE
    Stage& tile = this->replace();
#endif
    MLA_UNROLL
    for (int i = 0; i < kSlices * Lanes::kPasses; ++i) {
      const int slice = i / Lanes::kPasses;
      const int pass = i % Lanes::kPasses;
      const char* from = start_of(own[pass], slice) + lanes_.place() * kChunkBytes;
#if MLA_NVIDIA_SCHEDULE
      // Absent keys are zero-filled without a read. If all SMs read the one row of zeros, they
      // would queue at its slice of L2.
      Base::copy(
          place(tile, slice, pass), from,
          own[pass].at[Address::kFirst] != zero_row() && (slice != kMainSlices || has_rope_));
#else
      load_global(waiting_[slice][pass], from);
#endif
    }
#if MLA_NVIDIA_SCHEDULE
    Base::end_tile();
#endif
  }

#if !MLA_NVIDIA_SCHEDULE
  MLA_DEVICE void store() {
    Stage& tile = this->replace();
    wait_for_loads();
    MLA_UNROLL
    for (int i = 0; i < kSlices * Lanes::kPasses; ++i) {
      store_smem(place(tile, i / Lanes::kPasses, i % Lanes::kPasses),
                 waiting_[i / Lanes::kPasses][i % Lanes::kPasses]);
    }
  }
#endif

 private:
  MLA_DEVICE const char* start_of(const Address& key, int slice) const {
    constexpr int kSliceBytes = kSliceCols * kValueBytes;
    if constexpr (Widths::kValueCol != 0) {
      if (slice > kMainSlices)
        return key.at[Address::kThird] + (slice - kMainSlices - 1) * kSliceBytes;
    }
    const bool is_last = slice >= kMainSlices - (has_rope_ ? 0 : 1);
    return is_last ? key.at[Address::kLast] : key.at[Address::kFirst] + slice * kSliceBytes;
  }

  MLA_DEVICE Chunk& place(Stage& tile, int slice, int pass) const {
#if MLA_NVIDIA_SCHEDULE
    return tile.rows.chunk(lanes_.row(pass), slice, lanes_.place());
#else
    return tile.rows.at[lanes_.row(pass)][slice * kRowThreads + lanes_.place()];
#endif
  }

  bool has_rope_;
  Lanes lanes_;
  Chunk waiting_[kSlices][Lanes::kPasses];
};

}  // namespace mla::gpu::hip
