// A counter in the workspace, at which the blocks of a launch wait for each other.
//
// The workspace may hold anything on entry, and clearing it would take another launch. So a count n
// is stored as the 64-bit word kZero + n * kStep. Only a few thousand of the 2^64 words are counts,
// and writing over any of a word's bytes leaves none of them, so a block can tell garbage and
// replace it. The last block to arrive leaves the count at zero for the next launch.
#pragma once

#include "kernels/gpu/sm90/barriers.cuh"

namespace mla::gpu::hopper {

// The bytes of workspace that each counter takes.
inline constexpr size_t kCounterBytes = 64;

// One thread of each block uses the counter. Counts are below kLimit.
template <uint32_t kLimit>
class GlobalCounter {
 public:
  MLA_DEVICE GlobalCounter(char* scratch, int index)
      : word_(reinterpret_cast<uint64_t*>(scratch + index * kCounterBytes)) {}

  // A thread must call replace_garbage(peek()) before anything else. They are separate so that it
  // can wait for something else during the load. If the swap fails, another block has already made
  // it.
  MLA_DEVICE uint64_t peek() const { return load_relaxed(word_); }
  MLA_DEVICE void replace_garbage(uint64_t word) const {
    if (decode(word) >= kLimit) compare_and_swap(word_, word, kZero);
  }

  // increment() and read() order the block's global memory accesses with those of the other blocks.
  MLA_DEVICE uint64_t increment() const { return decode(add_in_order(word_, kStep)) + 1; }
  MLA_DEVICE uint64_t read() const { return decode(load_in_order(word_)); }

  MLA_DEVICE void reset() const { exchange(word_, kZero); }

  // Returns whether the count was still `expected`, and so was replaced.
  MLA_DEVICE bool replace(uint64_t expected, uint64_t count) const {
    return compare_and_swap(word_, kZero + expected * kStep, kZero + count * kStep);
  }

 private:
  static constexpr uint64_t kZero = 0xa5c3d27e91b46f38;
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;
  static constexpr uint64_t kInverse = 0xf1de83e19937733d;
  static_assert(kStep * kInverse == 1, "decoding undoes the step");

  MLA_DEVICE static uint64_t decode(uint64_t word) { return (word - kZero) * kInverse; }

  uint64_t* word_;
};

}  // namespace mla::gpu::hopper
