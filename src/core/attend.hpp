// An attention call, from a Problem and a kernel to launches.
#pragma once

#include "src/core/schedule.hpp"

namespace mla {

// Returns a workspace size that is enough for any kernel that the context can run.
size_t workspace_bytes(const Context& context, const Problem& problem);

// The same for what a backward kernel needs for itself. A call's layout may change its kernel.
size_t scratch_bytes(const Context& context, const AttentionBackward& call);

void make_plan(const Context& context, const Kernel& kernel, const Problem& problem, void* plan,
               void* stream);

// Makes a plan in the workspace if `plan` is null.
void attend(const Context& context, const Kernel& kernel, const Problem& problem, void* plan,
            void* workspace, void* stream);

}  // namespace mla
