// The dynamic tile scheduler of prefill. Producers draw tickets from an atomic counter, so none
// idles while work is left.
//
// Requests come in order. Within one, heads come in sections whose keys fit L2 together. Within a
// section the last queries come first, since a causal mask makes theirs the longest work items. The
// splits of the same queries have consecutive tickets.
#pragma once

#include "kernels/hopper/prefill/pipeline.cuh"

namespace mla::gpu::hopper::prefill {

struct WorkOrder {
  int* tickets;  // the tickets drawn so far, beyond each pipeline's first
  Divisor heads;
  Divisor heads_per_kv;
  int section_heads;
  Divisor splits;  // the work items between which the keys of some queries are divided
};

// Maps tickets to work items. Every lane of a warp must call it, with tickets that only increase.
template <int kItemRows>
class DynamicTileScheduler {
 public:
  // Fills in `item` but for its visibility. Returns false if the ticket is past the last work item.
  MLA_DEVICE bool find(const Problem& p, const WorkOrder& order, int ticket, WorkItem& item,
                       QueryRange& queries) {
    item.split = order.splits.remainder(ticket);
    ticket = order.splits.quotient(ticket);
    if (!advance_to(p, order.heads.quotient(ticket))) return false;
    queries = p.queries.of(request_, p.faults);
    const int blocks = max(ceil_div(queries.count, kItemRows), 1);
    const int within = ticket - blocks_before_ * order.heads.value();
    const int first_head = within / blocks / order.section_heads * order.section_heads;
    const int heads = min(order.section_heads, order.heads.value() - first_head);
    const int turn = within - first_head * blocks;
    const int skipped = (blocks - 1 - turn / heads) * kItemRows;
    item.head = first_head + turn % heads;
    item.first = {request_, queries.first_token + skipped,
                  item.head * order.splits.value() + item.split};
    item.rows = min(queries.count - skipped, kItemRows);
    return true;
  }

 private:
  // Finds the request that has the batch's block of queries number `block`. Each lane examines one
  // request.
  MLA_DEVICE bool advance_to(const Problem& p, int block) {
    if (p.queries.offsets == nullptr) {
      const int blocks = ceil_div(p.queries.q_len, kItemRows);
      request_ = block / blocks;
      blocks_before_ = request_ * blocks;
      return request_ < p.batch;
    }
    const int lane = lane_index();
    for (; request_ < p.batch; request_ += kWarpLanes) {
      const bool exists = request_ + lane < p.batch;
      const int own =
          exists ? ceil_div(p.queries.of(request_ + lane, p.faults).count, kItemRows) : 0;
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

}  // namespace mla::gpu::hopper::prefill
