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

struct CallMemory {
  void* plan;  // if it is null, the call makes one in the workspace
  void* workspace;
  void* unions = nullptr;  // room for unions of lists, if the call takes them
};

void attend(const Context& context, const Kernel& kernel, const Problem& problem, CallMemory memory,
            void* stream);

}  // namespace mla
