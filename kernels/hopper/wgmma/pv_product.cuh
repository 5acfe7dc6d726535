// O += P V for half of the columns of a block of up to 64 query rows, and its epilogue.
#pragma once

#include "kernels/gpu/partials.hpp"
#include "kernels/gpu/team_sums.hpp"
#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper {

template <class T, class W>
class PvProduct {
 public:
  MLA_DEVICE PvProduct(const Problem& p, const Schedule& s, SharedStorage& smem, int side,
                       int index)
      : p_(p), s_(s), smem_(smem), side_(side), index_(index) {}

  MLA_DEVICE void add(Cursor at) {
    rescale(at);
    smem_.pv_turn[at.stage][side_].wait(at.parity);
    multiply(at);
  }

  MLA_DEVICE void epilogue() {
    const OpenSplit& open = smem_.splits[index_];
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool wanted = own_row(half) < open.split.block.rows;
      if (!any_lane(wanted)) return;
      if (any_lane(open.split.is_partial())) {
        store_partial(open, half, wanted);
      } else {
        store_whole(open, half, wanted);
      }
    }
  }

 protected:
  // ptxas allows no wider wgmma in a block of 512 threads.
  static constexpr int kOutTileCols = min(W::kHalfCols, 128);
  static constexpr int kOutTiles = W::kHalfCols / kOutTileCols;
  using OutputTile = Accumulator<kOutTileCols>;

  // Maxima soon stop growing, so most tiles skip this.
  MLA_DEVICE void rescale(Cursor at) {
    const float* factors = smem_.factors[at.stage];
    const float mine[2] = {factors[own_row(0)], factors[own_row(1)]};
    if (__all_sync(kAllLanes, mine[0] == 1.0F && mine[1] == 1.0F)) return;
    MLA_UNROLL
    for (OutputTile& out_tile : out_tiles_) out_tile.scale_rows(mine);
  }

  MLA_DEVICE void multiply(Cursor at) {
    MLA_UNROLL
    for (OutputTile& out_tile : out_tiles_) out_tile.pin();
    wgmma_fence();
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      MLA_UNROLL
      for (int out_tile = 0; out_tile < kOutTiles; ++out_tile) {
        const Descriptor values =
            value_operand(smem_.half<W>(at, side_), out_tile * kOutTileCols, step);
        mma_add<T, true>(out_tiles_[out_tile], operand(smem_.ropes[at.stage], step), values);
      }
    }
    wgmma_commit();
    wgmma_wait();
    MLA_UNROLL
    for (OutputTile& out_tile : out_tiles_) out_tile.pin();
  }

  MLA_DEVICE void store_whole(const OpenSplit& open, int half, bool wanted) {
    const int row = own_row(half);
    char* out = p_.out.row(open.split.block.locate(p_, row));
    const Rounding rounding = std::is_same_v<T, Bf16> ? p_.rounding : Rounding::kNearestEven;
    MLA_UNROLL
    for (int out_tile = 0; out_tile < kOutTiles; ++out_tile) {
      out_tiles_[out_tile].template store_result<T>(half, open.normalizers[row], rounding,
                                                    out + out_tile_offset(out_tile),
                                                    cols_of(out_tile, wanted), staging());
    }
  }

  MLA_DEVICE void store_partial(const OpenSplit& open, int half, bool wanted) {
    constexpr int kWeights = W::kHalfCols / PartialRow::kGroupCols;
    static_assert(kWeights <= 4, "each lane of a row writes at most one weight");
    float largest = max_of<kOutTiles * OutputTile::kPerRow>([&](int i) {
      return fabsf(out_tiles_[i / OutputTile::kPerRow].at(half, i % OutputTile::kPerRow));
    });
    largest = over_lanes<4>(largest, [](float a, float b) { return fmaxf(a, b); });
    const PartialScale scale(largest);
    const int row = own_row(half);
    PartialRow& partial = *s_.partial<PartialRow>(open.split.partial_row + row);
    if (wanted && lane_index() % 4 < kWeights) {
      partial.weights[side_ * kWeights + lane_index() % 4] = {scale.decode * open.normalizers[row],
                                                              open.lse2[row]};
    }
    MLA_UNROLL
    for (int out_tile = 0; out_tile < kOutTiles; ++out_tile) {
      out_tiles_[out_tile].template store_row<Fp16>(
          half, scale.encode, reinterpret_cast<char*>(partial.values) + out_tile_offset(out_tile),
          cols_of(out_tile, wanted), staging());
    }
  }

  MLA_DEVICE Staging& staging() const { return smem_.stagings[threadIdx.x / kWarpLanes]; }

  // Returns the byte offset of an output tile in a row of 16-bit values.
  MLA_DEVICE int out_tile_offset(int out_tile) const {
    return (side_ * W::kHalfCols + out_tile * kOutTileCols) * kValueBytes;
  }

  // Returns how many of an output tile's columns to write in a row.
  MLA_DEVICE int cols_of(int out_tile, bool wanted) const {
    if (!wanted) return 0;
    if constexpr (!W::kIsPadded) return kOutTileCols;
    int cols = p_.d_v;
    materialize(cols);  // or every store's predicate would be hoisted into a register
    return cols - out_tile_offset(out_tile) / kValueBytes;
  }

  const Problem& p_;
  const Schedule& s_;
  SharedStorage& smem_;
  int side_;
  int index_;  // the split's index in SharedStorage::splits
  OutputTile out_tiles_[kOutTiles] = {};
};

}  // namespace mla::gpu::hopper
