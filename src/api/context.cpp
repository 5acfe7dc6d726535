// Entry points for the build, contexts, their fault flags and the kernel table.
#include <climits>

#include "build_info.hpp"
#include "src/api/boundary.hpp"
#include "src/core/kernel_table.hpp"
#include "src/runtime/cpu_device.hpp"

using namespace mla;
using namespace mla::api;

static_assert(MLA_BACKEND_CPU == static_cast<int>(Platform::kCpu) &&
              MLA_BACKEND_CUDA == static_cast<int>(Platform::kCuda) &&
              MLA_BACKEND_HIP == static_cast<int>(Platform::kHip));
static_assert(MLA_FAULT_PAGE_ID == 1 << static_cast<int>(Fault::kPageId) &&
              MLA_FAULT_KV_LENGTH == 1 << static_cast<int>(Fault::kKvLength) &&
              MLA_FAULT_PAGE_OFFSETS == 1 << static_cast<int>(Fault::kPageOffsets) &&
              MLA_FAULT_Q_OFFSETS == 1 << static_cast<int>(Fault::kQOffsets) &&
              MLA_FAULT_PLAN == 1 << static_cast<int>(Fault::kPlan));

namespace {

Platform resolve(mla_backend backend) {
  if (backend < MLA_BACKEND_AUTO || backend > MLA_BACKEND_HIP) {
    reject("backend is {}; it must be MLA_BACKEND_AUTO, _CPU, _CUDA or _HIP", backend);
  }
  if (backend != MLA_BACKEND_AUTO) return static_cast<Platform>(backend);
  const Platform gpu = kGpuPlatform.value_or(Platform::kCpu);
  return count_devices(gpu) > 0 ? gpu : Platform::kCpu;
}

}  // namespace

mla_status mla_get_build_info(mla_build_info* info) {
  return guarded(__func__, [&] {
    write_struct("info", info,
                 {.struct_size = 0,
                  .gpu_backend = kGpuPlatform ? static_cast<mla_backend>(*kGpuPlatform) : 0,
                  .version = build::kVersion,
                  .host_compiler = build::kHostCompiler,
                  .gpu_compiler = build::kGpuCompiler,
                  .architectures = build::kArchitectures});
  });
}

mla_status mla_get_device_count(mla_backend backend, int32_t* count) {
  return guarded(__func__,
                 [&] { *require_pointer("count", count) = count_devices(resolve(backend)); });
}

mla_status mla_context_create(const mla_context_args* args, mla_context** context) {
  return guarded(__func__, [&] {
    require_pointer("context", context);
    const mla_context_args a = args != nullptr ? read_struct("args", args) : mla_context_args{};
    require_range("device", a.device, 0, INT_MAX);
    require_range("cpu_threads", a.cpu_threads, 0, kMaxCpuThreads);
    *context =
        new mla_context(resolve(a.backend), a.device, {a.cpu_threads, a.parallel_for, a.user_data});
  });
}

void mla_context_destroy(mla_context* context) { delete context; }

mla_status mla_get_device_info(mla_context* context, mla_device_info* info) {
  return guarded(__func__, [&] {
    const DeviceProperties& device = open(context).device().properties();
    write_struct("info", info,
                 {.struct_size = 0,
                  .backend = static_cast<mla_backend>(device.platform),
                  .device = device.index,
                  .compute_units = device.compute_units,
                  .memory_bytes = device.memory_bytes,
                  .name = device.name.c_str(),
                  .architecture = device.architecture.c_str()});
  });
}

mla_status mla_get_faults(mla_context* context, uint32_t* faults) {
  return guarded(__func__, [&] {
    const uint32_t* words = open(context).device().faults().words;
    *require_pointer("faults", faults) = 0;
    for (int kind = 0; kind < kFaultKinds; ++kind) {
      *faults |= __atomic_load_n(words + kind, __ATOMIC_RELAXED) << kind;
    }
  });
}

mla_status mla_clear_faults(mla_context* context, uint32_t faults) {
  return guarded(__func__, [&] {
    uint32_t* words = open(context).device().faults().words;
    for (int kind = 0; kind < kFaultKinds; ++kind) {
      if ((faults >> kind & 1U) != 0) __atomic_store_n(words + kind, 0, __ATOMIC_RELAXED);
    }
  });
}

int32_t mla_kernel_count(void) { return static_cast<int32_t>(kernel_table().size()); }

mla_status mla_get_kernel_info(mla_context* context, int32_t index, mla_kernel_info* info) {
  return guarded(__func__, [&] {
    const Kernel& kernel = kernel_table()[require_range("index", index, 0, mla_kernel_count() - 1)];
    const std::string& reason = open(context).unavailable(kernel);
    write_struct("info", info,
                 {.struct_size = 0,
                  .backend = static_cast<mla_backend>(kernel.platform),
                  .name = kernel.name,
                  .description = kernel.description,
                  .unavailable = reason.empty() ? nullptr : reason.c_str(),
                  .serves = static_cast<mla_operator>(kernel.steps.index()),
                  .reserved = 0});
  });
}
