// Loading and launching GPU kernels. For files that the GPU compiler builds.
#pragma once

#include "src/runtime/gpu_api.hpp"

namespace mla::gpu {

struct Grid {
  dim3 blocks;
  int threads;
  size_t smem_bytes = 0;
  int cluster = 1;  // consecutive blocks along x; from sm_90 on
};

// A grid of any number of blocks, which HIP limits along one axis. spread_index() numbers
// them, and the last few may be too many.
inline dim3 spread(int blocks) {
  const int rows = (blocks - 1) / (1 << 20) + 1;
  return {static_cast<unsigned>((blocks + rows - 1) / rows), static_cast<unsigned>(rows)};
}

// A kernel's address as the runtimes take it, which still knows its parameters.
template <class... Params>
struct Entry {
  void (*function)(Params...);

  // NOLINTNEXTLINE(google-explicit-constructor): stands in for a pointer
  operator const void*() const { return reinterpret_cast<const void*>(function); }
};

// Loads a kernel now, so that no launch has to. Returns why the device cannot run it, or "".
template <class... Params>
std::string load(const Device& device, void (*kernel)(Params...), size_t smem_bytes = 0) {
  const void* function = Entry<Params...>{kernel};
  MLA_GPU_API(FuncAttributes) attributes{};
  if (const Result result = MLA_GPU_API(FuncGetAttributes)(&attributes, function);
      result != MLA_GPU_API(Success)) {
    return "this build has no code for " + device.properties().architecture + " (" +
           take_error(result) + "); add it to " + kArchitecturesVariable;
  }
#if MLA_GPU_CUDA
  // This covers every CUDA context of the device. cudaFuncSetAttribute would cover only this one.
  decltype(&cuKernelSetAttribute) set_attribute = nullptr;
  find_in_driver("cuKernelSetAttribute", set_attribute);
  cudaKernel_t handle = nullptr;
  check(cudaGetKernel(&handle, function), "finding a kernel");
  if (const CUresult result =
          set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                        static_cast<int>(smem_bytes), handle, device.properties().index);
      result != CUDA_SUCCESS) {
    return "needs " + std::to_string(smem_bytes) + " bytes of shared memory (" +
           take_error(static_cast<Result>(result)) + ")";
  }
#else
  static_cast<void>(smem_bytes);  // HIP needs no opt-in
#endif
  return {};
}

// The same for several structs of `kernel` and `smem_bytes`.
template <class Forms>
std::string load_all(const Device& device, const Forms& forms) {
  for (const auto& form : forms) {
    if (std::string reason = load(device, form.kernel, form.smem_bytes); !reason.empty())
      return reason;
  }
  return {};
}

// The kernel must call wait_for_prior_kernel() before it relies on, or writes, global memory.
template <class... Params>
void launch([[maybe_unused]] const Device& device, void* stream, const Grid& grid,
            void (*kernel)(Params...), const Params&... params) {
#if MLA_GPU_CUDA
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (device.properties().overlaps_launches) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks,     dim3(grid.threads),
                                  grid.smem_bytes, static_cast<Stream>(stream),
                                  attributes,      count};
  check(cudaLaunchKernelEx(&config, kernel, params...), "launching a kernel");
#else
#ifdef __HIPCC__
  const size_t dynamic_bytes = 0;  // see smem_as()
#else
  const size_t dynamic_bytes = grid.smem_bytes;
#endif
  // Not hipLaunchKernelGGL: it reports through hipGetLastError, which the caller's code shares.
  void* arguments[] = {const_cast<Params*>(&params)...};
  check(hipLaunchKernel(Entry<Params...>{kernel}, grid.blocks, dim3(grid.threads), arguments,
                        dynamic_bytes, static_cast<Stream>(stream)),
        "launching a kernel");
#endif
}

}  // namespace mla::gpu
