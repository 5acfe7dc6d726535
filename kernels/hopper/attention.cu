// Attention over 16-bit caches for sm_90a. One block fills an SM and takes 64 query rows through
// 64-key tiles.
//
// Its four warpgroups have a role each: the loader owns the keys' addresses, the scorer owns Q and
// the softmax, and two accumulators own half of O each. Shared memory is a ring of three tiles
// between them; pipeline.cuh has the barriers. When TMA serves a gang of an even size, its blocks
// run as clusters of two, and each fetches half of every tile for both.

#include "kernels/hip/kernels.hpp"
#include "kernels/hopper/accumulator.cuh"
#include "kernels/hopper/extent.hpp"
#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/loader.cuh"
#include "kernels/hopper/requirements.hpp"
#include "kernels/hopper/scorer.cuh"
#include "kernels/hopper/scout.cuh"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hopper {
namespace {

constexpr int kLoaderRegisters = 48;
constexpr int kScorerRegisters = 144;
constexpr int kAccumulatorRegisters = 160;
static_assert((kLoaderRegisters + kScorerRegisters + kSides * kAccumulatorRegisters) *
                      kGroupThreads ==
                  64 * 1024,
              "the roles share out the SM's whole register file");

template <class T, int kDqk, Keys kKeys>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ Problem p,
                                                      const __grid_constant__ Schedule s,
                                                      const __grid_constant__ CacheMaps maps) {
  extern __shared__ __align__(kAtomBytes) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  constexpr bool kPaired = kKeys == Keys::kPagedInPairs;
  constexpr int kClusterBlocks = kPaired ? 2 : 1;

  prefetch_parameter(p);
  if (threadIdx.x == 0) shared.init_barriers(kClusterBlocks);
  if (threadIdx.x == kWarpLanes && maps.usable) {
    prefetch_tensor_map(maps.halves);
    if (kDqk > kMaxDv) prefetch_tensor_map(maps.rope);
  }
  __syncthreads();
  if constexpr (kPaired) sync_cluster();

  const int group = warpgroup_index();
  if (group == kLoaderGroup) {
    shrink_registers<kLoaderRegisters>();
    feed<kKeys == Keys::kListed>(p, s, Loader<kDqk, kKeys>(p, maps, shared));
    shared.meeting.arrange(p, s);
  } else {
    if (group == kScorerGroup) {
      Loader<kDqk, kKeys>(p, maps, shared).fetch_early_queries(s);
      grow_registers<kScorerRegisters>();
      Scorer<T, kDqk>(p, s, shared, kKeys != Keys::kListed && maps.usable).run();
      Meeting::join_as_scorer();
    } else {
      scout(p, s, maps.policy);
      grow_registers<kAccumulatorRegisters>();
      OutputAccumulator<T>(p, s, shared, group).run(kClusterBlocks);
      Meeting::join_as_accumulator();
    }
    shared.meeting.merge(p, s);
  }
  // The other block of a pair may yet arrive at this one's barriers.
  if constexpr (kPaired) sync_cluster();
}

template <class T, Keys kKeys>
auto kernel_for(int d_qk) {
  return d_qk == kMaxDqk ? attention_kernel<T, kMaxDqk, kKeys> : attention_kernel<T, kMaxDv, kKeys>;
}

template <class T>
auto kernel_for(int d_qk, Keys keys) {
  if (keys == Keys::kListed) return kernel_for<T, Keys::kListed>(d_qk);
  return keys == Keys::kPaged ? kernel_for<T, Keys::kPaged>(d_qk)
                              : kernel_for<T, Keys::kPagedInPairs>(d_qk);
}

std::string load(Device& device) {
  std::string reason = load_common(device);
  if (reason.empty()) reason = load_map_encoder();
  for_each_format([&]<class T>(T) {
    for (const int d_qk : {kMaxDqk, kMaxDv}) {
      for (const Keys keys : {Keys::kPaged, Keys::kPagedInPairs, Keys::kListed}) {
        if (reason.empty()) reason = gpu::load(device, kernel_for<T>(d_qk, keys), sizeof(Shared));
      }
    }
  });
  return reason;
}

const char* declines(const Problem& p) {
  return p.is_all_16_bit() ? declines_layout(p) : "the queries or a cache are quantized";
}

// A block takes as long over a tile with 16 rows as with 64, but writes and merges them sooner. So
// a call that is known to leave SMs idle spreads its rows over those.
int choose_rows(const Problem& p, int blocks) {
  // Costs, in the time that writing out a row takes.
  constexpr int kTileCost = 56;
  constexpr int kMeetingCost = 80;
  const int tiles = most_tiles(p);
  int best = kMmaRows;
  int64_t least = INT64_MAX;
  for (int rows = kMmaRows; rows >= kWarpRows && tiles > 0; rows /= 2) {
    const int64_t parts = blocks / count_row_blocks(p, rows);
    if (parts == 0) break;
    const int written = lesser(rows, p.max_rows());
    const int64_t cost =
        written + lesser(int64_t{tiles} * kTileCost,
                         ceil_div<int64_t>(tiles, parts) * kTileCost + kMeetingCost + written);
    if (cost < least) best = rows;
    least = lesser(least, cost);
  }
  return best;
}

Tiling tiling(const Problem& p, const Device& device) {
  const int blocks = device.properties().compute_units;
  const int rows = choose_rows(p, blocks);
  // Writing out a block of many rows takes about as long as a tile.
  const int unit_cost = lesser(rows, p.max_rows()) > kMmaRows / 2 ? 2 : 1;
  // A lone block is a little faster than its share of memory.
  const int spare_blocks = p.max_rows() <= rows ? blocks / 8 : 0;
  return {rows, blocks, kMostGang, unit_cost, sizeof(hip::PartialRow), 0, spare_blocks, kMmaRows};
}

void attend(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  CacheMaps maps = map_cache(p);
  // The first pass over a shared prefix runs the same code as the second, and keeps it in the
  // caches.
  const bool is_first_pass = p.prefix.pass == Pass::kPrefixes;
  const bool pairs =
      maps.usable && s.gang % 2 == 0 && s.block_rows == kMmaRows &&
      (!is_first_pass || p.queries.rows({0, greater(p.queries.q_len, 1)}) > kMmaRows);
  const int cluster_blocks = pairs ? 2 : 1;
  const Keys paged = pairs ? Keys::kPagedInPairs : Keys::kPaged;
  const bool read_once = is_first_pass || p.max_rows() <= cluster_blocks * s.block_rows;
  maps.policy = read_once ? kEvictFirst : kEvictNormal;
  // The ring is too short to hide memory's latency from a gang, which is short of tensor cores. A
  // lone block is short of bandwidth, and prefetching costs some.
  maps.prefetches = s.gang > 1;
  with_format(p.format, [&]<class T>(T) {
    gpu::launch(launch.device, launch.stream,
                {dim3(s.gang, s.workers), kThreads, sizeof(Shared), cluster_blocks},
                kernel_for<T>(p.d_qk, p.queries.sparse() ? Keys::kListed : paged), p, s, maps);
  });
}

}  // namespace

Kernel wgmma_kernel() {
  return {.name = "hopper_wgmma",
          .description = "wgmma and TMA on sm_90; 16-bit caches; d_qk/d_v of 576/512 or 512/512",
          .platform = Platform::kCuda,
          .load = load,
          .steps = Steps<Problem>{.declines = declines,
                                  .tiling = tiling,
                                  .plan = hip::plan,
                                  .attend = attend,
                                  .merge = nullptr}};
}

}  // namespace mla::hopper
