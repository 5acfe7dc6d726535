// The steps, for ForEachItem, that fill a RoundingAudit and that act on it.
#pragma once

#include "kernels/gpu/item_steps.hpp"
#include "kernels/gpu/sm90/ptx.cuh"
#include "kernels/gpu/team_sums.hpp"
#include "kernels/ops/backward/attention.hpp"

namespace mla::gpu::hopper {

struct ClearAudit {
  RoundingAudit* audit;

  static int64_t count() { return 1; }
  MLA_DEVICE void operator()(int64_t /*index*/) const { *audit = {}; }
};

// Adds a sample of the queries and one of the keys to a cleared audit. An item is one of the
// kRowLanes adjacent lanes that share a sampled row.
class SampleGradients {
 public:
  SampleGradients(const AttentionBackward& b, RoundingAudit* audit)
      : b_(b),
        audit_(audit),
        order_(b.p.row_order()),
        queries_(order_.count),
        keys_(b.sums.slots * b.kv_heads()) {}

  int64_t count() const { return queries_.items + keys_.items; }

  MLA_DEVICE void operator()(int64_t index) const {
    index < queries_.items ? add_query(queries_.row(index))
                           : add_key(keys_.row(index - queries_.items));
  }

 private:
  static constexpr int kRowLanes = 4;
  static constexpr int kMaxSampledRows = 8192;

  // One row of every `stride`, at a place that changes from each to the next.
  struct Sample {
    explicit Sample(int64_t all)
        : rows(all),
          stride(ceil_div<int64_t>(max<int64_t>(all, 1), kMaxSampledRows)),
          items(round_up<int64_t>(ceil_div(all, stride) * kRowLanes, kWarpLanes)) {}

    // Returns -1 for an item past the last row.
    MLA_DEVICE int64_t row(int64_t item) const {
      constexpr uint32_t kGoldenRatio = 0x9e3779b9U;
      const auto index = static_cast<uint32_t>(item / kRowLanes);
      const int64_t own = index * stride + (stride * (index * kGoldenRatio >> 16) >> 16);
      return own < rows ? own : -1;
    }

    int64_t rows;
    int64_t stride;
    int64_t items;
  };

  // Returns the sum of squares of the values that `read(col)` gives, over a row's `width` columns.
  MLA_DEVICE static float squared_norm(int width, auto read) {
    float sum = 0;
    MLA_UNROLL_TWICE
    for (int col = lane_index() % kRowLanes * kChunkValues; col < width;
         col += kRowLanes * kChunkValues) {
      MLA_UNROLL
      for (const float value : read(col).at) sum = fmaf(value, value, sum);
    }
    return sum_over_lanes<kRowLanes>(sum);
  }

  MLA_DEVICE Values read(const Tensor& tensor, RowIndex at, int col) const {
    return b_.read(tensor.row(at) + col * kValueBytes);
  }

  // Every lane of a row passes the same value.
  MLA_DEVICE static void add(float& total, float value, const Sample& sample) {
    const float sum = sum_over_lanes<kWarpLanes>(value);
    if (lane_index() == 0) atomicAdd(&total, sum * static_cast<float>(sample.stride) / kRowLanes);
  }

  MLA_DEVICE void add_query(int64_t sampled) const {
    const Problem& p = b_.p;
    const auto row = static_cast<int>(max<int64_t>(sampled, 0));
    const bool exists = sampled >= 0 && p.queries.owner_of(order_.token(row), p.batch) >= 0;
    const RowIndex at = order_.locate(row);
    const float terms = squared_norm(exists ? p.d_v : 0, [&](int col) {
      Values products = read(p.out, at, col);
      const Values factors = read(b_.d_out, at, col);
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) products.at[i] *= factors.at[i];
      return products;
    });
    const int width = exists ? p.d_qk : 0;
    const float q = squared_norm(width, [&](int col) { return b_.read(p.q.row(at).column(col)); });
    const float d_q = squared_norm(width, [&](int col) { return read(b_.d_q, at, col); });
    add(audit_->terms, terms, queries_);
    add(audit_->weighted_terms, terms * q, queries_);
    add(audit_->d_q, d_q, queries_);
  }

  // A key with no gradient may be an unused slot, so it is not read.
  MLA_DEVICE void add_key(int64_t sampled) const {
    const Problem& p = b_.p;
    const auto [slot, head] = Cell(max<int64_t>(sampled, 0), b_.kv_heads());
    const auto [page, token] = Cell(slot, b_.sums.page_size);
    const RowIndex at{static_cast<int>(page), token, head};
    const float d_k = squared_norm(sampled >= 0 ? p.d_qk : 0, [&](int col) {
      return read(b_.d_keys[KeySums::kKey], at, col);
    });
    const float key = squared_norm(d_k != 0 ? p.d_qk : 0, [&](int col) {
      return b_.read(p.sources[0].rows.row(at).column(col));
    });
    add(audit_->d_k, d_k, keys_);
    add(audit_->keys, key, keys_);
    add(audit_->key_count, d_k != 0 ? 1 : 0, keys_);
  }

  AttentionBackward b_;
  RoundingAudit* audit_;
  RowOrder order_;
  Sample queries_;
  Sample keys_;
};

// A step that does nothing if an audit has passed.
template <class Step>
struct UnlessPassed {
  Step step;
  AuditGate gate;

  int64_t count() const { return step.count(); }

  MLA_DEVICE void operator()(int64_t index) const {
    if (gate.is_open()) step(index);
  }
};

}  // namespace mla::gpu::hopper
