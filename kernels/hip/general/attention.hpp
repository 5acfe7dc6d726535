// Attention for any width, layout, format and feature.
//
// team.hpp says how the waves share the work. Shared memory holds one tile of 32 keys, which the
// barriers in TileLoader::commit protect, and the parts of the scores. The rows' views are written
// between the barriers that bring in the queries and those of the first tile.
//
// kQuantized is for calls with any buffer of less than 16 bits. Their tiles are exact, but may lack
// a factor of each scale (see Residues), which is then applied to scores and probabilities.
#pragma once

#include "kernels/hip/general/producer.hpp"
#include "kernels/hip/scheduler.hpp"
#include "kernels/hip/wave_group.hpp"

namespace mla::gpu::hip {

template <class T, class Shape, bool kQuantized>
class GeneralAttention {
  using Sums = TeamSums<T, Shape, kMaxDv>;

 public:
  struct Shared {
    FlooredTile tile;
    RowView views[Shape::kRows];
    Sums::Shared sums;
    SharedWalk walk;
  };

  static constexpr size_t kStageBytes = 0;

  MLA_DEVICE static void serve(const Call& call, int worker, int member) {
    auto& shared = shared_memory<Shared>();
    shared.walk.template for_each_segment<true>(call, worker, member, [&]() MLA_INLINE_LAMBDA {
      GeneralAttention(unhoisted_first_parameter(call).p, shared).run(call);
    });
  }

 private:
  static_assert(Shape::kRows <= kTileRows, "the queries come in as one tile");
  using Loader = TileLoader<T, Shape::kThreads, kQuantized>;

  // The waves of a team take slices of the depth in turn.
  static constexpr int kSliceSteps = 2;
  static constexpr int kSlices = ceil_div(kMaxDqk / kMmaDepth / kSliceSteps, Shape::kTeamWaves);

  MLA_DEVICE GeneralAttention(const Problem& p, Shared& shared)
      : p_(p),
        segment_(shared.walk.segment),
        shared_(shared),
        scale_log2_(p.scale_log2),
        sums_(shared_.sums, role_) {}

  MLA_DEVICE void run(const Call& call) {
    if (uniform(segment_.has_keys() ? 1 : 0) != 0) {
      load_queries();
      if (thread_index() < Shape::kRows)
        shared_.views[thread_index()] = segment_.view(p_, thread_index());
    }
    MLA_NO_UNROLL
    for (int source = 0; source < p_.source_count; ++source)
      attend(p_.sources[source], segment_.runs[source]);
    const Call& fresh = unhoisted_first_parameter(call);
    sums_.store({fresh.p,
                 fresh.s,
                 segment_,
                 {fresh.p.rounding, fresh.p.aligned, fresh.p.d_v},
                 cache_scale_});
  }

  MLA_DEVICE int first_step(int slice) const {
    return (slice * Shape::kTeamWaves + role_.member()) * kSliceSteps;
  }

  MLA_DEVICE bool has_slice(int slice) const { return first_step(slice) * kMmaDepth < p_.d_qk; }

  MLA_DEVICE void attend(const KeySource& source, const KeyRun& run) {
    int key = uniform(run.begin);
    const int end = uniform(run.end);
    if (key >= end) return;
    if constexpr (kQuantized) enter_cache(source.rows);
    int position = fetch_keys(source, run, key);
    while (key < end) {
      loader_.commit(p_, shared_.tile);
      const int first_position = position;
      position = fetch_keys(source, run, key += kTileRows);
      Scores scores[1];
      score(scores[0]);
      weigh(scores, first_position);
      accumulate();
    }
  }

  // Tiles lack a cache's WholeScale, so the output is accumulated in units of it.
  MLA_DEVICE void enter_cache(const CodedTensor& keys) {
    const float scale = WholeScale(keys).magnitude;
    if (p_.source_count > 1) sums_.scale_output(cache_scale_ / scale);
    cache_scale_ = scale;
    scale_log2_ = greater(p_.scale_log2 * WholeScale(p_.q).magnitude * scale, kLeastLogitScale);
  }

  MLA_DEVICE void load_queries() {
    loader_.fetch(p_, p_.q, segment_.block.locate(p_, Loader::row()),
                  Loader::row() < segment_.block.rows, false);
    loader_.commit(p_, shared_.tile);
    MLA_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      if (!has_slice(slice)) break;
      MLA_UNROLL
      for (int step = 0; step < kSliceSteps; ++step)
        q_[slice][step] = shared_.tile.rows.read_keys(role_.first_row(0), first_step(slice), step);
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
    key = uniform(key);
    return uniform(keys.begin);
  }

  MLA_DEVICE void score(Scores& scores) const {
    const FlooredTile& tile = shared_.tile;
    start_scores(scores, tile.floors);
    MLA_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      if (!has_slice(slice)) break;
      Scores terms = {};
      MLA_UNROLL
      for (int i = 0; i < kSliceSteps * kScoreSums; ++i) {
        const int step = i / kScoreSums;
        const int sum = i % kScoreSums;
        Mma::add<T>(kQuantized ? terms[sum] : scores[sum], q_[slice][step],
                    tile.rows.read_keys(sum * kMmaSize, first_step(slice), step));
      }
      if constexpr (kQuantized) {
        const float* residues = tile.residues.at[first_step(slice) / kResidueSteps];
        add_scaled(scores, terms, [&](int key) { return residues[key]; });
      }
    }
  }

  MLA_DEVICE void weigh(Scores (&scores)[1], int first_key) {
    sums_.weigh(scores, Logits(p_, p_.bias.exists() ? 1 : scale_log2_),
                [&](int row, LineWeights& line) MLA_INLINE_LAMBDA {
                  hide_unseen(line, shared_.views[row], first_key);
                  if (p_.bias.exists()) add_bias(row, first_key, line);
                });
  }

  // Turns scores into logits. As a loop that rotates them, to stay small.
  MLA_DEVICE void add_bias(int row, int first_key, LineWeights& scores) const {
    MLA_NO_UNROLL
    for (int turn = 0; turn < kLaneKeys; ++turn) {
      float logit = scores[0] * scale_log2_;
      if (logit != -kInfinity) logit = segment_.add_bias(p_, logit, row, first_key + key_of(turn));
      MLA_UNROLL
      for (int i = 1; i < kLaneKeys; ++i) scores[i - 1] = scores[i];
      scores[kLaneKeys - 1] = logit;
    }
  }

  MLA_DEVICE void accumulate() {
    if constexpr (kQuantized) {
      sums_.accumulate_scaled(shared_.tile, p_.d_v);
    } else {
      sums_.accumulate(shared_.tile.rows, p_.has_cache() ? 0 : kSeparateCols, p_.d_v,
                       p_.d_v < kLeastAveragingCols,
                       [](int /*col*/, LineWeights& factors) MLA_INLINE_LAMBDA {
                         MLA_UNROLL
                         for (float& factor : factors) factor = 1;
                       });
    }
  }

  const Problem& p_;
  const Segment& segment_;
  Shared& shared_;
  Role<Shape> role_;
  float scale_log2_;
  float cache_scale_ = 1;
  Loader loader_;
  Operand q_[kSlices][kSliceSteps] = {};
  Sums sums_;
};

}  // namespace mla::gpu::hip
