// The simulated matrix instructions, against what AMD's Matrix Instruction Calculator prints.
#include "tests/sim/instructions.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

#include "src/reference/numbers.hpp"

namespace mla::sim {
namespace {

struct Element {
  int row;
  int col;
};
using LaneLayout = std::vector<std::vector<Element>>;

// Reads lines such as "17,A[1][4],A[1][5],A[1][6],A[1][7]", which follow three of heading.
LaneLayout read_layout(const std::filesystem::path& file) {
  std::ifstream stream(file);
  std::string line;
  for (int heading = 0; heading < 3; ++heading) std::getline(stream, line);
  LaneLayout layout(target().lanes);
  for (int lane = 0; lane < target().lanes; ++lane) {
    std::getline(stream, line);
    std::ranges::replace_if(line, [](char c) { return c < '0' || c > '9'; }, ' ');
    std::istringstream numbers(line);
    int listed_lane = -1;
    numbers >> listed_lane;
    for (Element element{}; numbers >> element.row >> element.col;) layout[lane].push_back(element);
    EXPECT_TRUE(!layout[lane].empty() && listed_lane == lane) << file << " lacks lane " << lane;
  }
  return layout;
}

// Loads registers as the calculator says, and looks for the product where it says.
void expect_layout(const std::filesystem::path& stem, Matrix instruction, mla_format format) {
  SCOPED_TRACE(stem.filename());
  const auto layout = [&](const char* matrix) { return read_layout(stem.string() + matrix); };
  const LaneLayout a_layout = layout("_A.csv");
  const LaneLayout b_layout = layout("_B.csv");
  const LaneLayout d_layout = layout("_D.csv");
  const reference::Codebook& codes = reference::Codebook::of(format, encoding_of(format));

  constexpr int kMostDepth = 32;
  std::mt19937 random(1);
  int a[16][kMostDepth] = {};
  int b[kMostDepth][16] = {};
  for (int i = 0; i < 16 * (instruction == Matrix::kMfma32 ? kMostDepth : 16); ++i) {
    a[i % 16][i / 16] = static_cast<int>(random() % 31) - 15;
    b[i / 16][i % 16] = static_cast<int>(random() % 31) - 15;
  }
  struct Registers {
    uint16_t a[16];
    uint16_t b[16];
    float d[8];
  };
  std::vector<Registers> lanes(target().lanes);
  for (int index = 0; index < target().lanes; ++index) {
    for (int e = 0; const auto [row, col] : a_layout[index])
      codes.write(lanes[index].a, e++, a[row][col]);
    for (int e = 0; const auto [row, col] : b_layout[index])
      codes.write(lanes[index].b, e++, b[row][col]);
    std::ranges::fill(lanes[index].d, static_cast<float>(index));
  }
  run_grid(
      [&] {
        Registers& own = lanes[lane()];
        multiply({instruction, format, own.a, own.b, own.d});
      },
      1, target().lanes, 0);
  for (int index = 0; index < target().lanes; ++index) {
    for (int e = 0; const auto [row, col] : d_layout[index]) {
      int expected = index;
      for (int k = 0; k < kMostDepth; ++k) expected += a[row][k] * b[k][col];
      ASSERT_EQ(lanes[index].d[e++], expected) << "lane " << index;
    }
  }
}

TEST(SimulatedMatrix, MatchesTheCalculator) {
  const char* given = std::getenv("MLA_AMD_LAYOUTS");
  if (given == nullptr) GTEST_SKIP() << "MLA_AMD_LAYOUTS is not set";
  const std::filesystem::path folder = given;
  // The two 16-bit formats share their layouts.
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    if (target().lanes == 32) {
      expect_layout(folder / "rdna3_v_wmma_f32_16x16x16_bf16", Matrix::kWmmaOfRdna3, format);
      expect_layout(folder / "rdna4_v_wmma_f32_16x16x16_bf16", Matrix::kWmmaOfRdna4, format);
      continue;
    }
    expect_layout(folder / "cdna2_v_mfma_f32_16x16x16bf16_1k", Matrix::kMfma16, format);
    expect_layout(folder / "cdna3_v_mfma_f32_16x16x16_bf16", Matrix::kMfma16, format);
  }
  // The calculator lacks gfx950, whose 16-bit instruction has this one's layout.
  if (target().lanes == 64)
    expect_layout(folder / "cdna3_v_mfma_f32_16x16x32_fp8_fp8", Matrix::kMfma32, MLA_FORMAT_E4M3);
}

}  // namespace
}  // namespace mla::sim
