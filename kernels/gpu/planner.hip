// The planner on a GPU, as one block. Each thread sums the cost of a run of requests, and a block
// scan in smem turns those sums into starting costs. Each thread then finds the run and the request
// of one split boundary. In batch-invariant mode, each thread tries one of the load balancer's
// limits instead.
#include "kernels/common/scheduler/load_balancer.hpp"
#include "kernels/common/scheduler/planner.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/plan_notes.hpp"
#include "kernels/gpu/wave.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

// The block scan has two levels of this fan-out, so that it takes two barriers.
constexpr int kFanOut = 16;
constexpr int kThreads = kFanOut * kFanOut;

struct SharedStorage {
  Cost run_costs[kThreads];
  Cost fan_costs[kFanOut];
  int64_t run_starts[kThreads];
};

MLA_DEVICE Cost sum_first(const Cost* costs, int count) {
  Cost sum;
  MLA_UNROLL
  for (int i = 0; i < kFanOut; ++i) {
    if (i < count) sum.add(costs[i]);
  }
  return sum;
}

// Returns the last run that starts at or before `cost`.
MLA_DEVICE int find_run(const SharedStorage& smem, int64_t cost) {
  int run = 0;
  MLA_UNROLL
  for (int step = kThreads / 2; step > 0; step /= 2) {
    if (smem.run_starts[run + step] <= cost) run += step;
  }
  return run;
}

// Fills run_starts, and returns the cost of the batch.
MLA_DEVICE Cost scan_runs(const Problem& p, const Schedule& s, Pricing pricing, int run_length) {
  auto& smem = smem_as<SharedStorage>();
  const int thread = thread_index();
  Cost cost;
  const int first = s.first_request + thread * run_length;
  const int end = min(first + run_length, s.end_request);
  for (int request = first; request < end; ++request) {
    cost.add(RequestCost(p, s, pricing, request).cost());
  }
  smem.run_costs[thread] = cost;
  __syncthreads();
  const int place = thread % kFanOut;
  const Cost before_in_fan = sum_first(&smem.run_costs[thread - place], place);
  cost.add(before_in_fan);
  if (place == kFanOut - 1) smem.fan_costs[thread / kFanOut] = cost;
  __syncthreads();
  smem.run_starts[thread] = sum_first(smem.fan_costs, thread / kFanOut).total + before_in_fan.total;
  return sum_first(smem.fan_costs, kFanOut);
}

MLA_DEVICE void write_boundaries(const Problem& p, const Schedule& s) {
  const auto& smem = smem_as<SharedStorage>();
  const int run_length = ceil_div(s.end_request - s.first_request, kThreads);

  static_assert(kShareNote < kThreads, "a thread writes at most one note");
  float note = 0;
  if (thread_index() < kNotedSlots && has_plan_notes(p))
    note = load_of_slot(p, s, thread_index(), [](const int32_t* from) { return *from; });

  const Shares shares(p, s, [&](Pricing pricing) {
    const Cost cost = scan_runs(p, s, pricing, run_length);
    // The first pricing counts tiles.
    if (thread_index() == kShareNote && note == 0)
      note = static_cast<float>(cost.total) * fast_reciprocal(static_cast<float>(s.workers));
    return cost;
  });
  __syncthreads();
  for (int index = thread_index(); index < kPlanBoundaries; index += kThreads, note = 0) {
    const int run = index < shares.count() ? find_run(smem, shares.start(index)) : 0;
    BoundaryFinder finder{s.first_request + run * run_length, smem.run_starts[run]};
    SplitBoundary boundary = finder.advance_to(p, s, shares, index);
    boundary.note = note;
    if (p.cast.exists()) boundary.tile = 0;  // a combine writes only 16-bit outputs
    store_boundary(p, s, index, boundary);
  }
}

__global__ __launch_bounds__(kThreads, 1) void plan_kernel(const MLA_GRID_CONSTANT Problem p,
                                                           const Schedule s) {
  prefetch_parameter(p);
  wait_for_prior_kernel();
  allow_next_kernel();
  if (s.is_wanted == nullptr || *s.is_wanted != 0) write_boundaries(p, s);
}

struct BalancerStorage {
  RequestLoad requests[kLaunchRequests];
  WorkerFill fills[kLaunchRequests];
  int busy;
};

__global__ __launch_bounds__(kThreads) void load_balance_kernel(const MLA_GRID_CONSTANT Problem p,
                                                                const Schedule s) {
  static_assert(kThreads == LoadBalancer::kLimits && kThreads >= kLaunchRequests,
                "a thread for each");
  prefetch_parameter(p);
  wait_for_prior_kernel();
  allow_next_kernel();
  auto& smem = smem_as<BalancerStorage>();
  const int thread = thread_index();
  if (s.first_request + thread < s.end_request)
    smem.requests[thread] = RequestLoad::of(p, s, s.first_request + thread);
  __syncthreads();
  const int too_low =
      __syncthreads_count(LoadBalancer(s, smem.requests, thread).assign(nullptr) > s.workers);
  const LoadBalancer balancer(s, smem.requests, min(too_low, LoadBalancer::kLimits - 1));
  if (thread == 0) smem.busy = min(balancer.assign(smem.fills), s.workers);
  __syncthreads();
  for (int index = thread; index < kPlanBoundaries; index += kThreads)
    store_boundary(p, s, index,
                   index < smem.busy ? balancer.boundary(s, smem.fills, index) : s.last_boundary());
}

}  // namespace

std::string load_plan(Device& device) {
  const std::string reason = gpu::load(device, plan_kernel, sizeof(SharedStorage));
  return reason.empty() ? gpu::load(device, load_balance_kernel, sizeof(BalancerStorage)) : reason;
}

void plan(const Launch& launch) {
  const bool is_invariant = launch.problem.invariant;
  gpu::launch(launch.device, launch.stream,
              {dim3(1), kThreads, is_invariant ? sizeof(BalancerStorage) : sizeof(SharedStorage)},
              is_invariant ? load_balance_kernel : plan_kernel, launch.problem, launch.schedule);
}

bool waits_for_prior_kernel() {
#if MLA_GPU_CUDA
  // Code compiled for an older GPU also runs on a newer one, so ask the kernel and not the device.
  constexpr int kFirstWithWait = 90;
  cudaFuncAttributes attributes{};
  const cudaError_t result = cudaFuncGetAttributes(&attributes, plan_kernel);
  if (result != cudaSuccess) gpu::take_error(result);
  return attributes.ptxVersion >= kFirstWithWait;
#else
  return false;
#endif
}

}  // namespace mla::gpu
