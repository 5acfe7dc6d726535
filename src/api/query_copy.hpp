// Replacing an attention call's unaligned queries by an aligned copy in its workspace.
#pragma once

#include "src/core/context.hpp"

namespace mla::api {

// Whether every row of q, the keys and out is whole, aligned 16-byte chunks.
bool has_aligned_rows(const Problem& p);

// Returns the workspace that a copy would take, or 0 if the call gains nothing by one.
size_t query_copy_bytes(const Context& context, const Problem& p);

// Returns the call with its queries in a copy that starts at `room`, which may be null for a call
// that is not run.
Problem with_query_copy(Problem p, char* room);

// Launches the copy from the queries of `given` to those of `copied`.
void copy_queries(const Context& context, const Problem& given, const Problem& copied,
                  void* stream);

}  // namespace mla::api
