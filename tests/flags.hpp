// What the test program's own flags ask for. docs/guarantees.md has the long runs.
#pragma once

#include <cstdint>

namespace mla::test {

struct Flags {
  const char* program = "";
  uint64_t seed = 1;      // --seed=N: of the first random problem
  uint64_t problems = 0;  // --problems=N: 0 is a quick run
  uint64_t replays = 0;   // --replays=N: likewise
  bool guards = true;     // --no-guards: so that a sanitizer sees where each buffer ends
  bool slow = false;      // --slow: also what takes the simulator minutes
};

const Flags& flags();

}  // namespace mla::test
