// hopper_wgmma: the kernel for 16-bit caches with blocks of 32 or 64 query rows. kernel.cuh
// describes it.

#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/wgmma/kernel.cuh"
#include "kernels/hopper/wgmma/pv_product.cuh"
#include "kernels/hopper/wgmma/qk_consumer.cuh"

namespace mla::gpu::hopper {
namespace {

struct WideConsumers {
  template <class T, class W, Keys kKeys>
  using QkConsumer = hopper::QkConsumer<T, W, kKeys>;
  template <class T, class W>
  using PvProduct = hopper::PvProduct<T, W>;

  static constexpr bool kSwapAb = false;
};

Tiling tiling(const Problem& p, const Device& device) {
  const int blocks = device.properties().compute_units;
  return tiling_16_bit(p, blocks, max(choose_rows(p, blocks), kHalfRows));
}

}  // namespace

Kernel wgmma_kernel() {
  return {.name = "hopper_wgmma",
          .description = "wgmma and TMA on sm_90; 16-bit caches",
          .platform = Platform::kCuda,
          .load = load_16_bit<WideConsumers>,
          .steps = Steps<Problem>{.supports = k16BitFeatures,
                                  .limits = limits_16_bit<WideConsumers>,
                                  .tiling = tiling,
                                  .plan = gpu::plan,
                                  .attend = attend_16_bit<WideConsumers>,
                                  .combine = nullptr}};
}

}  // namespace mla::gpu::hopper
