// The split-KV combine, as a launch of its own after an attention kernel.
//
// The grid has a row of blocks for each split boundary, and the boundaries inside one work item
// share its output evenly. So every block reads about as much, whether many items were split once
// or one item many times.
//
// In batch-invariant mode, the order of summation must follow from a request's fixed-size splits
// alone. Each request's output is divided into groups of tasks that fill a wave, and the waves
// share out the groups of all requests. Smem holds the table of those groups: their counts are
// valid after the first barrier, and their prefix sums after the second.
#include "kernels/gpu/combine_tasks.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/split_boundaries.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWaves = kThreads / kWaveLanes;
constexpr int kResidentBlocks = 3;  // blocks that an SM or CU holds at once
// The parts that a lane loads at once. The registers of kResidentBlocks blocks allow no more.
constexpr int kFanIn = 3;

struct TaskGroups {
  SplitRequest requests[kLaunchRequests];
  int counts[kLaunchRequests];
  int firsts[kLaunchRequests + 1];
};
static_assert(kLaunchRequests < kThreads, "a thread describes a request");

__global__ __launch_bounds__(kThreads, kResidentBlocks) void fixed_split_combine_kernel(
    const MLA_GRID_CONSTANT Problem p, const Schedule s, const Divisor row_tasks) {
  allow_next_kernel();
  prefetch_parameter(p);
  auto& groups = smem_as<TaskGroups>();
  const int count = s.end_request - s.first_request;
  const int mine = thread_index();
  if (mine < count) {
    const SplitRequest source = SplitRequest::of(p, s.first_request + mine);
    groups.requests[mine] = source;
    groups.counts[mine] =
        ceil_div(source.rows() * row_tasks.value() << invariant_layers_log2(source.parts(), kFanIn),
                 kWaveLanes);
  }
  __syncthreads();
  if (mine <= count) {
    int sum = 0;
    for (int request = 0; request < mine; ++request) sum += groups.counts[request];
    groups.firsts[mine] = sum;
  }
  __syncthreads();

  // Neighbouring groups go to different blocks, so that even a few are spread over the chip.
  const auto blocks = static_cast<int>(gridDim.x);
  for (int group = wave_index() * blocks + static_cast<int>(blockIdx.x);
       group < groups.firsts[count]; group += kWaves * blocks) {
    int request = 0;
    MLA_UNROLL
    for (int step = kLaunchRequests / 2; step > 0; step /= 2) {
      if (request + step < count && groups.firsts[request + step] <= group) request += step;
    }
    const SplitRequest source = groups.requests[request];
    const int layers_log2 = invariant_layers_log2(source.parts(), kFanIn);
    const int width = kWaveLanes >> layers_log2;
    const int begin = (group - groups.firsts[request]) * width;
    const int end = min(begin + width, source.rows() * row_tasks.value());
    combine_tasks<kFanIn>(p, s, source, row_tasks, {{begin, end}, layers_log2}, 0, 1);
  }
  // Without this wait, later work in the stream could overtake the attention kernel.
  wait_for_prior_kernel();
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void split_kv_combine_kernel(
    const MLA_GRID_CONSTANT Problem p, const Schedule s, const Divisor row_tasks) {
  allow_next_kernel();
  prefetch_parameter(p);
  // The attention kernel let this one start only once the plan and the offsets were in place.
  const int index = static_cast<int>(blockIdx.y) + 1;
  const SplitBoundary boundary = s.boundary(index);
  const BoundaryRange boundaries = find_boundaries(p, s, boundary);
  const SplitWorkItem work_item = SplitWorkItem::of(p, s, boundary, boundaries);

  // Any blocks without tasks are the last of their row, which keeps the busy ones on different SMs.
  const int tasks = work_item.block.rows * row_tasks.value();
  const int share = round_up(
      ceil_div(tasks, max(boundaries.count, 1) * static_cast<int>(gridDim.x)), kGroupTasks);
  const int begin =
      (static_cast<int>(blockIdx.x) * boundaries.count + index - boundaries.first) * share;
  const int end = min(begin + share, tasks);
  combine_tasks<kFanIn>(p, s, work_item, row_tasks,
                        {{begin, end}, layers_log2_for(work_item.parts(), share, kThreads)},
                        wave_index(), kWaves);
  // One block must wait even if idle, or what follows in the stream could overtake the attention.
  if (index == 1 && blockIdx.x == 0) wait_for_prior_kernel();
}

}  // namespace

std::string load_combine(Device& device) {
  const std::string reason = gpu::load(device, split_kv_combine_kernel);
  return reason.empty() ? gpu::load(device, fixed_split_combine_kernel, sizeof(TaskGroups))
                        : reason;
}

void combine(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  const Divisor row_tasks(tasks_in_row(p.d_v));
  const int resident = kResidentBlocks * launch.device.properties().compute_units;
  if (p.invariant) {
    gpu::launch(launch.device, launch.stream, {dim3(resident), kThreads, sizeof(TaskGroups)},
                fixed_split_combine_kernel, p, s, row_tasks);
    return;
  }
  // Launch a thread for each task, but no more blocks than are resident at once.
  const int boundaries = s.workers - 1;
  const int row_blocks =
      clamp(resident / boundaries, 1, ceil_div(s.slot_rows * row_tasks.value(), kThreads));
  gpu::launch(launch.device, launch.stream, {dim3(row_blocks, boundaries), kThreads},
              split_kv_combine_kernel, p, s, row_tasks);
}

}  // namespace mla::gpu
