// The CDNA instructions that kernels/hip uses.
#include <vector>

#include "src/reference/numbers.hpp"
#include "tests/sim/wave.hpp"

namespace mla::sim {
namespace {

constexpr int kSize = 16;

std::vector<float> tabulate(mla_format format) {
  std::vector<float> values(size_t{1} << 16);
  for (size_t bits = 0; bits < values.size(); ++bits) {
    values[bits] = static_cast<float>(reference::value_of(format, static_cast<uint16_t>(bits)));
  }
  return values;
}

// With g = lane / 16, a lane's element e is A[lane % 16][4g + e], B[4g + e][lane % 16] and
// D[4g + e][lane % 16].
void multiply(const WaveOperands& operands) {
  static const std::vector<float> bf16 = tabulate(MLA_FORMAT_BF16);
  static const std::vector<float> fp16 = tabulate(MLA_FORMAT_FP16);
  const auto of = [&](int lane) -> MfmaRegisters& {
    return *static_cast<MfmaRegisters*>(operands[lane]);
  };
  const std::vector<float>& values = of(0).format == MLA_FORMAT_BF16 ? bf16 : fp16;

  float a[kSize][kSize];
  float b[kSize][kSize];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int e = 0; e < 4; ++e) {
      a[lane % kSize][lane / kSize * 4 + e] = values[of(lane).a[e]];
      b[lane / kSize * 4 + e][lane % kSize] = values[of(lane).b[e]];
    }
  }
  for (int row = 0; row < kSize; ++row) {
    float d[kSize] = {};
    for (int k = 0; k < kSize; ++k) {
      for (int col = 0; col < kSize; ++col) d[col] += a[row][k] * b[k][col];
    }
    for (int col = 0; col < kSize; ++col) of(row / 4 * kSize + col).d[row % 4] += d[col];
  }
}

template <class T>
T read_lane(T value, int source) {
  struct Exchange {
    T value;
    int source;
    T result;
  } mine{value, source, {}};
  join_wave(
      [](const WaveOperands& operands) {
        for (void* operand : operands) {
          auto& lane = *static_cast<Exchange*>(operand);
          lane.result = static_cast<Exchange*>(operands.at(lane.source))->value;
        }
      },
      &mine);
  return mine.result;
}

}  // namespace

void mfma_16x16x16(MfmaRegisters& registers) { join_wave(multiply, &registers); }

float shuffle_xor(float value, int lane_mask) {
  return read_lane(value, static_cast<int>(place().thread.x % kLanes) ^ lane_mask);
}

int read_first_lane(int value) { return read_lane(value, 0); }

uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    result |= static_cast<uint32_t>(bytes >> ((selectors >> shift & 0xffU) * 8) & 0xffU) << shift;
  }
  return result;
}

}  // namespace mla::sim
