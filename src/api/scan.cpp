// The entry point of the selective scan.
#include "kernels/ops/scan/scan.hpp"

#include <mla/scan.h>

#include "src/api/boundary.hpp"
#include "src/api/describe_cache.hpp"

using namespace mla;
using namespace mla::api;

namespace {

// Of the channels that share each of `count` things.
Divisor read_sharing(const char* field, int count, int channels) {
  if (count < 1 || channels % count != 0)
    reject("{} is {}; it must divide channels, which is {}", field, count, channels);
  return Divisor(channels / count);
}

void read_scan_tensors(const mla_scan_args& a, Scan& s) {
  s.aligned = true;
  // Only b and c have `groups`.
  const auto read = [&](const char* field, const char* strides_field, const void* data,
                        const mla_scan_strides& strides, int groups, int rows,
                        bool is_output = false) {
    if (groups == 0) require_zero({strides_field, ".group"}, strides.group);
    if (s.batch > 0) require_pointer(field, data);
    if (s.batch > 0 && !is_output) require_apart_from_out(field, data, a.out);
    const int bytes = bits_of(is_output ? s.out_code : s.code) / 8;
    const Tensor tensor = make_tensor({field,
                                       strides_field,
                                       "request",
                                       data,
                                       {strides.request, strides.group, strides.row},
                                       {s.batch, std::max(groups, 1), rows},
                                       s.steps,
                                       bytes,
                                       is_output,
                                       {"group", "row"}});
    s.aligned = s.aligned && is_aligned(tensor, 4 * bytes);
    return tensor;
  };
  const int groups = s.group_channels.quotient(s.channels);
  s.u = read("u", "u_strides", a.u, a.u_strides, 0, s.channels);
  s.delta = read("delta", "delta_strides", a.delta, a.delta_strides, 0,
                 s.delta_channels.quotient(s.channels));
  s.b = read("b", "b_strides", a.b, a.b_strides, groups, s.states);
  s.c = read("c", "c_strides", a.c, a.c_strides, groups, s.states);
  s.out = read("out", "out_strides", a.out, a.out_strides, 0, s.channels, true);
}

Scan describe(const mla_scan_args& a) {
  Scan s;
  s.channels = require_range("channels", a.channels, 1, kMaxRows);
  s.batch = require_range("batch", a.batch, 0, kMaxRows / s.channels);
  s.steps = require_range("steps", a.steps, 1, kMaxKeys);
  s.states = require_range("states", a.states, 1, kMaxScanStates);
  s.group_channels = read_sharing("groups", or_default(a.groups, 1), s.channels);
  s.delta_channels =
      read_sharing("delta_channels", or_default(a.delta_channels, s.channels), s.channels);
  s.has_softplus = require_either("softplus", a.softplus, "0", "1");

  const auto format = or_default<mla_format>(a.format, MLA_FORMAT_FP32);
  s.code = read_plain_code("format", format);
  if (a.out_format != 0 && a.out_format != format && a.out_format != MLA_FORMAT_FP32)
    reject("out_format is {}; it must be 0, MLA_FORMAT_FP32 or format, which is {}", a.out_format,
           format);
  s.out_code = a.out_format == MLA_FORMAT_FP32 ? Code::kFloat : s.code;
  read_scan_tensors(a, s);

  if (s.batch > 0) require_array("a", a.a);
  allow_array("d", a.d);
  allow_array("delta_bias", a.delta_bias);
  allow_array("initial_state", a.initial_state);
  allow_array("final_state", a.final_state);
  s.a = a.a;
  s.d = a.d;
  s.delta_bias = a.delta_bias;
  s.initial_state = a.initial_state;
  s.final_state = a.final_state;
  return s;
}

}  // namespace

mla_status mla_scan(mla_context* context, const mla_scan_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const Scan scan = describe(read_struct("args", args));
    if (scan.batch == 0) return;
    const DeviceScope scope(ctx.device(), stream);
    ctx.select(scan).on<Scan>().run(scan, ctx.device(), stream);
  });
}
