// The commands of the mla program. Each returns whether every result passed its accuracy check, and
// throws if it cannot run.
#pragma once

#include <span>
#include <string>

namespace mla::cli {

using Arguments = std::span<const std::string>;

bool run_info(Arguments arguments);
bool run_demo(Arguments arguments);
bool run_check(Arguments arguments);
bool run_bench(Arguments arguments);
bool run_sweep(Arguments arguments);

}  // namespace mla::cli
