// How the threads of a GPU stand for the lanes of a step of mla_prepare.
#pragma once

#include "kernels/gpu/team_sums.hpp"
#include "kernels/gpu/wave.hpp"
#include "kernels/ops/prepare/row.hpp"

namespace mla::gpu {

MLA_DEVICE Values chunk_of_lane(Values own, int mask) {
  MLA_UNROLL
  for (float& value : own.at) value = shuffle_xor(value, mask);
  return own;
}

// The Lanes of row.hpp, of which a thread is kOwn.
template <int kOwn>
class ThreadLanes {
 public:
  static constexpr int kRowThreads = kStepLanes / kOwn;

  // Returns the first column, within a step, of one of the thread's chunks.
  MLA_DEVICE static int col(int index) {
    return (index * kRowThreads + thread_index() % kRowThreads) * kChunkValues;
  }

  template <class Body>
  MLA_DEVICE void each(Body body) {
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) body(col(i), own_[i]);
  }

  // `mask` is 0 or a power of two.
  template <class Body>
  MLA_DEVICE void exchange(int mask, Body body) {
    if (mask < kRowThreads) {
      each([&](int at, Values& own) MLA_INLINE_LAMBDA {
        body(at, own, mask == 0 ? Values(own) : chunk_of_lane(own, mask));
      });
    }
    MLA_UNROLL
    for (int apart = 1; apart < kOwn; apart *= 2) {
      if (mask != apart * kRowThreads) continue;
      MLA_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        if ((i & apart) != 0) continue;
        const Values before = scaled(own_[i], 1);
        body(col(i), own_[i], own_[i | apart]);
        body(col(i | apart), own_[i | apart], before);
      }
    }
  }

  template <class Body>
  MLA_DEVICE float sum(int width, Body body) {
    float sums[kOwn] = {};
    MLA_UNROLL_TWICE
    for (int first = 0; first < width; first += kStepWidth) {
      MLA_UNROLL
      for (int i = 0; i < kOwn; ++i) sums[i] = body(first + col(i), sums[i]);
    }
    MLA_UNROLL
    for (float& sum : sums) sum = sum_over_lanes<kRowThreads>(sum);
    over_own(sums, kOwn, [](float a, float b) { return a + b; });
    return sums[0];
  }

  template <class Choose, class Body>
  MLA_DEVICE void by_group(int lanes, Choose choose, Body body) {
    uint32_t largest[kOwn];
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) largest[i] = largest_magnitude(own_[i]);
    over_own(largest, lanes / kRowThreads, [](uint32_t a, uint32_t b) { return max(a, b); });
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const bool is_new_group = i == 0 || i * kRowThreads % lanes == 0;
      largest[i] =
          is_new_group ? choose(max_among<kRowThreads>(lanes, largest[i])) : largest[max(i - 1, 0)];
      body(col(i), own_[i], largest[i]);
    }
  }

 private:
  // Leaves in the first of each `count` values what they come to, as a tree.
  template <class Value, class Operation>
  MLA_DEVICE static void over_own(Value (&values)[kOwn], int count, Operation operation) {
    MLA_UNROLL
    for (int apart = 1; apart < kOwn; apart *= 2) {
      MLA_UNROLL
      for (int i = 0; i < kOwn; i += 2 * apart) {
        if (apart < count) values[i] = operation(values[i], values[i + apart]);
      }
    }
  }

  Values own_[kOwn] = {};
};

}  // namespace mla::gpu
