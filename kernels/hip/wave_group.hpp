// How the waves of a block share the work on a tile.
//
// A block's rows are strips of 16. A team of waves has one strip, or a wave alone has two and uses
// each operand that it reads for both. A team's waves share out the depth of Q K^T, add up their
// parts, each do the same softmax, and share out the columns of O. Q, P and O stay in registers.
#pragma once

#include "kernels/hip/output_tile.hpp"

namespace mla::gpu::hip {

template <int kRowCount, int kThreadCount>
struct BlockShape {
  static constexpr int kRows = kRowCount;
  static constexpr int kThreads = kThreadCount;
  static constexpr int kWaves = kThreads / kWaveLanes;
  static constexpr int kTeamWaves = greater(kWaves * kMmaSize / kRows, 1);
  static constexpr int kTeamStrips = greater(kRows / kMmaSize / kWaves, 1);
  static constexpr int kScorers = kWaves;  // the first waves, which are those in teams
  static constexpr bool kTradesLines = false;
};

// Which wave this is.
template <class Shape>
struct Role {
  int wave = wave_index();

  MLA_DEVICE int team() const { return static_cast<unsigned>(wave) / Shape::kTeamWaves; }
  MLA_DEVICE int member() const { return static_cast<unsigned>(wave) % Shape::kTeamWaves; }
  // The waves of a team count its strips from different ones.
  MLA_DEVICE int first_row(int strip) const {
    return (team() * Shape::kTeamStrips + (strip + member()) % Shape::kTeamStrips) * kMmaSize;
  }
  // And its lines, if those are what they trade.
  MLA_DEVICE int row(int strip, int line) const {
    return first_row(strip) + Mma::line(Shape::kTradesLines ? line ^ member() : line);
  }
  MLA_DEVICE bool scores() const {
    return Shape::kScorers == Shape::kWaves || wave < Shape::kScorers;
  }
  MLA_DEVICE void meet_team() const { sync_among<Shape::kTeamWaves * kWaveLanes>(team()); }
};

// One line's scores or weights of each lane of a wave, in shared memory.
struct SharedLine {
  Quad quads[kLaneKeys / kQuadValues][kWaveLanes];

  MLA_DEVICE void write(const LineWeights& line) {
    MLA_UNROLL
    for (int key = 0; key < kLaneKeys; key += kQuadValues) {
      store_shared(quads[key / kQuadValues][lane_index()],
                   {line[key], line[key + 1], line[key + 2], line[key + 3]});
    }
  }

  MLA_DEVICE void read(LineWeights& line, bool adds) const {
    MLA_UNROLL
    for (int key = 0; key < kLaneKeys; key += kQuadValues) {
      const Quad quad = load_shared(quads[key / kQuadValues][lane_index()]);
      MLA_UNROLL
      for (int i = 0; i < kQuadValues; ++i)
        line[key + i] = adds ? line[key + i] + quad.at[i] : quad.at[i];
    }
  }
};

struct Nothing {};

// A wave's share of its team's softmax and output.
template <class T, class Shape, int kValueCols>
class TeamSums {
  static constexpr int kStrips = Shape::kTeamStrips;
  static constexpr int kPanels = kValueCols / kPanelCols / Shape::kTeamWaves;

 public:
  static constexpr bool kIsPooled = false;
  using Shared =
      std::conditional_t<Shape::kTeamWaves == 1, Nothing, SharedLine[Shape::kWaves][kLaneLines]>;

  MLA_DEVICE TeamSums(Shared& parts, Role<Shape> role) : parts_(parts), role_(role) {}

  // Takes the wave's part of the scores. `adjust` gets each row's number and its whole scores. The
  // block must have met at a barrier since the last call.
  template <class Adjust>
  MLA_DEVICE void weigh(Scores (&scores)[kStrips], Logits logits, Adjust adjust) {
    MLA_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      for_each_key<kLaneLines>([&](int line, int key) MLA_INLINE_LAMBDA {
        weights_[strip][line][key] = score_at(scores[strip], line, key);
      });
    }
    if constexpr (Shape::kTeamWaves > 1) add_up(weights_[0]);
    MLA_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      MLA_UNROLL
      for (int line = 0; line < kLaneLines; ++line)
        adjust(role_.row(strip, line), weights_[strip][line]);
      softmax_[strip].weigh(weights_[strip], logits, [&](int line, float factor) MLA_INLINE_LAMBDA {
        MLA_UNROLL
        for (Panel& panel : panels_[strip]) panel.rescale(line, factor);
      });
    }
  }

  // O += P V, where V is `d_v` columns from `value_col`.
  template <class Rows>
  MLA_DEVICE void accumulate(const Rows& rows, int value_col, int d_v) {
    Operand probabilities[kStrips];
    MLA_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      probabilities[strip] = softmax_[strip].to_operand(weights_[strip]);
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if (d_v < kValueCols && panel_col(panel) >= d_v) break;
      if (kLaneChunks > 1 || kStrips > 1) keep_order();
      const PanelValues values = rows.read_values(value_col + panel_col(panel));
      MLA_UNROLL
      for (int strip = 0; strip < kStrips; ++strip)
        panels_[strip][panel].template add<T>(probabilities[strip], values);
    }
  }

  // The same, but if it `splits`, with weights that are as good as exact, times the factors that
  // `read_factors` gives for a column.
  template <class Rows, class ReadFactors>
  MLA_DEVICE void accumulate(const Rows& rows, int value_col, int d_v, bool splits,
                             ReadFactors read_factors) {
    static_assert(kStrips == 1, "a second term leaves no registers for two");
    Operand terms[2] = {};
    if (splits) {
      softmax_[0].count_exactly(weights_[0]);
    } else {
      terms[0] = softmax_[0].to_operand(weights_[0]);
    }
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if (d_v < kValueCols && panel_col(panel) >= d_v) break;
      const auto add = [&](const Operand& term) MLA_INLINE_LAMBDA {
        keep_order();
        panels_[0][panel].template add<T>(term, rows.read_values(value_col + panel_col(panel)));
      };
      if (splits) {
        LineWeights factors;
        read_factors(panel_col(panel), factors);
        split_weights<T>(weights_[0], factors, terms);
        add(terms[1]);
      }
      add(terms[0]);
    }
  }

  // For values that may lack their residues.
  MLA_DEVICE void accumulate_scaled(const ScaledTile& tile, int d_v) {
    accumulate(tile.rows, 0, d_v, d_v < kLeastAveragingCols || tile.residues.any(),
               [&](int col, LineWeights& residues)
                   MLA_INLINE_LAMBDA { read_residues(tile.residues, col, residues); });
  }

  MLA_DEVICE void scale_output(float factor) {
    MLA_UNROLL
    for (int i = 0; i < kStrips * kLaneLines; ++i) {
      MLA_UNROLL
      for (Panel& panel : panels_[i / kLaneLines]) panel.rescale(i % kLaneLines, factor);
    }
  }

  MLA_DEVICE void store(const Output& output) const {
    MLA_UNROLL
    for (int i = 0; i < kStrips * kLaneLines; ++i) {
      const int strip = i / kLaneLines;
      const int line = i % kLaneLines;
      const int row = role_.row(strip, line);
      const RowEnd end =
          softmax_[strip].finish(output.p, output.s, output.to, line, row, role_.member() == 0);
      output.store<T>(panels_[strip], line, row, end, panel_col(0), Shape::kTeamWaves * kPanelCols);
    }
  }

 private:
  using Weights = LineWeights[kLaneLines];

  MLA_DEVICE int panel_col(int panel) const {
    return (panel * Shape::kTeamWaves + role_.member()) * kPanelCols;
  }

  MLA_DEVICE void add_up(Weights& scores) {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) parts_[role_.wave][line].write(scores[line]);
    role_.meet_team();
    const auto read = [&](int wave, bool adds) MLA_INLINE_LAMBDA {
      MLA_UNROLL
      for (int line = 0; line < kLaneLines; ++line) parts_[wave][line].read(scores[line], adds);
    };
    // The waves agree to the bit: two may add in either order, and more add in the same.
    if constexpr (Shape::kTeamWaves == 2) {
      read(role_.wave ^ 1, true);
      return;
    }
    const int first = role_.wave - role_.member();
    read(first, false);
    if constexpr (kLaneChunks > 1) {
      // All at once, they would not fit the registers.
      MLA_NO_UNROLL
      for (int turn = 1; turn < Shape::kTeamWaves; ++turn) read(first + turn, true);
    } else {
      MLA_UNROLL
      for (int turn = 1; turn < Shape::kTeamWaves; ++turn) read(first + turn, true);
    }
  }

  Shared& parts_;
  Role<Shape> role_;
  Weights weights_[kStrips];
  LaneSoftmax<T, kLaneLines> softmax_[kStrips];
  Panel panels_[kStrips][kPanels];
};

}  // namespace mla::gpu::hip
