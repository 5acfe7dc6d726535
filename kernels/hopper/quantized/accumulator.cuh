// The accumulator role: half of the output's columns, and writing them out.
#pragma once

#include "kernels/common/coded_row.hpp"
#include "kernels/hip/partials.hpp"
#include "kernels/hopper/quantized/pipeline.cuh"
#include "kernels/hopper/quantized/value_product.cuh"

namespace mla::hopper::quantized {

template <class Formats, int kRows>
class OutputAccumulator {
  using Shared = quantized::Shared<Formats, kRows>;

 public:
  MLA_DEVICE OutputAccumulator(const Problem& p, const Schedule& s, Shared& shared)
      : p_(p), s_(s), shared_(shared), atom_(uniform(static_cast<int>(threadIdx.x / kWarpLanes))) {}

  MLA_DEVICE void run() {
    shared_.for_each_segment([&](const OpenSegment& open, auto at) {
      for (bool is_first = true; !add_tile(is_first);) is_first = false;
      shared_.summed[at.index].wait(at.parity);
      store(open);
    });
  }

 private:
  using OpenSegment = Shared::OpenSegment;
  using Sum = Accumulator<kRows>;
  static constexpr int kCount = Sum::kPerRow;  // of a thread's query rows

  // Returns whether it was the segment's last.
  MLA_DEVICE bool add_tile(bool is_first) {
    auto& stage = shared_.stages[tile_.index];
    const int lane = unhoisted_lane_index();
    stage.loaded.sleep_until(tile_.parity);
    const uint32_t flags = stage.label.flags;
    with_tile_format<Formats>(p_, stage.format, [&](auto format) {
      ValueProduct<format.value, kRows> product(shared_.tiles[tile_.index], key_order<Formats>(),
                                                atom_, lane);
      stage.scored.sleep_until(tile_.parity);
      if (__any_sync(kAllLanes, stage.has_factors)) [[unlikely]]
        rescale(stage.factors);
      product.run(shared_.probabilities[tile_.index], sums_, !is_first);
    });
    const bool is_last = __any_sync(kAllLanes, (flags & TileLabel::kLast) != 0);
    stage.freed.arrive();
    tile_.advance();
    return is_last;
  }

  MLA_DEVICE void rescale(const float* table) {
    float factors[kCount];
    read_by_row(unhoisted_lane_index(), table, factors);
    MLA_UNROLL
    for (int i = 0; i < kCount * kChunkValues; ++i)
      // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): the first tile's wgmmas set them
      value(i / kChunkValues, i % kChunkValues) *= factors[i / kChunkValues];
  }

  MLA_DEVICE float& value(int index, int col) {
    return sums_[pair_of_sum(col / 2)].at(col % 2, index);
  }

  template <class Visit>
  MLA_DEVICE void for_each_value(Visit visit) {
    MLA_UNROLL
    for (int i = 0; i < kCount * kChunkValues; ++i)
      visit(value(i / kChunkValues, i % kChunkValues));
  }

  // Calls `use` with each of this thread's rows that the block has, and its values there.
  template <class Use>
  MLA_DEVICE void for_each_row(int rows, Use use) {
    const int lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (query_row(lane, i) >= rows) break;
      Values values;
      MLA_UNROLL
      for (int col = 0; col < kChunkValues; ++col) values.at[col] = value(i, col);
      use(query_row(lane, i), values);
    }
  }

  MLA_DEVICE void store(const OpenSegment& open) {
    rescale(open.normalizers);
    if (__any_sync(kAllLanes, open.segment.is_partial())) {
      store_partial(open);
      return;
    }
    if (p_.rounding != Rounding::kNearestEven)
      for_each_value([&](float& value) { value = cut_to_bf16(value, p_.rounding); });
    const RowBlock block = open.segment.block;
    const int offset = first_value_col(atom_, unhoisted_lane_index()) * kValueBytes;
    for_each_row(block.rows, [&](int row, const Values& values) {
      const bool is_bf16 = Formats::First::kIsBlock || p_.format == Format::kBf16;
      *reinterpret_cast<Chunk*>(p_.out.row(block.locate(p_, row)) + offset) =
          is_bf16 ? rounded<Bf16>(values) : rounded<Fp16>(values);
    });
  }

  // All rows are means of the same values, so one scale serves them all.
  MLA_DEVICE void store_partial(const OpenSegment& open) {
    const Destination& segment = open.segment;
    using hip::PartialRow;
    static_assert(PartialRow::kGroupCols == kAtomCols, "a warp's columns have one scale");
    const float largest = largest_of<kCount * kChunkValues>(
        [&](int i) { return fabsf(value(i / kChunkValues, i % kChunkValues)); });
    const hip::PartialScale scale(
        bit_cast<float>(__reduce_max_sync(kAllLanes, bit_cast<uint32_t>(fmaxf(largest, 0.0F)))));
    auto* partials = s_.partial<PartialRow>(segment.partial_row);
    const int rows = segment.block.rows;
    const int col = first_value_col(atom_, unhoisted_lane_index());
    for_each_row(rows, [&](int row, const Values& values) {
      *reinterpret_cast<Chunk*>(&partials[row].values[col]) =
          rounded<Fp16>(scaled(values, scale.encode));
    });
    MLA_UNROLL
    for (int first = 0; first < kRows; first += kWarpLanes) {
      if (const int row = first + unhoisted_lane_index(); row < rows)
        partials[row].weights[atom_] = {scale.decode, open.lse2[row]};
    }
  }

  const Problem& p_;
  const Schedule& s_;
  Shared& shared_;
  int atom_;
  RingCursor<Shared::kStages> tile_;
  Sum sums_[kSums];
};

}  // namespace mla::hopper::quantized
