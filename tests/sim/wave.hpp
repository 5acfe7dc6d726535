// The wave simulator: runs a HIP kernel's source on the host, as blocks of waves.
//
// Each lane is a fiber that runs until it reaches an operation that involves other lanes. A wave
// runs alone from one barrier to the next, in an order that is shuffled each time. lds.hpp says
// what is checked of memory.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "tests/sim/target.hpp"

#pragma GCC visibility push(default)

namespace mla::sim {

struct Dim3 {
  // NOLINTNEXTLINE(google-explicit-constructor): dim3 converts from a number
  Dim3(unsigned x_size = 1, unsigned y_size = 1) : x(x_size), y(y_size) {}

  unsigned x;
  unsigned y;
};

// Runs every block, one at a time. Aborts if the lanes of a wave, or the waves of a block, disagree
// on which operation they have reached.
void run_grid(const std::function<void()>& kernel, Dim3 grid, int threads, size_t lds_bytes);

// For showing that the simulator catches them.
struct PlantedFaults {
  int missing_barrier = -1;   // each thread passes this one, counting from its first
  bool wrong_layout = false;  // matrix results are in other registers than kernels expect
};

PlantedFaults& planted_faults();

// ---- For code that a kernel runs

struct Place {
  Dim3 thread;
  Dim3 block;
  Dim3 grid;
};

const Place& place();
int lane();

// Stops the program with a message about the thread that is running.
[[noreturn]] void fail(std::string_view what);

// Returns how many of the block's threads passed true.
int barrier(bool condition);

// Waits for the whole wave, then calls `operation` once with each lane's `operands`.
using WaveOperands = std::array<void*, kMostLanes>;
void join_wave(void (*operation)(const WaveOperands&), void* operands);

}  // namespace mla::sim

#pragma GCC visibility pop
