// The scheduler of the backward pass, one warp for each pipeline. It draws work items and hands
// them to the producer, which lacks the registers to do both.
#pragma once

#include "kernels/hopper/backward/pipeline.cuh"
#include "kernels/hopper/dynamic_scheduler.cuh"

namespace mla::gpu::hopper::backward {

// Returns the queries that see every key from position `first` to position `last`. With the two
// swapped, they are the queries that may see any of them.
MLA_DEVICE Span queries_that_see(const Mask& mask, const Visibility& visibility, QueryRange queries,
                                 int first, int last) {
  // A key's position in the whole sequence, less that of the first query.
  const auto distance = [&](int position) {
    const Partition& own = mask.partition;
    const int key = position - visibility.keys.begin;
    const int64_t place = own.total_lens == nullptr ? key
                                                    : int64_t{key / own.run} * own.cycle.value() +
                                                          own.first + key % own.run;
    return place - visibility.diagonal;
  };
  const auto token = [&](int64_t query) {
    return queries.first_token + static_cast<int>(clamp<int64_t>(query, 0, queries.count));
  };
  if (distance(last) + visibility.diagonal >= visibility.total) return {};
  return {token(distance(last) - mask.ahead + 1), token(distance(first) + mask.before + 1)};
}

template <class Shape>
MLA_DEVICE void describe_item(const AttentionBackward& b, const TicketWork& work, OpenItem& item) {
  const Problem& p = b.p;
  item.request = work.request;
  item.head = work.head;
  item.rows = {work.first, work.first + work.rows};
  item.live = work.rows;
  const QueryRange queries = p.queries.of(work.request, p.faults);
  item.visibility = Visibility::of(p.mask, p.queries, work.request, queries,
                                   p.sources[0].pages.of(work.request, p.faults), p.faults);
  if constexpr (Shape::kListed && Shape::kByKeys) {
    const Span keys = item.visibility.keys;
    const Span valid = p.blocks.positions(work.request, (work.first - keys.begin) / kBlockTokens,
                                          keys.begin, keys, p.faults);
    item.live = valid.end - valid.begin;
  } else if constexpr (Shape::kListed) {
    item.live = clamp(b.queries_from(work.request, work.first - queries.first_token), 0, work.rows);
    item.rows.end = work.first + item.live;
  }
  const Visibility& visibility = item.visibility;
  item.streamed = {};
  MLA_NO_UNROLL
  for (int member = 0; member < Shape::kPipelineConsumers; ++member) {
    const Span own = item.resident(member);
    // The streamed rows that are paired with all of the resident rows from one to the other.
    const auto paired = [&](int one, int other) -> Span {
      if (own.empty() || item.live <= 0) return {};
      if constexpr (Shape::kByKeys)
        return queries_that_see(p.mask, visibility, queries, one, other);
      return {visibility.begin(p.mask, other), visibility.end(p.mask, one)};
    };
    item.clear[member] = paired(own.begin, own.end - 1);
    const Span seen = item.seen[member] = paired(own.end - 1, own.begin);
    if (seen.empty()) continue;
    if (item.streamed.empty()) item.streamed.begin = seen.begin;
    item.streamed.end = seen.end;
  }
}

// The consumers still use the resident stages, so the next rows can only come as far as L2.
template <class Shape>
MLA_DEVICE void prefetch_resident(const Problem& p, const SideMaps& maps, const OpenItem& item) {
  const auto prefetch = [](int /*atom*/, const CUtensorMap& map, BoxOrigin origin) {
    tma_prefetch(map, origin, kEvictNormal);
  };
  MLA_NO_UNROLL
  for (int member = 0; member < Shape::kPipelineConsumers; ++member) {
    const BoxRows box = item.resident_box<Shape::kByKeys>(p, member);
    for_each_atom<Shape::ScoreTile::kAtoms>(maps.scores, box, prefetch);
    if constexpr (Shape::kNeedsDp)
      for_each_atom<Shape::ValueTile::kAtoms>(maps.values, box, prefetch);
  }
}

template <class Shape>
MLA_DEVICE void schedule(const AttentionBackward& b, const Maps& maps, const WorkOrder& order,
                         typename Shape::Pipeline& pipeline, int ticket) {
  DynamicTileScheduler<Shape::kItemRows, std::conditional_t<Shape::kByKeys, KeySide, QuerySide>>
      scheduler;
  int parity = 0;
  for (TicketWork work{}; any_lane(scheduler.find(b.p, order, ticket, work)); parity ^= 1) {
    if (elect_one()) {
      describe_item<Shape>(b, work, pipeline.open);
      pipeline.opened.arrive();
      prefetch_resident<Shape>(b.p, maps.resident, pipeline.open);
    }
    pipeline.closed.sleep_until(parity);
    if (lane_index() == 0) ticket = atomicAdd(order.tickets, 1);
    ticket = uniform(ticket) + static_cast<int>(gridDim.x) * Shape::kPipelines;
  }
  if (elect_one()) {
    pipeline.open.request = -1;
    pipeline.opened.arrive();
  }
}

}  // namespace mla::gpu::hopper::backward
