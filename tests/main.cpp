#include <gtest/gtest.h>

#include <charconv>
#include <iostream>

#include "tests/flags.hpp"

namespace mla::test {
namespace {

Flags given_flags;

bool read_number(std::string_view word, std::string_view flag, uint64_t& value) {
  const char* last = std::to_address(word.end());
  return word.starts_with(flag) && word.size() > flag.size() &&
         std::from_chars(&word[flag.size()], last, value).ptr == last;
}

bool read_flag(std::string_view word) {
  if (word == "--no-guards") {
    given_flags.guards = false;
  } else if (word == "--slow") {
    given_flags.slow = true;
  } else {
    return word == "--help" || read_number(word, "--seed=", given_flags.seed) ||
           read_number(word, "--problems=", given_flags.problems) ||
           read_number(word, "--replays=", given_flags.replays);
  }
  return true;
}

}  // namespace

const Flags& flags() { return given_flags; }

}  // namespace mla::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  mla::test::given_flags.program = argv[0];
  for (int index = 1; index < argc; ++index) {
    if (mla::test::read_flag(argv[index])) continue;
    std::cerr << "unknown flag '" << argv[index] << "'; besides GoogleTest's, there are --seed=N, "
              << "--problems=N, --replays=N, --no-guards and --slow\n";
    return 2;
  }
  return RUN_ALL_TESTS();
}
