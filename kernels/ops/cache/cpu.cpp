// Append and gather on the CPU. Each thread takes an even share of the rows.
#include <algorithm>
#include <array>

#include "kernels/ops/cache/cache.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

// Fewer rows are not worth waking a thread for.
constexpr int kMinRows = 16;

void append_row(const Append& a, int index) {
  AppendedRow row(a, index, packing_or_q8(a.cache.format), a.aligned);
  if (!row.locate_slot()) return;
  std::array<Values, kWideDqk / kChunkValues> chunks;
  const int count = ceil_div(a.d_qk, kChunkValues);
  for (int first = 0; first < count; first += row.group_chunks()) {
    const int end = min(first + row.group_chunks(), count);
    uint32_t largest = 0;
    for (int i = first; i < end; ++i) {
      chunks[i] = row.values(i * kChunkValues, row.load(i * kChunkValues));
      largest = max(largest, largest_magnitude(chunks[i]));
    }
    for (int i = first; i < end; ++i) row.store(i * kChunkValues, chunks[i], largest);
  }
}

void gather_token(const Gather& g, KeySlot slot, int token) {
  for (int head = 0; head < g.kv_heads.value(); ++head) {
    const GatheredRow row(g, slot, token, head, packing_or_q8(g.cache.format), g.aligned);
    for (int col = 0; col < g.d_qk; col += kChunkValues) row.store(col, row.load(col));
  }
}

}  // namespace

void append(const Append& a, Device& device, void* /*stream*/) {
  share_out(
      device, a.rows, kMinRows,
      [&](int begin, int end) {
        for (int row = begin; row < end; ++row) append_row(a, row);
      },
      Subnormals::kKeep);
}

void gather(const Gather& g, Device& device, void* /*stream*/) {
  share_out(
      device, g.ranges.tokens, kMinRows,
      [&](int begin, int end) {
        for (int request = 0; request < g.batch; ++request) {
          const auto [first, count] = g.ranges.of(request, g.faults);
          for (int token = max(begin, first); token < min(end, first + count); ++token)
            gather_token(g, g.locate(request, g.start(request), token - first), token);
        }
      },
      Subnormals::kKeep);
}

}  // namespace mla::cpu
