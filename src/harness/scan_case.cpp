#include "src/harness/scan_case.hpp"

#include <fmt/format.h>

#include <numeric>

#include "src/reference/scan.hpp"

namespace mla::harness {

mla_call_info ScanCall::needs(const Client& client) const {
  mla_call_info info = MLA_CALL_INFO_INIT;
  check(mla_scan_query(client.context(), &args, &info));
  return info;
}

mla_status ScanCall::call(const Client& client, const Buffer& workspace) {
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.size();
  return mla_scan(client.context(), &args, client.stream());
}

StepArray::StepArray(const mla_scan_args& args, mla_format format, Layout layout,
                     bool channels_last, int groups, int rows)
    : sizes{args.offsets != nullptr ? 1 : args.batch,
            channels_last ? args.steps : std::max(groups, 1),
            channels_last ? std::max(groups, 1) : rows},
      width(channels_last ? rows : args.steps),
      values(format, layout, sizes, width) {
  std::array<int64_t, 3>& declared = values.declared;
  if (channels_last) {
    step_stride = declared[1] != 0 ? declared[1] : int64_t{sizes[2]} * rows;
    declared = {declared[0], declared[2], 0};
  }
  if (args.offsets != nullptr) declared[0] = 0;
  if (groups == 0) declared[1] = 0;
}

void StepArray::draw(std::mt19937_64& random, float factor, float centre) {
  const std::vector centres(centre != 0 ? width : 0, centre);
  for (int outer = 0; outer < sizes[0]; ++outer) {
    for (int row = 0; row < sizes[1] * sizes[2]; ++row)
      values.draw({outer, row / sizes[2], row % sizes[2]}, random, factor, centres);
  }
}

ScanCase::ScanCase(const ScanShape& shape) : random_(shape.steps) {
  args.batch = shape.batch;
  args.channels = shape.channels;
  args.steps = shape.steps;
  args.states = shape.states;
  args.groups = shape.groups;
  args.delta_channels = shape.delta_channels;
  args.softplus = shape.bare ? 0 : 1;
  args.format = shape.format;
  args.out_format = shape.out_format;
  args.segments = shape.segments;
  if (!shape.lengths.empty()) {
    args.batch = static_cast<int>(shape.lengths.size());
    const std::span offsets = allocate(args.offsets, args.batch + 1);
    offsets[0] = 0;
    std::partial_sum(shape.lengths.begin(), shape.lengths.end(), offsets.begin() + 1);
    args.steps = offsets.back() + 3;
  }
  draw_steps(shape);
  fill(args.a, size_t{1} * shape.channels * shape.states, -16, -1);
  if (shape.bare) return;
  fill(args.d, shape.channels, -0.2F, 0.2F);
  fill(args.delta_bias, reference::with_defaults(args).delta_channels, -7, -2);
  draw_states(shape);
}

void ScanCase::fill(const float*& field, size_t count, float low, float high) {
  std::uniform_real_distribution<float> uniform(low, high);
  std::ranges::generate(allocate(field, count), [&] { return uniform(random_); });
}

void ScanCase::draw_steps(const ScanShape& shape) {
  const mla_scan_args full = reference::with_defaults(args);
  const auto draw = [&](const void*& field, mla_scan_strides& strides, int64_t& step_stride,
                        int groups, int rows, float factor = 1, float centre = 0) {
    StepArray array(args, shape.format, shape.layout, shape.channels_last, groups, rows);
    array.draw(random_, factor, centre);
    step_stride = array.step_stride;
    adopt(field, strides, std::move(array.values));
  };
  mla_step_strides& steps = args.step_strides;
  draw(args.u, args.u_strides, steps.u, 0, shape.channels);
  draw(args.delta, args.delta_strides, steps.delta, 0, full.delta_channels, shape.bare ? 0.01F : 1,
       shape.bare ? 0.05F : 0);
  draw(args.b, args.b_strides, steps.b, shape.groups, shape.states);
  draw(args.c, args.c_strides, steps.c, shape.groups, shape.states);
  if (shape.gate) draw(args.z, args.z_strides, steps.z, 0, shape.channels);
  StepArray out(args, full.out_format, shape.layout, shape.channels_last, 0, shape.channels);
  steps.out = out.step_stride;
  adopt(args.out, args.out_strides, std::move(out.values), Role::kResult);
}

void ScanCase::draw_states(const ScanShape& shape) {
  const int slots = shape.pool ? args.batch + 2 : args.batch;
  const int width = shape.channels * shape.states;
  const Strided empty(shape.state_format != 0 ? shape.state_format : MLA_FORMAT_FP32,
                      shape.pool ? shape.layout : Layout::kPacked, {slots, 1, 1}, width);
  Strided initial = empty;
  for (int slot = 0; slot < slots; ++slot) initial.draw({slot, 0, 0}, random_, 0.1F);
  args.state_stride = empty.declared[0];
  args.state_format = shape.state_format;
  const auto adopt_both = [&](auto*& first, auto*& last) {
    adopt(first, std::move(initial.bytes), empty.lead);
    adopt(last, empty.bytes, empty.lead, Role::kResult);
  };
  shape.state_format != 0 ? adopt_both(args.initial_state_16, args.final_state_16)
                          : adopt_both(args.initial_state, args.final_state);
  if (!shape.pool) return;
  args.state_slots = slots;
  const std::span indices = allocate(args.state_indices, args.batch);
  const std::span flags = allocate(args.has_initial_state, args.batch);
  for (int request = 0; request < args.batch; ++request) {
    indices[request] = request % 4 == 3 ? -1 : slots - 1 - request;
    flags[request] = request % 3 == 2 ? 0 : 1;
  }
}

Accuracy ScanCase::measure(int max_channels) const {
  Accuracy accuracy{.out_limit = output_limit(args.out_format != 0 ? args.out_format : args.format),
                    .has_lse = false};
  const int step = (args.channels - 1) / max_channels + 1;
  for (int request = 0; request < args.batch; ++request) {
    reference::Scanned got;
    reference::Scanned expected;
    const auto append = [](reference::Scanned& all, const reference::Scanned& one) {
      all.out.insert(all.out.end(), one.out.begin(), one.out.end());
      all.state.insert(all.state.end(), one.state.begin(), one.state.end());
    };
    for (int channel = request * 5 % step; channel < args.channels; channel += step) {
      const reference::ScanChannel own(args, request, channel);
      append(got, own.stored());
      append(expected, own.compute());
    }
    accuracy.take(relative_error(got.out, expected.out, expected.out), request);
    const double error = relative_error(got.state, expected.state, expected.state);
    if (error > output_limit(args.state_format != 0 ? args.state_format : MLA_FORMAT_FP32))
      accuracy.mistake =
          fmt::format("the final state of request {} is off by {:.1e}", request, error);
  }
  return accuracy;
}

}  // namespace mla::harness
