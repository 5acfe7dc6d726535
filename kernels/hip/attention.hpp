// Flash attention over a small matrix instruction, for any width, layout and page size.
//
// team.hpp says how the waves share the work. Shared memory holds one tile of 32 keys, which the
// barriers in TileLoader::commit protect, and the parts of the scores. The rows' views are written
// between the barriers that bring in the queries and those of the first tile.
//
// kQuantized is for calls with any buffer of less than 16 bits. Their tiles are exact, but may lack
// a factor of each scale (see Tile), which is then applied to scores and probabilities.
#pragma once

#include "kernels/common/walker.hpp"
#include "kernels/hip/tile_loader.hpp"

namespace mla::hip {

template <class T, class Shape, bool kQuantized>
class BlockAttention {
 public:
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kRows = Shape::kRows;

  struct Shared {
    Tile tile;
    RowView views[kRows];
    Shape::ScoreParts parts;
  };

  MLA_DEVICE static void serve(const Problem& p, const Schedule& s) {
    SegmentWalker walker(p, s, static_cast<int>(blockIdx.y));
    Segment segment;
    while (walker.next(p, s, static_cast<int>(blockIdx.x), segment)) {
      if (segment.block.rows > 0) BlockAttention(p, s, segment).run();
    }
  }

 private:
  using Wave = TeamMember<T, Shape>;
  using Loader = TileLoader<T, Shape::kThreads, kQuantized>;

  static constexpr int kDepthSteps = ceil_div(kMaxDqk / kMmaDepth, Shape::kTeamWaves);

  MLA_DEVICE BlockAttention(const Problem& p, const Schedule& s, const Segment& segment)
      : p_(p),
        segment_(segment),
        shared_(shared_memory<Shared>()),
        scale_log2_(p.scale_log2),
        wave_(p, s, segment) {}

  MLA_DEVICE void run() {
    if (segment_.has_keys()) {
      load_queries();
      if (thread_index() < Shape::kRows)
        shared_.views[thread_index()] = segment_.view(p_, thread_index());
    }
    MLA_NO_UNROLL
    for (int source = 0; source < p_.source_count; ++source)
      attend(p_.sources[source], segment_.run(source));
    wave_.template store<false>();
  }

  MLA_DEVICE int depth_col(int step) const {
    return (step * Shape::kTeamWaves + wave_.member()) * kMmaDepth;
  }

  MLA_DEVICE int value_col() const { return kQuantized || p_.has_cache() ? 0 : kSeparateCols; }

  MLA_DEVICE Operand read_rows(int first_row, int col) const {
    return read_operand(shared_.tile.chunks, first_row, col / kChunkValues + Mma::group());
  }

  MLA_DEVICE void attend(const KeySource& source, const KeyRun& run) {
    if (run.empty()) return;
    int key = run.begin;
    int position = fetch_keys(source, run, key);
    while (key < run.end) {
      has_residues_ = loader_.commit(p_, shared_.tile);
      const int first_position = position;
      position = fetch_keys(source, run, key += kTileRows);
      Scores scores = {};
      score(scores);
      Weights weights;
      weigh(scores, first_position, weights);
      accumulate(weights);
    }
  }

  MLA_DEVICE void load_queries() {
    if constexpr (kQuantized) scale_log2_ *= SplitScale(p_.q.whole_scale()).residue;
    MLA_NO_UNROLL
    for (int first = 0; first < Shape::kRows; first += kTileRows) {
      const int mine = first + Loader::row();
      loader_.fetch(p_, p_.q, segment_.block.locate(p_, mine), mine < segment_.block.rows, false);
      loader_.commit(p_, shared_.tile);
      const int within = wave_.team() * kMmaSize - first;
      if (within < 0 || within >= kTileRows) continue;
      MLA_UNROLL
      for (int step = 0; step < kDepthSteps; ++step) {
        if (depth_col(step) < p_.d_qk) q_[step] = read_rows(within, depth_col(step));
      }
    }
  }

  // Moves `key` past the blocks of a list that have nothing to see. Returns the tile's position.
  MLA_DEVICE int fetch_keys(const KeySource& source, const KeyRun& run, int& key) {
    KeyRun keys = segment_.from(p_, run, key);
    while (keys.empty() && key < run.end) keys = segment_.from(p_, run, key += kTileRows);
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

  MLA_DEVICE void score(Scores& scores) {
    MLA_UNROLL
    for (int sum = 0; sum < kScoreSums; ++sum) {
      MLA_UNROLL
      for (int step = 0; step < kDepthSteps; ++step) {
        if (depth_col(step) < p_.d_qk) add_step(scores[sum], sum, step);
      }
    }
    wave_.add_up(scores, shared_.parts);
  }

  // Masks the scores, advances the softmax and gives the probabilities.
  MLA_DEVICE void weigh(const Scores& scores, int first_key, Weights& weights) {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      const auto visible = static_cast<uint32_t>(shared_.views[wave_.row(line)].seen(first_key));
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const bool seen = shared_.tile.present[key_of(i)] != 0 && (visible >> key_of(i) & 1U) != 0;
        weights[line][i] = seen ? scores[i / kLaneCols].rows[line].at[i % kLaneCols] : -kInfinity;
      }
      if (p_.bias.exists()) add_bias(line, first_key, weights[line]);
    }
    wave_.weigh(weights, p_.bias.exists() ? 1 : scale_log2_);
  }

  // Turns scores into logits. As a loop that rotates them, to stay small.
  MLA_DEVICE void add_bias(int line, int first_key, float (&scores)[kLaneKeys]) const {
    MLA_NO_UNROLL
    for (int turn = 0; turn < kLaneKeys; ++turn) {
      float logit = scores[0] * scale_log2_;
      if (logit != -kInfinity)
        logit = segment_.add_bias(p_, logit, wave_.row(line), first_key + key_of(turn));
      MLA_UNROLL
      for (int i = 1; i < kLaneKeys; ++i) scores[i - 1] = scores[i];
      scores[kLaneKeys - 1] = logit;
    }
  }

  MLA_DEVICE void accumulate(Weights& weights) {
    if (!has_residues_) {
      const Operand operand = Wave::take_operand(weights);
      MLA_UNROLL
      for (int panel = 0; panel < Wave::kPanels; ++panel) add_panel<1>(panel, {operand});
      return;
    }
    // A row's largest weight is no longer a round 1, so it takes two operands to stay accurate.
    MLA_UNROLL
    for (int panel = 0; panel < Wave::kPanels; ++panel) {
      Weights mine;
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const float residue = shared_.tile.residue(key_of(i), wave_.panel_col(panel));
        MLA_UNROLL
        for (int line = 0; line < kLaneLines; ++line) mine[line][i] = weights[line][i] * residue;
      }
      add_panel<2>(panel, {Wave::take_operand(mine), Wave::take_operand(mine)});
    }
  }

  template <int kTerms>
  MLA_DEVICE void add_panel(int panel, const Operand (&terms)[kTerms]) {
    if (wave_.panel_col(panel) < p_.d_v)
      wave_.add_panel(panel, terms, shared_.tile.chunks, value_col());
  }

  const Problem& p_;
  const Segment& segment_;
  Shared& shared_;
  float scale_log2_;
  bool has_residues_ = false;
  Loader loader_;
  Operand q_[kDepthSteps];
  Wave wave_;
};

}  // namespace mla::hip
