// Moving all of a case's keys between its first cache and packed 16-bit rows, on a device.
#pragma once

#include "src/harness/generate.hpp"

namespace mla::harness {

// One value for each column of each key and KV head, in order.
using Rows = std::vector<uint16_t>;

template <class T>
Buffer upload(const Client& client, const std::vector<T>& values) {
  Buffer buffer(client, values.size() * sizeof(T));
  buffer.write(std::as_bytes(std::span(values)));
  return buffer;
}

template <class T>
std::vector<T> download(const Buffer& buffer) {
  std::vector<T> values(buffer.size() / sizeof(T));
  buffer.read(std::as_writable_bytes(std::span(values)));
  return values;
}

// The slot of every key, request by request.
std::vector<int32_t> slots_of(RandomCase& host);

// What the reference makes of a gather and of an append.
Rows read_rows(HostCase& host, std::span<const int32_t> slots, mla_format format);
void write_rows(HostCase& host, std::span<const int32_t> slots, mla_format format,
                const Rows& rows);

// The buffers and arguments for both calls. The rows start as poison.
class Transfer {
 public:
  Transfer(const Client& client, RandomCase& host, const DeviceCase& device,
           mla_format format = MLA_FORMAT_BF16);

  mla_append_args append_args = MLA_APPEND_ARGS_INIT;
  mla_gather_args gather_args = MLA_GATHER_ARGS_INIT;
  Buffer slots;
  Buffer offsets;
  Buffer rows;

  void append() const {
    check(mla_cache_append(client_.context(), &append_args, client_.stream()));
  }
  void gather() const {
    check(mla_cache_gather(client_.context(), &gather_args, client_.stream()));
  }

 private:
  const Client& client_;
};

}  // namespace mla::harness
