// The cache operators of each back end. One kernel of each serves every format and layout.
#pragma once

#include "kernels/ops/cache/append.hpp"
#include "kernels/ops/cache/gather.hpp"
#include "src/runtime/device.hpp"

namespace mla::cpu {
void append(const Append& a, Device& device, void* stream);
void gather(const Gather& g, Device& device, void* stream);
}  // namespace mla::cpu

namespace mla::gpu {
// Returns why the device cannot run the two below, or "".
std::string load_cache_operators(Device& device);
void append(const Append& a, Device& device, void* stream);
void gather(const Gather& g, Device& device, void* stream);
}  // namespace mla::gpu
