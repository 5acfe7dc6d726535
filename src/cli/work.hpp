// The least that a call must compute and move, for turning times into rates.
#pragma once

#include <algorithm>

#include "src/harness/generate.hpp"

namespace mla::cli {

// A copy moves as many bytes as an append or a gather of the same shape, and is their yardstick.
enum class Operation { kAttend, kAppend, kGather, kCopy };

struct Work {
  double flops = 0;  // two for each multiply-add of a visible key
  double bytes = 0;  // all that is read or written, once each

  Work(const harness::Shape& shape, std::span<const int> kv_lens,
       Operation operation = Operation::kAttend) {
    constexpr double kWide = sizeof(uint16_t);
    const double row_bytes = (shape.e4m3_q ? 1 : kWide) * shape.d_qk + kWide * shape.d_v;
    for (const int length : kv_lens) {
      if (operation != Operation::kAttend) {
        bytes += length * (token_bytes(shape) + kWide * shape.d_qk * shape.kv_heads);
        continue;
      }
      double visible = 0;
      for (int hidden = 0; hidden < shape.q_len; ++hidden) {
        visible += std::clamp(length - (shape.causal ? hidden : 0), 0,
                              shape.topk > 0 ? shape.topk : length);
      }
      flops += 2 * visible * (shape.d_qk + shape.d_v) * shape.heads;
      bytes += std::min<double>(length, visible) * token_bytes(shape) +
               (row_bytes * shape.heads + 4.0 * shape.topk) * shape.q_len;
    }
  }

  // In the cache.
  static double token_bytes(const harness::Shape& shape) {
    const int block = reference::token_bytes(shape.format);
    return 1.0 * shape.kv_heads *
           (block != 0 ? block : shape.d_qk * (reference::is_16_bit(shape.format) ? 2 : 1));
  }

  double teraflops(double seconds) const { return flops / seconds / 1e12; }
  double gigabytes(double seconds) const { return bytes / seconds / 1e9; }
};

}  // namespace mla::cli
