// The matrix instruction, as one operation on a wave: sum[r][c] += x[r][:] . y[c][:], for 16 rows,
// 16 columns and a depth of 32.
//
// The wave is four groups of lanes. A lane holds 8 of the depth for each of its `lines`, which are
// rows of x and columns of y; any 8 will do if x and y agree. Of the sum it holds 4 columns for
// each of its rows. Two sums are therefore an x as they stand, and P never leaves its registers.
#pragma once

#include <type_traits>

#include "kernels/common/numbers.hpp"
#include "kernels/hip/wave.hpp"

namespace mla::hip {

inline constexpr int kMmaSize = 16;
inline constexpr int kMmaDepth = 32;
inline constexpr int kLaneGroups = 4;
inline constexpr int kLaneLines = kMmaSize * kLaneGroups / kWaveLanes;
inline constexpr int kLaneCols = kMmaSize / kLaneGroups;

struct Operand {
  Chunk lines[kLaneLines];
};

struct Sum {
  Quad rows[kLaneLines];
};

#if MLA_GPU_CUDA

// Four mma.sync.m16n8k16.
struct Mma {
  static constexpr int kGroupStride = 1;
  // From one group's chunk of a padded row to the next one's, for no two to share a bank.
  static constexpr int kGroupChunks = 2;

  MLA_DEVICE static int line(int index) { return lane_index() / kLaneGroups + 8 * index; }
  MLA_DEVICE static int group() { return lane_index() % kLaneGroups; }
  MLA_DEVICE static int col(int index) { return 2 * group() + index % 2 + index / 2 * 8; }

  template <class T>
  MLA_DEVICE static void add(Sum& sum, const Operand& x, const Operand& y) {
    MLA_UNROLL
    for (int word = 0; word < 4; word += 2) {
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        float* upper = &sum.rows[0].at[2 * half];
        float* lower = &sum.rows[1].at[2 * half];
#define MLA_MMA(type)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                              \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                    \
      : "r"(x.lines[0].at[word]), "r"(x.lines[1].at[word]), "r"(x.lines[0].at[word + 1]), \
        "r"(x.lines[1].at[word + 1]), "r"(y.lines[half].at[word]),                        \
        "r"(y.lines[half].at[word + 1]))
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

#else

// Two 16x16x16 MFMAs. They compute the transpose, with y as A: a lane's 4 results are then in one
// row.
struct Mma {
  static constexpr int kGroupStride = kMmaSize;
  static constexpr int kGroupChunks = 8;

  MLA_DEVICE static int line(int /*index*/) { return lane_index() % kMmaSize; }
  MLA_DEVICE static int group() { return lane_index() / kMmaSize; }
  MLA_DEVICE static int col(int index) { return kLaneCols * group() + index; }

  template <class T>
  MLA_DEVICE static void add(Sum& sum, const Operand& x, const Operand& y) {
    using Floats = float __attribute__((vector_size(16)));
    using Shorts = short __attribute__((vector_size(8)));
    using Halves = _Float16 __attribute__((vector_size(8)));
    auto total = bit_cast<Floats>(sum.rows[0]);
    MLA_UNROLL
    for (int word = 0; word < 4; word += 2) {
      const Vector<uint32_t, 2> a{{y.lines[0].at[word], y.lines[0].at[word + 1]}};
      const Vector<uint32_t, 2> b{{x.lines[0].at[word], x.lines[0].at[word + 1]}};
      if constexpr (std::is_same_v<T, Bf16>) {
        total = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(a), bit_cast<Shorts>(b),
                                                          total, 0, 0, 0);
      } else {
        total = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(a), bit_cast<Halves>(b),
                                                      total, 0, 0, 0);
      }
    }
    sum.rows[0] = bit_cast<Quad>(total);
  }
};

#endif

// Over the four lanes that share a row.
MLA_DEVICE float row_max(float value) {
  value = fmaxf(value, shuffle_xor(value, Mma::kGroupStride));
  return fmaxf(value, shuffle_xor(value, 2 * Mma::kGroupStride));
}

MLA_DEVICE float row_sum(float value) {
  value += shuffle_xor(value, Mma::kGroupStride);
  return value + shuffle_xor(value, 2 * Mma::kGroupStride);
}

}  // namespace mla::hip
