#include "src/harness/client.hpp"

#include <algorithm>
#include <stdexcept>

namespace mla::harness {
namespace {

// Huge or NaN in every format, and not the -1 that pads a list.
constexpr std::byte kGuard{0xfe};

}  // namespace

void check(mla_status status) {
  if (status != MLA_OK) throw std::runtime_error(mla_last_error());
}

Client::Client(mla_backend backend, int device, int cpu_threads)
    : context_(nullptr, mla_context_destroy) {
  const mla_context_args args{sizeof args, backend, device, cpu_threads, nullptr, nullptr};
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

Buffer::Buffer(const Client& client, size_t bytes) {
  const size_t guard = bytes > 0 ? client.guard_bytes : 0;
  void* start = nullptr;
  check(mla_malloc(client.context(), bytes + 2 * guard, &start));
  data_ = {static_cast<std::byte*>(start) + guard, Free{&client, bytes, guard}};
  const std::vector band(guard, kGuard);
  for (std::byte* place : {data() - guard, data() + bytes})
    check(mla_copy(client.context(), place, band.data(), guard, client.stream()));
}

void Buffer::Free::operator()(std::byte* data) const {
  std::vector<std::byte> band(guard);
  for (const std::byte* place : {data - guard, data + size}) {
    if (mla_copy(client->context(), band.data(), place, guard, client->stream()) != MLA_OK ||
        std::ranges::count(band, kGuard) != std::ssize(band))
      ++client->broken_guards_;
  }
  mla_free(client->context(), data - guard);
}

void Buffer::write(std::span<const std::byte> from, size_t offset) const {
  check(mla_copy(client().context(), data() + offset, from.data(), from.size(), client().stream()));
}

void Buffer::read(std::span<std::byte> to, size_t offset) const {
  check(mla_copy(client().context(), to.data(), data() + offset, to.size(), client().stream()));
}

bool Buffer::holds(std::span<const std::byte> bytes) const {
  std::vector<std::byte> own(size());
  read(own);
  return std::ranges::equal(own, bytes);
}

// By doubling on the device, which is far sooner than sending it all.
void Buffer::fill(std::span<const std::byte> pattern) const {
  write(pattern.first(std::min(pattern.size(), size())));
  for (size_t done = pattern.size(); done < size(); done *= 2)
    write({data(), std::min(done, size() - done)}, done);
}

void Buffer::fill(std::byte value) const {
  constexpr size_t kFirstBytes = size_t{1} << 18;
  fill(std::vector(std::min(size(), kFirstBytes), value));
}

}  // namespace mla::harness
