// Launching the forms of the portable attention kernel, and its row of the kernel table.
#include <algorithm>
#include <utility>

#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/hip/float_form.hpp"
#include "kernels/hip/forms.hpp"
#include "kernels/hip/kernels.hpp"
#include "src/runtime/gpu_launch.hpp"

#if MLA_GPU_CUDA
#include "kernels/gpu/prefetch.cuh"
#endif

namespace mla::gpu::hip {
namespace {

// Prefetches the block's first keys, on GPUs where a kernel can start before the prior one has
// finished.
MLA_DEVICE void prefetch_keys_speculatively([[maybe_unused]] const Call& call) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  // The last threads do this, since the first wave runs the tile scheduler.
  prefetch_first_keys(call.p, call.s, static_cast<int>(blockDim.x) - 1 - thread_index(),
                      [](const char* row, int bytes) {
                        MLA_NO_UNROLL
                        for (int byte = 0; byte < bytes; byte += kCacheLineBytes)
                          prefetch_to_l2(row + byte);
                      });
#endif
}

// The kernel is empty on an AMD target that lacks the form. On AMD GPUs the second launch bound
// counts waves for each SIMD, which equals the blocks because a block has one wave on each.
template <class T, Keys kKeys, int kRows>
__global__ __launch_bounds__(
    (Compiled<T, kKeys, kRows>::kThreads),
    (Compiled<T, kKeys,
              kRows>::kBlocks)) void attention_kernel([[maybe_unused]] const MLA_GRID_CONSTANT Call
                                                          call) {
  using Own = Compiled<T, kKeys, kRows>;
  if constexpr (Own::kExists) {
    using Attention = typename Own::Attention;
    static_assert(
        sizeof(typename Attention::SharedStorage) - (kMaxStages - 2) * Attention::kStageBytes <=
            kTarget.smem_bytes / (MLA_GPU_CUDA ? 1 : Own::kBlocks),
        "its blocks must fit the target");
    prefetch_parameter(call);
    if constexpr (kRows < 64)
      prefetch_keys_speculatively(call);  // blocks of 64 rows are not bound by memory latency
    wait_for_prior_kernel();
    allow_next_kernel();
    int worker = static_cast<int>(blockIdx.y);
    int member = static_cast<int>(blockIdx.x);
    if constexpr (kTarget.chiplet_units > 0) {
      const Schedule& s = call.s;
      const int rank =
          call.tuning.rank(worker * s.blocks_per_worker + member, s.workers * s.blocks_per_worker);
      worker = rank / s.blocks_per_worker;
      member = rank % s.blocks_per_worker;
    }
    Attention::serve(call, worker, member);
  }
}

struct Entry {
  void (*kernel)(Call) = nullptr;
  // The smem with kMaxStages stages; AMD GPUs allocate it statically instead.
  size_t smem_bytes = 0;
  size_t stage_bytes = 0;

  size_t bytes_with(int stages) const { return smem_bytes - (kMaxStages - stages) * stage_bytes; }
};

template <class T, Keys kKeys, int kRows>
Entry entry_of() {
  using Own = Compiled<T, kKeys, kRows>;
  if constexpr (Own::kExists) {
    return {attention_kernel<T, kKeys, kRows>, sizeof(typename Own::Attention::SharedStorage),
            Own::Attention::kStageBytes};
  } else if constexpr (MLA_GPU_CUDA || !Own::kTakesType) {
    return {};
  } else {
    return {attention_kernel<T, kKeys, kRows>};
  }
}

template <class T, size_t... kIndices>
Entry entry_at(size_t index, std::index_sequence<kIndices...> /*all*/) {
  return std::array{entry_of<T, kForms[kIndices].keys, kForms[kIndices].rows>...}[index]();
}

Target target_of(const Device& device) { return Target::named(device.properties().architecture); }

// A form of the kernel, with the launch settings that one device needs.
struct Fitted {
  Fitted(const Device& device, Target target, Format format, Form chosen) : form(chosen) {
    with_format(format, [&]<class T>(T) {
      entry = entry_at<T>(std::ranges::find(kForms, form) - kForms.begin(),
                          std::make_index_sequence<kForms.size()>());
    });
    const DeviceProperties& properties = device.properties();
    tuning.chiplets = target.chiplets(properties.compute_units);
    blocks = form.blocks_on(target);
    if constexpr (MLA_GPU_CUDA) {
      fit_smem(properties.block_smem_bytes);
    } else if (properties.wave_lanes == 32) {
      blocks = 2;  // what RDNA calls a multiprocessor is two CUs
    }
  }

  Fitted(const Device& device, Target target, const Problem& p)
      : Fitted(device, target, p.format, form_for(p, target)) {}

  size_t smem_bytes() const { return entry.bytes_with(tuning.stages); }

  Form form;
  Entry entry;
  LaunchTuning tuning;
  int blocks;  // resident blocks in each SM or CU

 private:
  void fit_smem(size_t max_bytes) {
    constexpr size_t kReserved = 1024;  // smem that the driver reserves for each block
    const auto fits = [&](int stages) {
      return blocks * (entry.bytes_with(stages) + kReserved) <= max_bytes + kReserved;
    };
    if (!fits(tuning.stages)) blocks = 1;
    while (form.shares_p() && tuning.stages < kMaxStages && fits(tuning.stages + 1))
      ++tuning.stages;
  }
};

std::string load(Device& device) {
  const Target target = target_of(device);
  std::string reason = load_plan(device);
  if (reason.empty()) reason = load_combine(device);
  if (reason.empty()) reason = floats::load(device);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const Form& form : kForms) {
      if (!reason.empty() || !form.exists_on(target)) continue;
      if (format == Format::kFp16 && !form.takes_fp16()) continue;
      const Fitted fitted(device, target, format, form);
      reason = gpu::load(device, fitted.entry.kernel, fitted.smem_bytes());
    }
  }
  return reason;
}

Tiling tiling(const Problem& p, const Device& device) {
  if (floats::serves(p)) return floats::tiling(device);
  const Target target = target_of(device);
  const Fitted fitted(device, target, p);
  // The most rows that an SM or CU could hold at once with other lengths or layouts. They size the
  // workspace.
  const int cu_rows = p.has_cache()
                          ? max(target.max_rows, 64)
                          : 128 * Fitted(device, target, p.format, {Keys::kExpanded, 128}).blocks;
  return {.block_rows = fitted.form.rows,
          .blocks = fitted.blocks * device.properties().compute_units,
          .max_blocks_per_worker = fitted.form.rows > kMmaSize ? 8 : 1,
          // A second resident block hides much of the first one's prologue and epilogue.
          .work_item_cost = fitted.form.shares_p() && fitted.blocks == 1 ? 3 : 1,
          .partial_bytes = sizeof(PartialRow),
          .scratch_bytes = 0,
          .max_rows = cu_rows / fitted.blocks};
}

void attend(const Launch& launch) {
  const Schedule& s = launch.schedule;
  const Problem& p = launch.problem;
  if (floats::serves(p)) return floats::attend(launch);
  Fitted fitted(launch.device, target_of(launch.device), p);
  fitted.tuning.reads_once = p.has_cache() && !p.queries.sparse() && p.max_rows() <= s.block_rows;
  gpu::launch(launch.device, launch.stream,
              {dim3(s.blocks_per_worker, s.workers), fitted.form.threads(), fitted.smem_bytes()},
              fitted.entry.kernel, Call{p, s, fitted.tuning});
}

void combine_partials(const Launch& launch) {
  (floats::serves(launch.problem) ? floats::combine : combine)(launch);
}

}  // namespace

Kernel mma_kernel() {
  return {.name = "hip_mma",
          .description = MLA_GPU_CUDA ? "mma.sync on sm_80 and later; every feature and format"
                                      : "MFMA, WMMA or plain FMA; every feature and format",
          .platform = gpu::kPlatform,
          .load = load,
          .steps = Steps<Problem>{.supports = kPortableAttention,
                                  .tiling = tiling,
                                  .plan = plan,
                                  .attend = attend,
                                  .combine = combine_partials}};
}

}  // namespace mla::gpu::hip
