// Seeded random problems of every operator, healthy and hostile, on each back end.
#include <fmt/ranges.h>
#include <sanitizer/common_interface_defs.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <map>
#include <set>
#include <thread>

#include "tests/flags.hpp"
#include "tests/random/trial.hpp"

// Null in a build with no sanitizer.
#pragma weak __sanitizer_set_death_callback

namespace mla::test {
namespace {

thread_local std::string reproduction;

void print_reproduction() {
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, reproduction.data(), reproduction.size());
}

extern "C" void report_crash(int number) {
  print_reproduction();  // NOLINT(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): only writes
  static_cast<void>(std::signal(number, SIG_DFL));
  static_cast<void>(std::raise(number));
}

void try_any(Trial& trial) {
  const auto choice = trial.pick<void (*)(Trial&)>(
      {try_append, try_gather, try_merge, try_prepare, try_prepare, try_select, try_select, try_vsa,
       try_scan, try_scan, try_backward, try_backward});
  (trial.percent(68) ? try_attention : choice)(trial);
}

void try_each_operator(const harness::Client& client, uint64_t seed) {
  for (const auto attempt : {try_attention, try_append, try_gather, try_merge, try_prepare,
                             try_select, try_vsa, try_scan, try_backward}) {
    Trial trial(client, seed, false);
    attempt(trial);
  }
}

class RandomTest : public BackEndTest {
 protected:
  void try_problems(bool hostile) const {
    const bool is_sanitized = __sanitizer_set_death_callback != nullptr;
    if (is_sanitized) __sanitizer_set_death_callback(print_reproduction);
    if (!is_sanitized) static_cast<void>(std::signal(SIGSEGV, report_crash));
    static_cast<void>(std::signal(SIGABRT, report_crash));

    constexpr int kMostFailures = 12;
    const uint64_t quick = is_sanitized ? 60 : 150;
    const uint64_t end = flags().seed + (flags().problems > 0 ? flags().problems : quick);
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    std::atomic<uint64_t> next = flags().seed;
    std::mutex mutex;  // guards the next three
    std::set<uint64_t> running;
    int done = 0;
    std::map<std::string, int> runs;
    const auto work = [&] {
      harness::Client own(client().device().backend, 0, client().device().compute_units);
      own.guard_bytes = flags().guards && !is_sanitized ? 4096 : 0;
      for (uint64_t seed = 0;
           test.result()->total_part_count() < kMostFailures && (seed = next++) < end;) {
        reproduction = fmt::format("to repeat: {} --gtest_filter={}.{} --seed={} --problems=1\n",
                                   flags().program, test.test_suite_name(), test.name(), seed);
        SCOPED_TRACE(reproduction);
        {
          const std::scoped_lock lock(mutex);
          running.insert(seed);
        }
        Trial trial(own, seed, hostile);
        EXPECT_NO_THROW(try_any(trial));
        EXPECT_EQ(own.broken_guards(), 0);
        EXPECT_FALSE(trial.checked.empty()) << mla_last_error();
        const std::scoped_lock lock(mutex);
        ++done;
        running.erase(seed);
        for (const char* name : trial.checked) ++runs[name];
      }
    };
    // A GPU's problems are drawn and checked by all the host's cores.
    const bool is_shared = GetParam() && !is_simulated(client());
    {
      // A problem that hangs stays in these reports.
      const std::jthread reporter([&](const std::stop_token& stop) {
        std::condition_variable_any stopped;
        std::unique_lock lock(mutex);
        while (!stopped.wait_for(lock, stop, std::chrono::seconds(10),
                                 [&] { return stop.stop_requested(); }))
          fmt::print(stderr, "{} done; running seeds {}\n", done, running);
      });
      std::vector<std::jthread> others(is_shared ? std::thread::hardware_concurrency() : 0);
      for (std::jthread& other : others) other = std::jthread(work);
      if (others.empty()) work();
    }
    reproduction.clear();
    fmt::print("{} problems on {}: {}\n", done, client().device().name, runs);
  }
};

INSTANTIATE_TEST_SUITE_P(BackEnds, RandomTest, testing::Bool(), back_end_name);

TEST_P(RandomTest, Problems) { try_problems(false); }

TEST_P(RandomTest, HostileProblems) { try_problems(true); }

// Meanwhile another polls the flags, and has its own messages.
TEST_P(RandomTest, ThreadsShareAContext) {
  const std::jthread poller([&](const std::stop_token& stop) {
    for (uint32_t faults = 0; !stop.stop_requested(); usleep(1000)) {
      EXPECT_EQ(mla_get_faults(client().context(), &faults), MLA_OK);
      EXPECT_EQ(mla_decode(client().context(), nullptr, nullptr), MLA_ERROR_INVALID_ARGUMENT);
      EXPECT_STREQ(mla_last_error(), "mla_decode: args is NULL; it is required");
    }
  });
  std::array<std::jthread, 3> threads;
  for (uint64_t seed = 1; std::jthread& thread : threads)
    thread = std::jthread([this, own = seed++] { try_each_operator(client(), own); });
}

// The thread's current device stays the first.
TEST_P(RandomTest, EdgeOfAnotherCurrentDevice) {
  int32_t devices = 0;
  harness::check(mla_get_device_count(client().device().backend, &devices));
  if (devices < 2) GTEST_SKIP() << "needs two devices";
  try_each_operator(harness::Client(client().device().backend, 1), 1);
}

// Or the tests above would prove nothing of the guards.
TEST_P(RandomTest, GuardBandsShowAStrayWrite) {
  harness::Client own(client().device().backend);
  own.guard_bytes = 256;
  for (const ptrdiff_t offset : {0, 9, -1, 10}) {
    const harness::Buffer buffer(own, 10);
    const char zero = 0;
    harness::check(mla_copy(own.context(), buffer.data() + offset, &zero, 1, own.stream()));
  }
  EXPECT_EQ(own.broken_guards(), 2);
}

}  // namespace
}  // namespace mla::test
