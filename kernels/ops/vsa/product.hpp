// A block's 64 x 64 tile of A B^T in float32, for the coarse attention. Rounding its inputs to 16
// bits would change which blocks are chosen, and it is a small part of the work.
//
// Four threads fetch each row of A and of B, and every thread has 4 x 4 of the sums. Smem
// holds two steps of the depth, transposed. A step's barrier comes between writing it and reading
// it.
#pragma once

#include "kernels/gpu/wave.hpp"
#include "kernels/ops/vsa/vsa.hpp"

namespace mla::gpu {

class FloatProduct {
 public:
  static constexpr int kSize = 64;
  static constexpr int kRowLanes = kVsaDepthStep / kQuadValues;
  static constexpr int kThreads = kSize * kRowLanes;

  struct SharedStorage {
    Quad steps[2][2][kVsaDepthStep][kSize / kQuadValues + 1];
  };

  // The row that this thread loads, and its first column within each step.
  MLA_DEVICE static int fetched_row() { return thread_index() / kRowLanes; }
  MLA_DEVICE static int fetched_col() { return thread_index() % kRowLanes * kQuadValues; }

  // The row and column of a thread's first sum. Smem serves a wide read twice as fast if
  // neighbouring lanes want the same values, so the lowest two bits of the thread index go to
  // different axes.
  MLA_DEVICE static int row() {
    return (thread_index() / 32 * 2 + thread_index() % 2) * kQuadValues;
  }
  MLA_DEVICE static int col() { return thread_index() / 2 % 16 * kQuadValues; }

  // `a` and `b` are the fetched rows. `change` is applied once to each value of A.
  template <class Change>
  MLA_DEVICE FloatProduct(SharedStorage& smem, const float* a, const float* b, int depth,
                          Change change) {
    const auto fetch = [](const float* from, int first) {
      return *reinterpret_cast<const Quad*>(from + first + fetched_col());
    };
    Quad next_a = fetch(a, 0);
    Quad next_b = fetch(b, 0);
    MLA_NO_UNROLL
    for (int first = 0; first < depth; first += kVsaDepthStep) {
      auto& step = smem.steps[first / kVsaDepthStep % 2];
      MLA_UNROLL
      for (int i = 0; i < kQuadValues; ++i) {
        const int own = fetched_row();
        step[0][fetched_col() + i][own / kQuadValues].at[own % kQuadValues] = change(next_a.at[i]);
        step[1][fetched_col() + i][own / kQuadValues].at[own % kQuadValues] = next_b.at[i];
      }
      next_a = fetch(a, min(first + kVsaDepthStep, depth - kVsaDepthStep));
      next_b = fetch(b, min(first + kVsaDepthStep, depth - kVsaDepthStep));
      __syncthreads();
      MLA_UNROLL
      for (int k = 0; k < kVsaDepthStep; ++k)
        add(step[0][k][row() / kQuadValues], step[1][k][col() / kQuadValues]);
    }
  }

  Quad sums[kQuadValues] = {};

 private:
  MLA_DEVICE void add(const Quad a, const Quad b) {
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) {
      MLA_UNROLL
      for (int j = 0; j < kQuadValues; ++j) sums[i].at[j] = fmaf(a.at[i], b.at[j], sums[i].at[j]);
    }
  }
};

}  // namespace mla::gpu
