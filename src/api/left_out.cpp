// The entry points of operators that this build leaves out. Programs link against any build.
#include <mla/backward.h>
#include <mla/select.h>

#include "src/api/boundary.hpp"

namespace {

[[maybe_unused]] mla_status left_out(const char* function, const char* option) {
  return mla::api::guarded(function, [&] {
    throw mla::Error(MLA_ERROR_UNSUPPORTED,
                     fmt::format("this build lacks it; configure with -D{}=ON", option));
  });
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and types
#define MLA_LEAVE_OUT(option, function, Args, Last) \
  mla_status function(mla_context*, const Args*, Last*) { return left_out(__func__, option); }
// NOLINTEND(bugprone-macro-parentheses)

#if !MLA_SELECT
MLA_LEAVE_OUT("MLA_SELECT", mla_topk, mla_topk_args, void)
MLA_LEAVE_OUT("MLA_SELECT", mla_select_query, mla_select_args, mla_call_info)
MLA_LEAVE_OUT("MLA_SELECT", mla_select, mla_select_args, void)
#endif

#if !MLA_VSA
MLA_LEAVE_OUT("MLA_VSA", mla_vsa_query, mla_vsa_args, mla_call_info)
MLA_LEAVE_OUT("MLA_VSA", mla_vsa, mla_vsa_args, void)
#endif

#if !MLA_SCAN
MLA_LEAVE_OUT("MLA_SCAN", mla_scan_query, mla_scan_args, mla_call_info)
MLA_LEAVE_OUT("MLA_SCAN", mla_scan, mla_scan_args, void)
#endif

#define MLA_LEAVE_OUT_BACKWARD(option, function)                          \
  MLA_LEAVE_OUT(option, function##_query, function##_args, mla_call_info) \
  MLA_LEAVE_OUT(option, function, function##_args, void)

#if !MLA_BACKWARD
MLA_LEAVE_OUT_BACKWARD("MLA_BACKWARD", mla_prefill_backward)
MLA_LEAVE_OUT_BACKWARD("MLA_BACKWARD", mla_vsa_backward)
MLA_LEAVE_OUT_BACKWARD("MLA_BACKWARD", mla_scan_backward)
#else
#if !MLA_VSA
MLA_LEAVE_OUT_BACKWARD("MLA_VSA", mla_vsa_backward)
#endif
#if !MLA_SCAN
MLA_LEAVE_OUT_BACKWARD("MLA_SCAN", mla_scan_backward)
#endif
#endif
