// A place where kernels run: its memory, streams and fault flags.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "src/runtime/faults.hpp"

namespace mla {

// The values are those of mla_backend.
enum class Platform : int32_t { kCpu = 1, kCuda = 2, kHip = 3 };

struct DeviceProperties {
  Platform platform = Platform::kCpu;
  int index = 0;
  int compute_units = 0;
  int wave_lanes = 0;
  size_t block_smem_bytes = 0;  // the most that a block can ask for; CUDA only
  uint64_t memory_bytes = 0;
  std::string name;
  std::string architecture;
  // Whether a kernel may start while the one before it in the stream finishes.
  bool overlaps_launches = false;
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  const DeviceProperties& properties() const { return properties_; }
  FaultFlags faults() const { return faults_; }

  // Whether this process is a forked child of the one that opened the device.
  bool is_inherited() const { return getpid() != process_; }

  // Makes this the thread's current device, for work on a stream. Returns what `leave` needs to
  // undo that.
  virtual int enter(void* stream) = 0;
  virtual void leave(int token) noexcept = 0;

  // These need the device to be current.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* pointer) = 0;
  virtual void copy(void* destination, const void* source, size_t bytes, void* stream) = 0;
  virtual void* create_stream() = 0;
  virtual void destroy_stream(void* stream) = 0;
  virtual void synchronize(void* stream) = 0;

 protected:
  DeviceProperties properties_;
  FaultFlags faults_;

 private:
  pid_t process_ = getpid();
};

// Keeps a device current for a scope.
class DeviceScope {
 public:
  DeviceScope(Device& device, void* stream) : device_(device), token_(device.enter(stream)) {}
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { device_.leave(token_); }

 private:
  Device& device_;
  int token_;
};

}  // namespace mla
