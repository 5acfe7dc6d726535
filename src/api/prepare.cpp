// The entry points that prepare rows.
#include "src/api/attention.hpp"
#include "src/api/boundary.hpp"
#include "src/api/describe_prepare.hpp"

using namespace mla;
using namespace mla::api;

namespace {

void run_prepare(const Context& context, const Prepare& prepare, void* stream) {
  if (prepare.tokens == 0) return;
  const DeviceScope scope(context.device(), stream);
  context.row_kernels().prepare(prepare, context.device(), stream);
}

// Whether a transform's rows are the rows of the call's output, in their order.
bool takes_output_rows(const Transform& t, const Problem& p) {
  const bool are_requests_adjacent = p.batch == 1 || p.queries.offsets != nullptr ||
                                     p.out.outer_stride == p.queries.q_len * t.values.token_stride;
  return t.rows == p.queries.tokens * p.heads() && t.heads.value() == p.heads() &&
         t.width == p.d_v && t.code == p.out_code() && are_requests_adjacent &&
         t.values.token_stride == p.out.token_stride && t.values.head_stride == p.out.head_stride;
}

// Returns the epilogue as an OutputCast, or none if it is not of that form.
OutputCast as_cast(const Prepare& epilogue, const Problem& p) {
  const Transform& t = epilogue.transforms[0];
  const QuantScheme& scheme = t.packing.scheme;
  const bool has_other_stages = t.pool.exists() || t.ratio.value() > 1 || t.norm.width > 0 ||
                                t.hadamard > 0 || t.head_weights.folded != nullptr;
  const bool turns = t.turn.width == kCastRopeCols && t.turn.first_col + t.turn.width == t.width &&
                     !t.turn.pairs_halves && epilogue.cos_sin_code == Code::kFloat;
  const bool quantizes = !t.slots.exists() && scheme.latent == Code::kE4m3 && !scheme.fnuz &&
                         scheme.group_log2 >= kMinCastGroupLog2;
  if (has_other_stages || !turns || !quantizes || !t.aligned || !takes_output_rows(t, p)) return {};
  return {.codes = t.target.latent,
          .scales = t.target.scales,
          .positions = epilogue.positions,
          .cos_sin = reinterpret_cast<const float*>(epilogue.cos_sin),
          .scale_word_stride = t.scale_word_stride,
          .max_positions = epilogue.max_positions,
          .sine_sign = t.turn.sine_sign,
          .group_log2 = static_cast<int16_t>(scheme.group_log2),
          .min_scale_log2 = static_cast<int16_t>(t.min_scale_log2),
          .has_byte_scales = scheme.scale == Code::kE8m0};
}

}  // namespace

mla_status mla_prepare(mla_context* context, const mla_prepare_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    run_prepare(ctx, describe(read_struct("args", args), ctx.device().faults()), stream);
  });
}

mla_status mla_prefill_and_prepare(mla_context* context, const mla_attention_args* attention,
                                   const mla_prepare_args* epilogue, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const mla_attention_args a = read_struct("attention", attention);
    const mla_prepare_args e = read_struct("epilogue", epilogue);
    const Attention call = describe(a, Call::kPrefill, Needs::kTensors, ctx.device().faults());
    require_range("count", e.count, 1, 1);
    const Prepare prepare = describe(e, ctx.device().faults());
    if (const void* values = e.transforms[0]->values; values != a.out)
      reject("transforms[0]->values is {}; it must be the attention's out, {}", values, a.out);
    if (!run_attention(Call::kPrefill, ctx, a, call, as_cast(prepare, call.problem), stream))
      run_prepare(ctx, prepare, stream);
  });
}
