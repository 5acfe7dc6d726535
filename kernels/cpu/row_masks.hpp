// Which keys the query rows of a CPU split see, and with what bias.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/common/scheduler/split.hpp"
#include "kernels/cpu/simd.hpp"

namespace mla::cpu {

inline constexpr int kQueryTiles = 8;
inline constexpr int kBlockRows = kQueryTiles * kQueryTileRows;

// Converts a row of bf16, fp16 or float values to floats.
inline void read_floats(const Simd& simd, Code code, const char* from, float* to, int count) {
  if (code == Code::kFloat) {
    std::memcpy(to, from, count * sizeof *to);
  } else {
    (code == Code::kBf16 ? simd.bf16_to_floats : simd.fp16_to_floats)(from, to, count);
  }
}

// The mask of a split's rows over up to kTileKeys consecutive keys. A word has a bit for each key.
struct PartMask {
  uint64_t seen[kBlockRows];
  uint64_t seen_by_any;
  uint64_t seen_by_all;
  // A row's bias, or null if that only hides keys, as a framework's attention mask does.
  const float* bias[kBlockRows];
  float bias_values[kBlockRows][kTileKeys];
};

class RowMasks {
 public:
  // `rows` includes those that pad the last query tile, which count as the split's last row.
  void start(const Problem& p, const Split& split, int rows) {
    rows_ = rows;
    first_position_ = split.visibility.keys.begin;
    for (int row = 0; row < rows; ++row) {
      views_[row] = split.view(p, row);
      if (!p.bias.exists()) continue;
      const RowIndex at = split.bias_row(p, row);
      bias_rows_[row] = at.token < p.bias.q_len ? p.bias.values.row(at) : nullptr;
    }
  }

  // Fills `mask` for the first keys of a run.
  void read(const Problem& p, const Simd& simd, const KeyRun& run, PartMask& mask) const {
    const uint64_t in_run = low_bits(run.end - run.begin);
    mask.seen_by_any = 0;
    mask.seen_by_all = UINT64_MAX;
    BiasPart bias{};
    for (int row = 0; row < rows_; ++row) {
      uint64_t seen = views_[row].seen(run.begin) & in_run;
      mask.bias[row] = nullptr;
      if (p.bias.exists()) {
        // The heads of a token often share one row of the bias.
        if (row == 0 || bias_rows_[row] != bias_rows_[row - 1])
          bias = read_bias(p.bias, simd, bias_rows_[row], run.begin - first_position_,
                           mask.bias_values[row]);
        if ((seen & ~bias.in_array) != 0) p.faults.raise(Fault::kExtent);
        seen &= bias.summary.visible;
        if (bias.summary.adds) mask.bias[row] = bias.values;
      }
      mask.seen[row] = seen;
      mask.seen_by_any |= seen;
      mask.seen_by_all &= seen;
    }
  }

 private:
  struct BiasPart {
    const float* values;
    uint64_t in_array;  // the keys that the bias reaches; the others get 0
    BiasSummary summary;
  };

  // Converts a row's bias from key `first`, which is negative if the tile starts before its
  // request.
  static BiasPart read_bias(const Bias& bias, const Simd& simd, const char* row, int first,
                            float (&values)[kTileKeys]) {
    const int begin = clamp(-first, 0, kTileKeys);
    const int end = row != nullptr ? clamp(bias.kv_len - first, begin, kTileKeys) : begin;
    if (end - begin < kTileKeys) std::ranges::fill(values, 0);
    if (begin < end)
      read_floats(simd, bias.code, row + int64_t{first + begin} * (bits_of(bias.code) / 8),
                  values + begin, end - begin);
    return {values, low_bits(end) & ~low_bits(begin), simd.summarize_bias(values)};
  }

  int rows_;
  int first_position_;  // of the request's first key, from which the bias counts
  RowView views_[kBlockRows];
  const char* bias_rows_[kBlockRows];  // null for a query that is past the array
};

}  // namespace mla::cpu
