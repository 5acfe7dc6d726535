// Running a step whose items are independent of each other, on the CPU.
//
// Such a step is a struct that both back ends run: count() gives its items, and step(index) does
// one. An operator that is a sequence of them is written once, as a template over ForEachItem.
// kernels/gpu/item_steps.hpp has the GPU's.
#pragma once

#include "kernels/common/numeric/math.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {

struct ForEachItem {
  Device& device;

  template <class Step>
  void operator()(const Step& step) const {
    const int64_t count = step.count();
    if (count == 0) return;
    const auto share = ceil_div<int64_t>(count, device.properties().compute_units);
    parallel_for(device, static_cast<int>(ceil_div(count, share)), [&](int task) {
      const int64_t end = min((task + 1) * share, count);
      for (int64_t index = task * share; index < end; ++index) step(index);
    });
  }
};

// Runs steps that are each made from the call.
template <class... Steps>
struct InOrder {
  template <class Call>
  static void run(const Call& call, Device& device, void* /*stream*/) {
    (ForEachItem{device}(Steps{call}), ...);
  }
};

}  // namespace mla::cpu
