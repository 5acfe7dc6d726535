// The matrix operation for AMD GPUs without a known matrix instruction: float FMAs, on operands
// that the lanes shuffle to each other.
#pragma once

#include "kernels/gpu/matrix/operand.hpp"

namespace mla::gpu {

// The simulator has a faster EveryLane, which does not switch lanes for every word.
#ifdef MLA_SIMULATED
using sim::EveryLane;
#else
// A value held by each lane, which any lane can read. The whole wave must call of() together.
template <class Value>
struct EveryLane {
  MLA_DEVICE explicit EveryLane(const Value& value) : own(value) {}

  MLA_DEVICE Value of(int lane) const {
    auto words = bit_cast<Vector<int, sizeof(Value) / sizeof(int)>>(own);
    MLA_UNROLL
    for (int& word : words.at) word = __builtin_amdgcn_ds_bpermute(lane * 4, word);
    return bit_cast<Value>(words);
  }

  Value own;
};
#endif

struct Mma : GroupsOfSixteen {
  template <class T>
  MLA_DEVICE static void add(Sum& sum, const Operand& x, const Operand& y) {
    const EveryLane rows(x);
    const EveryLane cols(y);
    MLA_NO_UNROLL
    for (int first_lane = 0; first_lane < kWaveLanes; first_lane += kGroupStride) {
      const Operand row = rows.of(first_lane + line(0));
      MLA_UNROLL
      for (int i = 0; i < kLaneCols; ++i)
        sum.rows[0].at[i] = dot<T>(row, cols.of(first_lane + col(i)), sum.rows[0].at[i]);
    }
  }

 private:
  template <class T>
  MLA_DEVICE static float dot(const Operand& x, const Operand& y, float total) {
    MLA_UNROLL
    for (int i = 0; i < 4 * kLaneChunks; ++i) {
      const uint32_t a = x.lines[0][i / 4].at[i % 4];
      const uint32_t b = y.lines[0][i / 4].at[i % 4];
      total += T::decode(static_cast<uint16_t>(a)) * T::decode(static_cast<uint16_t>(b));
      total += T::decode(a >> 16) * T::decode(b >> 16);
    }
    return total;
  }
};

}  // namespace mla::gpu
