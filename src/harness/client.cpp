#include "src/harness/client.hpp"

#include <stdexcept>

namespace mla::harness {

void check(mla_status status) {
  if (status != MLA_OK) throw std::runtime_error(mla_last_error());
}

Client::Client(mla_backend backend, int device, int cpu_threads)
    : context_(nullptr, mla_context_destroy) {
  const mla_context_args args{sizeof args, backend, device, cpu_threads};
  mla_context* created = nullptr;
  check(mla_context_create(&args, &created));
  context_.reset(created);
  check(mla_get_device_info(context(), &device_));
  check(mla_stream_create(context(), &stream_));
}

Client::~Client() { mla_stream_destroy(context(), stream_); }

std::vector<mla_kernel_info> Client::kernels() const {
  std::vector<mla_kernel_info> kernels(mla_kernel_count(), MLA_KERNEL_INFO_INIT);
  for (int index = 0; index < mla_kernel_count(); ++index) {
    check(mla_get_kernel_info(context(), index, &kernels[index]));
  }
  return kernels;
}

uint32_t Client::take_faults() const {
  uint32_t faults = 0;
  check(mla_synchronize(context(), stream_));
  check(mla_get_faults(context(), &faults));
  check(mla_clear_faults(context(), faults));
  return faults;
}

Buffer::Buffer(const Client& client, size_t bytes) : data_(nullptr, Free{&client}), size_(bytes) {
  void* data = nullptr;
  check(mla_malloc(client.context(), bytes, &data));
  data_.reset(static_cast<std::byte*>(data));
}

void Buffer::write(std::span<const std::byte> from, size_t offset) const {
  check(mla_copy(client().context(), data() + offset, from.data(), from.size(), client().stream()));
}

void Buffer::read(std::span<std::byte> to) const {
  check(mla_copy(client().context(), to.data(), data(), to.size(), client().stream()));
}

void Buffer::fill(std::byte value) const { write(std::vector(size_, value)); }

}  // namespace mla::harness
