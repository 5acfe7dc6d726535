#include "src/core/context.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "kernels/gpu/kernels.hpp"
#include "kernels/hip/repair.hpp"
#include "kernels/ops/align/aligned_queries.hpp"
#include "kernels/ops/cache/cache.hpp"
#include "kernels/ops/merge/merge.hpp"
#include "kernels/ops/prepare/prepare.hpp"
#include "kernels/ops/window/window.hpp"
#include "src/core/kernel_table.hpp"
#include "src/runtime/error.hpp"
#include "src/runtime/gpu_device.hpp"

namespace mla {
namespace {

const char* platform_name(Platform platform) {
  if (platform == Platform::kCpu) return "cpu";
  return platform == Platform::kCuda ? "cuda" : "hip";
}

std::unique_ptr<Device> open_device(Platform platform, int index, CpuThreads cpu_threads) {
#if MLA_GPU_CUDA || MLA_GPU_HIP
  if (platform == kGpuPlatform) return open_gpu(index, gpu::waits_for_prior_kernel);
#endif
  if (platform != Platform::kCpu) {
    throw Error(MLA_ERROR_NO_DEVICE,
                fmt::format("backend is {0}, which this build lacks; configure with -DMLA_GPU={0}",
                            platform_name(platform)));
  }
  if (index != 0) {
    throw Error(MLA_ERROR_NO_DEVICE, fmt::format("device is {}; the CPU is device 0", index));
  }
  return open_cpu(cpu_threads);
}

}  // namespace

int count_devices(Platform platform) {
#if MLA_GPU_CUDA || MLA_GPU_HIP
  if (platform == kGpuPlatform) return count_gpus();
#endif
  return platform == Platform::kCpu ? 1 : 0;
}

Context::Context(Platform platform, int device, CpuThreads cpu_threads)
    : device_(open_device(platform, device, cpu_threads)) {
  const DeviceScope scope(*device_, nullptr);
  // Why the platform's last attention kernel, its most general, cannot run.
  std::string last_reason;
  for (const Kernel& kernel : kernel_table()) {
    const bool is_own = kernel.platform == platform;
    unavailable_.push_back(is_own
                               ? kernel.load(*device_)
                               : fmt::format("needs a {} context", platform_name(kernel.platform)));
    if (is_own && kernel.serves<Problem>()) last_reason = unavailable_.back();
  }
#if MLA_GPU_CUDA || MLA_GPU_HIP
  for (const auto load : {gpu::load_cache_operators, gpu::load_states, gpu::load_prepare,
                          gpu::load_window, gpu::load_aligned_queries, gpu::hip::load_repair}) {
    if (platform == kGpuPlatform && last_reason.empty()) last_reason = load(*device_);
  }
#endif
  if (!last_reason.empty()) {
    throw Error(MLA_ERROR_NO_DEVICE, fmt::format("device {} ({}) cannot be used: {}", device,
                                                 device_->properties().name, last_reason));
  }
}

RowKernels Context::row_kernels() const {
#if MLA_GPU_CUDA || MLA_GPU_HIP
  if (device_->properties().platform == kGpuPlatform)
    return {gpu::append,      gpu::gather,        gpu::merge_states, gpu::prepare,
            gpu::list_window, gpu::align_queries, gpu::hip::repair};
#endif
  return {cpu::append, cpu::gather, cpu::merge_states, cpu::prepare, cpu::list_window};
}

const std::string& Context::unavailable(const Kernel& kernel) const {
  return unavailable_[&kernel - kernel_table().data()];
}

const char* Context::refusal(const Kernel& kernel, const Question& question) const {
  const std::string& reason = unavailable(kernel);
  return reason.empty() ? question.declines(kernel, question) : reason.c_str();
}

const Kernel& Context::first_to_accept(const Question& question, std::string* declined) const {
  const char* reason = "this build has none";
  for (const Kernel& kernel : kernel_table()) {
    if (kernel.platform != device_->properties().platform || !(kernel.*question.is_served)())
      continue;
    reason = refusal(kernel, question);
    if (reason == nullptr) reason = question.defers(kernel, question.call, *device_);
    if (reason == nullptr) return kernel;
    if (declined != nullptr) *declined += fmt::format("{}: {}\n", kernel.name, reason);
  }
  throw Error(MLA_ERROR_UNSUPPORTED, fmt::format("no kernel accepts the call: {}", reason));
}

const Kernel& Context::force(const Question& question, const char* name) const {
  auto kernels = kernel_table() | std::views::filter(question.is_served);
  const auto found = std::ranges::find_if(
      kernels, [&](const Kernel& kernel) { return std::strcmp(kernel.name, name) == 0; });
  if (found == kernels.end()) {
    std::string names;
    for (const Kernel& kernel : kernels)
      names += fmt::format("{}{}", names.empty() ? "" : ", ", kernel.name);
    throw Error(MLA_ERROR_INVALID_ARGUMENT,
                fmt::format("kernel is \"{:.64}\"; it must be NULL or one of {}", name, names));
  }
  if (const char* reason = refusal(*found, question)) {
    throw Error(MLA_ERROR_UNSUPPORTED,
                fmt::format("kernel is \"{}\", which declines: {}", name, reason));
  }
  return *found;
}

}  // namespace mla
