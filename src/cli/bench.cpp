// mla bench
#include <algorithm>
#include <cmath>
#include <numeric>

#include "src/cli/commands.hpp"
#include "src/cli/csv.hpp"
#include "src/cli/timing.hpp"
#include "src/cli/work.hpp"
#include "src/cli/workloads.hpp"

namespace mla::cli {
namespace {

using PeerTimes = std::map<std::string, double>;  // microseconds by workload

// The rows whose `gpu` is part of this device's name.
PeerTimes read_peer_times(const char* file, const std::string& device) {
  PeerTimes times;
  if (file == nullptr) return times;
  for (const Record& record : parse_csv(read_file(file), file)) {
    const double time = parse_positive(record.at("peer_us"), record.where + ": peer_us");
    if (device.find(record.at("gpu")) != std::string::npos) times[record.at("name")] = time;
  }
  if (times.empty()) fmt::print(stderr, "{} has no times for {}\n", file, device);
  return times;
}

struct Row {
  const Workload& workload;
  Timing timing;
  double peer_us;  // 0 if unknown

  double microseconds() const { return timing.seconds * 1e6; }
  double speedup() const { return peer_us / microseconds(); }
};

// A wrong result has no time.
void print_csv(const std::vector<Row>& rows, const mla_device_info& device) {
  fmt::print(
      "name,device,kernel,time_us,tflops,gbps,plan_us,error,passed,peer_us,speedup,yardstick_us,"
      "workspace_bytes\n");
  for (const Row& row : rows) {
    const Work& work = row.timing.work;
    const Timing& t = row.timing;
    const bool passed = t.accuracy.passed();
    const std::string times =
        fmt::format("{:.2f},{:.3f},{:.1f},{:.2f}", row.microseconds(), work.teraflops(t.seconds),
                    work.gigabytes(t.seconds), t.plan_seconds * 1e6);
    fmt::print(
        "{},{},{},{},{:.2e},{:d},{},{},{}\n", quote_csv(row.workload.name), quote_csv(device.name),
        t.kernel, passed ? times : ",,,", t.accuracy.out_error, passed,
        passed && row.peer_us > 0 ? fmt::format("{},{:.3f}", row.peer_us, row.speedup()) : ",",
        t.yardstick.seconds > 0 ? fmt::format("{:.2f}", t.yardstick.seconds * 1e6) : "",
        t.workspace_bytes);
  }
}

// Of each group, which is what a name has before its first hyphen, and of all workloads.
void print_mean_speeds(const std::vector<Row>& rows) {
  std::map<std::string, std::vector<double>> groups;
  std::vector<double> all;
  for (const Row& row : rows) {
    if (row.peer_us == 0 || !row.timing.accuracy.passed()) continue;
    const std::string& name = row.workload.name;
    all.push_back(std::log(row.speedup()));
    groups[name.substr(0, name.find('-'))].push_back(all.back());
  }
  const auto print = [](const std::string& prefix, const std::vector<double>& logs) {
    if (logs.size() < 2) return;
    fmt::print("{}geometric mean of {} workloads: {:.2f}x the peer's speed\n", prefix, logs.size(),
               std::exp(std::reduce(logs.begin(), logs.end()) / static_cast<double>(logs.size())));
  };
  for (const auto& [group, logs] : groups) {
    if (logs.size() < all.size()) print(group + ": ", logs);
  }
  print("", all);
}

void print_table(const std::vector<Row>& rows, const mla_device_info& device) {
  const bool has_peers = std::ranges::any_of(rows, [](const Row& row) { return row.peer_us > 0; });
  fmt::print("{}\n{:<20}{:>12}{:>9}{:>9}{:>11}{:>10}  {:<17}{}\n", describe(device), "workload",
             "time (us)", "TFLOP/s", "GB/s", "plan (us)", "error", "kernel",
             has_peers ? " peer (us)  speed" : "");
  for (const Row& row : rows) {
    const Work& work = row.timing.work;
    const Timing& t = row.timing;
    if (!t.accuracy.passed()) {
      fmt::print("{:<20}FAIL on {}: {}\n", row.workload.name, t.kernel, t.accuracy.describe());
      continue;
    }
    fmt::print(
        "{:<20}{:>12.1f}{:>9.2f}{:>9.1f}{:>11.1f}{:>10.1e}  {:<17}{}\n", row.workload.name,
        row.microseconds(), work.teraflops(t.seconds), work.gigabytes(t.seconds),
        t.plan_seconds * 1e6, t.accuracy.out_error, t.kernel,
        row.peer_us > 0 ? fmt::format("{:>10.1f}{:>6.2f}x", row.peer_us, row.speedup()) : "");
    if (t.yardstick.seconds > 0) {
      fmt::print("  {:.2f} times {} ({:.1f} us)\n", t.seconds / t.yardstick.seconds,
                 t.yardstick.what, t.yardstick.seconds * 1e6);
    }
  }
  print_mean_speeds(rows);
}

}  // namespace

bool run_bench(Arguments arguments) {
  std::vector<std::string> valued = workload_options();
  valued.insert(valued.end(), {"kernel", "peers"});
  const Options options(arguments, valued, {"csv", "list"});
  const std::vector<Workload> workloads = select_workloads(options);
  for (const std::string& column : workloads.at(0).unknown_columns)
    fmt::print(stderr, "ignoring the column '{}'; mla bench --list shows the known ones\n", column);
  if (options.has("list")) {
    fmt::print("{}\n", workload_header());
    for (const Workload& workload : workloads) fmt::print("{}\n", workload.definition);
    return true;
  }

  const auto client = options.open_device();
  PeerTimes peers = read_peer_times(options.text("peers"), client->device().name);
  std::vector<Row> rows;
  for (size_t index = 0; const Workload& workload : workloads) {
    fmt::print(stderr, "[{}/{}] {}\n", ++index, workloads.size(), workload.name);
    rows.push_back(
        {workload, time_workload(*client, workload, options.text("kernel")), peers[workload.name]});
  }
  if (rows.empty()) fail("there are no workloads");
  (options.has("csv") ? print_csv : print_table)(rows, client->device());
  return std::ranges::all_of(rows, [](const Row& row) { return row.timing.accuracy.passed(); });
}

}  // namespace mla::cli
