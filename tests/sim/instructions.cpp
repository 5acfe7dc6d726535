#include "tests/sim/instructions.hpp"

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "src/reference/numbers.hpp"

namespace mla::sim {
namespace {

constexpr int kSize = 16;

std::vector<float> tabulate(mla_format format) {
  const reference::Codebook& codes = reference::Codebook::of(format, encoding_of(format));
  std::vector<float> values(size_t{1} << codes.bits());
  const float least_normal = format == MLA_FORMAT_FP16 ? 0x1p-14F : FLT_MIN;
  for (int code = 0; code < std::ssize(values); ++code) {
    const auto value = static_cast<float>(codes.value(code));
    values[code] = target().flushes_subnormals && std::abs(value) < least_normal ? 0 : value;
  }
  return values;
}

const float* values_of(mla_format format) {
  static const std::array tables{tabulate(MLA_FORMAT_BF16), tabulate(MLA_FORMAT_FP16),
                                 tabulate(MLA_FORMAT_E4M3)};
  return tables.at(format - MLA_FORMAT_BF16).data();
}

// Where a lane's elements lie. It is in group lane / 16, and has row lane % 16 of A, and that
// column of B and D.
template <Matrix kInstruction>
struct Layout {
  static constexpr bool kIsMfma =
      kInstruction == Matrix::kMfma16 || kInstruction == Matrix::kMfma32;
  static constexpr int kGroups = kIsMfma ? 4 : 2;
  static constexpr int kDepth = kInstruction == Matrix::kMfma32 ? 32 : 16;
  static constexpr int kElements = kInstruction == Matrix::kWmmaOfRdna3 ? kDepth : kDepth / kGroups;
  static constexpr int kResults = kSize / kGroups;

  static int depth(int group, int element) {
    if (kInstruction == Matrix::kWmmaOfRdna3) return element;
    return kIsMfma ? kElements * group + element : element / 4 * 8 + 4 * group + element % 4;
  }

  static int row(int group, int result) {
    return kInstruction == Matrix::kWmmaOfRdna3 ? 2 * result + group : kResults * group + result;
  }
};

template <Matrix kInstruction, class Code>
void multiply_codes(const WaveOperands& operands) {
  using Own = Layout<kInstruction>;
  const auto of = [&](int lane) { return static_cast<const MatrixRegisters*>(operands[lane]); };
  if (target().lanes != Own::kGroups * kSize) fail("has a matrix instruction of another GPU");
  const float* values = values_of(of(0)->format);

  float a[kSize][Own::kDepth];
  float b[Own::kDepth][kSize];
  for (int lane = 0; lane < Own::kGroups * kSize; ++lane) {
    const auto* own_a = static_cast<const Code*>(of(lane)->a);
    const auto* own_b = static_cast<const Code*>(of(lane)->b);
    if (kInstruction == Matrix::kWmmaOfRdna3 && lane >= kSize) {
      constexpr size_t kBytes = Own::kElements * sizeof(Code);
      if (std::memcmp(own_a, of(lane - kSize)->a, kBytes) != 0 ||
          std::memcmp(own_b, of(lane - kSize)->b, kBytes) != 0)
        fail("has WMMA operands that differ between the halves of its wave");
      continue;
    }
    for (int e = 0; e < Own::kElements; ++e) {
      a[lane % kSize][Own::depth(lane / kSize, e)] = values[own_a[e]];
      b[Own::depth(lane / kSize, e)][lane % kSize] = values[own_b[e]];
    }
  }
  const int twist = planted_faults().wrong_layout ? 1 : 0;
  for (int i = 0; i < kSize; ++i) {
    const int group = i / Own::kResults;
    const int result = i % Own::kResults;
    const float* row = a[Own::row(group, result ^ twist)];
    using Row = float __attribute__((vector_size(kSize * sizeof(float)), aligned(4)));
    Row d = {};
    for (int k = 0; k < Own::kDepth; ++k) d += row[k] * *reinterpret_cast<const Row*>(b[k]);
    for (int col = 0; col < kSize; ++col) of(group * kSize + col)->d[result] += d[col];
  }
}

void multiply_wave(const WaveOperands& operands) {
  const auto& first = *static_cast<const MatrixRegisters*>(operands[0]);
  if (first.format == MLA_FORMAT_E4M3) {
    multiply_codes<Matrix::kMfma32, uint8_t>(operands);
    return;
  }
  std::array{multiply_codes<Matrix::kMfma16, uint16_t>, multiply_codes<Matrix::kMfma32, uint16_t>,
             multiply_codes<Matrix::kWmmaOfRdna3, uint16_t>,
             multiply_codes<Matrix::kWmmaOfRdna4, uint16_t>}
      .at(static_cast<size_t>(first.instruction))(operands);
}

struct Gathered {
  static constexpr size_t kMostBytes = 32;
  alignas(16) std::byte values[2][kMostLanes * kMostBytes];
  int latest = 0;
  size_t bytes = 0;
};

Gathered gathered;

}  // namespace

const void* gather_lanes(const void* value, size_t bytes) {
  if (bytes > Gathered::kMostBytes) fail("passes too much between lanes");
  gathered.bytes = bytes;
  join_wave(
      [](const WaveOperands& operands) {
        gathered.latest ^= 1;
        for (int lane = 0; lane < target().lanes; ++lane) {
          for (size_t byte = 0; byte < gathered.bytes; byte += sizeof(int)) {
            __builtin_memcpy(&gathered.values[gathered.latest][lane * gathered.bytes + byte],
                             static_cast<const std::byte*>(operands[lane]) + byte, sizeof(int));
          }
        }
      },
      const_cast<void*>(value));
  return gathered.values[gathered.latest];
}

int read_first_lane(int value) { return EveryLane(value).of(0); }

int backward_permute(int byte_of_lane, int value) {
  return EveryLane(value).of(byte_of_lane / 4 % target().lanes);
}

uint64_t ballot(bool condition) {
  static uint64_t bits;
  join_wave(
      [](const WaveOperands& operands) {
        bits = 0;
        for (int lane = 0; lane < target().lanes; ++lane)
          bits |= uint64_t{*static_cast<const bool*>(operands[lane])} << lane;
      },
      &condition);
  return bits;
}

uint32_t permute_across_rows(uint32_t /*old*/, uint32_t value, uint32_t low_selectors,
                             uint32_t high_selectors, bool /*fetches_inactive*/, bool /*zeroes*/) {
  const uint64_t selectors = uint64_t{high_selectors} << 32 | low_selectors;
  const auto within = static_cast<int>(selectors >> (lane() % kSize * 4) & 0xfU);
  return EveryLane(value).of((lane() / kSize ^ 1) * kSize + within);
}

FloatPair convert_fp8_pair(int codes, bool high) {
  const float* values = values_of(MLA_FORMAT_E4M3);
  const uint32_t two = static_cast<uint32_t>(codes) >> (high ? 16 : 0);
  return FloatPair{values[two & 0xffU], values[two >> 8 & 0xffU]};
}

uint32_t convert_scaled_fp8_pair(mla_format format, uint32_t codes, float scale, bool high) {
  const int exponent = static_cast<int>(std::bit_cast<uint32_t>(scale) >> 23 & 0xffU);
  const double power = exponent == 0xff ? NAN : std::ldexp(1.0, exponent - 127);
  const FloatPair two = convert_fp8_pair(static_cast<int>(codes), high);
  uint32_t pair = 0;
  for (int i = 0; i < 2; ++i) reference::Codebook::of(format).write(&pair, i, two[i] * power);
  return pair;
}

void multiply(MatrixRegisters registers) { join_wave(multiply_wave, &registers); }

}  // namespace mla::sim
