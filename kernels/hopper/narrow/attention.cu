// hopper_narrow: the swap-AB kernel for 16-bit caches, with blocks of 16 query rows. Both products
// are transposed, so that keys and value columns fill a wgmma's 64 rows. It uses the producer and
// the pipeline of wgmma/.

#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/narrow/pv_product.cuh"
#include "kernels/hopper/narrow/qk_consumer.cuh"
#include "kernels/hopper/wgmma/kernel.cuh"

namespace mla::gpu::hopper {
namespace {

struct SwapAbConsumers {
  template <class T, class W, Keys kKeys>
  using QkConsumer = narrow::QkConsumer<T, W, kKeys>;
  template <class T, class W>
  using PvProduct = narrow::PvProduct<T>;

  static constexpr bool kSwapAb = true;
  static constexpr bool kTakesFp16 = true;
};

const char* defers(const Problem& p, const Device& device) {
  return choose_rows(p, device.properties().compute_units) == kSwapAbRows
             ? nullptr
             : "blocks of more rows suit the call";
}

Tiling tiling(const Problem& p, const Device& device) {
  return tiling_16_bit(p, device.properties().compute_units, kSwapAbRows);
}

}  // namespace

Kernel narrow_kernel() {
  return {.name = "hopper_narrow",
          .description = "as hopper_wgmma, for few heads or short calls at 576/512 or 512/512",
          .platform = Platform::kCuda,
          .load = load_16_bit<SwapAbConsumers>,
          .steps = Steps<Problem>{.supports = k16BitFeatures,
                                  .limits = limits_16_bit<SwapAbConsumers>,
                                  .tiling = tiling,
                                  .plan = gpu::plan,
                                  .attend = attend_16_bit<SwapAbConsumers>,
                                  .combine = nullptr,
                                  .defers = defers,
                                  .unions = &wgmma_unions()}};
}

}  // namespace mla::gpu::hopper
