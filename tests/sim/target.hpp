// The GPUs that the wave simulator can be.
#pragma once

#include <mla/mla.h>

#include <cstddef>
#include <string_view>

#pragma GCC visibility push(default)

namespace mla::sim {

inline constexpr int kMostLanes = 64;

struct Target {
  const char* name;
  int lanes;
  size_t lds_bytes;
  int lds_banks;
  mla_encoding fp8;         // of its e4m3 instructions, if it has any
  bool flushes_subnormals;  // of 16-bit matrix operands
};

// The one that the loaded libmla was compiled for, which says so as it loads.
const Target& target();
void choose_target(const char* name);

}  // namespace mla::sim

#pragma GCC visibility pop
