// The block shapes of the matrix-instruction kernel, and its row of the kernel table.
#include "kernels/common/launch_order.hpp"
#include "kernels/hip/attention.hpp"
#include "kernels/hip/kernels.hpp"
#include "kernels/hip/latent.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

// Of gfx90a and gfx942, and of sm_86, sm_89 and sm_120.
constexpr size_t kMostSharedBytes = size_t{MLA_GPU_CUDA ? 99 : 64} * 1024;
constexpr int kMostRows = 64;

template <class Attention>
__global__ __launch_bounds__(Attention::kThreads) void attention_kernel(
    const MLA_GRID_CONSTANT Problem p, const Schedule s) {
  static_assert(sizeof(typename Attention::Shared) <= kMostSharedBytes,
                "a block must fit every GPU");
  wait_for_prior_kernel();
  allow_next_kernel();
  Attention::serve(p, s);
}

// A 32-lane wave holds twice as much of Q and O in each lane, and widening a tile takes registers
// too. Either needs a larger team.
template <bool kQuantized>
using Narrow =
    std::conditional_t<kWaveLanes == 32 && kQuantized, BlockShape<1, 8>, BlockShape<1, 4>>;
template <bool kQuantized>
using Wide =
    std::conditional_t<kWaveLanes == 64 && !kQuantized, BlockShape<4, 2>, BlockShape<2, 4>>;

// Four waves, unless a wave's Q and O would not fit its registers.
template <int kTeams>
using LatentShape = BlockShape<kTeams, greater(4 / kTeams, 64 / kWaveLanes)>;

enum class Family { kLatent, kGeneral, kQuantized };

struct Variant {
  void (*kernel)(Problem, Schedule);
  int rows;
  int threads;
  size_t shared_bytes;
};

template <class Attention>
Variant variant_of() {
  return {attention_kernel<Attention>, Attention::kRows, Attention::kThreads,
          sizeof(typename Attention::Shared)};
}

template <class T, bool kQuantized>
Variant general_variant(int rows) {
  return rows > kMmaSize ? variant_of<BlockAttention<T, Wide<kQuantized>, kQuantized>>()
                         : variant_of<BlockAttention<T, Narrow<kQuantized>, kQuantized>>();
}

template <class T>
Variant latent_variant(int rows) {
  if (rows <= kMmaSize) return variant_of<LatentAttention<T, LatentShape<1>>>();
  return rows <= 2 * kMmaSize ? variant_of<LatentAttention<T, LatentShape<2>>>()
                              : variant_of<LatentAttention<T, LatentShape<4>>>();
}

Variant variant_for(Format format, Family family, int rows) {
  Variant variant{};
  with_format(format, [&]<class T>(T) {
    if (family == Family::kLatent) {
      variant = latent_variant<T>(rows);
    } else {
      variant = family == Family::kQuantized ? general_variant<T, true>(rows)
                                             : general_variant<T, false>(rows);
    }
  });
  return variant;
}

Variant variant_for(const Problem& p) {
  const Family other = p.is_all_16_bit() ? Family::kGeneral : Family::kQuantized;
  return variant_for(p.format, is_latent(p) ? Family::kLatent : other,
                     p.deciding_rows(p.max_rows()));
}

std::string load(Device& device) {
  if (device.properties().wave_lanes != kWaveLanes) {
    return "needs waves of " + std::to_string(kWaveLanes) + " lanes, which " +
           device.properties().architecture + " does not have";
  }
  std::string reason = load_plan(device);
  if (reason.empty()) reason = load_merge(device);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const Family family : {Family::kLatent, Family::kGeneral, Family::kQuantized}) {
      for (int rows = kMmaSize; rows <= kMostRows; rows *= 2) {
        const Variant variant = variant_for(format, family, rows);
        if (reason.empty()) reason = gpu::load(device, variant.kernel, variant.shared_bytes);
      }
    }
  }
  return reason;
}

Tiling tiling(const Problem& p, const Device& device) {
  const Variant variant = variant_for(p);
  // Two blocks of four waves fit an SM, but only one fits a CU's 64 KiB.
  const int resident = MLA_GPU_CUDA && variant.threads == 4 * kWaveLanes ? 2 : 1;
  return {.block_rows = variant.rows,
          .blocks = resident * device.properties().compute_units,
          .max_gang = variant.rows > kMmaSize ? 8 : 1,
          .unit_cost = 1,
          .partial_bytes = sizeof(PartialRow),
          .scratch_bytes = 0,
          .most_rows = kMostRows / resident};
}

void attend(const Launch& launch) {
  const Schedule& s = launch.schedule;
  const Variant variant = variant_for(launch.problem);
  gpu::launch(launch.device, launch.stream,
              {dim3(s.gang, s.workers), variant.threads, variant.shared_bytes}, variant.kernel,
              launch.problem, s);
}

}  // namespace

Kernel mma_kernel() {
  return {.name = "hip_mma",
          .description = MLA_GPU_CUDA ? "mma.sync on sm_80 and later; any shape, layout and format"
                                      : "MFMA on CDNA 2 and later; any shape, layout and format",
          .platform = gpu::kPlatform,
          .load = load,
          .declines = accepts_all,
          .tiling = tiling,
          .plan = plan,
          .attend = attend,
          .merge = merge};
}

}  // namespace mla::hip
