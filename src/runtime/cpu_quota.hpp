// The CPU time that Linux control groups allow this process, as in a container with a CPU limit.
#pragma once

#include <string>

namespace mla {

// The tightest quota of the process's cgroups and their ancestors, in cores; infinity if there is
// none. `root` is prepended to every path, for tests.
double cpu_quota(const std::string& root = "");

}  // namespace mla
