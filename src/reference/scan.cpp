#include "src/reference/scan.hpp"

#include <algorithm>
#include <cmath>

#include "src/reference/cache.hpp"

namespace mla::reference {

mla_scan_args with_defaults(mla_scan_args args) {
  args.groups = std::max(args.groups, 1);
  if (args.delta_channels == 0) args.delta_channels = args.channels;
  if (args.format == 0) args.format = MLA_FORMAT_FP32;
  if (args.out_format == 0) args.out_format = args.format;
  if (args.state_stride == 0) args.state_stride = int64_t{args.channels} * args.states;
  return args;
}

ScanChannel::ScanChannel(const mla_scan_args& given, int request, int its_channel)
    : args(with_defaults(given)),
      channel(its_channel),
      group(channel / (args.channels / args.groups)),
      delta_row(channel / (args.channels / args.delta_channels)),
      initial_(args.states) {
  const bool is_ragged = args.offsets != nullptr;
  const int begin = is_ragged ? args.offsets[request] : 0;
  const int end = is_ragged ? args.offsets[request + 1] : args.steps;
  const int slot = args.state_indices != nullptr ? args.state_indices[request] : request;
  if (begin < 0 || end < begin || end > args.steps) return;
  if (args.state_indices != nullptr && (slot < 0 || slot >= args.state_slots)) return;
  slot_ = slot;
  outer = is_ragged ? 0 : request;
  first = begin;
  steps = end - begin;

  const std::vector saved = read_state(args.initial_state, args.initial_state_16);
  has_initial_state =
      !saved.empty() && (args.has_initial_state == nullptr || args.has_initial_state[request] != 0);
  if (has_initial_state) initial_ = saved;
  u = read(args.u, args.format, args.u_strides, args.step_strides.u);
  if (args.z != nullptr) z = read(args.z, args.format, args.z_strides, args.step_strides.z);
  dt = read(args.delta, args.format, args.delta_strides, args.step_strides.delta,
            {1, args.delta_channels}, {0, delta_row});
  for (double& value : dt) {
    if (args.delta_bias != nullptr) value += args.delta_bias[delta_row];
    if (args.softplus != 0) value = std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value)));
  }
}

std::vector<double> ScanChannel::read(const void* data, mla_format format,
                                      const mla_scan_strides& strides, int64_t step_stride,
                                      Pair sizes, Pair at) const {
  const int64_t start = step_stride == 0
                            ? offset_of({strides.request, strides.group, strides.row}, sizes[0],
                                        sizes[1], args.steps, outer, at[0], at[1])
                            : offset_of({strides.request, step_stride, strides.group}, args.steps,
                                        sizes[0], sizes[1], outer, 0, at[0]) +
                                  at[1];
  std::vector<double> values(steps);
  for (int step = 0; step < steps; ++step)
    values[step] =
        read_plain(format, data, start + (first + step) * std::max<int64_t>(step_stride, 1));
  return values;
}

std::vector<double> ScanChannel::read_state(const float* wide, const void* narrow) const {
  std::vector<double> values(slot_ >= 0 && (wide != nullptr || narrow != nullptr) ? args.states
                                                                                  : 0);
  int64_t index = slot_ * args.state_stride + int64_t{channel} * args.states;
  for (double& value : values)
    value = wide != nullptr ? wide[index++] : read_plain(args.state_format, narrow, index++);
  return values;
}

ScanChannel::History ScanChannel::history(int state) const {
  const Pair sizes{args.groups, args.states};
  History own{read(args.b, args.format, args.b_strides, args.step_strides.b, sizes, {group, state}),
              read(args.c, args.format, args.c_strides, args.step_strides.c, sizes, {group, state}),
              {initial_[state]}};
  const double a = args.a[int64_t{channel} * args.states + state];
  for (int step = 0; step < steps; ++step)
    own.h.push_back(std::exp(dt[step] * a) * own.h.back() + dt[step] * own.b[step] * u[step]);
  return own;
}

std::vector<double> ScanChannel::ungated_output() const {
  std::vector<double> out = u;
  for (double& value : out) value *= args.d != nullptr ? args.d[channel] : 0;
  for (int state = 0; state < args.states; ++state) {
    const History own = history(state);
    for (int step = 0; step < steps; ++step) out[step] += own.c[step] * own.h[step + 1];
  }
  return out;
}

Scanned ScanChannel::compute() const {
  Scanned result{ungated_output(), {}};
  for (size_t step = 0; step < z.size(); ++step)
    result.out[step] *= z[step] / (1 + std::exp(-z[step]));
  for (int state = 0; state < args.states && slot_ >= 0; ++state)
    result.state.push_back(history(state).h.back());
  return result;
}

Scanned ScanChannel::stored() const {
  return {read(args.out, args.out_format, args.out_strides, args.step_strides.out),
          read_state(args.final_state, args.final_state_16)};
}

}  // namespace mla::reference
