// The producer for 16-bit keys. It brings them into smem ahead of the arithmetic.
//
// NVIDIA GPUs copy them with cp.async. On AMD GPUs the next tile waits in registers.
#pragma once

#include "kernels/hip/tuned/addresses.hpp"
#include "kernels/hip/tuned/stages.hpp"

namespace mla::gpu::hip {

// A key has kMainCols columns and perhaps a slice of RoPE. Its V starts at column kValueCol of the
// tile: that is 0 for a latent key, which is its own value.
struct LatentWidths {
  static constexpr int kMainCols = kMaxDv;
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
using PlainTile = Tile<Widths::kMainCols + max(kSliceCols, Widths::kValueCol)>;

#if MLA_GPU_CUDA
template <class Stage, int kCount>
using PlainStages = CopiedStages<Stage>;
#else
template <class Stage, int kCount>
using PlainStages = RegisterStages<Stage, kCount>;
#endif

template <class T, class KeyWidths, int kThreads, int kStages>
class PlainProducer : public PlainStages<PlainTile<KeyWidths>, kStages> {
  using Base = PlainStages<PlainTile<KeyWidths>, kStages>;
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

  // Sets the addresses of the next tile to fetch.
  MLA_DEVICE void set_keys(const Address* keys) {
    keys_ = keys;
    MLA_UNROLL
    for (int pass = 0; pass < Lanes::kPasses; ++pass)
      firsts_[pass] = keys[lanes_.row(pass)].at[Address::kFirst];
#if MLA_GPU_CUDA
    this->start_tile();
#endif
  }

  // Loads one slice of the tile; slices must come in order. If the call has no RoPE part, that
  // slice is unused.
  MLA_DEVICE void fetch(int slice) {
    MLA_UNROLL
    for (int pass = 0; pass < Lanes::kPasses; ++pass) {
      const char* from = start_of(slice, pass) + lanes_.place() * kChunkBytes;
#if MLA_GPU_CUDA
      // Absent keys are zero-filled without a read. If all SMs read the one row of zeros, they
      // would queue at its slice of L2.
      Base::copy(place(this->filling(), slice, pass), from,
                 firsts_[pass] != zero_row() && (slice != kMainSlices || has_rope_));
#else
      load_global(waiting_[slice][pass], from);
#endif
    }
#if MLA_GPU_CUDA
    if (slice == kSlices - 1) Base::end_tile();
#endif
  }

#if !MLA_GPU_CUDA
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
  MLA_DEVICE const char* start_of(int slice, int pass) const {
    constexpr int kSliceBytes = kSliceCols * kValueBytes;
    const Address& key = keys_[lanes_.row(pass)];
    if constexpr (Widths::kValueCol != 0) {
      if (slice > kMainSlices)
        return key.at[Address::kThird] + (slice - kMainSlices - 1) * kSliceBytes;
    }
    const bool is_last = slice >= kMainSlices - (has_rope_ ? 0 : 1);
    return is_last ? key.at[Address::kLast] : firsts_[pass] + slice * kSliceBytes;
  }

  MLA_DEVICE Chunk& place(Stage& tile, int slice, int pass) const {
    return tile.rows.at[lanes_.row(pass)][slice * kRowThreads + lanes_.place()];
  }

  bool has_rope_;
  Lanes lanes_;
  const Address* keys_ = nullptr;
  const char* firsts_[Lanes::kPasses] = {};
  Chunk waiting_[kSlices][Lanes::kPasses];
};

}  // namespace mla::gpu::hip
