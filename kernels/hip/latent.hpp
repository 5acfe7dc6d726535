// Attention over a 16-bit cache of the true latent widths, 576/512 or 512/512, dense or sparse.
// With those known, the loop over the tiles has few branches and its addresses are constants.
//
// team.hpp says how the waves share the work. Shared memory holds the ring of tiles, the parts of
// the scores, and whatever would only take up registers: the walk, which one thread does, the rows'
// views and the addresses of the next keys. Each of those is written between two barriers.
#pragma once

#include "kernels/common/walker.hpp"
#include "kernels/hip/tile_ring.hpp"

namespace mla::hip {

inline bool is_latent(const Problem& p) {
  for (const int split :
       {p.q.split, p.sources[0].rows.split, p.sources[p.source_count - 1].rows.split}) {
    if (split != p.d_qk && split != p.d_qk - kRopeChunks * kChunkValues) return false;
  }
  return p.has_cache() && p.is_all_16_bit() && p.aligned && !p.bias.exists() &&
         p.queries.listing != Listing::kBlocks && p.d_v == kMaxDv &&
         (p.d_qk == kMaxDqk || p.d_qk == kMaxDv);
}

template <class T, class Shape>
class LatentAttention {
  using Ring = TileRing<Shape::kThreads>;
  using Wave = TeamMember<T, Shape>;

 public:
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kRows = Shape::kRows;

  struct Shared {
    Ring::Stages stages;
    RowView views[kRows];
    Shape::ScoreParts parts;
    KeyAddress addresses[kThreads + kTileRows];
    SegmentWalker walker;
    Segment segment;  // of no rows: the block has no more work
    Span unmasked;
  };

  MLA_DEVICE static void serve(const Problem& p, const Schedule& s) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) shared.walker = SegmentWalker(p, s, static_cast<int>(blockIdx.y));
    for (;;) {
      if (thread_index() == 0) find_segment(unhoisted_first_parameter(p), s, shared);
      __syncthreads();
      if (uniform(shared.segment.block.rows) == 0) return;
      LatentAttention(unhoisted_first_parameter(p), s, shared).run();
      __syncthreads();
    }
  }

 private:
  // A wave has a run of the latent steps of the depth, and then its share of RoPE's two.
  static constexpr int kLatentSteps = kMaxDv / kMmaDepth / Shape::kTeamWaves;
  static constexpr int kAllRopeSteps = kRopeChunks / kLaneGroups;
  static constexpr int kSteps = kLatentSteps + ceil_div(kAllRopeSteps, Shape::kTeamWaves);

  MLA_DEVICE static void find_segment(const Problem& p, const Schedule& s, Shared& shared) {
    if (p.queries.listing == Listing::kBlocks) __builtin_unreachable();
    Segment& segment = shared.segment;
    segment.block.rows = 0;
    while (segment.block.rows == 0) {
      if (shared.walker.next(p, s, static_cast<int>(blockIdx.x), segment)) continue;
      segment.block.rows = 0;
      return;
    }
    shared.unmasked = p.queries.sparse() ? Span{0, INT32_MAX} : segment.unmasked(p);
  }

  MLA_DEVICE LatentAttention(const Problem& p, const Schedule& s, Shared& shared)
      : p_(p),
        segment_(shared.segment),
        shared_(shared),
        wave_(p, s, shared.segment),
        ring_(shared.stages, p.d_qk > kMaxDv) {}

  MLA_DEVICE void run() {
    load_queries();
    if (thread_index() < kRows) shared_.views[thread_index()] = segment_.view(p_, thread_index());
    MLA_NO_UNROLL
    for (int source = 0; source < p_.source_count; ++source)
      attend(p_.sources[source], segment_.runs[source]);
    wave_.template store<true>();
  }

  MLA_DEVICE int rope_step(int step) const { return step - kLatentSteps + wave_.member(); }

  MLA_DEVICE bool has_step(int step) const {
    return step < kLatentSteps || (p_.d_qk > kMaxDv && rope_step(step) < kAllRopeSteps);
  }

  // The 8 columns that this lane has in a step.
  MLA_DEVICE int chunk_of(int step) const {
    if (step >= kLatentSteps) return kLatentChunks + Mma::group() * kAllRopeSteps + rope_step(step);
    const auto of_first_group = [](int index) {
      return index / Mma::kGroupChunks * kLaneGroups * Mma::kGroupChunks +
             index % Mma::kGroupChunks;
    };
    return of_first_group(wave_.member() * kLatentSteps) + Mma::group() * Mma::kGroupChunks +
           of_first_group(step);
  }

  // Rows past the block's last are zeros. Masking also frees the words from the registers of their
  // load, which are not in an operand's order.
  MLA_DEVICE void load_queries() {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      const int rows = segment_.block.rows;
      const SplitRow row = p_.q.row(segment_.block.locate(p_, lesser(wave_.row(line), rows - 1)));
      const uint32_t mask = wave_.row(line) < rows ? ~0U : 0;
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (!has_step(step)) break;
        const Chunk chunk =
            *reinterpret_cast<const Chunk*>(row.column(chunk_of(step) * kChunkValues));
        MLA_UNROLL
        for (int word = 0; word < 4; ++word) q_[step].lines[line].at[word] = chunk.at[word] & mask;
      }
    }
  }

  // Each thread finds one key, from `first` on, which takes the addresses of several tiles. The
  // last tile's move in front of them. Returns the thread's entry for the next time.
  MLA_DEVICE int find_keys(const KeySource& source, const KeyRun& run, int first, int entry) {
    const int key = first + thread_index();
    const KeySlot slot = source.resolve(run, entry, key, p_.faults);
    KeyAddress address = KeyAddress::absent();
    if (slot.present()) {
      const SplitRow row = source.rows.row({slot.page, slot.token, segment_.block.kv_head});
      address = {reinterpret_cast<const Chunk*>(row.latent),
                 reinterpret_cast<const Chunk*>(row.column(p_.d_qk - kRopeChunks * kChunkValues))};
    }
    __syncthreads();
    KeyAddress& own = shared_.addresses[kTileRows + thread_index()];
    if (const int moved = thread_index() + kTileRows - kThreads; moved >= 0)
      shared_.addresses[moved] = own;
    own = address;
    __syncthreads();
    return source.entry(run, key + kThreads);
  }

  MLA_DEVICE void attend(const KeySource& source, const KeyRun& run) {
    const int begin = uniform(run.begin);
    const int end = uniform(run.end);
    if (begin >= end) return;
    int entry = find_keys(source, run, begin, source.entry(run, begin + thread_index()));
    ring_.aim(&shared_.addresses[kTileRows]);
    MLA_UNROLL
    for (int slice = 0; slice < Ring::kSlices; ++slice) ring_.fetch(slice);
    const Span unmasked{uniform(shared_.unmasked.begin), uniform(shared_.unmasked.end)};
    MLA_NO_UNROLL
    for (int key = begin; key < end; key += kTileRows) {
      const int next = key + kTileRows;
      const auto place = static_cast<unsigned>(next - begin) % kThreads;
      if (place == 0) [[unlikely]]
        entry = find_keys(source, run, next, entry);
      // Past the end of a run, the keys are absent.
      ring_.aim(&shared_.addresses[place + kTileRows]);
      const LatentTile& tile = ring_.commit(&shared_.addresses[place]);
      Weights weights;
      score(tile, weights);
      if (key < unmasked.begin || next > unmasked.end) [[unlikely]]
        mask(key, weights);
      wave_.weigh(weights, p_.scale_log2);
      const Operand probabilities[] = {Wave::take_operand(weights)};
      MLA_UNROLL
      for (int panel = 0; panel < Wave::kPanels; ++panel)
        wave_.add_panel(panel, probabilities, tile.chunks);
    }
    Ring::drain();
  }

  // Fetches the next tile meanwhile.
  MLA_DEVICE void score(const LatentTile& tile, Weights& weights) {
    Scores scores;
    const auto score_at = [&](int i) -> float& {
      return scores[i % kLaneKeys / kLaneCols].rows[i / kLaneKeys].at[i % kLaneCols];
    };
    MLA_UNROLL
    for (int i = 0; i < kLaneLines * kLaneKeys; ++i)
      score_at(i) = tile.floors[key_of(i % kLaneKeys)];
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (!has_step(step)) break;
      MLA_UNROLL
      for (int sum = 0; sum < kScoreSums; ++sum)
        Mma::add<T>(scores[sum], q_[step],
                    read_operand(tile.chunks, sum * kMmaSize, chunk_of(step)));
      MLA_UNROLL
      for (int slice = 0; slice < Ring::kSlices; ++slice) {
        if (slice * kLatentSteps / Ring::kSlices == step) ring_.fetch(slice);
      }
    }
    wave_.add_up(scores, shared_.parts);
    MLA_UNROLL
    for (int i = 0; i < kLaneLines * kLaneKeys; ++i)
      weights[i / kLaneKeys][i % kLaneKeys] = score_at(i);
  }

  MLA_DEVICE void mask(int first_key, Weights& weights) const {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      const auto seen =
          static_cast<uint32_t>(shared_.views[wave_.row(line)].seen(first_key)) >> key_of(0);
      MLA_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        if ((seen >> (key_of(i) - key_of(0)) & 1U) == 0) weights[line][i] = -kInfinity;
      }
    }
  }

  const Problem& p_;
  const Segment& segment_;
  Shared& shared_;
  Wave wave_;
  Ring ring_;
  Operand q_[kSteps] = {};
};

}  // namespace mla::hip
