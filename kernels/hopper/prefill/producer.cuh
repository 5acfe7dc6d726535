// The prefill producer, one warp for each pipeline. It draws work items, and loads their Q, K and V
// by TMA in the order of their use. Tiles that no query of the item sees are skipped.
#pragma once

#include "kernels/hopper/dynamic_scheduler.cuh"
#include "kernels/hopper/prefill/bias_map.cuh"
#include "kernels/hopper/prefill/pipeline.cuh"

namespace mla::gpu::hopper::prefill {

template <class Shape>
class Producer {
 public:
  MLA_DEVICE Producer(const Problem& p, const Maps& maps, const WorkOrder& order,
                      const BiasMap& bias_map, Shape::Pipeline& pipeline)
      : p_(p), maps_(maps), order_(order), bias_map_(bias_map), pipeline_(pipeline) {}

  MLA_DEVICE void mainloop(int ticket) {
    DynamicTileScheduler<Shape::kItemRows> scheduler;
    for (RingCursor<Shape::kOpenItems> open;; open.advance()) {
      TicketWork work;
      if (!scheduler.find(p_, order_, ticket, work)) break;
      const WorkItem item{
          {work.request, work.first, work.head * order_.splits.value() + work.split},
          work.rows,
          work.split,
          work.head,
          Visibility::of(p_.mask, p_.queries, work.request, work.all,
                         p_.sources[0].pages.of(work.request, p_.faults), p_.faults)};
      if (elect_one()) pipeline_.items[open.index] = item;
      load_queries(item);
      load_tiles(item);
      if (lane_index() == 0) ticket = atomicAdd(order_.tickets, 1);
      ticket = uniform(ticket) + static_cast<int>(gridDim.x) * Shape::kPipelines;
    }
    acquire_keys();
    if (elect_one()) {
      pipeline_.labels[key_.index].kind = Label::kStop;
      pipeline_.key_ring.full[key_.index].arrive_if(true);
    }
    load_pending_values();
  }

 private:
  static constexpr int kTileBoxes = Shape::kTileBoxes;
  static constexpr int kTileRows = Shape::kTileRows;

  // The TMA boxes of one tile, all from one head of one request.
  struct Boxes {
    int outer;
    int head;
    Span tokens[kMaxTileBoxes];
  };

  MLA_DEVICE void load_queries(const WorkItem& item) {
    const int end = item.first.token + item.rows;
    const int middle = Shape::kPipelineConsumers > 1 ? max(item.first.token, end - kBoxRows) : end;
    Boxes boxes{item.first.outer, item.head, {{item.first.token, middle}, {middle, end}}};
    MLA_UNROLL
    for (int stage = 0; stage < Shape::kQueryStages; ++stage) {
      acquire_keys();
      if (elect_one()) {
        pipeline_.labels[key_.index].kind = Label::kQueries;
        fetch<Shape::kPipelineConsumers / Shape::kQueryStages>(
            pipeline_.keys[key_.index], maps_.q, boxes, pipeline_.key_ring.full[key_.index],
            kEvictFirst);
      }
      key_.advance();
      boxes.tokens[0] = boxes.tokens[1];
    }
  }

  // Returns the whole tiles of `keys` that fall to one split.
  MLA_DEVICE Span share_of(Span keys, int split) const {
    const int tiles = ceil_div(max(keys.end - keys.begin, 0), kTileRows);
    const int length = order_.splits.quotient(tiles + order_.splits.value() - 1) * kTileRows;
    const int begin = min(keys.begin + split * length, keys.end);
    return {begin, begin + min(length, keys.end - begin)};
  }

  // Every work item gets at least one tile, if only of zeros.
  MLA_DEVICE void load_tiles(const WorkItem& item) {
    const Visibility& visibility = item.visibility;
    const int last_token = item.first.token + item.rows - 1;
    const Span wanted{visibility.begin(p_.mask, item.first.token),
                      visibility.end(p_.mask, last_token)};
    const Span unmasked{visibility.begin(p_.mask, last_token),
                        visibility.end(p_.mask, item.first.token)};
    const int request = item.first.outer;
    const int kv_head = order_.heads_per_kv.quotient(item.head);
    const auto load = [&](Span one, Span two, bool has_bias = false) {
      load_tile(request, kv_head, unmasked, one, two, has_bias);
    };

    if constexpr (Shape::kBiased) {
      // Each lane looks one of the next tiles up in the map. If all are hidden, one is loaded
      // anyway.
      const Span share = share_of(wanted, item.split);
      const int origin = visibility.keys.begin;
      const int query = item.first.token - visibility.first_token;
      bool has_loaded = false;
      int first = share.begin;
      do {
        const int own = first + lane_index() * kTileRows;
        const uint32_t bits =
            bias_map_.of_tile(p_.bias, {request, query, item.head}, query + item.rows - 1,
                              {own - origin, min(own + kTileRows, share.end) - origin});
        uint32_t left =
            __ballot_sync(kAllLanes, own < share.end && (bits & BiasMap::kShowsKeys) != 0);
        const uint32_t biased = __ballot_sync(kAllLanes, (bits & BiasMap::kAdds) != 0);
        if (!has_loaded && left == 0 && first + kWarpLanes * kTileRows >= share.end) left = 1;
        for (; left != 0; left &= left - 1) {
          const int lane = __ffs(static_cast<int>(left)) - 1;
          const int begin = first + lane * kTileRows;
          const int middle = min(begin + kBoxRows, share.end);
          load({begin, middle}, {middle, min(begin + kTileRows, share.end)},
               (biased >> lane & 1) != 0);
          has_loaded = true;
        }
        first += kWarpLanes * kTileRows;
      } while (first < share.end);
    } else if constexpr (!Shape::kListed) {
      const Span share = share_of(wanted, item.split);
      int first = share.begin;
      do {
        const int middle = min(first + kBoxRows, share.end);
        const int end = min(first + kTileRows, share.end);
        load({first, middle}, {middle, end});
        first = end;
      } while (first < share.end);
    } else {
      const int q_block = (item.first.token - visibility.first_token) / kBlockTokens;
      const auto [entries, count] = p_.blocks.list(request, item.head, q_block, p_.faults);
      const Span none{wanted.end, wanted.end};
      Span held = none;
      bool has_loaded = false;
      for (int first = 0; first < count; first += kWarpLanes) {
        const int index = first + lane_index();
        Span mine = p_.blocks.positions(request, index < count ? entries[index] : -1,
                                        visibility.keys.begin, wanted, p_.faults);
        mine.begin = max(mine.begin, wanted.begin);
        for (uint32_t left = __ballot_sync(kAllLanes, mine.begin < mine.end); left != 0;
             left &= left - 1) {
          const int lane = __ffs(static_cast<int>(left)) - 1;
          const Span box{__shfl_sync(kAllLanes, mine.begin, lane),
                         __shfl_sync(kAllLanes, mine.end, lane)};
          if (held.begin == held.end) {
            held = box;
            continue;
          }
          load(held, box);
          held = none;
          has_loaded = true;
        }
      }
      if (held.begin < held.end || !has_loaded) load(held, none);
    }
  }

  // Loads a K tile and the V tile before it, since a consumer uses those two together.
  MLA_DEVICE void load_tile(int request, int kv_head, Span unmasked, Span one, Span two,
                            bool has_bias) {
    const auto is_whole = [&](Span box) {
      return box.end - box.begin == kBoxRows && box.begin >= unmasked.begin &&
             box.end <= unmasked.end;
    };
    const int skipped = request * static_cast<int>(p_.sources[0].pages.table_stride);
    const Boxes boxes{
        request,
        kv_head,
        {{one.begin - skipped, one.end - skipped}, {two.begin - skipped, two.end - skipped}}};
    acquire_keys();
    if (elect_one()) {
      pipeline_.labels[key_.index] = {
          is_whole(one) && (kTileBoxes == 1 || is_whole(two)) ? Label::kKeys : Label::kMaskedKeys,
          {one.end, two.end},
          {static_cast<uint8_t>(one.end - one.begin), static_cast<uint8_t>(two.end - two.begin)},
          has_bias};
      fetch<kTileBoxes>(pipeline_.keys[key_.index], maps_.k, boxes,
                        pipeline_.key_ring.full[key_.index], kEvictNormal);
    }
    key_.advance();
    load_pending_values();
    pending_ = boxes;
  }

  MLA_DEVICE void load_pending_values() {
    if (pending_.head < 0) return;
    pipeline_.value_ring.empty[value_.index].sleep_until(value_.parity ^ 1);
    if (elect_one())
      fetch<kTileBoxes>(pipeline_.values[value_.index], maps_.v, pending_,
                        pipeline_.value_ring.full[value_.index], kEvictNormal);
    value_.advance();
  }

  MLA_DEVICE void acquire_keys() {
    pipeline_.key_ring.empty[key_.index].sleep_until(key_.parity ^ 1);
  }

  template <int kBoxes, class AnyTile>
  MLA_DEVICE static void fetch(AnyTile& tile, const auto& maps, const Boxes& boxes, Barrier& full,
                               uint64_t policy) {
    full.arrive_expecting(kBoxes * AnyTile::kAtoms * kBoxBytes);
    MLA_UNROLL
    for (int box = 0; box < kBoxes; ++box)
      tile.load(box, maps, {boxes.outer, boxes.head, boxes.tokens[box]}, full, policy);
  }

  const Problem& p_;
  const Maps& maps_;
  const WorkOrder& order_;
  const BiasMap& bias_map_;
  Shape::Pipeline& pipeline_;
  RingCursor<Shape::kKeySlots> key_;
  RingCursor<Shape::kValueSlots> value_;
  Boxes pending_{0, -1, {}};
};

}  // namespace mla::gpu::hopper::prefill
