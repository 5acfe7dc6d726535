// mla sweep: looks for speed cliffs. It changes a workload's widths, formats, page size, masks and
// features, singly and in pairs, and lists the calls that take much longer than their bytes and
// FLOPs explain.
#include <algorithm>
#include <array>

#include "src/cli/commands.hpp"
#include "src/cli/text.hpp"
#include "src/cli/timing.hpp"

namespace mla::cli {
namespace {

// One workload of each kind of call, large enough that the launch does not count.
constexpr std::array kDefaultWorkloads{"dense-h20", "dense-h96", "sparse-d512-h128",
                                       "sprefill-short", "prefill-short"};

// Each change is flags of mla bench.
constexpr std::array kChanges{"--d-qk 576 --d-v 512",
                              "--d-qk 512 --d-v 512",
                              "--d-qk 320 --d-v 256",
                              "--d-qk 256 --d-v 256",
                              "--d-qk 160 --d-v 128",
                              "--d-qk 96 --d-v 64",
                              "--cache bf16",
                              "--cache fp16",
                              "--cache e4m3",
                              "--cache e5m2",
                              "--cache q8_0",
                              "--cache fp8_656 --d-qk 0 --d-v 0",
                              "--cache fp8_584 --d-qk 0 --d-v 0",
                              "--cache fp4_288 --d-qk 0 --d-v 0",
                              "--q e4m3",
                              "--q fp32",
                              "--page-size 1",
                              "--page-size 16",
                              "--page-size 100",
                              "--table csr",
                              "--split both",
                              "--layout head_major",
                              "--layout misaligned",
                              "--kv-heads 2",
                              "--window 1000",
                              "--bias zeros",
                              "--bias per_head",
                              "--second e4m3",
                              "--second fp8_584",
                              "--sinks yes",
                              "--softcap 30",
                              "--mode invariant"};

// Whether two sets of flags name the same option.
bool overlap(std::string_view first, std::string_view second) {
  const std::vector<std::string> others = split_words(second);
  return std::ranges::any_of(split_words(first), [&](const std::string& word) {
    return word.starts_with("--") && std::ranges::count(others, word) > 0;
  });
}

// No change, each change, and with `pairs` each two that change different things.
std::vector<std::string> list_variations(bool pairs) {
  std::vector<std::string> variations{""};
  variations.insert(variations.end(), kChanges.begin(), kChanges.end());
  for (size_t i = 0; pairs && i < kChanges.size(); ++i) {
    for (size_t j = i + 1; j < kChanges.size(); ++j) {
      if (!overlap(kChanges[i], kChanges[j]))
        variations.push_back(fmt::format("{} {}", kChanges[i], kChanges[j]));
    }
  }
  return variations;
}

struct Result {
  std::string name;  // the arguments with which mla bench repeats it
  Timing timing;
  double excess = 0;  // its time over the time that its bytes and FLOPs explain
};

// Times the variations of a workload, leaving out those that the library refuses and those that
// change nothing.
void sweep(const harness::Client& client, const Workload& base, const Options& options,
           std::vector<Result>& results) {
  std::vector<std::string> seen;
  for (const std::string& flags : list_variations(!options.has("singles"))) {
    const std::string name(trim(fmt::format("{} {}", base.name, flags)));
    std::optional<Workload> workload;
    try {
      workload = with_flags(base, Options(split_words(flags), workload_options()));
      probe_shape(client, *workload, options.text("kernel"));
    } catch (const std::runtime_error& error) {
      if (flags.empty()) throw;
      fmt::print(stderr, "{}: left out, since {}\n", name, error.what());
      continue;
    }
    if (std::ranges::count(seen, workload->definition) > 0) continue;
    seen.push_back(workload->definition);
    fmt::print(stderr, "{}\n", name);
    workload->is_brief = true;
    results.push_back({name, time_workload(client, *workload, options.text("kernel"))});
  }
}

// Judges each call by the best rates of bytes and of FLOPs that any right call reached.
void rank(std::vector<Result>& results) {
  double bytes_rate = 0;
  double flops_rate = 0;
  for (const auto& [name, timing, excess] : results) {
    if (!timing.accuracy.passed()) continue;
    bytes_rate = std::max(bytes_rate, timing.work.bytes / timing.seconds);
    flops_rate = std::max(flops_rate, timing.work.flops / timing.seconds);
  }
  for (auto& [name, timing, excess] : results)
    excess =
        timing.seconds / std::max(timing.work.bytes / bytes_rate, timing.work.flops / flops_rate);
  std::ranges::sort(results, std::greater(), &Result::excess);
  fmt::print("{} calls; the best reached {:.1f} GB/s and {:.2f} TFLOP/s\n", results.size(),
             bytes_rate / 1e9, flops_rate / 1e12);
}

}  // namespace

bool run_sweep(Arguments arguments) {
  std::vector<std::string> valued = workload_options();
  valued.insert(valued.end(), {"kernel", "over"});
  const Options options(arguments, valued, {"singles"});
  const double limit = options.has("over") ? parse_positive(options.text("over"), "--over") : 3;
  const std::vector<Workload> workloads =
      select_workloads(options, {kDefaultWorkloads.begin(), kDefaultWorkloads.end()});
  for (const Workload& workload : workloads) {
    if (workload.operation != Operation::kAttend)
      fail("{} is not a call of attention, which is all that mla sweep varies", workload.name);
  }

  const auto client = options.open_device();
  std::vector<Result> results;
  for (const Workload& workload : workloads) sweep(*client, workload, options, results);
  fmt::print("{}\n", describe(client->device()));
  rank(results);
  fmt::print("{:>7}{:>12}  {:<18}{}\n", "excess", "time (us)", "kernel", "workload");
  for (const auto& [name, timing, excess] : results) {
    if (!timing.accuracy.passed()) {
      fmt::print("FAIL on {}: {}: {}\n", timing.kernel, name, timing.accuracy.describe());
    } else if (excess > limit) {
      fmt::print("{:>6.1f}x{:>12.1f}  {:<18}{}\n", excess, timing.seconds * 1e6, timing.kernel,
                 name);
    }
  }
  return std::ranges::all_of(results, [](const Result& r) { return r.timing.accuracy.passed(); });
}

}  // namespace mla::cli
