// The accumulator role: takes one side of each tile from the ring, and adds it to its sums.
#pragma once

#include "kernels/hopper/wgmma/pipeline.cuh"

namespace mla::gpu::hopper {

template <class Sums>
class OutputAccumulator {
 public:
  MLA_DEVICE OutputAccumulator(const Problem& p, const Schedule& s, Shared& shared, int side)
      : p_(p), s_(s), shared_(shared), side_(side) {}

  MLA_DEVICE void run(int cluster_blocks) {
    uint32_t flags = pass_queries(cluster_blocks);
    for (int open = 0; (flags & TileLabel::kStop) == 0; open = next_open_segment(open)) {
      Sums sums(p_, s_, shared_, side_, open);
      while ((flags & TileLabel::kLast) == 0) {
        flags = acquire();
        sums.add(cursor_);
        release(cluster_blocks);
      }
      // Writing out takes long, and the loader can use the queries' room meanwhile.
      const bool is_break = (flags & TileLabel::kBreak) != 0;
      flags = is_break ? 0 : pass_queries(cluster_blocks);
      sums.store();
      if (is_break) acquire();  // the next piece is described with its first tile
    }
  }

 private:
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

  const Problem& p_;
  const Schedule& s_;
  Shared& shared_;
  int side_;
  Cursor cursor_;
};

}  // namespace mla::gpu::hopper
