// The block shapes of the matrix-instruction kernel, and its row of the kernel table.
#include "kernels/hip/attention.hpp"
#include "kernels/hip/kernels.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

// A 32-lane wave holds twice as much of Q and O in each lane, so it needs a larger team.
using Narrow = BlockShape<1, 4>;
using Wide = std::conditional_t<kWaveLanes == 64, BlockShape<4, 2>, BlockShape<2, 4>>;

std::string load(Device& device) {
  if (device.properties().wave_lanes != kWaveLanes) {
    return "needs waves of " + std::to_string(kWaveLanes) + " lanes, which " +
           device.properties().architecture + " does not have";
  }
  std::string reason = load_plan_and_merge(device);
  for_each_format([&]<class T>(T) {
    if (reason.empty())
      reason = gpu::load(device, attention_kernel<T, Narrow>, Narrow::kSharedBytes);
    if (reason.empty()) reason = gpu::load(device, attention_kernel<T, Wide>, Wide::kSharedBytes);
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
                attention_kernel<T, Shape>, launch.problem, s);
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
          .description = MLA_GPU_CUDA ? "mma.sync on sm_80 and later; any shape and layout"
                                      : "MFMA on CDNA 2 and later; any shape and layout",
          .platform = gpu::kPlatform,
          .load = load,
          .declines = accepts_all,
          .tiling = tiling,
          .plan = plan,
          .attend = attend,
          .merge = merge};
}

}  // namespace mla::hip
