// The matrix operation on RDNA3 and RDNA4: two 16x16x16 WMMAs.
#pragma once

#include "kernels/gpu/matrix/operand.hpp"

namespace mla::gpu {

struct Mma : GroupsOfSixteen {
#if MLA_RDNA == 3
  MLA_DEVICE static int col(int index, int of_group = group()) { return 2 * index + of_group; }
#endif

  template <class T>
  MLA_DEVICE static void add(Sum& sum, const Operand& x, const Operand& y) {
    auto total = bit_cast<Floats>(sum.rows[0]);
    MLA_UNROLL
    for (int i = 0; i < kLaneChunks; ++i) multiply<T>(y.lines[0][i], x.lines[0][i], total);
    sum.rows[0] = bit_cast<Vector<float, kLaneCols>>(total);
  }

 private:
  using Floats = float __attribute__((vector_size(32)));

#if MLA_RDNA == 3
  using Both = Vector<uint32_t, 8>;

  // RDNA3's WMMA needs the whole depth in both lane groups. The halves are exchanged for each
  // product, since keeping both would double Q's registers.
  MLA_DEVICE static Both of_both_groups(const Chunk& own) {
    Both both;
    MLA_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t other =
          __builtin_amdgcn_permlanex16(own.at[i], own.at[i], 0x76543210, 0xfedcba98, false, false);
      both.at[i] = group() == 0 ? own.at[i] : other;
      both.at[4 + i] = group() == 0 ? other : own.at[i];
    }
    return both;
  }

  template <class T>
  MLA_DEVICE static void multiply(const Chunk& own_a, const Chunk& own_b, Floats& c) {
    using Shorts = short __attribute__((vector_size(32)));
    using Halves = _Float16 __attribute__((vector_size(32)));
    keep_order();
    const Both a = of_both_groups(own_a);
    const Both b = of_both_groups(own_b);
    if constexpr (std::is_same_v<T, Bf16>) {
      c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Shorts>(a), bit_cast<Shorts>(b), c);
    } else {
      c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Halves>(a), bit_cast<Halves>(b), c);
    }
  }
#else
  template <class T>
  MLA_DEVICE static void multiply(const Chunk& a, const Chunk& b, Floats& c) {
    using Shorts = short __attribute__((vector_size(16)));
    using Halves = _Float16 __attribute__((vector_size(16)));
    if constexpr (std::is_same_v<T, Bf16>) {
      c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Shorts>(a),
                                                            bit_cast<Shorts>(b), c);
    } else {
      c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Halves>(a), bit_cast<Halves>(b),
                                                           c);
    }
  }
#endif
};

}  // namespace mla::gpu
