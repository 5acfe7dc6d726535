// Split-KV for hopper_prefill. A work item is one block's to its end, so a call with few queries
// and many keys would leave most SMs idle. Its keys are then divided into equal splits, each of
// which leaves float32 partial results in the workspace, and a second launch merges those.
#pragma once

#include "kernels/common/scheduler/plan.hpp"
#include "kernels/hopper/dynamic_scheduler.cuh"
#include "kernels/ops/merge/call_states.hpp"

namespace mla::gpu::hopper::prefill {

class SplitKv {
 public:
  static constexpr int kItemRows = 128;
  // A partial row at the widest V, and its LSE.
  static constexpr size_t kRowBytes = (kSeparateCols + 1) * sizeof(float);

  SplitKv(const Problem& p, const Schedule& s) : p_(p), s_(s), splits_(choose_splits()) {}

  int splits() const { return splits_; }

  // The call whose results are the partial ones. Split i of head h writes those of head
  // h * splits() + i.
  Problem partial_call() const {
    const States all = states();
    Problem call = p_;
    call.has_float_output = true;
    call.sinks = nullptr;
    call.out = all.out;
    call.out.head_stride = all.out_step;
    call.lse = all.lse;
    call.lse.head_stride = all.lse_step;
    if (p_.max_logits.data != nullptr) {
      call.max_logits = call.lse;
      call.max_logits.data = reinterpret_cast<char*>(s_.partial_max);
    }
    return call;
  }

  StateMerge merge() const {
    return merge_into_results(p_, states(), reinterpret_cast<const char*>(s_.partial_max));
  }

 private:
  int64_t rows() const { return int64_t{p_.queries.tokens} * p_.heads(); }

  // Returns the number of splits with which the last block finishes soonest. Costs count keys.
  int choose_splits() const {
    constexpr int kMaxSplits = 64;
    constexpr int kItemCost = 256;   // a work item's prologue and epilogue
    constexpr int kMergeCost = 768;  // the second launch
    constexpr int kMergedCost = 32;  // each split that it reads
    if (p_.invariant || p_.queries.listing != Listing::kNone) return 1;
    const int queries = ceil_div(p_.queries.tokens, p_.batch);
    const int64_t items = int64_t{p_.batch} * ceil_div(queries, kItemRows) * p_.heads();
    const auto keys = min<int64_t>(
        typical_keys(p_),
        int64_t{p_.mask.ahead} + (p_.mask.top_left ? queries : p_.mask.before + kItemRows));
    const auto cost = [&](int splits) {
      return ceil_div<int64_t>(items * splits, s_.workers) * (keys / splits + kItemCost) +
             (splits > 1 ? kMergeCost + kMergedCost * splits : 0);
    };
    // The workspace has two work items' rows for each block.
    const auto most = min<int64_t>(int64_t{2} * kItemRows * s_.workers / rows(), kMaxSplits);
    int best = 1;
    for (int splits = 2; splits <= most; ++splits) {
      if (cost(splits) < cost(best)) best = splits;
    }
    return best;
  }

  States states() const {
    constexpr int64_t kLseBytes = sizeof(float);
    const int64_t out_bytes = p_.d_v * int64_t{sizeof(float)};
    return {.out = p_.packed_rows(s_.partials, splits_ * out_bytes),
            .lse = p_.packed_rows(s_.partials + rows() * splits_ * out_bytes, splits_ * kLseBytes),
            .out_step = out_bytes,
            .lse_step = kLseBytes,
            .count = splits_,
            .code = Code::kFloat};
  }

  const Problem& p_;
  const Schedule& s_;
  int splits_;
};

}  // namespace mla::gpu::hopper::prefill
