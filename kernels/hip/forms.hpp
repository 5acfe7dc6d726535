// The forms (compiled variants) of the portable attention kernel: which ones a target has, and
// which serves a call.
#pragma once

#include <array>

#include "kernels/hip/general/attention.hpp"
#include "kernels/hip/tuned/attention.hpp"
#include "kernels/hip/tuned/e4m3_producer.hpp"
#include "kernels/hip/tuned/shared_p.hpp"

namespace mla::gpu::hip {

enum class Keys : int32_t {
  kLatent,     // a 16-bit cache of 576/512 or 512/512
  kQuantized,  // a quantized cache of those widths
  // Each of these three is one format, in the encoding that the target converts in hardware.
  kE4m3,
  kFp8Of656,
  kFp8Of584,
  kExpanded,  // no cache, 192/128 or 128/128
  kAny16Bit,
  kAny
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

  constexpr bool exists_on(Target target) const {
    switch (keys) {
      case Keys::kLatent:
        return rows <= target.max_rows;
      case Keys::kQuantized:
        return rows <= target.max_dequantized_rows;
      case Keys::kE4m3:
      case Keys::kFp8Of656:
      case Keys::kFp8Of584:
        return target.fp8 != Fp8::kNone;
      case Keys::kExpanded:
        return true;
      default:
        return rows == min(target.max_dequantized_rows, 32);
    }
  }

  // The forms of the block formats take only bf16 queries, as those formats' RoPE values are.
  constexpr bool takes_fp16() const { return !packing_of(format_of(keys)).is_block(); }

  // The block size is the same on all AMD GPUs, since one build's host code launches them all.
  constexpr int threads() const { return MLA_GPU_CUDA && rows == kMmaSize ? 128 : 256; }

  // Whether the waves share P through smem: see tuned/shared_p.hpp. With 32 rows, half of the waves
  // would be producers only, which needs asynchronous copies.
  constexpr bool shares_p() const {
    return rows == 64 || (MLA_GPU_CUDA && rows == 32 && keys == Keys::kLatent);
  }

  // The blocks that an SM or CU should hold, if it has the smem. A second block hides the first
  // one's stalls and softmax, but must fit the registers that are left.
  constexpr int blocks_on(Target target) const {
    if (MLA_GPU_CUDA) return rows == kMmaSize ? 2 : 1;
    if (keys == Keys::kExpanded) return target.max_rows >= 64 ? 2 : 1;
    const bool is_small = rows == 16 || (rows == 32 && keys == Keys::kLatent);
    return target.smem_bytes >= 128 * 1024 && is_small ? 2 : 1;
  }
};

inline constexpr std::array kForms{
    Form{Keys::kLatent, 16},    Form{Keys::kLatent, 32},    Form{Keys::kLatent, 64},
    Form{Keys::kQuantized, 16}, Form{Keys::kQuantized, 32}, Form{Keys::kQuantized, 64},
    Form{Keys::kE4m3, 64},      Form{Keys::kFp8Of656, 64},  Form{Keys::kFp8Of584, 64},
    Form{Keys::kExpanded, 128}, Form{Keys::kAny16Bit, 16},  Form{Keys::kAny16Bit, 32},
    Form{Keys::kAny, 16},       Form{Keys::kAny, 32}};

// The types and constants of a form on the target being compiled for.
template <class T, Keys kKeys, int kRows>
struct Compiled {
  static constexpr Form kForm{kKeys, kRows};
  static constexpr bool kTakesType = std::is_same_v<T, Bf16> || kForm.takes_fp16();
  static constexpr bool kExists = kTakesType && kForm.exists_on(kTarget);
  static constexpr int kThreads = kForm.threads();
  static constexpr int kBlocks = kForm.blocks_on(kTarget);
  static constexpr bool kSharesP = kForm.shares_p();
  // The smem stages of a producer that loads through registers.
  static constexpr int kStages = !kSharesP && kTarget.smem_bytes / kBlocks >= 128 * 1024 ? 2 : 1;

  using Shape =
      std::conditional_t<kSharesP, SharedPShape<kRows, kThreads>, BlockShape<kRows, kThreads>>;
  // The threads that load keys: those of the waves that do not compute Q K^T, or all if every wave
  // does.
  static constexpr int kFetchers = kThreads - Shape::kQkWaves % Shape::kWaves * kWaveLanes;
  using Producer = std::conditional_t<
      kKeys == Keys::kQuantized, QuantizedProducer<T, kThreads, kStages>,
      std::conditional_t<
          is_16_bit(format_of(kKeys)),
          PlainProducer<T,
                        std::conditional_t<kKeys == Keys::kExpanded, ExpandedWidths, LatentWidths>,
                        kFetchers, kStages>,
          E4m3Producer<T, format_of(kKeys), kThreads, kStages>>>;
  using Accumulator =
      std::conditional_t<kSharesP, SharedPAccumulator<T, Shape, Producer::kMayHaveResidues>,
                         GroupAccumulator<T, Shape, Producer::Widths::kMainCols>>;
  using Attention = std::conditional_t<kKeys == Keys::kAny16Bit || kKeys == Keys::kAny,
                                       GeneralAttention<T, Shape, kKeys == Keys::kAny>,
                                       TunedAttention<T, Shape, Producer, Accumulator>>;
};

// Returns the kind of form that serves a call. form_for() then chooses its rows.
inline Keys keys_of(const Problem& p) {
  const Keys general = p.is_all_16_bit() ? Keys::kAny16Bit : Keys::kAny;
  if (!has_whole_slices(p) || p.bias.exists() || p.queries.listing == Listing::kBlocks)
    return general;
  if (p.is_all_16_bit() && has_widths<ExpandedWidths>(p)) return Keys::kExpanded;
  if (!has_widths<LatentWidths>(p)) return general;
  if (p.is_all_16_bit()) return Keys::kLatent;
  const auto is_block = [&](int source) {
    return packing_of(p.sources[source].rows.format).is_block();
  };
  const bool is_quantized =
      p.source_count == 1 ? !is_16_bit(p.sources[0].rows.format) : is_block(0) && is_block(1);
  return is_quantized ? Keys::kQuantized : general;
}

// Whether a form that is compiled for one quantized format can serve a call.
inline bool has_format_of(const Form& form, const Problem& p, Target target) {
  const Format format = format_of(form.keys);
  const auto matches = [&](const QuantizedTensor& keys) {
    return keys.format == format && target.fp8 == (keys.scheme.fnuz ? Fp8::kFnuz : Fp8::kOcp);
  };
  return matches(p.sources[0].rows) && matches(p.sources[p.source_count - 1].rows) &&
         p.d_qk == e4m3_width(format) && (p.format == Format::kBf16 || form.takes_fp16());
}

inline Form form_for(const Problem& p, Target target) {
  const Keys keys = keys_of(p);
  const int rows = p.deciding_rows(p.max_rows());
  for (const Form& form : kForms) {
    if (keys == Keys::kQuantized && rows > 32 && has_format_of(form, p, target)) return form;
  }
  Form chosen{};
  for (const Form& form : kForms) {
    if (form.keys == keys && form.exists_on(target) && chosen.rows < max(rows, 1)) chosen = form;
  }
  return chosen;
}

}  // namespace mla::gpu::hip
