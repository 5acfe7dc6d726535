// One random problem. Its seed decides everything, and every kernel that accepts it is checked.
#pragma once

#include <functional>
#include <random>

#include "tests/tester.hpp"

namespace mla::test {

// The standard distributions differ between libraries, and a seed must not.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine(seed) {}

  int between(int low, int high) {
    return static_cast<int>(low + static_cast<int64_t>(engine() % (int64_t{high} - low + 1)));
  }
  bool percent(int chance) { return between(0, 99) < chance; }

  // Each power of two is as likely as any other, and a multiple of 16 or its neighbour likelier
  // than the rest.
  int size(int low, int high);

  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[engine() % choices.size()];
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return pick(std::vector(choices));
  }

  Layout layout(bool aligned);
  // BF16 or FP16.
  mla_format wide_format();

  std::mt19937_64 engine;
};

// An array of a call that the host cannot check.
struct Target {
  std::span<int32_t> values;
  int64_t past;    // the least value that is too large, or INT_MAX if there is none
  uint32_t fault;  // that a bad value raises; 0 if there is none, or the results are unspecified
  uint32_t side_faults = 0;  // that it may raise too
};

class Trial : public Dice {
 public:
  Trial(const harness::Client& its_client, uint64_t seed, bool hostile);

  const harness::Client& client;
  const bool is_hostile;
  const int scale;  // of the problems that the device runs in good time: 1 to 64

  std::vector<const char*> checked;  // the kernels that ran, or the call if it has no choice

  std::vector<const char*> kernels(mla_operator serves) const {
    return usable_kernels(client, serves);
  }

  // Fills a buffer with zeros, poison or random bytes.
  void scramble(const harness::Buffer& buffer);

  // In a hostile trial, puts bad values into one of the arrays, or any values into all.
  void harm(const std::vector<Target>& targets);

  // Where a value became too large, or -1.
  int64_t raised_index(std::span<const int32_t> values) const;

  // Waits for a call, and checks its flags and its results. Those must be right for the harmed
  // arrays, and unless a flag tells of the harm, for the healthy ones too.
  void judge(const std::function<void(bool is_harmed)>& check_results);

 private:
  int32_t wild(int64_t past);

  bool is_ruined_ = false;
  Target victim_{};
  std::vector<int32_t> healthy_;
};

void try_attention(Trial& trial);
void try_backward(Trial& trial);
void try_append(Trial& trial);
void try_gather(Trial& trial);
void try_merge(Trial& trial);
void try_prepare(Trial& trial);
void try_select(Trial& trial);
void try_vsa(Trial& trial);
void try_scan(Trial& trial);

}  // namespace mla::test
