// The HIP runtime over the wave simulator: small devices on which work runs as it is queued.
#include <hip/hip_runtime.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

struct SimGraph {
  std::vector<std::function<void()>> launches;
};

struct SimStream {
  int device;
  std::unique_ptr<SimGraph> capture;
};

struct SimEvent {
  std::chrono::steady_clock::time_point time;
};

namespace {

// The second has enough CUs for several chiplets, and the third gives a block long runs of keys.
// The last is of a kind that the build lacks.
constexpr std::array kComputeUnits{12, 80, 1, 12};
constexpr int kDevices = kComputeUnits.size();
constexpr int kForeignDevice = kDevices - 1;
constexpr size_t kMemoryBytes = size_t{8} << 30;
constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kMaxGridRows = 65535;

thread_local int current_device = 0;

// While any stream captures, nothing may allocate, copy or wait.
std::atomic<int> captures = 0;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

hipError_t unless_capturing() {
  return captures > 0 && capture_mode == hipStreamCaptureModeGlobal
             ? hipErrorStreamCaptureUnsupported
             : hipSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

hipError_t hipGetLastError() { return hipSuccess; }

const char* hipGetErrorString(hipError_t error) {
  return std::array{"no error",
                    "out of memory",
                    "invalid device",
                    "invalid launch configuration",
                    "not permitted while a stream is capturing",
                    "no kernel image is available for execution on the device"}
      .at(error);
}

hipError_t hipGetDeviceCount(int* count) {
  const char* visible = std::getenv("HIP_VISIBLE_DEVICES");
  *count = visible != nullptr && std::strcmp(visible, "-1") == 0 ? 0 : kDevices;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  const mla::sim::Target& target = mla::sim::target();
  *properties = {"Wave simulator", device == kForeignDevice ? "gfx938:xnack-" : target.name,
                 kComputeUnits.at(device), target.lanes, kMemoryBytes};
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  if (device < 0 || device >= kDevices) return hipErrorInvalidDevice;
  current_device = device;
  return hipSuccess;
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return hipSuccess;
}

hipError_t hipMalloc(void** pointer, size_t bytes) {
  if (const hipError_t error = unless_capturing()) return error;
  if (bytes > kMemoryBytes || posix_memalign(pointer, 256, bytes) != 0)
    return hipErrorMemoryAllocation;
  return hipSuccess;
}

hipError_t hipFree(void* pointer) {
  std::free(pointer);
  return unless_capturing();
}

hipError_t hipHostMalloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return hipMalloc(pointer, bytes);
}

hipError_t hipHostFree(void* pointer) { return hipFree(pointer); }

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int /*kind*/,
                          hipStream_t /*stream*/) {
  std::memcpy(to, from, bytes);
  return unless_capturing();
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned /*flags*/) {
  *stream = new SimStream{current_device, nullptr};
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  delete stream;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t /*stream*/) { return unless_capturing(); }

hipError_t hipEventCreate(hipEvent_t* event) {
  *event = new SimEvent;
  return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  delete event;
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t /*stream*/) {
  event->time = std::chrono::steady_clock::now();
  return hipSuccess;
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  *milliseconds = std::chrono::duration<float, std::milli>(stop->time - start->time).count();
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, int /*mode*/) {
  stream->capture = std::make_unique<SimGraph>();
  ++captures;
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  *graph = stream->capture.release();
  --captures;
  return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* exec, hipGraph_t graph,
                                        unsigned /*flags*/) {
  *exec = new SimGraph(*graph);
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t exec, hipStream_t /*stream*/) {
  for (const auto& launch : exec->launches) launch();
  return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  delete graph;
  return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t exec) { return hipGraphDestroy(exec); }

hipError_t hipFuncGetAttributes(hipFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return current_device == kForeignDevice ? hipErrorNoBinaryForGpu : hipSuccess;
}

hipError_t simLaunch(std::function<void()> kernel, dim3 grid, dim3 block, size_t lds_bytes,
                     hipStream_t stream) {
  if (stream != nullptr && stream->device != current_device) return hipErrorInvalidDevice;
  if (grid.x == 0 || grid.y == 0 || grid.y > kMaxGridRows || block.x > kMaxThreads ||
      block.y != 1 || block.x % mla::sim::target().lanes != 0 ||
      lds_bytes > mla::sim::target().lds_bytes) {
    return hipErrorInvalidConfiguration;
  }
  const auto launch = [kernel = std::move(kernel), grid, block, lds_bytes] {
    mla::sim::run_grid(kernel, grid, static_cast<int>(block.x), lds_bytes);
  };
  if (stream != nullptr && stream->capture) {
    stream->capture->launches.emplace_back(launch);
  } else {
    launch();
  }
  return hipSuccess;
}

// NOLINTEND(readability-identifier-naming)
