// Every kernel in this build, each operator's fastest first.
#pragma once

#include <span>

#include "kernels/common/kernel.hpp"

namespace mla {

std::span<const Kernel> kernel_table();

}  // namespace mla
