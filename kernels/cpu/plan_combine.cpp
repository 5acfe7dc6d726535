// The planner and the split-KV combine on the CPU.
#include <array>

#include "kernels/common/scheduler/float_results.hpp"
#include "kernels/common/scheduler/load_balancer.hpp"
#include "kernels/common/scheduler/planner.hpp"
#include "kernels/cpu/kernels.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

template <class Source>
void combine_row(const Problem& p, const Schedule& s, const Source& source, int row) {
  for (int col = 0; col < p.d_v; col += kMaxDv)
    combine_floats<kMaxDv>(p, s, source, row, col, min(p.d_v - col, kMaxDv));
}

void combine_fixed_splits(const Problem& p, const Schedule& s, int task) {
  for (int request = s.first_request; request < s.end_request; ++request) {
    const SplitRequest source = SplitRequest::of(p, request);
    for (int row = task; row < source.rows(); row += s.workers) combine_row(p, s, source, row);
  }
}

void balance_fixed_splits(const Problem& p, const Schedule& s) {
  std::array<RequestLoad, kLaunchRequests> requests{};
  for (int request = s.first_request; request < s.end_request; ++request)
    requests[request - s.first_request] = RequestLoad::of(p, s, request);
  std::array<WorkerFill, kLaunchRequests> fills{};
  int attempt = 0;
  while (attempt + 1 < LoadBalancer::kLimits &&
         LoadBalancer(s, requests.data(), attempt).assign(nullptr) > s.workers)
    ++attempt;
  const LoadBalancer balancer(s, requests.data(), attempt);
  const int busy = min(balancer.assign(fills.data()), s.workers);
  for (int index = 0; index < kPlanBoundaries; ++index)
    store_boundary(p, s, index,
                   index < busy ? balancer.boundary(s, fills.data(), index) : s.last_boundary());
}

}  // namespace

void plan(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  if (p.invariant) {
    balance_fixed_splits(p, s);
    return;
  }
  const Shares shares(p, s, [&](Pricing pricing) {
    Cost total;
    for (int request = s.first_request; request < s.end_request; ++request)
      total.add(RequestCost(p, s, pricing, request).cost());
    return total;
  });
  BoundaryFinder finder{s.first_request, 0};
  for (int index = 0; index < kPlanBoundaries; ++index)
    store_boundary(p, s, index, finder.advance_to(p, s, shares, index));
}

// The threads share out the rows of every work item that was split.
void combine(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  if (p.invariant) {
    parallel_for(launch.device, s.workers, [&](int task) { combine_fixed_splits(p, s, task); });
    return;
  }
  if (s.workers == 1) return;
  parallel_for(launch.device, s.workers, [&](int task) {
    for (int first = 1, end = 0; first < s.workers; first = end) {
      const SplitBoundary boundary = s.boundary(first);
      for (end = first + 1; boundary.tile > 0 && s.boundary(end).splits_work_item_of(boundary);)
        ++end;
      if (boundary.tile == 0) continue;
      const SplitWorkItem work_item = SplitWorkItem::of(p, s, boundary, {first, end - first});
      for (int row = task; row < work_item.block.rows; row += s.workers)
        combine_row(p, s, work_item, row);
    }
  });
}

}  // namespace mla::cpu
