// The producer of the backward pass, one warp for each pipeline. It loads a work item's resident
// rows, and every tile of streamed rows that any of those is paired with.
#pragma once

#include "kernels/hopper/backward/scheduler.cuh"

namespace mla::gpu::hopper::backward {

template <class Shape>
class Producer {
 public:
  MLA_DEVICE Producer(const AttentionBackward& b, const Maps& maps, const WorkOrder& order,
                      Shape::Pipeline& pipeline)
      : b_(b), p_(b.p), maps_(maps), order_(order), pipeline_(pipeline) {}

  MLA_DEVICE void mainloop() {
    for (;; parity_ ^= 1) {
      pipeline_.opened.sleep_until(parity_);
      if (uniform(item().request) < 0) break;
      has_resident_ = false;
      if constexpr (Shape::kListed) {
        pending_ = {};
        kByKeys ? offer_listing_queries() : offer_listed_keys();
        load(pending_, true);
      } else {
        load_in_order();
      }
      pipeline_.closed.arrive();
    }
    MLA_UNROLL
    for (int member = 0; member < kMembers; ++member) {
      pipeline_.resident.empty[member].sleep_until(parity_ ^ 1);
      if (elect_one()) {
        pipeline_.items[member][parity_].rows = -1;
        pipeline_.resident.full[member].arrive_if(true);
      }
    }
  }

 private:
  static constexpr bool kByKeys = Shape::kByKeys;
  static constexpr int kMembers = Shape::kPipelineConsumers;

  struct Tile {
    int head;
    Span rows;  // tokens or positions
  };

  template <int kSlots>
  MLA_DEVICE RingCursor<kSlots> cursor() const {
    return {static_cast<int>(loaded_ % kSlots), static_cast<int>(loaded_ / kSlots % 2)};
  }
  MLA_DEVICE auto score() const { return cursor<Shape::kScoreSlots>(); }
  MLA_DEVICE auto value() const { return cursor<Shape::kValueSlots>(); }

  MLA_DEVICE const OpenItem& item() const { return pipeline_.open; }
  MLA_DEVICE const Visibility& visibility() const { return item().visibility; }

  MLA_DEVICE Span streamed() const {
    return {uniform(item().streamed.begin), uniform(item().streamed.end)};
  }

  // The streamed rows are those of `heads()` heads from this one.
  MLA_DEVICE int first_head() const {
    const int own = uniform(item().head);
    return kByKeys ? own * order_.heads_per_kv.value() : order_.heads_per_kv.quotient(own);
  }
  MLA_DEVICE int heads() const { return kByKeys ? order_.heads_per_kv.value() : 1; }

  MLA_DEVICE void load_in_order() {
    int head = 0;
    int first = streamed().begin;
    MLA_NO_UNROLL
    while (head < heads()) {
      const Span all = streamed();
      const Tile tile{first_head() + head, {first, min(first + kBoxRows, all.end)}};
      first += kBoxRows;
      if (first >= all.end) {
        head = all.empty() ? heads() : head + 1;
        first = all.begin;
      }
      load(tile, head == heads());
    }
  }

  MLA_DEVICE void offer_listed_keys() {
    const Span wanted = streamed();
    if (wanted.empty()) return;
    const int q_block = (item().rows.begin - visibility().first_token) / kBlockTokens;
    const auto [entries, count] = p_.blocks.list(item().request, item().head, q_block, p_.faults);
    MLA_NO_UNROLL
    for (int index = lane_index(); any_lane(index < count); index += kWarpLanes) {
      const Span own = p_.blocks.positions(item().request, index < count ? entries[index] : -1,
                                           visibility().keys.begin, wanted, p_.faults);
      MLA_NO_UNROLL
      for (uint32_t left = __ballot_sync(kAllLanes, !own.empty()); left != 0; left &= left - 1) {
        const int lane = __ffs(static_cast<int>(left)) - 1;
        offer({first_head(),
               {__shfl_sync(kAllLanes, own.begin, lane), __shfl_sync(kAllLanes, own.end, lane)}});
      }
    }
  }

  MLA_DEVICE void offer_listing_queries() {
    MLA_NO_UNROLL
    for (int head = 0; head < heads(); ++head)
      offer_listing_queries(first_head() + head, streamed());
  }

  // Offers each block of queries as often as its list names the resident keys. It searches all the
  // lists, which need then not be transposed.
  MLA_DEVICE void offer_listing_queries(int head, Span wanted) {
    constexpr int kAtOnce = 16;  // the loads that a lane has in flight
    const BlockLists& lists = p_.blocks;
    const int first_token = visibility().first_token;
    const int own = (item().rows.begin - visibility().keys.begin) / kBlockTokens;
    if (wanted.empty() || lists.list_size == 0) return;
    const int32_t* all = lists.indices + (int64_t{item().request} * lists.heads + head) *
                                             lists.q_blocks * lists.list_size;
    const int64_t end =
        int64_t{min(ceil_div(wanted.end - first_token, kBlockTokens), lists.q_blocks)} *
        lists.list_size;
    MLA_NO_UNROLL
    for (int64_t first = int64_t{(wanted.begin - first_token) / kBlockTokens} * lists.list_size;
         first < end; first += kAtOnce * kWarpLanes) {
      const auto count = static_cast<int>(min<int64_t>(end - first, kAtOnce * kWarpLanes));
      uint32_t found = 0;  // a bit for each of this lane's entries
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = i * kWarpLanes + lane_index();
        found |= (index < count ? load_global(all + first + index) : -1) == own ? 1U << i : 0U;
      }
      MLA_NO_UNROLL
      for (uint32_t lanes; (lanes = __ballot_sync(kAllLanes, found != 0)) != 0;) {
        const int lane = __ffs(static_cast<int>(lanes)) - 1;
        const int turn = __shfl_sync(kAllLanes, __ffs(static_cast<int>(found)) - 1, lane);
        if (lane == lane_index()) found &= found - 1;
        const auto [q_block, entry] = Cell(first + turn * kWarpLanes + lane, lists.list_size);
        const int skipped = static_cast<int>(q_block) * kBlockTokens;
        if (entry >= lists.list(item().request, head, static_cast<int>(q_block), p_.faults).count)
          continue;
        const int begin = first_token + skipped;
        const int size = min(b_.queries_from(item().request, skipped), int{kBlockTokens});
        offer({head, {begin, min(begin + size, wanted.end)}});
      }
    }
  }

  // Takes the work item's next tile. It is loaded only when the one after it is known, so that its
  // label can say whether it is the last.
  MLA_DEVICE void offer(Tile tile) {
    if (tile.rows.empty()) return;
    if (!pending_.rows.empty()) load(pending_, false);
    pending_ = tile;
  }

  MLA_DEVICE Label::Kind kind_for(Tile tile, int member) const {
    const Span seen = item().seen[member];
    const Span clear = item().clear[member];
    // For d_q, all consumers take a tile if any does.
    if (max(seen.begin, tile.rows.begin) >= min(seen.end, tile.rows.end))
      return Shape::kSumsQueries && !tile.rows.empty() ? Label::kMasked : Label::kHidden;
    const bool is_clear = tile.rows.end - tile.rows.begin == kBoxRows &&
                          clear.begin <= tile.rows.begin && clear.end >= tile.rows.end;
    return is_clear ? Label::kClear : Label::kMasked;
  }

  // Every work item gets at least one tile, if only an empty one.
  MLA_DEVICE void load(Tile tile, bool is_last) {
    Barrier& full = pipeline_.score_ring.full[score().index];
    Label& label = pipeline_.labels[score().index];
    pipeline_.score_ring.empty[score().index].sleep_until(score().parity ^ 1);
    const int lane = unhoisted_lane_index();
    const Label::Kind own_kind = kind_for(tile, lane % kMembers);
    if (lane < kMembers) label.kinds[lane] = own_kind;
    if constexpr (kByKeys) {
      load_columns(tile, any_lane(own_kind == Label::kMasked));
      full.await_chunks();
    }
    __syncwarp();
    const int origin = kByKeys ? 0 : item().key_origin(p_);
    const BoxRows box{
        item().request, tile.head, {tile.rows.begin - origin, tile.rows.end - origin}};
    if (elect_one()) {
      label.is_last = is_last;
      label.head = tile.head;
      label.rows = tile.rows;
      full.arrive_expecting(sizeof(typename Shape::ScoreTile));
      pipeline_.scores[score().index].load(0, maps_.streamed.scores, box, full, kEvictNormal);
    }

    pipeline_.value_ring.empty[value().index].sleep_until(value().parity ^ 1);
    if (elect_one()) {
      Barrier& values_full = pipeline_.value_ring.full[value().index];
      values_full.arrive_expecting(sizeof(typename Shape::ValueTile));
      pipeline_.values[value().index].load(0, maps_.streamed.values, box, values_full,
                                           kEvictNormal);
    }
    loaded_ = (loaded_ + 1) % kLap;
    // A work item's first tile goes ahead of its resident rows, whose stages are free later.
    if (!has_resident_) load_resident();
  }

  // The rows that pad a tile get zeros.
  MLA_DEVICE void load_columns(Tile tile, bool is_masked) {
    QueryColumns& columns = pipeline_.columns[score().index];
    MLA_NO_UNROLL
    for (int col = unhoisted_lane_index(); col < kBoxRows; col += kWarpLanes) {
      const int token = tile.rows.end - kBoxRows + col;
      const bool exists = token >= tile.rows.begin;
      const RowFactors& factors =
          b_.factors[exists ? b_.row_number({item().request, token, tile.head}) : 0];
      cp_async_half_chunk(smem_address(&columns.exponents[col]), &factors.exponent, exists);
      cp_async_half_chunk(smem_address(&columns.means[col]), &factors.mean, exists);
      if (!is_masked) continue;
      const auto within = [&](int position) {
        return static_cast<uint8_t>(
            exists ? clamp(position - item().rows.begin, 0, int{Shape::kItemRows}) : 0);
      };
      columns.spans[col] = {within(visibility().begin(p_.mask, token)),
                            within(visibility().end(p_.mask, token))};
    }
  }

  MLA_DEVICE void load_resident() {
    has_resident_ = true;
    MLA_NO_UNROLL
    for (int member = 0; member < kMembers; ++member) {
      pipeline_.resident.empty[member].sleep_until(parity_ ^ 1);
      if (elect_one()) {
        const BoxRows box = item().template resident_box<kByKeys>(p_, member);
        pipeline_.items[member][parity_] = {{box.outer, box.tokens.begin, box.head},
                                            box.tokens.end - box.tokens.begin,
                                            item().live,
                                            visibility()};
        Barrier& full = pipeline_.resident.full[member];
        full.arrive_expecting(Shape::kNeedsDp ? Shape::kPairBytes
                                              : sizeof(typename Shape::ScoreTile));
        pipeline_.resident_scores[member].load(0, maps_.resident.scores, box, full, kEvictFirst);
        if constexpr (Shape::kNeedsDp)
          pipeline_.resident_values[member].load(0, maps_.resident.values, box, full, kEvictFirst);
      }
    }
  }

  const AttentionBackward& b_;
  const Problem& p_;
  const Maps& maps_;
  const WorkOrder& order_;
  Shape::Pipeline& pipeline_;
  // The tiles loaded so far, modulo kLap. It stands for the cursors of both rings.
  static constexpr unsigned kLap = 2 * Shape::kScoreSlots * Shape::kValueSlots;
  unsigned loaded_ = 0;
  int parity_ = 0;  // of the resident stages
  bool has_resident_ = false;
  Tile pending_{};  // with block lists, the tile that was offered last
};

}  // namespace mla::gpu::hopper::backward
