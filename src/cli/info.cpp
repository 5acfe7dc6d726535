// mla info
#include "src/cli/commands.hpp"
#include "src/cli/options.hpp"
#include "src/cli/text.hpp"

namespace mla::cli {
namespace {

void print_kernels(const std::vector<mla_kernel_info>& kernels, mla_backend backend,
                   bool no_device) {
  for (const mla_kernel_info& kernel : kernels) {
    if (kernel.backend != backend) continue;
    const char* reason = no_device ? "no usable device" : kernel.unavailable;
    fmt::print("  {:<18}{}{}\n", kernel.name, kernel.description,
               reason == nullptr ? "" : fmt::format(" [unavailable: {}]", reason));
  }
}

void print_device(const harness::Client& client) {
  const mla_device_info& device = client.device();
  fmt::print("\n{}, {:.1f} GiB\n", describe(device),
             static_cast<double>(device.memory_bytes) / (1 << 30));
  print_kernels(client.kernels(), device.backend, false);
}

}  // namespace

bool run_info(Arguments arguments) {
  const Options options(arguments, {});
  options.forbid_words();
  mla_build_info build = MLA_BUILD_INFO_INIT;
  harness::check(mla_get_build_info(&build));
  fmt::print("libmla {}\nhost compiler  {}\n", build.version, build.host_compiler);
  if (build.gpu_backend == 0) {
    fmt::print("GPU platform   none; the cuda and hip presets build one\n");
  } else {
    fmt::print("GPU platform   {}\nGPU compiler   {}\narchitectures  {}\n",
               backend_name(build.gpu_backend), build.gpu_compiler, build.architectures);
  }
  if (options.has("device")) {
    print_device(*options.open_device());
    return true;
  }

  const harness::Client cpu(MLA_BACKEND_CPU, 0, options.number("threads", 0, INT_MAX));
  if (build.gpu_backend != 0) {
    int32_t count = 0;
    harness::check(mla_get_device_count(build.gpu_backend, &count));
    // With none, opening the first gives the reason.
    for (int index = 0; index < std::max(count, 1); ++index) {
      try {
        print_device(harness::Client(build.gpu_backend, index));
      } catch (const std::runtime_error& error) {
        fmt::print("\n{}:{} is not usable: {}\n", backend_name(build.gpu_backend), index,
                   error.what());
        print_kernels(cpu.kernels(), build.gpu_backend, true);
      }
    }
  }
  print_device(cpu);
  return true;
}

}  // namespace mla::cli
