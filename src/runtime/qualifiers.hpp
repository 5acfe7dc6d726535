// Function qualifiers and pragmas that let one header compile for the host, CUDA and HIP.
#pragma once

#if defined(__CUDACC__) || defined(__HIPCC__)
#define MLA_INLINE __host__ __device__ inline __attribute__((always_inline))
#define MLA_DEVICE __device__ inline __attribute__((always_inline))
#define MLA_DEVICE_DATA __device__
#else
#define MLA_INLINE inline __attribute__((always_inline))
#define MLA_DEVICE inline
#define MLA_DEVICE_DATA
#endif

#define MLA_INLINE_LAMBDA __attribute__((always_inline))

// nvcc hands its host pass to a compiler that may not know these.
#if defined(__CUDA_ARCH__) || defined(__HIPCC__)
#define MLA_UNROLL _Pragma("unroll")
#define MLA_UNROLL_TWICE _Pragma("unroll 2")
#define MLA_NO_UNROLL _Pragma("unroll 1")
#else
#define MLA_UNROLL
#define MLA_UNROLL_TWICE
#define MLA_NO_UNROLL
#endif

// Lets a kernel index into its parameter without copying it first.
#ifdef __CUDACC__
#define MLA_GRID_CONSTANT __grid_constant__
#else
#define MLA_GRID_CONSTANT
#endif
