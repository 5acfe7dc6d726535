// Compiled once for each instruction set; MLA_SIMD names the table that it defines.
//
// Everything here has internal linkage or is always inlined. Otherwise the linker could give other
// callers a copy that needs instructions their processor lacks.
#include "kernels/cpu/simd.hpp"

#include "kernels/common/numbers.hpp"

namespace mla::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectors = kPanelRows / kLanes;

using Floats = float __attribute__((vector_size(kLanes * sizeof(float)), may_alias));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(float))));

Floats& part(Column& column, int index) { return reinterpret_cast<Floats*>(column.rows)[index]; }
Floats part(const Column& column, int index) {
  return reinterpret_cast<const Floats*>(column.rows)[index];
}

// 2^x for x <= 0, to 2e-7. Below -100 it gives 0, which keeps slow subnormals out of the products.
Floats exp2(Floats x) {
  constexpr float kRounder = 12582912.0F + 127.0F;  // leaves a biased exponent in the low bits
  const Floats shifted = x + kRounder;
  const Floats f = (x - (shifted - kRounder)) * kLn2;
  const Floats series =
      1.0F +
      f * (1.0F +
           f * (1.0F / 2 + f * (1.0F / 6 + f * (1.0F / 24 + f * (1.0F / 120 + f * (1.0F / 720))))));
  const Ints exponent = (reinterpret_cast<Ints>(shifted) & 0xff) << 23;
  return x < -100.0F ? Floats{} : series * reinterpret_cast<Floats>(exponent);
}

template <class T>
void widen(const uint16_t* from, float* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = T::decode(from[i]);
}

void widen_minifloat(Minifloat format, const uint8_t* __restrict from, float scale, float* to,
                     int count) {
  if (format.bits == 8) {
    for (int i = 0; i < count; ++i) to[i] = format.decode(from[i]) * scale;
    return;
  }
  for (int i = 0; i < count / 2; ++i) {
    to[2 * i] = format.decode(from[i] & 0xfU) * scale;
    to[2 * i + 1] = format.decode(from[i] >> 4) * scale;
  }
}

void multiply_add(Column* out, int m_count, const float* a, int m_stride, int k_stride,
                  const Column* b, int k_count) {
  // Eight sums hide the latency of a multiply-add, and fit any register file.
  constexpr int kRows = Simd::kBlock / kVectors;
  for (int m = 0; m < m_count; m += kRows) {
    Floats sums[kRows][kVectors] = {};
    const float* at = a + ptrdiff_t{m} * m_stride;
    for (int k = 0; k < k_count; ++k, at += k_stride) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] +=
            at[ptrdiff_t{i / kVectors} * m_stride] * part(b[k], i % kVectors);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kVectors; ++i) {
      part(out[m + i / kVectors], i % kVectors) += sums[i / kVectors][i % kVectors];
    }
  }
}

void softmax(Column* scores, int keys, float scale, Column& max, Column& sum, Column* out,
             int out_count) {
  for (int v = 0; v < kVectors; ++v) {
    Floats top = part(max, v);
    for (int key = 0; key < keys; ++key) {
      const Floats logit = part(scores[key], v) *= scale;
      top = logit > top ? logit : top;
    }
    const Floats origin = top == -kInfinity ? Floats{} : top;
    const Floats factor = exp2(part(max, v) - origin);
    Floats total{};
    for (int key = 0; key < keys; ++key) {
      total += part(scores[key], v) = exp2(part(scores[key], v) - origin);
    }
    part(max, v) = top;
    part(sum, v) = part(sum, v) * factor + total;
    for (int col = 0; col < out_count; ++col) part(out[col], v) *= factor;
  }
}

}  // namespace

constinit const Simd MLA_SIMD{widen<Bf16>, widen<Fp16>, widen_minifloat, multiply_add, softmax};

}  // namespace mla::cpu
