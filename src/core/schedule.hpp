// How a call is laid over the chip and over its workspace.
#pragma once

#include "src/core/context.hpp"

namespace mla {

// A plan holds two lists of split boundaries: see store_boundary().
inline constexpr size_t kPlanBytes = sizeof(SplitBoundary) * 2 * kPlanBoundaries;

Tiling tiling_of(const Context& context, const Kernel& kernel, const Problem& problem);

// Returns the schedule of the whole batch. The caller must still set its workspace pointers.
Schedule make_schedule(const Problem& problem, const Tiling& tiling, void* plan);

// Offsets from the workspace's first aligned byte. The workspace starts with room for a plan, for
// calls that bring none.
struct WorkspaceLayout {
  static constexpr size_t kAlignment = 256;

  WorkspaceLayout(const Problem& problem, const Tiling& tiling);

  size_t partials = kPlanBytes;
  size_t partial_max;
  size_t scratch;
  size_t end;
};

}  // namespace mla
