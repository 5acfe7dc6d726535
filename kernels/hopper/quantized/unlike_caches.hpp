// Two caches that hopper_quantized cannot read together, such as bf16 beside FP8. Either
// hopper_wgmma dequantizes one of them as it loads it, or each gets a pass of its own kernel and a
// third launch merges their states. Both passes follow one plan.
#pragma once

#include "kernels/common/kernel.hpp"
#include "kernels/ops/merge/call_states.hpp"

namespace mla::gpu::hopper::quantized {

// Whether the call has two such caches. A kernel reads two 16-bit caches, or two of block formats
// whose scales are alike.
inline bool has_unlike_caches(const Problem& p) {
  const QuantizedTensor& first = p.sources[0].rows;
  const QuantizedTensor& second = p.sources[1].rows;
  if (p.source_count == 1 || (is_16_bit(first.format) && is_16_bit(second.format))) return false;
  return !packing_of(first.format).is_block() || !packing_of(second.format).is_block() ||
         (first.scheme.scale == Code::kFloat) != (second.scheme.scale == Code::kFloat);
}

// Whether the call has two such caches, and hopper_wgmma cannot read them either. That takes a bf16
// cache beside a 512-wide one whose values bf16 holds exactly: see wgmma/fp8_rows.cuh.
inline bool needs_two_passes(const Problem& p) {
  const auto suits = [](const QuantizedTensor& rows) {
    return rows.format == Format::kBf16 ||
           (rows.scheme.latent == Code::kE4m3 && rows.scheme.scale == Code::kE8m0);
  };
  return has_unlike_caches(p) && !(suits(p.sources[0].rows) && suits(p.sources[1].rows));
}

// Returns the call with only one of its caches. The mask applies to the first alone.
inline Problem only_cache(Problem p, int index) {
  if (index > 0) {
    p.sources[0] = p.sources[1];
    p.mask = {};
  }
  p.sources[1] = {};
  p.source_count = 1;
  return p;
}

// Runs one of a kernel's steps for such a call, with the schedule of the whole.
inline void run_on(const Problem& pass, const Launch& whole, void (*step)(const Launch&)) {
  Schedule s = whole.schedule;
  s.is_plain = pass.needs_only_plain();
  s.is_simple = pass.needs_only_simple();
  step({pass, s, whole.device, whole.stream});
}

}  // namespace mla::gpu::hopper::quantized
