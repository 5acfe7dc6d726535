// Launching the forms of the portable attention kernel, and its row of the kernel table.
#include <algorithm>
#include <utility>

#include "kernels/common/launch_order.hpp"
#include "kernels/hip/forms.hpp"
#include "kernels/hip/kernels.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

// Empty on an AMD target that lacks the form. There the second bound counts waves for each SIMD,
// of which a block has one.
template <class T, Keys kKeys, int kRows>
__global__ __launch_bounds__(
    (Form{kKeys, kRows}.threads()),
    (Form{kKeys, kRows}.blocks_on(
        kTarget))) void attention_kernel([[maybe_unused]] const MLA_GRID_CONSTANT Call call) {
  using Own = Compiled<T, kKeys, kRows>;
  if constexpr (Own::kExists) {
    using Attention = Own::Attention;
    static_assert(sizeof(typename Attention::Shared) - (kMostStages - 2) * Attention::kStageBytes <=
                      kTarget.shared_bytes / (MLA_GPU_CUDA ? 1 : Own::kBlocks),
                  "its blocks must fit the target");
    wait_for_prior_kernel();
    allow_next_kernel();
    int worker = static_cast<int>(blockIdx.y);
    int member = static_cast<int>(blockIdx.x);
    if constexpr (kTarget.chiplet_units > 0) {
      const Schedule& s = call.s;
      const int rank = call.pacing.rank(worker * s.gang + member, s.workers * s.gang);
      worker = rank / s.gang;
      member = rank % s.gang;
    }
    Attention::serve(call, worker, member);
  }
}

struct Entry {
  void (*kernel)(Call) = nullptr;
  size_t shared_bytes = 0;  // with kMostStages; see shared_memory() for AMD GPUs
  size_t stage_bytes = 0;

  size_t bytes_with(int stages) const {
    return shared_bytes - (kMostStages - stages) * stage_bytes;
  }
};

template <class T, Keys kKeys, int kRows>
Entry entry_of() {
  using Own = Compiled<T, kKeys, kRows>;
  if constexpr (Own::kExists) {
    return {attention_kernel<T, kKeys, kRows>, sizeof(typename Own::Attention::Shared),
            Own::Attention::kStageBytes};
  } else if constexpr (MLA_GPU_CUDA) {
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

// A form as one device runs it.
struct Fitted {
  Fitted(const Device& device, Format format, Form chosen) : form(chosen) {
    with_format(format, [&]<class T>(T) {
      entry = entry_at<T>(std::ranges::find(kForms, form) - kForms.begin(),
                          std::make_index_sequence<kForms.size()>());
    });
    const DeviceProperties& properties = device.properties();
    pacing.chiplets = target_of(device).chiplets(properties.compute_units);
    blocks = form.blocks_on(target_of(device));
    if constexpr (MLA_GPU_CUDA) {
      fit_shared_memory(properties.block_shared_bytes);
    } else if (properties.wave_lanes == 32) {
      blocks = 2;  // what RDNA calls a multiprocessor is two CUs
    }
  }

  Fitted(const Device& device, const Problem& p)
      : Fitted(device, p.format, form_for(p, target_of(device))) {}

  size_t shared_bytes() const { return entry.bytes_with(pacing.stages); }

  Form form;
  Entry entry;
  Pacing pacing;
  int blocks;  // for each SM or CU

 private:
  void fit_shared_memory(size_t most_bytes) {
    constexpr size_t kReserved = 1024;  // by the driver, for each block
    const auto fits = [&](int stages) {
      return blocks * (entry.bytes_with(stages) + kReserved) <= most_bytes + kReserved;
    };
    if (!fits(pacing.stages)) blocks = 1;
    if (fits(kMostStages)) pacing.stages = kMostStages;
  }
};

std::string load(Device& device) {
  std::string reason = load_plan(device);
  if (reason.empty()) reason = load_merge(device);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const Form& form : kForms) {
      if (!reason.empty() || !form.exists_on(target_of(device))) continue;
      const Fitted fitted(device, format, form);
      reason = gpu::load(device, fitted.entry.kernel, fitted.shared_bytes());
    }
  }
  return reason;
}

Tiling tiling(const Problem& p, const Device& device) {
  const Fitted fitted(device, p);
  // What an SM or CU could have at once, with other lengths or layouts.
  const int unit_rows = p.has_cache()
                            ? greater(target_of(device).most_rows, 64)
                            : 128 * Fitted(device, p.format, {Keys::kExpanded, 128}).blocks;
  return {.block_rows = fitted.form.rows,
          .blocks = fitted.blocks * device.properties().compute_units,
          .max_gang = fitted.form.rows > kMmaSize ? 8 : 1,
          .unit_cost = 1,
          .partial_bytes = sizeof(PartialRow),
          .scratch_bytes = 0,
          .most_rows = unit_rows / fitted.blocks};
}

void attend(const Launch& launch) {
  const Schedule& s = launch.schedule;
  const Fitted fitted(launch.device, launch.problem);
  gpu::launch(launch.device, launch.stream,
              {dim3(s.gang, s.workers), fitted.form.threads(), fitted.shared_bytes()},
              fitted.entry.kernel, Call{launch.problem, s, fitted.pacing});
}

}  // namespace

Kernel mma_kernel() {
  return {.name = "hip_mma",
          .description = MLA_GPU_CUDA ? "mma.sync on sm_80 and later; any shape, layout and format"
                                      : "MFMA, WMMA or plain FMA; any shape, layout and format",
          .platform = gpu::kPlatform,
          .load = load,
          .declines = accepts_all,
          .tiling = tiling,
          .plan = plan,
          .attend = attend,
          .merge = merge};
}

}  // namespace mla::hip
