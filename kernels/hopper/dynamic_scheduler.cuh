// The dynamic tile scheduler of the kernels for keys in no cache. Producers draw tickets from an
// atomic counter, so none idles while work is left.
//
// Requests come in order. Within one, heads come in sections whose streamed rows fit L2 together.
// Within a section the work items come first that a causal mask makes the longest. The splits of
// the same rows have consecutive tickets.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/gpu/sm90/ptx.cuh"

namespace mla::gpu::hopper {

struct WorkOrder {
  int* tickets;  // the tickets drawn so far, beyond each pipeline's first
  Divisor heads;
  Divisor heads_per_kv;
  int section_heads;
  Divisor splits;  // the work items between which the keys of some queries are divided

  // Returns how many heads fit a section, if each streams `rows` rows of the call's widths.
  static int heads_that_fit(const Problem& p, int64_t rows) {
    // Each half of the GPU keeps its own copy of what it reads, so this is under half of L2.
    constexpr int64_t kSectionBytes = int64_t{22} << 20;
    const int64_t head_bytes = max<int64_t>(rows, 1) * (p.d_qk + p.d_v) * kValueBytes;
    return static_cast<int>(clamp<int64_t>(kSectionBytes / head_bytes, 1, p.heads()));
  }
};

// Lengths are on the device, so this is the mean of the rows that the requests have room for.
inline int typical_keys(const Problem& p) {
  const PagedKeys& rows = p.sources[0].pages;
  const bool is_shared_out = rows.offsets != nullptr || rows.starts != nullptr;
  return ceil_div(rows.table_len, is_shared_out ? max(p.batch, 1) : 1);
}

// A Side says which rows the work items divide: each request's queries, or its keys.
struct QuerySide {
  static constexpr bool kLastAreLongest = true;

  MLA_DEVICE static bool is_uniform(const Problem& p) { return p.queries.offsets == nullptr; }
  MLA_DEVICE static QueryRange of(const Problem& p, int request) {
    return p.queries.of(request, p.faults);
  }
};

struct KeySide {
  static constexpr bool kLastAreLongest = false;

  MLA_DEVICE static bool is_uniform(const Problem& /*p*/) { return false; }
  MLA_DEVICE static QueryRange of(const Problem& p, int request) {
    const KeyRange keys = p.sources[0].pages.of(request, p.faults);
    return {keys.first, keys.end - keys.first};
  }
};

// The work item of a ticket.
struct TicketWork {
  int request;
  int head;
  int split;
  QueryRange all;  // the request's rows on this side
  int first;       // the item's first row, counted as those are
  int rows;
};

// Maps tickets to work items. Every lane of a warp must call it, with tickets that only increase.
template <int kItemRows, class Side = QuerySide>
class DynamicTileScheduler {
 public:
  // Returns false if the ticket is past the last work item.
  MLA_DEVICE bool find(const Problem& p, const WorkOrder& order, int ticket, TicketWork& work) {
    work.split = order.splits.remainder(ticket);
    ticket = order.splits.quotient(ticket);
    if (!advance_to(p, order.heads.quotient(ticket))) return false;
    work.request = request_;
    work.all = Side::of(p, request_);
    const int blocks = max(ceil_div(work.all.count, kItemRows), 1);
    const int within = ticket - blocks_before_ * order.heads.value();
    const int first_head = within / blocks / order.section_heads * order.section_heads;
    const int heads = min(order.section_heads, order.heads.value() - first_head);
    const int turn = within - first_head * blocks;
    const int skipped =
        (Side::kLastAreLongest ? blocks - 1 - turn / heads : turn / heads) * kItemRows;
    work.head = first_head + turn % heads;
    work.first = work.all.first_token + skipped;
    work.rows = min(work.all.count - skipped, kItemRows);
    return true;
  }

 private:
  // Finds the request that has the batch's block of rows number `block`. Each lane examines one
  // request.
  MLA_DEVICE bool advance_to(const Problem& p, int block) {
    if (Side::is_uniform(p)) {
      const int blocks = ceil_div(p.queries.q_len, kItemRows);
      request_ = block / blocks;
      blocks_before_ = request_ * blocks;
      return request_ < p.batch;
    }
    const int lane = lane_index();
    for (; request_ < p.batch; request_ += kWarpLanes) {
      const bool exists = request_ + lane < p.batch;
      const int own = exists ? ceil_div(Side::of(p, request_ + lane).count, kItemRows) : 0;
      int through = own;
      MLA_UNROLL
      for (int step = 1; step < kWarpLanes; step *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, step);
        if (lane >= step) through += earlier;
      }
      const bool is_before = blocks_before_ + through <= block;
      const int before = __popc(__ballot_sync(kAllLanes, is_before));
      blocks_before_ += __reduce_add_sync(kAllLanes, is_before ? own : 0);
      if (before < kWarpLanes) {
        request_ += before;
        return true;
      }
    }
    return false;
  }

  int request_ = 0;
  int blocks_before_ = 0;
};

}  // namespace mla::gpu::hopper
