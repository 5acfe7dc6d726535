// The prefill producer, one warp for each pipeline. It draws work items, and loads their Q, K and V
// by TMA in the order of their use. Tiles that no query of the item sees are skipped.
#pragma once

#include "kernels/hopper/prefill/tile_scheduler.cuh"

namespace mla::gpu::hopper::prefill {

template <class Shape>
class Producer {
 public:
  MLA_DEVICE Producer(const Problem& p, const Maps& maps, const WorkOrder& order,
                      Shape::Pipeline& pipeline)
      : p_(p), maps_(maps), order_(order), pipeline_(pipeline) {}

  MLA_DEVICE void mainloop(int ticket) {
    DynamicTileScheduler<Shape::kItemRows> scheduler;
    for (RingCursor<Shape::kOpenItems> open;; open.advance()) {
      WorkItem item;
      QueryRange queries{};
      if (!scheduler.find(p_, order_, ticket, item, queries)) break;
      const int request = item.first.outer;
      item.visibility = Visibility::of(p_.mask, p_.queries, request, queries,
                                       p_.sources[0].pages.of(request, p_.faults), p_.faults);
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
            pipeline_.keys[key_.index], maps_.q[0], maps_.q[1], boxes,
            pipeline_.key_ring.full[key_.index], kEvictFirst);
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
    const auto load = [&](Span one, Span two) { load_tile(request, kv_head, unmasked, one, two); };

    if constexpr (!Shape::kListed) {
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
  MLA_DEVICE void load_tile(int request, int kv_head, Span unmasked, Span one, Span two) {
    const auto is_whole = [&](Span box) {
      return box.end - box.begin == kBoxRows && box.begin >= unmasked.begin &&
             box.end <= unmasked.end;
    };
    const int skipped = request * static_cast<int>(p_.sources[0].pages.table_stride);
    // An empty box is entirely out of bounds, so its coordinates do not matter.
    const Boxes boxes{
        request,
        kv_head,
        {{one.begin - skipped, one.end - skipped}, {two.begin - skipped, two.end - skipped}}};
    acquire_keys();
    if (elect_one()) {
      pipeline_.labels[key_.index] = {
          is_whole(one) && (kTileBoxes == 1 || is_whole(two)) ? Label::kKeys : Label::kMaskedKeys,
          {one.end, two.end},
          {static_cast<int16_t>(one.end - one.begin), static_cast<int16_t>(two.end - two.begin)}};
      fetch<kTileBoxes>(pipeline_.keys[key_.index], maps_.k[0], maps_.k[1], boxes,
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
      fetch<kTileBoxes>(pipeline_.values[value_.index], maps_.v, maps_.v, pending_,
                        pipeline_.value_ring.full[value_.index], kEvictNormal);
    value_.advance();
  }

  MLA_DEVICE void acquire_keys() {
    pipeline_.key_ring.empty[key_.index].sleep_until(key_.parity ^ 1);
  }

  template <int kBoxes, class AnyTile>
  MLA_DEVICE void fetch(AnyTile& tile, const RowMap& main_map, const RowMap& last,
                        const Boxes& boxes, Barrier& full, uint64_t policy) const {
    constexpr int kAtoms = AnyTile::kAtoms;
    full.arrive_expecting(kBoxes * kAtoms * kBoxBytes);
    MLA_UNROLL
    for (int box = 0; box < kBoxes; ++box) {
      const Span tokens = boxes.tokens[box];
      MLA_UNROLL
      for (int atom = 0; atom < kAtoms; ++atom) {
        const bool is_own = atom == kAtoms - 1 && &last != &main_map;
        const RowMap& rows = is_own ? last : main_map;
        tma_load(smem_address(&tile.columns[atom]) + box * kBoxBytes, rows.map,
                 {is_own ? maps_.last_col : atom * kAtomCols, tokens.end - tokens.begin - kBoxRows,
                  tokens.begin, boxes.head * rows.head_step, boxes.outer * rows.request_step},
                 full, policy);
      }
    }
  }

  const Problem& p_;
  const Maps& maps_;
  const WorkOrder& order_;
  Shape::Pipeline& pipeline_;
  RingCursor<Shape::kKeySlots> key_;
  RingCursor<Shape::kValueSlots> value_;
  Boxes pending_{0, -1, {}};
};

}  // namespace mla::gpu::hopper::prefill
