// A wgmma accumulator in registers: its layout, reductions over its rows, and writing it out.
#pragma once

#include "kernels/common/attention/online_softmax.hpp"
#include "kernels/gpu/sm90/ptx.cuh"
#include "kernels/gpu/sm90/tile.hpp"

namespace mla::gpu::hopper {

inline constexpr int kMmaRows = 64;
inline constexpr int kMmaDepth = 16;

// A thread's value i of a row is in column lane_column() + value_column(i).
MLA_DEVICE int lane_column() { return lane_index() % 4 * 2; }
MLA_INLINE constexpr int value_column(int i) { return i / 2 * 8 + i % 2; }

// A warp's smem for rearranging 8 rows of 32 columns from the accumulator layout into 16-byte
// chunks.
struct alignas(kAtomRowBytes) Staging {
  Chunk chunks[4][kBandRows];

  // Each lane passes two of every 8 columns, and receives 8 adjacent columns of the same row.
  MLA_DEVICE Chunk to_chunk(const Fragment& pairs) {
    const int lane = lane_index();
    __syncwarp();
    store_fragment(smem_address(&at(lane % kBandRows, lane / kBandRows)), pairs);
    __syncwarp();
    return at(lane / 4, lane % 4);
  }

  // As to_chunk(), for a transposed accumulator of 16 rows and 16 columns. A lane receives half of
  // row lane / 2.
  MLA_DEVICE Chunk transposed_to_chunk(const Fragment& pairs) {
    const int lane = lane_index();
    const auto place = [&](int row, int half) -> Chunk& {
      return at(row % kBandRows, row / kBandRows + 2 * half);
    };
    __syncwarp();
    store_fragment_transposed(
        smem_address(&place(lane / 16 * kBandRows + lane % kBandRows, lane / kBandRows % 2)),
        pairs);
    __syncwarp();
    return place(lane / 2, lane % 2);
  }

 private:
  // This swizzle avoids bank conflicts both for 8 rows of one chunk and for two whole rows.
  MLA_DEVICE Chunk& at(int row, int chunk) { return chunks[chunk][row ^ (2 * chunk)]; }
};

// A thread's share of a 64 x kCols accumulator: in each of its two rows, two of every 8 columns.
template <int kCols>
struct Accumulator {
  static constexpr int kPerRow = kCols / 4;

  float values[2 * kPerRow];

  MLA_DEVICE float& at(int half, int i) { return values[i / 2 * 4 + half * 2 + i % 2]; }

  // The loops here use indices, since a loop over pointers can force two adjacent accumulators out
  // of registers.
  MLA_DEVICE void clear() {
    MLA_UNROLL
    for (int i = 0; i < 2 * kPerRow; ++i) values[i] = 0;
  }

  MLA_DEVICE bool is_finite(int half) {
    float zero = 0;
    MLA_UNROLL
    for (int i = 0; i < kPerRow; ++i) zero = fmaf(at(half, i), 0.0F, zero);
    return zero == 0;
  }

  // Sets to `hidden` those of a row's columns 64 * index to 64 * index + 63 whose bit in `seen` is
  // clear.
  MLA_DEVICE void hide(int half, int index, uint64_t seen, float hidden = -kInfinity) {
    constexpr int kCount = kAtomCols / 4;
    seen >>= lane_column();
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((seen >> value_column(i) & 1) == 0) at(half, index * kCount + i) = hidden;
    }
  }

  // Returns columns 16 * step onward, rounded to be the A operand of another wgmma.
  template <class T>
  MLA_DEVICE Fragment fragment(int step) const {
    Fragment rounded;
    MLA_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int first = (step * 4 + word) * 2;
      rounded.words[word] = T::encode_pair(values[first], values[first + 1]);
    }
    return rounded;
  }

  // Writes the first `cols` columns of a row, times `factor`. `cols` is a multiple of 8.
  MLA_DEVICE void store_floats(int half, float factor, float* row, int cols) {
    row += unhoisted_lane_index() % 4 * 2;
    MLA_UNROLL
    for (int i = 0; i < kPerRow; i += 2) {
      if (value_column(i) < cols)
        *reinterpret_cast<float2*>(row + value_column(i)) = {at(half, i) * factor,
                                                             at(half, i + 1) * factor};
    }
  }

  // The same in a 16-bit format. Neighbouring lanes swap pairs of values, so that four lanes write
  // a whole 32-byte sector.
  template <class T>
  MLA_DEVICE void store_row(int half, float factor, char* row, int cols) {
    const int lane = unhoisted_lane_index();
    const bool odd = lane % 2 != 0;
    if (odd) cols -= value_column(2);
    char* first = row + ptrdiff_t{(odd ? value_column(2) - 2 : 0) + lane % 4 * 2} * kValueBytes;
    MLA_UNROLL
    for (int i = 0; i < kPerRow; i += 4) {
      const uint32_t left = T::encode_pair(at(half, i) * factor, at(half, i + 1) * factor);
      const uint32_t right = T::encode_pair(at(half, i + 2) * factor, at(half, i + 3) * factor);
      const uint32_t swapped = shuffle_xor(odd ? left : right, 1);
      if (value_column(i) < cols) {
        *reinterpret_cast<uint2*>(first + ptrdiff_t{value_column(i)} * kValueBytes) =
            odd ? uint2{swapped, right} : uint2{left, swapped};
      }
    }
  }

  // Gives a row times `factor`, in a 16-bit format. Of every 32 columns, the row's four lanes get
  // a chunk each.
  template <class T>
  MLA_DEVICE void to_chunks(int half, float factor, Staging& staging,
                            Chunk (&chunks)[kPerRow / kChunkValues]) {
    MLA_UNROLL
    for (int chunk = 0; chunk < kPerRow / kChunkValues; ++chunk) {
      Fragment pairs;
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = chunk * kChunkValues + 2 * word;
        pairs.words[word] = T::encode_pair(at(half, i) * factor, at(half, i + 1) * factor);
      }
      chunks[chunk] = staging.to_chunk(pairs);
    }
  }

  // As the store_row() above, in half the instructions, for kernels with smem to spare.
  template <class T>
  MLA_DEVICE void store_row(int half, float factor, char* row, int cols, Staging& staging) {
    Chunk chunks[kPerRow / kChunkValues];
    to_chunks<T>(half, factor, staging, chunks);
    MLA_UNROLL
    for (int chunk = 0; chunk < kPerRow / kChunkValues; ++chunk) {
      const int index = chunk * 4 + lane_index() % 4;
      if (index * kChunkValues < cols) reinterpret_cast<Chunk*>(row)[index] = chunks[chunk];
    }
  }

  // As store_row(), for a final result, with the rounding that the caller chose.
  template <class T>
  MLA_DEVICE void store_result(int half, float factor, Rounding rounding, char* row, int cols,
                               auto&... staging) {
    if (rounding != Rounding::kNearestEven) {
      MLA_UNROLL
      for (int i = 0; i < kPerRow; ++i)
        at(half, i) = before_rounding(at(half, i) * factor, rounding);
      factor = 1;
    }
    store_row<T>(half, factor, row, cols, staging...);
  }

  MLA_DEVICE void scale_rows(const float (&factors)[2]) {
    MLA_UNROLL
    for (int i = 0; i < kPerRow; ++i) {
      at(0, i) *= factors[0];
      at(1, i) *= factors[1];
    }
  }

  // Prepares a row's scores for OnlineSoftmax::add. Only huge logits need any work.
  MLA_DEVICE void center_row(int half, const auto& softmax, float scale) {
    if (!softmax.needs_centering()) [[likely]]
      return;
    MLA_UNROLL
    for (int i = 0; i < kPerRow; ++i) at(half, i) = softmax.centered(at(half, i), scale);
  }

  // Keeps the compiler from moving uses of the values across a wgmma's issue or wait. A
  // statement for each value would be slower to compile.
  MLA_DEVICE void pin() {
    MLA_UNROLL
    for (int i = 0; i < 2 * kPerRow; i += 8) {
      asm volatile(""
                   : "+f"(values[i]), "+f"(values[i + 1]), "+f"(values[i + 2]), "+f"(values[i + 3]),
                     "+f"(values[i + 4]), "+f"(values[i + 5]), "+f"(values[i + 6]),
                     "+f"(values[i + 7])::"memory");
    }
  }
};

// Reduces over the four lanes that share a row, for both of a thread's rows at once.
template <class Combine>
MLA_DEVICE void reduce_rows(float (&values)[2], Combine combine) {
  MLA_UNROLL
  for (int mask = 1; mask < 4; mask *= 2) {
    const float others[2] = {shuffle_xor(values[0], mask), shuffle_xor(values[1], mask)};
    values[0] = combine(values[0], others[0]);
    values[1] = combine(values[1], others[1]);
  }
}

// Summarizes a tile for both of a thread's rows, from the thread's largest logit in each.
template <class Rule>
MLA_DEVICE void summarize_rows(const float (&own_max)[2], TileLogits (&tiles)[2]) {
  float maxima[2] = {own_max[0], own_max[1]};
  float bulks[2] = {own_max[0], own_max[1]};
  reduce_rows(maxima, [](float a, float b) { return fmaxf(a, b); });
  if constexpr (Rule::kFalls) reduce_rows(bulks, [](float a, float b) { return fminf(a, b); });
  MLA_UNROLL
  for (int half = 0; half < 2; ++half) tiles[half] = {maxima[half], bulks[half]};
}

// Returns the largest of value(0) to value(kCount - 1). It reduces as a tree, since a lone warp
// would stall on every step of a chain.
template <int kCount, int kFirst = 0, class Value>
MLA_DEVICE float max_of(Value value) {
  if constexpr (kCount == 1) {
    return value(kFirst);
  } else {
    return fmaxf(max_of<kCount / 2, kFirst>(value), max_of<kCount / 2, kFirst + kCount / 2>(value));
  }
}

// As max_of(), but compares the floats' bits as integers, where one instruction takes the maximum
// of three. The result is right if the maximum is positive, and is negative otherwise.
template <int kCount, int kFirst = 0, class Value>
MLA_DEVICE int max_of_bits(Value value) {
  constexpr int kThird = (kCount - 1) / 6 * 2 + 1;  // odd counts waste no operand
  if constexpr (kCount == 1) {
    return bit_cast<int>(value(kFirst));
  } else if constexpr (kCount == 2) {
    return max(max_of_bits<1, kFirst>(value), max_of_bits<1, kFirst + 1>(value));
  } else {
    return __vimax3_s32(max_of_bits<kThird, kFirst>(value),
                        max_of_bits<kThird, kFirst + kThird>(value),
                        max_of_bits<kCount - 2 * kThird, kFirst + 2 * kThird>(value));
  }
}

}  // namespace mla::gpu::hopper
