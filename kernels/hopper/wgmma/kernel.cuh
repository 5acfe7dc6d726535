// Attention over 16-bit caches for sm_90a, shared by hopper_wgmma and hopper_narrow. One block
// fills an SM and takes its query rows through 64-key tiles.
//
// Its four warpgroups are specialized. The producer owns the keys' addresses, the QK consumer owns
// Q and the softmax, and two PV consumers own half of O each. Smem is a three-stage pipeline
// between them, whose barriers pipeline.cuh describes. The `Consumers` parameter names the QK
// consumer and the PV product.
//
// Most of a kernel's code is its producer and its combine. So one kernel holds the consumers of
// both 16-bit types, and of all padded widths, which keeps the build short.
#pragma once

#include <bit>

#include "kernels/hopper/heuristics.hpp"
#include "kernels/hopper/limits.hpp"
#include "kernels/hopper/wgmma/producer.cuh"
#include "kernels/hopper/wgmma/pv_consumer.cuh"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {

inline constexpr int kProducerRegisters = 48;
inline constexpr int kQkRegisters = 144;
inline constexpr int kPvRegisters = 160;
static_assert((kProducerRegisters + kQkRegisters + kSides * kPvRegisters) * kGroupThreads ==
                  64 * 1024,
              "the warpgroups share out the SM's whole register file");

// Calls `body` with the call's 16-bit type and the Widths of its tiles. The compiler places the
// last alternative first in the kernel, where code is the fastest to start, so that is the
// commonest.
template <class Consumers, class W>
MLA_DEVICE void with_tile_type(const Problem& p, const CacheMaps& maps, auto body) {
  const auto with_widths = [&](auto type) MLA_INLINE_LAMBDA {
    if (!W::kIsPadded || maps.half_atoms == kHalfAtoms) return body(type, W());
    if constexpr (W::kIsPadded) {
      if (maps.half_atoms == kHalfAtoms / 4) return body(type, Widths<kMaxDv / 4, true, true>());
      body(type, Widths<kMaxDv / 2, true, true>());
    }
  };
  if constexpr (MLA_FP16 && Consumers::kTakesFp16) {
    if (p.format == Format::kFp16) return with_widths(Fp16());
  }
  with_widths(Bf16());
}

// Runs the warpgroup `group`, which is one of the three consumers, up to the combine.
template <class Consumers, class T, class W, Keys kKeys>
MLA_DEVICE void consume(const Problem& p, const Schedule& s, const CacheMaps& maps,
                        SharedStorage& smem, int group) {
  if (group == kQkGroup) {
    grow_registers<kQkRegisters>();
    typename Consumers::template QkConsumer<T, W, kKeys>(p, s, smem,
                                                         !has_lists(kKeys) && maps.usable)
        .mainloop();
    FusedCombine::join_as_qk_consumer();
  } else {
    grow_registers<kPvRegisters>();
    PvConsumer<typename Consumers::template PvProduct<T, W>>(p, s, smem, group)
        .mainloop(cluster_blocks_of(kKeys));
    FusedCombine::join_as_pv_consumer();
  }
}

template <class Consumers, class W, Keys kKeys>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ Problem p,
                                                      const __grid_constant__ Schedule s,
                                                      const __grid_constant__ CacheMaps maps) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): it has none
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  SharedStorage& smem = *reinterpret_cast<SharedStorage*>(smem_base);
  constexpr bool kMulticast = kKeys == Keys::kPagedMulticast;
  using OwnProducer = Producer<W, kKeys, Consumers::kSwapAb>;
  const bool has_prologue_keys = kKeys == Keys::kPaged && maps.has_prologue_keys;

  prefetch_parameter(p);
  if (threadIdx.x == 0) smem.init_barriers(cluster_blocks_of(kKeys), has_prologue_keys ? 2 : 1);
  if (threadIdx.x == kWarpLanes && maps.usable) {
    prefetch_tensor_map(maps.halves);
    if (W::kHasRope) prefetch_tensor_map(maps.rope);
  }
  __syncthreads();
  if constexpr (kMulticast) sync_cluster();
  if (has_lists(kKeys) && !is_wanted(s)) return;

  const int group = warpgroup_index();
  if (group == kProducerGroup) {
    shrink_registers<kProducerRegisters>();
    // Multicast serves long calls, whose mainloop is faster without a second copy for simple calls
    // in the kernel.
    smem.fused_combine.produce_and_prepare(
        p, s, smem.plan_check,
        !kMulticast && !OwnProducer::kTakesMask && !OwnProducer::kTakesUnions && s.is_simple,
        [&](auto is_simple) __attribute__((always_inline)) {
          constexpr bool kDequantizes =
              kCanDequantize<W, kKeys == Keys::kListed, Consumers::kSwapAb> && !is_simple.value;
          producer_mainloop<has_lists(kKeys), is_simple.value>(
              p, s, smem.plan_check,
              Producer<W, kKeys, Consumers::kSwapAb, kDequantizes>(p, s, maps, smem));
        });
  } else {
    if (group == kQkGroup) {
      OwnProducer(p, s, maps, smem).load_prologue_queries();
    } else if (group == kRight) {
      if constexpr (!has_lists(kKeys)) smem.plan_check.run(p, s);
    } else if (has_prologue_keys) {
      OwnProducer(p, s, maps, smem).load_prologue_keys();
    } else {
      prefetch_first_keys(p, s, maps.policy);
    }
    with_tile_type<Consumers, W>(p, maps, [&]<class T, class Own>(T, Own) MLA_INLINE_LAMBDA {
      consume<Consumers, T, Own, kKeys>(p, s, maps, smem, group);
    });
    smem.fused_combine.combine(p, s);
  }
  // The other block of the cluster may still arrive at this block's barriers.
  if constexpr (kMulticast) sync_cluster();
}

using Variant = void (*)(Problem, Schedule, CacheMaps);

template <bool kHasRope>
using FullWidths = Widths<kMaxDv, kHasRope, false>;

template <class Consumers, class W>
Variant variant_of(Keys keys) {
  if constexpr (!W::kIsPadded && !Consumers::kSwapAb) {
    if (keys == Keys::kPagedMulticast) return attention_kernel<Consumers, W, Keys::kPagedMulticast>;
  }
  if (keys == Keys::kPagedMasked) return attention_kernel<Consumers, W, Keys::kPagedMasked>;
  return keys == Keys::kListed ? attention_kernel<Consumers, W, Keys::kListed>
                               : attention_kernel<Consumers, W, Keys::kPaged>;
}

// `full_d_qk` is the d_qk of a call with full widths, and 0 for any other.
template <class Consumers>
Variant variant_for(Keys keys, int full_d_qk) {
  if constexpr (!Consumers::kSwapAb) {
    if (full_d_qk == 0) return variant_of<Consumers, Widths<kMaxDv, true, true>>(keys);
  }
  return full_d_qk == kMaxDqk ? variant_of<Consumers, FullWidths<true>>(keys)
                              : variant_of<Consumers, FullWidths<false>>(keys);
}

template <class Consumers>
std::string load_16_bit(Device& device) {
  std::string reason = load_sm90(device);
  for (const int full_d_qk : {kMaxDqk, kMaxDv, 0}) {
    for (const Keys keys :
         {Keys::kPaged, Keys::kPagedMulticast, Keys::kPagedMasked, Keys::kListed}) {
      if (reason.empty())
        reason = gpu::load(device, variant_for<Consumers>(keys, full_d_qk), sizeof(SharedStorage));
    }
  }
  return reason;
}

inline constexpr Features k16BitFeatures =
    kBasicAttention | kCacheAttention | k16BitKeys | Features{Feature::kBias};

template <class Consumers>
const char* limits_16_bit(const Problem& p) {
  if (!has_full_widths(p)) {
    if (Consumers::kSwapAb)
      return "d_qk/d_v is not 576/512 or 512/512, or a separate RoPE part is not 64 wide";
    if (padded_latent_cols(p) == 0)
      return "a key is not a multiple of 64 columns that include V, and then a RoPE part of at "
             "most 64";
  }
  if (p.bias.exists() && p.queries.sparse()) return "the call has both a bias and lists";
  if (Consumers::kSwapAb && p.bias.exists() && !has_fp16_mask(p)) return "the bias is not fp16";
  if (has_fp16_mask(p) && !can_add_mask(p))
    return "the softmax scale is too small for an fp16 bias";
  // Tiles are aligned to pages, so the first tile's mask would start before its row of the bias.
  if (p.bias.exists() && p.sources[0].pages.starts != nullptr)
    return "the call has both a bias and kv_starts";
  return nullptr;
}

// Chooses the query rows of a block. A tile takes about as long with 16 rows as with 64, but fewer
// rows are written and combined sooner. So a call that is known to leave SMs idle spreads its rows
// over more blocks.
inline int choose_rows(const Problem& p, int blocks) {
  // These costs are in units of the time that writing out one row takes.
  constexpr int kTileCost = 56;
  constexpr int kCombineCost = 80;
  constexpr int kSwapAbSaving = 48;
  // One kernel takes both passes of a shared prefix, and the first has many rows.
  if (p.invariant || p.prefix.groups > 0) return kMmaRows;
  if (p.typical_rows() <= kSwapAbRows) return kSwapAbRows;
  const int tiles = max_tiles(p);
  int best = kMmaRows;
  int64_t least = INT64_MAX;
  for (int rows = kMmaRows; rows >= kSwapAbRows && tiles > 0; rows /= 2) {
    const int64_t splits = blocks / count_row_blocks(p, rows);
    if (splits == 0) break;
    const int written = min(rows, p.max_rows());
    const int64_t cost = written - (rows == kSwapAbRows ? kSwapAbSaving : 0) +
                         min(int64_t{tiles} * kTileCost,
                             ceil_div<int64_t>(tiles, splits) * kTileCost + kCombineCost + written);
    if (cost < least) best = rows;
    least = min(least, cost);
  }
  return best;
}

inline Tiling tiling_16_bit(const Problem& p, int blocks, int rows) {
  // The epilogue of a block with many rows takes about as long as a tile.
  const int work_item_cost = min(rows, p.max_rows()) > kMmaRows / 2 ? 2 : 1;
  // A block that shares its KV with no other can use a little more than its share of memory
  // bandwidth.
  const int spare_blocks = p.max_rows() <= rows ? blocks / 8 : 0;
  return {
      rows,         blocks,  kMaxBlocksPerWorker, work_item_cost, sizeof(PartialRow), kCounterBytes,
      spare_blocks, kMmaRows};
}

// Whether the call is known to give each block only a few tiles.
inline bool is_short_call(const Problem& p, const Schedule& s) {
  constexpr int kFewTiles = 6;
  const int64_t tiles = max_tiles(p);
  return tiles > 0 && tiles * p.batch <= int64_t{kFewTiles} * s.workers;
}

inline void launch_16_bit(const Launch& launch, Variant variant, const CacheMaps& maps,
                          int cluster_blocks = 1) {
  const Schedule& s = launch.schedule;
  gpu::launch(
      launch.device, launch.stream,
      {dim3(s.blocks_per_worker, s.workers), kThreads, sizeof(SharedStorage), cluster_blocks},
      variant, launch.problem, s, maps);
}

// In a long call whose workers have an even number of 64-row blocks, those form multicast clusters
// of two if TMA can be used. Each block then loads half of every tile for both.
template <class Consumers>
void attend_16_bit(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  const bool is_padded = !has_full_widths(p);
  const int latent_cols = is_padded ? padded_latent_cols(p) : kMaxDv;
  const auto half_atoms = std::bit_ceil<unsigned>(ceil_div(latent_cols, kSides * kAtomCols));
  CacheMaps maps =
      map_cache(p, latent_cols, static_cast<int>(half_atoms), is_padded || p.d_qk == kMaxDqk);
  // The pass over a shared prefix should use the same kernel variant as the second pass, which then
  // finds its code in the caches.
  const bool is_first_pass = p.prefix.pass == Pass::kPrefixes;
  const bool multicasts =
      maps.usable && !is_padded && !p.bias.exists() && s.blocks_per_worker % 2 == 0 &&
      s.block_rows == kMmaRows && !is_short_call(p, s) &&
      (!is_first_pass || p.queries.rows({0, max(p.queries.q_len, 1)}) > kMmaRows);
  const int cluster_blocks = multicasts ? 2 : 1;
  const Keys unmasked = multicasts ? Keys::kPagedMulticast : Keys::kPaged;
  const Keys paged = p.bias.exists() ? Keys::kPagedMasked : unmasked;
  const bool read_once = is_first_pass || p.max_rows() <= cluster_blocks * s.block_rows;
  maps.policy = read_once ? kEvictFirst : kEvictNormal;
  // Blocks that share KV are compute-bound, and three stages are too few to hide DRAM latency from
  // them, so they prefetch to L2. A block on its own is bandwidth-bound, and prefetching would cost
  // it bandwidth.
  maps.prefetches = s.blocks_per_worker > 1;
  // Loading K in the prologue delays Q, so do it only for 16-row tiles or short calls.
  maps.has_prologue_keys = maps.usable && has_plain_work_items(p, s) &&
                           (s.block_rows == kSwapAbRows || is_short_call(p, s));
  launch_16_bit(
      launch,
      variant_for<Consumers>(p.queries.sparse() ? Keys::kListed : paged, is_padded ? 0 : p.d_qk),
      maps, cluster_blocks);
}

}  // namespace mla::gpu::hopper
