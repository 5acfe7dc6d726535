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
  size_t smem_bytes = 0;  // with the most stages; AMD GPUs allocate it statically instead
  StageChoice stages{};

  constexpr size_t bytes_with(int count) const {
    return smem_bytes - (stages.most - count) * stages.stage_bytes;
  }
};

template <class T, size_t kIndex>
Entry entry_of() {
  constexpr Form kForm = kForms[kIndex];
  using Own = Compiled<T, kForm.keys, kForm.rows>;
  if constexpr (Own::kExists) {
    constexpr Entry kSizes{nullptr, sizeof(typename Own::Attention::SharedStorage),
                           Own::Attention::kStageChoice};
    constexpr bool kIsTestSchedule = MLA_GPU_CUDA && !MLA_NVIDIA_SCHEDULE;
    static_assert(kIsTestSchedule || kForm.needs_large_smem() ||
                      kSizes.bytes_with(kSizes.stages.fewest) <=
                          kTarget.smem_bytes / (MLA_GPU_CUDA ? 1 : Own::kBlocks),
                  "its blocks must fit the target");
    return {attention_kernel<T, kForm.keys, kForm.rows>, kSizes.smem_bytes, kSizes.stages};
  } else if constexpr (MLA_GPU_CUDA || !Own::kTakesType || kForm.needs_large_smem()) {
    return {};
  } else {
    return {attention_kernel<T, kForm.keys, kForm.rows>};
  }
}

template <class T, size_t... kIndices>
Entry entry_at(size_t index, std::index_sequence<kIndices...> /*all*/) {
  return std::array{entry_of<T, kIndices>...}[index]();
}

Entry entry_of(Format format, Form form) {
  Entry entry;
  with_format(format, [&]<class T>(T) {
    entry = entry_at<T>(std::ranges::find(kForms, form) - kForms.begin(),
                        std::make_index_sequence<kForms.size()>());
  });
  return entry;
}

// What a device offers the kernel.
struct Room {
  explicit Room(const Device& device)
      : properties(device.properties()),
        target(MLA_GPU_CUDA ? kTarget : Target::named(properties.architecture)) {}

  // Whether this many blocks of `bytes` fit the smem of an NVIDIA GPU's SM. A test build defines
  // MLA_SMEM_KIB, to make the choices of a GPU that has less.
  bool holds(int blocks, size_t bytes) const {
    if (!MLA_GPU_CUDA) return true;
    constexpr size_t kReserved = 1024;  // smem that the driver reserves for each block
    size_t max_bytes = properties.block_smem_bytes;
#ifdef MLA_SMEM_KIB
    max_bytes = std::min(max_bytes, size_t{1024} * MLA_SMEM_KIB);
#endif
    return blocks * (bytes + kReserved) <= max_bytes + kReserved;
  }

  // Whether a form can run here.
  bool operator()(const Form& form) const {
    const Entry entry = entry_of(Format::kBf16, form);
    return form.exists_on(target) && holds(1, entry.bytes_with(entry.stages.fewest));
  }

  const DeviceProperties& properties;
  Target target;
};

// A form of the kernel, with the launch settings that one device needs.
struct Fitted {
  Fitted(const Room& room, Format format, Form chosen)
      : form(chosen), entry(entry_of(format, form)), blocks(form.blocks_on(room.target)) {
    tuning.chiplets = room.target.chiplets(room.properties.compute_units);
    // What RDNA calls a multiprocessor is two CUs.
    if (!MLA_GPU_CUDA && room.properties.wave_lanes == 32) blocks = 2;
    tuning.stages = entry.stages.fewest;
    if (!room.holds(blocks, smem_bytes())) blocks = 1;
    while (tuning.stages < entry.stages.most &&
           room.holds(blocks, entry.bytes_with(tuning.stages + 1)))
      ++tuning.stages;
  }

  Fitted(const Room& room, const Problem& p)
      : Fitted(room, p.format, form_for(p, room.target, room)) {}

  size_t smem_bytes() const { return entry.bytes_with(tuning.stages); }

  Form form;
  Entry entry;
  int blocks;  // resident blocks in each SM or CU
  LaunchTuning tuning;
};

std::string load(Device& device) {
  const Room room(device);
  std::string reason = load_plan(device);
  if (reason.empty()) reason = load_combine(device);
  if (reason.empty()) reason = floats::load(device);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const Form& form : kForms) {
      if (!reason.empty() || !room(form)) continue;
      if (format == Format::kFp16 && !form.takes_fp16()) continue;
      const Fitted fitted(room, format, form);
      reason = gpu::load(device, fitted.entry.kernel, fitted.smem_bytes());
    }
  }
  return reason;
}

// The float form also takes the wide keys for which a device has no tuned form.
bool takes_float_form(const Problem& p, const Device& device) {
  return floats::is_needed(p) ||
         (p.is_wide() && !(suits_wide_form(p) && Room(device)({Keys::kWide, kWideRows})));
}

Tiling tiling(const Problem& p, const Device& device) {
  // More rows than this gain little by sharing KV, and leave blocks idle at the end of a request.
  constexpr int kWorkerRows = 512;
  constexpr int kMaxSharingBlocks = 8;
  if (takes_float_form(p, device)) return floats::tiling(p, device);
  if (p.is_wide()) {
    // Another layout would take the float form, so the workspace is the same as for that.
    Tiling wide = floats::tiling(p, device);
    wide.blocks = wide.blocks * wide.block_rows / kWideRows;
    wide.block_rows = kWideRows;
    wide.max_blocks_per_worker = kMaxSharingBlocks;
    return wide;
  }
  const Room room(device);
  const Fitted fitted(room, p);
  // The most rows that an SM or CU could hold at once with other lengths or layouts. They size the
  // workspace.
  const Form expanded = form_of(Keys::kExpanded, INT32_MAX, room);
  const int cu_rows = p.has_cache() ? max(room.target.max_rows, 64)
                                    : expanded.rows * Fitted(room, p.format, expanded).blocks;
  return {.block_rows = fitted.form.rows,
          .blocks = fitted.blocks * device.properties().compute_units,
          .max_blocks_per_worker = fitted.form.rows > kMmaSize
                                       ? min(kMaxSharingBlocks, kWorkerRows / fitted.form.rows)
                                       : 1,
          // A second resident block hides much of the first one's prologue and epilogue.
          .work_item_cost = fitted.form.shares_p() && fitted.blocks == 1 ? 3 : 1,
          .partial_bytes = sizeof(PartialRow),
          .scratch_bytes = 0,
          .max_rows = cu_rows / fitted.blocks};
}

void attend(const Launch& launch) {
  const Schedule& s = launch.schedule;
  const Problem& p = launch.problem;
  if (takes_float_form(p, launch.device)) return floats::attend(launch);
  Fitted fitted(Room(launch.device), p);
  fitted.tuning.reads_once = p.has_cache() && !p.queries.sparse() && p.max_rows() <= s.block_rows;
  gpu::launch(launch.device, launch.stream,
              {dim3(s.blocks_per_worker, s.workers), fitted.form.threads(), fitted.smem_bytes()},
              fitted.entry.kernel, Call{p, s, fitted.tuning});
}

void combine_partials(const Launch& launch) {
  (takes_float_form(launch.problem, launch.device) ? floats::combine : combine)(launch);
}

bool needs_repair(const Problem& p, const Device& device) {
  return p.may_read_hidden_keys() && !takes_float_form(p, device);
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
                                  .combine = combine_partials,
                                  .needs_repair = needs_repair}};
}

}  // namespace mla::gpu::hip
