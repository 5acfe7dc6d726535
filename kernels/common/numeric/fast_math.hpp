// The approximate exp2, log2 and reciprocal instructions of GPUs, with exact host versions.
#pragma once

#include <cmath>

#include "kernels/common/numeric/math.hpp"

namespace mla {

MLA_INLINE float fast_exp2(float x) {
#if defined(__CUDA_ARCH__)
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
#elif defined(__HIP_DEVICE_COMPILE__) && __clang_major__ >= 18
  return __builtin_amdgcn_exp2f(x);
#else
  return exp2f(x);
#endif
}

// fast_log2 and fast_reciprocal flush subnormals. That is harmless for the sum of a softmax, which
// is far larger.
MLA_INLINE float fast_log2(float x) {
#ifdef __CUDA_ARCH__
  return __log2f(x);
#else
  return log2f(x);
#endif
}

MLA_INLINE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
#else
  return 1.0F / x;
#endif
}

}  // namespace mla
