#include "src/core/attend.hpp"

#include <algorithm>

#include "kernels/common/scheduler/fixed_splits.hpp"
#include "src/core/cascade.hpp"
#include "src/core/kernel_table.hpp"
#include "src/core/list_unions.hpp"

namespace mla {
namespace {

// Returns the workspace that one pass may need with any kernel. The pass over a shared prefix may
// have more rows than any single request.
size_t pass_bytes(const Context& context, const Problem& problem) {
  Problem widest = problem;
  if (problem.prefix.groups > 0 && !problem.invariant) {
    widest.batch = 1;
    widest.prefix.pass = Pass::kPrefixes;
  }
  size_t bytes = 0;
  for (const Kernel& kernel : kernel_table()) {
    if (!kernel.serves<Problem>() || !context.unavailable(kernel).empty()) continue;
    bytes = std::max(bytes, WorkspaceLayout(widest, tiling_of(context, kernel, widest)).end);
  }
  return bytes;
}

// A batch-invariant call with more requests than the workspace has room for takes several launches,
// each with a plan of its own.
int launch_requests(const Problem& p) { return p.invariant ? kLaunchRequests : p.batch; }

void plan_pass(const Context& context, const Kernel& kernel, const Problem& problem, void* plan,
               void* stream) {
  Schedule schedule = make_schedule(problem, tiling_of(context, kernel, problem), plan);
  schedule.end_request = std::min(problem.batch, launch_requests(problem));
  kernel.on().plan({problem, schedule, context.device(), stream});
}

void run_pass(const Context& context, const Kernel& kernel, const Problem& problem, void* plan,
              char* workspace, void* stream, const int* is_wanted = nullptr) {
  const bool has_unions = problem.queries.union_log2 > 0;
  const Tiling tiling = tiling_of(context, kernel, problem);
  const WorkspaceLayout layout(problem, tiling);
  const int step = kernel.on().splits_kv ? launch_requests(problem) : problem.batch;
  if (step < problem.batch) plan = nullptr;

  Schedule schedule = make_schedule(problem, tiling, plan != nullptr ? plan : workspace);
  if (plan != nullptr && has_plan_notes(problem))
    schedule.spare_boundaries = reinterpret_cast<SplitBoundary*>(workspace);
  schedule.partials = workspace + layout.partials;
  schedule.partial_max = reinterpret_cast<float*>(workspace + layout.partial_max);
  schedule.scratch = workspace + layout.scratch;
  schedule.is_wanted = is_wanted;

  const Launch launch{problem, schedule, context.device(), stream};
  for (int first = 0; first < problem.batch; first += step) {
    schedule.first_request = first;
    schedule.end_request = std::min(first + step, problem.batch);
    if (plan == nullptr) kernel.on().plan(launch);
    (has_unions ? kernel.on().unions->attend : kernel.on().attend)(launch);
    if (kernel.on().combine != nullptr && (schedule.workers > 1 || problem.invariant))
      kernel.on().combine(launch);
  }
}

}  // namespace

size_t workspace_bytes(const Context& context, const Problem& problem) {
  const bool may_cascade = problem.prefix.groups > 0 && !problem.is_prefill;
  return WorkspaceLayout::kAlignment + pass_bytes(context, problem) +
         (may_cascade ? TwoPasses::states_bytes(problem) : 0);
}

size_t scratch_bytes(const Context& context, const AttentionBackward& call) {
  size_t bytes = 0;
  for (const Kernel& kernel : kernel_table()) {
    if (!kernel.serves<AttentionBackward>() || !context.unavailable(kernel).empty()) continue;
    if (const auto own_bytes = kernel.on<AttentionBackward>().scratch_bytes)
      bytes = std::max(bytes, own_bytes(call, context.device()));
  }
  return bytes;
}

void make_plan(const Context& context, const Kernel& kernel, const Problem& problem, void* plan,
               void* stream) {
  const DeviceScope scope(context.device(), stream);
  if (!cascades(problem)) {
    plan_pass(context, kernel, problem, plan, stream);
    return;
  }
  for (const Pass pass : {Pass::kPrefixes, Pass::kRest})
    plan_pass(context, kernel, cascade_pass(TwoPasses(problem, nullptr), pass), plan, stream);
}

void attend(const Context& context, const Kernel& kernel, const Problem& problem, CallMemory memory,
            void* stream) {
  void* const plan = memory.plan;
  const auto address = reinterpret_cast<uintptr_t>(memory.workspace);
  char* base = static_cast<char*>(memory.workspace) +
               (round_up(address, WorkspaceLayout::kAlignment) - address);
  const DeviceScope scope(context.device(), stream);
  const RowKernels steps = context.row_kernels();
  if (cascades(problem)) {
    const TwoPasses passes(problem, base + pass_bytes(context, problem));
    for (const Pass pass : {Pass::kPrefixes, Pass::kRest})
      run_pass(context, kernel, cascade_pass(passes, pass), plan, base, stream);
    steps.merge(passes.merge(), context.device(), stream);
  } else if (memory.unions != nullptr) {
    const ListUnions unions = place_unions(*kernel.on().unions, problem, memory.unions);
    kernel.on().unions->unite(unions, context.device(), stream);
    run_pass(context, kernel, united(unions), nullptr, base, stream, &unions.verdict->wants_unions);
    run_pass(context, kernel, problem, plan, base, stream, &unions.verdict->wants_lists);
  } else {
    run_pass(context, kernel, problem, plan, base, stream);
  }
  if (steps.repair != nullptr && kernel.on().needs_repair != nullptr &&
      kernel.on().needs_repair(problem, context.device()))
    steps.repair(problem, context.device(), stream);
}

}  // namespace mla
