// Every kernel in this build. Those of each operator are in order from the fastest to the most
// general.
#pragma once

#include <span>

#include "kernels/common/kernel.hpp"

namespace mla {

std::span<const Kernel> kernel_table();

}  // namespace mla
