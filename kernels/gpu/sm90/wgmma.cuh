// Warpgroup matrix multiplies: 64 rows, 16 deep, 16-bit operands and float accumulators.
#pragma once

#include "kernels/gpu/sm90/accumulator.cuh"
#include "kernels/gpu/sm90/copies.cuh"

namespace mla::gpu::hopper {

// The wgmma descriptor of a matrix in smem, in 128-byte-swizzled atoms of 8 rows by 64 values.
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

// A wgmma step covers 16 columns. operand() returns the descriptor of one step of a tile part.
inline constexpr int kAtomSteps = kAtomCols / kMmaDepth;
inline constexpr int kStepBytes = kMmaDepth * kValueBytes;

template <int kAtoms, int kRows>
MLA_DEVICE Descriptor operand(const Part<kAtoms, kRows>& part, int step = 0) {
  return Descriptor(smem_address(&part), Part<kAtoms, kRows>::kBandBytes, kAtomBytes) +
         (step / kAtomSteps * kAtomBytes + step % kAtomSteps * kStepBytes);
}

// A lane's address for loading or storing the `step`th 16 columns of its warp's rows as a Fragment.
template <int kAtoms, int kRows>
MLA_DEVICE uint32_t fragment_address(const Part<kAtoms, kRows>& part, int row, int lane, int step) {
  const uint32_t first =
      smem_address(&part) + Part<kAtoms, kRows>::chunk_offset(row, lane / kWarpRows);
  return (first ^ (step % kAtomSteps * kStepBytes)) + step / kAtomSteps * kAtomBytes;
}

MLA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

MLA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until only the latest kPending committed groups are unfinished.
template <int kPending = 0>
MLA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// These are macros because templates can generate neither the operand lists nor the type names of
// an asm statement.
#define MLA_OUT8(c, v, i)                                                                         \
  c((v)[i]), c((v)[(i) + 1]), c((v)[(i) + 2]), c((v)[(i) + 3]), c((v)[(i) + 4]), c((v)[(i) + 5]), \
      c((v)[(i) + 6]), c((v)[(i) + 7])
#define MLA_OUT24(c, v) MLA_OUT8(c, v, 0), MLA_OUT8(c, v, 8), MLA_OUT8(c, v, 16)
#define MLA_OUT32(c, v, i) \
  MLA_OUT8(c, v, i), MLA_OUT8(c, v, (i) + 8), MLA_OUT8(c, v, (i) + 16), MLA_OUT8(c, v, (i) + 24)
#define MLA_IN(a, b, adds)                                                                     \
  "r"((a).words[0]), "r"((a).words[1]), "r"((a).words[2]), "r"((a).words[3]), "l"((b).bits()), \
      "r"(int{adds})
#define MLA_FIRST16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define MLA_FIRST24 MLA_FIRST16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MLA_FIRST32 MLA_FIRST24 ", %24, %25, %26, %27, %28, %29, %30, %31"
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

MLA_DEVICE void mma_add_e4m3(Accumulator<48>& d, const Fragment& a, Descriptor b, bool adds) {
  asm volatile(MLA_OPEN("%29") "m64n48k32.f32.e4m3.e4m3 {" MLA_FIRST24
                               "}, {%24, %25, %26, %27}, %28, adds, 1, 1;}"
               : MLA_OUT24("+f", d.values)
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

template <class T>
MLA_DEVICE void mma_assign(Accumulator<64>& d, const Fragment& a, Descriptor b) {
  MLA_WGMMA(T, "%37", "m64n64k16",
            "{" MLA_FIRST32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, 0;}" : MLA_OUT32(
                "=f", d.values, 0) : MLA_IN(a, b, false))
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
MLA_DEVICE void mma_add(Accumulator<48>& d, const Fragment& a, Descriptor b, bool adds = true) {
  MLA_WGMMA(T, "%29", "m64n48k16",
            "{" MLA_FIRST24 "}, {%24, %25, %26, %27}, %28, adds, 1, 1, 0;}" : MLA_OUT24(
                "+f", d.values) : MLA_IN(a, b, adds))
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

// d += a b^T, with a in smem.
template <class T, bool kUntransposed = false>
MLA_DEVICE void mma_add(Accumulator<64>& d, Descriptor a, Descriptor b) {
  MLA_WGMMA(T, "1", "m64n64k16",
            "{" MLA_FIRST32
            "}, %32, %33, adds, 1, 1, 0, %34;}" : MLA_OUT32("+f", d.values, 0) : "l"(a.bits()),
            "l"(b.bits()), "n"(int{kUntransposed}))
}

// As above. With kTransposed it is d += a^T b^T, where the rows of a are its depth.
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

// d += a^T b, where the rows of both are their depth. Without `adds`, d = a^T b.
template <class T>
MLA_DEVICE void mma_add_down(Accumulator<64>& d, Descriptor a, Descriptor b, bool adds) {
  MLA_WGMMA(T, "%34", "m64n64k16",
            "{" MLA_FIRST32
            "}, %32, %33, adds, 1, 1, 1, 1;}" : MLA_OUT32("+f", d.values, 0) : "l"(a.bits()),
            "l"(b.bits()), "r"(int{adds}))
}

// NOLINTEND(bugprone-branch-clone)

#undef MLA_IN
#undef MLA_OUT8
#undef MLA_OUT24
#undef MLA_OUT32
#undef MLA_FIRST16
#undef MLA_FIRST24
#undef MLA_FIRST32
#undef MLA_SECOND32
#undef MLA_OPEN
#undef MLA_WGMMA

}  // namespace mla::gpu::hopper
