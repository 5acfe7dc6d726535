// One attention call with all its data, on the host and on a device.
#pragma once

#include <algorithm>
#include <array>

#include "src/harness/client.hpp"
#include "src/reference/attention.hpp"

namespace mla::harness {

enum class Array {
  kQ,
  kQRope,
  kQScale,
  kQOffsets,
  kSinks,
  kOut,
  kLse,
  kMaxLogits,
  kValues,
  kKvStarts,
  kTreeMask,
  kTotalLens,
  kBias,
  kBlockIndices,
  kBlockCounts,
  kBlockSizes,
  kPrefixOffsets,
  kPrefixLengths,
  // Each cache has these; see of_source. With kValues, the first two and the offsets are those of
  // keys in no cache.
  kCache,
  kCacheRope,
  kCacheScale,
  kKvLens,
  kPageTable,
  kPageOffsets,
  kIndices,
  kListLengths,
  kSecondCache,
  kSecondCacheRope,
  kSecondCacheScale,
  kSecondKvLens,
  kSecondPageTable,
  kSecondPageOffsets,
  kSecondIndices,
  kSecondListLengths
};
inline constexpr size_t kSources = 2;
inline constexpr size_t kSourceArrays =
    static_cast<size_t>(Array::kSecondCache) - static_cast<size_t>(Array::kCache);
inline constexpr size_t kArrays = static_cast<size_t>(Array::kSecondListLengths) + 1;
inline constexpr std::array kResults{Array::kOut, Array::kLse, Array::kMaxLogits};

// The same array of cache 0 or 1.
constexpr Array of_source(size_t source, Array array) {
  return static_cast<Array>(static_cast<size_t>(array) + source * kSourceArrays);
}

// This byte, repeated, is NaN in every format but FNUZ; as an index it is -1.
inline constexpr std::byte kPoison{0xff};

// The least that a buffer of a format must be aligned to.
int alignment_of(mla_format format);

// The argument structs of a call.
struct Call {
  bool is_prefill = false;
  mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
  mla_cache cache = MLA_CACHE_INIT;
  mla_selection selection = MLA_SELECTION_INIT;
  mla_second_cache second = MLA_SECOND_CACHE_INIT;
  mla_cache second_cache = MLA_CACHE_INIT;
  mla_selection second_selection = MLA_SELECTION_INIT;
  mla_keys keys = MLA_KEYS_INIT;
  mla_partition partition = MLA_PARTITION_INIT;
  mla_bias bias = MLA_BIAS_INIT;
  mla_block_lists blocks = MLA_BLOCK_LISTS_INIT;
  mla_shared_prefix prefix = MLA_SHARED_PREFIX_INIT;

  mla_cache& cache_of(size_t source) { return source == 0 ? cache : second_cache; }
  mla_selection& selection_of(size_t source) { return source == 0 ? selection : second_selection; }

  // For `bound`, which are this call's arguments with their pointers.
  mla_status query(const Client& client, const mla_attention_args& bound,
                   mla_call_info& info) const {
    return (is_prefill ? mla_prefill_query : mla_decode_query)(client.context(), &bound, &info);
  }
};

// Its structs lack their pointers, which bind() fills in. An empty array is a null pointer, and a
// struct without its array is left out.
class HostCase : public Call {
 public:
  bool misaligned = false;       // each array of values starts alignment_of its format bytes late
  const char* computed_by = "";  // the kernel whose results these are

  std::vector<std::byte>& bytes(Array array) { return arrays_[static_cast<size_t>(array)]; }
  const std::vector<std::byte>& bytes(Array array) const {
    return arrays_[static_cast<size_t>(array)];
  }

  template <class T>
  std::span<T> view(Array array) {
    return {reinterpret_cast<T*>(bytes(array).data()), bytes(array).size() / sizeof(T)};
  }

  template <class T>
  void assign(Array array, const std::vector<T>& values) {
    std::ranges::copy(values, allocate<T>(array, values.size()).begin());
  }

  // Makes an array of poison.
  template <class T>
  std::span<T> allocate(Array array, size_t count) {
    bytes(array).assign(count * sizeof(T), kPoison);
    return view<T>(array);
  }

  // The arguments over copies of the arrays. They refer to the other structs of `bound`.
  mla_attention_args bind(const std::array<std::byte*, kArrays>& copies, Call& bound) const;

  // The arguments over the arrays themselves.
  mla_attention_args bind_host();

  reference::Attention reference() { return {bind_host(), is_prefill}; }

 private:
  std::array<std::vector<std::byte>, kArrays> arrays_;
};

// A copy of a case on a device, with a plan and a workspace that start as poison.
class DeviceCase : public Call {
 public:
  // With a `lender` of the same shape, it uses that one's plan and workspace.
  DeviceCase(const Client& client, const HostCase& host, const char* kernel = nullptr,
             const DeviceCase* lender = nullptr);
  DeviceCase(const DeviceCase&) = delete;
  DeviceCase& operator=(const DeviceCase&) = delete;

  const char* kernel() const { return kernel_; }
  const Buffer& buffer(Array array) const { return arrays_[static_cast<size_t>(array)]; }
  const Buffer& plan_buffer() const { return plan_; }
  const Buffer& workspace() const { return workspace_; }

  // Does nothing in a prefill call.
  void plan() const;
  void attend() const;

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
