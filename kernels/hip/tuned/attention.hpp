// Attention at the widths that models have, over whole, aligned rows. With those known, the loop
// over the tiles has few branches and its addresses are constants. A Ring says what keys are.
//
// team.hpp says how the waves share the work. Shared memory holds the ring's tiles, the parts of
// the scores, and whatever would only take up registers: the walk, which one thread does, the rows'
// views and the addresses of the next keys. Each of those is written between two barriers.
#pragma once

#include "kernels/hip/scheduler.hpp"
#include "kernels/hip/tuned/quantized_producer.hpp"
#include "kernels/hip/wave_group.hpp"

namespace mla::gpu::hip {

template <class T, class Shape, class Ring, class Sums>
class TunedAttention {
  using Book = AddressBook<Ring, Shape::kThreads>;

 public:
  struct Shared {
    RowView views[Shape::kRows];
    Sums::Shared sums;
    Book::Entries addresses;
    SharedWalk walk;
    Ring::Stages stages;  // last, since a launch may leave some out
  };

  // That a launch may leave out, each.
  static constexpr size_t kStageBytes = Ring::kIsAsynchronous ? sizeof(typename Ring::Stage) : 0;

  MLA_DEVICE static void serve(const Call& call, int worker, int member) {
    auto& shared = shared_memory<Shared>();
    shared.walk.template for_each_segment<false>(call, worker, member, [&]() MLA_INLINE_LAMBDA {
      TunedAttention(unhoisted_first_parameter(call).p, shared).run(call);
    });
  }

 private:
  using Stage = Ring::Stage;
  static constexpr int kStrips = Shape::kTeamStrips;
  static constexpr int kMainCols = Ring::Widths::kMainCols;
  static constexpr bool kIsFp8 = std::is_same_v<typename Ring::Product, E4m3>;
  static constexpr bool kScorersFetch = Shape::kScorers == Shape::kWaves;
  static constexpr bool kHasResidues = Ring::kIsCoded && !kIsFp8;

  // A wave has a run of the main steps of the depth, and then its share of RoPE's.
  static constexpr int kStepCols = kIsFp8 ? 2 * kMmaDepth : kMmaDepth;
  static constexpr int kMainSteps = kMainCols / kStepCols / Shape::kTeamWaves;
  static constexpr int kAllRopeSteps = kSliceCols / kStepCols;
  static constexpr int kSteps = kMainSteps + ceil_div(kAllRopeSteps, Shape::kTeamWaves);

  // In a pool of 16-bit keys, a wave multiplies zeros rather than ask if there is RoPE.
  static constexpr int kSureSteps = Sums::kIsPooled && !Ring::kIsCoded ? kSteps : kMainSteps;
  // Elsewhere a SIMD has other waves to run, and no registers to spare.
  static constexpr int kStepsAhead = MLA_CDNA && Shape::kRows == 64 ? 3 : 0;

  MLA_DEVICE TunedAttention(const Problem& p, Shared& shared)
      : p_(p),
        segment_(shared.walk.segment),
        shared_(shared),
        logits_(p, p.scale_log2),
        sums_(shared.sums, role_) {}

  MLA_DEVICE void run(const Call& call) {
    if constexpr (!Ring::kIsAsynchronous) load_queries();
    if (thread_index() < Shape::kRows)
      shared_.views[thread_index()] = segment_.view(p_, thread_index());
    if constexpr (kIsFp8) {
      product_scale_ = p_.q.whole_scale() * p_.sources[0].rows.whole_scale();
    } else if constexpr (Ring::kIsCoded) {
      logits_.scale =
          greater(logits_.scale * WholeScale(p_.q).magnitude * cache_scale(), kLeastLogitScale);
    }
    MLA_NO_UNROLL
    for (int source = 0; source < p_.source_count; ++source) {
      if (source > 0) __syncthreads();
      attend(p_.sources[source], segment_.runs[source], call.pacing);
    }
    const Call& fresh = unhoisted_first_parameter(call);
    sums_.store({fresh.p, fresh.s, segment_, {fresh.p.rounding, true, kMainCols}, cache_scale()});
  }

  // The factor that every key in a tile lacks. Two caches are both block formats, and have none.
  MLA_DEVICE float cache_scale() const {
    if constexpr (Ring::kIsCoded) return WholeScale(p_.sources[0].rows).magnitude;
    return 1;
  }

  // Of the key's depth, where one of the wave's steps is: a multiple of two steps, and the rest.
  MLA_DEVICE int first_step(int step) const {
    return step < kMainSteps ? role_.member() * kMainSteps : kMainCols / kStepCols;
  }
  MLA_DEVICE int later_step(int step) const {
    return step < kMainSteps ? step : step - kMainSteps + role_.member();
  }

  MLA_DEVICE bool has_step(int step) const {
    return step < kMainSteps || (p_.d_qk > kMainCols && later_step(step) < kAllRopeSteps);
  }

  template <class Visit>
  MLA_DEVICE void for_each_query_chunk(int strip, int line, Visit visit) {
    MLA_UNROLL
    for (int i = 0; i < kSteps * kLaneChunks; ++i) {
      const int step = i / kLaneChunks;
      if (!has_step(step)) break;
      const int chunk =
          first_step(step) * kStepChunks + Mma::chunk(later_step(step), i % kLaneChunks);
      visit(q_[strip][step].lines[line][i % kLaneChunks], chunk * (kStepCols / kStepChunks));
    }
  }

  // Rows past the block's last are zeros. Masking also frees the words from the registers of their
  // load, which are not in an operand's order.
  MLA_DEVICE void load_queries() {
    const int bits = Ring::kIsCoded ? bits_of(p_.q.coding.latent) : 16;
    const int rows = segment_.block.rows;
    MLA_UNROLL
    for (int i = 0; i < kStrips * kLaneLines; ++i) {
      const int own = role_.row(i / kLaneLines, i % kLaneLines);
      const SplitRow row = p_.q.row(segment_.block.locate(p_, lesser(own, rows - 1)));
      const uint32_t mask = own < rows ? ~0U : 0;
      for_each_query_chunk(i / kLaneLines, i % kLaneLines, [&](Chunk& to, int col) {
        const auto chunk =
            *reinterpret_cast<const Chunk*>(row.column(bits == 8 ? col & -kChunkBytes : col, bits));
        MLA_UNROLL
        for (int word = 0; word < 4; ++word) to.at[word] = chunk.at[word] & mask;
      });
    }
    if constexpr (kHasResidues) {
      if (bits == 8) widen_queries();
    }
    if constexpr (Shape::kRows == 64) {
      MLA_UNROLL
      for (int i = 0; i < kStrips * kSteps; ++i) move_to_second_file(q_[i / kSteps][i % kSteps]);
    }
  }

  MLA_DEVICE void widen_queries() {
    const float sign = WholeScale(p_.q).sign;
    with_code(Code::kE4m3, p_.q.coding.fnuz, [&](auto format) MLA_INLINE_LAMBDA {
      MLA_UNROLL
      for (int i = 0; i < kStrips * kLaneLines; ++i) {
        for_each_query_chunk(i / kLaneLines, i % kLaneLines,
                             [&](Chunk& chunk, int col) MLA_INLINE_LAMBDA {
                               chunk = widen<T>(format, codes_at(chunk, col, 8), sign);
                             });
      }
    });
  }

  // A run's keys count from its start.
  struct Pass {
    Book book;
    Ring ring;
    int begin;
    int length;
    int first_unmasked;  // of the keys with which tiles may start
    unsigned unmasked;

    MLA_DEVICE void fetch() {
      ring.aim(book.next());  // past the end of a run, the keys are absent
      MLA_UNROLL
      for (int slice = 0; slice < Ring::kSlices; ++slice) ring.fetch(slice);
    }

    // The block has met at a barrier afterwards.
    MLA_DEVICE void arrive() {
      if constexpr (Ring::kIsAsynchronous) {
        Ring::wait();
        __syncthreads();
      } else {
        if constexpr (!Ring::kHasSpare) __syncthreads();
        ring.store();
        __syncthreads();
        fetch();
      }
    }
  };

  MLA_DEVICE void attend(const KeySource& source, const KeyRun& run, const Pacing& pacing) {
    const int begin = uniform(run.begin);
    const int length = uniform(run.end) - begin;
    if (length <= 0) return;
    const int first_unmasked = greater(uniform(shared_.walk.unmasked.begin) - begin, 0);
    const int room =
        greater(uniform(shared_.walk.unmasked.end) - begin - first_unmasked, kTileRows - 1);
    Pass pass{Book(p_, source, run, segment_.block, shared_.addresses),
              Ring(p_, source.rows, shared_.stages, pacing),
              begin,
              length,
              first_unmasked,
              static_cast<unsigned>(room - (kTileRows - 1))};
    __syncthreads();
    if constexpr (Ring::kIsAsynchronous) {
      MLA_NO_UNROLL
      for (int tile = 0; tile < pacing.tiles_ahead(); ++tile) {
        if (kScorersFetch || !role_.scores()) {
          pass.fetch();
        } else {
          pass.book.next();
        }
      }
      if (role_.scores()) load_queries();  // while those are on their way
    } else {
      pass.fetch();
    }
    if constexpr (!Sums::kIsPooled) {
      attend_in_teams(pass);
    } else if constexpr (Ring::kIsAsynchronous) {
      pool_copied_tiles(pass);
    } else {
      pool_held_tiles(pass);
    }
    if constexpr (Ring::kIsAsynchronous) Ring::wait_for_all();
  }

  MLA_DEVICE void attend_in_teams(Pass& pass) {
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length; key += kTileRows) {
      pass.arrive();
      const Stage& tile = pass.ring.take();
      Scores scores[kStrips] = {};
      score(pass, tile, key, scores);
      sums_.weigh(scores, logits_, mask(pass, key));
      if constexpr (kHasResidues) {
        sums_.accumulate_scaled(tile, kMainCols);
      } else {
        sums_.accumulate(tile.rows, Ring::Widths::kValueCol, kMainCols);
      }
    }
  }

  // With a spare stage, the barrier for the weights is also that for the next tile. Then one of
  // each scheduler's two waves adds a tile's values only after the next one's softmax, so that the
  // tensor cores have one wave's work during the other's softmax.
  MLA_DEVICE void pool_copied_tiles(Pass& pass) {
    const bool has_spare = pass.ring.has_spare_stage();
    const int lag = kScorersFetch && has_spare && role_.wave >= Shape::kWaves / 2 ? kTileRows : 0;
    const auto meet = [&]() MLA_INLINE_LAMBDA {
      Ring::wait();
      sync_among<Shape::kThreads>(Shape::kWaves / Shape::kTeamWaves);
    };
    pass.arrive();
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length + lag; key += kTileRows) {
      const Stage& tile = pass.ring.take();
      if (!role_.scores()) {
        pass.fetch();
        role_.meet_team();  // racecheck misjudges waves that skip a barrier which others take
      } else if (key < pass.length) {
        Scores scores[kStrips] = {};
        score(pass, tile, key, scores);
        sums_.trade(scores);
        sums_.weigh(key, logits_, false, mask(pass, key));
      }
      if (lag == 0) meet();
      if (key >= lag) {
        sums_.rescale(key - lag);
        sums_.take_values(pass.ring.taken(lag != 0));
        sums_.accumulate(key - lag, false);
      }
      if (lag != 0 && key < pass.length) meet();
      if (!has_spare) pass.arrive();
    }
  }

  // The values go to registers early, so that the next tile can replace this one between the two
  // barriers that a pool needs anyway.
  MLA_DEVICE void pool_held_tiles(Pass& pass) {
    static_assert(Ring::kIsAsynchronous || !MLA_GPU_CUDA,
                  "the whole block must meet for the trade");
    pass.arrive();
    MLA_NO_UNROLL
    for (int key = 0; key < pass.length; key += kTileRows) {
      const Stage& tile = pass.ring.take();
      Scores scores[kStrips] = {};
      score(pass, tile, key, scores);
      sums_.take_values(tile);
      bool has_residues = false;
      if constexpr (kHasResidues) has_residues = tile.residues.any();
      sums_.trade(scores);
      pass.ring.store();
      pass.fetch();
      sums_.weigh(key, logits_, has_residues, mask(pass, key));
      __syncthreads();
      sums_.rescale(key);
      sums_.accumulate(key, has_residues);
    }
  }

  MLA_DEVICE auto mask(const Pass& pass, int key) const {
    return [&, key](int row, LineWeights& scores) MLA_INLINE_LAMBDA {
      if (static_cast<unsigned>(key - pass.first_unmasked) >= pass.unmasked) [[unlikely]]
        hide_unseen(scores, shared_.views[row], pass.begin + key);
    };
  }

  using StepKeys = Vector<Operand, kScoreSums>;

  MLA_DEVICE StepKeys read_step(const Stage& tile, int step) const {
    StepKeys keys;
    MLA_UNROLL
    for (int sum = 0; sum < kScoreSums; ++sum)
      keys.at[sum] = tile.keys().read_keys(sum * kMmaSize, first_step(step), later_step(step));
    return keys;
  }

  MLA_DEVICE void add_step(Scores (&scores)[kStrips], int step, const StepKeys& keys) const {
    MLA_UNROLL
    for (int i = 0; i < kScoreSums * kStrips; ++i) {
      Mma::add<typename Ring::Product>(scores[i % kStrips][i / kStrips], q_[i % kStrips][step],
                                       keys.at[i / kStrips]);
    }
  }

  // Spreads a tile's asynchronous copies over the steps. All at once, they would stall the waves.
  MLA_DEVICE void score(Pass& pass, const Stage& tile, int key, Scores (&scores)[kStrips]) {
    if constexpr (Ring::kIsAsynchronous) {
      const auto* keys = pass.book.next();
      if (kScorersFetch) pass.ring.aim(keys);
    }
    MLA_UNROLL
    for (int strip = 0; strip < (Sums::kIsPooled ? 1 : kStrips); ++strip)
      start_scores<Shape::kTradesLines ? 1 : kLaneLines>(scores[strip], pass.book.floors(key));
    Scores terms[kStrips] = {};  // that lack a factor
    read_ahead<kSureSteps, kStepsAhead>(
        [&](int step) MLA_INLINE_LAMBDA { return read_step(tile, step); },
        [&](int step, const StepKeys& keys) MLA_INLINE_LAMBDA {
          add_step(Ring::kIsCoded ? terms : scores, step, keys);
          MLA_UNROLL
          for (int slice = 0; slice < Ring::kSlices; ++slice) {
            if (Ring::kIsAsynchronous && kScorersFetch &&
                slice * kMainSteps / Ring::kSlices == step)
              pass.ring.fetch(slice);
          }
          if constexpr (kHasResidues) {
            if ((step + 1) % lesser(kMainSteps, kResidueSteps) != 0) return;
            const float* residues = tile.residues.at[(first_step(step) + step) / kResidueSteps];
            MLA_UNROLL
            for (int strip = 0; strip < kStrips; ++strip) {
              add_scaled(scores[strip], terms[strip], [&](int index) { return residues[index]; });
              MLA_UNROLL
              for (Sum& sum : terms[strip]) sum = {};
            }
          }
        });
    MLA_UNROLL
    for (int step = kSureSteps; step < kSteps; ++step) {
      if (has_step(kMainSteps)) add_step(kIsFp8 ? terms : scores, step, read_step(tile, step));
    }
    if constexpr (kIsFp8)
      add_scaled(scores[0], terms[0], [&](int /*key*/) { return product_scale_; });
  }

  const Problem& p_;
  const Segment& segment_;
  Shared& shared_;
  Role<Shape> role_;
  Logits logits_;
  float product_scale_ = 1;  // of FP8 codes, which may be negative
  Sums sums_;
  Operand q_[kStrips][kSteps] = {};
};

}  // namespace mla::gpu::hip
