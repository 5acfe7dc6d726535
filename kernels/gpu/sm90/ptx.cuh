// Named wrappers for Hopper's warp and register instructions.
#pragma once

#include <type_traits>

#include "kernels/common/numeric/minifloat.hpp"
#include "kernels/gpu/wave.hpp"

namespace mla::gpu::hopper {

inline constexpr int kWarpLanes = kWaveLanes;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpLanes;
inline constexpr size_t kMaxSmemBytes = size_t{227} * 1024;

// A lane index that is opaque to the compiler like unhoisted_lane_index(), but stays in a register.
// It is for inner loops, where reading %laneid each time is too slow.
class KeptLane {
 public:
  MLA_DEVICE KeptLane() : lane_(__shfl_sync(kAllLanes, lane_index(), lane_index())) {}

  MLA_DEVICE int get() {
    asm volatile("" : "+r"(lane_));
    __builtin_assume(lane_ >= 0 && lane_ < kWarpLanes);
    return lane_;
  }

 private:
  int lane_;
};

// Forces values to be computed here. The compiler would otherwise sink the computation to their
// first use.
template <class T, class... Others>
MLA_DEVICE void materialize(T& value, Others&... others) {
  if constexpr (std::is_pointer_v<T>) {  // NOLINT(bugprone-branch-clone): the asm differs
    asm volatile("" : "+l"(value));
  } else if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  if constexpr (sizeof...(others) > 0) materialize(others...);
}

MLA_DEVICE int unhoisted_thread_in_group() { return unhoisted_thread_index() % kGroupThreads; }
MLA_DEVICE int warp_in_group() { return static_cast<int>(threadIdx.x / kWarpLanes % kGroupWarps); }

MLA_DEVICE int warpgroup_index() { return uniform(static_cast<int>(threadIdx.x / kGroupThreads)); }

// Returns true in exactly one lane of the warp. A TMA copy under any other condition compiles to a
// loop over the lanes.
MLA_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
MLA_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MLA_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A warp's 16 x 16 fragment of a wgmma's A operand, in registers.
struct Fragment {
  uint32_t words[4];
};

// Lane l gives the address of row l % 16, from column 8 * (l / 16).
MLA_DEVICE Fragment load_fragment(uint32_t address) {
  return bit_cast<Fragment>(ldmatrix(address));
}

MLA_DEVICE void store_fragment(uint32_t address, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3])
               : "memory");
}

// As store_fragment(), but each 8 x 8 quarter is stored transposed.
MLA_DEVICE void store_fragment_transposed(uint32_t address, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3])
      : "memory");
}

// Transposes a warp's 16 x 16 fragment.
MLA_DEVICE Fragment transposed(const Fragment& f) {
  Fragment result;
  MLA_UNROLL
  for (int word = 0; word < 4; ++word)
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(result.words[word % 2 * 2 + word / 2])
                 : "r"(f.words[word]));
  return result;
}

// Returns the larger magnitude in each half of two bf16 pairs. The result's signs mean nothing, and
// NaN is ignored.
MLA_DEVICE uint32_t larger_bf16_magnitudes(uint32_t a, uint32_t b) {
  uint32_t larger;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// Converts the low (half 0) or the high two codes of a word to a pair of fp16.
MLA_DEVICE uint32_t e4m3_pair_to_fp16(uint32_t codes, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  return e4m3_to_fp16(halves[half]);
}

MLA_DEVICE uint32_t e5m2_pair_to_fp16(uint32_t codes, int half) {
  return permute_bytes(codes, 0, half == 0 ? 0x1404 : 0x3424);
}

}  // namespace mla::gpu::hopper
