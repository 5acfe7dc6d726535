// The forms (compiled variants) of the portable attention kernel: which ones a target has, and
// which serves a call.
#pragma once

#include <array>

#include "kernels/hip/general/attention.hpp"
#include "kernels/hip/tuned/attention.hpp"
#include "kernels/hip/tuned/e4m3_producer.hpp"
#include "kernels/hip/tuned/quantized_producer.hpp"
#include "kernels/hip/tuned/shared_p.hpp"

namespace mla::gpu::hip {

enum class Keys : int32_t {
  kLatent,     // a 16-bit cache of 576/512 or 512/512
  kQuantized,  // a quantized cache of those widths
  // Each of these three is one format, in the target's own encoding: see Fp8.
  kE4m3,
  kFp8Of656,
  kFp8Of584,
  kExpanded,  // no cache, 192/128 or 128/128
  kAny16Bit,
  kAny,
  // kLatent and kExpanded, with an fp16 bias.
  kMaskedLatent,
  kMaskedExpanded,
  kWide  // a 16-bit cache of 1088/1024 or 1024/1024
};

// Returns the one cache format of a kind of keys, or bf16 if it has several.
constexpr Format format_of(Keys keys) {
  if (keys == Keys::kE4m3) return Format::kE4m3;
  if (keys == Keys::kFp8Of656) return Format::kFp8Of656;
  return keys == Keys::kFp8Of584 ? Format::kFp8Of584 : Format::kBf16;
}

struct Form {
  Keys keys;
  int rows;

  bool operator==(const Form&) const = default;

  constexpr bool is_masked() const {
    return keys == Keys::kMaskedLatent || keys == Keys::kMaskedExpanded;
  }
  constexpr bool is_expanded() const {
    return keys == Keys::kExpanded || keys == Keys::kMaskedExpanded;
  }
  constexpr bool has_one_format() const { return !is_16_bit(format_of(keys)); }

  // Whether some waves compute only Q K^T, and the others only load keys and compute P V.
  constexpr bool is_specialized() const {
    return MLA_NVIDIA_SCHEDULE && rows == 32 && (keys == Keys::kLatent || has_one_format());
  }

  // Whether only NVIDIA GPUs have the form, and of those only the ones with over 99 KiB of smem.
  constexpr bool needs_large_smem() const {
    return rows > 128 || (rows == 32 && has_one_format()) || keys == Keys::kWide;
  }

  constexpr bool exists_on(Target target) const {
    if (needs_large_smem()) return MLA_NVIDIA_SCHEDULE;
    if (has_one_format()) return target.fp8 != Fp8::kNone;
    switch (keys) {
      case Keys::kLatent:
        return rows <= target.max_rows;
      case Keys::kQuantized:
        return rows <= target.max_dequantized_rows;
      case Keys::kMaskedLatent:
        return rows == kMmaSize || rows == target.max_rows;
      case Keys::kExpanded:
      case Keys::kMaskedExpanded:
        return true;
      default:
        return rows == min(target.max_dequantized_rows, 32);
    }
  }

  // The forms of the block formats take only bf16 queries, as those formats' RoPE values are.
  constexpr bool takes_fp16() const { return !packing_of(format_of(keys)).is_block(); }

  // The block size is the same on all AMD GPUs, since one build's host code launches them all.
  constexpr int threads() const {
    if (is_specialized()) return 384;
    return MLA_NVIDIA_SCHEDULE && rows == kMmaSize ? 128 : 256;
  }

  // Whether the waves share P through smem: see tuned/shared_p.hpp.
  constexpr bool shares_p() const { return rows == 64 || is_specialized(); }

  // The blocks that an SM or CU should hold, if it has the smem. A second block hides the first
  // one's stalls and softmax, but must fit the registers that are left.
  constexpr int blocks_on(Target target) const {
    if (MLA_NVIDIA_SCHEDULE) return rows == kMmaSize ? 2 : 1;
    if (is_masked()) return 1;
    if (keys == Keys::kExpanded) return target.max_rows >= 64 ? 2 : 1;
    const bool is_small = rows == 16 || (rows == 32 && keys == Keys::kLatent);
    return target.smem_bytes >= 128 * 1024 && is_small ? 2 : 1;
  }

  constexpr bool copies_asynchronously() const {
    return MLA_NVIDIA_SCHEDULE && keys != Keys::kQuantized && (shares_p() || !has_one_format());
  }

  // The most KV tiles that smem holds.
  constexpr int stages_on(Target target) const {
    if (!copies_asynchronously())
      return !shares_p() && target.smem_bytes / blocks_on(target) >= 128 * 1024 ? 2 : 1;
    // One is in use, one is being dequantized or two copied, and one is for the waves that lag.
    return 1 + (has_one_format() ? 1 : 2) + (is_specialized() ? 0 : 1);
  }
};

inline constexpr int kWideRows = 32;

// The forms of each kind of keys, by their rows.
inline constexpr auto kForms = std::to_array<Form>({
    // clang-format off
    {Keys::kLatent, 16},          {Keys::kLatent, 32},          {Keys::kLatent, 64},
    {Keys::kQuantized, 16},       {Keys::kQuantized, 32},       {Keys::kQuantized, 64},
    {Keys::kE4m3, 16},            {Keys::kE4m3, 32},            {Keys::kE4m3, 64},
    {Keys::kFp8Of656, 16},        {Keys::kFp8Of656, 32},        {Keys::kFp8Of656, 64},
    {Keys::kFp8Of584, 16},        {Keys::kFp8Of584, 32},        {Keys::kFp8Of584, 64},
    {Keys::kMaskedLatent, 16},    {Keys::kMaskedLatent, 32},    {Keys::kMaskedLatent, 64},
    {Keys::kExpanded, 128},       {Keys::kExpanded, 256},
    {Keys::kMaskedExpanded, 128}, {Keys::kMaskedExpanded, 256},
    {Keys::kAny16Bit, 16},        {Keys::kAny16Bit, 32},
    {Keys::kAny, 16},             {Keys::kAny, 32},
    {Keys::kWide, kWideRows},
    // clang-format on
});

// The types and constants of a form on the target being compiled for.
template <class T, Keys kKeys, int kRows>
struct Compiled {
  static constexpr Form kForm{kKeys, kRows};
  static constexpr bool kTakesType = std::is_same_v<T, Bf16> || kForm.takes_fp16();
  static constexpr bool kExists = kTakesType && kForm.exists_on(kTarget);
  static constexpr int kThreads = kForm.threads();
  static constexpr int kBlocks = kForm.blocks_on(kTarget);
  static constexpr bool kSharesP = kForm.shares_p();
  static constexpr int kStages = kForm.stages_on(kTarget);

  using Shape =
      std::conditional_t<kSharesP, SharedPShape<kRows, kThreads>, BlockShape<kRows, kThreads>>;
  static constexpr int kFetchers = Shape::kPvWaves * kWaveLanes;
#if MLA_NVIDIA_SCHEDULE
  using OneFormatProducer = std::conditional_t<
      kSharesP,
      CopyingE4m3Producer<T, format_of(kKeys), kFetchers, kStages, kForm.is_specialized()>,
      E4m3Producer<T, format_of(kKeys), kFetchers, kStages>>;
#else
  using OneFormatProducer = E4m3Producer<T, format_of(kKeys), kFetchers, kStages>;
#endif
  using Widths =
      std::conditional_t<kForm.is_expanded(), ExpandedWidths,
                         std::conditional_t<kKeys == Keys::kWide, WideWidths, LatentWidths>>;
  using Producer =
      std::conditional_t<kKeys == Keys::kQuantized, QuantizedProducer<T, kFetchers, kStages>,
                         std::conditional_t<kForm.has_one_format(), OneFormatProducer,
                                            PlainProducer<Widths, kFetchers, kStages>>>;
  using Accumulator =
      std::conditional_t<kSharesP, SharedPAccumulator<T, Shape, Producer::kMayHaveResidues>,
                         GroupAccumulator<T, Shape, Widths::kMainCols>>;
  using Attention =
      std::conditional_t<kKeys == Keys::kAny16Bit || kKeys == Keys::kAny,
                         GeneralAttention<T, Shape, kKeys == Keys::kAny>,
                         TunedAttention<T, Shape, Producer, Accumulator, kForm.is_masked()>>;
};

// Whether the one form for wide keys can serve a call.
inline bool suits_wide_form(const Problem& p) {
  return p.is_all_16_bit() && has_widths<WideWidths>(p) && has_whole_slices(p) &&
         !p.bias.exists() && p.softcap_log2 == 0 && p.queries.listing != Listing::kBlocks;
}

// Returns the kind of form that serves a call. form_for() then chooses its rows.
inline Keys keys_of(const Problem& p) {
  if (p.is_wide()) return Keys::kWide;
  const Keys general = p.is_all_16_bit() ? Keys::kAny16Bit : Keys::kAny;
  const bool takes_bias = can_add_mask(p) && p.is_all_16_bit();
  const bool has_352_layout =
      p.sources[0].rows.scheme.has_352_layout || p.sources[1].rows.scheme.has_352_layout;
  if (!has_whole_slices(p) || has_352_layout || (p.bias.exists() && !takes_bias) ||
      p.softcap_log2 > 0 || p.queries.listing == Listing::kBlocks)
    return general;
  if (p.is_all_16_bit() && has_widths<ExpandedWidths>(p))
    return takes_bias ? Keys::kMaskedExpanded : Keys::kExpanded;
  if (!has_widths<LatentWidths>(p)) return general;
  if (p.is_all_16_bit()) return takes_bias ? Keys::kMaskedLatent : Keys::kLatent;
  const auto is_block = [&](int source) {
    return packing_of(p.sources[source].rows.format).is_block();
  };
  const bool is_quantized =
      p.source_count == 1 ? !is_16_bit(p.sources[0].rows.format) : is_block(0) && is_block(1);
  return is_quantized ? Keys::kQuantized : general;
}

// Whether the forms that are compiled for one quantized format can serve a call.
inline bool has_format_of(Keys keys, const Problem& p, Target target) {
  const Format format = format_of(keys);
  const auto is_own = [&](const QuantizedTensor& rows) {
    return target.fp8 == (rows.scheme.fnuz ? Fp8::kFnuz : Fp8::kOcp);
  };
  const auto matches = [&](const QuantizedTensor& rows) {
    return rows.format == format && is_own(rows);
  };
  return matches(p.sources[0].rows) && matches(p.sources[p.source_count - 1].rows) &&
         (is_16_bit(p.q.format) || is_own(p.q)) && p.d_qk == e4m3_width(format) &&
         (p.format == Format::kBf16 || Form{keys, 0}.takes_fp16());
}

// Returns the smallest form of a kind that has room for `rows`, or else the largest. Only forms
// that are `usable` count.
template <class Usable>
Form form_of(Keys keys, int rows, Usable usable) {
  Form chosen{};
  for (const Form& form : kForms) {
    if (form.keys == keys && chosen.rows < max(rows, 1) && usable(form)) chosen = form;
  }
  return chosen;
}

template <class Usable>
Form form_for(const Problem& p, Target target, Usable usable) {
  const Keys keys = keys_of(p);
  const int rows = p.deciding_rows(Form{keys, 0}.is_expanded() ? p.typical_rows() : p.max_rows());
  const Form any_format = form_of(keys, rows, usable);
  for (const Keys one_format : {Keys::kE4m3, Keys::kFp8Of656, Keys::kFp8Of584}) {
    if (keys != Keys::kQuantized || !has_format_of(one_format, p, target)) continue;
    // On AMD GPUs, a form for one format is not worth half of its rows being empty.
    const Form form = form_of(one_format, rows, usable);
    if (MLA_NVIDIA_SCHEDULE || form.rows < 2 * max(rows, kMmaSize)) return form;
  }
  return any_format;
}

}  // namespace mla::gpu::hip
