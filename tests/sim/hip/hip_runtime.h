// Stands in for ROCm's header, so that the host compiler builds kernels/hip and the runtime layer
// unchanged. It declares only what they use; the names are HIP's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <tuple>

#include "tests/sim/instructions.hpp"
#include "tests/sim/lds.hpp"

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

// ---- The kernel language

#define __global__
#define __launch_bounds__(...)
// NOLINTNEXTLINE(bugprone-macro-parentheses): the first argument is a type
#define HIP_DYNAMIC_SHARED(type, name) type* const name = static_cast<type*>(mla::sim::lds());
#define threadIdx (mla::sim::place().thread)
#define blockIdx (mla::sim::place().block)
#define gridDim (mla::sim::place().grid)

using dim3 = mla::sim::Dim3;

// Only the sizes of these matter here.
#ifndef __FLT16_MAX__
using _Float16 = short;
#endif
#define __bf16 short

inline void __syncthreads() { mla::sim::barrier(false); }
inline int __syncthreads_count(bool condition) { return mla::sim::barrier(condition); }
inline int atomicAdd(int* word, int amount) { return mla::sim::add_in_lds(word, amount); }

// On global memory. A grid's threads take turns on one host thread, so plain accesses are atomic.
// NOLINTNEXTLINE(google-runtime-int): HIP's type
inline void atomicAdd(unsigned long long* word, unsigned long long amount) { *word += amount; }
inline void atomicMax(unsigned* word, unsigned value) { *word = *word < value ? value : *word; }

#define __builtin_amdgcn_readfirstlane mla::sim::read_first_lane
#define __builtin_amdgcn_ds_bpermute mla::sim::backward_permute
#define __builtin_amdgcn_ballot_w64 mla::sim::ballot
#define __builtin_amdgcn_permlanex16 mla::sim::permute_across_rows
#define __builtin_amdgcn_perm mla::sim::permute_bytes
#define __builtin_amdgcn_cvt_pk_f32_fp8 mla::sim::convert_fp8_pair
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(...) \
  mla::sim::convert_scaled_fp8_pair(MLA_FORMAT_BF16, __VA_ARGS__)
#define __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(...) \
  mla::sim::convert_scaled_fp8_pair(MLA_FORMAT_FP16, __VA_ARGS__)

// `c` must be the variable that takes the result.
#define MLA_SIM_MATRIX(instruction, format, a, b, c, ...) \
  mla::sim::multiply_into<mla::sim::Matrix::instruction, MLA_FORMAT_##format>(c, a, b)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) MLA_SIM_MATRIX(kMfma16, BF16, __VA_ARGS__, 0)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) MLA_SIM_MATRIX(kMfma16, FP16, __VA_ARGS__, 0)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(...) MLA_SIM_MATRIX(kMfma32, BF16, __VA_ARGS__, 0)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(...) MLA_SIM_MATRIX(kMfma32, FP16, __VA_ARGS__, 0)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) \
  MLA_SIM_MATRIX(kWmmaOfRdna3, BF16, __VA_ARGS__, 0)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) \
  MLA_SIM_MATRIX(kWmmaOfRdna3, FP16, __VA_ARGS__, 0)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(...) \
  MLA_SIM_MATRIX(kWmmaOfRdna4, BF16, __VA_ARGS__, 0)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) \
  MLA_SIM_MATRIX(kWmmaOfRdna4, FP16, __VA_ARGS__, 0)

// ---- The runtime

enum hipError_t : uint8_t {
  hipSuccess,
  hipErrorMemoryAllocation,
  hipErrorInvalidDevice,
  hipErrorInvalidConfiguration,
  hipErrorStreamCaptureUnsupported,
  hipErrorNoBinaryForGpu
};

enum hipStreamCaptureMode : uint8_t { hipStreamCaptureModeGlobal, hipStreamCaptureModeRelaxed };

enum : uint8_t {
  hipMemcpyDefault,
  hipStreamNonBlocking,
  hipHostMallocMapped,
  hipHostMallocPortable,
  hipHostMallocCoherent
};

using hipStream_t = struct SimStream*;
using hipEvent_t = struct SimEvent*;
using hipGraph_t = struct SimGraph*;
using hipGraphExec_t = hipGraph_t;

struct hipDeviceProp_t {
  const char* name;
  const char* gcnArchName;
  int multiProcessorCount;
  int warpSize;
  size_t totalGlobalMem;
};

struct hipFuncAttributes {};

#pragma GCC visibility push(default)

hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t error);

hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device);
hipError_t hipGetDevice(int* device);
hipError_t hipSetDevice(int device);

hipError_t hipMemGetInfo(size_t* free, size_t* total);
hipError_t hipMalloc(void** pointer, size_t bytes);
hipError_t hipFree(void* pointer);
hipError_t hipHostMalloc(void** pointer, size_t bytes, unsigned flags);
hipError_t hipHostFree(void* pointer);
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, hipStream_t stream);

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);

hipError_t hipEventCreate(hipEvent_t* event);
hipError_t hipEventDestroy(hipEvent_t event);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop);

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode);
hipError_t hipStreamBeginCapture(hipStream_t stream, int mode);
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph);
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* exec, hipGraph_t graph, unsigned flags);
hipError_t hipGraphLaunch(hipGraphExec_t exec, hipStream_t stream);
hipError_t hipGraphDestroy(hipGraph_t graph);
hipError_t hipGraphExecDestroy(hipGraphExec_t exec);

hipError_t hipFuncGetAttributes(hipFuncAttributes* attributes, const void* kernel);
hipError_t simLaunch(std::function<void()> kernel, dim3 grid, dim3 block, size_t lds_bytes,
                     hipStream_t stream);

#pragma GCC visibility pop

// Takes gpu::Entry where HIP takes an address, since a call needs the parameters' types.
template <template <class...> class Entry, class... Params>
hipError_t hipLaunchKernel(Entry<Params...> entry, dim3 grid, dim3 block, void** arguments,
                           size_t lds_bytes, hipStream_t stream) {
  std::tuple<Params...> copies;
  std::apply([&](Params&... copy) { ((copy = *static_cast<const Params*>(*arguments++)), ...); },
             copies);
  return simLaunch([entry, copies] { std::apply(entry.function, copies); }, grid, block, lds_bytes,
                   stream);
}

// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
