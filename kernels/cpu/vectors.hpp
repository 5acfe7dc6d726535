// The vectors of the instruction set that a file is compiled for, and a matrix product over them.
//
// Whatever such a file uses has internal linkage or is always inlined. Otherwise the linker could
// give other callers a copy that needs instructions their processor lacks.
#pragma once

#include <numeric>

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

// The sums that a product keeps in registers, if a row of them is `width` vectors. Eight only just
// cover the latency of two FMA units, but without FMA, products take registers too.
static constexpr int most_sums(int width) {
  if (kLanes == 16) return width == 4 ? 24 : 16;
  return kLanes == 8 ? 12 : 8;
}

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

  MLA_INLINE static ptrdiff_t offset(int m, int k) {
    return ptrdiff_t{m} * kMStride + ptrdiff_t{k} * kKStride;
  }
  MLA_INLINE const Word* at(int m, int k) const { return words + offset(m, k); }
};

// Some terms of kRows results from `m`, with their sums in registers.
template <class Product, int kPanels, int kRows, class A, class Step>
MLA_INLINE void multiply_block(Panel* panels, A a, int m, Span terms, Prefetcher& ahead,
                               Step step) {
  constexpr int kTerms = kVectors == 1 ? 2 : 4;                  // to a step of the loop
  constexpr int kPanelColumns = sizeof(Panel) / sizeof(Column);  // from a panel to the next
  constexpr int kLineWords = Prefetcher::kLineBytes / sizeof(float);
  constexpr int kWidth = kPanels * kVectors;
  const auto [first, end] = terms;
  Floats sums[kRows][kWidth] = {};
  const auto* words = a.at(m, first);
  const Column* factors = Product::factors(*panels) + first;
  Prefetcher::Walk walk = ahead.spread((end - first) / kTerms, (end - first) * kRows * kPanels);
  for (int k = first; k < end; k += kTerms) {
    walk.step();
    if constexpr (A::kRowBytes == sizeof *words && kWidth == 1) {
      // Each term is a cache line of its own, and one panel does too little to hide the wait.
      for (int term = 0; term < kTerms; ++term)
        __builtin_prefetch(words + A::offset(kLineWords, term));
    }
    // Otherwise GCC keeps a pointer for each row, in more registers than there are.
    asm("" : "+r"(words), "+r"(factors));
#pragma GCC unroll 128
    for (int i = 0; i < kTerms * kRows * kWidth; ++i) {
      const int v = i % kWidth;
      const int row = i / kWidth % kRows;
      const int term = i / kWidth / kRows;
      sums[row][v] = step(sums[row][v], words[A::offset(row, term)],
                          part(factors[v / kVectors * kPanelColumns + term], v % kVectors));
    }
    words += A::offset(0, kTerms);
    factors += kTerms;
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kWidth; ++i) {
    const int v = i % kWidth;
    Floats& result = part(Product::result(panels[v / kVectors])[m + i / kWidth], v % kVectors);
    result = Product::kAdds || first > 0 ? result + sums[i / kWidth][v] : sums[i / kWidth][v];
  }
}

// `step(sum, word, vector)` returns the sum with one more term. A row's bits do not depend on
// kPanels.
template <class Product, int kPanels, class A, class Step>
MLA_INLINE void multiply_panels(Panel* panels, A a, Prefetcher& ahead, Step step) {
  constexpr int kRows = most_sums(kPanels * kVectors) / (kPanels * kVectors);
  // Blocks of six rows go in twos, and leave a multiple of four.
  constexpr int kRestRows = kProductStep % kRows == 0 ? kRows : 4;
  constexpr int kRound = std::lcm(kRows, kRestRows);
  const int whole_count = a.m_count - a.m_count % kRound;
  // So many factors stay in L1 while the matrix streams past.
  constexpr int kDepthAtOnce = 192;
  for (int first = 0; first < a.k_count; first += kDepthAtOnce) {
    const Span terms{first, lesser(first + kDepthAtOnce, a.k_count)};
    int m = 0;
    for (; m < whole_count; m += kRows)
      multiply_block<Product, kPanels, kRows>(panels, a, m, terms, ahead, step);
    if constexpr (kRestRows < kRows) {
      for (; m < a.m_count; m += kRestRows)
        multiply_block<Product, kPanels, kRestRows>(panels, a, m, terms, ahead, step);
    }
  }
}

// Takes kPanels at once, and what is left by halves.
template <class Product, int kPanels, class A, class Step>
MLA_INLINE void multiply(Panel* panels, int count, A a, Prefetcher& ahead, Step step) {
  for (; count >= kPanels; count -= kPanels, panels += kPanels)
    multiply_panels<Product, kPanels>(panels, a, ahead, step);
  if constexpr (kPanels > 1) multiply<Product, kPanels / 2>(panels, count, a, ahead, step);
}

}  // namespace mla::cpu
