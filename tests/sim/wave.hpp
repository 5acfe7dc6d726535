// The wave simulator: runs a HIP kernel's source on the host, as blocks of 64-lane waves.
//
// Each lane is a fiber that runs until it reaches an operation that involves other lanes. A wave
// runs alone from one barrier to the next, in an order that is shuffled each time, so a missing
// barrier shows as a wrong result. LDS starts as NaN and, like device memory, is an allocation of
// the exact size, which ASan guards.
#pragma once

#include <mla/mla.h>

#include <array>
#include <bit>
#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)

namespace mla::sim {

inline constexpr int kLanes = 64;

struct Dim3 {
  // NOLINTNEXTLINE(google-explicit-constructor): dim3 converts from a number
  Dim3(unsigned x_size = 1, unsigned y_size = 1) : x(x_size), y(y_size) {}

  unsigned x;
  unsigned y;
};

// Runs every block, one at a time. Aborts if the lanes of a wave, or the waves of a block, disagree
// on which operation they have reached.
void run_grid(const std::function<void()>& kernel, Dim3 grid, int threads, size_t lds_bytes);

// ---- For code that a kernel runs

struct Place {
  Dim3 thread;
  Dim3 block;
  Dim3 grid;
};

const Place& place();
void* lds();

// Returns how many of the block's threads passed true.
int barrier(bool condition);

// Waits for the whole wave, then calls `operation` once with each lane's `operands`.
using WaveOperands = std::array<void*, kLanes>;
void join_wave(void (*operation)(const WaveOperands&), void* operands);

// ---- Instructions

float shuffle_xor(float value, int lane_mask);
int read_first_lane(int value);

// V_PERM_B32: selectors 0 to 3 pick bytes of `low`, and 4 to 7 of `high`.
uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors);

// One lane's registers for V_MFMA_F32_16X16X16_BF16 or _F16.
struct MfmaRegisters {
  mla_format format;
  std::array<uint16_t, 4> a;
  std::array<uint16_t, 4> b;
  std::array<float, 4> d;
};

void mfma_16x16x16(MfmaRegisters& registers);

template <mla_format kFormat, class Operand, class Floats>
Floats mfma(Operand a, Operand b, Floats c, int /*cbsz*/, int /*abid*/, int /*blgp*/) {
  using Bits = std::array<uint16_t, 4>;
  MfmaRegisters registers{kFormat, std::bit_cast<Bits>(a), std::bit_cast<Bits>(b),
                          std::bit_cast<std::array<float, 4>>(c)};
  mfma_16x16x16(registers);
  return std::bit_cast<Floats>(registers.d);
}

}  // namespace mla::sim

#pragma GCC visibility pop
