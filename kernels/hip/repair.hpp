// The step that follows a GPU attention kernel, so that no hidden key can reach a row.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "src/runtime/device.hpp"

namespace mla::gpu::hip {

// Returns why the device cannot run repair(), or "".
std::string load_repair(Device& device);

// Recomputes the rows of the output that a hidden NaN or infinity has spoilt. It launches nothing
// if the call's kernel reads no hidden key.
void repair(const Problem& p, Device& device, void* stream);

}  // namespace mla::gpu::hip
