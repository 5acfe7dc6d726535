// The least that a call must compute and move, for turning times into rates.
#pragma once

#include <algorithm>

#include "src/harness/generate.hpp"

namespace mla::cli {

struct Work {
  double flops = 0;  // two for each multiply-add of a visible key
  double bytes = 0;  // the keys, queries and outputs, once each

  Work(const harness::Shape& shape, std::span<const int> kv_lens) {
    const double widths = shape.d_qk + shape.d_v;
    for (const int length : kv_lens) {
      for (int hidden = 0; hidden < shape.q_len; ++hidden) {
        flops += 2 * widths * shape.heads * std::max(length - (shape.causal ? hidden : 0), 0);
      }
      const double key_values = static_cast<double>(length) * shape.kv_heads * shape.d_qk;
      bytes += (key_values + widths * shape.q_len * shape.heads) * sizeof(uint16_t);
    }
  }

  double teraflops(double seconds) const { return flops / seconds / 1e12; }
  double gigabytes(double seconds) const { return bytes / seconds / 1e9; }
};

}  // namespace mla::cli
