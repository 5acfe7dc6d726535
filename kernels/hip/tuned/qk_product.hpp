// A wave's part of Q K^T in the tuned forms: its share of Q, and the product with a KV tile.
#pragma once

#include "kernels/gpu/dequantize.hpp"
#include "kernels/hip/tuned/plain_producer.hpp"
#include "kernels/hip/wave_group.hpp"

namespace mla::gpu::hip {

template <class T, class Shape, class Producer, bool kSharesP>
class QkProduct {
  using Stage = typename Producer::Stage;
  static constexpr int kRowTiles = Shape::kGroupRowTiles;
  static constexpr int kMainCols = Producer::Widths::kMainCols;

  // Each wave takes consecutive steps of the latent depth, and then its share of the RoPE steps.
  static constexpr int kMainSteps = kMainCols / kMmaDepth / Shape::kGroupWaves;
  static constexpr int kAllRopeSteps = Producer::kWidth == kMainCols ? 0 : kSliceCols / kMmaDepth;
  static constexpr int kSteps = kMainSteps + ceil_div(kAllRopeSteps, Shape::kGroupWaves);

  // The steps of Q that stay in registers; the others are read from smem for each KV tile. A wave
  // of 32 lanes has room for only one if it has two row tiles, and for no RoPE if it must also
  // dequantize keys for 64 rows.
  static constexpr bool kIsCrowded =
      MLA_NVIDIA_SCHEDULE && Shape::kRows == 64 && Producer::kIsQuantized;
  static constexpr int kHeldSteps = kRowTiles * kLaneLines > 2 ? 1
                                    : kIsCrowded               ? kMainSteps
                                                               : kSteps;
  static constexpr int kOperandChunks = kLaneLines * kLaneChunks;
  using Rest = Chunk[max(kSteps - kHeldSteps, 1)][kRowTiles][kOperandChunks][Shape::kThreads];

 public:
  // Each thread reads only the words that it wrote, so this needs no barrier.
  using SharedStorage = std::conditional_t<kHeldSteps == kSteps, Nothing, Rest>;

  MLA_DEVICE QkProduct(const Problem& p, SharedStorage& smem, Role<Shape> role)
      : p_(p), smem_(smem), role_(role) {}

  // Rows past the block's last are zeros, and so is a RoPE part that the call lacks.
  MLA_DEVICE void load_queries(const RowBlock& block) {
    const int bits = Producer::kIsQuantized ? bits_of(p_.q.scheme.latent) : 16;
    const int rows = block.rows;
    const auto exists = [&](int step, int col) { return step < kMainSteps || col < p_.d_qk; };
    // Every load is from some valid place, so that no branch separates them.
    for_each_line([&](int row_tile, int line) MLA_INLINE_LAMBDA {
      const RowParts row = p_.q.row(block.locate(p_, min(role_.row(row_tile, line), rows - 1)));
      for_each_chunk(row_tile, line, [&](Chunk& to, int step, int col) MLA_INLINE_LAMBDA {
        col = exists(step, col) ? col : 0;
        load_global(to, row.column(bits == 8 ? col & -kChunkBytes : col, bits));
      });
    });
    // The masking also lets the compiler move the words out of the loads' registers, which are not
    // in an operand's order.
    for_each_line([&](int row_tile, int line) MLA_INLINE_LAMBDA {
      const bool has_row = role_.row(row_tile, line) < rows;
      for_each_chunk(row_tile, line, [&](Chunk& chunk, int step, int col) MLA_INLINE_LAMBDA {
        MLA_UNROLL
        for (uint32_t& word : chunk.at) word &= has_row && exists(step, col) ? ~0U : 0;
      });
    });
    if constexpr (Producer::kIsQuantized) {
      if (bits == 8) dequantize_queries();
      // Of a per-tensor scale, only the sign goes into Q.
      float sign = WholeScale(p_.q).sign;
      if constexpr (Producer::kLacksSign) sign *= WholeScale(p_.sources[0].rows).sign;
      if (sign != 1) scale_queries(sign);
    }
    MLA_UNROLL
    for (int i = 0; i < kRowTiles * kSteps; ++i) keep(i / kSteps, i % kSteps);
  }

  // Computes the wave's partial scores, starting from a tile's `key_masks`. With kScales, it
  // multiplies the tile's residues in.
  template <bool kScales>
  MLA_DEVICE void score(const Stage& tile, const float* key_masks,
                        Scores (&scores)[kRowTiles]) const {
    MLA_UNROLL
    for (int row_tile = 0; row_tile < (kSharesP ? 1 : kRowTiles); ++row_tile)
      start_scores<Shape::kExchangesLines ? 1 : kLaneLines>(scores[row_tile], key_masks);
    read_ahead<kSureSteps, kStepsAhead>(
        [&](int step) MLA_INLINE_LAMBDA { return read_step(tile, step); },
        [&](int step, const StepKeys& keys) MLA_INLINE_LAMBDA {
          add_step(scores, step, keys);
          if constexpr (kScales) {
            if (step < kMainSteps && (step + 1) % min(kMainSteps, kResidueSteps) == 0)
              scale_scores(tile.residues, step, scores);
          }
        });
    const bool has_rope = MLA_GPU_CUDA ? p_.d_qk > kMainCols : has_rope_;
    MLA_UNROLL
    for (int step = kSureSteps; step < kSteps; ++step) {
      if (has_rope && later_step(kMainSteps) < kAllRopeSteps)
        add_step(scores, step, read_step(tile, step));
    }
  }

 private:
  using StepKeys = Vector<Operand, kScoreSums>;

  // The steps that need no check for RoPE. With shared P and 16-bit keys, a wave multiplies zeros
  // rather than branch.
  static constexpr bool kAllHaveRope =
      Producer::kWidth != kAnyWidth && kAllRopeSteps % Shape::kGroupWaves == 0;
  static constexpr int kSureSteps =
      kAllHaveRope || (kSharesP && !Producer::kIsQuantized) ? kSteps : kMainSteps;
  // Only CDNA's 64-row forms read K ahead. Elsewhere a SIMD has other waves to hide the latency,
  // and no registers to spare.
  static constexpr int kStepsAhead = !MLA_NVIDIA_SCHEDULE && Shape::kRows == 64 ? 3 : 0;

  // The wave's step `step` is step first_step() + later_step() of the key's depth. The first term
  // is always even.
  MLA_DEVICE int first_step(int step) const {
    return step < kMainSteps ? role_.member() * kMainSteps : kMainCols / kMmaDepth;
  }
  MLA_DEVICE int later_step(int step) const {
    return step < kMainSteps ? step : step - kMainSteps + role_.member();
  }

  template <class Visit>
  MLA_DEVICE static void for_each_line(Visit visit) {
    MLA_UNROLL
    for (int i = 0; i < kRowTiles * kLaneLines; ++i) visit(i / kLaneLines, i % kLaneLines);
  }

  // Calls `visit` with each chunk of a line of Q, its step and its first column.
  template <class Visit>
  MLA_DEVICE void for_each_chunk(int row_tile, int line, Visit visit) {
    MLA_UNROLL
    for (int i = 0; i < kSteps * kLaneChunks; ++i) {
      const int step = i / kLaneChunks;
      const int chunk =
          first_step(step) * kStepChunks + Mma::chunk(later_step(step), i % kLaneChunks);
      visit(q_[row_tile][step].lines[line][i % kLaneChunks], step, chunk * kChunkValues);
    }
  }

  // Replaces each chunk of Q by what `change` returns for it and its first column.
  template <class Change>
  MLA_DEVICE void change_queries(Change change) {
    for_each_line([&](int row_tile, int line) MLA_INLINE_LAMBDA {
      for_each_chunk(row_tile, line, [&](Chunk& chunk, int /*step*/, int col) MLA_INLINE_LAMBDA {
        chunk = change(chunk, col);
      });
    });
  }

  // A form for one cache format takes e4m3 queries only in the target's own encoding.
  MLA_DEVICE void dequantize_queries() {
    if constexpr (Producer::kWidth != kAnyWidth) {
      change_queries([](const Chunk& chunk, int col) MLA_INLINE_LAMBDA {
        const Chunk codes = codes_at(chunk, col, 8);
        return dequantize_e4m3_by_exponent<T, false>({codes.at[0], codes.at[1]},
                                                     bit_cast<uint32_t>(1.0F));
      });
    } else {
      with_code(Code::kE4m3, p_.q.scheme.fnuz, [&](auto format) MLA_INLINE_LAMBDA {
        change_queries([&](const Chunk& chunk, int col) MLA_INLINE_LAMBDA {
          return dequantize<T>(format, codes_at(chunk, col, 8), 1);
        });
      });
    }
  }

  MLA_DEVICE void scale_queries(float sign) {
    change_queries([&](const Chunk& chunk, int /*col*/)
                       MLA_INLINE_LAMBDA { return dequantize<T>(PairsOf<T>(), chunk, sign); });
  }

  // Puts a loaded step of Q where the mainloop takes it from. In smem the words of the two lines
  // alternate, as mma.sync wants them in its registers.
  MLA_DEVICE void keep(int row_tile, int step) {
    Operand& q = q_[row_tile][step];
    if constexpr (Shape::kRows == 64) move_to_second_file(q);
    if constexpr (kHeldSteps < kSteps) {
      if (step < kHeldSteps) return;
      MLA_UNROLL
      for (int half = 0; half < kOperandChunks; ++half) {
        Chunk words;
        MLA_UNROLL
        for (int i = 0; i < 4; ++i) words.at[i] = q.lines[i % 2][0].at[2 * half + i / 2];
        smem_[step - kHeldSteps][row_tile][half][thread_index()] = words;
      }
    }
  }

  MLA_DEVICE Operand kept(int row_tile, int step) const {
    if constexpr (kHeldSteps < kSteps) {
      if (step >= kHeldSteps) {
        Operand q;
        MLA_UNROLL
        for (int half = 0; half < kOperandChunks; ++half) {
          const Chunk words = smem_[step - kHeldSteps][row_tile][half][thread_index()];
          MLA_UNROLL
          for (int i = 0; i < 4; ++i) q.lines[i % 2][0].at[2 * half + i / 2] = words.at[i];
        }
        return q;
      }
    }
    return q_[row_tile][step];
  }

  MLA_DEVICE StepKeys read_step(const Stage& tile, int step) const {
    StepKeys keys;
    MLA_UNROLL
    for (int sum = 0; sum < kScoreSums; ++sum)
      keys.at[sum] = tile.rows.read_keys(sum * kMmaSize, first_step(step), later_step(step));
    return keys;
  }

  MLA_DEVICE void add_step(Scores (&scores)[kRowTiles], int step, const StepKeys& keys) const {
    MLA_UNROLL
    for (int i = 0; i < kScoreSums * kRowTiles; ++i)
      Mma::add<T>(scores[i % kRowTiles][i / kRowTiles], kept(i % kRowTiles, step),
                  keys.at[i / kRowTiles]);
  }

  // Follows the last step of a group of columns. The scores are in units of that group's residues,
  // and go on in units of the next group's, or of 1. This needs no second set of accumulators.
  MLA_DEVICE void scale_scores(const Residues& all, int step, Scores (&scores)[kRowTiles]) const {
    const int group = (first_step(step) + step) / kResidueSteps;
    MLA_UNROLL
    for (int key = 0; key < kLaneKeys; ++key) {
      // A residue of 0 comes with values under 2^-118, which may as well count.
      const auto unit = [&](int of_group) {
        const float residue = all.at[of_group][key_of(key)];
        return kMainSteps > kResidueSteps && residue == 0 ? 1.0F : residue;
      };
      const float factor =
          step + 1 < kMainSteps ? unit(group) * fast_reciprocal(unit(group + 1)) : unit(group);
      for_each_line([&](int row_tile, int line)
                        MLA_INLINE_LAMBDA { score_at(scores[row_tile], line, key) *= factor; });
    }
  }

  const Problem& p_;
  SharedStorage& smem_;
  Role<Shape> role_;
  // AMD's compiler would load d_qk again for every tile, and wait for it.
  bool has_rope_ = !MLA_GPU_CUDA && uniform(p_.d_qk) > kMainCols;
  Operand q_[kRowTiles][kSteps];
};

}  // namespace mla::gpu::hip
