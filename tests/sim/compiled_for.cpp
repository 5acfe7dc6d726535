// Linked into each of the simulator's libraries.
#include "tests/sim/target.hpp"

namespace {

__attribute__((constructor)) void announce() { mla::sim::choose_target(MLA_SIMULATED); }

}  // namespace
