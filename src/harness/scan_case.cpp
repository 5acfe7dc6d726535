#include "src/harness/scan_case.hpp"

#include <fmt/format.h>

#include "src/reference/scan.hpp"

namespace mla::harness {

ScanCase::ScanCase(const ScanShape& shape) {
  args.batch = shape.batch;
  args.channels = shape.channels;
  args.steps = shape.steps;
  args.states = shape.states;
  args.groups = shape.groups;
  args.delta_channels = shape.delta_channels;
  args.softplus = shape.bare ? 0 : 1;
  args.format = shape.format;
  args.out_format = shape.out_format;

  std::mt19937_64 random(shape.steps);
  // No groups means no such axis.
  const auto place = [&](mla_format format, int groups, int rows) {
    Strided array(format, shape.layout, {shape.batch, std::max(groups, 1), rows}, shape.steps);
    if (groups == 0) array.declared[1] = 0;
    return array;
  };
  const auto draw = [&](int groups, int rows, float factor = 1,
                        std::span<const float> centre = {}) {
    Strided array = place(shape.format, groups, rows);
    for (int request = 0; request < shape.batch; ++request) {
      for (int row = 0; row < std::max(groups, 1) * rows; ++row)
        array.draw({request, row / rows, row % rows}, random, factor, centre);
    }
    return array;
  };
  const int delta_rows = shape.delta_channels != 0 ? shape.delta_channels : shape.channels;
  adopt(args.u, args.u_strides, draw(0, shape.channels));
  adopt(args.delta, args.delta_strides,
        shape.bare ? draw(0, delta_rows, 0.01F, std::vector(shape.steps, 0.05F))
                   : draw(0, delta_rows));
  adopt(args.b, args.b_strides, draw(shape.groups, shape.states));
  adopt(args.c, args.c_strides, draw(shape.groups, shape.states));
  adopt(args.out, args.out_strides,
        place(shape.out_format != 0 ? shape.out_format : shape.format, 0, shape.channels),
        Role::kResult);

  const auto fill = [&](const float*& field, size_t count, float low, float high) {
    std::uniform_real_distribution<float> uniform(low, high);
    std::ranges::generate(allocate(field, count), [&] { return uniform(random); });
  };
  const size_t states = size_t{1} * shape.channels * shape.states;
  fill(args.a, states, -16, -1);
  if (shape.bare) return;
  fill(args.d, shape.channels, -0.2F, 0.2F);
  fill(args.delta_bias, delta_rows, -7, -2);
  fill(args.initial_state, shape.batch * states, -0.2F, 0.2F);
  allocate(args.final_state, shape.batch * states);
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
      append(got, reference::stored_scan(args, request, channel));
      append(expected, reference::scan(args, request, channel));
    }
    accuracy.take(relative_error(got.out, expected.out, expected.out), request);
    const double error = relative_error(got.state, expected.state, expected.state);
    if (error > output_limit(MLA_FORMAT_FP32))
      accuracy.mistake =
          fmt::format("the final state of request {} is off by {:.1e}", request, error);
  }
  return accuracy;
}

}  // namespace mla::harness
