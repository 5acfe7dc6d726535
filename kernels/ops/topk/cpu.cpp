// Top-k on the CPU. Each thread takes an even share of the rows.
#include <algorithm>
#include <array>
#include <span>

#include "kernels/ops/topk/topk.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

using ByteThreshold = Threshold<8>;

ByteThreshold find_threshold(std::span<const float> scores, int k) {
  ByteThreshold threshold(k);
  for (int count = static_cast<int>(scores.size()); threshold.is_unsettled(count);) {
    std::array<int, ByteThreshold::kDigits> counts{};
    for (const float score : scores) {
      const uint32_t rank = rank_of(score);
      if (threshold.holds(rank)) ++counts[threshold.digit(rank)];
    }
    int digit = ByteThreshold::kDigits - 1;
    int above = 0;
    while (digit > 0 && above + counts[digit] < threshold.wanted()) above += counts[digit--];
    count = counts[digit];
    threshold.narrow(digit, above);
  }
  return threshold;
}

void list_row(const Topk& t, int row) {
  const std::span scores(t.scores + row * t.scores_stride, t.length(row));
  const ByteThreshold threshold = find_threshold(scores, t.k);
  int32_t* list = t.indices + row * t.indices_stride;
  int count = 0;
  int within = 0;
  for (int position = 0; position < std::ssize(scores) && count < t.k; ++position) {
    const uint32_t rank = rank_of(scores[position]);
    if (threshold.is_below(rank) || (threshold.holds(rank) && within++ < threshold.wanted()))
      list[count++] = t.tables != nullptr ? t.slot(t.tables[row], position) : position;
  }
  std::fill(list + count, list + t.k, -1);
  if (t.counts != nullptr) t.counts[row] = count;
}

void list_rows(const Topk& t, Device& device, void* /*stream*/) {
  constexpr int kMinScores = 4096;
  share_out(
      device, t.rows, ceil_div(kMinScores, t.len),
      [&](int begin, int end) {
        for (int row = begin; row < end; ++row) list_row(t, row);
      },
      Subnormals::kKeep);
}

}  // namespace

Kernel topk_kernel() {
  return {"cpu_topk", "top-k: threads and a radix search", Platform::kCpu, needs_no_loading,
          Steps<Topk>{kPortableTopk, list_rows}};
}

}  // namespace mla::cpu
