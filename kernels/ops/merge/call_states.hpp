// Merging the states that an attention call has left in its workspace into the call's results.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/ops/merge/merge.hpp"

namespace mla {

// `max_logits` are those of the states, in the layout of their LSE.
inline StateMerge merge_into_results(const Problem& p, const States& states,
                                     const char* max_logits) {
  StateMerge m;
  m.rows = p.row_order();
  m.d_v = p.d_v;
  m.row_chunks = Divisor(ceil_div(p.d_v, kChunkValues));
  m.aligned = p.aligned;
  m.rounding = p.rounding;
  m.sinks = p.sinks;
  m.empty_lse_is_positive = p.empty_lse_is_positive;
  m.result = {.out = p.out, .lse = p.lse, .code = p.out_code()};
  m.queries = p.queries;
  m.batch = p.batch;
  m.input_max = max_logits;
  m.max_logits = p.max_logits;
  m.input_count = 1;
  m.inputs[0] = states;
  return m;
}

// The states of a call that runs as two passes, each over some of its keys. They have the format of
// the output.
class TwoPasses {
 public:
  static size_t states_bytes(const Problem& whole) {
    return kPasses * rows_of(whole) * (row_bytes(whole) + 2 * sizeof(float));
  }

  // `states` may be null if no pass is run.
  TwoPasses(const Problem& whole, char* states) : whole_(whole) {
    states_.count = kPasses;
    states_.code = whole.out_code();
    states_.out = whole.packed_rows(states, row_bytes(whole));
    states_.out_step = rows_of(whole) * row_bytes(whole);
    states_.lse = whole.packed_rows(advanced(states, kPasses * states_.out_step), sizeof(float));
    states_.lse_step = rows_of(whole) * int64_t{sizeof(float)};
    max_logits_ = advanced(states_.lse.data, kPasses * states_.lse_step);
  }

  // Returns the whole call, with state `index` as its results.
  Problem into_state(int index) const {
    Problem p = whole_;
    p.rounding = Rounding::kNearestEven;
    if (!passes_take_sinks()) p.sinks = nullptr;
    p.out = states_.out;
    p.out.data = advanced(p.out.data, index * states_.out_step);
    p.lse = p.max_logits = states_.lse;
    p.lse.data = advanced(p.lse.data, index * states_.lse_step);
    p.max_logits.data = whole_.max_logits.data != nullptr
                            ? advanced(max_logits_, index * states_.lse_step)
                            : nullptr;
    return p;
  }

  StateMerge merge() const {
    StateMerge m = merge_into_results(whole_, states_, max_logits_);
    m.states_have_sinks = passes_take_sinks();
    return m;
  }

 private:
  static constexpr int kPasses = 2;

  static int64_t rows_of(const Problem& p) { return int64_t{p.queries.tokens} * p.heads(); }

  static int64_t row_bytes(const Problem& p) {
    return round_up(p.d_v * bits_of(p.out_code()) / 8, kChunkBytes);
  }

  static char* advanced(char* pointer, int64_t bytes) {
    return pointer != nullptr ? pointer + bytes : nullptr;
  }

  // Whether each pass applies the sinks itself. The merge undoes them only approximately, and with
  // any rounding but to nearest even that small error could become a whole rounding step.
  bool passes_take_sinks() const {
    return whole_.sinks != nullptr && whole_.rounding == Rounding::kNearestEven;
  }

  const Problem& whole_;
  States states_;
  char* max_logits_;
};

}  // namespace mla
