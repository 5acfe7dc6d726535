#include "src/runtime/gpu_device.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "src/runtime/gpu_binding.hpp"

namespace mla {
namespace {

using gpu::check;

#if MLA_GPU_CUDA

using Properties = cudaDeviceProp;
constexpr const char* kPlatformName = "CUDA";

std::string architecture(const Properties& device) {
  return fmt::format("sm_{}{}", device.major, device.minor);
}

gpu::Result allocate_mapped(void** host, size_t bytes) {
  return cudaHostAlloc(host, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
}

gpu::Result free_mapped(void* host) { return cudaFreeHost(host); }

#else

using Properties = hipDeviceProp_t;
constexpr const char* kPlatformName = "HIP";

// Without features such as ":xnack-".
std::string architecture(const Properties& device) {
  const std::string name = device.gcnArchName;
  return name.substr(0, name.find(':'));
}

gpu::Result allocate_mapped(void** host, size_t bytes) {
  return hipHostMalloc(host, bytes,
                       hipHostMallocMapped | hipHostMallocPortable | hipHostMallocCoherent);
}

gpu::Result free_mapped(void* host) { return hipHostFree(host); }

#endif

gpu::Stream as_stream(void* stream) { return static_cast<gpu::Stream>(stream); }

// Lets this thread allocate while a stream is being captured.
class OutsideCapture {
 public:
  OutsideCapture() { exchange(); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { exchange(); }

 private:
  void exchange() { static_cast<void>(MLA_GPU_API(ThreadExchangeStreamCaptureMode)(&mode_)); }

  MLA_GPU_API(StreamCaptureMode) mode_ = MLA_GPU_API(StreamCaptureModeRelaxed);
};

class GpuDevice final : public Device {
 public:
  GpuDevice(int index, bool (*overlaps_launches)()) : binding_(index) {
    Properties device{};
    check(MLA_GPU_API(GetDeviceProperties)(&device, index), "reading the device's properties");
    properties_.platform = gpu::kPlatform;
    properties_.index = index;
    properties_.compute_units = device.multiProcessorCount;
    properties_.wave_lanes = device.warpSize;
#if MLA_GPU_CUDA
    properties_.block_smem_bytes = device.sharedMemPerBlockOptin;
#endif
    properties_.memory_bytes = device.totalGlobalMem;
    properties_.name = device.name;
    properties_.architecture = architecture(device);

    const DeviceScope scope(*this, nullptr);
    const OutsideCapture outside;
    properties_.overlaps_launches = overlaps_launches();
    // With unified addressing, the device reaches mapped memory by the host's pointer.
    void* words = nullptr;
    check(allocate_mapped(&words, kFaultKinds * sizeof(uint32_t)), "allocating the fault flags");
    faults_.words = static_cast<uint32_t*>(words);
    std::fill_n(faults_.words, kFaultKinds, 0);
  }

  // A forked child has neither the flags nor a GPU runtime that works.
  ~GpuDevice() override {
    if (is_inherited()) return;
    try {
      const DeviceScope scope(*this, nullptr);
      static_cast<void>(free_mapped(faults_.words));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the runtime has shut down
    }
  }

  int enter(void* stream) override { return binding_.enter(stream); }
  void leave(int token) noexcept override { binding_.leave(token); }

  void* allocate(size_t bytes) override {
    void* pointer = nullptr;
    check(MLA_GPU_API(Malloc)(&pointer, bytes), fmt::format("allocating {} bytes", bytes).c_str());
    return pointer;
  }

  void release(void* pointer) override { check(MLA_GPU_API(Free)(pointer), "freeing memory"); }

  void copy(void* destination, const void* source, size_t bytes, void* stream) override {
    check(MLA_GPU_API(MemcpyAsync)(destination, source, bytes, MLA_GPU_API(MemcpyDefault),
                                   as_stream(stream)),
          "copying");
    synchronize(stream);
  }

  void* create_stream() override {
    gpu::Stream stream = nullptr;
    check(MLA_GPU_API(StreamCreateWithFlags)(&stream, MLA_GPU_API(StreamNonBlocking)),
          "creating a stream");
    return stream;
  }

  void destroy_stream(void* stream) override {
    check(MLA_GPU_API(StreamDestroy)(as_stream(stream)), "destroying a stream");
  }

  void synchronize(void* stream) override {
    check(MLA_GPU_API(StreamSynchronize)(as_stream(stream)), "waiting for the stream");
  }

 private:
  gpu::Binding binding_;
};

// Leaves the reason in `why_none` if the runtime cannot count.
int count_gpus(std::string& why_none) {
  int count = 0;
  const gpu::Result result = MLA_GPU_API(GetDeviceCount)(&count);
  if (result == MLA_GPU_API(Success)) return count;
  why_none = gpu::take_error(result);
  return 0;
}

}  // namespace

int count_gpus() {
  std::string unused;
  return count_gpus(unused);
}

std::unique_ptr<Device> open_gpu(int index, bool (*overlaps_launches)()) {
  std::string why_none = "the runtime lists none";
  const int count = count_gpus(why_none);
  if (count == 0) {
    throw Error(MLA_ERROR_NO_DEVICE,
                fmt::format("no {} device or driver was found ({})", kPlatformName, why_none));
  }
  if (index >= count) {
    throw Error(MLA_ERROR_NO_DEVICE, fmt::format("device is {}; the {} devices here are 0 to {}",
                                                 index, kPlatformName, count - 1));
  }
  return std::make_unique<GpuDevice>(index, overlaps_launches);
}

}  // namespace mla
