// Planning and merging on the CPU.
#include <algorithm>

#include "kernels/common/scheduler/combine.hpp"
#include "kernels/common/scheduler/load_balancer.hpp"
#include "kernels/common/scheduler/planner.hpp"
#include "kernels/cpu/kernels.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

template <class Split>
void merge_row(const Problem& p, const Schedule& s, const Split& unit, int row) {
  Softmax softmax;
  for (int part = 0; part < unit.parts(); ++part) {
    softmax.raise_max(s.partial<PartialRow>(unit.partial_row(s, part, row))->lse2);
  }
  FloatRow out{};
  for (int part = 0; part < unit.parts(); ++part) {
    const auto& [values, lse2] = *s.partial<PartialRow>(unit.partial_row(s, part, row));
    const float weight = softmax.add(lse2);
    for (int col = 0; col < p.d_v; ++col) out[col] += weight * values[col];
  }
  const RowIndex at = unit.locate(p, row);
  const float normalizer = softmax.normalizer() * sink_factor(p.sinks, at.head, softmax.lse2());
  for (float& value : out) value *= normalizer;
  store_row(p, at, out);
  store_merged_statistics(p, s, unit, row, softmax.lse2());
}

void merge_pieces(const Problem& p, const Schedule& s, int task) {
  for (int request = s.first_request; request < s.end_request; ++request) {
    const SplitRequest split = SplitRequest::of(p, request);
    for (int row = task; row < split.rows(); row += s.workers) merge_row(p, s, split, row);
  }
}

void deal_pieces(const Problem& p, const Schedule& s) {
  std::array<Stack, kLaunchRequests> stacks{};
  for (int request = s.first_request; request < s.end_request; ++request)
    stacks[request - s.first_request] = Stack::of(p, s, request);
  std::array<Hand, kLaunchRequests> hands{};
  int attempt = 0;
  while (attempt + 1 < Dealer::kLimits &&
         Dealer(s, stacks.data(), attempt).deal(nullptr) > s.workers)
    ++attempt;
  const Dealer dealer(s, stacks.data(), attempt);
  const int busy = lesser(dealer.deal(hands.data()), s.workers);
  for (int index = 0; index < kPlanCuts; ++index)
    store_cut(p, s, index, index < busy ? dealer.cut(s, hands.data(), index) : s.last_cut());
}

}  // namespace

void store_row(const Problem& p, RowIndex at, const FloatRow& values) {
  with_format(p.format, [&]<class T>(T) {
    std::transform(values.begin(), values.begin() + p.d_v,
                   reinterpret_cast<uint16_t*>(p.out.row(at)), [&](float value) {
                     return T::encode(p.rounding == Rounding::kNearestEven
                                          ? value
                                          : cut_to_bf16(value, p.rounding));
                   });
  });
}

void plan(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  if (p.invariant) {
    deal_pieces(p, s);
    return;
  }
  const Shares shares(p, s, [&](Pricing pricing) {
    Cost total;
    for (int request = s.first_request; request < s.end_request; ++request)
      total.add(RequestCost(p, s, pricing, request).cost());
    return total;
  });
  CutFinder finder{s.first_request, 0};
  for (int index = 0; index < kPlanCuts; ++index)
    store_cut(p, s, index, finder.advance_to(p, s, shares, index));
}

// The threads share out the rows of every unit that was cut.
void merge(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  if (p.invariant) {
    parallel_for(launch.device, s.workers, [&](int task) { merge_pieces(p, s, task); });
    return;
  }
  if (s.workers == 1) return;
  parallel_for(launch.device, s.workers, [&](int task) {
    for (int first = 1, end = 0; first < s.workers; first = end) {
      const Cut cut = s.cut(first);
      for (end = first + 1; cut.tile > 0 && s.cut(end).divides_unit_of(cut);) ++end;
      if (cut.tile == 0) continue;
      const SplitUnit unit = SplitUnit::of(p, s, cut, {first, end - first});
      for (int row = task; row < unit.block.rows; row += s.workers) merge_row(p, s, unit, row);
    }
  });
}

}  // namespace mla::cpu
