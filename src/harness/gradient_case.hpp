// Seeded random backward calls of forward cases, and measuring their gradients.
//
// A case's args.forward must point to the forward call's arguments on the device before it is
// copied there. With a `sampling` of n, only every nth row of d_out is not 0, which makes the
// reference of a large call quick.
#pragma once

#include "src/harness/scan_case.hpp"
#include "src/harness/vsa_case.hpp"
#include "src/reference/gradient.hpp"

namespace mla::harness {

template <class Args, auto kQuery, auto kRun>
struct BackwardCall {
  BackwardCall() { args.struct_size = sizeof args; }

  mla_status query(const Client& client, mla_call_info& info) const {
    return kQuery(client.context(), &args, &info);
  }

  mla_call_info needs(const Client& client) const {
    mla_call_info info = MLA_CALL_INFO_INIT;
    check(query(client, info));
    return info;
  }

  mla_status call(const Client& client, const Buffer& workspace) {
    args.workspace = workspace.data();
    args.workspace_bytes = workspace.size();
    return kRun(client.context(), &args, client.stream());
  }

  // The right gradients, if this call and `forward` are on the host.
  template <class Forward>
  std::vector<reference::Gradient> expected(const Forward& forward) const {
    Args on_host = args;
    on_host.forward = &forward;
    return reference::gradients_of(on_host);
  }

  Args args{};
};

using PrefillBackwardCall =
    BackwardCall<mla_prefill_backward_args, mla_prefill_backward_query, mla_prefill_backward>;
using VsaBackwardCall =
    BackwardCall<mla_vsa_backward_args, mla_vsa_backward_query, mla_vsa_backward>;
using ScanBackwardCall =
    BackwardCall<mla_scan_backward_args, mla_scan_backward_query, mla_scan_backward>;

// Each array's error is at most twice the limit of an output in its format.
Accuracy measure(const std::vector<reference::Gradient>& gradients);

// In each of these, gradients start as poison, or as zeros where a call may leave them as they are.
class PrefillGradients : public OnHost<PrefillBackwardCall> {
 public:
  PrefillGradients(HostCase& forward, Layout layout, bool has_d_lse, int sampling = 1);
};

class VsaGradients : public OnHost<VsaBackwardCall> {
 public:
  VsaGradients(const VsaCase& forward, Layout layout, int sampling = 1);
};

class ScanGradients : public OnHost<ScanBackwardCall> {
 public:
  // Its d_out is laid out as the forward call's out. Only one that is not sampled has a
  // d_final_state.
  ScanGradients(const ScanCase& forward, Layout layout, int sampling = 1);
};

}  // namespace mla::harness
