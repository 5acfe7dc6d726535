// The loader, one warp for each team: draws jobs, and has TMA fetch their queries, keys and values
// in the order that they are used. Tiles that no query of a job sees are left out.
#pragma once

#include "kernels/hopper/prefill/tile_scheduler.cuh"

namespace mla::gpu::hopper::prefill {

template <class Shape>
class Loader {
 public:
  MLA_DEVICE Loader(const Problem& p, const Maps& maps, const JobOrder& order, Shape::Team& team)
      : p_(p), maps_(maps), order_(order), team_(team) {}

  MLA_DEVICE void run(int ticket) {
    JobFinder<Shape::kJobRows> finder;
    for (RingCursor<Shape::kOpenJobs> open;; open.advance()) {
      Job job;
      QueryRange queries{};
      if (!finder.find(p_, order_, ticket, job, queries)) break;
      const int request = job.first.outer;
      job.visibility = Visibility::of(p_.mask, p_.queries, request, queries,
                                      p_.sources[0].pages.of(request, p_.faults), p_.faults);
      if (elect_one()) team_.jobs[open.index] = job;
      load_queries(job);
      load_tiles(job);
      if (lane_index() == 0) ticket = atomicAdd(order_.tickets, 1);
      ticket = uniform(ticket) + static_cast<int>(gridDim.x) * Shape::kTeams;
    }
    acquire_keys();
    if (elect_one()) {
      team_.labels[key_.index].kind = Label::kStop;
      team_.key_ring.loaded[key_.index].arrive_if(true);
    }
    load_pending_values();
  }

 private:
  // Rows of one head of one request.
  struct Boxes {
    int outer;
    int head;
    Span tokens[kTileBoxes];
  };

  MLA_DEVICE void load_queries(const Job& job) {
    const int end = job.first.token + job.rows;
    const int middle = Shape::kTeamGroups > 1 ? greater(job.first.token, end - kBoxRows) : end;
    acquire_keys();
    if (elect_one()) {
      team_.labels[key_.index].kind = Label::kQueries;
      fetch<Shape::kTeamGroups>(
          team_.keys[key_.index], maps_.q[0], maps_.q[1],
          {job.first.outer, job.first.head, {{job.first.token, middle}, {middle, end}}},
          team_.key_ring.loaded[key_.index], kEvictFirst);
    }
    key_.advance();
  }

  // Every job gets at least one tile, if only of zeros.
  MLA_DEVICE void load_tiles(const Job& job) {
    const Visibility& visibility = job.visibility;
    const int last_token = job.first.token + job.rows - 1;
    const Span wanted{visibility.begin(p_.mask, job.first.token),
                      visibility.end(p_.mask, last_token)};
    const Span unmasked{visibility.begin(p_.mask, last_token),
                        visibility.end(p_.mask, job.first.token)};
    const int request = job.first.outer;
    const int kv_head = order_.heads_per_kv.quotient(job.first.head);
    const auto load = [&](Span one, Span two) { load_tile(request, kv_head, unmasked, one, two); };

    if constexpr (!Shape::kListed) {
      int first = wanted.begin;
      do {
        const int middle = lesser(first + kBoxRows, wanted.end);
        const int end = lesser(first + kTileRows, wanted.end);
        load({first, middle}, {middle, end});
        first = end;
      } while (first < wanted.end);
    } else {
      const int q_block = (job.first.token - visibility.first_token) / kBlockTokens;
      const auto [entries, count] = p_.blocks.list(request, job.first.head, q_block, p_.faults);
      const Span none{wanted.end, wanted.end};
      Span held = none;
      bool has_loaded = false;
      for (int first = 0; first < count; first += kWarpLanes) {
        const int index = first + lane_index();
        Span mine = p_.blocks.positions(request, index < count ? entries[index] : -1,
                                        visibility.keys.begin, wanted, p_.faults);
        mine.begin = greater(mine.begin, wanted.begin);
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

  // A tile's values are used together with the next tile's keys, so they wait for those.
  MLA_DEVICE void load_tile(int request, int kv_head, Span unmasked, Span one, Span two) {
    const auto is_whole = [&](Span box) {
      return box.end - box.begin == kBoxRows && box.begin >= unmasked.begin &&
             box.end <= unmasked.end;
    };
    const int skipped = request * static_cast<int>(p_.sources[0].pages.table_stride);
    // An empty box is all out of bounds, wherever it is.
    const Boxes boxes{
        request,
        kv_head,
        {{one.begin - skipped, one.end - skipped}, {two.begin - skipped, two.end - skipped}}};
    acquire_keys();
    if (elect_one()) {
      team_.labels[key_.index] = {
          is_whole(one) && is_whole(two) ? Label::kKeys : Label::kMaskedKeys,
          {one.end, two.end},
          {static_cast<int16_t>(one.end - one.begin), static_cast<int16_t>(two.end - two.begin)}};
      fetch<kTileBoxes>(team_.keys[key_.index], maps_.k[0], maps_.k[1], boxes,
                        team_.key_ring.loaded[key_.index], kEvictNormal);
    }
    key_.advance();
    load_pending_values();
    pending_ = boxes;
  }

  MLA_DEVICE void load_pending_values() {
    if (pending_.head < 0) return;
    team_.value_ring.freed[value_.index].sleep_until(value_.parity ^ 1);
    if (elect_one())
      fetch<kTileBoxes>(team_.values[value_.index], maps_.v, maps_.v, pending_,
                        team_.value_ring.loaded[value_.index], kEvictNormal);
    value_.advance();
  }

  MLA_DEVICE void acquire_keys() { team_.key_ring.freed[key_.index].sleep_until(key_.parity ^ 1); }

  template <int kBoxes, int kCols>
  MLA_DEVICE static void fetch(Tile<kCols>& tile, const RowMap& most, const RowMap& last,
                               const Boxes& boxes, Barrier& loaded, uint64_t policy) {
    constexpr int kAtoms = Tile<kCols>::kAtoms;
    loaded.arrive_expecting(kBoxes * kAtoms * Tile<kCols>::kBoxBytes);
    MLA_UNROLL
    for (int box = 0; box < kBoxes; ++box) {
      const Span tokens = boxes.tokens[box];
      MLA_UNROLL
      for (int atom = 0; atom < kAtoms; ++atom) {
        const bool is_own = atom == kAtoms - 1 && &last != &most;
        const RowMap& rows = is_own ? last : most;
        copy_box(shared_address(&tile.columns[atom]) + box * Tile<kCols>::kBoxBytes, rows.map,
                 {is_own ? 0 : atom * kAtomCols, tokens.end - tokens.begin - kBoxRows, tokens.begin,
                  boxes.head * rows.head_step, boxes.outer * rows.request_step},
                 loaded, policy);
      }
    }
  }

  const Problem& p_;
  const Maps& maps_;
  const JobOrder& order_;
  Shape::Team& team_;
  RingCursor<Shape::kKeySlots> key_;
  RingCursor<Shape::kValueSlots> value_;
  Boxes pending_{0, -1, {}};
};

}  // namespace mla::gpu::hopper::prefill
