// The tuned forms of the portable kernel, for the widths that models have and for whole, aligned
// rows. With those known, the mainloop has few branches and constant addresses. The Producer
// parameter says how keys are stored and loaded.
//
// wave_group.hpp says how the waves share the work. Smem holds the KV stages and the partial
// scores. It also holds what would only take up registers: the tile scheduler, the rows' masks and
// the addresses of the coming keys. Each of those is written between two barriers.
//
// Waves either keep P in their groups or share it, and keys either pass through registers, as on
// AMD GPUs, or are copied asynchronously. Each of those four cases has a mainloop, and so has each
// kind of specialized wave.
#pragma once

#include "kernels/hip/mask_scan.hpp"
#include "kernels/hip/tuned/qk_product.hpp"

namespace mla::gpu::hip {

// With kTakesMask, every call has an fp16 bias. That is a form of its own, since the code for it
// costs the mainloop registers.
template <class T, class Shape, class Producer, class Accumulator, bool kTakesMask>
class TunedAttention {
  static constexpr int kFetchers = Shape::kPvWaves * kWaveLanes;
  using Addresses = KeyAddresses<Producer, kFetchers>;
  using Product = QkProduct<T, Shape, Producer, Accumulator::kSharesP>;

 public:
  // NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the stages must be last
  struct SharedStorage {
    RowView views[Shape::kRows];
    typename Accumulator::SharedStorage accumulator;
    typename Product::SharedStorage queries;
    typename Addresses::Entries addresses;
    BlockScheduler scheduler;
    std::conditional_t<kTakesMask, MaskScan<Shape::kRows, Shape::kThreads>, Nothing> mask;
    typename Producer::Stages stages;  // this is last, since a launch may allocate fewer stages
  };

  static constexpr StageChoice kStageChoice = Producer::kStageChoice;

  MLA_DEVICE static void serve(const Call& call, int worker, int member) {
    auto& smem = smem_as<SharedStorage>();
    smem.scheduler.template for_each_split<false>(call, worker, member, [&]() MLA_INLINE_LAMBDA {
      TunedAttention(unhoisted_first_parameter(call).p, call.tuning, smem).run(call);
    });
  }

 private:
  using Stage = typename Producer::Stage;
  static constexpr int kRowTiles = Shape::kGroupRowTiles;
  static constexpr int kMainCols = Producer::Widths::kMainCols;
  static constexpr bool kHasResidues = Producer::kMayHaveResidues;
  // Whether some waves compute only Q K^T, and the others only load keys and compute P V.
  static constexpr bool kIsSpecialized = Shape::kPvWaves < Shape::kWaves;
  // Whether cp.async fills the tiles directly, or copies codes that are then dequantized into them.
  static constexpr bool kCopiesTiles = Producer::kIsAsynchronous && !Producer::kIsQuantized;
  static constexpr bool kCopiesCodes = Producer::kIsAsynchronous && Producer::kIsQuantized;
  // The named barriers that follow those of the wave groups.
  static constexpr int kBlockBarrier = Shape::kQkWaves / Shape::kGroupWaves;
  static constexpr int kPvBarrier = kBlockBarrier + 1;

  MLA_DEVICE TunedAttention(const Problem& p, const LaunchTuning& tuning, SharedStorage& smem)
      : p_(p),
        tuning_(tuning),
        split_(smem.scheduler.split),
        smem_(smem),
        product_(p, smem.queries, role_),
        logits_(p, p.scale_log2),
        accumulator_(smem.accumulator, role_) {}

  MLA_DEVICE void run(const Call& call) {
    if constexpr (!Producer::kIsAsynchronous) product_.load_queries(split_.block);
    if (thread_index() < Shape::kRows)
      smem_.views[thread_index()] = split_.view(p_, thread_index());
    if constexpr (Producer::kIsQuantized) {
      logits_.scale =
          max(logits_.scale * WholeScale(p_.q).magnitude * cache_scale(), kMinLogitScale);
    }
    if constexpr (kTakesMask) {
      MLA_NO_UNROLL
      for (bool is_first = true, has_more = true; has_more; is_first = false) {
        has_more =
            smem_.mask.next_stretch(unhoisted_first_parameter(p_), smem_.scheduler, is_first);
        mainloop(p_.sources[0], split_.runs[0]);
      }
    } else {
      MLA_NO_UNROLL
      for (int source = 0; source < p_.source_count; ++source) {
        if (source > 0) __syncthreads();
        mainloop(p_.sources[source], split_.runs[source]);
      }
    }
    const Call& fresh = unhoisted_first_parameter(call);
    // If the tiles lack the sign of a per-tensor scale, it goes into Q and the epilogue.
    accumulator_.epilogue(Epilogue<true>{
        fresh.p,
        fresh.s,
        split_,
        {fresh.p.rounding, true, kMainCols},
        Producer::kLacksSign ? fresh.p.sources[0].rows.whole_scale() : cache_scale()});
  }

  // The per-tensor scale, which the keys in a tile lack. A call with two caches has block formats
  // in both, and so no such scale.
  MLA_DEVICE float cache_scale() const {
    if constexpr (Producer::kIsQuantized) return WholeScale(p_.sources[0].rows).magnitude;
    return 1;
  }

  // The mainloop's state for one run of keys, which count from the run's start.
  struct Pass {
    Addresses addresses;
    Producer producer;
    int begin;
    int length;
    int first_unmasked;  // a tile that starts in the `unmasked` keys from here needs no mask
    unsigned unmasked;
    bool has_residues = false;  // see arrive_async()
  };

  MLA_DEVICE void mainloop(const KeySource& source, const KeyRun& run) {
    const int begin = uniform(run.begin);
    const int length = uniform(run.end) - begin;
    if (length <= 0) return;
    const int first_unmasked = max(uniform(smem_.scheduler.unmasked.begin) - begin, 0);
    const int room =
        max(uniform(smem_.scheduler.unmasked.end) - begin - first_unmasked, kTileRows - 1);
    Pass pass{Addresses(p_, source, run, split_.block, smem_.addresses, role_.computes_pv()),
              Producer(p_, source.rows, smem_.stages, tuning_),
              begin,
              length,
              first_unmasked,
              static_cast<unsigned>(room - (kTileRows - 1))};
    __syncthreads();
    if constexpr (kIsSpecialized) {
      role_.computes_qk() ? mainloop_of_qk_waves(pass) : mainloop_of_pv_waves(pass);
    } else if constexpr (Producer::kIsAsynchronous && Accumulator::kSharesP) {
      mainloop_shared_p_async(pass);
    } else if constexpr (Producer::kIsAsynchronous) {
      mainloop_in_groups_async(pass);
    } else if constexpr (Accumulator::kSharesP) {
      mainloop_shared_p_staged(pass);
    } else {
      mainloop_in_groups_staged(pass);
    }
    if constexpr (Producer::kIsAsynchronous) Producer::wait_for_all();
  }

  // Starts loading the next tile. Past the end of a run, its keys are absent.
  MLA_DEVICE static void fetch(Pass& pass) { pass.producer.fetch(pass.addresses.next()); }

  template <bool kScales = kHasResidues>
  MLA_DEVICE void score(const Pass& pass, const Stage& tile, int key,
                        Scores (&scores)[kRowTiles]) const {
    product_.template score<kScales>(tile, pass.addresses.key_masks(key), scores);
  }

  MLA_DEVICE auto mask(const Pass& pass, int key) const {
    return [&, key](int row, LineWeights& scores) MLA_INLINE_LAMBDA {
      if (static_cast<unsigned>(key - pass.first_unmasked) >= pass.unmasked) [[unlikely]] {
        hide_unseen(scores, smem_.views[row], pass.begin + key);
        if constexpr (kTakesMask) add_bias(row, pass.begin + key, scores);
      }
    };
  }

  // Adds the call's fp16 mask to a line of the tile at `position`.
  MLA_DEVICE void add_bias(int row, int position, LineWeights& scores) const {
    const Problem& p = unhoisted_first_parameter(p_);
    if (!any_lane(smem_.mask.is_mixed(position))) return;
    const uint16_t* values = smem_.mask.row(row);
    const int first = position - split_.visibility.keys.begin;
    const auto cols = static_cast<unsigned>(values != nullptr ? p.bias.kv_len : 0);
    bool is_past_end = false;
    MLA_UNROLL
    for (int i = 0; i < kLaneKeys; ++i) {
      const auto col = static_cast<unsigned>(first + key_of(i));
      is_past_end |= col >= cols && scores[i] != -kInfinity;
      scores[i] = add_mask(p, scores[i], col < cols ? values[col] : 0);
    }
    if (is_past_end) p.faults.raise(Fault::kExtent);
  }

  MLA_DEVICE static bool has_residues([[maybe_unused]] const Stage& tile) {
    if constexpr (kHasResidues) return tile.residues.any();
    return false;
  }

  // ---- Keys that pass through registers

  // Stores the fetched tile to smem, and fetches the next. It has a block barrier.
  MLA_DEVICE void arrive_staged(Pass& pass) const {
    if constexpr (!Producer::kHasSpare) __syncthreads();
    pass.producer.store();
    __syncthreads();
    fetch(pass);
  }

  MLA_DEVICE void mainloop_in_groups_staged(Pass& pass) {
    fetch(pass);
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length; key += kTileRows) {
      arrive_staged(pass);
      const Stage& tile = pass.producer.take();
      Scores scores[kRowTiles] = {};
      score(pass, tile, key, scores);
      accumulator_.apply_softmax(scores, logits_, mask(pass, key));
      if constexpr (kHasResidues) {
        accumulator_.accumulate_scaled(tile, kMainCols);
      } else {
        accumulator_.accumulate(tile.rows, Producer::Widths::kValueCol, kMainCols);
      }
    }
  }

  // V is read into registers early, so that the next tile can replace this one between the two
  // barriers that sharing P needs anyway.
  MLA_DEVICE void mainloop_shared_p_staged(Pass& pass) {
    static_assert(Producer::kIsAsynchronous || !MLA_NVIDIA_SCHEDULE,
                  "the score exchange must use a barrier of the whole block");
    fetch(pass);
    arrive_staged(pass);
    // A cache's scales are either all powers of two or hardly ever, so the first tile with residues
    // decides for the rest. A branch within one loop would make the compiler copy the accumulators.
    int key = 0;
    int end = has_residues(pass.producer.take()) ? 0 : pass.length;
    MLA_NO_UNROLL
    for (; key < end; key += kTileRows) {
      step_shared_p_staged<false>(pass, key);
      if (has_residues(pass.producer.take())) [[unlikely]] {
        keep_order();  // keeps this a branch, which takes fewer instructions than a select
        end = 0;
      }
    }
    if constexpr (kHasResidues) {
      MLA_NO_UNROLL
      for (; key < pass.length; key += kTileRows) step_shared_p_staged<true>(pass, key);
    }
  }

  template <bool kScales>
  MLA_DEVICE void step_shared_p_staged(Pass& pass, int key) {
    const Stage& tile = pass.producer.take();
    Scores scores[kRowTiles] = {};
    score<kScales>(pass, tile, key, scores);
    accumulator_.take_values(tile);
    accumulator_.exchange_scores(scores);
    keep_order();
    pass.producer.store();
    fetch(pass);
    accumulator_.apply_softmax(key, logits_, kScales, mask(pass, key));
    __syncthreads();
    if constexpr (kScales) {
      accumulator_.rescale(key);
      accumulator_.accumulate_exactly(key);
    } else {
      accumulator_.rescale_and_accumulate(key);
    }
  }

  // ---- Keys that are copied asynchronously

  // Waits for this thread's copies of the next tile, and then for all waves, which may call this
  // from different places. It also finds whether any tile so far has residues.
  MLA_DEVICE static void arrive_async(Pass& pass) {
    if constexpr (kCopiesTiles) Producer::wait();
    if constexpr (kCopiesCodes && kHasResidues) {
      pass.has_residues = pass.producer.template sync_on_residues<Shape::kThreads>(kBlockBarrier);
    } else {
      sync_among<Shape::kThreads>(kBlockBarrier);
    }
  }

  MLA_DEVICE void fetch_first_tiles(Pass& pass) const {
    MLA_NO_UNROLL
    for (int tile = 0; tile < pass.producer.tiles_ahead(); ++tile) fetch(pass);
  }

  // Dequantizes the copied codes of the tile at `key`, if there is one, and copies others in their
  // place.
  MLA_DEVICE static void dequantize([[maybe_unused]] Pass& pass, [[maybe_unused]] int key) {
    if constexpr (kCopiesCodes) {
      if (key >= pass.length) return;
      pass.producer.store();
      fetch(pass);
    }
  }

  // Whether a tile may still be read after the next one has arrived. Half of the waves then lag:
  // they do a tile's P V on the other side of the block barrier, so that each tensor core has one
  // wave's work during the other's softmax.
  MLA_DEVICE bool has_spare_stage() const { return tuning_.stages > 2; }
  MLA_DEVICE bool lags() const {
    return Shape::kRows > kMmaSize && has_spare_stage() && role_.wave >= Shape::kWaves / 2;
  }

  MLA_DEVICE void mainloop_in_groups_async(Pass& pass) {
    const bool is_lagging = lags();
    fetch_first_tiles(pass);
    product_.load_queries(split_.block);  // overlaps those copies
    arrive_async(pass);
    // After the last key that one of its rows sees, a wave only helps to load.
    const int last_row = role_.first_row(0) + kRowTiles * kMmaSize - 1;
    const int end = role_.first_row(0) >= uniform(split_.block.rows)
                        ? 0
                        : min(uniform(smem_.views[last_row].span.end) - pass.begin, pass.length);
    int key = 0;
    MLA_NO_UNROLL
    for (; key < end; key += kTileRows) {
      const Stage& tile = pass.producer.take();
      Scores scores[kRowTiles] = {};
      score(pass, tile, key, scores);
      fetch(pass);
      accumulator_.apply_softmax(scores, logits_, mask(pass, key));
      if (is_lagging) arrive_async(pass);
      accumulator_.accumulate(tile.rows, Producer::Widths::kValueCol, kMainCols);
      if (!is_lagging) arrive_async(pass);
    }
    MLA_NO_UNROLL
    for (; key < pass.length; key += kTileRows) {
      fetch(pass);
      arrive_async(pass);
    }
  }

  template <bool kScales>
  MLA_DEVICE void multiply_values(const Stage& tile, int key, [[maybe_unused]] bool is_scaled) {
    accumulator_.rescale(key);
    if constexpr (kScales) {
      if (is_scaled) return accumulator_.accumulate_exactly(key, tile);
    }
    accumulator_.take_values(tile);
    accumulator_.accumulate(key);
  }

  // With a spare stage, the barrier for P also publishes the next KV tile, and a lagging wave does
  // a tile's P V after the next tile's softmax.
  MLA_DEVICE void mainloop_shared_p_async(Pass& pass) {
    const int lag = lags() ? kTileRows : 0;
    fetch_first_tiles(pass);
    product_.load_queries(split_.block);  // overlaps those copies
    MLA_NO_UNROLL
    for (int key = 0; key < dequantized_ahead(); key += kTileRows) dequantize(pass, key);
    arrive_async(pass);
    pass.producer.take();
    // As in mainloop_shared_p_staged(), the first tile with residues decides for the rest.
    int key = 0;
    MLA_NO_UNROLL
    for (; key < pass.length + lag && !pass.has_residues; key += kTileRows)
      step_shared_p_async<false>(pass, key, lag, false);
    if constexpr (kHasResidues) {
      MLA_NO_UNROLL
      for (const int first = key; key < pass.length + lag; key += kTileRows)
        step_shared_p_async<true>(pass, key, lag, key - lag >= first);
    }
  }

  // The keys from the tile in use to the one that is dequantized at the end of its step.
  MLA_DEVICE int dequantized_ahead() const { return has_spare_stage() ? 2 * kTileRows : kTileRows; }

  // Does the softmax of the tile at `key`, and P V for the one `lag` keys before. `is_scaled` says
  // whether the latter had its softmax with kScales.
  template <bool kScales>
  MLA_DEVICE void step_shared_p_async(Pass& pass, int key, int lag, bool is_scaled) {
    if (key < pass.length) {
      // Copies hold up the least after Q K^T, but start before it if they are for the next tile.
      const bool fetches_early = pass.producer.tiles_ahead() == 1;
      if (kCopiesTiles && fetches_early) fetch(pass);
      Scores scores[kRowTiles] = {};
      score<kScales>(pass, pass.producer.taken(false), key, scores);
      accumulator_.exchange_scores(scores);
      if (kCopiesTiles && !fetches_early) fetch(pass);
      accumulator_.apply_softmax(key, logits_, kScales, mask(pass, key));
    }
    if (lag == 0) arrive_async(pass);
    if (key >= lag) multiply_values<kScales>(pass.producer.taken(lag != 0), key - lag, is_scaled);
    if (lag != 0 && key < pass.length) arrive_async(pass);
    if (kCopiesCodes && tuning_.stages == 1) __syncthreads();
    dequantize(pass, key + dequantized_ahead());
    if (!has_spare_stage()) arrive_async(pass);
    pass.producer.take();
  }

  // The two mainloops of specialized waves. They meet at one block barrier for each tile, which
  // publishes that tile's weights and the next tile's keys. The QK waves then go on to that next
  // tile, while the PV waves multiply this one's values and refill its stage.
  MLA_DEVICE void mainloop_of_qk_waves(Pass& pass) {
    product_.load_queries(split_.block);
    arrive_async(pass);
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length; key += kTileRows) {
      const Stage& tile = pass.producer.take();
      const bool is_scaled = pass.has_residues;
      Scores scores[kRowTiles] = {};
      is_scaled ? score(pass, tile, key, scores) : score<false>(pass, tile, key, scores);
      accumulator_.exchange_scores(scores);
      accumulator_.apply_softmax(key, logits_, is_scaled, mask(pass, key));
      arrive_async(pass);
    }
    accumulator_.drop_output();
  }

  MLA_DEVICE void mainloop_of_pv_waves(Pass& pass) {
    fetch_first_tiles(pass);
    dequantize(pass, 0);
    arrive_async(pass);
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length; key += kTileRows) {
      const Stage& tile = pass.producer.take();
      const bool is_scaled = pass.has_residues;
      sync_among<kFetchers>(kPvBarrier);
      if constexpr (kCopiesTiles) fetch(pass);
      dequantize(pass, key + kTileRows);
      arrive_async(pass);
      multiply_values<kHasResidues>(tile, key, is_scaled);
    }
  }

  const Problem& p_;
  const LaunchTuning& tuning_;
  const Split& split_;
  SharedStorage& smem_;
  Role<Shape> role_;
  Product product_;
  Logits logits_;
  Accumulator accumulator_;
};

}  // namespace mla::gpu::hip
