// What the attention kernels share: a team's softmax and output, from scores to memory.
//
// A block is kTeams teams of kTeamWaves waves, and a team owns 16 query rows. Its waves share out
// the depth of Q K^T, add up their parts, each do the same softmax, and share out the columns of O.
// Q, P and O stay in registers.
#pragma once

#include "kernels/common/segments.hpp"
#include "kernels/common/store.hpp"
#include "kernels/hip/mma.hpp"
#include "kernels/hip/partials.hpp"

namespace mla::hip {

// A tile is one operand deep in P V. One chunk of padding starts each of its rows in another bank.
inline constexpr int kTileRows = kMmaDepth;
inline constexpr int kRowChunks = kMaxDqk / kChunkValues;
using TileChunks = Chunk[kTileRows][kRowChunks + 1];

inline constexpr int kScoreSums = kTileRows / kMmaSize;
inline constexpr int kLaneKeys = kScoreSums * kLaneCols;
using Scores = Sum[kScoreSums];
using Weights = float[kLaneLines][kLaneKeys];

// The key of a lane's score `index`, counting through both sums.
MLA_DEVICE int key_of(int index) {
  return index / kLaneCols * kMmaSize + Mma::col(index % kLaneCols);
}

// Of 16 rows, with the chunk that this lane has of each.
MLA_DEVICE Operand read_operand(const TileChunks& tile, int first_row, int chunk) {
  Operand operand;
  MLA_UNROLL
  for (int line = 0; line < kLaneLines; ++line)
    operand.lines[line] = tile[first_row + Mma::line(line)][chunk];
  return operand;
}

template <int kTeamCount, int kWavesPerTeam>
struct BlockShape {
  static constexpr int kTeams = kTeamCount;
  static constexpr int kTeamWaves = kWavesPerTeam;
  static constexpr int kThreads = kTeams * kTeamWaves * kWaveLanes;
  static constexpr int kRows = kTeams * kMmaSize;

  using ScoreParts = Quad[kTeams][kTeamWaves][kScoreSums][kLaneLines][kWaveLanes];
};

// One wave's share of a team's work on a segment.
template <class T, class Shape>
class TeamMember {
 public:
  // A lane reads 4 adjacent values of each of 8 keys, and transposes them into four operands. So a
  // panel is four sums, and column c of sum t is the panel's column 4c + t.
  static constexpr int kPanelCols = kQuadValues * kMmaSize;
  static constexpr int kPanels = kMaxDv / kPanelCols / Shape::kTeamWaves;

  MLA_DEVICE TeamMember(const Problem& p, const Schedule& s, const Destination& segment)
      : p_(p),
        s_(s),
        segment_(segment),
        team_(wave_index() / Shape::kTeamWaves),
        member_(wave_index() % Shape::kTeamWaves) {}

  MLA_DEVICE int team() const { return team_; }
  MLA_DEVICE int member() const { return member_; }
  MLA_DEVICE int row(int line) const { return team_ * kMmaSize + Mma::line(line); }
  MLA_DEVICE int panel_col(int panel) const {
    return (panel * Shape::kTeamWaves + member_) * kPanelCols;
  }

  // Replaces the wave's part of the scores by the team's sum. The block must have met at a barrier
  // since the last call.
  MLA_DEVICE void add_up(Scores& scores, Shape::ScoreParts& all) const {
    if constexpr (Shape::kTeamWaves == 1) return;
    auto& parts = all[team_];
    MLA_UNROLL
    for (int i = 0; i < kScoreSums * kLaneLines; ++i)
      parts[member_][i / kLaneLines][i % kLaneLines][lane_index()] =
          scores[i / kLaneLines].rows[i % kLaneLines];
    sync_among<Shape::kTeamWaves * kWaveLanes>(Shape::kTeams > 1 ? team_ : 0);
    // The waves agree to the bit: two may add in either order, and more add in the same.
    constexpr bool kIsPair = Shape::kTeamWaves == 2;
    MLA_UNROLL
    for (int turn = kIsPair ? 1 : 0; turn < Shape::kTeamWaves; ++turn) {
      MLA_UNROLL
      for (int i = 0; i < kScoreSums * kLaneLines; ++i) {
        const Quad part =
            parts[kIsPair ? member_ ^ 1 : turn][i / kLaneLines][i % kLaneLines][lane_index()];
        MLA_UNROLL
        for (int col = 0; col < kLaneCols; ++col) {
          float& score = scores[i / kLaneLines].rows[i % kLaneLines].at[col];
          score = turn == 0 ? part.at[col] : score + part.at[col];
        }
      }
    }
  }

  // Advances the softmax, and turns masked scores into probabilities.
  MLA_DEVICE void weigh(Weights& scores, float scale) {
    float factors[kLaneLines];
    bool shrinks = false;
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      float top = scores[line][0];
      MLA_UNROLL
      for (int i = 1; i < kLaneKeys; ++i) top = fmaxf(top, scores[line][i]);
      factors[line] = softmax_[line].raise_max(row_max(top) * scale);
      shrinks |= factors[line] != 1.0F;
    }
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      MLA_UNROLL
      for (float& score : scores[line]) score = softmax_[line].add(score, scale);
    }
    if (!shrinks) [[likely]]
      return;
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) rescale(line, factors[line]);
  }

  // Rounds weights to an operand, and leaves in them what that lost.
  MLA_DEVICE static Operand take_operand(Weights& weights) {
    Operand operand;
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; i += 2) {
        const uint32_t pair = encode_weights(weights[line][i], weights[line][i + 1]);
        operand.lines[line].at[i / 2] = pair;
        weights[line][i] -= T::decode(static_cast<uint16_t>(pair));
        weights[line][i + 1] -= T::decode(pair >> 16);
      }
    }
    return operand;
  }

  // O += P V, where P is the sum of the terms, and V starts at the tile's `value_col`.
  template <int kTerms>
  MLA_DEVICE void add_panel(int panel, const Operand (&terms)[kTerms], const TileChunks& tile,
                            int value_col = 0) {
    Operand values[kQuadValues];
    MLA_UNROLL
    for (int i = 0; i < kLaneLines * 4; ++i) {
      const int line = i / 4;
      const int word = i % 4;
      const int four = (value_col + panel_col(panel)) / kQuadValues + Mma::line(line);
      const Four even = reinterpret_cast<const Four*>(tile[key_of(2 * word)])[four];
      const Four odd = reinterpret_cast<const Four*>(tile[key_of(2 * word + 1)])[four];
      MLA_UNROLL
      for (int t = 0; t < kQuadValues; ++t) {
        values[t].lines[line].at[word] = zip_halves(even.at[t / 2], odd.at[t / 2], t % 2 != 0);
      }
    }
    MLA_UNROLL
    for (const Operand& term : terms) {
      MLA_UNROLL
      for (int t = 0; t < kQuadValues; ++t) Mma::add<T>(out_[panel][t], term, values[t]);
    }
  }

  // kWhole says that rows are aligned and kMaxDv wide.
  template <bool kWhole>
  MLA_DEVICE void store() {
    const RowForm form = RowForm::of<kWhole>(p_);
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      Softmax& softmax = softmax_[line];
      softmax.sum = row_sum(softmax.sum);
      const bool wanted = row(line) < segment_.block.rows;
      if (wanted && member_ == 0 && Mma::group() == 0)
        segment_.store_statistics(p_, s_, row(line), softmax.lse2(), softmax.max);
      const float normalizer =
          softmax.normalizer() * segment_.sink_factor(p_, row(line), softmax.lse2());
      if (segment_.is_partial()) {
        auto* partial = s_.partial<PartialRow>(segment_.partial_row + row(line));
        MLA_UNROLL
        for (int panel = 0; panel < kPanels; ++panel)
          store_partial(line, panel, form.d_v, wanted, *partial);
      } else if (wanted) {
        char* out = p_.out.row(segment_.block.locate(p_, row(line)));
        MLA_UNROLL
        for (int panel = 0; panel < kPanels; ++panel)
          store_whole(line, panel, form, normalizer, out);
      }
    }
  }

 private:
  using Four = Vector<uint32_t, 2>;  // 16-bit values

  // Most AMD GPUs have no conversion to bf16. A weight needs no care for ties, or for NaN, which
  // shows in the sum.
  MLA_DEVICE static uint32_t encode_weights(float low, float high) {
    if constexpr (MLA_GPU_CUDA || !std::is_same_v<T, Bf16>) return T::encode_pair(low, high);
    constexpr uint32_t kHalf = 0x8000;
    return zip_halves(bit_cast<uint32_t>(low) + kHalf, bit_cast<uint32_t>(high) + kHalf, true);
  }

  MLA_DEVICE void rescale(int line, float factor) {
    MLA_UNROLL
    for (auto& panel : out_) {
      MLA_UNROLL
      for (Sum& sum : panel) sum.rows[line] = scaled(sum.rows[line], factor);
    }
  }

  // A lane's `index`th four adjacent columns of a panel.
  MLA_DEVICE int quad_col(int panel, int index) const {
    return panel_col(panel) + kQuadValues * Mma::col(index);
  }

  MLA_DEVICE Quad quad(int line, int panel, int index) const {
    Quad values;
    MLA_UNROLL
    for (int t = 0; t < kQuadValues; ++t) values.at[t] = out_[panel][t].rows[line].at[index];
    return values;
  }

  MLA_DEVICE void store_whole(int line, int panel, RowForm form, float normalizer,
                              char* out) const {
    MLA_UNROLL
    for (int i = 0; i < kLaneCols; ++i) {
      if (quad_col(panel, i) >= form.d_v) continue;
      store_output<T>(form, out, quad_col(panel, i), scaled(quad(line, panel, i), normalizer));
    }
  }

  MLA_DEVICE void store_partial(int line, int panel, int d_v, bool wanted,
                                PartialRow& partial) const {
    static_assert(kPanelCols == PartialRow::kGroupCols, "a panel has one scale");
    // Columns past d_v hold RoPE sums, which must not set the scale.
    float largest = 0;
    MLA_UNROLL
    for (int i = 0; i < kLaneCols * kQuadValues; ++i) {
      const float value = quad(line, panel, i / kQuadValues).at[i % kQuadValues];
      if (quad_col(panel, i / kQuadValues) + i % kQuadValues < d_v)
        largest = fmaxf(largest, fabsf(value));
    }
    const PartialScale scale(row_max(largest));
    if (!wanted) return;
    if (Mma::group() == 0) {
      partial.weights[panel_col(panel) / kPanelCols] = {scale.decode * softmax_[line].normalizer(),
                                                        softmax_[line].lse2()};
    }
    MLA_UNROLL
    for (int i = 0; i < kLaneCols; ++i) {
      *reinterpret_cast<Four*>(&partial.values[quad_col(panel, i)]) =
          rounded<Fp16>(scaled(quad(line, panel, i), scale.encode));
    }
  }

  const Problem& p_;
  const Schedule& s_;
  const Destination& segment_;
  int team_;
  int member_;
  Softmax softmax_[kLaneLines];
  Sum out_[kPanels][kQuadValues] = {};
};

}  // namespace mla::hip
