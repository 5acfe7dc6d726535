#include "src/core/attend.hpp"

#include <algorithm>

#include "src/core/kernel_table.hpp"

namespace mla {
namespace {

constexpr size_t kPieceAlignment = 256;

Tiling tiling_of(const Context& context, const Kernel& kernel, const Problem& problem) {
  Tiling tiling = kernel.tiling(problem, context.device());
  tiling.blocks = std::min(tiling.blocks, kPlanCuts);
  return tiling;
}

// A gang covers all of a request's rows if it can, since each further group reads the keys again.
// With more rows than that the work is compute-bound, and what counts is leaving no block idle.
int choose_gang(const Problem& p, const Tiling& tiling) {
  const int row_blocks = ceil_div(p.typical_rows(), tiling.block_rows);
  const int largest = std::min(tiling.max_gang, tiling.blocks);
  if (row_blocks <= largest / 2) return std::max(row_blocks, 1);

  const auto busy_blocks = [&](int gang) {
    const int workers = tiling.blocks / gang;
    return static_cast<double>(workers) * row_blocks / ceil_div(row_blocks, gang);
  };
  int best = std::max(largest / 2, 1);
  for (int gang = best + 1; gang <= std::min(largest, row_blocks); ++gang) {
    if (busy_blocks(gang) > busy_blocks(best)) best = gang;
  }
  return best;
}

Schedule make_schedule(const Problem& p, const Tiling& tiling, void* plan) {
  Schedule s;
  s.gang = choose_gang(p, tiling);
  s.workers = tiling.blocks / s.gang;
  s.block_rows = tiling.block_rows;
  s.group_rows = Divisor(s.gang * s.block_rows);
  s.query_groups = Divisor(ceil_div(p.queries.heads_per_kv.value(), s.group_rows.value()));
  s.unit_cost = tiling.unit_cost;
  s.cuts = static_cast<Cut*>(plan);
  s.slot_rows = std::min(s.group_rows.value(), p.queries.max_rows());
  return s;
}

// Offsets from the workspace's first aligned byte. A plan of the call's own comes first.
struct WorkspaceLayout {
  explicit WorkspaceLayout(const Tiling& tiling) {
    // Two slots a worker, however the blocks are ganged.
    const size_t rows = size_t{2} * tiling.blocks * tiling.block_rows;
    partial_lse = partials + round_up(rows * tiling.partial_bytes, kPieceAlignment);
    partial_max = partial_lse + round_up(rows * sizeof(float), kPieceAlignment);
    scratch = partial_max + round_up(rows * sizeof(float), kPieceAlignment);
    bytes = kPieceAlignment + scratch + tiling.blocks * tiling.scratch_bytes;
  }

  size_t partials = kPlanBytes;
  size_t partial_lse;
  size_t partial_max;
  size_t scratch;
  size_t bytes;  // with room to align
};

}  // namespace

size_t workspace_bytes(const Context& context, const Problem& problem) {
  size_t bytes = 0;
  for (const Kernel& kernel : kernel_table()) {
    if (!context.unavailable(kernel).empty()) continue;
    bytes = std::max(bytes, WorkspaceLayout(tiling_of(context, kernel, problem)).bytes);
  }
  return bytes;
}

void make_plan(const Context& context, const Kernel& kernel, const Problem& problem, void* plan,
               void* stream) {
  const Schedule schedule = make_schedule(problem, tiling_of(context, kernel, problem), plan);
  const DeviceScope scope(context.device());
  kernel.plan({problem, schedule, nullptr, context.device(), stream});
}

void attend(const Context& context, const Kernel& kernel, const Problem& problem, void* plan,
            void* workspace, void* stream) {
  const Tiling tiling = tiling_of(context, kernel, problem);
  const WorkspaceLayout layout(tiling);
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  char* base = static_cast<char*>(workspace) + (round_up(address, kPieceAlignment) - address);

  Schedule schedule = make_schedule(problem, tiling, plan != nullptr ? plan : base);
  schedule.partials = base + layout.partials;
  schedule.partial_lse = reinterpret_cast<float*>(base + layout.partial_lse);
  schedule.partial_max = reinterpret_cast<float*>(base + layout.partial_max);

  const DeviceScope scope(context.device());
  const Launch launch{problem, schedule, base + layout.scratch, context.device(), stream};
  if (plan == nullptr) kernel.plan(launch);
  kernel.attend(launch);
  if (schedule.workers > 1) kernel.merge(launch);
}

}  // namespace mla
