// The tuned forms of the portable kernel, for the widths that models have and for whole, aligned
// rows. With those known, the mainloop has few branches and constant addresses. The Producer
// parameter says how keys are stored and loaded.
//
// wave_group.hpp says how the waves share the work. Smem holds the KV stages and the partial
// scores. It also holds what would only take up registers: the tile scheduler, the rows' masks and
// the addresses of the coming keys. Each of those is written between two barriers.
#pragma once

#include "kernels/hip/scheduler.hpp"
#include "kernels/hip/tuned/quantized_producer.hpp"
#include "kernels/hip/wave_group.hpp"

namespace mla::gpu::hip {

template <class T, class Shape, class Producer, class Accumulator>
class TunedAttention {
  using Addresses = KeyAddresses<Producer, Shape::kThreads>;

 public:
  struct SharedStorage {
    RowView views[Shape::kRows];
    typename Accumulator::SharedStorage accumulator;
    typename Addresses::Entries addresses;
    BlockScheduler scheduler;
    typename Producer::Stages stages;  // this is last, since a launch may allocate fewer stages
  };

  // The smem that a launch saves for each stage that it leaves out.
  static constexpr size_t kStageBytes =
      Producer::kIsAsynchronous ? sizeof(typename Producer::Stage) : 0;

  MLA_DEVICE static void serve(const Call& call, int worker, int member) {
    auto& smem = smem_as<SharedStorage>();
    smem.scheduler.template for_each_split<false>(call, worker, member, [&]() MLA_INLINE_LAMBDA {
      TunedAttention(unhoisted_first_parameter(call).p, smem).run(call);
    });
  }

 private:
  using Stage = typename Producer::Stage;
  static constexpr int kRowTiles = Shape::kGroupRowTiles;
  static constexpr int kMainCols = Producer::Widths::kMainCols;
  static constexpr bool kQkWavesFetch = Shape::kQkWaves == Shape::kWaves;
  static constexpr bool kHasResidues = Producer::kMayHaveResidues;
  static constexpr bool kHasOneFormat = Producer::kWidth != kAnyWidth;

  // Whether the tiles lack the sign of a per-tensor scale, which then goes into Q and the epilogue.
  static constexpr bool kLacksSign = Producer::kLacksSign;

  // Each wave takes consecutive steps of the latent depth, and then its share of the RoPE steps.
  static constexpr int kMainSteps = kMainCols / kMmaDepth / Shape::kGroupWaves;
  static constexpr int kAllRopeSteps = Producer::kWidth == kMainCols ? 0 : kSliceCols / kMmaDepth;
  static constexpr int kSteps = kMainSteps + ceil_div(kAllRopeSteps, Shape::kGroupWaves);

  // The steps that need no check for RoPE. With shared P and 16-bit keys, a wave multiplies zeros
  // rather than branch.
  static constexpr int kSureSteps =
      kHasOneFormat || (Accumulator::kSharesP && !Producer::kIsQuantized) ? kSteps : kMainSteps;
  // Only CDNA's 64-row forms read K ahead. Elsewhere a SIMD has other waves to hide the latency,
  // and no registers to spare.
  static constexpr int kStepsAhead = MLA_CDNA && Shape::kRows == 64 ? 3 : 0;

  MLA_DEVICE TunedAttention(const Problem& p, SharedStorage& smem)
      : p_(p),
        split_(smem.scheduler.split),
        smem_(smem),
        logits_(p, p.scale_log2),
        accumulator_(smem.accumulator, role_) {}

  MLA_DEVICE void run(const Call& call) {
    if constexpr (!Producer::kIsAsynchronous) load_queries();
    if (thread_index() < Shape::kRows)
      smem_.views[thread_index()] = split_.view(p_, thread_index());
    if constexpr (Producer::kIsQuantized) {
      logits_.scale =
          max(logits_.scale * WholeScale(p_.q).magnitude * cache_scale(), kMinLogitScale);
    }
    MLA_NO_UNROLL
    for (int source = 0; source < p_.source_count; ++source) {
      if (source > 0) __syncthreads();
      mainloop(p_.sources[source], split_.runs[source], call.tuning);
    }
    const Call& fresh = unhoisted_first_parameter(call);
    accumulator_.epilogue({fresh.p,
                           fresh.s,
                           split_,
                           {fresh.p.rounding, true, kMainCols},
                           kLacksSign ? fresh.p.sources[0].rows.whole_scale() : cache_scale()});
  }

  // The per-tensor scale, which the keys in a tile lack. A call with two caches has block formats
  // in both, and so no such scale.
  MLA_DEVICE float cache_scale() const {
    if constexpr (Producer::kIsQuantized) return WholeScale(p_.sources[0].rows).magnitude;
    return 1;
  }

  // The wave's step `step` is step first_step() + later_step() of the key's depth. The first term
  // is always even.
  MLA_DEVICE int first_step(int step) const {
    return step < kMainSteps ? role_.member() * kMainSteps : kMainCols / kMmaDepth;
  }
  MLA_DEVICE int later_step(int step) const {
    return step < kMainSteps ? step : step - kMainSteps + role_.member();
  }

  MLA_DEVICE bool has_step(int step) const {
    const bool has_rope = MLA_GPU_CUDA ? p_.d_qk > kMainCols : has_rope_;
    return step < kMainSteps || (has_rope && later_step(step) < kAllRopeSteps);
  }

  template <class Visit>
  MLA_DEVICE void for_each_query_chunk(int row_tile, int line, Visit visit) {
    MLA_UNROLL
    for (int i = 0; i < kSteps * kLaneChunks; ++i) {
      const int step = i / kLaneChunks;
      if (!has_step(step)) break;
      const int chunk =
          first_step(step) * kStepChunks + Mma::chunk(later_step(step), i % kLaneChunks);
      visit(q_[row_tile][step].lines[line][i % kLaneChunks], chunk * kChunkValues);
    }
  }

  // Loads Q into registers; rows past the block's last are zeros. The masking also lets the
  // compiler move the words out of the load's registers, which are not in an operand's order.
  MLA_DEVICE void load_queries() {
    const int bits = Producer::kIsQuantized ? bits_of(p_.q.scheme.latent) : 16;
    const int rows = split_.block.rows;
    MLA_UNROLL
    for (int i = 0; i < kRowTiles * kLaneLines; ++i) {
      const int own = role_.row(i / kLaneLines, i % kLaneLines);
      const RowParts row = p_.q.row(split_.block.locate(p_, min(own, rows - 1)));
      const uint32_t mask = own < rows ? ~0U : 0;
      for_each_query_chunk(i / kLaneLines, i % kLaneLines, [&](Chunk& to, int col) {
        const auto chunk =
            *reinterpret_cast<const Chunk*>(row.column(bits == 8 ? col & -kChunkBytes : col, bits));
        MLA_UNROLL
        for (int word = 0; word < 4; ++word) to.at[word] = chunk.at[word] & mask;
      });
    }
    if constexpr (Producer::kIsQuantized) {
      if (bits == 8) dequantize_queries();
    }
    if constexpr (kLacksSign) {
      if (const float sign = WholeScale(p_.sources[0].rows).sign; sign != 1) scale_queries(sign);
    }
    if constexpr (Shape::kRows == 64) {
      MLA_UNROLL
      for (int i = 0; i < kRowTiles * kSteps; ++i) move_to_second_file(q_[i / kSteps][i % kSteps]);
    }
  }

  MLA_DEVICE void dequantize_queries() {
    const float sign = WholeScale(p_.q).sign;
    with_code(Code::kE4m3, p_.q.scheme.fnuz, [&](auto format) MLA_INLINE_LAMBDA {
      MLA_UNROLL
      for (int i = 0; i < kRowTiles * kLaneLines; ++i) {
        for_each_query_chunk(i / kLaneLines, i % kLaneLines,
                             [&](Chunk& chunk, int col) MLA_INLINE_LAMBDA {
                               chunk = dequantize<T>(format, codes_at(chunk, col, 8), sign);
                             });
      }
    });
  }

  MLA_DEVICE void scale_queries(float sign) {
    MLA_UNROLL
    for (int i = 0; i < kRowTiles * kLaneLines; ++i) {
      for_each_query_chunk(i / kLaneLines, i % kLaneLines,
                           [&](Chunk& chunk, int /*col*/) MLA_INLINE_LAMBDA {
                             chunk = dequantize<T>(PairsOf<T>(), chunk, sign);
                           });
    }
  }

  // The mainloop's state for one run of keys, which count from the run's start.
  struct Pass {
    Addresses addresses;
    Producer producer;
    int begin;
    int length;
    int first_unmasked;  // a tile that starts in the `unmasked` keys from here needs no mask
    unsigned unmasked;

    MLA_DEVICE void fetch() {
      producer.set_keys(addresses.next());  // past the end of a run, the keys are absent
      MLA_UNROLL
      for (int slice = 0; slice < Producer::kSlices; ++slice) producer.fetch(slice);
    }

    // Makes the next tile readable in smem. Ends with a block barrier.
    MLA_DEVICE void arrive() {
      if constexpr (Producer::kIsAsynchronous) {
        Producer::wait();
        __syncthreads();
      } else {
        if constexpr (!Producer::kHasSpare) __syncthreads();
        producer.store();
        __syncthreads();
        fetch();
      }
    }
  };

  MLA_DEVICE void mainloop(const KeySource& source, const KeyRun& run, const LaunchTuning& tuning) {
    const int begin = uniform(run.begin);
    const int length = uniform(run.end) - begin;
    if (length <= 0) return;
    const int first_unmasked = max(uniform(smem_.scheduler.unmasked.begin) - begin, 0);
    const int room =
        max(uniform(smem_.scheduler.unmasked.end) - begin - first_unmasked, kTileRows - 1);
    Pass pass{Addresses(p_, source, run, split_.block, smem_.addresses),
              Producer(p_, source.rows, smem_.stages, tuning),
              begin,
              length,
              first_unmasked,
              static_cast<unsigned>(room - (kTileRows - 1))};
    __syncthreads();
    if constexpr (Producer::kIsAsynchronous) {
      MLA_NO_UNROLL
      for (int tile = 0; tile < tuning.tiles_ahead(); ++tile) {
        if (kQkWavesFetch || !role_.computes_qk()) {
          pass.fetch();
        } else {
          pass.addresses.next();
        }
      }
      if (role_.computes_qk()) load_queries();  // overlaps the copies of the first tiles
    } else {
      pass.fetch();
    }
    if constexpr (!Accumulator::kSharesP) {
      mainloop_in_groups(pass);
    } else if constexpr (Producer::kIsAsynchronous) {
      mainloop_shared_p_async(pass);
    } else {
      mainloop_shared_p_staged(pass);
    }
    if constexpr (Producer::kIsAsynchronous) Producer::wait_for_all();
  }

  MLA_DEVICE void mainloop_in_groups(Pass& pass) {
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length; key += kTileRows) {
      pass.arrive();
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

  // The mainloop with shared P and asynchronous copies. With a spare stage, the barrier for P also
  // serves for the next KV tile. Half of the waves then lag: they do a tile's P V only after the
  // next tile's softmax, so that each tensor core has one wave's work during the other's softmax.
  MLA_DEVICE void mainloop_shared_p_async(Pass& pass) {
    const bool has_spare = pass.producer.has_spare_stage();
    const int lag = kQkWavesFetch && has_spare && role_.wave >= Shape::kWaves / 2 ? kTileRows : 0;
    const auto sync = [&]() MLA_INLINE_LAMBDA {
      Producer::wait();
      sync_among<Shape::kThreads>(Shape::kWaves / Shape::kGroupWaves);
    };
    pass.arrive();
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length + lag; key += kTileRows) {
      const Stage& tile = pass.producer.take();
      if (!role_.computes_qk()) {
        pass.fetch();
        role_.sync_group();  // racecheck misjudges waves that skip a barrier which others take
      } else if (key < pass.length) {
        Scores scores[kRowTiles] = {};
        score(pass, tile, key, scores);
        accumulator_.exchange_scores(scores);
        accumulator_.apply_softmax(key, logits_, false, mask(pass, key));
      }
      if (lag == 0) sync();
      if (key >= lag) {
        accumulator_.rescale(key - lag);
        accumulator_.take_values(pass.producer.taken(lag != 0));
        accumulator_.accumulate(key - lag, false);
      }
      if (lag != 0 && key < pass.length) sync();
      if (!has_spare) pass.arrive();
    }
  }

  // The mainloop with shared P and loads through registers. V is read into registers early, so that
  // the next tile can replace this one between the two barriers that sharing P needs anyway.
  MLA_DEVICE void mainloop_shared_p_staged(Pass& pass) {
    static_assert(Producer::kIsAsynchronous || !MLA_GPU_CUDA,
                  "the score exchange must use a barrier of the whole block");
    pass.arrive();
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

  MLA_DEVICE static bool has_residues([[maybe_unused]] const Stage& tile) {
    if constexpr (kHasResidues) return tile.residues.any();
    return false;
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
    pass.fetch();
    accumulator_.apply_softmax(key, logits_, kScales, mask(pass, key));
    __syncthreads();
    if constexpr (kScales) {
      accumulator_.rescale(key);
      accumulator_.accumulate(key, true);
    } else {
      accumulator_.rescale_and_accumulate(key);
    }
  }

  MLA_DEVICE auto mask(const Pass& pass, int key) const {
    return [&, key](int row, LineWeights& scores) MLA_INLINE_LAMBDA {
      if (static_cast<unsigned>(key - pass.first_unmasked) >= pass.unmasked) [[unlikely]]
        hide_unseen(scores, smem_.views[row], pass.begin + key);
    };
  }

  using StepKeys = Vector<Operand, kScoreSums>;

  MLA_DEVICE StepKeys read_step(const Stage& tile, int step) const {
    StepKeys keys;
    MLA_UNROLL
    for (int sum = 0; sum < kScoreSums; ++sum)
      keys.at[sum] = tile.rows.read_keys(sum * kMmaSize, first_step(step), later_step(step));
    return keys;
  }

  MLA_DEVICE void add_step(Scores (&scores)[kRowTiles], int step, const StepKeys& keys) const {
    MLA_UNROLL
    for (int i = 0; i < kScoreSums * kRowTiles; ++i) {
      Mma::add<T>(scores[i % kRowTiles][i / kRowTiles], q_[i % kRowTiles][step],
                  keys.at[i / kRowTiles]);
    }
  }

  // Computes Q K^T, and spreads the next tile's asynchronous copies over its steps. Issued at once,
  // they would stall the waves. With kScales, it multiplies the tile's residues in.
  template <bool kScales = kHasResidues>
  MLA_DEVICE void score(Pass& pass, const Stage& tile, int key, Scores (&scores)[kRowTiles]) {
    if constexpr (Producer::kIsAsynchronous) {
      const auto* keys = pass.addresses.next();
      if (kQkWavesFetch) pass.producer.set_keys(keys);
    }
    MLA_UNROLL
    for (int row_tile = 0; row_tile < (Accumulator::kSharesP ? 1 : kRowTiles); ++row_tile)
      start_scores<Shape::kExchangesLines ? 1 : kLaneLines>(scores[row_tile],
                                                            pass.addresses.key_masks(key));
    Scores terms[kRowTiles] = {};  // partial scores that still lack a scale
    read_ahead<kSureSteps, kStepsAhead>(
        [&](int step) MLA_INLINE_LAMBDA { return read_step(tile, step); },
        [&](int step, const StepKeys& keys) MLA_INLINE_LAMBDA {
          add_step(kScales && step < kMainSteps ? terms : scores, step, keys);
          MLA_UNROLL
          for (int slice = 0; slice < Producer::kSlices; ++slice) {
            if (Producer::kIsAsynchronous && kQkWavesFetch &&
                slice * kMainSteps / Producer::kSlices == step)
              pass.producer.fetch(slice);
          }
          if constexpr (kScales) {
            if (step >= kMainSteps || (step + 1) % min(kMainSteps, kResidueSteps) != 0) return;
            const float* residues = tile.residues.at[(first_step(step) + step) / kResidueSteps];
            MLA_UNROLL
            for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
              add_scaled(scores[row_tile], terms[row_tile],
                         [&](int index) { return residues[index]; });
              MLA_UNROLL
              for (Sum& sum : terms[row_tile]) sum = {};
            }
          }
        });
    MLA_UNROLL
    for (int step = kSureSteps; step < kSteps; ++step) {
      if (has_step(kMainSteps)) add_step(scores, step, read_step(tile, step));
    }
  }

  const Problem& p_;
  const Split& split_;
  SharedStorage& smem_;
  // AMD's compiler would load d_qk again for every tile, and wait for it.
  bool has_rope_ = !MLA_GPU_CUDA && uniform(p_.d_qk) > kMainCols;
  Role<Shape> role_;
  Logits logits_;
  Accumulator accumulator_;
  Operand q_[kRowTiles][kSteps] = {};
};

}  // namespace mla::gpu::hip
