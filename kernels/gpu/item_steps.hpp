// Running a step whose items are independent of each other, on a GPU, with a thread for each item.
// kernels/ops/for_each_item.hpp says what such a step is.
#pragma once

#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/wave.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {

inline constexpr int kItemThreads = 128;

template <class Step>
__global__ __launch_bounds__(kItemThreads) void item_step_kernel(const MLA_GRID_CONSTANT Step step,
                                                                 const int64_t count) {
  wait_for_prior_kernel();
  MLA_NO_UNROLL
  for (int64_t index = int64_t{blockIdx.x} * kItemThreads + thread_index(); index < count;
       index += int64_t{gridDim.x} * kItemThreads)
    step(index);
}

template <class... Steps>
std::string load_item_steps(Device& device) {
  std::string reason;
  ((reason = reason.empty() ? load(device, item_step_kernel<Steps>) : reason), ...);
  return reason;
}

struct ForEachItem {
  Device& device;
  void* stream;

  template <class Step>
  void operator()(const Step& step) const {
    constexpr int64_t kMaxBlocks = 1 << 20;
    const int64_t count = step.count();
    if (count == 0) return;
    const auto blocks = static_cast<int>(min(ceil_div<int64_t>(count, kItemThreads), kMaxBlocks));
    launch(device, stream, {dim3(blocks), kItemThreads}, item_step_kernel<Step>, step, count);
  }
};

// Runs steps that are each made from the call.
template <class... Steps>
struct InOrder {
  static std::string load(Device& device) { return load_item_steps<Steps...>(device); }

  template <class Call>
  static void run(const Call& call, Device& device, void* stream) {
    (ForEachItem{device, stream}(Steps{call}), ...);
  }
};

}  // namespace mla::gpu
