// From the caller's arguments to a Scan, for the forward and the backward call.
#pragma once

#include <mla/scan.h>

#include "kernels/ops/scan/scan.hpp"
#include "src/api/layout.hpp"

namespace mla::api {

// With `is_run`, the call will follow its pointers.
Scan describe_scan(const mla_scan_args& args, bool is_run, FaultFlags faults);

// One of the caller's arrays of steps.
struct StepLayout {
  const char* field;
  const void* data;
  mla_scan_strides strides;
  Field step_field;
  int64_t step_stride;
  int groups;  // 0 if it has no such axis
  int rows;
  Code code;
  bool is_output = false;
};

// `s` has the call's shape and offsets.
ScanArray read_steps(const Scan& s, const StepLayout& given);

}  // namespace mla::api
