// The matrix operation on CDNA: one 16x16x32 MFMA on gfx950, or two of half the depth on earlier
// GPUs.
#pragma once

#include "kernels/gpu/matrix/operand.hpp"

namespace mla::gpu {

struct Mma : GroupsOfSixteen {
  template <class T>
  MLA_DEVICE static void add(Sum& sum, const Operand& x, const Operand& y) {
    sum.rows[0] =
        bit_cast<Quad>(multiply(T{}, y.lines[0][0], x.lines[0][0], bit_cast<Floats>(sum.rows[0])));
  }

 private:
  using Floats = float __attribute__((vector_size(16)));

  template <class Half>
  MLA_DEVICE static Half half(const Chunk& chunk, int which) {
    return bit_cast<Half>(Vector<uint32_t, 2>{chunk.at[2 * which], chunk.at[2 * which + 1]});
  }

#if MLA_CDNA >= 4
  MLA_DEVICE static Floats multiply(Bf16 /*type*/, const Chunk& a, const Chunk& b, Floats c) {
    using Eight = __bf16 __attribute__((vector_size(16)));
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Eight>(a), bit_cast<Eight>(b), c, 0, 0,
                                                   0);
  }

  MLA_DEVICE static Floats multiply(Fp16 /*type*/, const Chunk& a, const Chunk& b, Floats c) {
    using Eight = _Float16 __attribute__((vector_size(16)));
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Eight>(a), bit_cast<Eight>(b), c, 0, 0,
                                                  0);
  }
#else
  MLA_DEVICE static Floats multiply(Bf16 /*type*/, const Chunk& a, const Chunk& b, Floats c) {
    using Four = short __attribute__((vector_size(8)));
    MLA_UNROLL
    for (int i = 0; i < 2; ++i)
      c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(half<Four>(a, i), half<Four>(b, i), c, 0, 0, 0);
    return c;
  }

  MLA_DEVICE static Floats multiply(Fp16 /*type*/, const Chunk& a, const Chunk& b, Floats c) {
    using Four = _Float16 __attribute__((vector_size(8)));
    MLA_UNROLL
    for (int i = 0; i < 2; ++i)
      c = __builtin_amdgcn_mfma_f32_16x16x16f16(half<Four>(a, i), half<Four>(b, i), c, 0, 0, 0);
    return c;
  }
#endif
};

}  // namespace mla::gpu
