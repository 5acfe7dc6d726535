// The least that a call must compute and move, for turning times into rates.
#pragma once

#include <algorithm>

#include "src/harness/generate.hpp"

namespace mla::cli {

// A copy moves as many bytes as an append or a gather of the same shape, and is their yardstick.
enum class Operation { kAttend, kAppend, kGather, kCopy, kSelect, kVsa, kScan, kPrepare, kLayer };

inline constexpr int kBlockKeys = 64;

struct Work {
  double flops = 0;  // two for each multiply-add of a visible key
  double bytes = 0;  // all that is read or written, once each

  Work() = default;
  Work(const harness::Shape& shape, std::span<const int> kv_lens,
       Operation operation = Operation::kAttend) {
    constexpr double kWide = sizeof(uint16_t);
    const double out_bytes = shape.float_out ? sizeof(float) : kWide;
    const double row_bytes = (shape.e4m3_q ? 1 : out_bytes) * shape.d_qk + out_bytes * shape.d_v;
    for (size_t request = 0; const int length : kv_lens) {
      if (operation != Operation::kAttend) {
        bytes += length * (token_bytes(shape) + kWide * shape.d_qk * shape.kv_heads);
        continue;
      }
      const int q_len = shape.queries_of(request++);
      const bool has_window = shape.mask == MLA_MASK_WINDOW;
      const bool is_causal = shape.causal || shape.causal_lists || has_window;
      double visible = 0;
      for (int hidden = 0; hidden < q_len; ++hidden)
        visible += std::clamp(length - (is_causal ? hidden : 0), 0, most_keys(shape, length));
      const int listed = shape.second.ratio > 0 ? length / shape.second.ratio : shape.second.topk;
      const double second = 1.0 * q_len * std::min(length, listed);
      flops += 2 * (visible + second) * (shape.d_qk + shape.d_v) * shape.heads;
      int reach = has_window ? std::min(length, shape.window_left + q_len) : length;
      if (shape.bias.values == harness::BiasValues::kBand) reach /= harness::kBiasBands;
      if (shape.bias.format != 0)
        bytes += (shape.bias.format == MLA_FORMAT_FP32 ? 2 * kWide : kWide) * length * q_len *
                 (shape.bias.by_head ? shape.heads : 1);
      bytes += std::min<double>(reach, visible) * token_bytes(shape) +
               (row_bytes * shape.heads + 4.0 * (shape.topk + shape.second.topk)) * q_len;
      if (second > 0)
        bytes += std::min<double>(length, second) * token_bytes(shape, shape.second.format);
    }
    for (const harness::Group& group : shape.groups)
      bytes -= (group.requests - 1.0) * group.length * token_bytes(shape);
  }

  // That one query of a request sees.
  static int most_keys(const harness::Shape& shape, int length) {
    if (shape.mask == MLA_MASK_WINDOW) length = std::min(length, shape.window_left + 1);
    if (shape.bias.values == harness::BiasValues::kBand) length /= harness::kBiasBands;
    const int listed = shape.topk + shape.block_list * kBlockKeys;
    return listed > 0 ? std::min(length, listed) : length;
  }

  // Of its keys and values.
  static double token_bytes(const harness::Shape& shape) {
    return token_bytes(shape, shape.format);
  }
  static double token_bytes(const harness::Shape& shape, mla_format format) {
    if (shape.keys != harness::Keys::kPaged) return 2.0 * shape.kv_heads * (shape.d_qk + shape.d_v);
    return (reference::is_16_bit(format) ? 2.0 : 1.0) * shape.kv_heads *
           reference::row_elements(format, shape.d_qk);
  }

  double teraflops(double seconds) const { return flops / seconds / 1e12; }
  double gigabytes(double seconds) const { return bytes / seconds / 1e9; }
};

}  // namespace mla::cli
