// The float form of the portable kernel, for calls that 16-bit matrix instructions cannot serve
// exactly. Its functions are those of a kernel's Steps.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla::gpu::hip::floats {

inline bool is_needed(const Problem& p) {
  return p.q.format == Format::kFloat || p.has_float_output ||
         p.sources[0].rows.format == Format::kQ8 || p.sources[1].rows.format == Format::kQ8;
}

std::string load(Device& device);
Tiling tiling(const Problem& p, const Device& device);
void attend(const Launch& launch);
void combine(const Launch& launch);

}  // namespace mla::gpu::hip::floats
