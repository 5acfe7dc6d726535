// The entry points of attention's backward pass.
#include <mla/backward.h>

#include "src/api/attention_backward.hpp"
#include "src/api/backward_call.hpp"
#include "src/api/describe.hpp"
#include "src/api/describe_queries.hpp"

using namespace mla;
using namespace mla::api;

namespace {

class PrefillBackwardCall {
 public:
  PrefillBackwardCall(const Context& context, const mla_prefill_backward_args& a, bool is_run)
      : context_(context), kernel_(a.kernel) {
    const mla_attention_args forward = read_struct("forward", a.forward);
    const Needs needs = is_run ? Needs::kTensors : Needs::kShapes;
    described = backward_of(
        api::describe(forward, api::Call::kPrefill, needs, context.device().faults()).problem);
    described.is_fast = forward.products == MLA_PRODUCTS_FAST_BACKWARD;
    context.select(described, kernel_);
    if (!is_run) return;
    if (described.p.queries.tokens > 0) read_query_side(a, forward);
    if (described.sums.slots > 0) read_key_side(a);
    require_input_of("d_sinks", a.d_sinks, "sinks", forward.sinks);
    allow_array("d_sinks", a.d_sinks);
    described.d_sinks = a.d_sinks;
  }

  void place(WorkspaceArrays& arrays) { place_backward(context_, described, arrays); }

  void run(void* stream) const {
    context_.select(described, kernel_)
        .on<AttentionBackward>()
        .run(described, context_.device(), stream);
  }

  AttentionBackward described;

 private:
  void read_query_side(const mla_prefill_backward_args& a, const mla_attention_args& forward) {
    const Problem& p = described.p;
    const TokenLayouts layouts{p.queries, p.batch, p.heads()};
    require_pointer("forward->lse", forward.lse);
    described.d_out =
        make_tensor(layouts.of("d_out", "d_out_strides", require_pointer("d_out", a.d_out),
                               a.d_out_strides, p.d_v, kValueBytes));
    described.d_lse = make_tensor(
        layouts.of("d_lse", "d_lse_strides", a.d_lse, a.d_lse_strides, 1, sizeof(float)));
    described.d_q = make_tensor(layouts.of("d_q", "d_q_strides", require_pointer("d_q", a.d_q),
                                           a.d_q_strides, p.d_qk, kValueBytes, true));
    if (a.d_q == a.d_out || a.d_q == forward.q)
      reject("d_q is {}, the same as d_out or q; it needs memory of its own", a.d_q);
  }

  void read_key_side(const mla_prefill_backward_args& a) {
    const Problem& p = described.p;
    const auto read = [&](const char* field, void* data, const mla_strides& strides, int width) {
      return make_tensor(
          {field,
           {field, "_strides"},
           "request",
           require_pointer(field, data),
           {strides.request, strides.token, strides.head},
           {p.sources[0].pages.num_pages, described.sums.page_size, described.kv_heads()},
           width,
           kValueBytes,
           true});
    };
    described.d_keys[KeySums::kKey] = read("d_k", a.d_k, a.d_k_strides, p.d_qk);
    if (p.has_cache()) return require_null("d_v", a.d_v, " with a cache, since d_k includes it");
    described.d_keys[KeySums::kValue] = read("d_v", a.d_v, a.d_v_strides, p.d_v);
    if (a.d_v == a.d_k) reject("d_v is {}, the same as d_k; it needs memory of its own", a.d_v);
  }

  const Context& context_;
  const char* kernel_;
};

}  // namespace

mla_status mla_prefill_backward_query(mla_context* context, const mla_prefill_backward_args* args,
                                      mla_call_info* info) {
  return query_backward<PrefillBackwardCall>(__func__, context, args, info);
}

mla_status mla_prefill_backward(mla_context* context, const mla_prefill_backward_args* args,
                                void* stream) {
  return run_backward<PrefillBackwardCall>(__func__, "mla_prefill_backward_query", context, args,
                                           stream);
}
