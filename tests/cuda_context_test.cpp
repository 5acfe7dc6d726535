// Calls from threads that manage CUDA contexts themselves, through the driver API.
#include <cuda.h>
#include <dlfcn.h>

#include <thread>

#include "src/harness/green_context.hpp"
#include "tests/tester.hpp"

// The driver is not linked, so that the tests also start on a machine with none. The macro's
// argument expands to the function's versioned name.
#define MLA_QUOTE(name) #name
#define MLA_DRIVER(name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), MLA_QUOTE(name)))

namespace mla::test {
namespace {

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_EQ(MLA_DRIVER(cuCtxGetCurrent)(&context), CUDA_SUCCESS);
  return context;
}

// Runs a call for each attention kernel that reads a cache. Each needs its shared memory limit
// raised in whichever CUDA context it runs in.
void attend_with_each_kernel(const harness::Client& client) {
  for (const auto& [kernel, format] : {std::pair<const char*, mla_format>{nullptr, MLA_FORMAT_BF16},
                                       {nullptr, MLA_FORMAT_FP8_656},
                                       {"hip_mma", MLA_FORMAT_BF16}}) {
    RandomCase host({.kv_lens = {8000, 70}, .heads = 128, .format = format});
    const DeviceCase device(client, host, kernel);
    device.plan();
    device.attend();
    device.download_results(host);
    expect_accurate(host, 4);
  }
  EXPECT_EQ(client.take_faults(), 0);
}

class CudaContext : public testing::Test {
 protected:
  void SetUp() override {
    int32_t devices = 0;
    ASSERT_EQ(mla_get_device_count(MLA_BACKEND_CUDA, &devices), MLA_OK);
    if (devices == 0) GTEST_SKIP() << "no GPU";
  }

  // With `own` current, and then from a thread with no context, on a stream of `own`.
  static void expect_calls_run_in(CUcontext own) {
    ASSERT_EQ(MLA_DRIVER(cuCtxPushCurrent)(own), CUDA_SUCCESS);
    {
      const harness::Client client(MLA_BACKEND_CUDA);
      EXPECT_EQ(current_context(), own);
      CUcontext of_stream = nullptr;
      EXPECT_EQ(MLA_DRIVER(cuStreamGetCtx)(static_cast<CUstream>(client.stream()), &of_stream),
                CUDA_SUCCESS);
      EXPECT_EQ(of_stream, own);
      attend_with_each_kernel(client);

      RandomCase host({.kv_lens = {3000}});
      const DeviceCase device(client, host);
      std::jthread([&] {
        device.plan();
        device.attend();
        EXPECT_EQ(current_context(), nullptr);
      }).join();
      device.download_results(host);
      expect_accurate(host);

      device.poison_results();
      harness::check(mla_decode(client.context(), &device.args, nullptr));
      harness::check(mla_synchronize(client.context(), nullptr));
      EXPECT_TRUE(device.buffer(Array::kOut).holds(host.bytes(Array::kOut)));
    }
    CUcontext popped = nullptr;
    EXPECT_EQ(MLA_DRIVER(cuCtxPopCurrent)(&popped), CUDA_SUCCESS);
    EXPECT_EQ(popped, own);
  }
};

TEST_F(CudaContext, AThreadWithNoneIsLeftWithNone) {
  std::jthread([] {
    attend_with_each_kernel(harness::Client(MLA_BACKEND_CUDA));
    EXPECT_EQ(current_context(), nullptr);
  }).join();
}

TEST_F(CudaContext, OneFromTheDriverApiIsUsedAndStaysCurrent) {
  using Create = CUresult (*)(CUcontext*, unsigned, CUdevice);
  const auto create =
      reinterpret_cast<Create>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxCreate_v2"));
  CUcontext own = nullptr;
  ASSERT_EQ(create(&own, 0, 0), CUDA_SUCCESS);
  expect_calls_run_in(own);
  EXPECT_EQ(MLA_DRIVER(cuCtxDestroy)(own), CUDA_SUCCESS);
}

#if CUDA_VERSION >= 12040
TEST_F(CudaContext, AGreenOneIsUsedAndStaysCurrent) {
  const int sms = harness::Client(MLA_BACKEND_CUDA).device().compute_units;
  // With an eighth of the SMs missing, a fused combine finishes in time. With half, it times out.
  for (const int share : {sms - sms / 8, sms / 2}) {
    const auto green = harness::enter_green_context(0, share);
    expect_calls_run_in(static_cast<CUcontext>(green.get()));
  }
}
#endif

}  // namespace
}  // namespace mla::test
