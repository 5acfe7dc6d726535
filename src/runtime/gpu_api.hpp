// The thin layer over HIP or CUDA. Their runtimes differ mostly by prefix, which MLA_GPU_API adds.
#pragma once

#if MLA_GPU_CUDA
#include <cuda.h>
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

#if MLA_GPU_CUDA
// The runtime gives its errors the driver's numbers.
inline void check(CUresult result, const char* action) {
  check(static_cast<Result>(result), action);
}

// Sets `function` to a driver function as CUDA 12.0 declares it. The driver is not linked, so that
// the library loads on machines with none.
template <class Function>
void find_in_driver(const char* name, Function& function) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault), name);
#endif
  if (address == nullptr) throw Error(MLA_ERROR_NO_DEVICE, std::string("the driver lacks ") + name);
  function = reinterpret_cast<Function>(address);
}
#endif

}  // namespace mla::gpu
