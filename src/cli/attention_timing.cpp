// Timing attention, and the calls that move its keys.
#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "src/cli/timing.hpp"
#include "src/harness/replay.hpp"
#include "src/harness/transfer.hpp"

namespace mla::cli {
namespace {

// The reference takes a few microseconds for one row and one key.
constexpr double kCheckedPairs = 4e6;
constexpr double kBrieflyCheckedPairs = 2e5;
constexpr size_t kComparedKeys = 4096;

void plan_for_reversed_lengths(harness::RandomCase& host, const harness::DeviceCase& device) {
  const auto reverse_lengths = [&] {
    std::ranges::reverse(host.view<int32_t>(harness::Array::kKvLens));
    device.upload(host, harness::Array::kKvLens);
  };
  reverse_lengths();
  device.plan();
  reverse_lengths();
}

// Gathers the keys, appends them again, and compares a sample of each with the reference.
bool transfers_are_exact(harness::RandomCase& host, const harness::DeviceCase& device,
                         const harness::Transfer& transfer) {
  using harness::Array;
  std::vector<int32_t> slots = harness::slots_of(host);
  slots.resize(std::min(slots.size(), kComparedKeys));
  transfer.gather();
  const harness::Rows expected = harness::read_rows(host, slots, MLA_FORMAT_BF16);
  const harness::Rows rows = harness::download<uint16_t>(transfer.rows);

  device.buffer(Array::kCache).fill(harness::kPoison);
  transfer.append();
  for (const Array array : {Array::kCache, Array::kCacheRope})
    device.buffer(array).read(host.bytes(array));
  const harness::HostCase appended = host;
  harness::write_rows(host, slots, MLA_FORMAT_BF16, expected);
  return std::equal(expected.begin(), expected.end(), rows.begin()) &&
         host.bytes(Array::kCache) == appended.bytes(Array::kCache) &&
         host.bytes(Array::kCacheRope) == appended.bytes(Array::kCacheRope);
}

Timing time_transfer(const harness::Client& client, Operation operation, harness::RandomCase& host,
                     const Copies& copies) {
  std::deque<harness::Transfer> transfers;
  for (const harness::DeviceCase& copy : copies)
    transfers.emplace_back(client, host, copy).gather();
  Timing timing;
  if (!transfers_are_exact(host, copies.back(), transfers.back()))
    timing.accuracy.out_error = INFINITY;
  const auto count = static_cast<int>(copies.size());
  timing.seconds = time_calls(client, count, [&](int index) {
    const harness::Transfer& transfer = transfers[index % count];
    operation == Operation::kAppend ? transfer.append() : transfer.gather();
  });
  return timing;
}

}  // namespace

int probe_shape(const harness::Client& client, const Workload& workload, const char* kernel) {
  const harness::Shape& shape = workload.shape;
  harness::Shape empty = shape;
  empty.kv_lens = {0};
  empty.q_lens = {};
  empty.groups = {};
  empty.q_len = empty.page_size = 1;
  empty.topk = std::min(shape.topk, 1);
  empty.second.topk = std::min(shape.second.topk, 1);
  harness::RandomCase probe(empty);
  probe.cache.d_qk = shape.d_qk;
  mla_attention_args args = probe.bind_host();
  args.kernel = kernel;
  mla_call_info info = MLA_CALL_INFO_INIT;
  harness::check(probe.query(client, args, info));

  std::vector<int> padded = shape.kv_lens;
  for (int& length : padded) length += 2 * shape.page_size;
  // A sparse call reads only some of the cache.
  const double bytes = Work(shape, padded, workload.operation).bytes +
                       (shape.topk > 0 ? Work::token_bytes(shape) *
                                             std::accumulate(padded.begin(), padded.end(), 0.0)
                                       : 0);
  return count_copies(client, bytes, Work(shape, shape.kv_lens, workload.operation).bytes,
                      workload.is_brief);
}

Copies make_copies(const harness::Client& client, const harness::RandomCase& host, int count,
                   const char* kernel) {
  Copies copies;
  for (int index = 0; index < count; ++index)
    copies.emplace_back(client, host, kernel, index > 0 ? &copies.front() : nullptr);
  return copies;
}

Timing time_attention(const harness::Client& client, const Workload& workload,
                      harness::RandomCase& host, int count, const char* kernel) {
  const harness::Shape& shape = workload.shape;
  const Copies copies = make_copies(client, host, count, kernel);
  Timing timing;
  timing.kernel = copies.front().kernel();
  timing.workspace_bytes = copies.front().args.workspace_bytes;
  copies.front().plan();
  if (!shape.prefill && !workload.is_brief)
    timing.plan_seconds = time_calls(client, 1, [&](int) { copies.front().plan(); });
  if (workload.has_stale_plan) plan_for_reversed_lengths(host, copies.front());
  timing.seconds = time_calls(
      client, count, [&](int index) { copies[index % count].attend(); }, workload.is_brief);

  copies.back().download_results(host);
  return timing;
}

harness::Accuracy check_attention(const Workload& workload, harness::RandomCase& host) {
  double keys = 1;
  for (const int length : workload.shape.kv_lens) keys += Work::most_keys(workload.shape, length);
  const double pairs = workload.is_brief ? kBrieflyCheckedPairs : kCheckedPairs;
  return harness::measure(host, static_cast<int>(std::max(pairs / keys, 2.0)));
}

Timing time_on_cache(const harness::Client& client, const Workload& workload, const char* kernel) {
  const int count = probe_shape(client, workload, kernel);
  if (workload.operation == Operation::kCopy) {
    Timing timing;
    timing.seconds = time_copy(
        client, Work(workload.shape, workload.shape.kv_lens, workload.operation).bytes, count);
    return timing;
  }
  harness::RandomCase host(workload.shape);
  if (workload.operation != Operation::kAttend)
    return time_transfer(client, workload.operation, host,
                         make_copies(client, host, count, kernel));
  Timing timing = time_attention(client, workload, host, count, kernel);
  timing.accuracy = check_attention(workload, host);
  if (workload.has_epilogue && timing.accuracy.passed())
    time_epilogue(client, workload.shape, host, make_copies(client, host, count, kernel), timing);
  return timing;
}

}  // namespace mla::cli
