// The planner, one block. Each thread adds up the cost of a run of requests, a scan in shared
// memory turns those into starting costs, and then each thread finds the run and the request of a
// cut. In batch-invariant mode each thread tries one of the dealer's limits instead.
#include "kernels/common/scheduler/load_balancer.hpp"
#include "kernels/common/scheduler/planner.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/wave.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

// The scan has two levels of this many, so that it takes two barriers.
constexpr int kFanOut = 16;
constexpr int kThreads = kFanOut * kFanOut;

struct Shared {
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

// The last run that starts at or before `cost`.
MLA_DEVICE int find_run(const Shared& shared, int64_t cost) {
  int run = 0;
  MLA_UNROLL
  for (int step = kThreads / 2; step > 0; step /= 2) {
    if (shared.run_starts[run + step] <= cost) run += step;
  }
  return run;
}

// Fills run_starts, and returns the cost of the batch.
MLA_DEVICE Cost scan_runs(const Problem& p, const Schedule& s, Pricing pricing, int run_length) {
  auto& shared = shared_memory<Shared>();
  const int thread = thread_index();
  Cost cost;
  const int first = s.first_request + thread * run_length;
  const int end = lesser(first + run_length, s.end_request);
  for (int request = first; request < end; ++request) {
    cost.add(RequestCost(p, s, pricing, request).cost());
  }
  shared.run_costs[thread] = cost;
  __syncthreads();
  const int place = thread % kFanOut;
  const Cost before_in_fan = sum_first(&shared.run_costs[thread - place], place);
  cost.add(before_in_fan);
  if (place == kFanOut - 1) shared.fan_costs[thread / kFanOut] = cost;
  __syncthreads();
  shared.run_starts[thread] =
      sum_first(shared.fan_costs, thread / kFanOut).total + before_in_fan.total;
  return sum_first(shared.fan_costs, kFanOut);
}

MLA_DEVICE void write_cuts(const Problem& p, const Schedule& s) {
  const auto& shared = shared_memory<Shared>();
  const int run_length = ceil_div(s.end_request - s.first_request, kThreads);

  const Shares shares(p, s, [&](Pricing pricing) { return scan_runs(p, s, pricing, run_length); });
  __syncthreads();
  for (int index = thread_index(); index < kPlanCuts; index += kThreads) {
    const int run = index < shares.count() ? find_run(shared, shares.start(index)) : 0;
    CutFinder finder{s.first_request + run * run_length, shared.run_starts[run]};
    store_cut(p, s, index, finder.advance_to(p, s, shares, index));
  }
}

__global__ __launch_bounds__(kThreads, 1) void plan_kernel(const MLA_GRID_CONSTANT Problem p,
                                                           const Schedule s) {
  prefetch_parameter(p);
  wait_for_prior_kernel();
  allow_next_kernel();
  write_cuts(p, s);
}

struct Table {
  Stack stacks[kLaunchRequests];
  Hand hands[kLaunchRequests];
  int busy;
};

__global__ __launch_bounds__(kThreads) void deal_kernel(const MLA_GRID_CONSTANT Problem p,
                                                        const Schedule s) {
  static_assert(kThreads == Dealer::kLimits && kThreads >= kLaunchRequests, "a thread for each");
  prefetch_parameter(p);
  wait_for_prior_kernel();
  allow_next_kernel();
  auto& table = shared_memory<Table>();
  const int thread = thread_index();
  if (s.first_request + thread < s.end_request)
    table.stacks[thread] = Stack::of(p, s, s.first_request + thread);
  __syncthreads();
  const int too_low =
      __syncthreads_count(Dealer(s, table.stacks, thread).deal(nullptr) > s.workers);
  const Dealer dealer(s, table.stacks, lesser(too_low, Dealer::kLimits - 1));
  if (thread == 0) table.busy = lesser(dealer.deal(table.hands), s.workers);
  __syncthreads();
  for (int index = thread; index < kPlanCuts; index += kThreads)
    store_cut(p, s, index, index < table.busy ? dealer.cut(s, table.hands, index) : s.last_cut());
}

}  // namespace

std::string load_plan(Device& device) {
  const std::string reason = gpu::load(device, plan_kernel, sizeof(Shared));
  return reason.empty() ? gpu::load(device, deal_kernel, sizeof(Table)) : reason;
}

void plan(const Launch& launch) {
  const bool deals = launch.problem.invariant;
  gpu::launch(launch.device, launch.stream,
              {dim3(1), kThreads, deals ? sizeof(Table) : sizeof(Shared)},
              deals ? deal_kernel : plan_kernel, launch.problem, launch.schedule);
}

bool waits_for_prior_kernel() {
#if MLA_GPU_CUDA
  // Code compiled for an older GPU also runs on a newer one, so the device does not tell.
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
