// What mla bench times: the standard workloads, a file of them, or one shape from flags.
#pragma once

#include "src/cli/options.hpp"
#include "src/cli/work.hpp"
#include "src/harness/prepare_case.hpp"
#include "src/harness/scan_case.hpp"

namespace mla::cli {

struct Workload {
  std::string name;
  Operation operation;
  harness::Shape shape;
  harness::ScanShape scan;                     // in place of that
  std::string definition;                      // a CSV row of every column
  std::vector<std::string> unknown_columns{};  // of its file: remarks, or misspelt names
  bool is_brief = false;            // a rough time of attention is enough: see time_calls
  harness::PrepareShape prepare{};  // in place of `shape`
  bool is_backward = false;
  bool has_epilogue = false;    // a prefill is followed by the inverse RoPE and the FP8 cast
  bool has_stale_plan = false;  // a decode is planned for its lengths in reverse order
  int sms = 0;                  // if not 0, the call runs in a CUDA green context of this many SMs
};

// The text of workloads.csv.
extern const char* const kStandardWorkloads;

// The options that select_workloads reads.
std::vector<std::string> workload_options();

// If the options name no workload, file or shape, it returns the standard workloads that have
// `default_names`, or all of them.
std::vector<Workload> select_workloads(const Options& options,
                                       const std::vector<std::string>& default_names = {});

// Returns the workload with the columns that `flags` override.
Workload with_flags(const Workload& workload, const Options& flags);

// With definitions below it, it makes a CSV that --workloads reads.
std::string workload_header();

}  // namespace mla::cli
