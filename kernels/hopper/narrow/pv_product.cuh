// O^T += V^T P^T for half of the columns of a block of 16 query rows, and its epilogue.
//
// There is an accumulator for each atom of 64 columns, of which a warp has 16.
#pragma once

#include "kernels/gpu/partials.hpp"
#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper::narrow {

template <class T>
class PvProduct {
 public:
  // Computes the output addresses now, since the whole chip may be waiting for the epilogue later.
  MLA_DEVICE PvProduct(const Problem& p, const Schedule& s, SharedStorage& smem, int side,
                       int index)
      : p_(p),
        smem_(smem),
        open_(smem.splits[index]),
        magnitudes_(smem.swap_ab.magnitudes[index][side]),
        side_(side),
        is_partial_(any_lane(open_.split.is_partial())) {
    static_assert(PartialRow::kGroupCols * kGroupWarps == kHalfCols, "a warp writes one weight");
    const Destination& split = open_.split;
    const int row = lane_index() / 2;
    if (row >= split.block.rows) return;
    char* start = p.out.row(split.block.locate(p, row));
    if (is_partial_) {
      auto& partial = *s.partial<PartialRow>(split.partial_row + row);
      start = reinterpret_cast<char*>(partial.values);
      if (lane_index() % 2 == 0) weight_ = &partial.weights[side * kGroupWarps + warp_in_group()];
    }
    chunks_ = reinterpret_cast<Chunk*>(start) + side * kHalfCols / kChunkValues +
              warp_in_group() * 2 + lane_index() % 2;
  }

  MLA_DEVICE void add(Cursor at) {
    if (any_lane(smem_.swap_ab.has_factors[at.stage])) [[unlikely]]
      rescale(smem_.factors[at.stage]);
    MLA_UNROLL
    for (Sum& sum : sums_) sum.pin();
    wgmma_fence();
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      MLA_UNROLL
      for (int atom = 0; atom < kHalfAtoms; ++atom) {
        const Descriptor values =
            value_operand(smem_.halves[at.half(side_)], atom * kAtomCols, step);
        mma_add<T, true>(sums_[atom], values, operand(smem_.ropes[at.stage], step), true);
      }
    }
    wgmma_commit();
    wgmma_wait();
    MLA_UNROLL
    for (Sum& sum : sums_) sum.pin();
  }

  MLA_DEVICE void epilogue() {
    if (!is_partial_) {
      rescale(open_.normalizers);
      if (std::is_same_v<T, Bf16> && p_.rounding != Rounding::kNearestEven)
        for_each_value([&](float& value, int) { value = before_rounding(value, p_.rounding); });
      store_rows<T>();
      return;
    }
    share_magnitudes();
    const auto scale_of = [&](int row) {
      const Vector<float, kGroupWarps> all = magnitudes_[row];
      return PartialScale(max_of<kGroupWarps>([&](int warp) { return all.at[warp]; }));
    };
    const int lane = unhoisted_lane_index();
    if (const int row = lane / 2; weight_ != nullptr)
      store_global(weight_, {scale_of(row).decode * open_.normalizers[row], open_.lse2[row]});
    float factors[Sum::kPerRow];
    MLA_UNROLL
    for (int i = 0; i < Sum::kPerRow; ++i) factors[i] = scale_of(query_row(lane, i)).encode;
    for_each_value([&](float& value, int row) { value *= factors[row]; });
    store_rows<Fp16>();
  }

 private:
  using Sum = Accumulator<kSwapAbRows>;
  static constexpr int kValues = 2 * Sum::kPerRow;  // a thread's values in one accumulator

  // Calls `visit` with each value and the index of its query row among the thread's.
  MLA_DEVICE void for_each_value(auto visit) {
    MLA_UNROLL
    for (int i = 0; i < kHalfAtoms * kValues; ++i)
      visit(sums_[i / kValues].at(i % 2, i % kValues / 2), i % kValues / 2);
  }

  MLA_DEVICE void rescale(const float* table) {
    float factors[Sum::kPerRow];
    read_by_row(unhoisted_lane_index(), table, factors);
    for_each_value([&](float& value, int row) { value *= factors[row]; });
  }

  // Stores each warp's largest magnitude of each row in smem, from which the partial result's scale
  // is chosen.
  MLA_DEVICE void share_magnitudes() {
    float largest[Sum::kPerRow];
    MLA_UNROLL
    for (int row = 0; row < Sum::kPerRow; ++row)
      largest[row] =
          max_of<2 * kHalfAtoms>([&](int i) { return fabsf(sums_[i / 2].at(i % 2, row)); });
    max_by_row(largest);
    const int lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int i = 0; i < Sum::kPerRow; ++i) {
      if (lane < 4) magnitudes_[query_row(lane, i)].at[warp_in_group()] = largest[i];
    }
    sync_warpgroup(kFirstSideBarrier + side_);
  }

  template <class To>
  MLA_DEVICE void store_rows() const {
    Staging& staging = smem_.stagings[threadIdx.x / kWarpLanes];
    Chunk chunks[kHalfAtoms];
    MLA_UNROLL
    for (int atom = 0; atom < kHalfAtoms; ++atom)
      chunks[atom] = staging.transposed_to_chunk(sums_[atom].template fragment<To>(0));
    MLA_UNROLL
    for (int atom = 0; atom < kHalfAtoms; ++atom) {
      if (chunks_ != nullptr) store_global(chunks_ + atom * kAtomCols / kChunkValues, chunks[atom]);
    }
  }

  const Problem& p_;
  SharedStorage& smem_;
  const OpenSplit& open_;
  Vector<float, kGroupWarps>* magnitudes_;  // indexed by query row
  int side_;
  bool is_partial_;
  Chunk* chunks_ = nullptr;  // this lane's first output chunk, if it has a row
  PartialRow::Weight* weight_ = nullptr;
  Sum sums_[kHalfAtoms] = {};
};

}  // namespace mla::gpu::hopper::narrow
