#include "src/harness/case.hpp"

namespace mla::harness {

mla_attention_args HostCase::bind(const std::array<std::byte*, kArrays>& copies,
                                  mla_cache& bound_cache) const {
  const auto start = [&](Array array, size_t skipped = 0) -> void* {
    return bytes(array).empty() ? nullptr : copies[static_cast<size_t>(array)] + skipped;
  };
  const auto values = [&](Array array) { return start(array, lead * sizeof(uint16_t)); };
  const auto integers = [&](Array array) { return static_cast<const int32_t*>(start(array)); };

  bound_cache = cache;
  bound_cache.data = values(Array::kCache);
  bound_cache.rope = values(Array::kCacheRope);
  mla_attention_args bound = args;
  bound.cache = &bound_cache;
  bound.q = values(Array::kQ);
  bound.q_rope = values(Array::kQRope);
  bound.out = values(Array::kOut);
  bound.lse = static_cast<float*>(start(Array::kLse));
  bound.kv_lens = integers(Array::kKvLens);
  bound.q_offsets = integers(Array::kQOffsets);
  bound.page_table = integers(Array::kPageTable);
  bound.page_offsets = integers(Array::kPageOffsets);
  return bound;
}

mla_attention_args HostCase::bind_host() {
  std::array<std::byte*, kArrays> own{};
  for (size_t i = 0; i < kArrays; ++i) own[i] = arrays_[i].data();
  return bind(own, cache);
}

DeviceCase::DeviceCase(const Client& client, const HostCase& host, const char* kernel,
                       const DeviceCase* lender)
    : client_(client) {
  std::array<std::byte*, kArrays> copies{};
  for (size_t i = 0; i < kArrays; ++i) {
    const auto array = static_cast<Array>(i);
    arrays_[i] = Buffer(client, host.bytes(array).size());
    copies[i] = arrays_[i].data();
    upload(host, array);
  }
  args = host.bind(copies, cache);
  args.kernel = kernel;

  mla_call_info info = MLA_CALL_INFO_INIT;
  check(mla_decode_query(client.context(), &args, &info));
  kernel_ = info.kernel;
  if (lender == nullptr) {
    plan_ = Buffer(client, info.plan_bytes);
    workspace_ = Buffer(client, info.workspace_bytes);
    plan_.fill(kPoison);
    workspace_.fill(kPoison);
    lender = this;
  }
  args.plan = lender->plan_.data();
  args.plan_bytes = lender->plan_.size();
  args.workspace = lender->workspace_.data();
  args.workspace_bytes = lender->workspace_.size();
}

void DeviceCase::plan() const {
  check(mla_get_sched_meta(client_.context(), &args, client_.stream()));
}

void DeviceCase::decode() const { check(mla_decode(client_.context(), &args, client_.stream())); }

void DeviceCase::poison_results() const {
  for (const Array array : {Array::kOut, Array::kLse}) buffer(array).fill(kPoison);
}

void DeviceCase::download_results(HostCase& host) const {
  for (const Array array : {Array::kOut, Array::kLse}) buffer(array).read(host.bytes(array));
}

}  // namespace mla::harness
