// Warpgroup matrix multiplies: 64 rows, 16 deep, 16-bit operands and float accumulators.
#pragma once

#include "kernels/common/online_softmax.hpp"
#include "kernels/hopper/copies.cuh"
#include "kernels/hopper/tile.hpp"

namespace mla::hopper {

inline constexpr int kMmaRows = 64;
inline constexpr int kMmaDepth = 16;

MLA_DEVICE int accumulator_row(int half) {
  return warp_in_group() * 16 + half * 8 + lane_index() / 4;
}

// The column of a row's value i is the sum of these two.
MLA_DEVICE int lane_column() { return lane_index() % 4 * 2; }
MLA_INLINE constexpr int value_column(int i) { return i / 2 * 8 + i % 2; }

// A warp's room to turn 8 rows of 32 columns from an accumulator's order into that of memory.
struct alignas(kAtomRowBytes) Staging {
  Chunk chunks[4][kBandRows];

  // A lane gives two of every 8 columns, and gets 8 adjacent ones of the same row.
  MLA_DEVICE Chunk to_chunk(const Fragment& pairs) {
    const int lane = lane_index();
    __syncwarp();
    store_fragment(shared_address(&at(lane % kBandRows, lane / kBandRows)), pairs);
    __syncwarp();
    return at(lane / 4, lane % 4);
  }

  // The same for 16 rows of 16 columns that lie transposed. A lane gets half of row lane / 2.
  MLA_DEVICE Chunk transposed_to_chunk(const Fragment& pairs) {
    const int lane = lane_index();
    const auto place = [&](int row, int half) -> Chunk& {
      return at(row % kBandRows, row / kBandRows + 2 * half);
    };
    __syncwarp();
    store_fragment_transposed(
        shared_address(&place(lane / 16 * kBandRows + lane % kBandRows, lane / kBandRows % 2)),
        pairs);
    __syncwarp();
    return place(lane / 2, lane % 2);
  }

 private:
  // Neither 8 rows of a chunk nor two whole rows share a bank.
  MLA_DEVICE Chunk& at(int row, int chunk) { return chunks[chunk][row ^ (2 * chunk)]; }
};

// A thread's share of a 64 x kCols accumulator: in each of its two rows, two of every 8 columns.
template <int kCols>
struct Accumulator {
  static constexpr int kPerRow = kCols / 4;

  float values[2 * kPerRow];

  MLA_DEVICE float& at(int half, int i) { return values[i / 2 * 4 + half * 2 + i % 2]; }

  // These loops count, since one over pointers can keep two adjacent accumulators out of registers.
  MLA_DEVICE void clear() {
    MLA_UNROLL
    for (int i = 0; i < 2 * kPerRow; ++i) values[i] = 0;
  }

  // Masks a row's `index`th 64 columns, by a bit for each.
  MLA_DEVICE void hide(int half, int index, uint64_t seen) {
    constexpr int kCount = kAtomCols / 4;
    seen >>= lane_column();
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((seen >> value_column(i) & 1) == 0) at(half, index * kCount + i) = -kInfinity;
    }
  }

  // The `step`th 16 columns, rounded to be the left operand of another product.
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

  // Writes a row times `factor`. Neighbouring lanes swap pairs of values, so that four lanes write
  // a whole 32-byte sector.
  template <class T>
  MLA_DEVICE void store_row(int half, float factor, char* row, bool wanted) {
    const bool odd = lane_index() % 2 != 0;
    char* first = row + ptrdiff_t{(odd ? value_column(2) - 2 : 0) + lane_column()} * kValueBytes;
    MLA_UNROLL
    for (int i = 0; i < kPerRow; i += 4) {
      const uint32_t left = T::encode_pair(at(half, i) * factor, at(half, i + 1) * factor);
      const uint32_t right = T::encode_pair(at(half, i + 2) * factor, at(half, i + 3) * factor);
      const uint32_t swapped = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      if (wanted) {
        *reinterpret_cast<uint2*>(first + ptrdiff_t{value_column(i)} * kValueBytes) =
            odd ? uint2{swapped, right} : uint2{left, swapped};
      }
    }
  }

  // The same in half the instructions, where there is shared memory to spare.
  template <class T>
  MLA_DEVICE void store_row(int half, float factor, char* row, bool wanted, Staging& staging) {
    Chunk chunks[kPerRow / kChunkValues];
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
    MLA_UNROLL
    for (int chunk = 0; chunk < kPerRow / kChunkValues; ++chunk) {
      if (wanted) reinterpret_cast<Chunk*>(row)[chunk * 4 + lane_index() % 4] = chunks[chunk];
    }
  }

  // The same for a result, with the rounding that the caller chose.
  template <class T>
  MLA_DEVICE void store_result(int half, float factor, Rounding rounding, char* row, bool wanted,
                               auto&... staging) {
    if (rounding != Rounding::kNearestEven) {
      MLA_UNROLL
      for (int i = 0; i < kPerRow; ++i) at(half, i) = cut_to_bf16(at(half, i) * factor, rounding);
      factor = 1;
    }
    store_row<T>(half, factor, row, wanted, staging...);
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

  // Keeps the compiler from moving uses of the values across a wgmma's issue or wait.
  MLA_DEVICE void pin() {
    MLA_UNROLL
    for (int i = 0; i < 2 * kPerRow; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

// Over the four lanes that share a row, for both of a thread's rows at once.
template <class Combine>
MLA_DEVICE void reduce_rows(float (&values)[2], Combine combine) {
  MLA_UNROLL
  for (int mask = 1; mask < 4; mask *= 2) {
    const float others[2] = {__shfl_xor_sync(kAllLanes, values[0], mask),
                             __shfl_xor_sync(kAllLanes, values[1], mask)};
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

// The largest of value(0) to value(kCount - 1), as a tree: a warp alone waits out every step of a
// chain.
template <int kCount, int kFirst = 0, class Value>
MLA_DEVICE float largest_of(Value value) {
  if constexpr (kCount == 1) {
    return value(kFirst);
  } else {
    return fmaxf(largest_of<kCount / 2, kFirst>(value),
                 largest_of<kCount / 2, kFirst + kCount / 2>(value));
  }
}

// As largest_of, but of the bits, which is right if the largest is positive, and negative
// otherwise. One instruction takes the largest of three.
template <int kCount, int kFirst = 0, class Value>
MLA_DEVICE int largest_bits(Value value) {
  constexpr int kThird = (kCount - 1) / 6 * 2 + 1;  // odd counts waste no operand
  if constexpr (kCount == 1) {
    return bit_cast<int>(value(kFirst));
  } else if constexpr (kCount == 2) {
    return greater(largest_bits<1, kFirst>(value), largest_bits<1, kFirst + 1>(value));
  } else {
    return __vimax3_s32(largest_bits<kThird, kFirst>(value),
                        largest_bits<kThird, kFirst + kThird>(value),
                        largest_bits<kCount - 2 * kThird, kFirst + 2 * kThird>(value));
  }
}

// A matrix in shared memory, in 128-byte-swizzled atoms of 8 rows by 64 values.
class Descriptor {
 public:
  // `down` and `across` are the bytes to the atom of the next 8 rows and of the next 64 columns.
  MLA_DEVICE Descriptor(uint32_t address, uint32_t down, uint32_t across)
      : low_((address & kOffsetMask) >> 4 | (across >> 4) << 16), high_(down >> 4 | kSwizzle128) {}

  MLA_DEVICE Descriptor operator+(uint32_t bytes) const {
    Descriptor moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  MLA_DEVICE uint64_t bits() const { return uint64_t{high_} << 32 | low_; }

 private:
  // Above these bits, a shared address has the block's rank in its cluster.
  static constexpr uint32_t kOffsetMask = (1U << 18) - 1;
  static constexpr uint32_t kSwizzle128 = 1U << 30;

  uint32_t low_;
  uint32_t high_;
};

// A wgmma's view of a part, from its `step`th 16 columns.
inline constexpr int kAtomSteps = kAtomCols / kMmaDepth;
inline constexpr int kStepBytes = kMmaDepth * kValueBytes;

template <int kAtoms, int kRows>
MLA_DEVICE Descriptor operand(const Part<kAtoms, kRows>& part, int step = 0) {
  return Descriptor(shared_address(&part), Part<kAtoms, kRows>::kBandBytes, kAtomBytes) +
         (step / kAtomSteps * kAtomBytes + step % kAtomSteps * kStepBytes);
}

// A lane's address for loading or storing the `step`th 16 columns of its warp's rows as a Fragment.
template <int kAtoms, int kRows>
MLA_DEVICE uint32_t fragment_address(const Part<kAtoms, kRows>& part, int row, int lane, int step) {
  const uint32_t first =
      shared_address(&part) + Part<kAtoms, kRows>::chunk_offset(row, lane / kWarpRows);
  return (first ^ (step % kAtomSteps * kStepBytes)) + step / kAtomSteps * kAtomBytes;
}

MLA_DEVICE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

MLA_DEVICE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Until only the latest kPending commits are unfinished.
template <int kPending = 0>
MLA_DEVICE void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Operand lists cannot be generated by templates, nor the type be an operand.
#define MLA_OUT8(c, v, i)                                                                         \
  c((v)[i]), c((v)[(i) + 1]), c((v)[(i) + 2]), c((v)[(i) + 3]), c((v)[(i) + 4]), c((v)[(i) + 5]), \
      c((v)[(i) + 6]), c((v)[(i) + 7])
#define MLA_OUT32(c, v, i) \
  MLA_OUT8(c, v, i), MLA_OUT8(c, v, (i) + 8), MLA_OUT8(c, v, (i) + 16), MLA_OUT8(c, v, (i) + 24)
#define MLA_IN(a, b, adds)                                                                     \
  "r"((a).words[0]), "r"((a).words[1]), "r"((a).words[2]), "r"((a).words[3]), "l"((b).bits()), \
      "r"(int{adds})
#define MLA_FIRST16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define MLA_FIRST32 \
  MLA_FIRST16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MLA_SECOND32                                                                           \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MLA_OPEN(adds) \
  "{.reg .pred adds; setp.ne.b32 adds, " adds ", 0; wgmma.mma_async.sync.aligned."
#define MLA_WGMMA(T, adds, shape, ...)                                \
  if constexpr (std::is_same_v<T, Bf16>) {                            \
    asm volatile(MLA_OPEN(adds) shape ".f32.bf16.bf16 " __VA_ARGS__); \
  } else {                                                            \
    asm volatile(MLA_OPEN(adds) shape ".f32.f16.f16 " __VA_ARGS__);   \
  }

// NOLINTBEGIN(bugprone-branch-clone): the asm differs

// d += a b^T in e4m3, which is twice as deep, with a in registers. Its sums keep about 14 bits.
MLA_DEVICE void mma_add_e4m3(Accumulator<64>& d, const Fragment& a, Descriptor b, bool adds) {
  asm volatile(MLA_OPEN("%37") "m64n64k32.f32.e4m3.e4m3 {" MLA_FIRST32
                               "}, {%32, %33, %34, %35}, %36, adds, 1, 1;}"
               : MLA_OUT32("+f", d.values, 0)
               : MLA_IN(a, b, adds));
}

MLA_DEVICE void mma_add_e4m3(Accumulator<32>& d, const Fragment& a, Descriptor b, bool adds) {
  asm volatile(MLA_OPEN("%21") "m64n32k32.f32.e4m3.e4m3 {" MLA_FIRST16
                               "}, {%16, %17, %18, %19}, %20, adds, 1, 1;}"
               : MLA_OUT8("+f", d.values, 0), MLA_OUT8("+f", d.values, 8)
               : MLA_IN(a, b, adds));
}

// d = a b^T.
template <class T>
MLA_DEVICE void mma_assign(Accumulator<64>& d, Descriptor a, Descriptor b) {
  MLA_WGMMA(T, "0", "m64n64k16",
            "{" MLA_FIRST32
            "}, %32, %33, adds, 1, 1, 0, 0;}" : MLA_OUT32("=f", d.values, 0) : "l"(a.bits()),
            "l"(b.bits()))
}

// d += a b^T, with a in registers. Without `adds`, d = a b^T. With kUntransposed it is a b, where
// the rows of b are its depth.
template <class T, bool kUntransposed = false>
MLA_DEVICE void mma_add(Accumulator<128>& d, const Fragment& a, Descriptor b, bool adds = true) {
  MLA_WGMMA(T, "%69", "m64n128k16",
            "{" MLA_FIRST32 ", " MLA_SECOND32
            "}, {%64, %65, %66, %67}, %68, adds, 1, 1, %70;}" : MLA_OUT32("+f", d.values, 0),
            MLA_OUT32("+f", d.values, 32) : MLA_IN(a, b, adds), "n"(int{kUntransposed}))
}

template <class T, bool kUntransposed = false>
MLA_DEVICE void mma_add(Accumulator<64>& d, const Fragment& a, Descriptor b, bool adds = true) {
  MLA_WGMMA(T, "%37", "m64n64k16",
            "{" MLA_FIRST32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38;}" : MLA_OUT32(
                "+f", d.values, 0) : MLA_IN(a, b, adds),
            "n"(int{kUntransposed}))
}

template <class T>
MLA_DEVICE void mma_add(Accumulator<32>& d, const Fragment& a, Descriptor b, bool adds = true) {
  MLA_WGMMA(T, "%21", "m64n32k16",
            "{" MLA_FIRST16
            "}, {%16, %17, %18, %19}, %20, adds, 1, 1, 0;}" : MLA_OUT8("+f", d.values, 0),
            MLA_OUT8("+f", d.values, 8) : MLA_IN(a, b, adds))
}

template <class T>
MLA_DEVICE void mma_add(Accumulator<16>& d, const Fragment& a, Descriptor b, bool adds = true) {
  MLA_WGMMA(T, "%13", "m64n16k16",
            "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, adds, 1, 1, 0;}" : MLA_OUT8(
                "+f", d.values, 0) : MLA_IN(a, b, adds))
}

// The same with a in shared memory.
template <class T>
MLA_DEVICE void mma_add(Accumulator<64>& d, Descriptor a, Descriptor b) {
  MLA_WGMMA(T, "1", "m64n64k16",
            "{" MLA_FIRST32
            "}, %32, %33, adds, 1, 1, 0, 0;}" : MLA_OUT32("+f", d.values, 0) : "l"(a.bits()),
            "l"(b.bits()))
}

// With kTransposed it is a^T b^T, where the rows of a are its depth.
template <class T, bool kTransposed = false>
MLA_DEVICE void mma_add(Accumulator<16>& d, Descriptor a, Descriptor b, bool adds) {
  MLA_WGMMA(T, "%10", "m64n16k16",
            "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, adds, 1, 1, %11, 0;}" : MLA_OUT8(
                "+f", d.values, 0) : "l"(a.bits()),
            "l"(b.bits()), "r"(int{adds}), "n"(int{kTransposed}))
}

template <class T, bool kUntransposed = false>
MLA_DEVICE void mma_add(Accumulator<128>& d, Descriptor a, Descriptor b) {
  MLA_WGMMA(T, "1", "m64n128k16",
            "{" MLA_FIRST32 ", " MLA_SECOND32
            "}, %64, %65, adds, 1, 1, 0, %66;}" : MLA_OUT32("+f", d.values, 0),
            MLA_OUT32("+f", d.values, 32) : "l"(a.bits()), "l"(b.bits()), "n"(int{kUntransposed}))
}

// NOLINTEND(bugprone-branch-clone)

#undef MLA_IN
#undef MLA_OUT8
#undef MLA_OUT32
#undef MLA_FIRST16
#undef MLA_FIRST32
#undef MLA_SECOND32
#undef MLA_OPEN
#undef MLA_WGMMA

}  // namespace mla::hopper
