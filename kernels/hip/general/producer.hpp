// The general form's producer. It brings 32 queries or keys into smem as 16-bit values. They pass
// through registers, so that one tile's loads overlap the arithmetic of the tile before.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/gpu/dequantize.hpp"
#include "kernels/hip/tile.hpp"

namespace mla::gpu::hip {

struct MaskedTile : ScaledTile {
  alignas(16) float key_masks[kTileRows];  // see start_scores()
};

// Each thread serves one row, and takes every kRowThreads-th chunk of it.
template <class T, int kThreads, bool kQuantized>
class TileProducer {
 public:
  MLA_DEVICE static int row() { return thread_index() / kRowThreads; }

  // Starts loading this thread's chunks of a row. With `has_value`, the row's separate V goes in
  // from column kSeparateCols.
  MLA_DEVICE void fetch(const Problem& p, const QuantizedTensor& tensor, RowIndex at, bool present,
                        bool has_value) {
    constexpr Code kOwn = std::is_same_v<T, Bf16> ? Code::kBf16 : Code::kFp16;
    present_ = present;
    source_ = QuantizedRow(tensor, present ? at : RowIndex{},
                           kQuantized ? tensor.scheme : QuantScheme{kOwn, kOwn});
    value_ = has_value && present ? p.values.row(at) : nullptr;
    if (!p.aligned) return;
    const int first = first_chunk();
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Chunk loaded = load(p, first + step * kRowThreads, true);
      // Copy word by word, since clang keeps an array that is only ever copied whole in scratch
      // memory.
      MLA_UNROLL
      for (int word = 0; word < 4; ++word) chunks_[step].at[word] = loaded.at[word];
    }
  }

  // Stores the fetched rows into the tile, between two barriers. Columns past d_qk are 0.
  MLA_DEVICE void commit(const Problem& p, MaskedTile& tile) const {
    __syncthreads();
    const int first = first_chunk();
    if (first == 0) tile.key_masks[row()] = present_ ? 0 : -kInfinity;
    if (p.aligned) {
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step)
        store_smem(tile.rows.at[row()][first + step * kRowThreads], chunks_[step]);
    } else {
      MLA_NO_UNROLL
      for (int index = first; index < kRowChunks; index += kRowThreads)
        store_smem(tile.rows.at[row()][index], load(p, index, false));
    }
    if constexpr (kQuantized) dequantize_in_place(p, tile);
    __syncthreads();
  }

 private:
  static constexpr int kRowThreads = kThreads / kTileRows;
  static constexpr int kRowChunks = kMaxDqk / kChunkValues;
  static constexpr int kSteps = kRowChunks / kRowThreads;
  static_assert(kSteps * kRowThreads == kRowChunks, "threads have equal shares");
  // 8-bit and 4-bit codes leave this word of a chunk free for their scale.
  static constexpr int kScaleWord = 3;

  MLA_DEVICE static int first_chunk() { return unhoisted_lane_index() % kRowThreads; }

  MLA_DEVICE bool exists(const Problem& p, int col) const { return present_ && col < p.d_qk; }

  MLA_DEVICE Chunk load(const Problem& p, int index, bool aligned) const {
    const int col = index * kChunkValues;
    if (value_ != nullptr && col >= kSeparateCols) {
      const int within = col - kSeparateCols;
      return within < p.d_v ? QuantizedRow(value_).load(within, p.d_v, aligned) : Chunk{};
    }
    if (!exists(p, col)) return {};
    Chunk codes = source_.load(col, p.d_qk, aligned);
    if (source_.is_scaled(col)) codes.at[kScaleWord] = source_.load_scale(col);
    return codes;
  }

  // Dequantizes this thread's chunks. The loop is not unrolled, since it has code for every format.
  MLA_DEVICE void dequantize_in_place(const Problem& p, MaskedTile& tile) const {
    MLA_NO_UNROLL
    for (int index = first_chunk(); index < kRowChunks; index += kRowThreads) {
      const int col = index * kChunkValues;
      float residue = 1;
      if (exists(p, col)) {
        Chunk& place = tile.rows.at[row()][index];
        const Chunk codes = load_smem(place);
        float factor = source_.is_scaled(col) ? source_.decode_scale(codes.at[kScaleWord]) : 1.0F;
        if (source_.scheme().group_log2 == kWholeRowLog2) {
          factor = WholeScale::sign_of(factor);
        } else if (source_.scheme().scale == Code::kFloat) {
          residue = FactoredScale(factor).residue;
          factor = FactoredScale(factor).power;
        }
        store_smem(place, with_code(source_.code(col), source_.scheme().fnuz,
                                    [&](auto format) MLA_INLINE_LAMBDA {
                                      return dequantize<T>(format, codes, factor);
                                    }));
      }
      if (col % kResidueCols == 0) tile.residues.at[col / kResidueCols][row()] = residue;
    }
  }

  bool present_ = false;
  QuantizedRow source_;
  char* value_ = nullptr;
  Chunk chunks_[kSteps];
};

}  // namespace mla::gpu::hip
