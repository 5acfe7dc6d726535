// A device, and which kernels of the table it can run.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/core/features.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla {

// The GPU platform of this build, if it has one.
inline constexpr std::optional<Platform> kGpuPlatform = MLA_GPU_CUDA  ? Platform::kCuda
                                                        : MLA_GPU_HIP ? Platform::kHip
                                                                      : std::optional<Platform>();

int count_devices(Platform platform);

struct Append;
struct Gather;
struct StateMerge;
struct Prepare;
struct WindowLists;
struct AlignedQueries;

// The operators that have one kernel for each platform, and so no rows in the kernel table.
struct RowKernels {
  void (*append)(const Append&, Device&, void* stream);
  void (*gather)(const Gather&, Device&, void* stream);
  void (*merge)(const StateMerge&, Device&, void* stream);
  void (*prepare)(const Prepare&, Device&, void* stream);
  void (*list_window)(const WindowLists&, Device&, void* stream);
  // The steps before and after attention that only GPUs need. They are null on the CPU.
  void (*align_queries)(const AlignedQueries&, Device&, void* stream) = nullptr;
  void (*repair)(const Problem&, Device&, void* stream) = nullptr;
};

// A context never changes after it is made, so threads can share it.
class Context {
 public:
  Context(Platform platform, int device, CpuThreads cpu_threads);

  Device& device() const { return *device_; }

  RowKernels row_kernels() const;

  // Why a kernel of the table cannot run here, or "".
  const std::string& unavailable(const Kernel& kernel) const;

  // Returns the kernel named by `forced`, or else the operator's first kernel that accepts the call
  // and does not defer. If `declined` is given, each kernel that was passed over adds a line with
  // its reason.
  template <class Call>
  const Kernel& select(const Call& call, const char* forced = nullptr,
                       std::string* declined = nullptr) const {
    const Question question{&Kernel::serves<Call>, &call, features_of(call), declines<Call>,
                            defers<Call>};
    return forced != nullptr ? force(question, forced) : first_to_accept(question, declined);
  }

 private:
  // A call of any operator with its type erased, so that the search of the table is not a template.
  struct Question {
    bool (Kernel::*is_served)() const;
    const void* call;
    Features features;
    const char* (*declines)(const Kernel&, const Question&);
    const char* (*defers)(const Kernel&, const void* call, const Device&);
  };

  template <class Call>
  static const char* declines(const Kernel& kernel, const Question& question) {
    const Steps<Call>& steps = kernel.on<Call>();
    if (const char* reason = reason_for(question.features.first_outside(steps.supports)))
      return reason;
    return steps.limits != nullptr ? steps.limits(*static_cast<const Call*>(question.call))
                                   : nullptr;
  }

  template <class Call>
  static const char* defers(const Kernel& kernel, const void* call, const Device& device) {
    if constexpr (std::is_same_v<Call, Problem>) {
      if (kernel.on().defers != nullptr)
        return kernel.on().defers(*static_cast<const Problem*>(call), device);
    }
    return nullptr;
  }

  const Kernel& first_to_accept(const Question& question, std::string* declined) const;
  const Kernel& force(const Question& question, const char* name) const;
  const char* refusal(const Kernel& kernel, const Question& question) const;

  std::unique_ptr<Device> device_;
  std::vector<std::string> unavailable_;
};

}  // namespace mla
