// Graphs replayed on two streams while a third keeps part of the GPU busy. Blocks then start late
// and in any order, which is what those that wait for each other must survive.
#include <fmt/format.h>
#include <unistd.h>

#include <deque>
#include <fstream>
#include <thread>

#include "src/harness/replay.hpp"
#include "src/harness/scan_case.hpp"
#include "tests/flags.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

// A plan and a call as a graph, which first poisons their output.
class SoakedStep {
 public:
  SoakedStep(const harness::Client& client, const Shape& shape, const char* kernel)
      : host_(shape),
        device_(client, host_, kernel),
        poison_(client, host_.bytes(Array::kOut).size()) {
    poison_.fill(harness::kPoison);
    replay_ = harness::record(client, [&] {
      harness::queue_copy(client, device_.buffer(Array::kOut), poison_);
      device_.plan();
      device_.attend();
    });
    replay_();
    device_.download_results(host_);
    expect_accurate(host_, 4);
  }

  bool repeats() const {
    replay_();
    return device_.buffer(Array::kOut).holds(host_.bytes(Array::kOut)) &&
           device_.buffer(Array::kLse).holds(host_.bytes(Array::kLse));
  }

 private:
  RandomCase host_;
  DeviceCase device_;
  harness::Buffer poison_;
  harness::Replay replay_;
};

struct SoakedStream {
  SoakedStream() {
    const std::vector lengths{3000, 70, 900, 1500};
    const Shape dense{.kv_lens = lengths};
    steps.emplace_back(client, dense, "hip_mma");
    for (const Shape& shape :
         {dense, Shape{.kv_lens = {4000}, .heads = 128},
          Shape{.kv_lens = lengths, .format = MLA_FORMAT_E4M3},
          Shape{.kv_lens = {3000}, .heads = 64, .format = MLA_FORMAT_FP8_656, .topk = 2048},
          Shape{.kv_lens = lengths, .invariant = true},
          Shape{.kv_lens = {2100, 2500, 2048}, .groups = {{3, 2048}}},
          expanded({.kv_lens = {300, 140}, .q_lens = {150, 20}, .heads = 2, .causal = true})})
      steps.emplace_back(client, shape, nullptr);
  }

  void replay(uint64_t count) {
    for (uint64_t turn = 0; turn < count; ++turn)
      differing += steps[turn % steps.size()].repeats() ? 0 : 1;
  }

  harness::Client client{MLA_BACKEND_AUTO};
  std::deque<SoakedStep> steps;
  int differing = 0;
};

int64_t resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST(Soak, GraphsGiveTheSameBitsBesideOtherWork) {
  const harness::Client neighbour(MLA_BACKEND_AUTO);
  if (neighbour.device().backend == MLA_BACKEND_CPU) GTEST_SKIP() << "no GPU";
  if (usable_kernels(neighbour, MLA_OPERATOR_SCAN).empty()) GTEST_SKIP() << "needs the scan";
  // A request is one block, for about half a millisecond.
  const int most = neighbour.device().compute_units / 2;
  harness::OnDevice<harness::ScanCall> scan(
      neighbour, harness::ScanCase({.batch = most, .channels = 4, .steps = 8192}));
  std::array<SoakedStream, 2> streams;

  int64_t scans = 0;
  const auto soak = [&](uint64_t replays) {
    const std::jthread occupier([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++scans) {
        scan.args.batch = 1 + static_cast<int>(scans * 7 % most);
        scan.run();
        if (scans % 8 == 7)
          harness::check(mla_synchronize(neighbour.context(), neighbour.stream()));
      }
    });
    const std::jthread other([&] { streams[1].replay(replays); });
    streams[0].replay(replays);
  };
  constexpr uint64_t kWarmUp = 400;
  soak(kWarmUp);
  const int64_t host_before = resident_bytes();
  const int64_t device_before = harness::free_bytes(neighbour);
  soak(flags().replays);
  const int64_t host_growth = resident_bytes() - host_before;
  const int64_t device_growth = device_before - harness::free_bytes(neighbour);

  for (const SoakedStream& stream : streams) {
    EXPECT_EQ(stream.differing, 0);
    EXPECT_EQ(stream.client.take_faults(), 0);
  }
  fmt::print(
      "{} replays on each stream after {}, beside {} scans; memory grew by {} bytes on the "
      "device and {} on the host\n",
      flags().replays, kWarmUp, scans, device_growth, host_growth);
}

}  // namespace
}  // namespace mla::test
