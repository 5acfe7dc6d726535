// Contexts, statuses and the memory helpers.
#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "src/harness/replay.hpp"

namespace mla::test {
namespace {

void expect_no_context(mla_backend backend, int device, int threads, mla_status status,
                       const char* message) {
  const mla_context_args args{sizeof args, backend, device, threads, nullptr, nullptr};
  mla_context* context = nullptr;
  EXPECT_EQ(mla_context_create(&args, &context), status);
  EXPECT_EQ(context, nullptr);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, message, mla_last_error());
}

mla_build_info build_info() {
  mla_build_info info = MLA_BUILD_INFO_INIT;
  EXPECT_EQ(mla_get_build_info(&info), MLA_OK);
  return info;
}

int count_devices(mla_backend backend) {
  int32_t count = -1;
  EXPECT_EQ(mla_get_device_count(backend, &count), MLA_OK);
  return count;
}

TEST(Context, TheDefaultIsTheGpuIfThereIsOne) {
  const mla_backend gpu = build_info().gpu_backend;
  mla_context* context = nullptr;
  ASSERT_EQ(mla_context_create(nullptr, &context), MLA_OK) << mla_last_error();
  mla_device_info device = MLA_DEVICE_INFO_INIT;
  EXPECT_EQ(mla_get_device_info(context, &device), MLA_OK);
  EXPECT_EQ(device.backend, gpu != 0 && count_devices(gpu) > 0 ? gpu : MLA_BACKEND_CPU);
  EXPECT_GT(device.compute_units, 0);
  mla_context_destroy(context);
  mla_context_destroy(nullptr);
}

TEST(Context, CanBeCreatedDuringACapture) {
  const harness::Client client(MLA_BACKEND_AUTO, 0, 1);
  mla_context* context = nullptr;
  harness::record(client, [&] {
    EXPECT_EQ(mla_context_create(nullptr, &context), MLA_OK) << mla_last_error();
  })();
  EXPECT_NE(context, nullptr);
  mla_context_destroy(context);
}

TEST(Context, AGpuContextNeverFallsBackToTheCpu) {
  for (const mla_backend backend : {MLA_BACKEND_CUDA, MLA_BACKEND_HIP}) {
    const int count = count_devices(backend);
    const char* reason = count > 0 ? "devices here are 0 to" : "device or driver was found";
    expect_no_context(backend, count, 0, MLA_ERROR_NO_DEVICE,
                      backend == build_info().gpu_backend ? reason : "configure with -DMLA_GPU=");
  }
}

TEST(Context, BadArguments) {
  expect_no_context(9, 0, 0, MLA_ERROR_INVALID_ARGUMENT, "backend is 9");
  expect_no_context(MLA_BACKEND_CPU, -1, 0, MLA_ERROR_INVALID_ARGUMENT, "device is -1");
  expect_no_context(MLA_BACKEND_CPU, 1, 0, MLA_ERROR_NO_DEVICE, "device is 1");
  expect_no_context(MLA_BACKEND_CPU, 0, -3, MLA_ERROR_INVALID_ARGUMENT, "cpu_threads is -3");
  EXPECT_EQ(mla_context_create(nullptr, nullptr), MLA_ERROR_INVALID_ARGUMENT);

  const harness::Client client(MLA_BACKEND_CPU, 0, 3);
  EXPECT_EQ(client.device().compute_units, 3);
  mla_kernel_info kernel = MLA_KERNEL_INFO_INIT;
  EXPECT_EQ(mla_get_kernel_info(client.context(), mla_kernel_count(), &kernel),
            MLA_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(mla_get_faults(client.context(), nullptr), MLA_ERROR_INVALID_ARGUMENT);
}

TEST(Context, AShorterResultStructIsNotOverrun) {
  mla_build_info info{};
  info.struct_size = offsetof(mla_build_info, host_compiler);
  ASSERT_EQ(mla_get_build_info(&info), MLA_OK);
  EXPECT_EQ(info.version, std::to_string(MLA_VERSION_MAJOR) + "." +
                              std::to_string(MLA_VERSION_MINOR) + "." +
                              std::to_string(MLA_VERSION_PATCH));
  EXPECT_EQ(info.host_compiler, nullptr);
  EXPECT_EQ(info.struct_size, offsetof(mla_build_info, host_compiler));
}

TEST(Status, EachThreadHasItsOwnMessage) {
  ASSERT_NE(mla_get_build_info(nullptr), MLA_OK);
  std::thread([] {
    EXPECT_STREQ(mla_last_error(), "");
    EXPECT_NE(mla_get_device_count(MLA_BACKEND_CPU, nullptr), MLA_OK);
  }).join();
  EXPECT_STREQ(mla_last_error(), "mla_get_build_info: info is NULL; it is required");
}

TEST(Status, Names) {
  EXPECT_STREQ(mla_status_name(MLA_OK), "MLA_OK");
  EXPECT_STREQ(mla_status_name(MLA_ERROR_NO_DEVICE), "MLA_ERROR_NO_DEVICE");
  EXPECT_STREQ(mla_status_name(-1), "unknown status");
}

TEST(Memory, CopiesInEveryDirection) {
  const harness::Client client(MLA_BACKEND_AUTO);
  const std::string text = "latent";
  const harness::Buffer first(client, text.size());
  const harness::Buffer second(client, text.size());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first.data()) % 256, 0);
  first.write(std::as_bytes(std::span(text)));
  ASSERT_EQ(mla_copy(client.context(), second.data(), first.data(), text.size(), nullptr), MLA_OK);
  std::string back(text.size(), ' ');
  second.read(std::as_writable_bytes(std::span(back)));
  EXPECT_EQ(back, text);
  EXPECT_EQ(mla_copy(client.context(), nullptr, first.data(), 1, nullptr),
            MLA_ERROR_INVALID_ARGUMENT);
}

TEST(Memory, AFailedAllocationIsAStatusAndLeavesTheContextUsable) {
  const harness::Client client(MLA_BACKEND_AUTO);
  void* pointer = nullptr;
  EXPECT_EQ(mla_malloc(client.context(), uint64_t{1} << 60, &pointer), MLA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(pointer, nullptr);
  EXPECT_NE(harness::Buffer(client, 16).data(), nullptr);
  EXPECT_EQ(harness::Buffer(client, 0).data(), nullptr);
}

}  // namespace
}  // namespace mla::test
