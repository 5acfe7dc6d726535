// The simulator itself, and what only its two devices can show.
#include <gtest/gtest.h>
#include <hip/hip_runtime.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

#include "tests/tester.hpp"

namespace mla::test {
namespace {

struct Element {
  int row;
  int col;
};
using LaneLayout = std::array<std::array<Element, 4>, sim::kLanes>;

// Reads lines such as "17,A[1][4],A[1][5],A[1][6],A[1][7]", which follow three of heading.
LaneLayout read_layout(const std::filesystem::path& file) {
  std::ifstream stream(file);
  std::string line;
  for (int heading = 0; heading < 3; ++heading) std::getline(stream, line);
  LaneLayout layout{};
  for (int lane = 0; lane < sim::kLanes; ++lane) {
    std::getline(stream, line);
    std::ranges::replace_if(line, [](char c) { return c < '0' || c > '9'; }, ' ');
    std::istringstream numbers(line);
    int listed_lane = -1;
    numbers >> listed_lane;
    for (Element& element : layout[lane]) numbers >> element.row >> element.col;
    EXPECT_TRUE(numbers && listed_lane == lane) << file << " has no row for lane " << lane;
  }
  return layout;
}

class MfmaLayout : public testing::TestWithParam<std::string> {};

// Loads registers as AMD's calculator says, and looks for the product where it says.
TEST_P(MfmaLayout, MatchesTheCalculator) {
  const char* folder = std::getenv("MLA_AMD_LAYOUTS");
  if (folder == nullptr) GTEST_SKIP() << "MLA_AMD_LAYOUTS is not set";
  const auto layout = [&](const char* matrix) {
    return read_layout(std::filesystem::path(folder) / (GetParam() + "_" + matrix + ".csv"));
  };
  const LaneLayout a_layout = layout("A");
  const LaneLayout b_layout = layout("B");
  const LaneLayout d_layout = layout("D");

  std::mt19937 random(1);
  int a[16][16];
  int b[16][16];
  for (int i = 0; i < 256; ++i) {
    a[i / 16][i % 16] = static_cast<int>(random() % 199) - 99;
    b[i / 16][i % 16] = static_cast<int>(random() % 199) - 99;
  }
  // The two formats share their layouts.
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    std::array<sim::MfmaRegisters, sim::kLanes> lanes{};
    for (int i = 0; i < 256; ++i) {
      const int lane = i / 4;
      const int e = i % 4;
      lanes[lane].format = format;
      lanes[lane].a[e] =
          reference::bits_of(format, a[a_layout[lane][e].row][a_layout[lane][e].col]);
      lanes[lane].b[e] =
          reference::bits_of(format, b[b_layout[lane][e].row][b_layout[lane][e].col]);
      lanes[lane].d[e] = static_cast<float>(i);
    }
    sim::run_grid([&] { sim::mfma_16x16x16(lanes[threadIdx.x]); }, 1, sim::kLanes, 0);
    for (int i = 0; i < 256; ++i) {
      const auto [row, col] = d_layout[i / 4][i % 4];
      int expected = i;
      for (int k = 0; k < 16; ++k) expected += a[row][k] * b[k][col];
      ASSERT_EQ(lanes[i / 4].d[i % 4], expected) << "lane " << i / 4 << ", register " << i % 4;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cdna, MfmaLayout,
                         testing::Values("cdna2_v_mfma_f32_16x16x16bf16_1k",
                                         "cdna3_v_mfma_f32_16x16x16_bf16"),
                         [](const auto& test) { return test.param; });

TEST(Simulator, AMissingBarrierGivesAWrongResult) {
  constexpr int kBlocks = 32;
  for (const unsigned writer : {0, sim::kLanes}) {
    for (const bool has_barrier : {true, false}) {
      int right = 0;
      sim::run_grid(
          [&] {
            HIP_DYNAMIC_SHARED(int, shared)
            if (threadIdx.x == writer) shared[0] = 7;
            if (has_barrier) __syncthreads();
            if (threadIdx.x == sim::kLanes - writer && shared[0] == 7) ++right;
          },
          kBlocks, 2 * sim::kLanes, sizeof(int));
      EXPECT_EQ(right == kBlocks, has_barrier) << writer;
    }
  }
}

TEST(SimulatorDeathTest, StopsAtADivergentBarrier) {
  const auto kernel = [] {
    if (threadIdx.x != 3) __syncthreads();
  };
  EXPECT_DEATH(sim::run_grid(kernel, 1, sim::kLanes, 0), "thread 3 .* diverged");
}

TEST(SimulatorDeathTest, StopsAtAReadPastTheLds) {
  if (MLA_SIM_SANITIZED == 0) GTEST_SKIP() << "built without AddressSanitizer";
  const auto kernel = [] {
    static_cast<void>(int{static_cast<volatile int*>(sim::lds())[threadIdx.x]});
  };
  EXPECT_DEATH(sim::run_grid(kernel, 1, sim::kLanes, 63 * sizeof(int)), "heap-buffer-overflow");
}

// The simulated runtime refuses a launch unless the stream's device is current.
TEST(SecondDevice, CallsRunOnItAndLeaveTheCurrentOne) {
  const harness::Client client(MLA_BACKEND_HIP, 1);
  RandomCase host({.kv_lens = {70}});
  const DeviceCase device(client, host);
  device.plan();
  device.attend();
  device.download_results(host);
  expect_accurate(host);
  int current = -1;
  ASSERT_EQ(hipGetDevice(&current), hipSuccess);
  EXPECT_EQ(current, 0);
}

}  // namespace
}  // namespace mla::test
