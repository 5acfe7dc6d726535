// Which calls take unions of lists, and how those are laid out. list_unions.hpp under kernels
// describes the method.
#pragma once

#include "kernels/common/scheduler/list_unions.hpp"
#include "src/core/context.hpp"

namespace mla {

// Returns the workspace that a call's unions may need with any kernel and layout.
size_t union_bytes(const Context& context, const Problem& p);

bool takes_unions(const Context& context, const Kernel& kernel, const Problem& p);

// `room` has union_bytes().
ListUnions place_unions(const UnionSteps& steps, const Problem& p, void* room);

// Returns the call over the unions.
Problem united(const ListUnions& unions);

}  // namespace mla
