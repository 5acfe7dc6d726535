// Choosing the split boundaries of a batch-invariant plan.
//
// Fixed-size splits are coarse, so rounding even shares to them can overload a worker by a whole
// split. Instead the workers are filled in turn up to a load limit. Many limits are tried, to find
// the lowest that needs no more workers than there are.
#pragma once

#include "kernels/common/scheduler/fixed_splits.hpp"

namespace mla {

// The fixed-size splits of all of a request's work items.
struct alignas(16) RequestLoad {
  int fixed_splits;
  int splits_per_item;
  float cost;  // the cost of each split, in tiles
  float per_cost;

  MLA_INLINE static RequestLoad of(const Problem& p, const Schedule& s, int request) {
    const QueryRange queries = p.queries_of(request);
    const FixedSplits fixed_splits = FixedSplits::of(p, request, queries);
    // Half of a work item's overhead is its epilogue, which each split repeats. The combine costs
    // one whole overhead.
    const int halves = fixed_splits.count > 1 ? fixed_splits.count + 3 : 2;
    const float overhead = static_cast<float>(s.work_item_cost * halves) / 2;
    const float cost = (static_cast<float>(fixed_splits.tiles) + overhead) /
                       static_cast<float>(fixed_splits.count);
    return {max(s.groups(p, queries), 1) * fixed_splits.count, fixed_splits.count, cost, 1 / cost};
  }

  MLA_INLINE int fitting(float room) const {
    return static_cast<int>(clamp(room * per_cost, 0.0F, static_cast<float>(kMaxKeys)));
  }
};

// The worker that is being filled, and its load so far.
struct WorkerFill {
  int worker;
  float load;
};

class LoadBalancer {
 public:
  static constexpr int kLimits = 256;

  // Uses limit number `attempt` of kLimits. The last limit is high enough for any batch.
  MLA_INLINE LoadBalancer(const Schedule& s, const RequestLoad* requests, int attempt)
      : requests_(requests), count_(s.end_request - s.first_request) {
    float total = 0;
    float max_cost = 0;
    for (int index = 0; index < count_; ++index) {
      total += static_cast<float>(requests[index].fixed_splits) * requests[index].cost;
      max_cost = fmaxf(max_cost, requests[index].cost);
    }
    limit_ = fmaxf(total / static_cast<float>(s.workers), max_cost) +
             max_cost * static_cast<float>(attempt + 1) / kLimits;
  }

  // Returns the number of workers that get any work. Unless `fills` is null, also records the state
  // at which each request began.
  MLA_INLINE int assign(WorkerFill* fills) const {
    WorkerFill fill{};
    for (int index = 0; index < count_; ++index) {
      const RequestLoad request = requests_[index];
      if (fills != nullptr) fills[index] = fill;
      const int rest = request.fixed_splits - request.fitting(limit_ - fill.load);
      if (rest <= 0) {
        fill.load += static_cast<float>(request.fixed_splits) * request.cost;
        continue;
      }
      const int full = max(request.fitting(limit_), 1);
      const int filled = rest <= full ? 0 : (rest - 1) / full;
      fill = {fill.worker + filled + 1, static_cast<float>(rest - filled * full) * request.cost};
    }
    return fill.worker + 1;
  }

  // Returns the boundary at which a worker starts. The worker must be one that assign() counted.
  MLA_INLINE SplitBoundary boundary(const Schedule& s, const WorkerFill* fills, int worker) const {
    int index = 0;
    MLA_UNROLL
    for (int step = kLaunchRequests / 2; step > 0; step /= 2) {
      if (index + step < count_ && fills[index + step].worker < worker) index += step;
    }
    const RequestLoad request = requests_[index];
    const int fixed_split =
        worker == 0 ? 0
                    : request.fitting(limit_ - fills[index].load) +
                          (worker - fills[index].worker - 1) * max(request.fitting(limit_), 1);
    return {s.first_request + index, fixed_split / request.splits_per_item,
            fixed_split % request.splits_per_item};
  }

 private:
  const RequestLoad* requests_;
  int count_;
  float limit_;
};

}  // namespace mla
