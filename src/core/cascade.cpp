#include "src/core/cascade.hpp"

#include <initializer_list>

namespace mla {
namespace {

// Whether the tokens of consecutive requests are evenly spaced.
bool is_flat(const Problem& p, const Tensor& tensor) {
  return p.queries.q_len <= 1 || p.batch == 1 ||
         tensor.outer_stride == p.queries.q_len * tensor.token_stride;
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

Problem cascade_pass(const TwoPasses& passes, Pass which) {
  Problem p = passes.into_state(which == Pass::kPrefixes ? 0 : 1);
  p.prefix.pass = which;
  if (which == Pass::kRest) return p;

  for (Tensor* tensor : {&p.q.latent, &p.q.rope, &p.out, &p.lse, &p.max_logits})
    *tensor = flattened(p, *tensor);
  p.batch = p.prefix.groups;
  p.mask = {};
  return p;
}

}  // namespace mla
