// What the kernels need to know of the GPU that they are compiled for.
//
// A HIP build compiles them once for each architecture and once for the host, which therefore looks
// a device's Target up by its name.
#pragma once

#include <cstdint>
#include <string_view>

#if defined(__gfx950__)
#define MLA_CDNA 4
#elif defined(__gfx942__)
#define MLA_CDNA 3
#elif defined(__gfx90a__)
#define MLA_CDNA 2
#else
#define MLA_CDNA 0
#endif

// Only the RDNA targets whose WMMA is known are listed. Others in their families have different
// register layouts.
#if defined(__gfx1200__) || defined(__gfx1201__)
#define MLA_RDNA 4
#elif defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) || \
    defined(__gfx1103__) || defined(__gfx1150__) || defined(__gfx1151__)
#define MLA_RDNA 3
#else
#define MLA_RDNA 0
#endif

// Whether the portable attention kernel has NVIDIA's schedules, which use cp.async and named
// barriers. A test build defines MLA_AMD_SCHEDULE as the name of an AMD target, and so runs that
// target's forms and mainloops on an NVIDIA GPU, with mma.sync in place of its matrix instruction.
#if MLA_GPU_CUDA && !defined(MLA_AMD_SCHEDULE)
#define MLA_NVIDIA_SCHEDULE 1
#else
#define MLA_NVIDIA_SCHEDULE 0
#endif

namespace mla::gpu {

#if MLA_GPU_CUDA || defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__) || \
    defined(__GFX13__)
inline constexpr int kWaveLanes = 32;
#else
inline constexpr int kWaveLanes = 64;
#endif

// gfx90a's MFMA takes fp16 subnormals as zero.
inline constexpr bool kFlushesFp16Subnormals = MLA_CDNA == 2;

// The variant of e4m3 that a target converts in few instructions.
enum class Fp8 : int32_t { kNone, kOcp, kFnuz };

struct Target {
  int smem_bytes;  // the smem that a block may use; on NVIDIA, the least of any supported GPU
  int max_rows;    // the most query rows whose latent Q and O fit a block's registers
  int max_dequantized_rows;  // the same, with registers left to dequantize keys
  Fp8 fp8 = Fp8::kNone;
  int chiplet_units = 0;  // the most CUs behind one L2; 0 if that is all of them

  static constexpr Target of_cdna(int generation) {
    constexpr int kKib = 1024;
    if (MLA_NVIDIA_SCHEDULE) return {99 * kKib, 64, 32, Fp8::kOcp};
    if (generation == 4) return {160 * kKib, 64, 64, Fp8::kOcp, 32};
    if (generation == 3) return {64 * kKib, 64, 64, MLA_GPU_CUDA ? Fp8::kOcp : Fp8::kFnuz, 38};
    return generation == 2 ? Target{64 * kKib, 64, 64} : Target{64 * kKib, 32, 16};
  }

  static constexpr Target named(std::string_view architecture) {
    if (architecture == "gfx950") return of_cdna(4);
    if (architecture == "gfx942") return of_cdna(3);
    return of_cdna(architecture == "gfx90a" ? 2 : 0);
  }

  // Returns the number of chiplets. They are all alike, but some products enable fewer CUs in each.
  constexpr int chiplets(int compute_units) const {
    if (chiplet_units == 0) return 1;
    int count = 1;
    while (count * chiplet_units < compute_units || compute_units % count != 0) ++count;
    return count;
  }
};

// The target being compiled for. The host code of a HIP build must use Target::named() instead.
#ifdef MLA_AMD_SCHEDULE
inline constexpr Target kTarget = Target::named(MLA_AMD_SCHEDULE);
#else
inline constexpr Target kTarget = Target::of_cdna(MLA_CDNA);
#endif

}  // namespace mla::gpu
