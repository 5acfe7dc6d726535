// The producers for one cache format whose latent values are in the target's own e4m3. Since the
// format is a constant, the mainloop has no branches or address arithmetic for it.
// quantized_producer.hpp serves every other quantized format.
//
// A thread takes eight values of each slice of a row, and dequantizes them as it stores them to the
// tile. Until then the codes wait in its registers or, where a form has none to spare, in smem.
#pragma once

#include "kernels/gpu/dequantize.hpp"
#include "kernels/hip/tuned/plain_producer.hpp"

namespace mla::gpu::hip {

// The d_qk that the producer of a format serves.
constexpr int e4m3_width(Format format) { return packing_of(format).width(kMaxDqk); }

// An absent key in FP8_656. Its scales are 1, since a scale of zero would count as a residue.
struct Fp8Of656Row {
  Chunk codes[kMaxDv / kChunkBytes];
  Quad scales;
  Chunk rope[kRowThreads];
};
MLA_DEVICE_DATA const Fp8Of656Row kAbsentFp8Of656Row = {{}, {1, 1, 1, 1}, {}};

// What both producers know of a format.
template <class T, Format kFormat>
class E4m3Keys {
  static constexpr Packing kPacking = packing_of(kFormat);

 public:
  static constexpr bool kIsBlock = kPacking.is_block();
  using Widths = LatentWidths;
  using Stage = ScaledTile;
  static constexpr bool kIsQuantized = true;
  static constexpr bool kMayHaveResidues = kIsBlock && kPacking.scheme.scale == Code::kFloat;
  // The second part is a row's last slice, or in a block format its scales if those lie apart.
  using Address = KeyAddress<kIsBlock && kPacking.trailing_bytes == 0 ? 1 : 2>;
  static constexpr bool kLacksSign = !kIsBlock;
  static constexpr int kWidth = e4m3_width(kFormat);
  static constexpr int kSlices = kWidth / kSliceCols;

  MLA_DEVICE static Address absent() {
    if constexpr (kFormat == Format::kFp8Of656)
      return {{reinterpret_cast<const char*>(&kAbsentFp8Of656Row)}};
    return Address::of_zeros();
  }

  MLA_DEVICE static Address locate(const Problem& /*p*/, const QuantizedTensor& keys, RowIndex at) {
    const RowParts row = keys.row(at);
    Address address{{row.latent}};
    if constexpr (!kIsBlock) address.at[Address::kLast] = row.column(kWidth - kSliceCols, 8);
    if constexpr (kPacking.trailing_bytes != 0) address.at[Address::kLast] = keys.scales.row(at);
    return address;
  }

 protected:
  MLA_DEVICE static const char* last_slice_of(const Address& key) {
    if constexpr (kIsBlock)
      return key.at[Address::kFirst] + kPacking.rope_offset;
    else
      return key.at[Address::kLast];
  }

  MLA_DEVICE static const char* scales_of(const Address& key) {
    if constexpr (kPacking.trailing_bytes != 0)
      return key.at[Address::kLast];
    else
      return key.at[Address::kFirst] + kPacking.scale_offset;
  }

  static constexpr int kCodeSlices = kIsBlock ? kSlices - 1 : kSlices;
  static constexpr int kGroups = kMayHaveResidues ? kMaxDv / kResidueCols : 2;  // the scales' words
  using Codes = Vector<uint32_t, 2>;
  using Scales = Vector<uint32_t, kGroups>;

  // Dequantizes a thread's share of a key into row `row` of a tile. The thread has place `place`
  // among the row's threads, and `codes` gives its codes of a slice. Returns the residue that the
  // thread stored.
  template <class CodesOf>
  MLA_DEVICE static float store_key(Stage& tile, int row, int place, CodesOf codes,
                                    const Chunk& rope, const Scales& scales) {
    static_assert(!kIsBlock || std::is_same_v<T, Bf16>, "RoPE values are stored unchanged");
    Chunk* chunks = &tile.rows.at[row][place];
    MLA_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      store_smem(chunks[slice * kRowThreads],
                 slice < kCodeSlices
                     ? dequantize_e4m3_by_exponent<T, kIsBlock>(codes(slice), power(scales, slice))
                     : rope);
    }
    const float own = kMayHaveResidues ? residue(scales, place) : 1;
    if constexpr (kMayHaveResidues) {
      // The threads that have no group write to the row's padding, which saves a branch.
      *(place < kGroups ? &tile.residues.at[place][row]
                        : reinterpret_cast<float*>(&tile.rows.at[row][kWidth / kChunkValues]) +
                              (MLA_GPU_CUDA ? place - kGroups : place)) = own;
    }
    return own;
  }

 private:
  static constexpr uint32_t kExponent = 0x7f800000;

  // Returns a float's bits whose exponent is that of a slice's scale. The other bits mean nothing.
  MLA_DEVICE static uint32_t power(const Scales& scales, int slice) {
    const int group = slice * kSliceCols >> kPacking.scheme.group_log2;
    if constexpr (!kIsBlock) return bit_cast<uint32_t>(1.0F);
    if constexpr (kMayHaveResidues) return scales.at[group];
    const uint32_t word = scales.at[group / 4];
    return group % 4 == 3 ? word >> 1 : word << (23 - group % 4 * 8);
  }

  // Returns what power() leaves out of the scale of a group.
  MLA_DEVICE static float residue(const Scales& scales, int group) {
    const uint32_t bits =
        choose((group & 2) != 0, choose((group & 1) != 0, scales.at[0], scales.at[1]),
               choose((group & 1) != 0, scales.at[kGroups - 2], scales.at[kGroups - 1]));
    return (bits & kExponent) == 0
               ? 0
               : bit_cast<float>((bits & ~kExponent) | bit_cast<uint32_t>(1.0F));
  }
};

// The producer whose codes wait in registers.
template <class T, Format kFormat, int kThreads, int kStages>
class E4m3Producer : public RegisterStages<ScaledTile, kStages>, public E4m3Keys<T, kFormat> {
  using Keys = E4m3Keys<T, kFormat>;
  using Lanes = Fetcher<kThreads>;

 public:
  using typename Keys::Address;

  MLA_DEVICE E4m3Producer(const Problem& /*p*/, const QuantizedTensor& /*keys*/,
                          ScaledTile (&stages)[kStages], const LaunchTuning& tuning)
      : RegisterStages<ScaledTile, kStages>(stages, tuning) {}

  MLA_DEVICE void fetch(const Address* keys) {
    const int own = lanes_.place();
    MLA_UNROLL
    for (int pass = 0; pass < Lanes::kPasses; ++pass) {
      const Address key = keys[lanes_.row(pass)];
      Waiting& waiting = waiting_[pass];
      MLA_UNROLL
      for (int slice = 0; slice < Keys::kCodeSlices; ++slice) {
        const char* start = slice < Keys::kSlices - 1 ? key.at[Address::kFirst] + slice * kSliceCols
                                                      : Keys::last_slice_of(key);
        load_global(waiting.codes[slice], start + own * kChunkValues);
      }
      if constexpr (Keys::kIsBlock) {
        load_global(waiting.rope, Keys::last_slice_of(key) + own * kChunkBytes);
        load_global(waiting.scales, Keys::scales_of(key));
      }
    }
  }

  MLA_DEVICE void store() {
    ScaledTile& tile = this->replace();
    wait_for_loads();
    keep_order();
    MLA_UNROLL
    for (int pass = 0; pass < Lanes::kPasses; ++pass) {
      const Waiting& waiting = waiting_[pass];
      Keys::store_key(
          tile, lanes_.row(pass), lanes_.place(),
          [&](int slice) MLA_INLINE_LAMBDA { return waiting.codes[slice]; }, waiting.rope,
          waiting.scales);
    }
  }

 private:
  struct Waiting {
    typename Keys::Codes codes[Keys::kSlices];
    Chunk rope;
    typename Keys::Scales scales;
  };

  Lanes lanes_;
  Waiting waiting_[Lanes::kPasses];
};

#if MLA_NVIDIA_SCHEDULE
// The producer whose codes cp.async copies to smem, where one or two tiles of them wait. A row is
// copied and dequantized by threads of one wave, so its codes need no block barrier.
template <class T, Format kFormat, int kThreads, int kStages, bool kIsSpecialized>
class CopyingE4m3Producer : public StageRing<ScaledTile, kIsSpecialized ? 2 : 1, kStages>,
                            public E4m3Keys<T, kFormat> {
  using Ring = StageRing<ScaledTile, kIsSpecialized ? 2 : 1, kStages>;
  using Keys = E4m3Keys<T, kFormat>;
  using Lanes = Fetcher<kThreads>;
  // Specialized waves soon come back for the next tile, so its copy must start earlier.
  static constexpr int kTilesAhead = kIsSpecialized ? 2 : 1;

  // A copied row is its codes, its 16-bit RoPE values and its scales. It takes an odd number of
  // half cache lines, so that two adjacent rows share no bank.
  static constexpr int kHalfLine = kRowThreads / 2;
  static constexpr int kRopeChunk = Keys::kCodeSlices * kHalfLine;
  static constexpr int kScalesChunk = kRopeChunk + kRowThreads;
  static constexpr int kRowChunks =
      (ceil_div(Keys::kIsBlock ? kScalesChunk + 1 : kRopeChunk, kHalfLine) | 1) * kHalfLine;

 public:
  using typename Keys::Address;

  struct Stages {
    Chunk copies[kTilesAhead][kTileRows][kRowChunks];
    typename Ring::Stages tiles;
  };

  MLA_DEVICE CopyingE4m3Producer(const Problem& /*p*/, const QuantizedTensor& /*keys*/,
                                 Stages& stages, const LaunchTuning& tuning)
      : Ring(stages.tiles, tuning), stages_(stages) {}

  MLA_DEVICE static int tiles_ahead() { return kTilesAhead; }

  // As sync_among(), and returns whether any of the threads has stored a residue other than 1.
  template <int kCount>
  MLA_DEVICE bool sync_on_residues(int index) const {
    // The vote lets the compiler keep what depends on the result in uniform registers.
    return any_lane(any_thread<kCount>(index + 1, has_residues_));
  }

  // Starts copying a tile's keys.
  MLA_DEVICE void fetch(const Address* keys) {
    const Lanes lanes{unhoisted_thread_index() % kThreads};
    static_assert(Lanes::kPasses == 1, "a thread loads from one key");
    const Address key = keys[lanes.row(0)];
    Chunk* row = stages_.copies[fetched_++ % kTilesAhead][lanes.row(0)];
    const bool present = key.at[Address::kFirst] != Keys::absent().at[Address::kFirst];
    const auto copy = [&](int first, const char* from, int chunks) MLA_INLINE_LAMBDA {
      if (chunks >= kRowThreads || lanes.place() < chunks)
        cp_async_chunk(smem_address(&row[first + lanes.place()]),
                       from + lanes.place() * kChunkBytes, present);
    };
    // A row's last slice is its RoPE values, or codes that may be in a buffer of their own.
    constexpr int kLastChunk = (Keys::kSlices - 1) * kHalfLine;
    MLA_UNROLL
    for (int first = 0; first < kLastChunk; first += kRowThreads)
      copy(first, key.at[Address::kFirst] + first * kChunkBytes, kLastChunk - first);
    copy(kLastChunk, Keys::last_slice_of(key), Keys::kIsBlock ? kRowThreads : kHalfLine);
    if constexpr (Keys::kIsBlock) {
      if (lanes.place() == 0) {
        cp_async_bytes<sizeof(typename Keys::Scales)>(smem_address(&row[kScalesChunk]),
                                                      Keys::scales_of(key));
      }
    }
    cp_async_commit();
  }

  // Waits for the oldest copied tile, and dequantizes it. A fetch() must follow.
  MLA_DEVICE void store() {
    const Lanes lanes{unhoisted_thread_index() % kThreads};
    const Chunk* row = stages_.copies[fetched_ % kTilesAhead][lanes.row(0)];
    cp_async_wait<kTilesAhead - 1>();
    __syncwarp();
    Chunk rope{};
    typename Keys::Scales scales{};
    if constexpr (Keys::kIsBlock) {
      rope = row[kRopeChunk + lanes.place()];
      scales = reinterpret_cast<const typename Keys::Scales&>(row[kScalesChunk]);
    }
    // The compiler cannot move a read ahead of the tile's stores, so two are kept ahead by hand.
    const auto* codes = reinterpret_cast<const typename Keys::Codes*>(row) + lanes.place();
    typename Keys::Codes ahead[2] = {codes[0], codes[kRowThreads]};
    const auto take_codes = [&](int slice) MLA_INLINE_LAMBDA {
      const typename Keys::Codes own = ahead[slice % 2];
      if (slice + 2 < Keys::kCodeSlices) ahead[slice % 2] = codes[(slice + 2) * kRowThreads];
      return own;
    };
    has_residues_ |= Keys::store_key(this->replace(), lanes.row(0), lanes.place(), take_codes, rope,
                                     scales) != 1;
    __syncwarp();
  }

 private:
  Stages& stages_;
  unsigned fetched_ = 0;
  bool has_residues_ = false;
};
#endif

}  // namespace mla::gpu::hip
