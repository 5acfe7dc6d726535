#include "src/api/describe_scan.hpp"

#include "src/api/describe_cache.hpp"

namespace mla::api {
namespace {

// Of the channels that share each of `count` things.
Divisor read_sharing(const char* field, int count, int channels) {
  if (count < 1 || channels % count != 0)
    reject("{} is {}; it must divide channels, which is {}", field, count, channels);
  return Divisor(channels / count);
}

void read_scan_arrays(const mla_scan_args& a, bool is_run, Scan& s) {
  s.aligned = true;
  const auto read = [&](const char* field, const void* data, const mla_scan_strides& strides,
                        int64_t step_stride, int groups, int rows, bool is_output = false) {
    if (is_run) require_pointer(field, data);
    if (is_run && !is_output) require_apart_from_out(field, data, a.out);
    const Code code = is_output ? s.out_code : s.code;
    const ScanArray array = read_steps(s, {field,
                                           data,
                                           strides,
                                           {"step_strides.", field},
                                           step_stride,
                                           groups,
                                           rows,
                                           code,
                                           is_output});
    s.aligned = s.aligned && array.step_stride == 1 && is_aligned(array, 4 * bits_of(code) / 8);
    return array;
  };
  const mla_step_strides& steps = a.step_strides;
  s.u = read("u", a.u, a.u_strides, steps.u, 0, s.channels);
  s.delta = read("delta", a.delta, a.delta_strides, steps.delta, 0,
                 s.delta_channels.quotient(s.channels));
  s.b = read("b", a.b, a.b_strides, steps.b, s.groups(), s.states);
  s.c = read("c", a.c, a.c_strides, steps.c, s.groups(), s.states);
  s.out = read("out", a.out, a.out_strides, steps.out, 0, s.channels, true);
  if (a.z != nullptr) s.z = read("z", a.z, a.z_strides, steps.z, 0, s.channels);
}

StateRows read_state(const char* field, const float* wide, const void* narrow, mla_format format) {
  allow_array(field, wide);
  if (narrow == nullptr) return {reinterpret_cast<char*>(const_cast<float*>(wide))};
  require_null(field, wide, " when its 16-bit form is set");
  require_aligned({field, "_16"}, narrow, kValueBytes);
  if (format != MLA_FORMAT_BF16 && format != MLA_FORMAT_FP16)
    reject("state_format is {}; it must be MLA_FORMAT_BF16 or MLA_FORMAT_FP16 when {}_16 is set",
           format, field);
  return {static_cast<char*>(const_cast<void*>(narrow)), read_plain_code("state_format", format)};
}

void read_scan_states(const mla_scan_args& a, Scan& s) {
  s.initial_states =
      read_state("initial_state", a.initial_state, a.initial_state_16, a.state_format);
  s.final_states = read_state("final_state", a.final_state, a.final_state_16, a.state_format);
  if (!s.has_16_bit_states())
    require_zero("state_format", a.state_format, " unless a state is 16-bit");
  if (s.initial_states.data == s.final_states.data && s.initial_states.code != s.final_states.code)
    reject("initial_state and final_state are the same array; they must then have the same format");

  allow_array("state_indices", a.state_indices);
  s.state_indices = a.state_indices;
  if (a.state_indices == nullptr)
    require_zero("state_slots", a.state_slots, " when state_indices is NULL");
  s.state_slots = a.state_indices != nullptr
                      ? require_range("state_slots", a.state_slots, 1, kMaxRows / s.channels)
                      : s.batch;
  require_aligned("has_initial_state", a.has_initial_state, 1);
  s.has_initial_state = a.has_initial_state;
  s.state_stride =
      read_stride("state_stride", a.state_stride, s.state_slots, s.state_index(s.channels, 0));
}

}  // namespace

ScanArray read_steps(const Scan& s, const StepLayout& given) {
  const mla_scan_strides& strides = given.strides;
  const auto stride = [&](const char* axis) { return Field(given.field, "_strides.", axis); };
  if (given.groups == 0) require_zero(stride("group"), strides.group);
  if (s.offsets != nullptr)
    require_zero(stride("request"), strides.request, " when offsets is set");
  const int requests = s.offsets != nullptr ? 1 : s.batch;
  const int groups = std::max(given.groups, 1);
  const int bytes = bits_of(given.code) / 8;
  Layout layout{given.field,
                {given.field, "_strides"},
                "request",
                given.data,
                {strides.request, strides.group, strides.row},
                {requests, groups, given.rows},
                s.steps,
                bytes,
                given.is_output,
                {"group", "row"}};
  if (given.step_stride == 0) return {make_tensor(layout)};

  // Steps take the place of groups as the middle axis, and a step's rows are contiguous.
  require_range(stride("row"), strides.row, 0, 1);
  read_stride(given.step_field, given.step_stride, s.steps, given.rows);
  layout.strides = {strides.request, s.steps > 1 ? given.step_stride : 0, strides.group};
  layout.sizes = {requests, s.steps, groups};
  layout.width = given.rows;
  layout.inner_axes = {"step", "group"};
  const Tensor tensor = make_tensor(layout);
  return {{tensor.data, tensor.outer_stride, tensor.head_stride, bytes},
          s.steps > 1 ? given.step_stride : 1};
}

Scan describe_scan(const mla_scan_args& a, bool is_run, FaultFlags faults) {
  Scan s;
  s.faults = faults;
  require_zero("reserved", a.reserved);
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
  is_run = is_run && s.batch > 0;
  allow_array("offsets", a.offsets);
  s.offsets = a.offsets;
  read_scan_arrays(a, is_run, s);
  read_scan_states(a, s);

  const int segments =
      require_range("segments", a.segments, 0, kMaxRows / s.channels / std::max(s.batch, 1));
  s.segments = Divisor(std::clamp(segments, 1, ceil_div(s.steps, kSegmentSteps)));

  if (is_run) require_array("a", a.a);
  allow_array("d", a.d);
  allow_array("delta_bias", a.delta_bias);
  s.a = a.a;
  s.d = a.d;
  s.delta_bias = a.delta_bias;
  return s;
}

}  // namespace mla::api
