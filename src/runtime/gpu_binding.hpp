// Points the GPU runtime at one device for the length of a call, and then leaves the calling thread
// exactly as it was.
#pragma once

#include "src/runtime/gpu_api.hpp"

namespace mla::gpu {

// On CUDA a call runs in its stream's context, which may be a green context or one from the driver
// API. The default stream's is the thread's current context if that is on this device, and
// otherwise the device's primary one.
//
// HIP has one context for each device, so there a call only selects the device.
class Binding {
 public:
  explicit Binding(int device);

  // Returns what leave() needs to undo it.
  int enter(void* stream) const;
  void leave(int token) const noexcept;

 private:
#if MLA_GPU_CUDA
  bool is_on_device() const;

  CUcontext primary_ = nullptr;
#endif
  int device_;
};

}  // namespace mla::gpu
