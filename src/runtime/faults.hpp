// How kernels report bad device data.
#pragma once

#include <cstdint>

#include "src/runtime/qualifiers.hpp"

namespace mla {

// Fault n is bit n of the public mask.
enum class Fault : int {
  kPageId,
  kKvLength,
  kPageOffsets,
  kQOffsets,
  kPlan,
  kSlot,
  kPosition,
  kKvStart,
  kExtent,
  kPrefix,
  kState
};
inline constexpr int kFaultKinds = 11;

// One word per kind, in host memory that the device can write. A plain store then raises a flag,
// with no atomic across the bus, and the host polls without synchronizing.
struct FaultFlags {
  uint32_t* words = nullptr;

  MLA_INLINE void raise(Fault fault) const {
#ifdef __CUDA_ARCH__
    *static_cast<volatile uint32_t*>(words + static_cast<int>(fault)) = 1;
#else
    __atomic_store_n(words + static_cast<int>(fault), 1, __ATOMIC_RELAXED);
#endif
  }
};

}  // namespace mla
