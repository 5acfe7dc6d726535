// Seeded random calls of mla_scan, and measuring their results.
#pragma once

#include <mla/scan.h>

#include "src/harness/accuracy.hpp"
#include "src/harness/operator_case.hpp"

namespace mla::harness {

struct ScanCall {
  mla_scan_args args = MLA_SCAN_ARGS_INIT;

  mla_call_info needs(const Client& client) const;
  mla_status call(const Client& client, const Buffer& workspace);
};

struct ScanShape {
  int batch = 1;
  int channels = 1;
  int steps = 1;
  int states = 16;
  int groups = 1;
  int delta_channels = 0;  // default: the channels
  mla_format format = MLA_FORMAT_FP32;
  mla_format out_format = 0;
  bool bare = false;  // no softplus, bias, d or states
  Layout layout = Layout::kPacked;
  bool gate = false;
  bool channels_last = false;
  std::vector<int> lengths =
      {};  // if given, these ragged requests take the place of batch and steps
  // The states are a pool with spare slots, in which every fourth request is padding and every
  // third starts from 0.
  bool pool = false;
  mla_format state_format = 0;  // for 16-bit states
  int segments = 0;
};

// An array of a scan's steps, and its strides.
struct StepArray {
  // With no groups it has no such axis.
  StepArray(const mla_scan_args& args, mla_format format, Layout layout, bool channels_last,
            int groups, int rows);

  void draw(std::mt19937_64& random, float factor = 1, float centre = 0);

  std::array<int, 3> sizes;
  int width;
  Strided values;
  int64_t step_stride = 0;
};

// As in a new Mamba layer, dt is about 0.001 to 0.1 and -a is 1 to 16, so states last for up to a
// thousand steps.
class ScanCase : public OnHost<ScanCall> {
 public:
  explicit ScanCase(const ScanShape& shape);

  // Of each request, at most `max_channels` are compared. The final state has the limit of its own
  // format.
  Accuracy measure(int max_channels = INT_MAX) const;

 private:
  void draw_steps(const ScanShape& shape);
  void draw_states(const ScanShape& shape);
  void fill(const float*& field, size_t count, float low, float high);

  std::mt19937_64 random_;
};

}  // namespace mla::harness
