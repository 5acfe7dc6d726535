// Owners for the C API's handles, for the mla program and the tests.
#pragma once

#include <mla/mla.h>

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

 private:
  std::unique_ptr<mla_context, void (*)(mla_context*)> context_;
  void* stream_ = nullptr;
  mla_device_info device_ = MLA_DEVICE_INFO_INIT;
};

class Buffer {
 public:
  Buffer() = default;
  Buffer(const Client& client, size_t bytes);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return size_; }

  void write(std::span<const std::byte> from, size_t offset = 0) const;
  void read(std::span<std::byte> to) const;
  void fill(std::byte value) const;

 private:
  struct Free {
    const Client* client;
    void operator()(std::byte* data) const { mla_free(client->context(), data); }
  };

  const Client& client() const { return *data_.get_deleter().client; }

  std::unique_ptr<std::byte, Free> data_{nullptr, Free{nullptr}};
  size_t size_ = 0;
};

}  // namespace mla::harness
