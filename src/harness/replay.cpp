#include "src/harness/replay.hpp"

#include <chrono>
#include <cstring>

#if MLA_GPU_CUDA || MLA_GPU_HIP
#include "src/runtime/gpu_api.hpp"
#endif

namespace mla::harness {
namespace {

#if MLA_GPU_CUDA || MLA_GPU_HIP

// A shared owner of a runtime handle, which `create` fills in.
template <class Handle, class Create>
auto own(gpu::Result (*destroy)(Handle), const char* action, Create create) {
  Handle handle = nullptr;
  gpu::check(create(&handle), action);
  return std::shared_ptr<std::remove_pointer_t<Handle>>(
      handle, [destroy](Handle owned) { static_cast<void>(destroy(owned)); });
}

// Capture is global, the strictest mode: it fails if a call allocates or synchronizes.
Replay record_graph(const Client& client, const std::function<void()>& calls) {
  auto* const stream = static_cast<gpu::Stream>(client.stream());
  // Selecting the device again would replace a green context by the device's primary one.
  int current = 0;
  gpu::check(MLA_GPU_API(GetDevice)(&current), "reading the current device");
  if (current != client.device().device)
    gpu::check(MLA_GPU_API(SetDevice)(client.device().device), "selecting the device");
  gpu::check(MLA_GPU_API(StreamBeginCapture)(stream, MLA_GPU_API(StreamCaptureModeGlobal)),
             "starting a capture");
  const auto end_capture = [&] {
    return own(MLA_GPU_API(GraphDestroy), "capturing a graph",
               [&](auto* graph) { return MLA_GPU_API(StreamEndCapture)(stream, graph); });
  };
  try {
    calls();
  } catch (...) {
    end_capture();
    throw;
  }
  const auto graph = end_capture();
  const auto ready = own(MLA_GPU_API(GraphExecDestroy), "instantiating a graph", [&](auto* exec) {
    return MLA_GPU_API(GraphInstantiateWithFlags)(exec, graph.get(), 0);
  });
  const auto make_event = [] {
    return own(MLA_GPU_API(EventDestroy), "creating an event",
               [](auto* event) { return MLA_GPU_API(EventCreate)(event); });
  };
  return [stream, ready, start = make_event(), stop = make_event()] {
    gpu::check(MLA_GPU_API(EventRecord)(start.get(), stream), "recording an event");
    gpu::check(MLA_GPU_API(GraphLaunch)(ready.get(), stream), "launching a graph");
    gpu::check(MLA_GPU_API(EventRecord)(stop.get(), stream), "recording an event");
    gpu::check(MLA_GPU_API(StreamSynchronize)(stream), "running a graph");
    float milliseconds = 0;
    gpu::check(MLA_GPU_API(EventElapsedTime)(&milliseconds, start.get(), stop.get()), "timing");
    return milliseconds / 1e3;
  };
}

#endif

}  // namespace

Replay record([[maybe_unused]] const Client& client, const std::function<void()>& calls) {
#if MLA_GPU_CUDA || MLA_GPU_HIP
  if (client.device().backend != MLA_BACKEND_CPU) return record_graph(client, calls);
#endif
  return [calls] {
    const auto start = std::chrono::steady_clock::now();
    calls();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
}

std::optional<Peaks> peaks_of([[maybe_unused]] const Client& client) {
#if MLA_GPU_CUDA
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    gpu::check(cudaDeviceGetAttribute(&value, which, client.device().device),
               "reading an attribute");
    return static_cast<double>(value);
  };
  constexpr double kTransfersPerCycle = 2;
  constexpr double kSmExponentialsPerCycle = 16;
  if (client.device().backend == MLA_BACKEND_CUDA) {
    return Peaks{1e3 * attribute(cudaDevAttrMemoryClockRate) * kTransfersPerCycle *
                     attribute(cudaDevAttrGlobalMemoryBusWidth) / 8,
                 1e3 * attribute(cudaDevAttrClockRate) * kSmExponentialsPerCycle *
                     client.device().compute_units};
  }
#endif
  return {};
}

int64_t free_bytes([[maybe_unused]] const Client& client) {
  size_t free = 0;
#if MLA_GPU_CUDA || MLA_GPU_HIP
  size_t total = 0;
  gpu::check(MLA_GPU_API(SetDevice)(client.device().device), "selecting the device");
  gpu::check(MLA_GPU_API(MemGetInfo)(&free, &total), "reading the free memory");
#endif
  return static_cast<int64_t>(free);
}

void queue_copy([[maybe_unused]] const Client& client, const Buffer& to, const Buffer& from) {
#if MLA_GPU_CUDA || MLA_GPU_HIP
  if (client.device().backend != MLA_BACKEND_CPU) {
    gpu::check(
        MLA_GPU_API(MemcpyAsync)(to.data(), from.data(), from.size(), MLA_GPU_API(MemcpyDefault),
                                 static_cast<gpu::Stream>(client.stream())),
        "copying");
    return;
  }
#endif
  std::memcpy(to.data(), from.data(), from.size());
}

}  // namespace mla::harness
