// The matrix operation on NVIDIA GPUs: four mma.sync.m16n8k16.
#pragma once

#include "kernels/gpu/matrix/operand.hpp"

namespace mla::gpu {

struct Mma {
  static constexpr int kGroupStride = 1;

  MLA_DEVICE static int line(int index) { return lane_index() / kLaneGroups + 8 * index; }
  MLA_DEVICE static int group(int lane = lane_index()) { return lane % kLaneGroups; }
  MLA_DEVICE static int col(int index, int of_group = group()) {
    return 2 * of_group + index % 2 + index / 2 * 8;
  }

  // The chunks of two steps interleave, so that an smem read has no bank conflict.
  MLA_DEVICE static int chunk(int step, int /*index*/) {
    return (step >> 1) * 2 * kStepChunks + (step & 1) + 2 * group();
  }

  template <class T>
  MLA_DEVICE static void add(Sum& sum, const Operand& x, const Operand& y) {
    MLA_UNROLL
    for (int word = 0; word < 4; word += 2) {
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        float* upper = &sum.rows[0].at[2 * half];
        float* lower = &sum.rows[1].at[2 * half];
#define MLA_MMA(type)                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                             \
      : "r"(x.lines[0][0].at[word]), "r"(x.lines[1][0].at[word]), "r"(x.lines[0][0].at[word + 1]), \
        "r"(x.lines[1][0].at[word + 1]), "r"(y.lines[half][0].at[word]),                           \
        "r"(y.lines[half][0].at[word + 1]))
        if constexpr (std::is_same_v<T, Bf16>) {  // NOLINT(bugprone-branch-clone): the asm differs
          MLA_MMA("bf16");
        } else {
          MLA_MMA("f16");
        }
#undef MLA_MMA
      }
    }
  }
};

}  // namespace mla::gpu
