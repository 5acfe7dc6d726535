// The entry points of the scan's backward pass.
#include <mla/backward.h>

#include "kernels/ops/backward/scan.hpp"
#include "src/api/backward_call.hpp"
#include "src/api/describe_scan.hpp"

using namespace mla;
using namespace mla::api;

namespace {

class ScanBackwardCall {
 public:
  ScanBackwardCall(const Context& context, const mla_scan_backward_args& a, bool is_run)
      : context_(context) {
    const Scan& s = described.s =
        describe_scan(read_struct("forward", a.forward), is_run, context.device().faults());
    if (!is_run) return;
    if (s.initial_states.data != nullptr && s.initial_states.data == s.final_states.data)
      reject(
          "forward->final_state is the same as its initial state, which the gradients need as it "
          "was");
    if (s.batch > 0) read_step_gradients(a);

    require_array("d_a", described.d_a = a.d_a);
    require_input_of("d_d", a.d_d, "d", s.d);
    require_input_of("d_delta_bias", a.d_delta_bias, "delta_bias", s.delta_bias);
    allow_array("d_d", described.d_d = a.d_d);
    allow_array("d_delta_bias", described.d_delta_bias = a.d_delta_bias);
    allow_array("d_final_state", described.d_final_state = a.d_final_state);
    allow_array("d_initial_state", described.d_initial_state = a.d_initial_state);
  }

  void place(WorkspaceArrays& arrays) {
    described.place(arrays, context_.select(described).platform);
  }

  void run(void* stream) const {
    context_.select(described).on<ScanBackward>().run(described, context_.device(), stream);
  }

  ScanBackward described;

 private:
  void read_step_gradients(const mla_scan_backward_args& a) {
    const Scan& s = described.s;
    described.d_out =
        read_steps(s, {"d_out", require_pointer("d_out", a.d_out), a.d_out_strides,
                       "d_out_step_stride", a.d_out_step_stride, 0, s.channels, s.out_code});
    const auto packed = [&](const char* field, void* data, int groups, int rows) {
      if (data == a.d_out)
        reject("{} is {}, the same as d_out; it needs memory of its own", field, data);
      return read_steps(
          s, {field, require_pointer(field, data), {}, "", 0, groups, rows, s.code, true});
    };
    described.d_u = packed("d_u", a.d_u, 0, s.channels);
    described.d_delta = packed("d_delta", a.d_delta, 0, s.delta_channels.quotient(s.channels));
    described.d_b = packed("d_b", a.d_b, s.groups(), s.states);
    described.d_c = packed("d_c", a.d_c, s.groups(), s.states);
    require_input_of("d_z", a.d_z, "z", s.z.data);
    if (a.d_z != nullptr) described.d_z = packed("d_z", a.d_z, 0, s.channels);
  }

  const Context& context_;
};

}  // namespace

mla_status mla_scan_backward_query(mla_context* context, const mla_scan_backward_args* args,
                                   mla_call_info* info) {
  return query_backward<ScanBackwardCall>(__func__, context, args, info);
}

mla_status mla_scan_backward(mla_context* context, const mla_scan_backward_args* args,
                             void* stream) {
  return run_backward<ScanBackwardCall>(__func__, "mla_scan_backward_query", context, args, stream);
}
