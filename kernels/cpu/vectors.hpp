// The vectors of the instruction set that a file is compiled for, and a matrix product over them.
//
// Whatever such a file uses has internal linkage or is always inlined. Otherwise the linker could
// give other callers a copy that needs instructions their processor lacks.
#pragma once

#include "kernels/cpu/simd.hpp"

namespace mla::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectors = kPanelRows / kLanes;

// Half of the registers.
constexpr int kSums = kLanes == 16 ? 16 : 8;

using Floats = float __attribute__((vector_size(kLanes * sizeof(float)), may_alias));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(float)), may_alias));

MLA_INLINE Floats& part(Column& column, int index) {
  return reinterpret_cast<Floats*>(column.rows)[index];
}
MLA_INLINE Floats part(const Column& column, int index) {
  return reinterpret_cast<const Floats*>(column.rows)[index];
}

// The two products of attention. A panel's result[m] is a sum over k of a(m, k) * factors[k].
struct Scoring {
  static constexpr bool kAdds = false;
  MLA_INLINE static Column* result(Panel& panel) { return panel.scores; }
  MLA_INLINE static const Column* factors(const Panel& panel) { return panel.q; }
};

struct Accumulating {
  static constexpr bool kAdds = true;
  MLA_INLINE static Column* result(Panel& panel) { return panel.out; }
  MLA_INLINE static const Column* factors(const Panel& panel) { return panel.scores; }
};

// Of 32-bit words. With strides that are constants, every address is an offset from one register.
template <class Word, int kMStride, int kKStride>
struct Matrix {
  static constexpr int kRowBytes = kMStride * sizeof(Word);

  const Word* words;
  int m_count;
  int k_count;

  MLA_INLINE const Word* at(int m, int k) const {
    return words + ptrdiff_t{m} * kMStride + ptrdiff_t{k} * kKStride;
  }
};

// `step(sum, word, vector)` returns the sum with one more term. A row's bits do not depend on
// kPanels.
template <class Product, int kPanels, class A, class Step>
MLA_INLINE void multiply_panels(Panel* panels, A a, Prefetcher& ahead, Step step) {
  constexpr int kWidth = kPanels * kVectors;
  constexpr int kRows = kSums / kWidth;
  // So many factors stay in L1 while the matrix streams past.
  constexpr int kDepthAtOnce = 192;
  for (int first = 0; first < a.k_count; first += kDepthAtOnce) {
    const int end = lesser(first + kDepthAtOnce, a.k_count);
    for (int m = 0; m < a.m_count; m += kRows) {
      ahead.step();
      Floats sums[kRows][kWidth] = {};
#pragma GCC unroll 2
      for (int k = first; k < end; ++k) {
#pragma GCC unroll 16
        for (int i = 0; i < kSums; ++i) {
          const int v = i % kWidth;
          sums[i / kWidth][v] = step(sums[i / kWidth][v], *a.at(m + i / kWidth, k),
                                     part(Product::factors(panels[v / kVectors])[k], v % kVectors));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i) {
        const int v = i % kWidth;
        Floats& result = part(Product::result(panels[v / kVectors])[m + i / kWidth], v % kVectors);
        result = Product::kAdds || first > 0 ? result + sums[i / kWidth][v] : sums[i / kWidth][v];
      }
    }
  }
}

template <class Product, class A, class Step>
MLA_INLINE void multiply(Panel* panels, int count, A a, Prefetcher& ahead, Step step) {
  // Narrower vectors fill the registers with one panel.
  if constexpr (kVectors == 1) {
    if (count == kMostPanels) return multiply_panels<Product, kMostPanels>(panels, a, ahead, step);
  }
  for (int i = 0; i < count; ++i) multiply_panels<Product, 1>(panels + i, a, ahead, step);
}

}  // namespace mla::cpu
