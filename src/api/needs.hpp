// What a call needs: the answer to its query, and the check of the memory that it is then given.
#pragma once

#include "src/api/boundary.hpp"

namespace mla::api {

template <class Call>
void answer_query(const Context& context, const Call& call, const char* forced, size_t plan_bytes,
                  size_t workspace_bytes, mla_call_info* info) {
  std::string reasons;
  const Kernel& kernel = context.select(call, forced, &reasons);
  thread_local std::string declined;
  declined.swap(reasons);
  write_struct("info", info,
               {.struct_size = 0,
                .reserved = 0,
                .plan_bytes = plan_bytes,
                .workspace_bytes = workspace_bytes,
                .kernel = kernel.name,
                .declined = declined.c_str()});
}

// `query` is the function that gives the size.
inline void require_buffer(const char* query, const char* field, const void* pointer,
                           uint64_t bytes, size_t needed) {
  require_aligned(field, require_pointer(field, pointer), kChunkBytes);
  if (bytes < needed)
    reject("{}_bytes is {}; this call needs {} (see {})", field, bytes, needed, query);
}

}  // namespace mla::api
