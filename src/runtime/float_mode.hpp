// The floating-point mode that the library's host code runs in, whatever its caller's is.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace mla {

// x86 processors take a slow path for subnormal numbers, so arithmetic kernels flush them to zero.
// Code that must match the reference to the bit keeps them.
enum class Subnormals { kKeep, kFlush };

// For a scope, the thread rounds to nearest even and traps on nothing. Afterwards its mode and its
// exception flags are as they were.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef __x86_64__
  explicit FloatMode(Subnormals subnormals) : saved_(_mm_getcsr()) {
    constexpr unsigned kDenormalsAreZero = 0x40;
    _mm_setcsr(_MM_MASK_MASK |
               (subnormals == Subnormals::kFlush ? _MM_FLUSH_ZERO_ON | kDenormalsAreZero : 0));
  }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  explicit FloatMode(Subnormals /*subnormals*/) {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace mla
