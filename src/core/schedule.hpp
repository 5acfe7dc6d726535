// How a call is laid over the chip and over its workspace.
#pragma once

#include "src/core/context.hpp"

namespace mla {

// Two lists of cuts: see store_boundary.
inline constexpr size_t kPlanBytes = sizeof(SplitBoundary) * 2 * kPlanBoundaries;

Tiling tiling_of(const Context& context, const Kernel& kernel, const Problem& problem);

// For the whole batch, and with no room yet for partial results.
Schedule make_schedule(const Problem& problem, const Tiling& tiling, void* plan);

// Offsets from the workspace's first aligned byte. A plan of the call's own comes first.
struct WorkspaceLayout {
  static constexpr size_t kAlignment = 256;

  WorkspaceLayout(const Problem& problem, const Tiling& tiling);

  size_t partials = kPlanBytes;
  size_t partial_max;
  size_t scratch;
  size_t end;
};

}  // namespace mla
