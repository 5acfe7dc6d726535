#include "tests/sim/wave.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "tests/sim/fiber.hpp"
#include "tests/sim/lds.hpp"

namespace mla::sim {
namespace {

// Where a lane is waiting.
struct Stop {
  enum Kind : uint8_t { kWave, kBarrier, kEnd } kind;
  void (*operation)(const WaveOperands&) = nullptr;

  bool operator==(const Stop&) const = default;
};

// One grid runs at a time, under the mutex.
struct Machine {
  std::mutex mutex;
  std::deque<Fiber> fibers;
  const std::function<void()>* kernel = nullptr;
  Place place;
  std::vector<int> barriers;  // that each thread has come to
  PlantedFaults faults;

  Stop stop{Stop::kEnd};  // of the lane that ran last
  WaveOperands operands{};
  int votes = 0;       // at the barrier being reached
  int last_votes = 0;  // at the one before
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp): a test may abort
Machine machine;

void stop_at(Stop stop) {
  machine.stop = stop;
  Fiber::yield();
}

void run_lane() {
  for (;;) {
    (*machine.kernel)();
    stop_at({Stop::kEnd});
  }
}

void require_same(Stop first, Stop other) {
  if (first != other) fail("diverged at a barrier or wave operation");
}

// Runs a wave to its next barrier or its end.
Stop run_wave(int wave) {
  const int lanes = target().lanes;
  const int first_thread = wave * lanes;
  for (;;) {
    Stop first{Stop::kEnd};
    for (int lane = 0; lane < lanes; ++lane) {
      machine.place.thread.x = first_thread + lane;
      machine.fibers[first_thread + lane].resume();
      if (lane == 0) first = machine.stop;
      require_same(first, machine.stop);
    }
    end_lds_instructions();
    if (first.kind != Stop::kWave) return first;
    first.operation(machine.operands);
  }
}

void run_block(int threads, std::minstd_rand& random) {
  std::vector<int> waves(threads / target().lanes);
  std::iota(waves.begin(), waves.end(), 0);
  for (Stop first{Stop::kBarrier}; first.kind != Stop::kEnd;) {
    machine.last_votes = std::exchange(machine.votes, 0);
    std::ranges::shuffle(waves, random);
    first = run_wave(waves[0]);
    for (const int wave : std::span(waves).subspan(1)) require_same(first, run_wave(wave));
    pass_barrier();
  }
}

}  // namespace

void run_grid(const std::function<void()>& kernel, Dim3 grid, int threads, size_t lds_bytes) {
  const std::scoped_lock lock(machine.mutex);
  while (std::ssize(machine.fibers) < threads) machine.fibers.emplace_back(run_lane);
  machine.kernel = &kernel;
  std::minstd_rand random(threads);
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x; ++x) {
      machine.place = {{0, 0}, {x, y}, grid};
      machine.barriers.assign(threads, 0);
      start_block(lds_bytes);
      run_block(threads, random);
      end_block();
    }
  }
}

const Place& place() { return machine.place; }

int lane() { return static_cast<int>(machine.place.thread.x) & (target().lanes - 1); }

PlantedFaults& planted_faults() { return machine.faults; }

void fail(std::string_view what) {
  fmt::print(stderr, "simulator: thread {} of block ({}, {}) {}\n", machine.place.thread.x,
             machine.place.block.x, machine.place.block.y, what);
  std::abort();
}

int barrier(bool condition) {
  if (machine.barriers[machine.place.thread.x]++ == machine.faults.missing_barrier) return 0;
  machine.votes += condition ? 1 : 0;
  stop_at({Stop::kBarrier});
  return machine.last_votes;
}

void join_wave(void (*operation)(const WaveOperands&), void* operands) {
  machine.operands[lane()] = operands;
  stop_at({Stop::kWave, operation});
}

}  // namespace mla::sim
