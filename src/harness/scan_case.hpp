// Seeded random calls of mla_scan, and measuring their results.
#pragma once

#include <mla/scan.h>

#include "src/harness/accuracy.hpp"
#include "src/harness/operator_case.hpp"

namespace mla::harness {

struct ScanCall {
  mla_scan_args args = MLA_SCAN_ARGS_INIT;

  static mla_call_info needs(const Client& /*client*/) { return {}; }
  mla_status call(const Client& client, const Buffer& /*workspace*/) const {
    return mla_scan(client.context(), &args, client.stream());
  }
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
};

// As in a new Mamba layer, dt is about 0.001 to 0.1 and -a is 1 to 16, so states last for up to a
// thousand steps.
class ScanCase : public OnHost<ScanCall> {
 public:
  explicit ScanCase(const ScanShape& shape);

  // Of each request, at most `max_channels` are compared. The final state has the limit of FP32.
  Accuracy measure(int max_channels = INT_MAX) const;
};

}  // namespace mla::harness
