// The two entry points of a backward pass. A `Call` is made from the context, its arguments and
// whether it will run. It has place(arrays), run(stream), and `described`, which chooses its
// kernel.
#pragma once

#include "src/api/needs.hpp"
#include "src/api/workspace.hpp"

namespace mla::api {

template <class Call>
size_t place_arrays(Call& call, void* workspace) {
  WorkspaceArrays arrays(workspace);
  call.place(arrays);
  return arrays.bytes();
}

template <class Args>
Args read_backward_args(const Args* args) {
  const Args a = read_struct("args", args);
  require_zero("reserved", a.reserved);
  return a;
}

template <class Call, class Args>
mla_status query_backward(const char* function, mla_context* context, const Args* args,
                          mla_call_info* info) {
  return guarded(function, [&] {
    const Context& ctx = open(context);
    const Args a = read_backward_args(args);
    Call call(ctx, a, false);
    const char* forced = nullptr;
    if constexpr (requires { a.kernel; }) forced = a.kernel;
    answer_query(ctx, call.described, forced, 0, place_arrays(call, nullptr), info);
  });
}

// `query` is the name of the function above.
template <class Call, class Args>
mla_status run_backward(const char* function, const char* query, mla_context* context,
                        const Args* args, void* stream) {
  return guarded(function, [&] {
    const Context& ctx = open(context);
    const Args a = read_backward_args(args);
    Call call(ctx, a, true);
    require_buffer(query, "workspace", a.workspace, a.workspace_bytes, place_arrays(call, nullptr));
    place_arrays(call, a.workspace);
    const DeviceScope scope(ctx.device(), stream);
    call.run(stream);
  });
}

// Rejects a gradient that is asked for without its input.
inline void require_input_of(const char* field, const void* gradient, const char* input_field,
                             const void* input) {
  if (gradient != nullptr && input == nullptr)
    reject("{} is {}; it must be NULL when forward->{} is", field, gradient, input_field);
}

}  // namespace mla::api
