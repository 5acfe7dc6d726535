// The block shapes of the matrix-instruction kernel, and its row of the kernel table.
#include "kernels/hip/attention.hpp"
#include "kernels/hip/kernels.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

// A 32-lane wave holds twice as much of Q and O in each lane, so it needs a larger team.
using Narrow = BlockShape<1, 4>;
using Wide = std::conditional_t<kWaveLanes == 64, BlockShape<4, 2>, BlockShape<2, 4>>;

template <class T, class Shape>
auto kernel_for(bool quantized) {
  return quantized ? attention_kernel<T, Shape, true> : attention_kernel<T, Shape, false>;
}

std::string load(Device& device) {
  if (device.properties().wave_lanes != kWaveLanes) {
    return "needs waves of " + std::to_string(kWaveLanes) + " lanes, which " +
           device.properties().architecture + " does not have";
  }
  std::string reason = load_plan_and_merge(device);
  for_each_format([&]<class T>(T) {
    for (const bool quantized : {false, true}) {
      if (reason.empty())
        reason = gpu::load(device, kernel_for<T, Narrow>(quantized), Narrow::kSharedBytes);
      if (reason.empty())
        reason = gpu::load(device, kernel_for<T, Wide>(quantized), Wide::kSharedBytes);
    }
  });
  return reason;
}

Tiling tiling(const Problem& p, const Device& device) {
  const int units = device.properties().compute_units;
  if (p.queries.max_rows() > Narrow::kRows)
    return {Wide::kRows, units, 8, 1, sizeof(PartialRow), 0};
  // Two narrow blocks fit an SM, but only one fits a CU's 64 KiB.
  return {Narrow::kRows, MLA_GPU_CUDA ? 2 * units : units, 1, 1, sizeof(PartialRow), 0};
}

template <class Shape>
void attend_with(const Launch& launch) {
  const Schedule& s = launch.schedule;
  with_format(launch.problem.format, [&]<class T>(T) {
    gpu::launch(launch.device, launch.stream,
                {dim3(s.gang, s.workers), Shape::kThreads, Shape::kSharedBytes},
                kernel_for<T, Shape>(!launch.problem.is_all_16_bit()), launch.problem, s);
  });
}

void attend(const Launch& launch) {
  if (launch.schedule.block_rows == Narrow::kRows) {
    attend_with<Narrow>(launch);
  } else {
    attend_with<Wide>(launch);
  }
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
