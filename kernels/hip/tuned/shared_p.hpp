// The softmax and output of a block with several teams, which would each read all of V.
//
// A team is two waves, whose lanes have two rows. They trade their parts of the scores, so that
// each does the softmax of one, and puts its weights on a tray in shared memory. Once the block has
// met at a barrier, each wave takes all the rows' weights, for its own columns of O. Waves that the
// rows leave without a team fetch the keys instead.
#pragma once

#include "kernels/hip/wave_group.hpp"

namespace mla::gpu::hip {

template <int kRowCount, int kThreadCount>
struct PoolShape : BlockShape<kRowCount, kThreadCount> {
  static constexpr int kTeamWaves = 2;
  static constexpr int kTeamStrips = kTeamWaves / kLaneLines;
  static constexpr int kScorers = kRowCount / kMmaSize * kLaneLines;
  static constexpr bool kTradesLines = kLaneLines == 2;
};

// One line of an operand of each lane of a wave, in shared memory. read() takes whatever has such a
// member `rounded`, for each line.
#if MLA_GPU_CUDA
// Word by word, since mma.sync takes the words of two lines in turn, from adjacent registers.
struct RoundedLine {
  alignas(Chunk) uint32_t words[4][kWaveLanes];

  MLA_DEVICE void write(const Chunk& line) {
    const int lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int word = 0; word < 4; ++word) words[word][lane] = line.at[word];
  }

  template <class Line>
  MLA_DEVICE static void read(const Line* lines, Operand& operand) {
    const unsigned lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int word = 0; word < 4; word += 2) {
      const Chunk four =
          Mma::load(&lines[lane / 8 % 2].rounded.words[word + lane / 16][lane % 8 * 4]);
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) operand.lines[i % 2][0].at[word + i / 2] = four.at[i];
    }
  }
};
#else
struct RoundedLine {
  Chunk chunks[kWaveLanes];

  MLA_DEVICE void write(const Chunk& line) { store_shared(chunks[lane_index()], line); }

  template <class Line>
  MLA_DEVICE static void read(const Line* lines, Operand& operand) {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line)
      operand.lines[line][0] = load_shared(lines[line].rounded.chunks[lane_index()]);
  }
};
#endif

template <class T, class Shape, bool kMayHaveResidues>
class PooledSums {
  static constexpr int kWaves = Shape::kWaves;
  static constexpr int kScorers = Shape::kScorers;
  static constexpr int kStrips = Shape::kRows / kMmaSize;
  static constexpr int kPanels = kMaxDv / kPanelCols / kWaves;
  static_assert(kScorers <= kWaves && kLaneChunks == 1, "a scorer has one chunk of weights");
  static_assert(kPanels * kPanelCols <= kResidueCols, "a wave's columns have one residue");

  // Where the whole block meets for the trade, that also frees the last tile's tray.
  static constexpr int kTrays = MLA_GPU_CUDA ? 2 : 1;

  struct Tray {
    union {
      RoundedLine rounded;
      std::conditional_t<kMayHaveResidues, SharedLine, Nothing> exact;
    } weights[kScorers];
    alignas(Chunk) float factors[Shape::kRows];  // for the sums so far, by row
  };

 public:
  static constexpr bool kIsPooled = true;

  struct Shared {
    Tray trays[kTrays];
    union {
      SharedLine parts[kScorers];
      RowEnd ends[Shape::kRows];
    };
  };

  MLA_DEVICE PooledSums(Shared& shared, Role<Shape> role) : shared_(shared), role_(role) {}

  // The team has met afterwards. The block must have met at a barrier since the last call.
  MLA_DEVICE void trade(Scores (&scores)[Shape::kTeamStrips]) {
    LineWeights other;
    for_each_key<1>([&](int /*line*/, int key) MLA_INLINE_LAMBDA {
      weights_[0][key] = score_at(scores[0], 0, key);
      other[key] = score_at(scores[Shape::kTeamStrips - 1], kLaneLines - 1, key);
    });
    shared_.parts[role_.wave ^ 1].write(other);
    role_.meet_team();
    shared_.parts[role_.wave].read(weights_[0], true);
  }

  // As in TeamSums, for the tile from `key`.
  template <class Adjust>
  MLA_DEVICE void weigh(int key, Logits logits, [[maybe_unused]] bool has_residues, Adjust adjust) {
    adjust(role_.row(0, 0), weights_[0]);
    float factor = 1;
    softmax_.weigh(weights_, logits,
                   [&](int /*line*/, float given) MLA_INLINE_LAMBDA { factor = given; });
    Tray& tray = tray_of(key);
    if (Mma::group() == 0) store_shared(tray.factors[role_.row(0, 0)], factor);
    if constexpr (kMayHaveResidues) {
      if (has_residues) {
        softmax_.count_exactly(weights_);
        tray.weights[role_.wave].exact.write(weights_[0]);
        return;
      }
    }
    tray.weights[role_.wave].rounded.write(softmax_.to_operand(weights_).lines[0][0]);
  }

  // Reads all that accumulate() needs of a tile.
  template <class Stage>
  MLA_DEVICE void take_values(const Stage& tile) {
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel)
      values_[panel] = tile.rows.read_values(first_col() + panel * kPanelCols);
    if constexpr (kMayHaveResidues) read_residues(tile.residues, first_col(), residues_);
  }

  // The block must have met at a barrier since weigh().
  MLA_DEVICE void rescale(int key) {
    const Tray& tray = tray_of(key);
    using Factors = Vector<float, Shape::kRows / kWaveLanes>;
    bool any = false;
    MLA_UNROLL
    for (const float factor :
         load_shared(reinterpret_cast<const Factors*>(tray.factors)[lane_index()]).at)
      any |= factor != 1.0F;
    if (!any_lane(any)) [[likely]]
      return;
    MLA_UNROLL
    for (int i = 0; i < kScorers; ++i) {
      const float factor = tray.factors[row_of(i)];
      MLA_UNROLL
      for (Panel& panel : panels_[i / kLaneLines]) panel.rescale(i % kLaneLines, factor);
    }
  }

  // After that.
  MLA_DEVICE void accumulate(int key, [[maybe_unused]] bool has_residues) {
    const Tray& tray = tray_of(key);
    MLA_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto* lines = &tray.weights[strip * kLaneLines];
      Operand terms[2];
      if constexpr (kMayHaveResidues) {
        if (has_residues) {
          LineWeights weights[kLaneLines];
          MLA_UNROLL
          for (int line = 0; line < kLaneLines; ++line)
            lines[line].exact.read(weights[line], false);
          split_weights<T>(weights, residues_, terms);
          multiply(strip, terms[1]);
        }
      }
      if (!has_residues) RoundedLine::read(lines, terms[0]);
      multiply(strip, terms[0]);
    }
  }

  MLA_DEVICE void store(const Output& output) {
    if (role_.scores()) {
      const int own_row = role_.row(0, 0);
      const RowEnd own = softmax_.finish(output.p, output.s, output.to, 0, own_row, true);
      if (Mma::group() == 0) shared_.ends[own_row] = own;
    }
    __syncthreads();
    MLA_UNROLL
    for (int i = 0; i < kScorers; ++i) {
      const int row = row_of(i);
      output.store<T>(panels_[i / kLaneLines], i % kLaneLines, row, shared_.ends[row], first_col(),
                      kPanelCols);
    }
  }

 private:
  MLA_DEVICE Tray& tray_of(unsigned key) const { return shared_.trays[key / kTileRows % kTrays]; }

  // A lane's row among those of a scorer.
  MLA_DEVICE static int row_of(int scorer) {
    return scorer / kLaneLines * kMmaSize + Mma::line(scorer % kLaneLines);
  }
  MLA_DEVICE int first_col() const { return role_.wave * kPanels * kPanelCols; }

  MLA_DEVICE void multiply(int strip, const Operand& weights) {
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel)
      panels_[strip][panel].template add<T>(weights, values_[panel]);
  }

  Shared& shared_;
  Role<Shape> role_;
  LineWeights weights_[1];
  LineWeights residues_;
  PanelValues values_[kPanels];
  LaneSoftmax<T, 1> softmax_;
  Panel panels_[kStrips][kPanels];
};

}  // namespace mla::gpu::hip
