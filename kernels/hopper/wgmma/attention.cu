// hopper_wgmma: the kernel for 16-bit caches with blocks of 32 or 64 query rows. kernel.cuh
// describes it.

#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/wgmma/cast_product.cuh"
#include "kernels/hopper/wgmma/kernel.cuh"
#include "kernels/hopper/wgmma/qk_consumer.cuh"

namespace mla::gpu::hopper {
namespace {

struct WideConsumers {
  template <class T, class W, Keys kKeys>
  using QkConsumer = hopper::QkConsumer<T, W, kKeys>;
  template <class T, class W>
  using PvProduct = hopper::PvProduct<T, W>;

  static constexpr bool kSwapAb = false;
  static constexpr bool kTakesFp16 = true;
};

// The variants for an OutputCast and for unions of lists are for bf16 and full widths alone, which
// keeps the build short.
struct Bf16Consumers : WideConsumers {
  static constexpr bool kTakesFp16 = false;
};

struct CastingConsumers : Bf16Consumers {
  template <class T, class W>
  using PvProduct = CastProduct<T, W>;
};

Variant casting_variant() {
  return attention_kernel<CastingConsumers, FullWidths<false>, Keys::kListed>;
}

Variant united_variant(int d_qk) {
  return d_qk == kMaxDqk ? attention_kernel<Bf16Consumers, FullWidths<true>, Keys::kUnited>
                         : attention_kernel<Bf16Consumers, FullWidths<false>, Keys::kUnited>;
}

std::string load(Device& device) {
  std::string reason = load_16_bit<WideConsumers>(device);
  for (const Variant variant :
       {casting_variant(), united_variant(kMaxDqk), united_variant(kMaxDv)}) {
    if (reason.empty()) reason = gpu::load(device, variant, sizeof(SharedStorage));
  }
  return reason.empty() ? load_list_unions(device) : reason;
}

// Lists need no tensor maps.
void launch_listed(const Launch& launch, Variant variant) {
  CacheMaps maps{};
  maps.policy = kEvictNormal;
  launch_16_bit(launch, variant, maps);
}

void attend(const Launch& launch) {
  launch.problem.cast.exists() ? launch_listed(launch, casting_variant())
                               : attend_16_bit<WideConsumers>(launch);
}

void attend_united(const Launch& launch) {
  launch_listed(launch, united_variant(launch.problem.d_qk));
}

// A cast saves writing and reading each work item's output. But no item can then be split, so some
// blocks may idle during the last round.
bool casts(const Problem& p, const Device& device) {
  // These are in units of the time that a block takes for a tile.
  constexpr double kItemSaving = 1.5;
  constexpr double kLaunchSaving = 3;
  if (!p.queries.sparse() || p.format != Format::kBf16 || !has_full_widths(p) || p.d_qk != kMaxDv ||
      p.invariant || p.rounding != Rounding::kNearestEven || p.prefix.groups > 0)
    return false;
  const int blocks = device.properties().compute_units;
  const int64_t items = count_row_blocks(p, kMmaRows);
  const auto idle_tiles =
      static_cast<double>((round_up<int64_t>(items, blocks) - items) * max_tiles(p));
  return idle_tiles <= kItemSaving * static_cast<double>(items) + kLaunchSaving * blocks;
}

// See UnionSteps::tile_cost. The mask and making the unions add to every tile. A call of up to 16
// heads also loses the faster tiles of hopper_narrow.
float union_tile_cost(const Problem& p) {
  if (p.format != Format::kBf16 || !has_full_widths(p)) return 0;
  return p.heads() <= kSwapAbRows ? 1.35F : 1.12F;
}

Tiling tiling(const Problem& p, const Device& device) {
  const int blocks = device.properties().compute_units;
  return tiling_16_bit(p, blocks, max(choose_rows(p, blocks), kHalfRows));
}

}  // namespace

const UnionSteps& wgmma_unions() {
  static constexpr UnionSteps kSteps{kMmaRows, union_tile_cost, attend_united, unite_lists};
  return kSteps;
}

Kernel wgmma_kernel() {
  return {.name = "hopper_wgmma",
          .description = "wgmma and TMA on sm_90; 16-bit caches",
          .platform = Platform::kCuda,
          .load = hopper::load,
          .steps = Steps<Problem>{.supports = k16BitFeatures,
                                  .limits = limits_16_bit<WideConsumers>,
                                  .tiling = tiling,
                                  .plan = gpu::plan,
                                  .attend = attend,
                                  .combine = nullptr,
                                  .casts = casts,
                                  .unions = &wgmma_unions()}};
}

}  // namespace mla::gpu::hopper
