// The entry point that merges states.
#include "kernels/ops/merge/merge.hpp"

#include "src/api/boundary.hpp"
#include "src/api/describe_cache.hpp"

using namespace mla;
using namespace mla::api;

namespace {

// One of the arrays of a merge, less its axis of states.
Tensor read_array(const mla_merge_args& a, Field field, Field strides_field, const void* data,
                  const mla_strides& strides, int width, Code code, bool is_output) {
  return make_tensor({field,
                      strides_field,
                      "request",
                      data,
                      {strides.request, strides.token, strides.head},
                      {a.batch, a.q_len, a.heads},
                      width,
                      bits_of(code) / 8,
                      is_output});
}

// In bytes.
int64_t read_step(Field field, int64_t given, int64_t packed, int count, Code code) {
  const int64_t step = or_default(given, packed);
  if (step < 0 || step > kMaxSpan / count)
    reject("{} is {}; it must not be negative, and {} steps of it must fit the address space",
           field, step, count);
  return count > 1 ? step * (bits_of(code) / 8) : 0;
}

States read_states(const mla_merge_args& a, int rows, int index) {
  const std::string name = fmt::format("states[{}]", index);
  const std::string path = name + "->";
  const char* owner = path.c_str();
  const mla_states given = read_struct(name.c_str(), a.states[index]);
  States states;
  states.code = read_plain_code({owner, "format"}, given.format);
  states.count = require_range({owner, "count"}, or_default<int64_t>(given.count, 1), 1, INT_MAX);
  if (rows > 0) {
    require_pointer({owner, "out"}, given.out);
    require_pointer({owner, "lse"}, given.lse);
  }
  states.out = read_array(a, {owner, "out"}, {owner, "out_strides"}, given.out, given.out_strides,
                          a.d_v, states.code, false);
  states.lse = read_array(a, {owner, "lse"}, {owner, "lse_strides"}, given.lse, given.lse_strides,
                          1, Code::kFloat, false);
  states.out_step = read_step({owner, "out_step"}, given.out_step, int64_t{rows} * a.d_v,
                              states.count, states.code);
  states.lse_step =
      read_step({owner, "lse_step"}, given.lse_step, rows, states.count, Code::kFloat);
  return states;
}

bool have_same_strides(const Tensor& a, const Tensor& b) {
  return a.outer_stride == b.outer_stride && a.token_stride == b.token_stride &&
         a.head_stride == b.head_stride;
}

// Another layout over the same memory would overwrite rows that are yet to be read.
void require_safe_in_place(const States& result, const States& input, int index) {
  const bool out_differs = result.code != input.code || !have_same_strides(result.out, input.out);
  if (result.out.data == input.out.data && out_differs)
    reject("out is states[{}]->out; to merge in place, it must have the same format and strides",
           index);
  if (result.lse.data == input.lse.data && !have_same_strides(result.lse, input.lse))
    reject("lse is states[{}]->lse; to merge in place, it must have the same strides", index);
}

StateMerge describe(mla_merge_args a) {
  StateMerge m;
  require_range("heads", a.heads, 1, kMaxHeads);
  a.q_len = require_range("q_len", or_default(a.q_len, 1), 1, kMaxRows / a.heads);
  require_range("batch", a.batch, 0, kMaxRows / a.heads / a.q_len);
  m.rows = {a.batch * a.q_len * a.heads, Divisor(a.heads), Divisor(a.q_len)};
  m.d_v = require_range("d_v", a.d_v, 1, kWideDv);
  m.row_chunks = Divisor(ceil_div(m.d_v, kChunkValues));
  if (a.inputs > kMaxInputs) {
    reject(
        "inputs is {}; it must be at most {}. Give evenly spaced states as one input with a count, "
        "or merge in steps into FP32",
        a.inputs, kMaxInputs);
  }
  m.input_count = require_range("inputs", a.inputs, 1, kMaxInputs);
  require_pointer("states", a.states);
  for (int index = 0; index < m.input_count; ++index)
    m.inputs[index] = read_states(a, m.rows.count, index);

  States& result = m.result;
  result.code = a.out_format != 0 ? read_plain_code("out_format", a.out_format) : m.inputs[0].code;
  m.rounding = read_rounding(a.out_rounding, result.code);
  result.out = read_array(a, "out", "out_strides", a.out, a.out_strides, a.d_v, result.code, true);
  if (a.lse != nullptr)
    result.lse = read_array(a, "lse", "lse_strides", a.lse, a.lse_strides, 1, Code::kFloat, true);
  allow_array("sinks", a.sinks);
  m.sinks = a.sinks;
  if (m.rows.count == 0) return m;

  require_pointer("out", a.out);
  m.aligned = m.d_v % kChunkValues == 0 && is_aligned(result.out);
  for (int index = 0; index < m.input_count; ++index) {
    const States& input = m.inputs[index];
    require_safe_in_place(result, input, index);
    m.aligned = m.aligned && is_aligned(input.out) && input.out_step % kChunkBytes == 0;
  }
  return m;
}

}  // namespace

mla_status mla_merge(mla_context* context, const mla_merge_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const StateMerge merge = describe(read_struct("args", args));
    if (merge.rows.count == 0) return;
    const DeviceScope scope(ctx.device(), stream);
    ctx.row_kernels().merge(merge, ctx.device(), stream);
  });
}
