// The accumulator role: half of the output's columns, and writing them out.
#pragma once

#include "kernels/hip/partials.hpp"
#include "kernels/hip/store.hpp"
#include "kernels/hopper/quantized/value_product.cuh"

namespace mla::hopper::quantized {

template <class T, class Formats, int kRows>
class OutputAccumulator {
 public:
  MLA_DEVICE OutputAccumulator(const Problem& p, const Schedule& s, Shared<kRows>& shared)
      : p_(p), s_(s), shared_(shared), atom_(uniform(static_cast<int>(threadIdx.x / kWarpLanes))) {}

  MLA_DEVICE void run() {
    shared_.for_each_segment([&](const OpenSegment& open) {
      for (bool is_first = true; !add_tile(is_first);) is_first = false;
      store(open);
    });
  }

 private:
  using OpenSegment = Shared<kRows>::OpenSegment;
  using Sum = Accumulator<kRows>;
  static constexpr int kCount = Sum::kPerRow;  // of a thread's query rows

  // Returns whether it was the segment's last.
  MLA_DEVICE bool add_tile(bool is_first) {
    auto& stage = shared_.stages[tile_.index];
    stage.scored.wait(tile_.parity);
    if (__any_sync(kAllLanes, stage.has_factors)) rescale(stage.factors);
    Formats::with_format(stage.format, [&](auto format) {
      ValueProduct<T, format.value, kRows>(p_, shared_.tiles[tile_.index], atom_)
          .run(shared_.probabilities[tile_.index], sums_, !is_first);
    });
    const bool is_last = __any_sync(kAllLanes, (stage.label.flags & TileLabel::kLast) != 0);
    stage.freed.arrive_if(lane_index() == 0);
    tile_.advance();
    return is_last;
  }

  MLA_DEVICE void rescale(const float* table) {
    float factors[kCount];
    read_by_row(table, factors);
    MLA_UNROLL
    for (int i = 0; i < kCount * kChunkValues; ++i)
      value(i / kChunkValues, i % kChunkValues) *= factors[i / kChunkValues];
  }

  MLA_DEVICE float& value(int index, int col) { return sums_[col / 2].at(col % 2, index); }

  MLA_DEVICE void store(const OpenSegment& open) {
    const Segment& segment = open.segment;
    const int col = first_value_col(atom_);
    const int first_row = first_query_row();
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      Values values;
      MLA_UNROLL
      for (int j = 0; j < kChunkValues; ++j) values.at[j] = value(i, j);
      const int row = first_row + value_column(i);
      if (segment.is_partial()) {
        store_partial(open, row, col, values);
      } else if (row < segment.block.rows) {
        *reinterpret_cast<Chunk*>(p_.out.row(segment.block.locate(p_, row)) + col * kValueBytes) =
            hip::rounded_output<T>(p_, scaled(values, open.normalizers[row]));
      }
    }
  }

  MLA_DEVICE void store_partial(const OpenSegment& open, int row, int col,
                                const Values& values) const {
    using hip::PartialRow;
    static_assert(PartialRow::kGroupCols == kAtomCols, "a warp's columns have one scale");
    const hip::PartialScale scale(
        reduce_column(largest_of<kChunkValues>([&](int i) { return fabsf(values.at[i]); }),
                      [](float a, float b) { return fmaxf(a, b); }));
    if (row >= open.segment.block.rows) return;
    PartialRow& partial = *s_.partial<PartialRow>(open.segment.partial_row + row);
    if (col % kAtomCols == 0) partial.scales[atom_] = scale.decode * open.normalizers[row];
    *reinterpret_cast<Chunk*>(&partial.values[col]) =
        hip::rounded<Fp16>(scaled(values, scale.encode));
  }

  const Problem& p_;
  const Schedule& s_;
  Shared<kRows>& shared_;
  int atom_;
  RingCursor<Shared<kRows>::kStages> tile_;
  Sum sums_[kSums];
};

}  // namespace mla::hopper::quantized
