// mla sweep: looks for speed cliffs. It changes a workload's widths, formats, page size, masks and
// features, singly and in pairs, and lists the calls that take much longer than their bytes and
// FLOPs explain.
#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "src/cli/commands.hpp"
#include "src/cli/text.hpp"
#include "src/cli/timing.hpp"

namespace mla::cli {
namespace {

// One workload of each kind of call, with flags of mla bench that make it just large enough that
// the launch does not count.
struct DefaultWorkload {
  const char* name;
  const char* flags;
};
constexpr std::array kDefaultWorkloads{DefaultWorkload{"dense-h20", "--batch 24"},
                                       DefaultWorkload{"dense-h96", "--batch 8"},
                                       DefaultWorkload{"sparse-d512-h128", "--kv-len 2048"},
                                       DefaultWorkload{"sprefill-short", "--q-len 264"},
                                       DefaultWorkload{"prefill-short", "--batch 16"}};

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

std::vector<Workload> workloads_of(const Options& options) {
  const bool is_given = !options.words().empty() ||
                        std::ranges::any_of(workload_options(), [&](const std::string& name) {
                          return options.has(name);
                        });
  std::vector<std::string> names;
  names.reserve(kDefaultWorkloads.size());
  for (const DefaultWorkload& each : kDefaultWorkloads) names.emplace_back(each.name);
  std::vector<Workload> workloads = select_workloads(options, names);
  if (is_given) return workloads;
  for (Workload& workload : workloads) {
    const char* flags =
        std::ranges::find(kDefaultWorkloads, workload.name, &DefaultWorkload::name)->flags;
    workload = with_flags(workload, Options(split_words(flags), workload_options()));
    workload.name += fmt::format(" {}", flags);
  }
  return workloads;
}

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
  Workload workload;  // its name is the arguments with which mla bench repeats it
  int copies;
  Timing timing{};
  double excess = 0;  // its time over the time that its bytes and FLOPs explain
};

// Adds the variations of a workload, leaving out those that the library refuses and those that
// change nothing.
void add_variations(const harness::Client& client, const Workload& base, const Options& options,
                    std::vector<Result>& results) {
  std::vector<std::string> seen;
  for (const std::string& flags : list_variations(!options.has("singles"))) {
    const std::string name(trim(fmt::format("{} {}", base.name, flags)));
    try {
      Workload workload = with_flags(base, Options(split_words(flags), workload_options()));
      workload.name = name;
      workload.is_brief = true;
      const int copies = probe_shape(client, workload, options.text("kernel"));
      if (std::ranges::count(seen, workload.definition) > 0) continue;
      seen.push_back(workload.definition);
      results.push_back({workload, copies});
    } catch (const std::runtime_error& error) {
      if (flags.empty()) throw;
      fmt::print(stderr, "{}: left out, since {}\n", name, error.what());
    }
  }
}

// Drawing a call's data and checking its results take far longer than a GPU takes to time it. So
// several threads do those, and take turns with the device.
void time_all(const harness::Client& client, const char* kernel, std::vector<Result>& results) {
  constexpr unsigned kMaxThreads = 12;
  std::mutex device;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < results.size(); index = next++) {
      auto& [workload, copies, timing, excess] = results[index];
      harness::RandomCase host(workload.shape);
      {
        const std::scoped_lock turn(device);
        timing = time_attention(client, workload, host, copies, kernel);
        if (const uint32_t faults = client.take_faults(); faults != 0)
          fail("{} raised fault flags {:#x}", workload.name, faults);
        fmt::print(stderr, "{}: {:.1f} us on {}\n", workload.name, timing.seconds * 1e6,
                   timing.kernel);
      }
      timing.accuracy = check_attention(workload, host);
      timing.work = {workload.shape, workload.shape.kv_lens};
    }
  };
  const bool is_cpu = client.device().backend == MLA_BACKEND_CPU;
  std::vector<std::future<void>> threads(
      is_cpu ? 1 : std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads));
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  for (auto& thread : threads) thread.get();
}

// Judges each call by the best rates of bytes and of FLOPs that any right call reached.
void rank(std::vector<Result>& results) {
  double bytes_rate = 0;
  double flops_rate = 0;
  for (const auto& [workload, copies, timing, excess] : results) {
    if (!timing.accuracy.passed()) continue;
    bytes_rate = std::max(bytes_rate, timing.work.bytes / timing.seconds);
    flops_rate = std::max(flops_rate, timing.work.flops / timing.seconds);
  }
  for (auto& [workload, copies, timing, excess] : results)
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
  const std::vector<Workload> workloads = workloads_of(options);
  for (const Workload& workload : workloads) {
    if (workload.operation != Operation::kAttend)
      fail("{} is not a call of attention, which is all that mla sweep varies", workload.name);
    if (workload.is_backward || workload.has_epilogue || workload.sms != 0)
      fail("{} has a backward pass, an epilogue or a number of SMs, which mla sweep does not time",
           workload.name);
  }

  const auto client = options.open_device();
  std::vector<Result> results;
  for (const Workload& workload : workloads) add_variations(*client, workload, options, results);
  time_all(*client, options.text("kernel"), results);
  fmt::print("{}\n", describe(client->device()));
  rank(results);
  fmt::print("{:>7}{:>12}  {:<18}{}\n", "excess", "time (us)", "kernel", "workload");
  for (const auto& [workload, copies, timing, excess] : results) {
    if (!timing.accuracy.passed()) {
      fmt::print("FAIL on {}: {}: {}\n", timing.kernel, workload.name, timing.accuracy.describe());
    } else if (excess > limit) {
      fmt::print("{:>6.1f}x{:>12.1f}  {:<18}{}\n", excess, timing.seconds * 1e6, timing.kernel,
                 workload.name);
    }
  }
  return std::ranges::all_of(results, [](const Result& r) { return r.timing.accuracy.passed(); });
}

}  // namespace mla::cli
