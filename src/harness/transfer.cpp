#include "src/harness/transfer.hpp"

#include <algorithm>
#include <numeric>

namespace mla::harness {
namespace {

// Calls visit(cache, page, slot, head, key, the row's first index), except for negative slots.
template <class Visit>
void for_each_row(HostCase& host, std::span<const int32_t> slots, Visit visit) {
  const reference::Cache cache(*host.bind_host().cache);
  const mla_cache& args = cache.args();
  std::vector<double> key(args.d_qk);
  for (size_t row = 0; row < slots.size() * args.kv_heads; ++row) {
    const int slot = slots[row / args.kv_heads];
    if (slot >= 0)
      visit(cache, slot / args.page_size, slot % args.page_size,
            static_cast<int>(row % args.kv_heads), key, row * key.size());
  }
}

}  // namespace

std::vector<int32_t> slots_of(RandomCase& host) {
  std::vector<int32_t> slots;
  for (int request = 0; const int length : host.view<int32_t>(Array::kKvLens)) {
    for (int position = 0; position < length; ++position)
      slots.push_back(host.slot_of(request, position));
    ++request;
  }
  return slots;
}

Rows read_rows(HostCase& host, std::span<const int32_t> slots, mla_format format) {
  Rows rows(slots.size() * host.cache.kv_heads * host.cache.d_qk);
  for_each_row(host, slots,
               [&](const auto& cache, int page, int slot, int head, auto& key, size_t first) {
                 cache.read(page, slot, head, key);
                 // The library multiplies in float32.
                 std::ranges::transform(key, &rows[first], [&](double value) {
                   return reference::bits_of(format, static_cast<float>(value));
                 });
               });
  return rows;
}

void write_rows(HostCase& host, std::span<const int32_t> slots, mla_format format,
                const Rows& rows) {
  const reference::Codebook& codes = reference::Codebook::of(format);
  for_each_row(host, slots,
               [&](const auto& cache, int page, int slot, int head, auto& key, size_t first) {
                 for (size_t col = 0; col < key.size(); ++col)
                   key[col] = codes.value(rows[first + col]);
                 cache.write(page, slot, head, key);
               });
}

Transfer::Transfer(const Client& client, RandomCase& host, const DeviceCase& device,
                   mla_format format)
    : client_(client) {
  const std::span lengths = host.view<int32_t>(Array::kKvLens);
  std::vector<int32_t> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  const int64_t tokens = starts.back();
  offsets = upload(client, starts);
  slots = upload(client, slots_of(host));
  rows = Buffer(client, tokens * host.cache.kv_heads * host.cache.d_qk * sizeof(uint16_t));
  rows.fill(kPoison);

  append_args.format = gather_args.format = format;
  append_args.cache = gather_args.cache = &device.cache;
  append_args.tokens = gather_args.out_tokens = tokens;
  append_args.keys = gather_args.out = rows.data();
  append_args.slots = reinterpret_cast<const int32_t*>(slots.data());
  gather_args.batch = device.args.batch;
  gather_args.page_table = device.args.page_table;
  gather_args.page_table_len = device.args.page_table_len;
  gather_args.page_table_stride = device.args.page_table_stride;
  gather_args.page_offsets = device.args.page_offsets;
  gather_args.out_offsets = reinterpret_cast<const int32_t*>(offsets.data());
}

}  // namespace mla::harness
