// The general form of the portable kernel, for any width, layout, format and feature.
//
// wave_group.hpp says how the waves share the work. Smem holds one tile of 32 keys, which the
// barriers in TileProducer::commit protect, and the partial scores. The rows' masks are written
// between the barriers that bring in Q and those of the first KV tile.
//
// kQuantized is for calls with any buffer of fewer than 16 bits a value. Their tiles are exact, but
// may lack a factor of each scale (see Residues), which is applied to the scores and probabilities
// instead.
#pragma once

#include "kernels/hip/general/producer.hpp"
#include "kernels/hip/mask_scan.hpp"
#include "kernels/hip/wave_group.hpp"

namespace mla::gpu::hip {

template <class T, class Shape, bool kQuantized>
class GeneralAttention {
  using Accumulator = GroupAccumulator<T, Shape, kMaxDv>;

 public:
  struct SharedStorage {
    MaskedTile tile;
    RowView views[Shape::kRows];
    typename Accumulator::SharedStorage accumulator;
    BlockScheduler scheduler;
    MaskScan<Shape::kRows, Shape::kThreads> mask;
  };

  static constexpr StageChoice kStageChoice{};

  MLA_DEVICE static void serve(const Call& call, int worker, int member) {
    auto& smem = smem_as<SharedStorage>();
    smem.scheduler.template for_each_split<true>(call, worker, member, [&]() MLA_INLINE_LAMBDA {
      GeneralAttention(unhoisted_first_parameter(call).p, smem).run(call);
    });
  }

 private:
  static_assert(Shape::kRows <= kTileRows, "the queries come in as one tile");
  using Producer = TileProducer<T, Shape::kThreads, kQuantized>;

  // The waves of a group take slices of the depth in turn.
  static constexpr int kSliceSteps = 2;
  static constexpr int kSlices = ceil_div(kMaxDqk / kMmaDepth / kSliceSteps, Shape::kGroupWaves);

  MLA_DEVICE GeneralAttention(const Problem& p, SharedStorage& smem)
      : p_(p),
        split_(smem.scheduler.split),
        smem_(smem),
        scale_log2_(p.scale_log2),
        accumulator_(smem_.accumulator, role_) {}

  MLA_DEVICE void run(const Call& call) {
    if (uniform(split_.has_keys() ? 1 : 0) != 0) {
      load_queries();
      if (thread_index() < Shape::kRows)
        smem_.views[thread_index()] = split_.view(p_, thread_index());
    }
    int turn = 0;  // counts the caches, or with an fp16 mask the stretches
    MLA_NO_UNROLL
    for (bool has_more = true; has_more; ++turn) {
      has_more = has_fp16_mask(p_) ? smem_.mask.next_stretch(p_, smem_.scheduler, turn == 0)
                                   : turn + 1 < p_.source_count;
      const int source = turn > 0 && p_.source_count > 1 ? 1 : 0;
      mainloop(p_.sources[source], split_.runs[source]);
    }
    const Call& fresh = unhoisted_first_parameter(call);
    accumulator_.epilogue(Epilogue<false>{
        fresh.p, fresh.s, split_, {fresh.p.rounding, fresh.p.aligned, fresh.p.d_v}, cache_scale_});
  }

  MLA_DEVICE int first_step(int slice) const {
    return (slice * Shape::kGroupWaves + role_.member()) * kSliceSteps;
  }

  MLA_DEVICE bool has_slice(int slice) const { return first_step(slice) * kMmaDepth < p_.d_qk; }

  MLA_DEVICE void mainloop(const KeySource& source, const KeyRun& run) {
    int key = uniform(run.begin);
    const int end = uniform(run.end);
    if (key >= end) return;
    if constexpr (kQuantized) enter_cache(source.rows);
    int position = fetch_keys(source, run, key);
    while (key < end) {
      producer_.commit(p_, smem_.tile);
      const int first_position = position;
      position = fetch_keys(source, run, key += kTileRows);
      Scores scores[1];
      score(scores[0]);
      apply_softmax(scores, first_position);
      accumulate();
    }
  }

  // Tiles lack a cache's per-tensor scale, so the output is accumulated in units of that scale.
  MLA_DEVICE void enter_cache(const QuantizedTensor& keys) {
    const float scale = WholeScale(keys).magnitude;
    if (p_.source_count > 1) accumulator_.scale_output(cache_scale_ / scale);
    cache_scale_ = scale;
    scale_log2_ = max(p_.scale_log2 * WholeScale(p_.q).magnitude * scale, kMinLogitScale);
  }

  MLA_DEVICE void load_queries() {
    producer_.fetch(p_, p_.q, split_.block.locate(p_, Producer::row()),
                    Producer::row() < split_.block.rows, false);
    producer_.commit(p_, smem_.tile);
    MLA_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      if (!has_slice(slice)) break;
      MLA_UNROLL
      for (int step = 0; step < kSliceSteps; ++step)
        q_[slice][step] = smem_.tile.rows.read_keys(role_.first_row(0), first_step(slice), step);
    }
  }

  // Starts loading the tile at `key`, and returns its first position. With block lists, it first
  // moves `key` past blocks that have no visible key.
  MLA_DEVICE int fetch_keys(const KeySource& source, const KeyRun& run, int& key) {
    KeyRun keys = split_.from(p_, run, key);
    while (keys.empty() && key < run.end) keys = split_.from(p_, run, key += kTileRows);
    const KeySlot slot = source.locate(keys, keys.begin + Producer::row(), p_.faults);
    producer_.fetch(p_, source.rows,
                    {slot.page, slot.token, p_.kv_repeats.quotient(split_.block.kv_head)},
                    slot.present(), !kQuantized && !p_.has_cache());
    key = uniform(key);
    return uniform(keys.begin);
  }

  MLA_DEVICE void score(Scores& scores) const {
    const MaskedTile& tile = smem_.tile;
    start_scores(scores, tile.key_masks);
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

  MLA_DEVICE void apply_softmax(Scores (&scores)[1], int first_key) {
    const bool has_logits = p_.bias.exists() || p_.softcap_log2 > 0;
    accumulator_.apply_softmax(scores, Logits(p_, has_logits ? 1 : scale_log2_),
                               [&](int row, LineWeights& line) MLA_INLINE_LAMBDA {
                                 hide_unseen(line, smem_.views[row], first_key);
                                 if (has_logits) to_logits(row, first_key, line);
                               });
  }

  // Turns scores into logits, with any cap and bias. The loop rotates the array instead of being
  // unrolled, to keep the code small.
  MLA_DEVICE void to_logits(int row, int first_key, LineWeights& scores) const {
    const bool is_mixed =
        p_.bias.exists() && (!has_fp16_mask(p_) || smem_.mask.is_mixed(first_key));
    MLA_NO_UNROLL
    for (int turn = 0; turn < kLaneKeys; ++turn) {
      float logit = scores[0] * scale_log2_;
      if (p_.softcap_log2 > 0 && logit != -kInfinity)
        logit = soft_capped(logit, p_.softcap_log2, [](float x) { return fast_exp2(x); });
      if (is_mixed && logit != -kInfinity)
        logit = split_.add_bias(p_, logit, row, first_key + key_of(turn));
      MLA_UNROLL
      for (int i = 1; i < kLaneKeys; ++i) scores[i - 1] = scores[i];
      scores[kLaneKeys - 1] = logit;
    }
  }

  MLA_DEVICE void accumulate() {
    if constexpr (kQuantized) {
      accumulator_.accumulate_scaled(smem_.tile, p_.d_v);
    } else {
      accumulator_.accumulate(smem_.tile.rows, p_.has_cache() ? 0 : kSeparateCols, p_.d_v,
                              p_.d_v < kMinAveragingCols,
                              [](int /*col*/, LineWeights& factors) MLA_INLINE_LAMBDA {
                                MLA_UNROLL
                                for (float& factor : factors) factor = 1;
                              });
    }
  }

  const Problem& p_;
  const Split& split_;
  SharedStorage& smem_;
  Role<Shape> role_;
  float scale_log2_;
  float cache_scale_ = 1;
  Producer producer_;
  Operand q_[kSlices][kSliceSteps] = {};
  Accumulator accumulator_;
};

}  // namespace mla::gpu::hip
