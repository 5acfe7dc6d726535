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
constexpr int kVectors = kQueryTileRows / kLanes;

// The accumulators that a product keeps in registers, if a row of them is `width` vectors. Eight
// only just cover the latency of two FMA units, but without FMA the products need registers too.
static constexpr int max_sums(int width) {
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

// Several lists of Columns, such as the Q of several query tiles. Lists start kApart from each
// other, and a list's items are kStride apart.
template <class Item, int kApart, int kStride = 1>
struct Lists {
  Item* first;

  MLA_INLINE Item* at(int list, int item) const {
    return first + ptrdiff_t{list} * kApart + ptrdiff_t{item} * kStride;
  }
  MLA_INLINE Item* operator[](int list) const { return at(list, 0); }
};

template <class Item>
MLA_INLINE auto in_q_tiles(Item* first) {
  return Lists<Item, sizeof(QueryTile) / sizeof(Column)>{first};
}

// A query tile's output has its columns across the lanes, since it is cheaper to transpose the
// weights than V. It is stored as a list of the 16 rows for each 16 columns.
using Output = Lists<Column, kQueryTileRows>;

MLA_INLINE void rescale_output(QueryTile& q_tile, Extent extent) {
  for (int row = 0; row < kQueryTileRows; ++row) {
    const float factor = q_tile.factors.rows[row];
    for (int list = 0; factor != 1 && list < extent.value_cols / kQueryTileRows; ++list) {
      for (int v = 0; v < kVectors; ++v) part(Output{q_tile.out}[list][row], v) *= factor;
    }
  }
}

template <class Item>
static constexpr int count_in(size_t bytes) {
  return static_cast<int>(bytes / sizeof(Item));
}

// A word is the adjacent values of a key that one instruction multiplies with as many query rows as
// fit a Column. So a word of n lanes divides a query tile's Q into n lists.
template <class Word>
static constexpr int kQueryLists = count_in<float>(sizeof(Word));

template <class Word, class Item = const Column>
using Queries = Lists<Item, kMaxDqk / kQueryLists<Word>>;

template <class Word, class Value>
static void write_query(QueryTile& q_tile, int row, Extent extent, const Value* from) {
  constexpr int kRows = kQueryTileRows / kQueryLists<Word>;
  constexpr int kValues = count_in<Value>(sizeof(Word));
  Column* list = Queries<Word, Column>{q_tile.q}[row / kRows];
  for (int word = 0; word < extent.depth / kValues; ++word, from += kValues)
    __builtin_memcpy(&list[word].rows[row % kRows * kQueryLists<Word>], from, sizeof(Word));
}

// A matrix with constant strides, so that every address is an offset from one register.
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

// For each list, computes results[m] as the sum over k of a(m, k) * factors[k]. With kAdds, that is
// added to the old result. `step(sum, word, vector)` returns the sum with one more term.
template <bool kAdds, class A, class Factors, class Results, class Step>
struct Product {
  A a;
  Factors factors;
  Results results;
  Step step;

  // Takes kLists lists at once, and the remainder in groups of half as many. A result's bits do not
  // depend on kLists.
  template <int kLists>
  MLA_INLINE void run(int count, Prefetcher& ahead) {
    for (; count >= kLists; count -= kLists) {
      take_lists<kLists>(ahead);
      factors.first = factors[kLists];
      results.first = results[kLists];
    }
    if constexpr (kLists > 1) run<kLists / 2>(count, ahead);
  }

 private:
  template <int kLists>
  MLA_INLINE void take_lists(Prefetcher& ahead) const {
    constexpr int kRows = max_sums(kLists * kVectors) / (kLists * kVectors);
    // Blocks of six rows are taken in twos, which leaves a multiple of four rows for the smaller
    // blocks.
    constexpr int kRestRows = kProductStep % kRows == 0 ? kRows : 4;
    constexpr int kRound = std::lcm(kRows, kRestRows);
    const int whole_count = a.m_count - a.m_count % kRound;
    // This many factors stay in L1 while the matrix streams past.
    constexpr int kDepthAtOnce = 192;
    for (int first = 0; first < a.k_count; first += kDepthAtOnce) {
      const Span terms{first, min(first + kDepthAtOnce, a.k_count)};
      int m = 0;
      for (; m < whole_count; m += kRows) take_block<kLists, kRows>(m, terms, ahead);
      if constexpr (kRestRows < kRows) {
        for (; m < a.m_count; m += kRestRows) take_block<kLists, kRestRows>(m, terms, ahead);
      }
    }
  }

  // Adds a range of terms to kRows results from row `m`, with their accumulators in registers.
  template <int kLists, int kRows>
  MLA_INLINE void take_block(int m, Span terms, Prefetcher& ahead) const {
    constexpr int kTerms = kVectors == 1 ? 2 : 4;  // the terms in one step of the loop
    constexpr int kWidth = kLists * kVectors;
    const auto [first, end] = terms;
    Floats sums[kRows][kWidth] = {};
    const auto* words = a.at(m, first);
    Factors next{factors.at(0, first)};
    Prefetcher::Stream stream =
        ahead.spread((end - first) / kTerms, (end - first) * kRows * kLists);
    for (int k = first; k < end; k += kTerms) {
      stream.step();
      // Otherwise GCC keeps a pointer for each row, in more registers than there are.
      asm("" : "+r"(words), "+r"(next.first));
#pragma GCC unroll 128
      for (int i = 0; i < kTerms * kRows * kWidth; ++i) {
        const int v = i % kWidth;
        const int row = i / kWidth % kRows;
        const int term = i / kWidth / kRows;
        sums[row][v] = step(sums[row][v], words[A::offset(row, term)],
                            part(*next.at(v / kVectors, term), v % kVectors));
      }
      words += A::offset(0, kTerms);
      next.first = next.at(0, kTerms);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kWidth; ++i) {
      const int v = i % kWidth;
      Floats& result = part(*results.at(v / kVectors, m + i / kWidth), v % kVectors);
      result = kAdds || first > 0 ? result + sums[i / kWidth][v] : sums[i / kWidth][v];
    }
  }
};

template <bool kAdds, int kLists, class A, class Factors, class Results, class Step>
MLA_INLINE void multiply(A a, Factors factors, Results results, int count, Prefetcher& ahead,
                         Step step) {
  Product<kAdds, A, Factors, Results, Step>{a, factors, results, step}.template run<kLists>(count,
                                                                                            ahead);
}

}  // namespace mla::cpu
