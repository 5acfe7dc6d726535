#include "src/core/cascade.hpp"

#include <initializer_list>

#include "kernels/ops/merge/call_states.hpp"

namespace mla {
namespace {

constexpr int kPasses = 2;

int64_t rows_of(const Problem& p) { return int64_t{p.queries.tokens} * p.heads(); }

int64_t row_bytes(const Problem& p) {
  return round_up(p.d_v * bits_of(p.out_code()) / 8, kChunkBytes);
}

char* advanced(char* pointer, int64_t bytes) {
  return pointer != nullptr ? pointer + bytes : nullptr;
}

// Whether the tokens of consecutive requests are evenly spaced.
bool is_flat(const Problem& p, const Tensor& tensor) {
  return p.queries.q_len <= 1 || p.batch == 1 ||
         tensor.outer_stride == p.queries.q_len * tensor.token_stride;
}

// Whether each pass applies the sinks itself. The merge undoes them only approximately, and with
// any rounding but to nearest even that small error could become a whole rounding step.
bool passes_take_sinks(const Problem& p) {
  return p.sinks != nullptr && p.rounding == Rounding::kNearestEven;
}

// The same rows, with all the batch's tokens counted as one request's.
Tensor flattened(const Problem& p, Tensor tensor) {
  if (p.queries.q_len == 1) tensor.token_stride = tensor.outer_stride;
  tensor.outer_stride = 0;
  return tensor;
}

}  // namespace

bool cascades(const Problem& p) {
  const bool starts_at_0 = p.sources[0].pages.starts == nullptr && p.mask.before == kMaxKeys;
  return p.prefix.groups > 0 && !p.is_prefill && !p.invariant && p.has_cache() &&
         p.queries.listing == Listing::kNone && starts_at_0 && !p.mask.top_left &&
         !p.bias.exists() && is_flat(p, p.q.latent) && is_flat(p, p.q.rope);
}

Cascade::Cascade(const Problem& whole, char* states) : whole_(whole) {
  states_.count = kPasses;
  states_.code = whole.out_code();
  states_.out = packed_rows(whole, states, row_bytes(whole));
  states_.out_step = rows_of(whole) * row_bytes(whole);
  states_.lse = packed_rows(whole, advanced(states, kPasses * states_.out_step), sizeof(float));
  states_.lse_step = rows_of(whole) * int64_t{sizeof(float)};
  max_logits_ = advanced(states_.lse.data, kPasses * states_.lse_step);
}

size_t Cascade::states_bytes(const Problem& whole) {
  return kPasses * rows_of(whole) * (row_bytes(whole) + 2 * sizeof(float));
}

Problem Cascade::pass(Pass which) const {
  const int index = which == Pass::kPrefixes ? 0 : 1;
  Problem p = whole_;
  p.prefix.pass = which;
  p.rounding = Rounding::kNearestEven;
  if (!passes_take_sinks(whole_)) p.sinks = nullptr;
  p.out = states_.out;
  p.out.data = advanced(p.out.data, index * states_.out_step);
  p.lse = p.max_logits = states_.lse;
  p.lse.data = advanced(p.lse.data, index * states_.lse_step);
  p.max_logits.data =
      whole_.max_logits.data != nullptr ? advanced(max_logits_, index * states_.lse_step) : nullptr;
  if (which == Pass::kRest) return p;

  for (Tensor* tensor : {&p.q.latent, &p.q.rope, &p.out, &p.lse, &p.max_logits})
    *tensor = flattened(whole_, *tensor);
  p.batch = p.prefix.groups;
  p.mask = {};
  return p;
}

StateMerge Cascade::merge() const {
  StateMerge m = merge_into_results(whole_, states_, max_logits_);
  m.states_have_sinks = passes_take_sinks(whole_);
  return m;
}

}  // namespace mla
