#include "src/runtime/gpu_binding.hpp"

#if MLA_GPU_CUDA
#include <cudaTypedefs.h>
#else
#include <sched.h>
#endif

namespace mla::gpu {

#if MLA_GPU_CUDA

// cudaSetDevice would replace the thread's context by a primary one, and create that if need be. So
// this uses the driver's context stack, and the runtime then works in whichever context is on top.
namespace {

struct Driver {
  PFN_cuDevicePrimaryCtxRetain_v7000 retain_primary{};
  PFN_cuStreamGetCtx_v9020 context_of{};
  PFN_cuCtxGetCurrent_v4000 get_current{};
  PFN_cuCtxGetDevice_v2000 get_device{};
  PFN_cuCtxPushCurrent_v4000 push{};
  PFN_cuCtxPopCurrent_v4000 pop{};

  Driver() {
    find_in_driver("cuDevicePrimaryCtxRetain", retain_primary);
    find_in_driver("cuStreamGetCtx", context_of);
    find_in_driver("cuCtxGetCurrent", get_current);
    find_in_driver("cuCtxGetDevice", get_device);
    find_in_driver("cuCtxPushCurrent", push);
    find_in_driver("cuCtxPopCurrent", pop);
  }
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

// Like the runtime, this keeps the primary context until the process ends.
Binding::Binding(int device) : device_(device) {
  check(driver().retain_primary(&primary_, device), "opening the device");
}

// Of the thread's current context.
bool Binding::is_on_device() const {
  CUdevice device = 0;
  return driver().get_device(&device) == CUDA_SUCCESS && device == device_;
}

// Returns the number of contexts that it pushed.
int Binding::enter(void* stream) const {
  CUcontext current = nullptr;
  check(driver().get_current(&current), "reading the current context");
  const bool is_default =
      stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  CUcontext wanted = primary_;
  if (!is_default) {
    check(driver().context_of(static_cast<CUstream>(stream), &wanted),
          "finding the stream's context");
  } else if (current != nullptr && is_on_device()) {
    wanted = current;
  }
  const int pushed = wanted != current ? 1 : 0;
  if (pushed != 0) check(driver().push(wanted), "entering the stream's context");
  if (is_default || wanted == primary_ || is_on_device()) return pushed;
  leave(pushed);
  throw Error(MLA_ERROR_INVALID_ARGUMENT,
              "stream is of another device; it must be of device " + std::to_string(device_));
}

// NOLINTNEXTLINE(bugprone-exception-escape): driver() throws only at first, and enter() called it.
void Binding::leave(int token) const noexcept {
  CUcontext popped = nullptr;
  if (token != 0) driver().pop(&popped);
}

#else

namespace {

// hipSetDevice may also pin the thread to the cores that are nearest the device.
Result select_device(int device) {
  cpu_set_t cores;
  const bool has_cores = sched_getaffinity(0, sizeof cores, &cores) == 0;
  const Result result = hipSetDevice(device);
  if (has_cores) sched_setaffinity(0, sizeof cores, &cores);
  return result;
}

}  // namespace

Binding::Binding(int device) : device_(device) {}

// Returns the device that was current.
int Binding::enter(void* /*stream*/) const {
  int previous = 0;
  check(hipGetDevice(&previous), "reading the current device");
  if (previous != device_) check(select_device(device_), "selecting the device");
  return previous;
}

void Binding::leave(int token) const noexcept {
  if (token != device_) static_cast<void>(select_device(token));
}

#endif

}  // namespace mla::gpu
