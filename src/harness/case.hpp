// One decode call with all its data, on the host and on a device.
#pragma once

#include <array>

#include "src/harness/client.hpp"

namespace mla::harness {

enum class Array {
  kQ,
  kQRope,
  kCache,
  kCacheRope,
  kKvLens,
  kQOffsets,
  kPageTable,
  kPageOffsets,
  kOut,
  kLse
};
inline constexpr size_t kArrays = static_cast<size_t>(Array::kLse) + 1;

// Every format reads this byte, repeated, as NaN; as an index it is -1.
inline constexpr std::byte kPoison{0xff};

class HostCase {
 public:
  // Without their pointers, which bind() fills in. An empty array is a null pointer.
  mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
  mla_cache cache = MLA_CACHE_INIT;
  int lead = 0;  // unused values at the start of each 16-bit array

  std::vector<std::byte>& bytes(Array array) { return arrays_[static_cast<size_t>(array)]; }
  const std::vector<std::byte>& bytes(Array array) const {
    return arrays_[static_cast<size_t>(array)];
  }

  template <class T>
  std::span<T> view(Array array) {
    return {reinterpret_cast<T*>(bytes(array).data()), bytes(array).size() / sizeof(T)};
  }

  // Makes an array of poison.
  template <class T>
  std::span<T> allocate(Array array, size_t count) {
    bytes(array).assign(count * sizeof(T), kPoison);
    return view<T>(array);
  }

  // The arguments over copies of the arrays. They refer to `bound_cache`.
  mla_attention_args bind(const std::array<std::byte*, kArrays>& copies,
                          mla_cache& bound_cache) const;

  // The arguments over the arrays themselves.
  mla_attention_args bind_host();

 private:
  std::array<std::vector<std::byte>, kArrays> arrays_;
};

// A copy of a case on a device, with a plan and a workspace that start as poison.
class DeviceCase {
 public:
  // With a `lender` of the same shape, it uses that one's plan and workspace.
  DeviceCase(const Client& client, const HostCase& host, const char* kernel = nullptr,
             const DeviceCase* lender = nullptr);
  DeviceCase(const DeviceCase&) = delete;
  DeviceCase& operator=(const DeviceCase&) = delete;

  mla_attention_args args{};
  mla_cache cache{};

  const char* kernel() const { return kernel_; }
  const Buffer& buffer(Array array) const { return arrays_[static_cast<size_t>(array)]; }
  const Buffer& plan_buffer() const { return plan_; }

  void plan() const;
  void decode() const;

  void upload(const HostCase& host, Array array) const { buffer(array).write(host.bytes(array)); }
  void poison_results() const;
  void download_results(HostCase& host) const;

 private:
  const Client& client_;
  std::array<Buffer, kArrays> arrays_;
  Buffer plan_;
  Buffer workspace_;
  const char* kernel_ = nullptr;
};

}  // namespace mla::harness
