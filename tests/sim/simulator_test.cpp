// The simulator itself, and what only it can show.
#include <gtest/gtest.h>
#include <hip/hip_runtime.h>

#include <filesystem>
#include <iostream>
#include <set>

#include "kernels/gpu/target.hpp"
#include "kernels/hip/call.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

void attend_on(int device_index, HostCase& host) {
  const harness::Client client(MLA_BACKEND_HIP, device_index);
  const DeviceCase device(client, host);
  device.plan();
  device.attend();
  device.download_results(host);
}

// Or one target's results would be taken for another's.
TEST(Simulator, IsTheTargetThatWasAskedFor) {
  const char* given = std::getenv("LD_LIBRARY_PATH");
  const std::string_view path = given != nullptr ? given : "";
  const std::string asked = std::filesystem::path(path.substr(0, path.find(':'))).filename();
  if (!asked.starts_with("gfx")) GTEST_SKIP() << "LD_LIBRARY_PATH names no target";
  EXPECT_EQ(harness::Client(MLA_BACKEND_HIP, 0).device().architecture, asked);
}

// With one key the output is that key's value, here the largest fp16 subnormal.
TEST(Simulator, OnlyGfx90aFlushesFp16Subnormals) {
  if (MLA_FP16 == 0) GTEST_SKIP() << "needs the FP16 kernels";
  constexpr uint16_t kSubnormal = 0x03ff;
  RandomCase host({.kv_lens = {1}, .heads = 1, .format = MLA_FORMAT_FP16});
  host.key(0, 0)[0] = kSubnormal;
  attend_on(0, host);
  EXPECT_EQ(host.view<uint16_t>(Array::kOut)[0],
            sim::target().name == std::string_view("gfx90a") ? 0 : kSubnormal);
}

TEST(Simulator, AMissingBarrierGivesAWrongResult) {
  constexpr int kBlocks = 32;
  const auto lanes = static_cast<unsigned>(sim::target().lanes);
  for (const unsigned writer : {0U, lanes}) {
    for (const bool has_barrier : {true, false}) {
      int right = 0;
      sim::run_grid(
          [&] {
            HIP_DYNAMIC_SHARED(int, shared)
            if (threadIdx.x == writer) shared[0] = 7;
            if (has_barrier) __syncthreads();
            if (threadIdx.x == lanes - writer && shared[0] == 7) ++right;
          },
          kBlocks, 2 * sim::target().lanes, sizeof(int));
      EXPECT_EQ(right == kBlocks, has_barrier) << writer;
    }
  }
}

TEST(SimulatorDeathTest, StopsAtADivergentBarrier) {
  const auto kernel = [] {
    if (threadIdx.x != 3) __syncthreads();
  };
  EXPECT_DEATH(sim::run_grid(kernel, 1, sim::target().lanes, 0), "thread 3 .* diverged");
}

// Enough requests for a block to take all four tiles of one.
Shape four_tiles(int heads) { return {.kv_lens = std::vector(24, 128), .heads = heads}; }

// In the attention kernel itself, whose second tile has these barriers.
TEST(SimulatorDeathTest, CatchesAMissingBarrier) {
  for (const int heads : {16, 64}) {
    RandomCase host(four_tiles(heads));
    for (const int barrier : {6, 7, 8}) {
      EXPECT_DEATH((sim::planted_faults().missing_barrier = barrier, attend_on(0, host)),
                   "LDS race")
          << heads << " heads, barrier " << barrier;
    }
  }
}

TEST(Simulator, CatchesAWrongLaneLayout) {
  const std::set<std::string_view> without{"gfx906", "gfx1030"};
  if (without.contains(sim::target().name)) GTEST_SKIP() << "no matrix instruction";
  for (const bool is_wrong : {true, false}) {
    RandomCase host({.kv_lens = {70}});
    sim::planted_faults().wrong_layout = is_wrong;
    attend_on(0, host);
    EXPECT_EQ(harness::measure(host).passed(), !is_wrong);
  }
}

TEST(SimulatorDeathTest, CatchesAReadOutOfBounds) {
  if (MLA_SIM_SANITIZED == 0) GTEST_SKIP() << "built without AddressSanitizer";
  RandomCase host({.kv_lens = {64}});
  // The cache is now one chunk smaller than the call says, and the request has its last page.
  host.view<int32_t>(Array::kPageTable)[0] = static_cast<int32_t>(host.cache.num_pages) - 1;
  host.bytes(Array::kCache).resize(host.bytes(Array::kCache).size() - 16);
  EXPECT_DEATH(attend_on(0, host), "reads [0-9]+ bytes out of bounds");
}

double conflict_ratio(const std::function<void()>& run) {
  sim::LdsCycles cycles;
  sim::count_lds_cycles(&cycles);
  run();
  sim::count_lds_cycles(nullptr);
  return static_cast<double>(cycles.taken) / static_cast<double>(cycles.without_conflicts);
}

TEST(Simulator, CountsBankConflicts) {
  const auto with_stride = [](size_t bytes, size_t stride, bool writes) {
    return conflict_ratio([&] {
      sim::run_grid(
          [&] {
            sim::note_lds_instruction(static_cast<char*>(sim::lds()) + threadIdx.x * stride, bytes,
                                      writes, 0);
          },
          1, sim::target().lanes, 64 * stride + bytes);
    });
  };
  for (const size_t bytes : {4, 8, 16}) {
    EXPECT_EQ(with_stride(bytes, 0, false), 1);
    EXPECT_EQ(with_stride(bytes, bytes, false), 1);
    EXPECT_EQ(with_stride(bytes, 2 * bytes, true), 2);
  }
  EXPECT_EQ(with_stride(4, 128, false), 32);
  EXPECT_EQ(with_stride(16, 256, false), sim::target().lds_banks / 4);
}

// A call for each form of the attention kernel.
std::vector<std::pair<std::string, Shape>> forms_over(int keys) {
  std::vector<std::pair<std::string, Shape>> calls;
  for (const int heads : {16, 32, 64}) {
    const Shape dense{.kv_lens = {keys}, .heads = heads, .logit_deviation = 4};
    Shape sparse = dense;
    sparse.format = MLA_FORMAT_FP8_656;
    sparse.topk = keys;
    sparse.holes = 0.1;
    sparse.encoding =
        heads == 64 && sim::target().fp8 == MLA_ENCODING_OCP ? MLA_ENCODING_FNUZ : MLA_ENCODING_OCP;
    calls.emplace_back("dense, " + std::to_string(heads) + " heads", dense);
    calls.emplace_back("sparse fp8_656, " + std::to_string(heads) + " heads", sparse);
  }
  for (const mla_format format : {MLA_FORMAT_E4M3, MLA_FORMAT_FP8_656, MLA_FORMAT_FP8_584}) {
    for (const int heads : {16, 64}) {
      calls.emplace_back("format " + std::to_string(format) + " in the target's encoding, " +
                             std::to_string(heads) + " heads",
                         Shape{.kv_lens = {keys},
                               .heads = heads,
                               .format = format,
                               .encoding = sim::target().fp8,
                               .e4m3_q = format == MLA_FORMAT_E4M3,
                               .uneven = false,
                               .topk = keys,
                               .holes = 0.1});
    }
  }
  calls.emplace_back("dense prefill", expanded({.kv_lens = {keys}, .q_len = 128, .heads = 1}));
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_E4M3})
    calls.emplace_back("320/256",
                       Shape{.kv_lens = {keys}, .d_qk = 320, .d_v = 256, .format = format});
  return calls;
}

// Long enough for the rings of KeyAddresses to go round.
TEST(SimulatedDevices, EveryFormTakesALongRun) {
  for (const auto& [name, shape] : forms_over(700)) {
    SCOPED_TRACE(name);
    RandomCase host(shape);
    attend_on(2, host);
    expect_accurate(host, 16);
  }
}

// Of the tiles, scores and weights. All else that a main loop reads is the same for many lanes.
TEST(Simulator, MainLoopsHaveFewBankConflicts) {
  for (const auto& [name, shape] : forms_over(128)) {
    RandomCase host(shape);
    const double ratio = conflict_ratio([&] { attend_on(0, host); });
    std::cout << sim::target().name << ", " << name << ": " << ratio
              << " of the conflict-free cycles\n";
    EXPECT_LE(ratio, 1.25) << name;
  }
}

// The simulated runtime refuses a launch unless the stream's device is current. This one also has
// several chiplets, over which these workers' blocks do not divide evenly.
TEST(SimulatedDevices, CallsRunOnTheSecondAndLeaveTheCurrentOne) {
  RandomCase host({.kv_lens = {70, 200}, .heads = 130});
  attend_on(1, host);
  expect_accurate(host);
  int current = -1;
  ASSERT_EQ(hipGetDevice(&current), hipSuccess);
  EXPECT_EQ(current, 0);
}

TEST(SimulatedDevices, OneWithNoCodeIsNamedWithTheFlagThatAddsIt) {
  mla_context_args args = MLA_CONTEXT_ARGS_INIT;
  args.backend = MLA_BACKEND_HIP;
  args.device = 3;
  mla_context* context = nullptr;
  EXPECT_EQ(mla_context_create(&args, &context), MLA_ERROR_NO_DEVICE);
  const std::string message = mla_last_error();
  EXPECT_NE(message.find("no code for gfx938 "), std::string::npos) << message;
  EXPECT_NE(message.find("CMAKE_HIP_ARCHITECTURES"), std::string::npos) << message;
}

TEST(Chiplets, AreCountedFromTheCus) {
  EXPECT_EQ(gpu::Target::named("gfx942").chiplets(304), 8);
  EXPECT_EQ(gpu::Target::named("gfx942").chiplets(228), 6);
  EXPECT_EQ(gpu::Target::named("gfx942").chiplets(80), 4);
  EXPECT_EQ(gpu::Target::named("gfx942").chiplets(38), 1);
  EXPECT_EQ(gpu::Target::named("gfx950").chiplets(256), 8);
  EXPECT_EQ(gpu::Target::named("gfx90a").chiplets(110), 1);
}

TEST(Chiplets, EachHasARunOfTheRanks) {
  constexpr int kChiplets = 8;
  for (const int blocks : {3, 303, 304}) {
    int rank = 0;
    for (int chiplet = 0; chiplet < kChiplets; ++chiplet) {
      for (int block = chiplet; block < blocks; block += kChiplets)
        EXPECT_EQ(gpu::hip::LaunchTuning{kChiplets}.rank(block, blocks), rank++);
    }
  }
}

}  // namespace
}  // namespace mla::test
