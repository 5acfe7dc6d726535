// The accumulator role: O += P V for one half of the value columns, and writing that half out.
#pragma once

#include "kernels/hip/partials.hpp"
#include "kernels/hopper/pipeline.cuh"

namespace mla::hopper {

template <class T>
class OutputAccumulator {
 public:
  MLA_DEVICE OutputAccumulator(const Problem& p, const Schedule& s, Shared& shared, int side)
      : p_(p), s_(s), shared_(shared), side_(side) {}

  MLA_DEVICE void run(int cluster_blocks) {
    uint32_t flags = pass_queries(cluster_blocks);
    for (int open = 0; (flags & TileLabel::kStop) == 0; open = next_open_segment(open)) {
      MLA_UNROLL
      for (Panel& panel : panels_) panel = {};
      while ((flags & TileLabel::kLast) == 0) {
        flags = acquire();
        rescale();
        shared_.cued[cursor_.stage][side_].wait(cursor_.parity);
        multiply();
        release(cluster_blocks);
      }
      // Writing out takes long, and the loader can use the queries' room meanwhile.
      flags = (flags & TileLabel::kBreak) != 0 ? 0 : pass_queries(cluster_blocks);
      store(shared_.segments[open]);
    }
  }

 private:
  // ptxas allows no wider wgmma in a block of 512 threads.
  static constexpr int kPanelCols = 128;
  static constexpr int kPanels = kHalfCols / kPanelCols;
  using Panel = Accumulator<kPanelCols>;

  MLA_DEVICE uint32_t acquire() {
    shared_.scored[cursor_.stage].wait(cursor_.parity);
    return shared_.labels[cursor_.stage].flags;
  }

  MLA_DEVICE void release(int cluster_blocks) {
    Barrier& freed = shared_.freed[cursor_.stage][side_];
    freed.arrive();
    if (cluster_blocks > 1 && elect_one()) freed.arrive_in(static_cast<int>(blockIdx.x % 2) ^ 1);
    cursor_ = cursor_.next();
  }

  // A segment's first tile holds its queries.
  MLA_DEVICE uint32_t pass_queries(int cluster_blocks) {
    const uint32_t flags = acquire();
    if ((flags & TileLabel::kStop) == 0) release(cluster_blocks);
    return flags;
  }

  // Maxima soon stop growing, so most tiles skip this.
  MLA_DEVICE void rescale() {
    const float* factors = shared_.factors[cursor_.stage];
    const float mine[2] = {factors[own_row(0)], factors[own_row(1)]};
    if (__all_sync(kAllLanes, mine[0] == 1.0F && mine[1] == 1.0F)) return;
    MLA_UNROLL
    for (Panel& panel : panels_) panel.scale_rows(mine);
  }

  MLA_DEVICE void multiply() {
    MLA_UNROLL
    for (Panel& panel : panels_) panel.pin();
    begin_mmas();
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      MLA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const Descriptor values =
            operand(shared_.halves[cursor_.half(side_)], panel * kPanelCols / kMmaDepth) +
            step * kMmaDepth / kBandRows * HalfPart::kBandBytes;
        mma_add<T, true>(panels_[panel], operand(shared_.ropes[cursor_.stage], step), values);
      }
    }
    commit_mmas();
    wait_for_mmas();
    MLA_UNROLL
    for (Panel& panel : panels_) panel.pin();
  }

  MLA_DEVICE void store(const OpenSegment& open) {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool wanted = own_row(half) < open.segment.block.rows;
      if (!__any_sync(kAllLanes, wanted)) return;
      if (__any_sync(kAllLanes, open.segment.is_partial())) {
        store_partial(open, half, wanted);
      } else {
        store_whole(open, half, wanted);
      }
    }
  }

  MLA_DEVICE void store_whole(const OpenSegment& open, int half, bool wanted) {
    const int row = own_row(half);
    char* out = p_.out.row(open.segment.block.locate(p_, row));
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      panels_[panel].template store_result<T>(half, open.normalizers[row], p_.rounding,
                                              out + panel_offset(panel), wanted, staging());
    }
  }

  MLA_DEVICE void store_partial(const OpenSegment& open, int half, bool wanted) {
    using hip::PartialRow;
    static_assert(kHalfCols / PartialRow::kGroupCols == 4, "each lane of a row writes one weight");
    float largest = largest_of<kPanels * Panel::kPerRow>(
        [&](int i) { return fabsf(panels_[i / Panel::kPerRow].at(half, i % Panel::kPerRow)); });
    MLA_UNROLL
    for (int mask = 1; mask < 4; mask *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, mask));
    const hip::PartialScale scale(largest);
    const int row = own_row(half);
    PartialRow& partial = *s_.partial<PartialRow>(open.segment.partial_row + row);
    if (wanted) {
      partial.weights[side_ * 4 + lane_index() % 4] = {scale.decode * open.normalizers[row],
                                                       open.lse2[row]};
    }
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      panels_[panel].template store_row<Fp16>(
          half, scale.encode, reinterpret_cast<char*>(partial.values) + panel_offset(panel), wanted,
          staging());
    }
  }

  MLA_DEVICE Staging& staging() const { return shared_.stagings[threadIdx.x / kWarpLanes]; }

  // In a row of 16-bit values.
  MLA_DEVICE int panel_offset(int panel) const {
    return (side_ * kHalfCols + panel * kPanelCols) * kValueBytes;
  }

  const Problem& p_;
  const Schedule& s_;
  Shared& shared_;
  int side_;
  Cursor cursor_;
  Panel panels_[kPanels];
};

}  // namespace mla::hopper
