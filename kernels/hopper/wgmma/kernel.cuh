// Attention over 16-bit caches for sm_90a. One block fills an SM and takes its query rows through
// 64-key tiles.
//
// Its four warpgroups have a role each: the loader owns the keys' addresses, the scorer owns Q and
// the softmax, and two accumulators own half of O each. Shared memory is a ring of three tiles
// between them; pipeline.cuh has the barriers. `Roles` names a scorer and the accumulators' sums.
#pragma once

#include "kernels/hopper/heuristics.hpp"
#include "kernels/hopper/limits.hpp"
#include "kernels/hopper/wgmma/producer.cuh"
#include "kernels/hopper/wgmma/pv_consumer.cuh"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {

inline constexpr int kLoaderRegisters = 48;
inline constexpr int kScorerRegisters = 144;
inline constexpr int kAccumulatorRegisters = 160;
static_assert((kLoaderRegisters + kScorerRegisters + kSides * kAccumulatorRegisters) *
                      kGroupThreads ==
                  64 * 1024,
              "the roles share out the SM's whole register file");

template <class Roles, class T, int kDqk, Keys kKeys>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ Problem p,
                                                      const __grid_constant__ Schedule s,
                                                      const __grid_constant__ CacheMaps maps) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): it has none
  extern __shared__ __align__(kAtomBytes) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  constexpr bool kPaired = kKeys == Keys::kPagedInPairs;
  constexpr int kClusterBlocks = kPaired ? 2 : 1;
  using Feeder = Loader<kDqk, kKeys, Roles::kIsNarrow>;
  const bool has_early_keys = kKeys == Keys::kPaged && maps.has_early_keys;

  prefetch_parameter(p);
  if (threadIdx.x == 0) shared.init_barriers(kClusterBlocks, has_early_keys ? 2 : 1);
  if (threadIdx.x == kWarpLanes && maps.usable) {
    prefetch_tensor_map(maps.halves);
    if (kDqk > kMaxDv) prefetch_tensor_map(maps.rope);
  }
  __syncthreads();
  if constexpr (kPaired) sync_cluster();

  const int group = warpgroup_index();
  if (group == kLoaderGroup) {
    shrink_registers<kLoaderRegisters>();
    // Pairs serve long calls, whose loop runs faster without the second walk in the kernel.
    shared.meeting.feed_and_arrange(
        p, s, !kPaired && s.is_simple, [&](auto is_simple) __attribute__((always_inline)) {
          feed<kKeys == Keys::kListed, is_simple.value>(p, s, Feeder(p, maps, shared));
        });
  } else {
    if (group == kScorerGroup) {
      Feeder(p, maps, shared).fetch_early_queries(s);
      grow_registers<kScorerRegisters>();
      typename Roles::template Scorer<T, kDqk>(p, s, shared, kKeys != Keys::kListed && maps.usable)
          .run();
      Meeting::join_as_scorer();
    } else {
      if (!has_early_keys) {
        scout(p, s, maps.policy);
      } else if (group == 0) {
        Feeder(p, maps, shared).fetch_early_keys(s);
      }
      grow_registers<kAccumulatorRegisters>();
      OutputAccumulator<typename Roles::template Sums<T>>(p, s, shared, group).run(kClusterBlocks);
      Meeting::join_as_accumulator();
    }
    shared.meeting.merge(p, s);
  }
  // The other block of a pair may yet arrive at this one's barriers.
  if constexpr (kPaired) sync_cluster();
}

template <class Roles, class T, Keys kKeys>
auto kernel_for(int d_qk) {
  return d_qk == kMaxDqk ? attention_kernel<Roles, T, kMaxDqk, kKeys>
                         : attention_kernel<Roles, T, kMaxDv, kKeys>;
}

template <class Roles, class T>
auto kernel_for(int d_qk, Keys keys) {
  if constexpr (!Roles::kIsNarrow) {
    if (keys == Keys::kPagedInPairs) return kernel_for<Roles, T, Keys::kPagedInPairs>(d_qk);
  }
  return keys == Keys::kListed ? kernel_for<Roles, T, Keys::kListed>(d_qk)
                               : kernel_for<Roles, T, Keys::kPaged>(d_qk);
}

template <class Roles>
std::string load_16_bit(Device& device) {
  std::string reason = load_sm90(device);
  for_each_format([&]<class T>(T) {
    for (const int d_qk : {kMaxDqk, kMaxDv}) {
      for (const Keys keys : {Keys::kPaged, Keys::kPagedInPairs, Keys::kListed}) {
        if (reason.empty())
          reason = gpu::load(device, kernel_for<Roles, T>(d_qk, keys), sizeof(Shared));
      }
    }
  });
  return reason;
}

inline constexpr Features k16BitFeatures = kBasicAttention | kCacheAttention | k16BitKeys;

// A block takes about as long over a tile with 16 rows as with 64, but writes
// and merges them sooner. So a call that is known to leave SMs idle spreads its rows over those.
inline int choose_rows(const Problem& p, int blocks) {
  // Costs, in the time that writing out a row takes.
  constexpr int kTileCost = 56;
  constexpr int kMeetingCost = 80;
  constexpr int kNarrowSaving = 48;
  // One kernel takes both passes of a shared prefix, and the first has many rows.
  if (p.invariant || p.prefix.groups > 0) return kMmaRows;
  if (p.typical_rows() <= kNarrowRows) return kNarrowRows;
  const int tiles = most_tiles(p);
  int best = kMmaRows;
  int64_t least = INT64_MAX;
  for (int rows = kMmaRows; rows >= kNarrowRows && tiles > 0; rows /= 2) {
    const int64_t parts = blocks / count_row_blocks(p, rows);
    if (parts == 0) break;
    const int written = lesser(rows, p.max_rows());
    const int64_t cost =
        written - (rows == kNarrowRows ? kNarrowSaving : 0) +
        lesser(int64_t{tiles} * kTileCost,
               ceil_div<int64_t>(tiles, parts) * kTileCost + kMeetingCost + written);
    if (cost < least) best = rows;
    least = lesser(least, cost);
  }
  return best;
}

inline Tiling tiling_16_bit(const Problem& p, int blocks, int rows) {
  // Writing out a block of many rows takes about as long as a tile.
  const int unit_cost = lesser(rows, p.max_rows()) > kMmaRows / 2 ? 2 : 1;
  // A lone block is a little faster than its share of memory.
  const int spare_blocks = p.max_rows() <= rows ? blocks / 8 : 0;
  return {rows,          blocks,       kMostGang, unit_cost, sizeof(PartialRow),
          kCounterBytes, spare_blocks, kMmaRows};
}

// Whether every block is known to be soon done.
inline bool is_brief(const Problem& p, const Schedule& s) {
  constexpr int kFewTiles = 6;
  const int64_t tiles = most_tiles(p);
  return tiles > 0 && tiles * p.batch <= int64_t{kFewTiles} * s.workers;
}

// When TMA serves a gang of an even size, the full blocks of a long call run as clusters of two,
// and each fetches half of every tile for both.
template <class Roles>
void attend_16_bit(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  CacheMaps maps = map_cache(p);
  // The first pass over a shared prefix runs the same code as the second, and keeps it in the
  // caches.
  const bool is_first_pass = p.prefix.pass == Pass::kPrefixes;
  const bool pairs =
      maps.usable && s.gang % 2 == 0 && s.block_rows == kMmaRows && !is_brief(p, s) &&
      (!is_first_pass || p.queries.rows({0, greater(p.queries.q_len, 1)}) > kMmaRows);
  const int cluster_blocks = pairs ? 2 : 1;
  const Keys paged = pairs ? Keys::kPagedInPairs : Keys::kPaged;
  const bool read_once = is_first_pass || p.max_rows() <= cluster_blocks * s.block_rows;
  maps.policy = read_once ? kEvictFirst : kEvictNormal;
  // The ring is too short to hide memory's latency from a gang, which is short of tensor cores. A
  // lone block is short of bandwidth, and prefetching costs some.
  maps.prefetches = s.gang > 1;
  // Early keys hold up the queries. Many rows make that too dear in a long call.
  maps.has_early_keys =
      maps.usable && has_plain_units(p, s) && (s.block_rows == kNarrowRows || is_brief(p, s));
  with_format(p.format, [&]<class T>(T) {
    gpu::launch(launch.device, launch.stream,
                {dim3(s.gang, s.workers), kThreads, sizeof(Shared), cluster_blocks},
                kernel_for<Roles, T>(p.d_qk, p.queries.sparse() ? Keys::kListed : paged), p, s,
                maps);
  });
}

}  // namespace mla::gpu::hopper
