// The small steps around the passes of hopper_backward, for ForEachItem.
#pragma once

#include "kernels/hopper/backward/pipeline.cuh"

namespace mla::gpu::hopper::backward {

// A row of the arrays of keys, which counts through all requests.
struct KeyRow {
  MLA_DEVICE KeyRow(const AttentionBackward& b, int64_t index) {
    const PagedKeys& pages = b.p.sources[0].pages;
    const Cell cell(index, b.kv_heads());
    position = static_cast<int>(cell.row);
    const Queries rooms{
        .offsets = pages.offsets, .q_len = pages.table_len, .tokens = pages.table_len};
    request = rooms.owner_of(position, b.p.batch);
    at = {pages.page_size.quotient(position), pages.page_size.remainder(position), cell.col};
    if (request < 0) return;
    const KeyRange keys = pages.of(request, b.p.faults);
    if (position < keys.first || position >= keys.end) request = -1;
  }

  int request;  // negative if the row is no request's key
  int position;
  RowIndex at;
};

// Clears the counters, and the gradients of the keys that belong to no work item.
struct ClearUnusedKeys {
  AttentionBackward b;

  int64_t count() const { return b.sums.slots * b.kv_heads(); }

  MLA_DEVICE void operator()(int64_t index) const {
    if (index == 0) *reinterpret_cast<Counters*>(b.scratch) = {};
    const KeyRow key(b, index);
    if (key.request >= 0 && b.p.queries.tokens > 0) return;
    for (const KeySums::Part part : {KeySums::kKey, KeySums::kValue}) {
      auto* chunks = reinterpret_cast<Chunk*>(b.d_keys[part].row(key.at));
      for (int i = 0; i * kChunkValues < (part == KeySums::kKey ? b.p.d_qk : b.p.d_v); ++i)
        chunks[i] = {};
    }
  }
};

// Replaces the statistics pass where the caller allows that. A row's sum of P * dP is the product
// of d_out and its output. An item is one of the kRowLanes adjacent lanes that share a row.
struct ReadStatistics {
  static constexpr int kRowLanes = 4;

  AttentionBackward b;
  RowOrder order;

  int64_t count() const { return round_up<int64_t>(int64_t{order.count} * kRowLanes, kWarpLanes); }

  MLA_DEVICE void operator()(int64_t index) const {
    const Problem& p = b.p;
    const auto row = static_cast<int>(index / kRowLanes);
    const bool exists = row < order.count && p.queries.owner_of(order.token(row), p.batch) >= 0;
    const RowIndex at = order.locate(row);
    const auto* out = reinterpret_cast<const Chunk*>(p.out.row(at));
    const auto* d_out = reinterpret_cast<const Chunk*>(b.d_out.row(at));
    float product = 0;
    const auto add = [&]<class T>(T) {
      MLA_UNROLL_TWICE
      for (int chunk = lane_index() % kRowLanes; exists && chunk < p.d_v / kChunkValues;
           chunk += kRowLanes) {
        const Chunk values = out[chunk];
        const Chunk factors = d_out[chunk];
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i)
          product = fmaf(PairsOf<T>::decode_pair(values.at[i / 2]).at[i % 2],
                         PairsOf<T>::decode_pair(factors.at[i / 2]).at[i % 2], product);
      }
    };
    p.format == Format::kFp16 ? add(Fp16()) : add(Bf16());
    MLA_UNROLL
    for (int mask = 1; mask < kRowLanes; mask *= 2) product += shuffle_xor(product, mask);
    if (!exists || lane_index() % kRowLanes != 0) return;
    const float lse2 = *reinterpret_cast<const float*>(p.lse.row(at)) * kLog2e;
    const float kept = sink_factor(sink_logit(p.sinks, at.head), lse2);
    const RowGradient own =
        b.finish_row(at, lse2, fabsf(lse2) == kInfinity ? 0 : 1, kept > 0 ? product / kept : 0);
    b.rows[row].d_sink = own.d_sink;
    b.factors[row] = RowFactors::of(own, 0, 0);
  }
};

}  // namespace mla::gpu::hopper::backward
