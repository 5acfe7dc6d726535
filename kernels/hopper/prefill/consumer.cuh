// A working warpgroup: all of the attention for 64 queries, with Q, P and O in registers.
//
// Each step starts Q K^T for one tile and P V for the tile before, and does the softmax of the
// first while the second runs. The steps run on from one job into the next, so the tensor cores
// need not wait for a job to be written out. Two warpgroups of a team take turns to start theirs,
// which puts one's softmax under the other's products.
#pragma once

#include "kernels/common/scheduler/split.hpp"
#include "kernels/hopper/prefill/pipeline.cuh"

namespace mla::gpu::hopper::prefill {

template <class T, class Shape>
class Worker {
 public:
  // `member` is its place in the team.
  MLA_DEVICE Worker(const Problem& p, Shape::Team& team, int member)
      : p_(p), team_(team), member_(member) {
    scores_.clear();
    out_.clear();
  }

  MLA_DEVICE void run() {
    if (await_keys() == Label::kStop) return;
    if (member_ == 1) pass_turn();
    take_queries();
    Label::Kind kind = await_keys();
    await_turn();
    start_scores();
    pass_turn();
    wait_for_mmas();
    float factors[2];
    weigh(kind, factors);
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
      await_turn();
      start_scores();
      start_values(adds);
      pass_turn();
      float normalizers[2];
      const int finished = job_;
      if (is_new) finish_rows(normalizers);
      wait_for_mmas<1>();
      weigh(kind, factors);
      await_values();
      round_weights();
      if (is_new) {
        store(team_.jobs[finished], normalizers);
      } else {
        out_.scale_rows(factors);
      }
      adds = !is_new;
    }
  }

 private:
  using Scores = Accumulator<kTileRows>;
  using Rule = RescaleRule<T>;
  static constexpr int kKeySteps = Shape::kDqk / kMmaDepth;
  static constexpr int kHeldSteps = Shape::kHeldCols / kMmaDepth;
  static constexpr int kValueSteps = kTileRows / kMmaDepth;
  static constexpr int kFirstTurnBarrier = 1;
  static constexpr int kFirstOwnBarrier = kFirstTurnBarrier + kWorkGroups;

  // Among the job's queries; negative if it is none of them.
  MLA_DEVICE int row(const Job& job, int half) const {
    return member_ * kMmaRows + accumulator_row(half) + job.rows - Shape::kJobRows;
  }

  MLA_DEVICE void await_turn() const {
    if constexpr (Shape::kTeamGroups > 1)
      sync_threads<kWorkGroups * kGroupThreads>(kFirstTurnBarrier + member_);
  }

  MLA_DEVICE void pass_turn() const {
    if constexpr (Shape::kTeamGroups > 1)
      signal_threads<kWorkGroups * kGroupThreads>(kFirstTurnBarrier + 1 - member_);
  }

  MLA_DEVICE Label::Kind await_keys() {
    team_.key_ring.loaded[key_.index].wait(key_.parity);
    return static_cast<Label::Kind>(uniform(team_.labels[key_.index].kind));
  }

  MLA_DEVICE void release_keys() {
    team_.key_ring.freed[key_.index].arrive();
    key_.advance();
  }

  MLA_DEVICE void take_queries() {
    const int lane = unhoisted_lane_index();
    const int own_row = member_ * kMmaRows + warp_in_group() * kWarpRows + lane % kWarpRows;
    const auto& columns = team_.keys[key_.index].columns;
    MLA_UNROLL
    for (int step = 0; step < kKeySteps; ++step) {
      const Fragment fragment = load_fragment(
          fragment_address(columns[step / kAtomSteps], own_row, lane, step % kAtomSteps));
      if (step < kHeldSteps) {
        q_[step] = fragment;
      } else {
        store_fragment(fragment_address(team_.q_rest, own_row, lane, step - kHeldSteps), fragment);
      }
    }
    release_keys();
    if constexpr (kHeldSteps < kKeySteps) {
      fence_async_proxy();
      sync_warpgroup(kFirstOwnBarrier + warpgroup_index());
    }
  }

  MLA_DEVICE void start_scores() {
    const auto& keys = team_.keys[key_.index];
    scores_.pin();
    begin_mmas();
    MLA_UNROLL
    for (int step = 0; step < kHeldSteps; ++step)
      mma_add<T>(scores_, q_[step], keys.across(step), step > 0);
    MLA_UNROLL
    for (int step = kHeldSteps; step < kKeySteps; ++step) {
      const int rows = member_ * kMmaRows / kBandRows * Shape::Rest::kBandBytes;
      mma_add<T>(scores_, operand(team_.q_rest, step - kHeldSteps) + rows, keys.across(step));
    }
    commit_mmas();
  }

  MLA_DEVICE void start_values(bool adds) {
    team_.value_ring.loaded[value_.index].wait(value_.parity);
    const auto& values = team_.values[value_.index];
    out_.pin();
    begin_mmas();
    MLA_UNROLL
    for (int step = 0; step < kValueSteps; ++step)
      mma_add<T, true>(out_, weights_[step], values.down(step), adds || step > 0);
    commit_mmas();
  }

  MLA_DEVICE void await_values() {
    scores_.pin();
    wait_for_mmas();
    out_.pin();
    team_.value_ring.freed[value_.index].arrive();
    value_.advance();
  }

  // Turns the scores into weights. Gives the factors for what was accumulated before them.
  MLA_DEVICE void weigh(Label::Kind kind, float (&factors)[2]) {
    scores_.pin();
    if (kind == Label::kMaskedKeys) apply_mask();
    release_keys();
    float tops[2];
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      float chains[2] = {scores_.at(half, 0), scores_.at(half, 1)};
      MLA_UNROLL
      for (int i = 2; i < Scores::kPerRow; ++i)
        chains[i % 2] = fmaxf(chains[i % 2], scores_.at(half, i));
      tops[half] = rounded_logit(fmaxf(chains[0], chains[1]), p_.scale_log2);
    }
    TileLogits tiles[2];
    summarize_rows<Rule>(tops, tiles);
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      // The output is rescaled after every tile anyway, so a bf16 reference is the maximum.
      float reference = max_logits_[half] = fmaxf(max_logits_[half], tiles[half].max);
      if constexpr (Rule::kFalls)
        reference = Rule::next_reference(tiles[half], rows_[half].reference, max_logits_[half]);
      factors[half] = rows_[half].move_reference(reference);
    }
    if (rows_[0].needs_centering() || rows_[1].needs_centering()) [[unlikely]] {
      scores_.center_row(0, rows_[0], p_.scale_log2);
      scores_.center_row(1, rows_[1], p_.scale_log2);
    }
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      MLA_UNROLL
      for (int i = 0; i < Scores::kPerRow; ++i)
        scores_.at(half, i) = rows_[half].add(scores_.at(half, i), p_.scale_log2);
    }
  }

  MLA_DEVICE void apply_mask() {
    const Label& label = team_.labels[key_.index];
    const Job& job = team_.jobs[job_];
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = job.first.token + greater(row(job, half), 0);
      const int begin = job.visibility.begin(p_.mask, token);
      const int end = job.visibility.end(p_.mask, token);
      MLA_UNROLL
      for (int box = 0; box < kTileBoxes; ++box) {
        const int first = label.end[box] - kBoxRows;
        scores_.hide(
            half, box,
            low_bits(end - first) & ~low_bits(greater(begin - first, kBoxRows - label.count[box])));
      }
    }
  }

  MLA_DEVICE void round_weights() {
    MLA_UNROLL
    for (int step = 0; step < kValueSteps; ++step)
      weights_[step] = scores_.template fragment<T>(step);
  }

  MLA_DEVICE RowIndex locate(const Job& job, int half) const {
    return {job.first.outer, job.first.token + row(job, half), job.first.head};
  }

  // Writes the statistics of the job at hand, and moves on to the next.
  MLA_DEVICE void finish_rows(float (&normalizers)[2]) {
    const Job& job = team_.jobs[job_];
    float sums[2] = {rows_[0].sum, rows_[1].sum};
    reduce_rows(sums, [](float a, float b) { return a + b; });
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Softmax whole{rows_[half].reference, sums[half]};
      normalizers[half] = whole.normalizer() * sink_factor(p_.sinks, job.first.head, whole.lse2());
      if (lane_column() == 0 && row(job, half) >= 0)
        store_statistics(p_, locate(job, half), whole.lse2(), max_logits_[half]);
      rows_[half] = {};
      max_logits_[half] = -kInfinity;
    }
    job_ = job_ + 1 < Shape::kOpenJobs ? job_ + 1 : 0;
  }

  MLA_DEVICE void store(const Job& job, const float (&normalizers)[2]) {
    MLA_UNROLL
    for (int half = 0; half < 2; ++half)
      out_.template store_result<T>(half, normalizers[half], p_.rounding,
                                    p_.out.row(locate(job, half)), row(job, half) >= 0);
  }

  MLA_DEVICE void finish_last(bool adds) {
    // Takes the turn that the other passed last, so that no barrier is left half met.
    if (member_ == 0) await_turn();
    start_values(adds);
    const Job& job = team_.jobs[job_];
    float normalizers[2];
    finish_rows(normalizers);
    await_values();
    store(job, normalizers);
  }

  const Problem& p_;
  Shape::Team& team_;
  int member_;
  int job_ = 0;
  RingCursor<Shape::kKeySlots> key_;
  RingCursor<Shape::kValueSlots> value_;
  OnlineSoftmax<Rule> rows_[2];
  float max_logits_[2] = {-kInfinity, -kInfinity};
  Fragment q_[kHeldSteps];
  Fragment weights_[kValueSteps];
  Scores scores_;
  Accumulator<Shape::kDv> out_;
};

}  // namespace mla::gpu::hopper::prefill
