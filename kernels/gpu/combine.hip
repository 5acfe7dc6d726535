// The kernels that merge divided units after an attention kernel.
//
// There is a row of blocks for each cut, and the cuts inside one unit share its output evenly. So
// every block reads about as much, whether many units were cut once or one unit many times.
//
// In batch-invariant mode the layers follow from a request's pieces alone. Its output is cut into
// strips that fill a wave, and the waves deal out the strips of all requests. Shared memory holds
// the table of those: their counts after the first barrier, and their sums after the second.
#include "kernels/gpu/combine_tasks.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/split_boundaries.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWaves = kThreads / kWaveLanes;
constexpr int kBlocksPerUnit = 3;  // that an SM or CU holds at once
// The most that the registers of so many blocks allow.
constexpr int kFanIn = 3;

struct Strips {
  SplitRequest requests[kLaunchRequests];
  int counts[kLaunchRequests];
  int firsts[kLaunchRequests + 1];
};
static_assert(kLaunchRequests < kThreads, "a thread describes a request");

__global__ __launch_bounds__(kThreads,
                             kBlocksPerUnit) void pieces_kernel(const MLA_GRID_CONSTANT Problem p,
                                                                const Schedule s,
                                                                const Divisor row_items) {
  allow_next_kernel();
  prefetch_parameter(p);
  auto& strips = shared_memory<Strips>();
  const int count = s.end_request - s.first_request;
  const int mine = thread_index();
  if (mine < count) {
    const SplitRequest split = SplitRequest::of(p, s.first_request + mine);
    strips.requests[mine] = split;
    strips.counts[mine] =
        ceil_div(split.rows() * row_items.value() << invariant_layers_log2(split.parts(), kFanIn),
                 kWaveLanes);
  }
  __syncthreads();
  if (mine <= count) {
    int sum = 0;
    for (int request = 0; request < mine; ++request) sum += strips.counts[request];
    strips.firsts[mine] = sum;
  }
  __syncthreads();

  // Neighbouring strips go to different blocks, so that even a few are spread over the chip.
  const auto blocks = static_cast<int>(gridDim.x);
  for (int strip = wave_index() * blocks + static_cast<int>(blockIdx.x);
       strip < strips.firsts[count]; strip += kWaves * blocks) {
    int request = 0;
    MLA_UNROLL
    for (int step = kLaunchRequests / 2; step > 0; step /= 2) {
      if (request + step < count && strips.firsts[request + step] <= strip) request += step;
    }
    const SplitRequest split = strips.requests[request];
    const int layers_log2 = invariant_layers_log2(split.parts(), kFanIn);
    const int width = kWaveLanes >> layers_log2;
    const int begin = (strip - strips.firsts[request]) * width;
    const int end = lesser(begin + width, split.rows() * row_items.value());
    merge_items<kFanIn>(p, s, split, row_items, {{begin, end}, layers_log2}, 0, 1);
  }
  // Or what follows in the stream could overtake the attention.
  wait_for_prior_kernel();
}

__global__ __launch_bounds__(kThreads,
                             kBlocksPerUnit) void merge_kernel(const MLA_GRID_CONSTANT Problem p,
                                                               const Schedule s,
                                                               const Divisor row_items) {
  allow_next_kernel();
  prefetch_parameter(p);
  // The attention kernel let this one start only once the plan and the offsets were in place.
  const int index = static_cast<int>(blockIdx.y) + 1;
  const Cut cut = s.cut(index);
  const CutRange cuts = find_cuts(p, s, cut);
  const SplitUnit unit = SplitUnit::of(p, s, cut, cuts);

  // If some blocks get no items, they are a cut's last, which keeps the busy ones on different SMs.
  const int items = unit.block.rows * row_items.value();
  const int share =
      round_up(ceil_div(items, greater(cuts.count, 1) * static_cast<int>(gridDim.x)), kGroupItems);
  const int begin = (static_cast<int>(blockIdx.x) * cuts.count + index - cuts.first) * share;
  const int end = lesser(begin + share, items);
  merge_items<kFanIn>(p, s, unit, row_items,
                      {{begin, end}, layers_log2_for(unit.parts(), share, kThreads)}, wave_index(),
                      kWaves);
  // One block must wait even if idle, or what follows in the stream could overtake the attention.
  if (index == 1 && blockIdx.x == 0) wait_for_prior_kernel();
}

}  // namespace

std::string load_merge(Device& device) {
  const std::string reason = gpu::load(device, merge_kernel);
  return reason.empty() ? gpu::load(device, pieces_kernel, sizeof(Strips)) : reason;
}

void merge(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  const Divisor row_items(items_in_row(p.d_v));
  const int resident = kBlocksPerUnit * launch.device.properties().compute_units;
  if (p.invariant) {
    gpu::launch(launch.device, launch.stream, {dim3(resident), kThreads, sizeof(Strips)},
                pieces_kernel, p, s, row_items);
    return;
  }
  // An item a thread, but never a second wave of blocks.
  const int cuts = s.workers - 1;
  const int row_blocks =
      clamp(resident / cuts, 1, ceil_div(s.slot_rows * row_items.value(), kThreads));
  gpu::launch(launch.device, launch.stream, {dim3(row_blocks, cuts), kThreads}, merge_kernel, p, s,
              row_items);
}

}  // namespace mla::gpu
