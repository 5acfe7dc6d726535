// Living in the caller's process: forks, signals, CPU quotas and the floating-point mode.
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <thread>

#include "src/harness/scan_case.hpp"
#include "src/harness/transfer.hpp"
#include "src/runtime/cpu_quota.hpp"
#include "src/runtime/float_mode.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

namespace fs = std::filesystem;

// Whether `work` returns true in a forked child. One that hangs is ended by an alarm.
bool succeeds_in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(work() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

// The pool's threads hold its lock on and off for a while after each call.
TEST(Fork, AChildUsesAndDestroysACpuContext) {
  const harness::Client client(MLA_BACKEND_CPU, 0, 4);
  RandomCase host({.kv_lens = {300}, .heads = 2});
  const DeviceCase device(client, host);
  device.plan();
  for (int turn = 0; turn < 100; ++turn) {
    device.attend();
    device.download_results(host);
    ASSERT_TRUE(succeeds_in_child([&] {
      device.poison_results();
      device.attend();
      const bool repeats = device.buffer(Array::kOut).holds(host.bytes(Array::kOut));
      mla_context_destroy(client.context());
      return repeats;
    })) << turn;
  }
}

TEST(CallersThreads, RunEveryTaskAndNoOthersStart) {
  const auto count_threads = [] {
    return std::distance(fs::directory_iterator("/proc/self/task"), {});
  };
  int jobs = 0;
  mla_context_args options = MLA_CONTEXT_ARGS_INIT;
  options.backend = MLA_BACKEND_CPU;
  options.cpu_threads = 3;
  options.user_data = &jobs;
  // One task at a time, from the last, would hang if a task waited for another.
  options.parallel_for = [](void* counter, int32_t tasks, mla_task run, void* job) {
    ++*static_cast<int*>(counter);
    while (tasks-- > 0) std::jthread(run, job, tasks).join();
  };
  const auto threads_before = count_threads();
  mla_context* context = nullptr;
  ASSERT_EQ(mla_context_create(&options, &context), MLA_OK);
  EXPECT_LE(count_threads(), threads_before);

  RandomCase host({.kv_lens = {900}, .heads = 2});
  mla_attention_args args = host.bind_host();
  mla_call_info info = MLA_CALL_INFO_INIT;
  ASSERT_EQ(mla_decode_query(context, &args, &info), MLA_OK);
  std::vector<std::byte> workspace(info.workspace_bytes);
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.size();
  EXPECT_EQ(mla_decode(context, &args, nullptr), MLA_OK);
  mla_context_destroy(context);
  EXPECT_EQ(jobs, 2);  // the splits, and their combine
  expect_accurate(host);
}

TEST(Fork, AChildGetsAnErrorFromAGpuContext) {
  const harness::Client client(MLA_BACKEND_AUTO);
  if (client.device().backend == MLA_BACKEND_CPU) GTEST_SKIP() << "no GPU";
  EXPECT_TRUE(succeeds_in_child([&] {
    uint32_t faults = 0;
    const bool refuses = mla_get_faults(client.context(), &faults) == MLA_ERROR_DEVICE &&
                         mla_synchronize(client.context(), nullptr) == MLA_ERROR_DEVICE;
    mla_context_destroy(client.context());
    return refuses;
  }));
}

// By thread id.
std::map<std::string, uint64_t> blocked_signals() {
  std::map<std::string, uint64_t> masks;
  for (const fs::path& task : fs::directory_iterator("/proc/self/task")) {
    std::ifstream status(task / "status");
    for (std::string word; status >> word;) {
      if (word == "SigBlk:") status >> std::hex >> masks[task.filename()];
    }
  }
  return masks;
}

TEST(Signals, ThePoolsThreadsBlockThemAndTheCallerDoesNot) {
  const auto before = blocked_signals();
  if (before.empty()) GTEST_SKIP() << "/proc shows no signal masks";
  const harness::Client client(MLA_BACKEND_CPU, 0, 3);
  int started = 0;
  for (const auto& [thread, mask] : blocked_signals()) {
    if (before.contains(thread)) {
      EXPECT_EQ(mask, before.at(thread));
      continue;
    }
    ++started;
    for (const int signal : {SIGINT, SIGTERM, SIGCHLD, SIGALRM, SIGUSR1})
      EXPECT_EQ(mask >> (signal - 1) & 1U, 1U) << signal;
  }
  EXPECT_EQ(started, 2);
}

double quota_with(const std::map<std::string, std::string>& files) {
  const fs::path root = fs::path(testing::TempDir()) / ("cgroups-" + std::to_string(getpid()));
  for (const auto& [name, text] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const double cores = cpu_quota(root);
  fs::remove_all(root);
  return cores;
}

TEST(CpuQuota, IsTheTightestOfACgroupAndItsAncestors) {
  const char* mount = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw";
  EXPECT_EQ(quota_with({{"proc/self/mountinfo", mount},
                        {"proc/self/cgroup", "0::/pods/pod7/server"},
                        {"sys/fs/cgroup/pods/cpu.max", "800000 100000"},
                        {"sys/fs/cgroup/pods/pod7/cpu.max", "250000 100000"},
                        {"sys/fs/cgroup/pods/pod7/server/cpu.max", "max 100000"}}),
            2.5);
  EXPECT_EQ(quota_with({{"proc/self/mountinfo", mount},
                        {"proc/self/cgroup", "0::/"},
                        {"sys/fs/cgroup/cpu.max", "50000 100000"}}),
            0.5);
  EXPECT_EQ(quota_with({}), INFINITY);
}

TEST(CpuQuota, OfAContainerUnderVersion1) {
  std::map<std::string, std::string> files{
      {"proc/self/mountinfo",
       "40 31 0:35 /docker/c0 /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
       "41 31 0:36 /docker/c0 /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"},
      {"proc/self/cgroup", "5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/c0"},
      {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"},
      {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000"}};
  EXPECT_EQ(quota_with(files), 3);
  files["sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us"] = "-1";
  EXPECT_EQ(quota_with(files), INFINITY);
}

TEST(FloatingPoint, TheCallersModeIsKeptAndChangesNoResult) {
  const harness::Client client(MLA_BACKEND_CPU, 0, 2);
  RandomCase host({.kv_lens = {200, 0}, .heads = 4});
  const DeviceCase device(client, host);
  device.plan();
  device.attend();
  device.download_results(host);
  device.poison_results();
  std::jthread([&] {
    ASSERT_EQ(std::fesetround(FE_UPWARD), 0);
    std::feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO);
    device.plan();
    device.attend();
    EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
    const volatile float least = 0x1p-149F;
    EXPECT_GT(least / 4, 0) << "the thread must still round up, and keep subnormals";
  }).join();
  EXPECT_TRUE(device.buffer(Array::kOut).holds(host.bytes(Array::kOut)));
  EXPECT_TRUE(device.buffer(Array::kLse).holds(host.bytes(Array::kLse)));
}

// PyTorch's set_flush_denormal puts a thread in this mode.
TEST(FloatingPoint, GatherKeepsSubnormalsThatTheCallerFlushes) {
  const harness::Client client(MLA_BACKEND_CPU, 0, 1);
  RandomCase host({.kv_lens = {3}, .format = MLA_FORMAT_E4M3});
  host.view<float>(Array::kCacheScale)[0] = 0x1p-133F;
  const DeviceCase device(client, host);
  const harness::Transfer transfer(client, host, device);
  {
    const FloatMode mode(Subnormals::kFlush);
    transfer.gather();
  }
  EXPECT_EQ(harness::download<uint16_t>(transfer.rows),
            harness::read_rows(host, harness::slots_of(host), MLA_FORMAT_BF16));
}

#ifdef __x86_64__
// A decaying state would otherwise stay subnormal for ever, at a hundred cycles an operation.
TEST(FloatingPoint, AScanWhoseInputTurnsToZerosReachesZero) {
  const harness::Client client(MLA_BACKEND_CPU, 0, 2);
  if (usable_kernels(client, MLA_OPERATOR_SCAN).empty()) GTEST_SKIP() << "needs the scan";
  harness::ScanCase host({.channels = 8, .steps = 4000});
  std::ranges::fill(host.view<float>(host.args.u), 0);
  std::ranges::fill(host.view<float>(host.args.delta), 0);
  std::ranges::fill(host.view<float>(host.args.delta_bias), -3);
  harness::OnDevice<harness::ScanCall> device(client, host);
  device.run();
  device.download_results(host);
  for (const float state : host.view<float>(host.args.final_state)) EXPECT_EQ(state, 0);
}
#endif

}  // namespace
}  // namespace mla::test
