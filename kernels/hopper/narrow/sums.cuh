// Half of the output of a block of 16 rows: O^T += V^T P^T, and writing it out.
//
// There is a sum for each atom, of which a warp has 16 columns.
#pragma once

#include "kernels/hip/partials.hpp"
#include "kernels/hopper/pipeline.cuh"

namespace mla::hopper::narrow {

template <class T>
class Sums {
 public:
  MLA_DEVICE Sums(const Problem& p, const Schedule& s, Shared& shared, int side)
      : p_(p), s_(s), shared_(shared), side_(side) {}

  MLA_DEVICE void add(Cursor at) {
    if (__any_sync(kAllLanes, shared_.narrow.has_factors[at.stage])) [[unlikely]]
      rescale(shared_.factors[at.stage]);
    MLA_UNROLL
    for (Sum& sum : sums_) sum.pin();
    begin_mmas();
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      MLA_UNROLL
      for (int atom = 0; atom < kHalfAtoms; ++atom) {
        const Descriptor values =
            value_operand(shared_.halves[at.half(side_)], atom * kAtomCols, step);
        mma_add<T, true>(sums_[atom], values, operand(shared_.ropes[at.stage], step), true);
      }
    }
    commit_mmas();
    wait_for_mmas();
    MLA_UNROLL
    for (Sum& sum : sums_) sum.pin();
  }

  MLA_DEVICE void store(int index) {
    const OpenSegment& open = shared_.segments[index];
    const int row = lane_index() / 2;
    const bool wanted = row < open.segment.block.rows;
    rescale(open.normalizers);
    if (!__any_sync(kAllLanes, open.segment.is_partial())) {
      if (p_.rounding != Rounding::kNearestEven)
        for_each_value([&](float& value, int) { value = cut_to_bf16(value, p_.rounding); });
      store_rows<T>(p_.out.row(open.segment.block.locate(p_, row)), wanted);
      return;
    }
    const hip::PartialScale scale(largest(shared_.narrow.magnitudes[index][side_]));
    for_each_value([&](float& value, int) { value *= scale.encode; });
    auto& partial = *s_.partial<hip::PartialRow>(open.segment.partial_row + row);
    static_assert(hip::PartialRow::kGroupCols * kGroupWarps == kHalfCols,
                  "a warp writes one weight");
    if (wanted && lane_index() % 2 == 0)
      partial.weights[side_ * kGroupWarps + warp_in_group()] = {scale.decode, open.lse2[row]};
    store_rows<Fp16>(reinterpret_cast<char*>(partial.values), wanted);
  }

 private:
  using Sum = Accumulator<kNarrowRows>;
  static constexpr int kValues = 2 * Sum::kPerRow;  // of a thread in a sum

  // Gives each with the index of its row among the thread's.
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

  // All rows are means of the same values, so one scale serves them all.
  MLA_DEVICE float largest(Vector<float, kGroupWarps>& by_warp) const {
    const float mine = largest_of<kHalfAtoms * kValues>(
        [&](int i) { return fabsf(sums_[i / kValues].values[i % kValues]); });
    const uint32_t bits = __reduce_max_sync(kAllLanes, bit_cast<uint32_t>(fmaxf(mine, 0.0F)));
    if (elect_one()) by_warp.at[warp_in_group()] = bit_cast<float>(bits);
    sync_warpgroup(kFirstSideBarrier + side_);
    const Vector<float, kGroupWarps> all = by_warp;
    return largest_of<kGroupWarps>([&](int warp) { return all.at[warp]; });
  }

  // `row` is the start of the one that this lane writes.
  template <class To>
  MLA_DEVICE void store_rows(char* row, bool wanted) const {
    Staging& staging = shared_.stagings[threadIdx.x / kWarpLanes];
    Chunk chunks[kHalfAtoms];
    MLA_UNROLL
    for (int atom = 0; atom < kHalfAtoms; ++atom)
      chunks[atom] = staging.transposed_to_chunk(sums_[atom].template fragment<To>(0));
    Chunk* first = reinterpret_cast<Chunk*>(row) + side_ * kHalfCols / kChunkValues +
                   warp_in_group() * 2 + lane_index() % 2;
    MLA_UNROLL
    for (int atom = 0; atom < kHalfAtoms; ++atom) {
      if (wanted) first[atom * kAtomCols / kChunkValues] = chunks[atom];
    }
  }

  const Problem& p_;
  const Schedule& s_;
  Shared& shared_;
  int side_;
  Sum sums_[kHalfAtoms] = {};
};

}  // namespace mla::hopper::narrow
