// A PV consumer of hopper_quantized: it accumulates half of the output's columns, and writes them
// in its epilogue.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/gpu/partials.hpp"
#include "kernels/hopper/quantized/pipeline.cuh"
#include "kernels/hopper/quantized/pv_product.cuh"

namespace mla::gpu::hopper::quantized {

template <class Formats, int kRows>
class PvConsumer {
  using SharedStorage = quantized::SharedStorage<Formats, kRows>;

 public:
  MLA_DEVICE PvConsumer(const Problem& p, const Schedule& s, SharedStorage& smem)
      : p_(p), s_(s), smem_(smem), atom_(uniform(static_cast<int>(threadIdx.x / kWarpLanes))) {}

  MLA_DEVICE void mainloop() {
    if (Formats::kPvSides < kSides && atom_ >= kGroupWarps) return;
    for (RingCursor<SharedStorage::kOpenSplits> at;; at.advance()) {
      smem_.split_full[at.index].sleep_until(at.parity);
      const OpenSplit& open = smem_.splits[at.index];
      if (uniform(open.split.block.rows) == 0) return;
      for (bool is_first = true; !add_tile(is_first);) is_first = false;
      smem_.normalizers_full[at.index].wait(at.parity);
      epilogue(open);
    }
  }

 private:
  using OpenSplit = SharedStorage::OpenSplit;
  using Sum = Accumulator<kRows>;
  static constexpr int kCount = Sum::kPerRow;  // the query rows that a thread has

  // Adds one tile's P V. Returns whether the tile was the split's last.
  MLA_DEVICE bool add_tile(bool is_first) {
    auto& stage = smem_.stages[tile_.index];
    const int lane = unhoisted_lane_index();
    stage.full.sleep_until(tile_.parity);
    const uint32_t flags = stage.label.flags;
    // The product starts to read keys at once, but the QK consumer may yet clear those of a masked
    // tile.
    if ((kRows == kUnionRows || !p_.queries.sparse()) &&
        any_lane((flags & TileLabel::kMasked) != 0))
      stage.p_full.sleep_until(tile_.parity);
    with_tile_format<Formats>(p_, stage.format, [&](auto format) {
      PvProduct<format.value, kRows, Formats::kAtoms> product(smem_.tiles[tile_.index],
                                                              key_order<Formats>(), atom_, lane);
      stage.p_full.sleep_until(tile_.parity);
      if (any_lane(stage.has_factors)) [[unlikely]]
        rescale(stage.factors);
      product.run(smem_.probabilities[tile_.index], stage.scales, sums_, !is_first);
    });
    const bool is_last = any_lane((flags & TileLabel::kLast) != 0);
    stage.empty.arrive();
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

  MLA_DEVICE Values row_values(int index, float factor) {
    Values values;
    MLA_UNROLL
    for (int col = 0; col < kChunkValues; ++col) values.at[col] = value(index, col) * factor;
    return values;
  }

  MLA_DEVICE void epilogue(const OpenSplit& open) {
    if (any_lane(open.split.is_partial())) {
      store_partial(open);
      return;
    }
    rescale(open.normalizers);
    if (p_.rounding != Rounding::kNearestEven) [[unlikely]]
      for_each_value([&](float& value) { value = before_rounding(value, p_.rounding); });
    if (Formats::First::kIsBlock || p_.format == Format::kBf16) {
      store_whole<Bf16>(open.split.block);
    } else {
      store_whole<Fp16>(open.split.block);
    }
  }

  // Stores a final result. Each lane computes the address of one row, and the others get it by a
  // shuffle.
  template <class T>
  MLA_DEVICE void store_whole(const RowBlock block) {
    const int lane = unhoisted_lane_index();
    const int offset = first_value_col(atom_, lane) * kValueBytes;
    const char* found = nullptr;
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (value_column(i) % kWarpLanes == 0)
        found = p_.out.row(block.locate(p_, value_column(i) + lane));
      char* row = const_cast<char*>(pointer_of_lane(found, query_row(lane, i)));
      if (query_row(lane, i) < block.rows && (!Formats::kIsPadded || offset < p_.d_v * kValueBytes))
        store_global(reinterpret_cast<Chunk*>(row + offset), rounded<T>(row_values(i, 1)));
    }
  }

  // Stores a partial result. Each row's fp16 scale is chosen from its unnormalized sums, and the
  // stored scale includes the normalizer.
  MLA_DEVICE void store_partial(const OpenSplit& open) {
    static_assert(PartialRow::kGroupCols == kAtomCols, "a warp's columns have one scale");
    const int lane = unhoisted_lane_index();
    float largest[kCount];
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i)
      largest[i] = max_of<kChunkValues>([&](int col) { return fabsf(value(i, col)); });
    max_by_row(largest);
    auto* partials = s_.partial<PartialRow>(open.split.partial_row);
    const int rows = open.split.block.rows;
    // Eight lanes share the same rows, and each writes the weights of two of them.
    float decodes[2] = {};
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const PartialScale scale(largest[i]);
      const Chunk chunk = rounded<Fp16>(row_values(i, scale.encode));
      if (query_row(lane, i) < rows)
        *reinterpret_cast<Chunk*>(
            &partials[query_row(lane, i)].values[first_value_col(atom_, lane)]) = chunk;
      if (i / 2 == lane / 4) decodes[i % 2] = scale.decode;
    }
    MLA_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (const int row = 2 * lane + i; row < rows)
        partials[row].weights[atom_] = {decodes[i] * open.normalizers[row], open.lse2[row]};
    }
  }

  const Problem& p_;
  const Schedule& s_;
  SharedStorage& smem_;
  int atom_;
  RingCursor<SharedStorage::kStages> tile_;
  Sum sums_[kSums];
};

}  // namespace mla::gpu::hopper::quantized
