// Cascade attention: a call with a shared prefix runs as two passes, each of which leaves an output
// and an LSE in the workspace, and a merge of those.
#pragma once

#include "kernels/ops/merge/call_states.hpp"

namespace mla {

// Whether a call has a shared prefix and is of a kind that uses it.
bool cascades(const Problem& problem);

// Returns one pass of such a call.
Problem cascade_pass(const TwoPasses& passes, Pass which);

}  // namespace mla
