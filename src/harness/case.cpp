#include "src/harness/case.hpp"

#include <utility>

namespace mla::harness {

int alignment_of(mla_format format) {
  if (reference::has_float_scales(format) || format == MLA_FORMAT_FP32 ||
      reference::trailing_bytes(format) == sizeof(float))
    return sizeof(float);
  return reference::is_16_bit(format) || format == MLA_FORMAT_FP8_584 || format == MLA_FORMAT_Q8_0
             ? sizeof(uint16_t)
             : 1;
}

mla_attention_args HostCase::bind(const std::array<std::byte*, kArrays>& copies,
                                  Call& bound) const {
  const auto start = [&](Array array, size_t skipped = 0) -> void* {
    return bytes(array).empty() ? nullptr : copies[static_cast<size_t>(array)] + skipped;
  };
  const auto values = [&](Array array, mla_format format) {
    return start(array, misaligned ? alignment_of(format != 0 ? format : MLA_FORMAT_BF16) : 0);
  };
  const auto integers = [&](Array array) { return static_cast<const int32_t*>(start(array)); };
  const auto floats = [&](Array array) { return static_cast<float*>(start(array)); };
  const auto bind_source = [&](size_t source, auto& table) {
    const auto own = [&](Array array) { return of_source(source, array); };
    mla_cache& its_cache = bound.cache_of(source);
    its_cache.data = values(own(Array::kCache), its_cache.format);
    its_cache.rope = values(own(Array::kCacheRope), its_cache.format);
    its_cache.scale = floats(own(Array::kCacheScale));
    mla_selection& its_selection = bound.selection_of(source);
    its_selection.indices = integers(own(Array::kIndices));
    its_selection.lengths = integers(own(Array::kListLengths));
    table.cache = &its_cache;
    table.selection = its_selection.indices != nullptr ? &its_selection : nullptr;
    table.kv_lens = integers(own(Array::kKvLens));
    table.page_table = integers(own(Array::kPageTable));
    table.page_offsets = integers(own(Array::kPageOffsets));
  };

  if (&bound != this) bound = static_cast<const Call&>(*this);
  mla_attention_args result = args;
  bind_source(0, result);
  bind_source(1, bound.second);
  if (bound.second_cache.data != nullptr) result.second = &bound.second;
  result.q = values(Array::kQ, args.q_format);
  result.q_rope = values(Array::kQRope, args.q_format);
  result.q_scale = floats(Array::kQScale);
  result.q_offsets = integers(Array::kQOffsets);
  result.sinks = floats(Array::kSinks);
  result.out = values(Array::kOut, args.out_format);
  result.lse = floats(Array::kLse);
  result.max_logits = floats(Array::kMaxLogits);
  result.kv_starts = integers(Array::kKvStarts);
  result.tree_mask = static_cast<const uint64_t*>(start(Array::kTreeMask));

  bound.keys.v = values(Array::kValues, keys.format);
  if (bound.keys.v != nullptr) {
    bound.keys.k = values(Array::kCache, keys.format);
    bound.keys.k_rope = values(Array::kCacheRope, keys.format);
    bound.keys.offsets = std::exchange(result.page_offsets, nullptr);
    result.keys = &bound.keys;
    result.cache = nullptr;
  }
  bound.partition.total_lens = integers(Array::kTotalLens);
  if (bound.partition.total_lens != nullptr) result.partition = &bound.partition;
  bound.bias.data = values(Array::kBias, bias.format);
  if (bound.bias.data != nullptr) result.bias = &bound.bias;
  bound.blocks.indices = integers(Array::kBlockIndices);
  bound.blocks.counts = integers(Array::kBlockCounts);
  bound.blocks.sizes = integers(Array::kBlockSizes);
  if (bound.blocks.indices != nullptr) result.blocks = &bound.blocks;
  bound.prefix.offsets = integers(Array::kPrefixOffsets);
  bound.prefix.lengths = integers(Array::kPrefixLengths);
  if (bound.prefix.offsets != nullptr) result.prefix = &bound.prefix;
  return result;
}

mla_attention_args HostCase::bind_host() {
  std::array<std::byte*, kArrays> own{};
  for (size_t i = 0; i < kArrays; ++i) own[i] = arrays_[i].data();
  return bind(own, *this);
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
  args = host.bind(copies, *this);
  args.kernel = kernel;

  mla_call_info info = MLA_CALL_INFO_INIT;
  check(query(client, args, info));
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
  if (!is_prefill) check(mla_get_sched_meta(client_.context(), &args, client_.stream()));
}

void DeviceCase::attend() const {
  check((is_prefill ? mla_prefill : mla_decode)(client_.context(), &args, client_.stream()));
}

void DeviceCase::poison_results() const {
  for (const Array array : kResults) buffer(array).fill(kPoison);
}

void DeviceCase::download_results(HostCase& host) const {
  for (const Array array : kResults) buffer(array).read(host.bytes(array));
  host.computed_by = kernel_;
}

}  // namespace mla::harness
