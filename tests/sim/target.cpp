#include "tests/sim/target.hpp"

namespace mla::sim {
namespace {

Target chosen{};

}  // namespace

const Target& target() { return chosen; }

void choose_target(const char* name) {
  const std::string_view is = name;
  chosen = {name,
            is.starts_with("gfx9") ? kMostLanes : kMostLanes / 2,
            size_t{1024} * (is == "gfx950" ? 160 : 64),
            is == "gfx950" ? 64 : 32,
            is == "gfx942" ? MLA_ENCODING_FNUZ : MLA_ENCODING_OCP,
            is == "gfx90a"};
}

}  // namespace mla::sim
