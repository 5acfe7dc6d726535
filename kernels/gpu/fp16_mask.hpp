// What the tuned GPU kernels share for an fp16 bias. Such a bias is mostly an additive mask:
// -infinity where a key is another sequence's or a later token's, and 0 elsewhere. So a kernel
// first finds each tile of 64 keys hidden, clear or mixed. It skips the hidden ones, and adds the
// bias only in the mixed ones.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/common/numeric/fast_math.hpp"
#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

MLA_INLINE bool has_fp16_mask(const Problem& p) {
  return p.bias.exists() && p.bias.code == Code::kFp16 && p.queries.listing == Listing::kNone;
}

// Whether the call has such a mask, and a softmax scale by which add_mask() can divide it.
inline bool can_add_mask(const Problem& p) { return has_fp16_mask(p) && p.scale_log2 > 0x1p-60F; }

// Adds a mask's value to a score, in the unit of scores. Where either is -infinity the result is
// too, whatever the other holds.
MLA_DEVICE float add_mask(const Problem& p, float score, uint16_t bits) {
  const float value = Fp16::decode(bits);
  return fminf(score, value) == -kInfinity
             ? -kInfinity
             : fmaf(value, kLog2e * fast_reciprocal(p.scale_log2), score);
}

// Whether every row of the mask can be read in aligned chunks from column `col`.
MLA_DEVICE bool is_mask_aligned(const Problem& p, int col) {
  const Tensor& rows = p.bias.values;
  const auto offsets = reinterpret_cast<uintptr_t>(rows.data) | rows.outer_stride |
                       rows.token_stride | rows.head_stride | col * int64_t{kValueBytes};
  return offsets % kChunkBytes == 0;
}

// What the values of a mask that were read so far have in common.
class MaskSummary {
 public:
  // Values that cannot be read count as mixed.
  MLA_DEVICE explicit MaskSummary(bool is_readable)
      : not_zero_(is_readable ? 0 : 1), not_hiding_(not_zero_) {}

  // Reads eight more, from an aligned address.
  MLA_DEVICE void read(const uint16_t* values) {
    Chunk pairs;
    load_global(pairs, reinterpret_cast<const char*>(values));
    MLA_UNROLL
    for (const uint32_t pair : pairs.at) {
      not_zero_ |= pair & 0x7fff7fffU;
      not_hiding_ |= pair ^ 0xfc00fc00U;
    }
  }

  MLA_DEVICE bool is_clear() const { return not_zero_ == 0; }
  MLA_DEVICE bool is_hidden() const { return not_hiding_ == 0; }
  MLA_DEVICE bool is_mixed() const { return !is_clear() && !is_hidden(); }

 private:
  uint32_t not_zero_;
  uint32_t not_hiding_;
};

}  // namespace mla::gpu
