// How the waves of a block share the work on a KV tile.
//
// A block's query rows are divided into row tiles of 16. Either a group of waves owns one row tile,
// or a single wave owns two and uses each operand that it reads for both. The waves of a group
// divide the depth of Q K^T, sum their partial scores through smem, each compute the same softmax,
// and divide the columns of O. Q, P and O stay in registers.
#pragma once

#include "kernels/hip/output_tile.hpp"

namespace mla::gpu::hip {

template <int kRowCount, int kThreadCount>
struct BlockShape {
  static constexpr int kRows = kRowCount;
  static constexpr int kThreads = kThreadCount;
  static constexpr int kWaves = kThreads / kWaveLanes;
  static constexpr int kGroupWaves = max(kWaves * kMmaSize / kRows, 1);
  static constexpr int kGroupRowTiles = max(kRows / kMmaSize / kWaves, 1);
  static constexpr int kQkWaves = kWaves;  // the first kQkWaves waves compute Q K^T
  static constexpr int kPvWaves = kWaves;  // the last kPvWaves waves load keys and compute P V
  static constexpr bool kExchangesLines = false;
};

// A wave's place in its block.
template <class Shape>
struct Role {
  int wave = wave_index();

  MLA_DEVICE int wave_group() const { return static_cast<unsigned>(wave) / Shape::kGroupWaves; }
  MLA_DEVICE int member() const { return static_cast<unsigned>(wave) % Shape::kGroupWaves; }
  // Each wave of a group starts from a different one of the group's row tiles.
  MLA_DEVICE int first_row(int row_tile) const {
    return (wave_group() * Shape::kGroupRowTiles + (row_tile + member()) % Shape::kGroupRowTiles) *
           kMmaSize;
  }
  // If the waves exchange lines instead of row tiles, each also starts from a different line.
  MLA_DEVICE int row(int row_tile, int line) const {
    return first_row(row_tile) + Mma::line(Shape::kExchangesLines ? line ^ member() : line);
  }
  MLA_DEVICE bool computes_qk() const {
    return Shape::kQkWaves == Shape::kWaves || wave < Shape::kQkWaves;
  }
  MLA_DEVICE bool computes_pv() const {
    return Shape::kPvWaves == Shape::kWaves || wave >= Shape::kQkWaves;
  }
  MLA_DEVICE void sync_group() const { sync_among<Shape::kGroupWaves * kWaveLanes>(wave_group()); }
};

// The scores or weights of one line of every lane of a wave, in smem.
struct SmemLine {
  Quad quads[kLaneKeys / kQuadValues][kWaveLanes];

  MLA_DEVICE void write(const LineWeights& line) {
    MLA_UNROLL
    for (int key = 0; key < kLaneKeys; key += kQuadValues) {
      store_smem(quads[key / kQuadValues][lane_index()],
                 {line[key], line[key + 1], line[key + 2], line[key + 3]});
    }
  }

  MLA_DEVICE void read(LineWeights& line, bool adds) const {
    MLA_UNROLL
    for (int key = 0; key < kLaneKeys; key += kQuadValues) {
      const Quad quad = load_smem(quads[key / kQuadValues][lane_index()]);
      MLA_UNROLL
      for (int i = 0; i < kQuadValues; ++i)
        line[key + i] = adds ? line[key + i] + quad.at[i] : quad.at[i];
    }
  }
};

struct Nothing {};

// A wave's share of its group's online softmax and output accumulators.
template <class T, class Shape, int kValueCols>
class GroupAccumulator {
  static constexpr int kRowTiles = Shape::kGroupRowTiles;
  static constexpr int kOutTiles = kValueCols / kOutTileCols / Shape::kGroupWaves;

 public:
  static constexpr bool kSharesP = false;
  using SharedStorage =
      std::conditional_t<Shape::kGroupWaves == 1, Nothing, SmemLine[Shape::kWaves][kLaneLines]>;

  MLA_DEVICE GroupAccumulator(SharedStorage& parts, Role<Shape> role)
      : parts_(parts), role_(role) {}

  // Takes the wave's partial scores, sums them over the group and turns them into weights. `adjust`
  // is called with each row's number and its complete scores, to mask them. A block barrier must
  // separate two calls.
  template <class Adjust>
  MLA_DEVICE void apply_softmax(Scores (&scores)[kRowTiles], Logits logits, Adjust adjust) {
    MLA_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      for_each_key<kLaneLines>([&](int line, int key) MLA_INLINE_LAMBDA {
        weights_[row_tile][line][key] = score_at(scores[row_tile], line, key);
      });
    }
    if constexpr (Shape::kGroupWaves > 1) add_up(weights_[0]);
    MLA_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      MLA_UNROLL
      for (int line = 0; line < kLaneLines; ++line)
        adjust(role_.row(row_tile, line), weights_[row_tile][line]);
      softmax_[row_tile].apply_softmax(weights_[row_tile], logits,
                                       [&](int line, float factor) MLA_INLINE_LAMBDA {
                                         MLA_UNROLL
                                         for (OutputTile& out_tile : out_tiles_[row_tile])
                                           out_tile.rescale(line, factor);
                                       });
    }
  }

  // O += P V, where V is `d_v` columns from `value_col`.
  template <class Rows>
  MLA_DEVICE void accumulate(const Rows& rows, int value_col, int d_v) {
    Operand probabilities[kRowTiles];
    MLA_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile)
      probabilities[row_tile] = softmax_[row_tile].to_operand(weights_[row_tile]);
    MLA_UNROLL
    for (int out_tile = 0; out_tile < kOutTiles; ++out_tile) {
      if (d_v < kValueCols && out_tile_col(out_tile) >= d_v) break;
      if (kLaneChunks > 1 || kRowTiles > 1) keep_order();
      const ValueTile values = rows.read_values(value_col + out_tile_col(out_tile));
      MLA_UNROLL
      for (int row_tile = 0; row_tile < kRowTiles; ++row_tile)
        out_tiles_[row_tile][out_tile].template add<T>(probabilities[row_tile], values);
    }
  }

  // As above. With `two_terms`, the weights are multiplied by the factors that `read_factors` gives
  // for a column, and kept nearly exact: see two_term_weights().
  template <class Rows, class ReadFactors>
  MLA_DEVICE void accumulate(const Rows& rows, int value_col, int d_v, bool two_terms,
                             ReadFactors read_factors) {
    static_assert(kRowTiles == 1, "a second term leaves no registers for two");
    Operand terms[2] = {};
    if (two_terms) {
      softmax_[0].count_exactly(weights_[0]);
    } else {
      terms[0] = softmax_[0].to_operand(weights_[0]);
    }
    MLA_UNROLL
    for (int out_tile = 0; out_tile < kOutTiles; ++out_tile) {
      if (d_v < kValueCols && out_tile_col(out_tile) >= d_v) break;
      const auto add = [&](const Operand& term) MLA_INLINE_LAMBDA {
        keep_order();
        out_tiles_[0][out_tile].template add<T>(
            term, rows.read_values(value_col + out_tile_col(out_tile)));
      };
      if (two_terms) {
        LineWeights factors;
        read_factors(out_tile_col(out_tile), factors);
        two_term_weights<T>(weights_[0], factors, terms);
        add(terms[1]);
      }
      add(terms[0]);
    }
  }

  // O += P V for a dequantized tile, whose values may still lack their Residues.
  MLA_DEVICE void accumulate_scaled(const ScaledTile& tile, int d_v) {
    accumulate(tile.rows, 0, d_v, d_v < kMinAveragingCols || tile.residues.any(),
               [&](int col, LineWeights& residues)
                   MLA_INLINE_LAMBDA { read_residues(tile.residues, col, residues); });
  }

  MLA_DEVICE void scale_output(float factor) {
    MLA_UNROLL
    for (int i = 0; i < kRowTiles * kLaneLines; ++i) {
      MLA_UNROLL
      for (OutputTile& out_tile : out_tiles_[i / kLaneLines])
        out_tile.rescale(i % kLaneLines, factor);
    }
  }

  template <bool kIsFull>
  MLA_DEVICE void epilogue(const Epilogue<kIsFull>& output) const {
    MLA_UNROLL
    for (int i = 0; i < kRowTiles * kLaneLines; ++i) {
      const int row_tile = i / kLaneLines;
      const int line = i % kLaneLines;
      const int row = role_.row(row_tile, line);
      const RowEnd end =
          softmax_[row_tile].finish(output.p, output.s, output.to, line, row, role_.member() == 0);
      output.template store<T>(out_tiles_[row_tile], line, row, end, out_tile_col(0),
                               Shape::kGroupWaves * kOutTileCols);
    }
  }

 private:
  using Weights = LineWeights[kLaneLines];

  MLA_DEVICE int out_tile_col(int out_tile) const {
    return (out_tile * Shape::kGroupWaves + role_.member()) * kOutTileCols;
  }

  MLA_DEVICE void add_up(Weights& scores) {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) parts_[role_.wave][line].write(scores[line]);
    role_.sync_group();
    const auto read = [&](int wave, bool adds) MLA_INLINE_LAMBDA {
      MLA_UNROLL
      for (int line = 0; line < kLaneLines; ++line) parts_[wave][line].read(scores[line], adds);
    };
    // All waves must get the same bits. Two terms can be added in either order; more are added in
    // one fixed order.
    if constexpr (Shape::kGroupWaves == 2) {
      read(role_.wave ^ 1, true);
      return;
    }
    const int first = role_.wave - role_.member();
    read(first, false);
    if constexpr (kLaneChunks > 1) {
      // Unrolled, these reads would not fit the registers.
      MLA_NO_UNROLL
      for (int turn = 1; turn < Shape::kGroupWaves; ++turn) read(first + turn, true);
    } else {
      MLA_UNROLL
      for (int turn = 1; turn < Shape::kGroupWaves; ++turn) read(first + turn, true);
    }
  }

  SharedStorage& parts_;
  Role<Shape> role_;
  Weights weights_[kRowTiles];
  LaneSoftmax<T, kLaneLines> softmax_[kRowTiles];
  OutputTile out_tiles_[kRowTiles][kOutTiles];
};

}  // namespace mla::gpu::hip
