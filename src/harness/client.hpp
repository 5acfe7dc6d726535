// Owners for the C API's handles, for the mla program and the tests.
#pragma once

#include <mla/mla.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace mla::harness {

// Throws std::runtime_error with the library's message.
void check(mla_status status);

// A context and one stream on it.
class Client {
 public:
  explicit Client(mla_backend backend, int device = 0, int cpu_threads = 0);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  mla_context* context() const { return context_.get(); }
  void* stream() const { return stream_; }
  const mla_device_info& device() const { return device_; }

  std::vector<mla_kernel_info> kernels() const;

  // Waits for the stream, then returns the fault flags and lowers them.
  uint32_t take_faults() const;

  // Later buffers get a band of this many bytes on each side, a multiple of 256.
  size_t guard_bytes = 0;
  // The bands that were found changed when their buffers were freed.
  int broken_guards() const { return broken_guards_; }

 private:
  friend class Buffer;

  mutable std::atomic<int> broken_guards_ = 0;
  std::unique_ptr<mla_context, void (*)(mla_context*)> context_;
  void* stream_ = nullptr;
  mla_device_info device_ = MLA_DEVICE_INFO_INIT;
};

class Buffer {
 public:
  Buffer() = default;
  Buffer(const Client& client, size_t bytes);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return data_.get_deleter().size; }

  void write(std::span<const std::byte> from, size_t offset = 0) const;
  void read(std::span<std::byte> to, size_t offset = 0) const;
  bool holds(std::span<const std::byte> bytes) const;

  // Repeats a pattern to the end.
  void fill(std::span<const std::byte> pattern) const;
  void fill(std::byte value) const;

 private:
  struct Free {
    const Client* client;
    size_t size;
    size_t guard;
    void operator()(std::byte* data) const;
  };

  const Client& client() const { return *data_.get_deleter().client; }

  std::unique_ptr<std::byte, Free> data_{nullptr, Free{nullptr, 0, 0}};
};

}  // namespace mla::harness
