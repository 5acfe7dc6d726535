// hip_backward: attention's gradients on any GPU, with every feature. Each of the three sweeps of
// sweeps.hpp is a launch. Thread 0 finds a block's rows and keys, between two barriers.
#include <array>

#include "kernels/gpu/item_steps.hpp"
#include "kernels/hip/backward/sweeps.hpp"
#include "kernels/ops/backward/attention_steps.hpp"

namespace mla::gpu::hip {
namespace backward {
namespace {

template <class OwnSweep>
__global__ __launch_bounds__(kThreads) void sweep_kernel(
    const MLA_GRID_CONSTANT AttentionBackward b, const int tasks, const bool aligned) {
  wait_for_prior_kernel();
  if (spread_index() >= tasks) return;
  auto& smem = smem_as<SharedStorage>();
  if (thread_index() == 0) smem.task = b.task(spread_index(), kSide);
  for (;;) {
    if (thread_index() == 0) {
      bool found = false;
      while (!found && !smem.task.rows.empty())
        found = unhoisted_first_parameter(b).take_block(smem.task, kSide, smem.split);
      if (!found) smem.split.block.rows = 0;
      // Nothing reads this. If it is only ever copied, AMD's compiler keeps it in scratch memory.
      smem.split.breaks = {};
    }
    __syncthreads();
    if (uniform(smem.split.block.rows) == 0) return;
    OwnSweep(b, smem.split, aligned).run();
    __syncthreads();
  }
}

using Sweeps = std::array<void (*)(AttentionBackward, int, bool), 3>;

Sweeps sweeps_for(Format format) {
  Sweeps sweeps{};
  with_format(format, [&]<class T>(T) {
    sweeps = {sweep_kernel<RowStatistics<T>>, sweep_kernel<QueryGradients<T>>,
              sweep_kernel<KeyGradients<T>>};
  });
  return sweeps;
}

std::string load(Device& device) {
  std::string reason =
      load_item_steps<ClearRows, ClearSums, StoreKeyGradients, SumSinkGradients>(device);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const auto kernel : sweeps_for(format)) {
      if (reason.empty()) reason = gpu::load(device, kernel, sizeof(SharedStorage));
    }
  }
  return reason;
}

void run(const AttentionBackward& call, Device& device, void* stream) {
  const auto sweep = [&](const AttentionBackward& b) {
    const int tasks = b.tasks(kSide);
    for (const auto kernel : sweeps_for(b.p.format))
      gpu::launch(device, stream, {gpu::spread(tasks), kThreads, sizeof(SharedStorage)}, kernel, b,
                  tasks, b.is_all_aligned());
  };
  differentiate_attention(call, sweep, ForEachItem{device, stream});
}

}  // namespace
}  // namespace backward

Kernel backward_kernel() {
  return {"hip_backward", "attention's gradients: the matrix instruction of hip_mma; every feature",
          gpu::kPlatform, backward::load,
          Steps<AttentionBackward>{kPortableBackward, backward::run}};
}

}  // namespace mla::gpu::hip
