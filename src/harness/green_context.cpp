#include "src/harness/green_context.hpp"

#include <dlfcn.h>

#include <stdexcept>

#if MLA_GPU_CUDA
#include "src/runtime/gpu_api.hpp"
#endif

namespace mla::harness {

#if MLA_GPU_CUDA && CUDA_VERSION >= 12040

namespace {

// The driver is not linked, so that the program also starts on a machine with none.
template <class Function, class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
  if (function == nullptr) throw std::runtime_error(std::string("the driver lacks ") + name);
  gpu::check(function(arguments...), name);
}

}  // namespace

// The first macro expands its argument to the function's versioned name.
#define MLA_CALL_DRIVER(name, ...) MLA_CALL_NAMED(name, __VA_ARGS__)
#define MLA_CALL_NAMED(name, ...) call_driver<decltype(name)>(#name, __VA_ARGS__)

std::shared_ptr<void> enter_green_context(int device, int sms) {
  CUdevResource all{};
  MLA_CALL_DRIVER(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM);
  CUdevResource part{};
  unsigned groups = 1;
  MLA_CALL_DRIVER(cuDevSmResourceSplitByCount, &part, &groups, &all, nullptr, 0, sms);
  CUdevResourceDesc description = nullptr;
  MLA_CALL_DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
  CUgreenCtx green = nullptr;
  MLA_CALL_DRIVER(cuGreenCtxCreate, &green, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  CUcontext context = nullptr;
  MLA_CALL_DRIVER(cuCtxFromGreenCtx, &context, green);
  MLA_CALL_DRIVER(cuCtxPushCurrent, context);
  return {context, [green](void* /*context*/) {
            CUcontext popped = nullptr;
            MLA_CALL_DRIVER(cuCtxPopCurrent, &popped);
            MLA_CALL_DRIVER(cuGreenCtxDestroy, green);
          }};
}

#else

std::shared_ptr<void> enter_green_context(int /*device*/, int /*sms*/) {
  throw std::runtime_error("limiting the SMs needs a build with CUDA 12.4 or later");
}

#endif

}  // namespace mla::harness
