// The vectors of the instruction set that a file is compiled for, and a matrix product over them.
//
// Whatever such a file uses has internal linkage or is always inlined. Otherwise the linker could
// give other callers a copy that needs instructions their processor lacks.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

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
#ifdef __aarch64__
  return width == 4 ? 16 : 8;
#else
  if (kLanes == 16) return width == 4 ? 24 : 16;
  return kLanes == 8 ? 12 : 8;
#endif
}

using Floats = float __attribute__((vector_size(kLanes * sizeof(float)), may_alias));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(float)), may_alias));
using Words = uint32_t __attribute__((vector_size(kLanes * sizeof(float)), may_alias));

template <class Vector>
MLA_INLINE Vector load(const void* unaligned) {
  Vector vector;
  __builtin_memcpy(&vector, unaligned, sizeof vector);
  return vector;
}

template <class Vector>
MLA_INLINE void store(void* unaligned, Vector vector) {
  __builtin_memcpy(unaligned, &vector, sizeof vector);
}

// The larger value in each lane, or `first` if either is NaN.
MLA_INLINE Floats larger(Floats first, Floats second) { return second > first ? second : first; }

// Returns a bit for each lane of a comparison's result, which is set where that is true.
MLA_INLINE uint32_t lane_bits(Ints is_true) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(reinterpret_cast<__m512i>(is_true),
                                reinterpret_cast<__m512i>(is_true));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(reinterpret_cast<__m256>(is_true));
#else
  const Ints bits = is_true & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

#ifdef __AVX2__
// Returns the sum of each two adjacent lanes, first of `low` and then of `high`.
MLA_INLINE Floats add_neighbours(Floats low, Floats high) {
#ifdef __AVX512F__
  const auto pick = [&](Ints places) MLA_INLINE_LAMBDA -> Floats {
    return _mm512_permutex2var_ps(low, reinterpret_cast<__m512i>(places), high);
  };
  const Ints even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return pick(even) + pick(even + 1);
#else
  constexpr int kSwapMiddle = 0xd8;
  return _mm256_castpd_ps(
      _mm256_permute4x64_pd(_mm256_castps_pd(_mm256_hadd_ps(low, high)), kSwapMiddle));
#endif
}
#endif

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

// Reads a row of an Output whose columns are in their natural order.
[[maybe_unused]] static void read_output_row(const QueryTile& q_tile, int row, float factor,
                                             Extent extent, float* to) {
  for (int col = 0; col < extent.value_cols; col += kQueryTileRows) {
    for (int i = 0; i < kQueryTileRows; ++i) to[col + i] = q_tile.out[col + row].rows[i] * factor;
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

// The `step` of a product of floats.
constexpr auto kAddTerm = [](Floats sum, float value, Floats factors)
                              MLA_INLINE_LAMBDA { return sum + value * factors; };

// The `finish` of a product whose sums are its results.
struct Unscaled {
  using Sum = Floats;

  MLA_INLINE Floats operator()(Floats sum, int /*m*/, int /*list*/, int /*vector*/) const {
    return sum;
  }
};

// For each list, computes results[m] as the sum over k of a(m, k) * factors[k]. With kAdds, that is
// added to the old result. `step(sum, word, vector)` returns the sum with one more term, and
// `finish` turns a sum into floats.
template <bool kAdds, class A, class Factors, class Results, class Step, class Finish>
struct Product {
  A a;
  Factors factors;
  Results results;
  Step step;
  Finish finish;
  int first_list = 0;

  // Takes kLists lists at once, and the remainder in groups of half as many. A result's bits do not
  // depend on kLists.
  template <int kLists>
  MLA_INLINE void run(int count, Prefetcher& ahead) {
    for (; count >= kLists; count -= kLists) {
      take_lists<kLists>(ahead);
      factors.first = factors[kLists];
      results.first = results[kLists];
      first_list += kLists;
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
    typename Finish::Sum sums[kRows][kWidth] = {};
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
      const Floats sum =
          finish(sums[i / kWidth][v], m + i / kWidth, first_list + v / kVectors, v % kVectors);
      result = kAdds || first > 0 ? result + sum : sum;
    }
  }
};

template <bool kAdds, int kLists, class A, class Factors, class Results, class Step,
          class Finish = Unscaled>
MLA_INLINE void multiply(A a, Factors factors, Results results, int count, Prefetcher& ahead,
                         Step step, Finish finish = {}) {
  Product<kAdds, A, Factors, Results, Step, Finish>{a, factors, results, step, finish}
      .template run<kLists>(count, ahead);
}

// The lists that one loaded value is multiplied with. With vectors narrower than 512 bits, one list
// already fills the registers.
constexpr int kListsAtOnce = kVectors == 1 ? 4 : 1;

}  // namespace mla::cpu
