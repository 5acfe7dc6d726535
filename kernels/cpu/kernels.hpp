// The CPU rows of the kernel table, and the steps that they share.
#pragma once

#include <array>

#include "kernels/common/kernel.hpp"

namespace mla::cpu {

#ifdef __x86_64__
Kernel amx_kernel();
Kernel avx512_bf16_kernel();
Kernel avx512_kernel();
Kernel avx2_kernel();
#endif
Kernel portable_kernel();

// An output row before it is rounded to 16 bits.
using FloatRow = std::array<float, kMaxDv>;

struct alignas(64) PartialRow {
  FloatRow values;
  float lse2;
};

void plan(const Launch& launch);
void combine(const Launch& launch);

// Rounds d_v values into a row of the output.
void store_row(const Problem& p, RowIndex at, const FloatRow& values);

}  // namespace mla::cpu
