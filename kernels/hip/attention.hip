// The block shapes of the matrix-instruction kernel, and its row of the kernel table.
#include "kernels/hip/attention.hpp"
#include "kernels/hip/kernels.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

// A 32-lane wave holds twice as much of Q and O in each lane, and widening a tile takes registers
// too. Either needs a larger team.
template <bool kQuantized>
using Narrow =
    std::conditional_t<kWaveLanes == 32 && kQuantized, BlockShape<1, 8>, BlockShape<1, 4>>;
template <bool kQuantized>
using Wide =
    std::conditional_t<kWaveLanes == 64 && !kQuantized, BlockShape<4, 2>, BlockShape<2, 4>>;

struct Variant {
  void (*kernel)(Problem, Schedule);
  int rows;
  int threads;
  size_t shared_bytes;
};

template <class Shape, bool kQuantized>
Variant variant_of(Format format) {
  Variant variant{nullptr, Shape::kRows, Shape::kThreads, Shape::kSharedBytes};
  with_format(format, [&]<class T>(T) { variant.kernel = attention_kernel<T, Shape, kQuantized>; });
  return variant;
}

Variant variant_for(Format format, bool quantized, bool wide) {
  if (quantized)
    return wide ? variant_of<Wide<true>, true>(format) : variant_of<Narrow<true>, true>(format);
  return wide ? variant_of<Wide<false>, false>(format) : variant_of<Narrow<false>, false>(format);
}

Variant variant_for(const Problem& p) {
  return variant_for(p.format, !p.is_all_16_bit(), p.deciding_rows(p.max_rows()) > kMmaSize);
}

std::string load(Device& device) {
  if (device.properties().wave_lanes != kWaveLanes) {
    return "needs waves of " + std::to_string(kWaveLanes) + " lanes, which " +
           device.properties().architecture + " does not have";
  }
  std::string reason = load_plan(device);
  if (reason.empty()) reason = load_merge(device);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const bool quantized : {false, true}) {
      for (const bool wide : {false, true}) {
        const Variant variant = variant_for(format, quantized, wide);
        if (reason.empty()) reason = gpu::load(device, variant.kernel, variant.shared_bytes);
      }
    }
  }
  return reason;
}

Tiling tiling(const Problem& p, const Device& device) {
  const int units = device.properties().compute_units;
  const int rows = variant_for(p).rows;
  if (rows > kMmaSize) return {rows, units, 8, 1, sizeof(PartialRow), 0};
  // Two narrow blocks of four waves fit an SM, but only one fits a CU's 64 KiB.
  return {rows, MLA_GPU_CUDA && p.is_all_16_bit() ? 2 * units : units, 1, 1, sizeof(PartialRow), 0};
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
