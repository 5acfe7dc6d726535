// The commonest targets of a transform, whose GPU code knows their formats. That takes a fraction
// of the instructions and registers.
#pragma once

#include "kernels/ops/prepare/row.hpp"

namespace mla::gpu {

// Wider rows have a common target only in bf16.
inline constexpr int kMaxHeldWidth = 8 * kStepWidth;

enum class Common { kNone, kBf16, kE4m3Out, kFp8Of584, kFp8Of656, kFp8Of132 };

MLA_INLINE Common common_target(const Transform& t) {
  const QuantScheme& scheme = t.packing.scheme;
  if (!t.aligned || scheme.fnuz || t.packing.is_q8 || (!t.pool.exists() && t.code != Code::kBf16))
    return Common::kNone;
  if (scheme.latent == Code::kBf16) return Common::kBf16;
  if (t.width > kMaxHeldWidth) return Common::kNone;
  if (!t.slots.exists()) {
    const bool has_step_scales =
        scheme.scale == Code::kFloat && 1 << scheme.group_log2 == kStepWidth;
    return scheme.latent == Code::kE4m3 && has_step_scales ? Common::kE4m3Out : Common::kNone;
  }
  if (t.target.format == Format::kFp8Of584) return Common::kFp8Of584;
  if (t.target.format == Format::kFp8Of656) return Common::kFp8Of656;
  return t.target.format == Format::kFp8Of132 ? Common::kFp8Of132 : Common::kNone;
}

// Returns the formats of a transform that has a common target, and values in the format `code`.
MLA_DEVICE RowFormats common_formats(const Transform& t, Common target, Code code) {
  if (target == Common::kBf16) return {code, true, t.slots.exists(), packing_of(Format::kBf16)};
  if (target == Common::kE4m3Out)
    return {code, true, false, {packing_of(Format::kFp8Of132).scheme, kStepWidth}};
  return {code, true, true,
          packing_of(target == Common::kFp8Of584   ? Format::kFp8Of584
                     : target == Common::kFp8Of656 ? Format::kFp8Of656
                                                   : Format::kFp8Of132)};
}

// Calls `body` with the formats of a transform that has a common target, as constants.
template <class Body>
MLA_DEVICE void with_common_formats(const Transform& t, Code code, Body body) {
  const Common own = common_target(t);
  const auto run = [&](Common target) MLA_INLINE_LAMBDA {
    if (own == target) body(common_formats(t, target, code));
  };
  run(Common::kBf16);
  run(Common::kE4m3Out);
  run(Common::kFp8Of584);
  run(Common::kFp8Of656);
  run(Common::kFp8Of132);
}

}  // namespace mla::gpu
