// The thin layer over HIP or CUDA. Their runtimes differ mostly by prefix, which MLA_GPU_API adds.
#pragma once

#if MLA_GPU_CUDA
#include <cuda_runtime.h>
#define MLA_GPU_API(name) cuda##name
#else
#include <hip/hip_runtime.h>
#define MLA_GPU_API(name) hip##name
#endif

#include <string>

#include "src/runtime/device.hpp"
#include "src/runtime/error.hpp"

namespace mla::gpu {

using Result = MLA_GPU_API(Error_t);
using Stream = MLA_GPU_API(Stream_t);

#if MLA_GPU_CUDA
inline constexpr Platform kPlatform = Platform::kCuda;
inline constexpr const char* kArchitecturesVariable = "CMAKE_CUDA_ARCHITECTURES";
#else
inline constexpr Platform kPlatform = Platform::kHip;
inline constexpr const char* kArchitecturesVariable = "CMAKE_HIP_ARCHITECTURES";
#endif

// The runtime's words for a failure. It is then forgotten, so that no later call reports it.
inline std::string take_error(Result result) {
  static_cast<void>(MLA_GPU_API(GetLastError)());
  return MLA_GPU_API(GetErrorString)(result);
}

inline void check(Result result, const char* action) {
  if (result == MLA_GPU_API(Success)) return;
  const bool no_memory = result == MLA_GPU_API(ErrorMemoryAllocation);
  throw Error(no_memory ? MLA_ERROR_OUT_OF_MEMORY : MLA_ERROR_DEVICE,
              std::string(action) + " failed: " + take_error(result));
}

}  // namespace mla::gpu
