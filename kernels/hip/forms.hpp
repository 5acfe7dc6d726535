// The forms (compiled variants) of the portable attention kernel: which ones a target has, and
// which serves a call.
#pragma once

#include <array>

#include "kernels/hip/general/attention.hpp"
#include "kernels/hip/tuned/attention.hpp"
#include "kernels/hip/tuned/shared_p.hpp"

namespace mla::gpu::hip {

enum class Keys : int32_t {
  kLatent,     // a 16-bit cache of 576/512 or 512/512
  kQuantized,  // a quantized cache of those widths
  kFp8,        // e4m3 queries and cache, in the encoding that the target multiplies
  kExpanded,   // no cache, 192/128 or 128/128
  kAny16Bit,
  kAny
};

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
      case Keys::kFp8:
        return target.fp8 != Fp8::kNone;
      case Keys::kExpanded:
        return true;
      default:
        return rows == min(target.max_dequantized_rows, 32);
    }
  }

  // The block size is the same on all AMD GPUs, since one build's host code launches them all.
  constexpr int threads() const { return MLA_GPU_CUDA && rows == kMmaSize ? 128 : 256; }

  // Whether the waves share P through smem: see tuned/shared_p.hpp. The FP8 form has no smem left
  // for P. With 32 rows, half of the waves would be producers only, which needs asynchronous
  // copies.
  constexpr bool shares_p() const {
    return rows == 64 ? keys != Keys::kFp8 : MLA_GPU_CUDA && rows == 32 && keys == Keys::kLatent;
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
    Form{Keys::kFp8, 64},       Form{Keys::kExpanded, 128}, Form{Keys::kAny16Bit, 16},
    Form{Keys::kAny16Bit, 32},  Form{Keys::kAny, 16},       Form{Keys::kAny, 32}};

// The types and constants of a form on the target being compiled for.
template <class T, Keys kKeys, int kRows>
struct Compiled {
  static constexpr Form kForm{kKeys, kRows};
  static constexpr bool kExists = kForm.exists_on(kTarget);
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
      kKeys == Keys::kQuantized || kKeys == Keys::kFp8,
      QuantizedProducer<T, std::conditional_t<kKeys == Keys::kFp8, E4m3, T>, kThreads, kStages>,
      PlainProducer<T, std::conditional_t<kKeys == Keys::kExpanded, ExpandedWidths, LatentWidths>,
                    kFetchers, kStages>>;
  using Accumulator =
      std::conditional_t<kSharesP, SharedPAccumulator<T, Shape, kKeys == Keys::kQuantized>,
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

inline bool has_fp8_product(const Problem& p, Target target) {
  const auto is_native = [&](const QuantizedTensor& tensor) {
    return tensor.format == Format::kE4m3 &&
           target.fp8 == (tensor.scheme.fnuz ? Fp8::kFnuz : Fp8::kOcp);
  };
  return p.allows_fp8_products && is_native(p.q) && is_native(p.sources[0].rows);
}

inline Form form_for(const Problem& p, Target target) {
  const Keys keys = keys_of(p);
  const int rows = p.deciding_rows(p.max_rows());
  if (keys == Keys::kQuantized && rows > 32 && has_fp8_product(p, target)) return {Keys::kFp8, 64};
  Form chosen{};
  for (const Form& form : kForms) {
    if (form.keys == keys && form.exists_on(target) && chosen.rows < max(rows, 1)) chosen = form;
  }
  return chosen;
}

}  // namespace mla::gpu::hip
