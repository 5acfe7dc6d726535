// The arithmetic of the CPU kernel, which is compiled once for each instruction set.
//
// Query rows lie across the lanes: a panel is 16 rows, stored transposed. Both products are then
// sums of a broadcast key value times a vector, and the softmax needs no horizontal step.
#pragma once

#include "kernels/common/minifloat.hpp"

namespace mla::cpu {

inline constexpr int kPanelRows = 16;

// One value for each row of a panel.
struct alignas(64) Column {
  float rows[kPanelRows];
};

struct Simd {
  // Converts 16-bit values to floats.
  using Widen = void (*)(const uint16_t* from, float* to, int count);
  Widen widen_bf16;
  Widen widen_fp16;

  // Converts 8-bit or 4-bit codes to floats, times `scale`.
  void (*widen_minifloat)(Minifloat format, const uint8_t* from, float scale, float* to, int count);

  // out[m] += sum over k of a[m * m_stride + k * k_stride] * b[k]. m_count is a multiple of kBlock.
  static constexpr int kBlock = 8;
  void (*multiply_add)(Column* out, int m_count, const float* a, int m_stride, int k_stride,
                       const Column* b, int k_count);

  // Turns scores into weights and advances the running max and sum, as Softmax does.
  // Scales `out` to match.
  void (*softmax)(Column* scores, int keys, float scale, Column& max, Column& sum, Column* out,
                  int out_count);
};

extern const Simd kAvx512Simd;
extern const Simd kAvx2Simd;
extern const Simd kPortableSimd;

}  // namespace mla::cpu
