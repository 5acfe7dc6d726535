// Launching the float form of the portable kernel, and its split-KV combine.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/split_boundaries.hpp"
#include "kernels/hip/float_attention.hpp"
#include "kernels/hip/float_form.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hip::floats {
namespace {

template <int kPanels>
__global__ __launch_bounds__(kThreads) void float_kernel(const MLA_GRID_CONSTANT Call call) {
  wait_for_prior_kernel();
  auto& smem = smem_as<SharedStorage>();
  smem.scheduler.for_each_split<true>(call, static_cast<int>(blockIdx.y),
                                      static_cast<int>(blockIdx.x), [&]() MLA_INLINE_LAMBDA {
                                        const Call& fresh = unhoisted_first_parameter(call);
                                        FloatAttention<kPanels>(fresh.p, smem).run(fresh.s);
                                      });
}

// The blocks of one row of the grid share out a source's rows, and their threads the columns.
template <class Source>
MLA_DEVICE void combine_rows(const Call& call, const Source& source, int rows) {
  for (auto row = static_cast<int>(blockIdx.x); row < rows; row += static_cast<int>(gridDim.x)) {
    for (int col = thread_index(); col < call.p.d_v; col += kThreads)
      combine_floats<1>(call.p, call.s, source, row, col, 1);
  }
}

// The grid has a row for each split boundary, of which a work item's first does the work. In
// batch-invariant mode it has a row for each request.
__global__ __launch_bounds__(kThreads) void float_combine_kernel(
    const MLA_GRID_CONSTANT Call call) {
  wait_for_prior_kernel();
  const auto index = static_cast<int>(blockIdx.y);
  if (call.p.invariant) {
    const SplitRequest request = SplitRequest::of(call.p, call.s.first_request + index);
    combine_rows(call, request, request.rows());
    return;
  }
  const SplitBoundary boundary = call.s.boundary(index);
  const BoundaryRange inside = find_boundaries(call.p, call.s, boundary);
  const SplitWorkItem work_item = SplitWorkItem::of(call.p, call.s, boundary, inside);
  if (index == inside.first) combine_rows(call, work_item, work_item.block.rows);
}

}  // namespace

std::string load(Device& device) {
  std::string reason = gpu::load(device, float_combine_kernel);
  for (const auto kernel : {float_kernel<1>, float_kernel<kWidePanels>}) {
    if (reason.empty()) reason = gpu::load(device, kernel, sizeof(SharedStorage));
  }
  return reason;
}

Tiling tiling(const Problem& p, const Device& device) {
  return {.block_rows = kSide,
          .blocks = 2 * device.properties().compute_units,
          .max_blocks_per_worker = 1,
          .work_item_cost = 1,
          .partial_bytes = value_panels(p.d_v) * sizeof(FloatPartialRow),
          .scratch_bytes = 0};
}

void attend(const Launch& launch) {
  const Schedule& s = launch.schedule;
  auto* kernel = float_kernel<1>;
  if (launch.problem.is_wide()) kernel = float_kernel<kWidePanels>;
  gpu::launch(launch.device, launch.stream,
              {dim3(s.blocks_per_worker, s.workers), kThreads, sizeof(SharedStorage)}, kernel,
              Call{launch.problem, s, {}});
}

void combine(const Launch& launch) {
  const Schedule& s = launch.schedule;
  const int sources = launch.problem.invariant ? s.end_request - s.first_request : s.workers;
  const int row_blocks = clamp(launch.device.properties().compute_units, 1, kSide);
  gpu::launch(launch.device, launch.stream, {dim3(row_blocks, sources), kThreads},
              float_combine_kernel, Call{launch.problem, s, {}});
}

}  // namespace mla::gpu::hip::floats
