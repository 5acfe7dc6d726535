// Entry points for attention.
#include "src/api/attention.hpp"

#include "src/api/needs.hpp"
#include "src/api/query_copy.hpp"
#include "src/core/attend.hpp"
#include "src/core/list_unions.hpp"

using namespace mla;
using namespace mla::api;

namespace {

void require_plan_outside_workspace(const mla_attention_args& a, size_t workspace_used) {
  const auto plan = reinterpret_cast<uintptr_t>(a.plan);
  const auto workspace = reinterpret_cast<uintptr_t>(a.workspace);
  if (plan < workspace + workspace_used && workspace < plan + kPlanBytes) {
    reject("plan is {}, which overlaps the workspace; it needs memory of its own", a.plan);
  }
}

// Returns the call as the kernels will get it, given a workspace of the size that its query asks
// for.
Problem as_served(const Context& context, const Problem& problem) {
  return query_copy_bytes(context, problem) > 0 ? with_query_copy(problem, nullptr) : problem;
}

void query(Call call, const Context& context, const mla_attention_args& a, mla_call_info* info) {
  const auto [problem, window] = describe(a, call, Needs::kShapes, context.device().faults());
  answer_query(context, as_served(context, problem), a.kernel,
               call == Call::kDecode ? kPlanBytes : 0,
               window.bytes() + query_copy_bytes(context, problem) + union_bytes(context, problem) +
                   workspace_bytes(context, problem),
               info);
}

void run(Call call, const Context& context, const mla_attention_args& a, void* stream) {
  run_attention(call, context, a, describe(a, call, Needs::kTensors, context.device().faults()), {},
                stream);
}

}  // namespace

// The workspace holds a window's lists, then any copy of the queries, then any unions of lists, and
// then what the kernel needs. The copy and the unions only make a call faster, so it does without
// them if a workspace that was sized for another call has no room.
bool mla::api::run_attention(Call call, const Context& context, const mla_attention_args& a,
                             Attention attention, const OutputCast& cast, void* stream) {
  auto& [given, window] = attention;
  const size_t least =
      given.queries.tokens > 0 ? window.bytes() + workspace_bytes(context, given) : 0;
  char* const room =
      a.workspace != nullptr ? static_cast<char*>(a.workspace) + window.bytes() : nullptr;
  size_t copy_bytes = query_copy_bytes(context, given);
  if (a.workspace_bytes < least + copy_bytes) copy_bytes = 0;
  Problem problem = copy_bytes > 0 ? with_query_copy(given, room) : given;
  const Kernel& kernel = context.select(problem, a.kernel);
  if (problem.queries.tokens == 0) return false;
  size_t list_bytes = takes_unions(context, kernel, problem) ? union_bytes(context, problem) : 0;
  if (a.workspace_bytes < least + copy_bytes + list_bytes) list_bytes = 0;
  const size_t workspace_used = least + copy_bytes + list_bytes;
  const char* sizer = call == Call::kDecode ? "mla_decode_query" : "mla_prefill_query";
  require_buffer(sizer, "workspace", a.workspace, a.workspace_bytes, workspace_used);
  void* plan = call == Call::kDecode ? a.plan : nullptr;
  if (plan != nullptr) {
    require_buffer(sizer, "plan", plan, a.plan_bytes, kPlanBytes);
    require_plan_outside_workspace(a, workspace_used);
  }
  if (window.size > 0) {
    window.place(a.workspace, problem);
    const DeviceScope scope(context.device(), stream);
    context.row_kernels().list_window(window, context.device(), stream);
  }
  if (copy_bytes > 0) copy_queries(context, given, problem, stream);
  if (cast.exists() && list_bytes == 0 && kernel.on().casts != nullptr &&
      kernel.on().casts(problem, context.device()))
    problem.cast = cast;
  attend(context, kernel, problem,
         {plan, room + copy_bytes + list_bytes, list_bytes > 0 ? room + copy_bytes : nullptr},
         stream);
  return problem.cast.exists();
}

mla_status mla_decode_query(mla_context* context, const mla_attention_args* args,
                            mla_call_info* info) {
  return guarded(__func__,
                 [&] { query(Call::kDecode, open(context), read_struct("args", args), info); });
}

mla_status mla_get_sched_meta(mla_context* context, const mla_attention_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const mla_attention_args a = read_struct("args", args);
    const Problem problem =
        as_served(ctx, describe(a, Call::kDecode, Needs::kLengths, ctx.device().faults()).problem);
    const Kernel& kernel = ctx.select(problem, a.kernel);
    if (problem.queries.tokens == 0) return;
    require_buffer("mla_decode_query", "plan", a.plan, a.plan_bytes, kPlanBytes);
    make_plan(ctx, kernel, problem, a.plan, stream);
  });
}

mla_status mla_decode(mla_context* context, const mla_attention_args* args, void* stream) {
  return guarded(__func__,
                 [&] { run(Call::kDecode, open(context), read_struct("args", args), stream); });
}

mla_status mla_prefill_query(mla_context* context, const mla_attention_args* args,
                             mla_call_info* info) {
  return guarded(__func__,
                 [&] { query(Call::kPrefill, open(context), read_struct("args", args), info); });
}

mla_status mla_prefill(mla_context* context, const mla_attention_args* args, void* stream) {
  return guarded(__func__,
                 [&] { run(Call::kPrefill, open(context), read_struct("args", args), stream); });
}
