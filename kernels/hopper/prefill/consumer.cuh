// A prefill consumer warpgroup: all of the attention for 64 queries, with Q, P and O in registers.
//
// Each step issues Q K^T for one tile and P V for the tile before, and does the softmax of the
// first while the second runs. The mainloop continues from one work item into the next, so the
// tensor cores do not wait for an epilogue. Two consumers of one pipeline issue their wgmmas in
// turn (ping-pong), which hides one's softmax under the other's products.
#pragma once

#include "kernels/common/scheduler/split.hpp"
#include "kernels/hopper/prefill/bias.cuh"

namespace mla::gpu::hopper::prefill {

inline constexpr float kMaxSoftcap = 100;

template <class T, class Shape>
class Consumer {
 public:
  // `member` is this consumer's index within its pipeline.
  MLA_DEVICE Consumer(const Problem& p, Shape::Pipeline& pipeline, int member)
      : p_(p), pipeline_(pipeline), member_(member), bias_(p, pipeline.bias) {
    scores_.clear();
    MLA_UNROLL
    for (OutputTile& out : out_) out.clear();
  }

  MLA_DEVICE void mainloop() {
    if (await_keys() == Label::kStop) return;
    if (member_ == 1) pass_turn();
    take_queries();
    Label::Kind kind = await_keys();
    fetch_bias(item_, true);
    await_turn();
    issue_qk();
    pass_turn();
    wgmma_wait();
    float factors[2];
    apply_softmax(kind, factors);
    round_weights();

    for (bool adds = false;;) {
      kind = await_keys();
      if (kind == Label::kStop) {
        finish_last(adds);
        return;
      }
      const bool is_new = kind == Label::kQueries;
      if (is_new) {
        take_queries();
        kind = await_keys();
      }
      fetch_bias(is_new ? next_item() : item_, is_new);
      await_turn();
      issue_qk();
      issue_pv(adds);
      pass_turn();
      float normalizers[2];
      const int finished = item_;
      if (is_new) finish_rows(normalizers);
      // Adding a bias or capping takes the registers of the weights, so it cannot overlap P V.
      kMakesLogits ? await_pv() : wgmma_wait<1>();
      apply_softmax(kind, factors);
      if constexpr (!kMakesLogits) await_pv();
      round_weights();
      if (is_new) {
        epilogue(pipeline_.items[finished], normalizers);
      } else {
        MLA_UNROLL
        for (OutputTile& out : out_) out.scale_rows(factors);
      }
      adds = !is_new;
    }
  }

 private:
  // Whether the scores become logits before the softmax, which then does not scale them.
  static constexpr bool kMakesLogits = Shape::kBiased || Shape::kCapped;
  static constexpr int kTileRows = Shape::kTileRows;
  // The columns of one P V wgmma. Each starts on an atom.
  static constexpr int kOutCols = Shape::kDv == 3 * kAtomCols ? kAtomCols : min(Shape::kDv, 128);
  static constexpr int kOutTiles = Shape::kDv / kOutCols;
  using OutputTile = Accumulator<kOutCols>;
  using Scores = Accumulator<kTileRows>;
  using Rule = RescaleRule<T>;
  static constexpr int kKeySteps = Shape::kDqk / kMmaDepth;
  static constexpr int kHeldSteps = Shape::kHeldCols / kMmaDepth;
  static constexpr int kValueSteps = kTileRows / kMmaDepth;
  static constexpr int kFirstTurnBarrier = 1;
  static constexpr int kFirstOwnBarrier = kFirstTurnBarrier + kConsumers;

  // Returns the index of one of a thread's two rows among the work item's queries, or a negative
  // number if the row is padding.
  MLA_DEVICE int row(const WorkItem& item, int half) const {
    const int thread = unhoisted_thread_index() % (Shape::kPipelineConsumers * kGroupThreads);
    return thread / kWarpLanes * kWarpRows + half * kBandRows + thread % kWarpLanes / 4 +
           item.rows - Shape::kItemRows;
  }

  // As member_, but opaque to the compiler, which has no registers for what it would hoist.
  MLA_DEVICE int unhoisted_member() const {
    if constexpr (Shape::kPipelineConsumers == 1) return 0;
    return uniform(unhoisted_thread_index() / kGroupThreads);
  }

  MLA_DEVICE void await_turn() const {
    if constexpr (Shape::kPipelineConsumers > 1)
      sync_threads<kConsumers * kGroupThreads>(kFirstTurnBarrier + member_);
  }

  MLA_DEVICE void pass_turn() const {
    if constexpr (Shape::kPipelineConsumers > 1)
      signal_threads<kConsumers * kGroupThreads>(kFirstTurnBarrier + 1 - member_);
  }

  MLA_DEVICE Label::Kind await_keys() {
    pipeline_.key_ring.full[key_.index].wait(key_.parity);
    return static_cast<Label::Kind>(uniform(pipeline_.labels[key_.index].kind));
  }

  MLA_DEVICE int next_item() const { return item_ + 1 < Shape::kOpenItems ? item_ + 1 : 0; }

  MLA_DEVICE void fetch_bias([[maybe_unused]] int item, [[maybe_unused]] bool is_first) {
    if constexpr (Shape::kBiased)
      bias_.fetch(pipeline_.items[item], pipeline_.labels[key_.index], is_first);
  }

  MLA_DEVICE void release_keys() {
    pipeline_.key_ring.empty[key_.index].arrive();
    key_.advance();
  }

  // Where Q takes two stages, each consumer has its rows in one, and releases both.
  MLA_DEVICE void take_queries() {
    if (Shape::kQueryStages > 1 && member_ == 1) {
      release_keys();
      await_keys();
    }
    const int thread = unhoisted_thread_index() % (Shape::kPipelineConsumers * kGroupThreads);
    const int lane = thread % kWarpLanes;
    const int own_row = thread / kWarpLanes * kWarpRows + lane % kWarpRows;
    const auto& columns = pipeline_.keys[key_.index].columns;
    MLA_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const Fragment fragment = load_fragment(fragment_address(
          columns[step / kAtomSteps], own_row % kTileRows, lane, step % kAtomSteps));
      if (step < kHeldSteps) {
        q_[step] = fragment;
      } else {
        store_fragment(fragment_address(pipeline_.q_rest, own_row, lane, step - kHeldSteps),
                       fragment);
      }
    }
    release_keys();
    if (Shape::kQueryStages > 1 && member_ == 0) {
      await_keys();
      release_keys();
    }
    if constexpr (kHeldSteps < kKeySteps) {
      fence_async_proxy();
      sync_warpgroup(kFirstOwnBarrier + warpgroup_index());
    }
  }

  MLA_DEVICE void pin_output() {
    MLA_UNROLL
    for (OutputTile& out : out_) out.pin();
  }

  MLA_DEVICE void issue_qk() {
    const auto& keys = pipeline_.keys[key_.index];
    scores_.pin();
    wgmma_fence();
    MLA_UNROLL
    for (int step = 0; step < kHeldSteps; ++step)
      mma_add<T>(scores_, q_[step], keys.across(step), step > 0);
    if constexpr (kHeldSteps < kKeySteps) {
      const int rows = unhoisted_member() * kMmaRows / kBandRows * Shape::Rest::kBandBytes;
      if constexpr (kHeldSteps == 0)
        mma_assign<T>(scores_, operand(pipeline_.q_rest) + rows, keys.across(0));
      MLA_UNROLL
      for (int step = max(kHeldSteps, 1); step < kKeySteps; ++step)
        mma_add<T>(scores_, operand(pipeline_.q_rest, step - kHeldSteps) + rows, keys.across(step));
    }
    wgmma_commit();
  }

  MLA_DEVICE void issue_pv(bool adds) {
    pipeline_.value_ring.full[value_.index].wait(value_.parity);
    const auto& values = pipeline_.values[value_.index];
    pin_output();
    wgmma_fence();
    MLA_UNROLL
    for (int step = 0; step < kValueSteps; ++step) {
      MLA_UNROLL
      for (int tile = 0; tile < kOutTiles; ++tile) {
        mma_add<T, true>(out_[tile], weights_[step], values.down(step, tile * kOutCols / kAtomCols),
                         adds || step > 0);
      }
    }
    wgmma_commit();
  }

  MLA_DEVICE void await_pv() {
    scores_.pin();
    wgmma_wait();
    pin_output();
    pipeline_.value_ring.empty[value_.index].arrive();
    value_.advance();
  }

  // Turns the scores into weights, and gives the rescale factors for the output accumulated so far.
  MLA_DEVICE void apply_softmax(Label::Kind kind, float (&factors)[2]) {
    scores_.pin();
    if constexpr (Shape::kBiased) {
      if (bias_.is_in_smem()) bias_.add_from_smem(scores_);
    }
    if constexpr (Shape::kCapped) cap_logits();
    if (kind == Label::kMaskedKeys) apply_mask();
    if constexpr (Shape::kBiased) {
      const Label& label = pipeline_.labels[key_.index];
      if (!label.has_bias) {
        scores_.scale_rows({p_.scale_log2, p_.scale_log2});
      } else if (!bias_.is_in_smem()) {
        bias_.add_one_by_one(scores_, pipeline_.items[item_], label);
      }
    }
    const float scale = kMakesLogits ? 1 : p_.scale_log2;
    release_keys();
    float tops[2];
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      float chains[2] = {scores_.at(half, 0), scores_.at(half, 1)};
      MLA_UNROLL
      for (int i = 2; i < Scores::kPerRow; ++i)
        chains[i % 2] = fmaxf(chains[i % 2], scores_.at(half, i));
      tops[half] = rounded_logit(fmaxf(chains[0], chains[1]), scale);
    }
    TileLogits tiles[2];
    summarize_rows<Rule>(tops, tiles);
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      // The output is rescaled after every tile anyway, so a bf16 reference is the maximum.
      auto& row = rows_[half];
      row.max_logit = fmaxf(row.max_logit, tiles[half].max);
      factors[half] = Rule::kFalls ? row.advance(tiles[half], row.max_logit)
                                   : row.move_reference(row.max_logit);
    }
    if (rows_[0].needs_centering() || rows_[1].needs_centering()) [[unlikely]] {
      scores_.center_row(0, rows_[0], scale);
      scores_.center_row(1, rows_[1], scale);
    }
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i)
        scores_.at(half, i) = rows_[half].add(scores_.at(half, i), scale);
    }
  }

  // Turns the scores into soft-capped logits, by tanh(x) = 1 - 2 / (1 + e^2x). That is wrong by
  // about 3e-7 of the cap, which kMaxSoftcap keeps small.
  MLA_DEVICE void cap_logits() {
    const float cap = p_.softcap_log2;
    const float factor = 2 * kLog2e * p_.scale_log2 * fast_reciprocal(cap);
    MLA_UNROLL
    for (int i = 0; i < 2 * Scores::kPerRow; ++i)
      scores_.values[i] =
          fmaf(fast_reciprocal(1 + fast_exp2(scores_.values[i] * factor)), -2 * cap, cap);
  }

  MLA_DEVICE void apply_mask() {
    const Label& label = pipeline_.labels[key_.index];
    const WorkItem& item = pipeline_.items[item_];
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = item.first.token + max(row(item, half), 0);
      const int begin = item.visibility.begin(p_.mask, token);
      const int end = item.visibility.end(p_.mask, token);
      MLA_UNROLL
      for (int box = 0; box < Shape::kTileBoxes; ++box) {
        const int first = label.end[box] - kBoxRows;
        scores_.hide(
            half, box,
            low_bits(end - first) & ~low_bits(max(begin - first, kBoxRows - label.count[box])));
      }
    }
  }

  // This frees the registers of the scores.
  MLA_DEVICE void round_weights() {
    MLA_UNROLL
    for (int step = 0; step < kValueSteps; ++step)
      weights_[step] = scores_.template fragment<T>(step);
    if constexpr (Shape::kBiased) bias_.fetch_ahead();
  }

  MLA_DEVICE RowIndex locate(const WorkItem& item, int half) const {
    return {item.first.outer, item.first.token + row(item, half), item.first.head};
  }

  // Writes the current work item's statistics, gives its normalizers, and moves on to the next
  // item.
  MLA_DEVICE void finish_rows(float (&normalizers)[2]) {
    const WorkItem& item = pipeline_.items[item_];
    float sums[2] = {rows_[0].sum, rows_[1].sum};
    reduce_rows(sums, [](float a, float b) { return a + b; });
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowEnd end =
          Softmax{rows_[half].reference, sums[half]}.finish(sink_logit(p_.sinks, item.first.head));
      normalizers[half] = end.normalizer;
      if (lane_column() == 0 && row(item, half) >= 0)
        store_statistics(p_, locate(item, half), end.lse2, rows_[half].max_logit);
      rows_[half] = {};
    }
    item_ = next_item();
  }

  MLA_DEVICE void epilogue(const WorkItem& item, const float (&normalizers)[2]) {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      char* start = p_.out.row(locate(item, half));
      int cols = row(item, half) >= 0 ? p_.d_v : 0;
      materialize(cols);
      MLA_UNROLL
      for (int tile = 0; tile < kOutTiles; ++tile) {
        const int first = tile * kOutCols;
        if (!Shape::kListed && p_.has_float_output) {
          out_[tile].store_floats(half, normalizers[half], reinterpret_cast<float*>(start) + first,
                                  cols - first);
        } else {
          out_[tile].template store_result<T>(half, normalizers[half], p_.rounding,
                                              start + first * kValueBytes, cols - first);
        }
      }
    }
  }

  MLA_DEVICE void finish_last(bool adds) {
    // Takes the turn that the other consumer passed last, so that no barrier is left with a pending
    // arrival.
    if (member_ == 0) await_turn();
    issue_pv(adds);
    const WorkItem& item = pipeline_.items[item_];
    float normalizers[2];
    finish_rows(normalizers);
    await_pv();
    epilogue(item, normalizers);
    if constexpr (Shape::kBiased) bias_.finish();
  }

  const Problem& p_;
  Shape::Pipeline& pipeline_;
  int member_;
  std::conditional_t<Shape::kBiased, TileBias<Shape::kTileBoxes>, NoBias> bias_;
  int item_ = 0;
  RingCursor<Shape::kKeySlots> key_;
  RingCursor<Shape::kValueSlots> value_;
  OnlineSoftmax<Rule> rows_[2];
  Fragment q_[max(kHeldSteps, 1)];
  Fragment weights_[kValueSteps];
  Scores scores_;
  OutputTile out_[kOutTiles];
};

}  // namespace mla::gpu::hopper::prefill
