// The kernel for 16-bit caches with blocks of up to 64 rows.

#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/wgmma/kernel.cuh"
#include "kernels/hopper/wgmma/pv_product.cuh"
#include "kernels/hopper/wgmma/qk_consumer.cuh"

namespace mla::gpu::hopper {
namespace {

struct WideRoles {
  template <class T, int kDqk>
  using Scorer = hopper::Scorer<T, kDqk>;
  template <class T>
  using Sums = hopper::Sums<T>;

  static constexpr bool kIsNarrow = false;
};

Tiling tiling(const Problem& p, const Device& device) {
  const int blocks = device.properties().compute_units;
  return tiling_16_bit(p, blocks, greater(choose_rows(p, blocks), kHalfRows));
}

}  // namespace

Kernel wgmma_kernel() {
  return {.name = "hopper_wgmma",
          .description = "wgmma and TMA on sm_90; 16-bit caches; d_qk/d_v of 576/512 or 512/512",
          .platform = Platform::kCuda,
          .load = load_16_bit<WideRoles>,
          .steps = Steps<Problem>{.supports = k16BitFeatures,
                                  .limits = latent_limits,
                                  .tiling = tiling,
                                  .plan = gpu::plan,
                                  .attend = attend_16_bit<WideRoles>,
                                  .merge = nullptr}};
}

}  // namespace mla::gpu::hopper
