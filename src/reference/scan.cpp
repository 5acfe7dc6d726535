#include "src/reference/scan.hpp"

#include <algorithm>
#include <cmath>

#include "src/reference/cache.hpp"

namespace mla::reference {
namespace {

mla_scan_args with_defaults(mla_scan_args args) {
  args.groups = std::max(args.groups, 1);
  if (args.delta_channels == 0) args.delta_channels = args.channels;
  if (args.format == 0) args.format = MLA_FORMAT_FP32;
  if (args.out_format == 0) args.out_format = args.format;
  return args;
}

// `sizes` are the groups and rows of an array, and `at` the request, group and row to read.
std::vector<double> read_steps(const void* data, mla_format format, const mla_scan_strides& strides,
                               std::array<int, 2> sizes, int steps, std::array<int, 3> at) {
  const int64_t first = offset_of({strides.request, strides.group, strides.row}, sizes[0], sizes[1],
                                  steps, at[0], at[1], at[2]);
  std::vector<double> values(steps);
  for (int step = 0; step < steps; ++step) values[step] = read_plain(format, data, first + step);
  return values;
}

std::vector<double> read_state(const mla_scan_args& args, const float* states, int request,
                               int channel) {
  if (states == nullptr) return {};
  const float* first = states + (int64_t{request} * args.channels + channel) * args.states;
  return {first, first + args.states};
}

}  // namespace

Scanned scan(const mla_scan_args& given, int request, int channel) {
  const mla_scan_args args = with_defaults(given);
  const int group = channel / (args.channels / args.groups);
  const int delta_row = channel / (args.channels / args.delta_channels);
  const std::vector u = read_steps(args.u, args.format, args.u_strides, {1, args.channels},
                                   args.steps, {request, 0, channel});
  std::vector dt = read_steps(args.delta, args.format, args.delta_strides, {1, args.delta_channels},
                              args.steps, {request, 0, delta_row});
  for (double& value : dt) {
    if (args.delta_bias != nullptr) value += args.delta_bias[delta_row];
    if (args.softplus != 0) value = std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value)));
  }

  Scanned result{u, read_state(args, args.initial_state, request, channel)};
  result.state.resize(args.states);
  for (double& value : result.out) value *= args.d != nullptr ? args.d[channel] : 0;
  for (int state = 0; state < args.states; ++state) {
    const auto read = [&](const void* data, const mla_scan_strides& strides) {
      return read_steps(data, args.format, strides, {args.groups, args.states}, args.steps,
                        {request, group, state});
    };
    const std::vector b = read(args.b, args.b_strides);
    const std::vector c = read(args.c, args.c_strides);
    const double a = args.a[int64_t{channel} * args.states + state];
    double& h = result.state[state];
    for (int step = 0; step < args.steps; ++step) {
      h = std::exp(dt[step] * a) * h + dt[step] * b[step] * u[step];
      result.out[step] += c[step] * h;
    }
  }
  return result;
}

Scanned stored_scan(const mla_scan_args& given, int request, int channel) {
  const mla_scan_args args = with_defaults(given);
  return {read_steps(args.out, args.out_format, args.out_strides, {1, args.channels}, args.steps,
                     {request, 0, channel}),
          read_state(args, args.final_state, request, channel)};
}

}  // namespace mla::reference
