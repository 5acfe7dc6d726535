// Half of the output of a block of up to 64 rows: O += P V, and writing it out.
#pragma once

#include "kernels/gpu/partials.hpp"
#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper {

template <class T>
class Sums {
 public:
  MLA_DEVICE Sums(const Problem& p, const Schedule& s, Shared& shared, int side, int index)
      : p_(p), s_(s), shared_(shared), side_(side), index_(index) {}

  MLA_DEVICE void add(Cursor at) {
    rescale(at);
    shared_.cued[at.stage][side_].wait(at.parity);
    multiply(at);
  }

  MLA_DEVICE void store() {
    const OpenSegment& open = shared_.segments[index_];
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

 private:
  // ptxas allows no wider wgmma in a block of 512 threads.
  static constexpr int kPanelCols = 128;
  static constexpr int kPanels = kHalfCols / kPanelCols;
  using Panel = Accumulator<kPanelCols>;

  // Maxima soon stop growing, so most tiles skip this.
  MLA_DEVICE void rescale(Cursor at) {
    const float* factors = shared_.factors[at.stage];
    const float mine[2] = {factors[own_row(0)], factors[own_row(1)]};
    if (__all_sync(kAllLanes, mine[0] == 1.0F && mine[1] == 1.0F)) return;
    MLA_UNROLL
    for (Panel& panel : panels_) panel.scale_rows(mine);
  }

  MLA_DEVICE void multiply(Cursor at) {
    MLA_UNROLL
    for (Panel& panel : panels_) panel.pin();
    begin_mmas();
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step) {
      MLA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const Descriptor values =
            value_operand(shared_.halves[at.half(side_)], panel * kPanelCols, step);
        mma_add<T, true>(panels_[panel], operand(shared_.ropes[at.stage], step), values);
      }
    }
    commit_mmas();
    wait_for_mmas();
    MLA_UNROLL
    for (Panel& panel : panels_) panel.pin();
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
    static_assert(kHalfCols / PartialRow::kGroupCols == 4, "each lane of a row writes one weight");
    float largest = largest_of<kPanels * Panel::kPerRow>(
        [&](int i) { return fabsf(panels_[i / Panel::kPerRow].at(half, i % Panel::kPerRow)); });
    MLA_UNROLL
    for (int mask = 1; mask < 4; mask *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, mask));
    const PartialScale scale(largest);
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
  int index_;  // of the segment
  Panel panels_[kPanels] = {};
};

}  // namespace mla::gpu::hopper
