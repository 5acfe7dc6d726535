// What mla_scan means, for one channel of one request. Every pointer is on the host.
#pragma once

#include <mla/scan.h>

#include <array>
#include <vector>

namespace mla::reference {

mla_scan_args with_defaults(mla_scan_args args);

struct Scanned {
  std::vector<double> out;
  std::vector<double> state;
};

// A request that is left out has no steps and no states.
class ScanChannel {
 public:
  ScanChannel(const mla_scan_args& given, int request, int its_channel);

  Scanned compute() const;
  // What the outputs hold. The state is empty if the call has no final one.
  Scanned stored() const;

  struct History {
    std::vector<double> b;
    std::vector<double> c;
    std::vector<double> h;  // before the first step, and after each
  };
  History history(int state) const;
  std::vector<double> ungated_output() const;

  // Returns the channel's steps in an array that is shaped as u.
  std::vector<double> read(const void* data, mla_format format, const mla_scan_strides& strides,
                           int64_t step_stride) const {
    return read(data, format, strides, step_stride, {1, args.channels}, {0, channel});
  }

  mla_scan_args args;
  int channel;
  int group;
  int delta_row;
  int outer = 0;  // the request's index in the arrays
  int first = 0;  // and its first step there
  int steps = 0;
  bool has_initial_state = false;
  std::vector<double> u;
  std::vector<double> dt;
  std::vector<double> z;

 private:
  using Pair = std::array<int, 2>;  // a group and a row, or how many an array has

  std::vector<double> read(const void* data, mla_format format, const mla_scan_strides& strides,
                           int64_t step_stride, Pair sizes, Pair at) const;
  std::vector<double> read_state(const float* wide, const void* narrow) const;

  int slot_ = -1;
  std::vector<double> initial_;
};

}  // namespace mla::reference
