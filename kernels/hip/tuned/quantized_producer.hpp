// The producer for quantized latent keys. Their codes are loaded into registers, and dequantized as
// they are stored to smem.
//
// A thread takes 16 codes of each 128 columns, and 8 of a row's last slice, which may be RoPE. It
// loads the aligned 16-byte chunk that holds them, so that the loads are the same for every format.
#pragma once

#include "kernels/gpu/dequantize.hpp"
#include "kernels/hip/tuned/plain_producer.hpp"

namespace mla::gpu::hip {

template <class T, int kThreads, int kStages>
class QuantizedProducer : public RegisterStages<ScaledTile, kStages> {
  using Lanes = Fetcher<kThreads>;

 public:
  using Widths = LatentWidths;
  using Stage = ScaledTile;
  using Address = KeyAddress<3>;
  static constexpr bool kIsQuantized = true;
  static constexpr bool kMayHaveResidues = true;
  static constexpr bool kLacksSign = false;
  static constexpr int kWidth = kAnyWidth;
  static constexpr int kSlices = kMaxDv / kResidueCols + 1;

  MLA_DEVICE QuantizedProducer(const Problem& p, const QuantizedTensor& keys,
                               Stage (&stages)[kStages], const LaunchTuning& tuning)
      : RegisterStages<Stage, kStages>(stages, tuning),
        scheme_(keys.scheme),
        last_col_(p.d_qk - kSliceCols),
        whole_sign_(WholeScale(keys).sign) {}

  MLA_DEVICE static Address absent() { return Address::of_zeros(); }

  MLA_DEVICE static Address locate(const Problem& p, const QuantizedTensor& keys, RowIndex at) {
    const RowParts row = keys.row(at);
    const int last_col = p.d_qk - kSliceCols;
    Address address{{row.latent, row.column(last_col, bits_of(keys.scheme.latent))}};
    address.at[Address::kThird] =
        keys.scheme.group_log2 == kWholeRowLog2 ? zero_row() : keys.scales.row(at);
    return address;
  }

  MLA_DEVICE void fetch(const Address* keys) {
    lanes_ = {unhoisted_thread_index()};
    MLA_UNROLL
    for (int i = 0; i < kSlices * Lanes::kPasses; ++i) {
      const int slice = i / Lanes::kPasses;
      const Address& key = keys[lanes_.row(i % Lanes::kPasses)];
      Waiting& waiting = waiting_[slice][i % Lanes::kPasses];
      const int col = first_col(slice);
      load_global(
          waiting.codes,
          slice == kLastSlice
              ? key.at[Address::kLast] + chunk_offset(col - last_col_, bits_of(scheme_.rope))
              : key.at[Address::kFirst] + chunk_offset(col, bits_of(scheme_.latent)));
      load_global(waiting.scales, key.at[Address::kThird] + (scale_offset(col) & ~3));
    }
  }

  MLA_DEVICE void store() {
    Stage& tile = this->replace();
    lanes_ = {unhoisted_thread_index()};
    MLA_UNROLL
    for (int pass = 0; pass < Lanes::kPasses; ++pass) {
      float factors[kSlices];
      find_factors(tile, pass, factors);
      with_code(scheme_.latent, scheme_.fnuz, [&](auto format) MLA_INLINE_LAMBDA {
        if constexpr (std::is_same_v<decltype(format), Minifloat>) {
          MLA_UNROLL
          for (int slice = 0; slice < kLastSlice; ++slice)
            store_main(tile, format, slice, pass, factors[slice]);
        }
      });
      with_code(scheme_.rope, scheme_.fnuz, [&](auto format) MLA_INLINE_LAMBDA {
        store_last(tile, format, pass, format.bits == 16 ? 1.0F : factors[kLastSlice]);
      });
    }
  }

 private:
  static constexpr int kLastSlice = kSlices - 1;
  static constexpr int kOwnCols = kResidueCols / kRowThreads;

  struct Waiting {
    Chunk codes;
    Vector<uint32_t, 1> scales;
  };

  MLA_DEVICE int own_col(int slice) const {
    return slice * kResidueCols + lanes_.place() * kOwnCols;
  }

  // Returns the first column that a thread loads of a slice. A thread whose own columns fall in the
  // last slice loads a neighbour's instead, and discards them.
  MLA_DEVICE int first_col(int slice) const {
    if (slice == kLastSlice) return last_col_ + lanes_.place() * kChunkValues;
    return slice == kLastSlice - 1 ? min(own_col(slice), last_col_ - kOwnCols) : own_col(slice);
  }

  MLA_DEVICE int scale_offset(int col) const {
    return (col >> scheme_.group_log2) * (bits_of(scheme_.scale) / 8);
  }

  // Gives, for each slice, the factor of its scale that is multiplied into the tile. Stores the
  // residues.
  MLA_DEVICE void find_factors(Stage& tile, int pass, float (&factors)[kSlices]) const {
    float residue = 1;  // the residue of the column group that this thread stores
    const auto for_each_scale = [&](auto decode) MLA_INLINE_LAMBDA {
      MLA_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        const uint32_t word = waiting_[slice][pass].scales.at[0];
        factors[slice] =
            decode(slice, word, word >> (scale_offset(first_col(slice)) & 3) * 8 & 0xffU);
      }
    };
    if (scheme_.group_log2 == kWholeRowLog2) {
      MLA_UNROLL
      for (float& factor : factors) factor = whole_sign_;
    } else if (scheme_.scale == Code::kFloat) {
      for_each_scale([&](int slice, uint32_t word, uint32_t /*byte*/) MLA_INLINE_LAMBDA {
        const FactoredScale scale(bit_cast<float>(word));
        if (slice == lanes_.place()) residue = scale.residue;
        return scale.power;
      });
    } else if (scheme_.scale == Code::kE8m0) {
      for_each_scale([](int, uint32_t, uint32_t byte)
                         MLA_INLINE_LAMBDA { return E8m0::decode(byte); });
    } else {
      for_each_scale([&](int, uint32_t, uint32_t byte)
                         MLA_INLINE_LAMBDA { return Minifloat::e4m3(scheme_.fnuz).decode(byte); });
    }
    if (lanes_.place() < kLastSlice) tile.residues.at[lanes_.place()][lanes_.row(pass)] = residue;
  }

  MLA_DEVICE void store_main(Stage& tile, Minifloat format, int slice, int pass,
                             float factor) const {
    if (slice == kLastSlice - 1 && own_col(slice) >= last_col_) return;
    keep_order();
    const Chunk& codes = waiting_[slice][pass].codes;
    MLA_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      // Half of a row's threads start with their second chunk, so that no two share a bank.
      const int col = own_col(slice) + (turn ^ lanes_.place() / (kRowThreads / 2)) * kChunkValues;
      store_smem(tile.rows.at[lanes_.row(pass)][col / kChunkValues],
                 dequantize<T>(format, codes_at(codes, col, format.bits), factor));
    }
  }

  template <class CodeFormat>
  MLA_DEVICE void store_last(Stage& tile, CodeFormat format, int pass, float factor) const {
    const int col = first_col(kLastSlice);
    const Chunk& codes = waiting_[kLastSlice][pass].codes;
    Chunk& place = tile.rows.at[lanes_.row(pass)][col / kChunkValues];
    if constexpr (std::is_base_of_v<T, CodeFormat>) {
      store_smem(place, codes);
    } else {
      store_smem(place, dequantize<T>(format, codes_at(codes, col, format.bits), factor));
    }
  }

  QuantScheme scheme_;
  int last_col_;
  float whole_sign_;
  Lanes lanes_;
  Waiting waiting_[kSlices][Lanes::kPasses] = {};
};

}  // namespace mla::gpu::hip
