// One validated mla_prepare.
#pragma once

#include <string>

#include "kernels/ops/prepare/pool.hpp"
#include "src/runtime/device.hpp"

namespace mla {

// The whole call is one kernel parameter, of at most 4 KiB.
inline constexpr int kMaxTransforms = 6;

// A row is taken in steps of this many lanes with a chunk each. No scale group, Hadamard block or
// pair of RoPE halves crosses from one step to the next.
inline constexpr int kStepLanes = 16;
inline constexpr int kStepWidth = kStepLanes * kChunkValues;

struct Norm {
  int width = 0;  // 0 if the transform has no norm
  bool subtracts_mean = false;
  Code code = Code::kFloat;  // of the weight and the bias
  float epsilon = 0;
  const char* weight = nullptr;  // these two may be null
  const char* bias = nullptr;
};

struct Turn {
  int first_col = 0;
  int width = 0;  // 0 if the transform has no RoPE
  bool pairs_halves = false;
  float sine_sign = 1;
};

// The weights of mla_select, one for each row.
struct HeadWeights {
  Tensor given;
  Code code = Code::kFloat;
  float factor = 1;
  float* folded = nullptr;  // null if the transform has none
};

struct Transform {
  int rows = 0;  // tokens * heads
  int width = 0;
  Divisor heads;
  Divisor ratio;
  Code code = Code::kBf16;  // of the values
  bool aligned = false;     // as Problem::aligned, for every array of the transform
  Tensor values;
  Pool pool;
  Norm norm;
  Turn turn;
  int hadamard = 0;
  float hadamard_factor = 1;

  // The cache, or else `out`, whose packing then has a d_qk only if it has scale groups.
  QuantizedTensor target;
  Packing packing;
  int min_scale_log2 = 0;
  Integers slots;  // absent without a cache
  PagedKeys pages;
  int64_t scale_word_stride = 0;  // in bytes, within a row of the scales of `out`
  HeadWeights head_weights;
};

struct Prepare {
  int tokens = 0;
  int count = 0;
  Integers positions;
  const char* cos_sin = nullptr;
  Code cos_sin_code = Code::kFloat;
  int max_positions = 0;
  FaultFlags faults;
  Transform transforms[kMaxTransforms];
};

namespace cpu {
void prepare(const Prepare& p, Device& device, void* stream);
}

namespace gpu {
// Returns why the device cannot run prepare(), or "".
std::string load_prepare(Device& device);
void prepare(const Prepare& p, Device& device, void* stream);
}  // namespace gpu

}  // namespace mla
