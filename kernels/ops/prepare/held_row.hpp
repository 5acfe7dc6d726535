// A row of aligned bf16 values that a GPU's threads hold whole: four threads take each of its
// steps, all at once. So it is read once, and waits for memory once.
#pragma once

#include "kernels/ops/prepare/common_targets.hpp"
#include "kernels/ops/prepare/thread_lanes.hpp"

namespace mla::gpu {

class HeldRow {
 public:
  // Returns log2 of the threads that hold a row.
  MLA_INLINE static int threads_log2(const Transform& t) {
    return t.width <= kStepWidth       ? 2
           : t.width <= 2 * kStepWidth ? 3
           : t.width <= 4 * kStepWidth ? 4
                                       : kMaxThreadsLog2;
  }

  // Starts to load the row, which is zeros if `source` is null.
  MLA_DEVICE HeldRow(const Transform& t, int threads_log2, const char* source)
      : threads_log2_(threads_log2),
        first_((unhoisted_thread_index() & ((1 << threads_log2) - 1)) / Lanes::kRowThreads *
               kStepWidth) {
    const int offset = (first_ + Lanes::col(0)) * kValueBytes;
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      chunks_[i] = {};
      if (source != nullptr && Lanes::col(i) < t.width - first_)
        load_global(chunks_[i], source + offset + i * Lanes::kRowThreads * sizeof(Chunk));
    }
  }

  MLA_DEVICE void clear() {
    MLA_UNROLL
    for (Chunk& chunk : chunks_) chunk = {};
  }

  // The whole wave must call it. with_formats(body) calls `body` with the transform's formats.
  template <class WithFormats>
  MLA_DEVICE void run(const TransformedRow& row, WithFormats with_formats) const {
    Lanes lanes;
    int index = 0;
    lanes.each([&](int /*col*/, Values& own)
                   MLA_INLINE_LAMBDA { own = decode(chunks_[index++], Code::kBf16, {}); });
    const auto over_row = [&](float sum) MLA_INLINE_LAMBDA {
      MLA_UNROLL
      for (int level = 0; level < kMaxThreadsLog2; ++level) {
        const float other = shuffle_xor(sum, 1 << level);
        sum += level < threads_log2_ ? other : 0;
      }
      return sum;
    };
    row.run_held(lanes, first_, over_row, with_formats);
  }

 private:
  static constexpr int kOwn = 4;  // the chunks of a thread
  using Lanes = ThreadLanes<kOwn>;
  static constexpr int kMaxThreadsLog2 = 5;
  static_assert(kOwn * kChunkValues << kMaxThreadsLog2 == kMaxHeldWidth,
                "a row is at most 32 threads");

  int threads_log2_;
  int first_;  // the first column of the thread's step
  Chunk chunks_[kOwn];
};

}  // namespace mla::gpu
