// The AMD instructions that the portable GPU kernels use.
#pragma once

#include <mla/mla.h>

#include <cstdint>

#include "tests/sim/wave.hpp"

#pragma GCC visibility push(default)

namespace mla::sim {

// Waits for the whole wave, and gives each lane's value, side by side. They last until this lane's
// next wave operation but one.
const void* gather_lanes(const void* value, size_t bytes);

template <class Value>
class EveryLane {
 public:
  explicit EveryLane(const Value& own) : values_(gather_lanes(&own, sizeof own)) {}

  const Value& of(int lane) const { return static_cast<const Value*>(values_)[lane]; }

 private:
  const void* values_;
};

int read_first_lane(int value);
int backward_permute(int byte_of_lane, int value);
uint64_t ballot(bool condition);

// V_PERMLANEX16_B32: the selectors pick lanes of the other row of 16.
uint32_t permute_across_rows(uint32_t old, uint32_t value, uint32_t low_selectors,
                             uint32_t high_selectors, bool fetches_inactive, bool zeroes);

// V_PERM_B32: selectors 0 to 3 pick bytes of `low`, and 4 to 7 of `high`.
inline uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto byte = [&](int shift) {
    return static_cast<uint32_t>(bytes >> ((selectors >> shift & 0xffU) * 8) & 0xffU) << shift;
  };
  return byte(0) | byte(8) | byte(16) | byte(24);
}

inline mla_encoding encoding_of(mla_format format) {
  return format == MLA_FORMAT_E4M3 ? target().fp8 : MLA_ENCODING_OCP;
}

// V_CVT_PK_F32_FP8, in the target's encoding.
using FloatPair = float __attribute__((vector_size(8)));
FloatPair convert_fp8_pair(int codes, bool high);

// V_CVT_SCALEF32_PK_BF16_FP8 and its FP16 form, which read only the scale's exponent, as e8m0.
uint32_t convert_scaled_fp8_pair(mla_format format, uint32_t codes, float scale, bool high);

// Each multiplies 16 rows by 16 columns.
enum class Matrix : uint8_t { kMfma16, kMfma32, kWmmaOfRdna3, kWmmaOfRdna4 };

// One lane's. Those of E4M3 are in the target's encoding.
struct MatrixRegisters {
  Matrix instruction;
  mla_format format;
  const void* a;
  const void* b;
  float* d;
};

void multiply(MatrixRegisters registers);

template <Matrix kInstruction, mla_format kFormat, class Operand, class Floats>
Floats& multiply_into(Floats& d, const Operand& a, const Operand& b) {
  multiply({kInstruction, kFormat, &a, &b, reinterpret_cast<float*>(&d)});
  return d;
}

}  // namespace mla::sim

#pragma GCC visibility pop
