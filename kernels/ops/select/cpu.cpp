// Token selection's scores on the CPU. A task is one row against a span of keys, whose heads lie
// across the lanes of whatever vectors the compiler has.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "kernels/ops/for_each_row.hpp"
#include "kernels/ops/select/stages.hpp"

namespace mla::cpu {
namespace {

using SelectRow = std::array<float, kSelectDepth>;

// The result lacks the one scale of an FP8 row, and has the group scales of an FP4 one.
SelectRow dequantize_row(const QuantizedTensor& tensor, RowIndex at) {
  const QuantizedRow row(tensor, at);
  SelectRow values;
  for (int col = 0; col < kSelectDepth; col += kChunkValues) {
    Values chunk = decode(row.load(col, kSelectDepth, false), row.code(col), row.scheme());
    if (tensor.format == Format::kFp4Of68) chunk = scaled(chunk, row.scale(col));
    std::copy_n(chunk.at, kChunkValues, &values[col]);
  }
  return values;
}

class RowScorer {
 public:
  RowScorer(const Select& s, const RowRun& run) : s_(s), run_(run) {
    for (int head = 0; head < s.heads; ++head) {
      const RowIndex at = s.locate(run, 0, head);
      const SelectRow q = dequantize_row(s.q, at);
      weights_[head] = s.weight(at);
      for (int col = 0; col < kSelectDepth; ++col)
        q_[head / kHeadsAtOnce][col][head % kHeadsAtOnce] = q[col];
    }
  }

  void score(int key) const {
    const KeySlot slot = s_.slot_of(run_, key);
    const SelectRow values = dequantize_row(s_.keys, Select::place_of(slot));
    const float scale = s_.keys.format == Format::kFp4Of68 ? 1 : s_.scale_of(slot);
    float sum = 0;
    for (int first = 0; first < s_.heads; first += kHeadsAtOnce) {
      Heads products{};
      for (int col = 0; col < kSelectDepth; ++col)
        products += q_[first / kHeadsAtOnce][col] * values[col];
      for (int i = 0; i < min(kHeadsAtOnce, s_.heads - first); ++i)
        sum += weights_[first + i] *
               (std::copysign(1.0F, scale) * products[i] + std::abs(products[i]));
    }
    s_.store(run_.first, key, slot, scale, sum);
  }

 private:
  static constexpr int kHeadsAtOnce = 16;
  using Heads = float __attribute__((vector_size(kHeadsAtOnce * sizeof(float))));

  const Select& s_;
  RowRun run_;
  Heads q_[kMaxSelectHeads / kHeadsAtOnce][kSelectDepth] = {};
  float weights_[kMaxSelectHeads] = {};
};

void score_rows(const Select& s, Device& device, void* /*stream*/) {
  constexpr int kSpanKeys = 1024;
  for (int request = 0; request < s.batch && s.first_token == 0; ++request)
    s.queries.of(request, s.faults);
  int longest = 0;
  for (int row = 0; row < s.rows; ++row) {
    s.describe_row(row);
    longest = max(longest, s.lengths[row]);
  }
  const int64_t tasks = int64_t{s.rows} * ceil_div(longest, kSpanKeys);
  std::atomic<int64_t> next = 0;
  const auto threads = static_cast<int>(min<int64_t>(tasks, device.properties().compute_units));
  parallel_for(device, threads, [&](int /*thread*/) {
    for (int64_t task = next++; task < tasks; task = next++) {
      const auto row = static_cast<int>(task % s.rows);
      const auto first = static_cast<int>(task / s.rows * kSpanKeys);
      s.for_each_run(row, row + 1, first, [&](const RowRun& run) {
        const RowScorer scorer(s, run);
        for (int key = first; key < min(first + kSpanKeys, run.keys); ++key) scorer.score(key);
      });
    }
  });
}

void run_stage(const Select& s, Device& device, void* /*stream*/) {
  const SelectStage stage{s};
  for_each_row(device, s.rows, stage.items(), stage);
}

}  // namespace

Kernel select_kernel() {
  return {"cpu_select", "token selection: threads and 128-bit vectors", Platform::kCpu,
          needs_no_loading, Steps<Select>{kPortableSelect, score_rows, run_stage}};
}

}  // namespace mla::cpu
