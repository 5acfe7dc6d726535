#include "src/harness/gradient_case.hpp"

#include <fmt/format.h>

#include <cmath>

#include "src/reference/scan.hpp"
#include "src/reference/vsa.hpp"

namespace mla::harness {
namespace {

using Sizes = std::array<int, 3>;

template <class Body>
void for_each_index(Sizes sizes, Body body) {
  for (int outer = 0; outer < sizes[0]; ++outer) {
    for (int row = 0; row < sizes[1] * sizes[2]; ++row)
      body(Sizes{outer, row / sizes[2], row % sizes[2]});
  }
}

// A flat array declares no stride for its one request.
Strided poisoned_rows(mla_format format, Layout layout, Sizes sizes, int width) {
  Strided array(format, layout, sizes, width);
  if (sizes[0] == 1) array.declared[0] = 0;
  return array;
}

// A `sampling` of 0 gives only zeros.
void draw_sampled(Strided& array, Sizes sizes, int sampling) {
  std::mt19937_64 random(sizes[1]);
  int64_t index = 0;
  for_each_index(sizes, [&](Sizes at) {
    array.draw(at, random, sampling > 0 && index++ % sampling == 0 ? 1 : 0);
  });
}

Strided drawn_rows(mla_format format, Layout layout, Sizes sizes, int width, int sampling) {
  Strided array = poisoned_rows(format, layout, sizes, width);
  draw_sampled(array, sizes, sampling);
  return array;
}

double error_of(const reference::Gradient& gradient) {
  // A long sum that cancels to under a hundredth of its terms is measured against that hundredth.
  constexpr double kLeastShare = 0.01;
  double errors = 0;
  double norm = 0;
  const std::vector<double> zeros(gradient.width);
  for_each_index(gradient.sizes, [&](Sizes at) {
    const auto found = gradient.rows.find(at);
    const std::vector<double>& expected = found != gradient.rows.end() ? found->second : zeros;
    const std::vector<double> got = gradient.stored_row(at);
    for (int col = 0; col < gradient.width; ++col) {
      errors += (got[col] - expected[col]) * (got[col] - expected[col]);
      norm += expected[col] * expected[col];
    }
  });
  return errors == 0 ? 0
                     : std::sqrt(errors /
                                 std::max(norm, kLeastShare * kLeastShare * gradient.term_squares));
}

}  // namespace

Accuracy measure(const std::vector<reference::Gradient>& gradients) {
  Accuracy accuracy{.out_limit = 2 * output_limit(gradients[0].format), .has_lse = false};
  for (const reference::Gradient& gradient : gradients) {
    if (gradient.stored == nullptr) continue;
    const double error = error_of(gradient);
    const double limit = 2 * output_limit(gradient.format);
    if (gradient.format == gradients[0].format) accuracy.take(error, 0);
    if (!(error <= limit))
      accuracy.mistake +=
          fmt::format("{} is off by {:.2e} (limit {:.1e}). ", gradient.name, error, limit);
  }
  return accuracy;
}

PrefillGradients::PrefillGradients(HostCase& forward, Layout layout, bool has_d_lse, int sampling) {
  const reference::Attention call = forward.reference();
  const reference::Source& shape = call.source();
  const Sizes queries = call.query_sizes();
  const Sizes keys{shape.pages(), shape.page_size(), shape.kv_heads};
  adopt(args.d_out, args.d_out_strides,
        drawn_rows(call.format(), layout, queries, shape.d_v, sampling));
  if (has_d_lse)
    adopt(args.d_lse, args.d_lse_strides,
          drawn_rows(MLA_FORMAT_FP32, layout, queries, 1, sampling));
  Strided d_q = poisoned_rows(call.format(), layout, queries, shape.d_qk);
  if (!forward.bytes(Array::kQOffsets).empty()) draw_sampled(d_q, queries, 0);
  adopt(args.d_q, args.d_q_strides, std::move(d_q), Role::kResult);
  adopt(args.d_k, args.d_k_strides, poisoned_rows(call.format(), layout, keys, shape.d_qk),
        Role::kResult);
  if (!forward.bytes(Array::kValues).empty())
    adopt(args.d_v, args.d_v_strides, poisoned_rows(call.format(), layout, keys, shape.d_v),
          Role::kResult);
  if (!forward.bytes(Array::kSinks).empty()) allocate(args.d_sinks, call.heads());
}

VsaGradients::VsaGradients(const VsaCase& forward, Layout layout, int sampling) {
  const mla_vsa_args& f = forward.args;
  const auto result = [&](void*& field, mla_strides& strides, int tokens) {
    adopt(field, strides, poisoned_rows(f.format, layout, {f.batch, tokens, f.heads}, f.d),
          Role::kResult);
  };
  adopt(args.d_out, args.d_out_strides,
        drawn_rows(f.format, layout, {f.batch, f.q_len, f.heads}, f.d, sampling));
  result(args.d_q, args.d_q_strides, f.q_len);
  result(args.d_k, args.d_k_strides, f.kv_len);
  result(args.d_v, args.d_v_strides, f.kv_len);
  if (f.gate != nullptr) result(args.d_gate, args.d_gate_strides, f.q_len);
}

ScanGradients::ScanGradients(const ScanCase& forward, Layout layout, int sampling) {
  const mla_scan_args f = reference::with_defaults(forward.args);
  StepArray d_out(f, f.out_format, layout, f.step_strides.out != 0, 0, f.channels);
  draw_sampled(d_out.values, d_out.sizes, sampling);
  args.d_out_step_stride = d_out.step_stride;
  adopt(args.d_out, args.d_out_strides, std::move(d_out.values));

  const auto result = [&](void*& field, int groups, int rows) {
    StepArray array(f, f.format, Layout::kPacked, false, groups, rows);
    if (f.offsets != nullptr || f.state_indices != nullptr)
      draw_sampled(array.values, array.sizes, 0);
    adopt(field, std::move(array.values.bytes), 0, Role::kResult);
  };
  result(args.d_u, 0, f.channels);
  result(args.d_delta, 0, f.delta_channels);
  result(args.d_b, f.groups, f.states);
  result(args.d_c, f.groups, f.states);
  if (f.z != nullptr) result(args.d_z, 0, f.channels);
  const int states = f.channels * f.states;
  allocate(args.d_a, states);
  if (f.d != nullptr) allocate(args.d_d, f.channels);
  if (f.delta_bias != nullptr) allocate(args.d_delta_bias, f.delta_channels);
  allocate(args.d_initial_state, size_t{1} * f.batch * states);
  if (sampling == 1)
    adopt(args.d_final_state,
          drawn_rows(MLA_FORMAT_FP32, Layout::kPacked, {f.batch, 1, 1}, states, 1).bytes);
}

}  // namespace mla::harness
