// The mainloop of a PV consumer of the 16-bit kernels. It takes one side of each tile from the
// pipeline, and passes it to a PvProduct.
#pragma once

#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper {

template <class PvProduct>
class PvConsumer {
 public:
  MLA_DEVICE PvConsumer(const Problem& p, const Schedule& s, SharedStorage& smem, int side)
      : p_(p), s_(s), smem_(smem), side_(side) {}

  MLA_DEVICE void mainloop(int cluster_blocks) {
    uint32_t flags = pass_queries(cluster_blocks);
    for (int open = 0; (flags & TileLabel::kStop) == 0; open = next_open_split(open)) {
      PvProduct product(p_, s_, smem_, side_, open);
      while ((flags & TileLabel::kLast) == 0) {
        flags = acquire();
        product.add(cursor_);
        release(cluster_blocks);
      }
      // The next Q tile is released before the epilogue, so that the producer can refill its stage
      // meanwhile.
      const bool is_break = (flags & TileLabel::kBreak) != 0;
      flags = is_break ? 0 : pass_queries(cluster_blocks);
      product.epilogue();
      if (is_break) acquire();  // the next fixed-size split is described with its first tile
    }
  }

 private:
  MLA_DEVICE uint32_t acquire() {
    smem_.p_full[cursor_.stage].wait(cursor_.parity);
    return smem_.labels[cursor_.stage].flags;
  }

  MLA_DEVICE void release(int cluster_blocks) {
    Barrier& empty = smem_.empty[cursor_.stage][side_];
    empty.arrive();
    if (cluster_blocks > 1 && elect_one()) empty.arrive_in(static_cast<int>(blockIdx.x % 2) ^ 1);
    cursor_ = cursor_.next();
  }

  // Releases a split's first tile, which holds Q. Returns its flags.
  MLA_DEVICE uint32_t pass_queries(int cluster_blocks) {
    const uint32_t flags = acquire();
    if ((flags & TileLabel::kStop) == 0) release(cluster_blocks);
    return flags;
  }

  const Problem& p_;
  const Schedule& s_;
  SharedStorage& smem_;
  int side_;
  Cursor cursor_;
};

}  // namespace mla::gpu::hopper
