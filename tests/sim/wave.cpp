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
  std::vector<std::byte> lds;

  Stop stop{Stop::kEnd};  // of the lane that ran last
  WaveOperands operands{};
  int votes = 0;       // at the barrier being reached
  int last_votes = 0;  // at the one before
};

Machine
    machine;  // NOLINT(bugprone-throwing-static-initialization,cert-err58-cpp): a test may abort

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
  if (first == other) return;
  fmt::print(stderr,
             "simulator: thread {} of block ({}, {}) diverged at a barrier or wave operation\n",
             machine.place.thread.x, machine.place.block.x, machine.place.block.y);
  std::abort();
}

// Runs a wave to its next barrier or its end.
Stop run_wave(int first_thread) {
  for (;;) {
    Stop first{Stop::kEnd};
    for (int lane = 0; lane < kLanes; ++lane) {
      machine.place.thread.x = first_thread + lane;
      machine.fibers[first_thread + lane].resume();
      if (lane == 0) first = machine.stop;
      require_same(first, machine.stop);
    }
    if (first.kind != Stop::kWave) return first;
    first.operation(machine.operands);
  }
}

void run_block(int threads, std::minstd_rand& random) {
  std::vector<int> waves(threads / kLanes);
  std::iota(waves.begin(), waves.end(), 0);
  for (Stop first{Stop::kBarrier}; first.kind != Stop::kEnd;) {
    machine.last_votes = std::exchange(machine.votes, 0);
    std::ranges::shuffle(waves, random);
    first = run_wave(waves[0] * kLanes);
    for (const int wave : std::span(waves).subspan(1)) require_same(first, run_wave(wave * kLanes));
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
      machine.lds = std::vector(lds_bytes, std::byte{0xff});
      run_block(threads, random);
    }
  }
}

const Place& place() { return machine.place; }

void* lds() { return machine.lds.data(); }

int barrier(bool condition) {
  machine.votes += condition ? 1 : 0;
  stop_at({Stop::kBarrier});
  return machine.last_votes;
}

void join_wave(void (*operation)(const WaveOperands&), void* operands) {
  machine.operands[machine.place.thread.x % kLanes] = operands;
  stop_at({Stop::kWave, operation});
}

}  // namespace mla::sim
