// The producer for one cache format whose latent values are in the e4m3 that the GPU converts in
// hardware. Since the format is a constant, the mainloop has no branches or address arithmetic for
// it. quantized_producer.hpp serves every other quantized format.
//
// A thread loads eight values of each slice of a row into registers, and dequantizes them as it
// stores them to smem.
#pragma once

#include "kernels/gpu/dequantize.hpp"
#include "kernels/hip/tuned/plain_producer.hpp"

namespace mla::gpu::hip {

// The d_qk that the producer of a format serves.
constexpr int e4m3_width(Format format) { return packing_of(format).width(kMaxDqk); }

// Absent keys have these scales, since a scale of zero would count as a residue.
MLA_DEVICE_DATA const Quad kUnitScales = {1, 1, 1, 1};

template <class T, Format kFormat, int kThreads, int kStages>
class E4m3Producer : public RegisterStages<ScaledTile, kStages> {
  static constexpr Packing kPacking = packing_of(kFormat);
  using Lanes = Fetcher<kThreads>;

 public:
  using Widths = LatentWidths;
  using Stage = ScaledTile;
  using Address = KeyAddress<kPacking.is_block() ? 3 : 2>;
  static constexpr bool kIsQuantized = true;
  static constexpr bool kMayHaveResidues =
      kPacking.is_block() && kPacking.scheme.scale == Code::kFloat;
  static constexpr bool kLacksSign = !kPacking.is_block();
  static constexpr int kWidth = e4m3_width(kFormat);
  static constexpr int kSlices = kWidth / kSliceCols;

  MLA_DEVICE E4m3Producer(const Problem& /*p*/, const QuantizedTensor& /*keys*/,
                          Stage (&stages)[kStages], const LaunchTuning& tuning)
      : RegisterStages<Stage, kStages>(stages, tuning) {}

  MLA_DEVICE static Address absent() {
    Address address = Address::of_zeros();
    if constexpr (kMayHaveResidues)
      address.at[Address::kThird] = reinterpret_cast<const char*>(&kUnitScales);
    return address;
  }

  MLA_DEVICE static Address locate(const Problem& /*p*/, const QuantizedTensor& keys, RowIndex at) {
    const RowParts row = keys.row(at);
    Address address{{row.latent, row.column(kWidth - kSliceCols, 8)}};
    if constexpr (kPacking.is_block()) address.at[Address::kThird] = keys.scales.row(at);
    return address;
  }

  MLA_DEVICE void set_keys(const Address* keys) { key_ = keys[lanes_.row(0)]; }

  MLA_DEVICE void fetch(int slice) {
    const int own = lanes_.place();
    if (slice < kCodeSlices) {
      const char* start = slice < kSlices - 1 ? key_.at[Address::kFirst] + slice * kSliceCols
                                              : key_.at[Address::kLast];
      load_global(codes_[slice], start + own * kChunkValues);
    } else if constexpr (kPacking.is_block()) {
      load_global(rope_, key_.at[Address::kLast] + own * kChunkBytes);
      load_global(scales_, key_.at[Address::kThird]);
    }
  }

  MLA_DEVICE void store() {
    static_assert(!kPacking.is_block() || std::is_same_v<T, Bf16>,
                  "RoPE values are stored unchanged");
    Stage& tile = this->replace();
    Chunk* row = &tile.rows.at[lanes_.row(0)][lanes_.place()];
    wait_for_loads();
    keep_order();
    MLA_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      store_smem(row[slice * kRowThreads],
                 slice < kCodeSlices ? dequantize_e4m3_by_exponent<T>(codes_[slice], power(slice))
                                     : rope_);
    }
    if constexpr (kMayHaveResidues) {
      // The threads that have no group write to the row's padding, which saves a branch.
      *(lanes_.place() < kGroups
            ? &tile.residues.at[lanes_.place()][lanes_.row(0)]
            : reinterpret_cast<float*>(&tile.rows.at[lanes_.row(0)][kWidth / kChunkValues]) +
                  lanes_.place()) = own_residue();
    }
  }

 private:
  static_assert(Lanes::kPasses == 1, "a thread loads from one key");

  static constexpr int kCodeSlices = kPacking.is_block() ? kSlices - 1 : kSlices;
  static constexpr int kGroups = kMaxDv / kResidueCols;
  static constexpr uint32_t kExponent = 0x7f800000;

  // Returns a float's bits whose exponent is that of a slice's scale. The other bits mean nothing.
  MLA_DEVICE uint32_t power(int slice) const {
    const int group = slice * kSliceCols >> kPacking.scheme.group_log2;
    if constexpr (!kPacking.is_block()) return bit_cast<uint32_t>(1.0F);
    if constexpr (kMayHaveResidues) return scales_.at[group];
    const uint32_t word = scales_.at[group / 4];
    return group % 4 == 3 ? word >> 1 : word << (23 - group % 4 * 8);
  }

  // Returns what power() leaves out of the scale of the group that this thread stores it for.
  MLA_DEVICE float own_residue() const {
    // Select between values, since indexing would move the scales to scratch memory.
    const auto choose = [&](int bit, uint32_t a, uint32_t b) {
      return (lanes_.place() & bit) != 0 ? b : a;
    };
    const uint32_t bits =
        choose(2, choose(1, scales_.at[0], scales_.at[1]), choose(1, scales_.at[2], scales_.at[3]));
    return (bits & kExponent) == 0
               ? 0
               : bit_cast<float>((bits & ~kExponent) | bit_cast<uint32_t>(1.0F));
  }

  Lanes lanes_;
  Address key_;
  Vector<uint32_t, 2> codes_[kSlices];
  Chunk rope_;
  Vector<uint32_t, kMayHaveResidues ? kGroups : 2> scales_;
};

}  // namespace mla::gpu::hip
