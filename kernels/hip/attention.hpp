// Flash attention over a small matrix instruction, for any width, layout and page size.
//
// A block is kTeams teams of kTeamWaves waves, and a team owns 16 query rows. Its waves share out
// the depth of Q K^T, add up their parts, each do the same softmax, and share out the columns of O.
// Q, P and O stay in registers.
//
// Shared memory holds one tile of 32 keys, which the barriers in TileLoader::commit protect, and
// the parts of the scores, which are written before the barrier in score() and read after it. The
// rows' views are written between the barriers that bring in the queries and those of the first
// tile.
//
// kQuantized is for calls with any buffer of less than 16 bits. Their tiles are exact, but may lack
// a factor of each scale (see Tile), which is then applied to scores and probabilities.
#pragma once

#include "kernels/common/launch_order.hpp"
#include "kernels/common/store.hpp"
#include "kernels/common/walker.hpp"
#include "kernels/hip/partials.hpp"
#include "kernels/hip/tile_loader.hpp"

namespace mla::hip {

template <int kTeamCount, int kWavesPerTeam>
struct BlockShape {
  static constexpr int kTeams = kTeamCount;
  static constexpr int kTeamWaves = kWavesPerTeam;
  static constexpr int kThreads = kTeams * kTeamWaves * kWaveLanes;
  static constexpr int kRows = kTeams * kMmaSize;
  static constexpr int kScoreSums = Tile::kRows / kMmaSize;

  struct Shared {
    Tile tile;
    RowView views[kRows];
    Quad parts[kTeams][kTeamWaves][kScoreSums][kLaneLines][kWaveLanes];
  };
  static constexpr size_t kSharedBytes = sizeof(Shared);
  static_assert(kSharedBytes <= size_t{64} * 1024, "gfx90a and gfx942 have 64 KiB of LDS");
};

template <class T, class Shape, bool kQuantized>
class BlockAttention {
 public:
  MLA_DEVICE BlockAttention(const Problem& p, const Schedule& s, const Segment& segment)
      : p_(p),
        s_(s),
        segment_(segment),
        shared_(shared_memory<typename Shape::Shared>()),
        team_(wave_index() / Shape::kTeamWaves),
        member_(wave_index() % Shape::kTeamWaves),
        scale_log2_(p.scale_log2) {}

  MLA_DEVICE void run() {
    if (segment_.has_keys()) {
      load_queries();
      if (thread_index() < Shape::kRows)
        shared_.views[thread_index()] = segment_.view(p_, thread_index());
    }
    MLA_NO_UNROLL
    for (int source = 0; source < p_.source_count; ++source)
      attend(p_.sources[source], segment_.run(source));
    store();
  }

 private:
  using Four = Vector<uint32_t, 2>;  // 16-bit values
  using Loader = TileLoader<T, Shape::kThreads, kQuantized>;
  static constexpr int kLaneKeys = Shape::kScoreSums * kLaneCols;
  using Weights = float[kLaneLines][kLaneKeys];

  // A lane reads 4 adjacent values of each of 8 keys, and transposes them into four operands. So a
  // panel is four sums, and column c of sum t is the panel's column 4c + t.
  static constexpr int kPanelCols = kQuadValues * kMmaSize;
  static constexpr int kPanels = kMaxDv / kPanelCols / Shape::kTeamWaves;
  static constexpr int kDepthSteps = ceil_div(kMaxDqk / kMmaDepth, Shape::kTeamWaves);

  MLA_DEVICE int row(int line) const { return team_ * kMmaSize + Mma::line(line); }
  MLA_DEVICE int depth_col(int step) const {
    return (step * Shape::kTeamWaves + member_) * kMmaDepth;
  }
  MLA_DEVICE int panel_col(int panel) const {
    return (panel * Shape::kTeamWaves + member_) * kPanelCols;
  }

  MLA_DEVICE int value_col() const { return kQuantized || p_.has_cache() ? 0 : kSeparateCols; }

  // The key of a lane's score `index`, counting through both sums.
  MLA_DEVICE static int key_of(int index) {
    return index / kLaneCols * kMmaSize + Mma::col(index % kLaneCols);
  }

  MLA_DEVICE Operand read_rows(int first_row, int col) const {
    Operand operand;
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      operand.lines[line] =
          shared_.tile.chunks[first_row + Mma::line(line)][col / kChunkValues + Mma::group()];
    }
    return operand;
  }

  MLA_DEVICE void attend(const KeySource& source, const KeyRun& run) {
    if (run.empty()) return;
    int key = run.begin;
    int position = fetch_keys(source, run, key);
    while (key < run.end) {
      has_residues_ = loader_.commit(p_, shared_.tile);
      const int first_position = position;
      position = fetch_keys(source, run, key += Tile::kRows);
      Sum scores[Shape::kScoreSums];
      score(scores);
      Weights weights;
      weigh(scores, first_position, weights);
      accumulate(weights);
    }
  }

  MLA_DEVICE void load_queries() {
    if constexpr (kQuantized) scale_log2_ *= SplitScale(p_.q.whole_scale()).residue;
    MLA_NO_UNROLL
    for (int first = 0; first < Shape::kRows; first += Tile::kRows) {
      const int mine = first + Loader::row();
      loader_.fetch(p_, p_.q, segment_.block.locate(p_, mine), mine < segment_.block.rows, false);
      loader_.commit(p_, shared_.tile);
      const int within = team_ * kMmaSize - first;
      if (within < 0 || within >= Tile::kRows) continue;
      MLA_UNROLL
      for (int step = 0; step < kDepthSteps; ++step) {
        if (depth_col(step) < p_.d_qk) q_[step] = read_rows(within, depth_col(step));
      }
    }
  }

  // Moves `key` past the blocks of a list that have nothing to see. Returns the tile's position.
  MLA_DEVICE int fetch_keys(const KeySource& source, const KeyRun& run, int& key) {
    KeyRun keys = segment_.from(p_, run, key);
    while (keys.empty() && key < run.end) keys = segment_.from(p_, run, key += Tile::kRows);
    const KeySlot slot = source.locate(keys, keys.begin + Loader::row(), p_.faults);
    loader_.fetch(p_, source.rows,
                  {slot.page, slot.token, p_.kv_repeats.quotient(segment_.block.kv_head)},
                  slot.present(), !kQuantized && !p_.has_cache());
    return keys.begin;
  }

  // Adds one step of the product with the 16 keys of a sum.
  MLA_DEVICE void add_step(Sum& part, int sum, int step) const {
    const Operand keys = read_rows(sum * kMmaSize, depth_col(step));
    if (!has_residues_) {
      Mma::add<T>(part, q_[step], keys);
      return;
    }
    Sum term{};
    Mma::add<T>(term, q_[step], keys);
    MLA_UNROLL
    for (int col = 0; col < kLaneCols; ++col) {
      const float residue = shared_.tile.residue(key_of(sum * kLaneCols + col), depth_col(step));
      MLA_UNROLL
      for (int line = 0; line < kLaneLines; ++line)
        part.rows[line].at[col] += term.rows[line].at[col] * residue;
    }
  }

  MLA_DEVICE void score(Sum (&scores)[Shape::kScoreSums]) {
    auto& parts = shared_.parts[team_];
    MLA_UNROLL
    for (int sum = 0; sum < Shape::kScoreSums; ++sum) {
      Sum part{};
      MLA_UNROLL
      for (int step = 0; step < kDepthSteps; ++step) {
        if (depth_col(step) < p_.d_qk) add_step(part, sum, step);
      }
      MLA_UNROLL
      for (int line = 0; line < kLaneLines; ++line) {
        parts[member_][sum][line][lane_index()] = part.rows[line];
      }
      scores[sum] = {};
    }
    __syncthreads();
    // Every wave adds in the same order, so that they agree to the bit.
    MLA_UNROLL
    for (int wave = 0; wave < Shape::kTeamWaves; ++wave) {
      MLA_UNROLL
      for (int i = 0; i < Shape::kScoreSums * kLaneLines; ++i) {
        const Quad part = parts[wave][i / kLaneLines][i % kLaneLines][lane_index()];
        MLA_UNROLL
        for (int col = 0; col < kLaneCols; ++col) {
          scores[i / kLaneLines].rows[i % kLaneLines].at[col] += part.at[col];
        }
      }
    }
  }

  // Masks the scores, advances the softmax and gives the probabilities.
  MLA_DEVICE void weigh(const Sum (&scores)[Shape::kScoreSums], int first_key, Weights& weights) {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      const auto visible = static_cast<uint32_t>(shared_.views[row(line)].seen(first_key));
      float masked[kLaneKeys];
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const bool seen = shared_.tile.present[key_of(i)] != 0 && (visible >> key_of(i) & 1U) != 0;
        masked[i] = seen ? scores[i / kLaneCols].rows[line].at[i % kLaneCols] : -kInfinity;
      }
      const float scale = p_.bias.exists() ? add_bias(line, first_key, masked) : scale_log2_;
      float top = -kInfinity;
      MLA_UNROLL
      for (const float score : masked) top = fmaxf(top, score);
      rescale(line, softmax_[line].raise_max(row_max(top) * scale));
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) weights[line][i] = softmax_[line].add(masked[i], scale);
    }
  }

  // Turns scores into logits, whose scale it returns. As a loop that rotates them, to stay small.
  MLA_DEVICE float add_bias(int line, int first_key, float (&scores)[kLaneKeys]) const {
    MLA_NO_UNROLL
    for (int turn = 0; turn < kLaneKeys; ++turn) {
      float logit = scores[0] * scale_log2_;
      if (logit != -kInfinity)
        logit = segment_.add_bias(p_, logit, row(line), first_key + key_of(turn));
      MLA_UNROLL
      for (int i = 1; i < kLaneKeys; ++i) scores[i - 1] = scores[i];
      scores[kLaneKeys - 1] = logit;
    }
    return 1;
  }

  // Rounds weights to an operand, and leaves in them what that lost.
  MLA_DEVICE static Operand take_operand(Weights& weights) {
    Operand operand;
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; i += 2) {
        const uint32_t pair = T::encode_pair(weights[line][i], weights[line][i + 1]);
        operand.lines[line].at[i / 2] = pair;
        weights[line][i] -= T::decode(static_cast<uint16_t>(pair));
        weights[line][i + 1] -= T::decode(pair >> 16);
      }
    }
    return operand;
  }

  MLA_DEVICE void rescale(int line, float factor) {
    if (factor == 1.0F) return;
    MLA_UNROLL
    for (auto& panel : out_) {
      MLA_UNROLL
      for (Sum& sum : panel) sum.rows[line] = scaled(sum.rows[line], factor);
    }
  }

  MLA_DEVICE void accumulate(Weights& weights) {
    if (!has_residues_) {
      const Operand operand = take_operand(weights);
      MLA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) add_panel<1>(panel, {operand});
      return;
    }
    // A row's largest weight is no longer a round 1, so it takes two operands to stay accurate.
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Weights mine;
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const float residue = shared_.tile.residue(key_of(i), panel_col(panel));
        MLA_UNROLL
        for (int line = 0; line < kLaneLines; ++line) mine[line][i] = weights[line][i] * residue;
      }
      add_panel<2>(panel, {take_operand(mine), take_operand(mine)});
    }
  }

  template <int kTerms>
  MLA_DEVICE void add_panel(int panel, const Operand (&terms)[kTerms]) {
    if (panel_col(panel) >= p_.d_v) return;
    Operand values[kQuadValues];
    MLA_UNROLL
    for (int i = 0; i < kLaneLines * 4; ++i) {
      const int line = i / 4;
      const int word = i % 4;
      const int four = (value_col() + panel_col(panel)) / kQuadValues + Mma::line(line);
      const Four even = reinterpret_cast<const Four*>(shared_.tile.chunks[key_of(2 * word)])[four];
      const Four odd =
          reinterpret_cast<const Four*>(shared_.tile.chunks[key_of(2 * word + 1)])[four];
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

  MLA_DEVICE void store() {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      Softmax& softmax = softmax_[line];
      softmax.sum = row_sum(softmax.sum);
      const bool wanted = row(line) < segment_.block.rows;
      if (wanted && member_ == 0 && Mma::group() == 0)
        segment_.store_statistics(p_, s_, row(line), softmax.lse2(), softmax.max);
      const float normalizer =
          softmax.normalizer() * segment_.sink_factor(p_, row(line), softmax.lse2());
      MLA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        if (segment_.is_partial()) {
          store_partial(line, panel, wanted);
        } else if (wanted) {
          store_whole(line, panel, normalizer);
        }
      }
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

  MLA_DEVICE void store_whole(int line, int panel, float normalizer) const {
    char* out = p_.out.row(segment_.block.locate(p_, row(line)));
    MLA_UNROLL
    for (int i = 0; i < kLaneCols; ++i) {
      if (quad_col(panel, i) >= p_.d_v) continue;
      store_output<T>(p_, out, quad_col(panel, i), scaled(quad(line, panel, i), normalizer));
    }
  }

  MLA_DEVICE void store_partial(int line, int panel, bool wanted) const {
    static_assert(kPanelCols == PartialRow::kGroupCols, "a panel has one scale");
    // Columns past d_v hold RoPE sums, which must not set the scale.
    float largest = 0;
    MLA_UNROLL
    for (int i = 0; i < kLaneCols * kQuadValues; ++i) {
      const float value = quad(line, panel, i / kQuadValues).at[i % kQuadValues];
      if (quad_col(panel, i / kQuadValues) + i % kQuadValues < p_.d_v)
        largest = fmaxf(largest, fabsf(value));
    }
    const PartialScale scale(row_max(largest));
    if (!wanted) return;
    PartialRow& partial = *s_.partial<PartialRow>(segment_.partial_row + row(line));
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
  const Segment& segment_;
  Shape::Shared& shared_;
  int team_;
  int member_;
  float scale_log2_;
  bool has_residues_ = false;
  Loader loader_;
  Operand q_[kDepthSteps];
  Softmax softmax_[kLaneLines];
  Sum out_[kPanels][kQuadValues] = {};
};

template <class T, class Shape, bool kQuantized>
__global__ __launch_bounds__(Shape::kThreads) void attention_kernel(
    const MLA_GRID_CONSTANT Problem p, const Schedule s) {
  wait_for_prior_kernel();
  allow_next_kernel();
  SegmentWalker walker(p, s, static_cast<int>(blockIdx.y));
  Segment segment;
  while (walker.next(p, s, static_cast<int>(blockIdx.x), segment)) {
    if (segment.block.rows > 0) BlockAttention<T, Shape, kQuantized>(p, s, segment).run();
  }
}

}  // namespace mla::hip
