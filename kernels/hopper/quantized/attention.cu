// hopper_quantized: attention over FP8 and FP4 caches for sm_90a. One block fills an SM and takes
// 16 to 64 query rows through 64-key tiles.
//
// Both products are swap-AB, which makes K and V the operand that a wgmma takes from registers.
// They are dequantized on their way there, so smem holds only the cache's own bytes, and few rows
// cost few tensor core cycles. The four warpgroups are specialized: the producer owns the keys'
// addresses, the QK consumer owns Q and the softmax, and two PV consumers own half of O each.
// pipeline.cuh describes the barriers.

#include <vector>

#include "kernels/common/numeric/alignment.hpp"
#include "kernels/hopper/heuristics.hpp"
#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/limits.hpp"
#include "kernels/hopper/prefetch.cuh"
#include "kernels/hopper/quantized/producer.cuh"
#include "kernels/hopper/quantized/pv_consumer.cuh"
#include "kernels/hopper/quantized/qk_consumer.cuh"
#include "kernels/hopper/quantized/unlike_caches.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {
namespace quantized {
namespace {

constexpr int kProducerRegisters = 40;
constexpr int kQkRegisters = 136;
constexpr int kPvRegisters = 168;
static_assert((kProducerRegisters + kQkRegisters + kSides * kPvRegisters) * kGroupThreads ==
                  64 * 1024,
              "the warpgroups share out the SM's whole register file");

// Prefetches the first two KV tiles to L2. Each half of each warp of a warpgroup finds one box.
MLA_DEVICE void prefetch_first_boxes(const Problem& p, const Schedule& s,
                                     const QuantizedMap& codes) {
  const int warp = uniform(warp_in_group());
  const KeySlot slot = first_slot(p, s, warp + lane_index() / kWarpRows * kGroupWarps);
  MLA_NO_UNROLL
  for (int tile = 0; tile < 2; ++tile) {
    const auto of_tile = [&](int own) {
      return uniform(__shfl_sync(kAllLanes, own, tile * kWarpRows));
    };
    const BoxOrigin box{0, of_tile(slot.token), 0, of_tile(slot.page), 0};
    if (box.at[3] >= 0 && has_prefetch_turn(s, warp + tile * kGroupWarps) && elect_one())
      tma_prefetch(codes.map, box, codes.policy);
  }
}

template <class Formats, int kRows>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ Problem p,
                                                      const __grid_constant__ Schedule s,
                                                      const __grid_constant__ QuantizedMap codes) {
  static_assert(sizeof(SharedStorage<Formats, kRows>) <= kMaxSmemBytes,
                "the pipeline must fit one SM");
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  auto& smem = *reinterpret_cast<SharedStorage<Formats, kRows>*>(smem_base);
  prefetch_parameter(p);
  if (threadIdx.x == 0) smem.init_barriers();
  if constexpr (Formats::kIsPadded) smem.clear_tiles();
  if (threadIdx.x == kWarpLanes && codes.usable) prefetch_tensor_map(codes.map);
  __syncthreads();
  if (!is_wanted(s)) return;

  const int group = warpgroup_index();
  if (group == kProducerGroup) {
    shrink_registers<kProducerRegisters>();
    // Block formats mostly have lists, and padded widths mostly have none. To keep the build short,
    // only the common case has a copy of the code for simple calls.
    constexpr bool kHasSimplePages = !Formats::First::kIsBlock;
    constexpr bool kHasSimpleLists = !Formats::kIsPadded;
    smem.fused_combine.produce_and_prepare(
        p, s, smem.plan_check,
        s.is_simple && (p.queries.sparse() ? kHasSimpleLists : kHasSimplePages),
        [&](auto is_simple) MLA_INLINE_LAMBDA {
          constexpr bool kIsKnown = is_simple.value && kHasSimplePages != kHasSimpleLists;
          if (kIsKnown ? kHasSimpleLists : p.queries.sparse()) {
            producer_mainloop<true, is_simple.value>(
                p, s, smem.plan_check, Producer<Formats, kRows, true>(p, codes, smem));
          } else {
            producer_mainloop<false, is_simple.value>(
                p, s, smem.plan_check, Producer<Formats, kRows, false>(p, codes, smem));
          }
        });
    return;
  }
  // The compiler places the last branch first, where code is the fastest to start. The QK consumer
  // gains the most by that.
  if (group < kQkGroup) {
    if (p.queries.sparse()) {
      prefetch_first_queries<kRows>(p, s);
    } else if (group == kRight) {
      smem.plan_check.run(p, s);
    } else if (codes.has_prologue_keys) {
      prefetch_first_boxes(p, s, codes);
    } else if (p.aligned) {
      prefetch_first_keys(p, s, codes.policy);
    }
    grow_registers<kPvRegisters>();
    PvConsumer<Formats, kRows>(p, s, smem).mainloop();
    FusedCombine::join_as_pv_consumer();
  } else {
    grow_registers<kQkRegisters>();
    QkConsumer<Formats, kRows>(p, s, smem).mainloop();
    FusedCombine::join_as_qk_consumer();
  }
  smem.fused_combine.combine(p, s);
}

struct Variant {
  void (*kernel)(Problem, Schedule, QuantizedMap);
  size_t smem_bytes;
  int pitch;
};

constexpr int kMinRows = 16;
// Padded variants have no blocks of 64 rows, which keeps the build short.
constexpr int kMaxPaddedRows = 32;
constexpr int kPaddedAtoms[] = {3, 5, kMaxAtoms};

// Blocks of 16 rows are memory-bound, so FP8 products would not make them faster.
constexpr int kMinFp8Rows = 32;

// Returns the first variant from kRows on that has `rows` rows. Rows double from each to the next,
// but with FP8 products they grow by 16.
template <class Formats, int kRows = kMinRows>
Variant variant_for(int rows) {
  if constexpr (kRows < (Formats::kIsPadded ? kMaxPaddedRows : kMmaRows)) {
    if (rows > kRows)
      return variant_for<Formats, Formats::kHasFp8Scores ? kRows + kWarpRows : 2 * kRows>(rows);
  }
  return {attention_kernel<Formats, kRows>, sizeof(SharedStorage<Formats, kRows>),
          Formats::First::kPitch};
}

// Returns the narrowest padded variant that holds the widths.
template <size_t kIndex = 0>
Variant padded_variant_for(int d_qk, int d_v, int rows) {
  using Formats = Padded<kPaddedAtoms[kIndex]>;
  if constexpr (kIndex + 1 < std::size(kPaddedAtoms)) {
    if (d_qk > Formats::kAtoms * kAtomCols || d_v > Formats::kPvSides * kHalfCols)
      return padded_variant_for<kIndex + 1>(d_qk, d_v, rows);
  }
  return variant_for<Formats>(rows);
}

// `last` is the format of the call's second cache, or of its only one.
Variant variant_for(Format first, Format last, bool has_fp8_products, int rows) {
  const Packing packing = packing_of(first);
  if (has_fp8_products && rows >= kMinFp8Rows) return variant_for<AllE4m3, kMinFp8Rows>(rows);
  if (!packing.is_block()) return variant_for<WholeScaled>(rows);
  if (first == Format::kFp8Of528F32) return variant_for<FloatScaled512>(rows);
  if (first == Format::kFp8Of584 && last == first && rows == kMmaRows)
    return variant_for<Only584, kMmaRows>(rows);
  return packing.d_qk == kMaxDqk ? variant_for<Blocks576>(rows) : variant_for<Blocks512>(rows);
}

bool takes_fp8_products(const Problem& p) {
  return p.allows_fp8_products && p.q.format == Format::kE4m3 &&
         p.sources[0].rows.format == Format::kE4m3 && has_full_widths(p) && !has_unlike_caches(p);
}

std::string load(Device& device) {
  std::vector<Variant> variants;
  for (int rows = kMinRows; rows <= kMmaRows; rows += kWarpRows) {
    for (const Format cache : {Format::kE4m3, Format::kE5m2, Format::kFp8Of656, Format::kFp8Of584,
                               Format::kFp8Of528, Format::kFp8Of528F32})
      variants.push_back(variant_for(cache, cache, cache == Format::kE4m3, rows));
    for (const int atoms : kPaddedAtoms)
      variants.push_back(padded_variant_for(atoms * kAtomCols, 0, rows));
  }
  const std::string reason = load_sm90(device);
  return reason.empty() ? gpu::load_all(device, variants) : reason;
}

constexpr Features kFeatures = kBasicAttention | kCacheAttention | k16BitKeys |
                               kQuantizedLatentKeys |
                               Features{Feature::kE4m3Queries, Feature::kUnalignedRows};

// Whether all of the call's rows are 16-byte aligned, but for FP8_584 keys, which need 8 bytes.
bool is_aligned_enough(const Problem& p) {
  if (p.aligned) return true;
  const auto is_right = [](const QuantizedTensor& rows) {
    return rows.format == Format::kFp8Of584 ? is_aligned(rows.latent, kChunkBytes / 2)
                                            : is_aligned(rows);
  };
  return has_full_widths(p) && is_aligned(p.q) && is_aligned(p.out) &&
         is_right(p.sources[0].rows) && is_right(p.sources[1].rows);
}

const char* launch_limits(const Problem& p) {
  if (is_16_bit(p.sources[0].rows.format)) return "the keys are not quantized";
  if (!is_aligned_enough(p)) return reason_for(Feature::kUnalignedRows);
  if (packing_of(p.sources[0].rows.format).is_block() && p.format != Format::kBf16)
    return "a block format with fp16";
  if (has_full_widths(p)) return nullptr;
  if (packing_of(p.sources[0].rows.format).is_block())
    return "d_v is not 512, or a separate RoPE part is not 64 wide";
  const auto fits = [&](int col) { return col % kChunkBytes == 0 && p.d_qk - col <= kAtomCols; };
  return fits(p.d_qk) && all_rope_cols(p, fits) ? nullptr
                                                : "a key's parts are not multiples of 16 columns, "
                                                  "or a separate RoPE part is over 64 wide";
}

const char* limits(const Problem& p) {
  if (!has_unlike_caches(p)) return launch_limits(p);
  if (p.invariant || !p.aligned || !is_16_bit(p.q.format))
    return "the caches are unlike, and the call is batch-invariant, unaligned or has e4m3 queries";
  for (int index = 0; index < kSources; ++index) {
    const Problem pass = only_cache(p, index);
    const char* reason = is_16_bit(pass.sources[0].rows.format) ? wgmma_kernel().on().limits(pass)
                                                                : launch_limits(pass);
    if (reason != nullptr) return reason;
  }
  return nullptr;
}

// Whether the call is too short for blocks of 64 rows, which are the cheapest for each tile but
// have the longest prologue and epilogue.
bool is_short_call(const Problem& p, int blocks) {
  constexpr int kMinTiles = 5;
  const int tiles = max_tiles(p);
  return tiles > 0 && count_row_blocks(p, kMmaRows) < ceil_div(kMinTiles * blocks, tiles);
}

Tiling tiling(const Problem& p, const Device& device) {
  const int blocks = device.properties().compute_units;
  int rows = has_unlike_caches(p) ? kMmaRows / 2 : kMinRows;  // hopper_wgmma has no fewer
  const int most = !has_full_widths(p)        ? kMaxPaddedRows
                   : is_short_call(p, blocks) ? kMmaRows / 2
                                              : kMmaRows;
  const int wanted = p.deciding_rows(p.typical_rows());
  while (rows < min(wanted, most)) rows *= 2;
  // With FP8 products, blocks of 48 rows replace those of 64 if a request needs no more of them.
  constexpr int kThreeQuarters = kMmaRows - kWarpRows;
  if (rows == kMmaRows && takes_fp8_products(p) &&
      ceil_div(wanted, kThreeQuarters) == ceil_div(wanted, kMmaRows))
    rows = kThreeQuarters;
  // The states of two passes follow the blocks' counters in the scratch.
  const size_t states = needs_two_passes(p) ? TwoPasses::states_bytes(p) : 0;
  // A work item's prologue and epilogue take about as long as two tiles.
  return {rows,
          blocks,
          kMaxBlocksPerWorker,
          2,
          sizeof(PartialRow),
          kCounterBytes + round_up(ceil_div<size_t>(states, blocks), kCounterBytes)};
}

// Two passes follow the plan of the one with the longer lists.
void plan(const Launch& launch) {
  const Problem& p = launch.problem;
  if (!needs_two_passes(p)) return gpu::plan(launch);
  const int longer = p.sources[1].selection.topk > p.sources[0].selection.topk ? 1 : 0;
  run_on(only_cache(p, longer), launch, gpu::plan);
}

// In a tile a token's scales follow its row, so the consumers need not tell a split format from its
// interleaved twin.
Format tile_format(Format format) {
  if (format == Format::kFp8Of528Split) return Format::kFp8Of528;
  return format == Format::kFp4Of288Split ? Format::kFp4Of288 : format;
}

void launch_once(const Launch& launch) {
  Problem p = launch.problem;
  const Schedule& s = launch.schedule;
  const bool read_once =
      p.typical_rows() <= s.block_rows && (!p.queries.sparse() || p.queries.tokens <= p.batch);
  const Variant variant =
      has_full_widths(p)
          ? variant_for(p.sources[0].rows.format, p.sources[p.source_count - 1].rows.format,
                        takes_fp8_products(p), s.block_rows)
          : padded_variant_for(p.d_qk, p.d_v, s.block_rows);
  QuantizedMap codes = map_quantized_cache(p, variant.pitch);
  codes.policy = read_once ? kEvictFirst : kEvictNormal;
  codes.has_prologue_keys = codes.usable && has_plain_work_items(p, s);
  for (int index = 0; index < p.source_count; ++index) {
    QuantizedTensor& rows = p.sources[index].rows;
    const Packing packing = packing_of(rows.format);
    codes.layouts[index] = {packing.is_block() ? packing.row_bytes() : rows.rope_col,
                            packing.trailing_bytes};
    rows.format = tile_format(rows.format);
  }
  gpu::launch(launch.device, launch.stream,
              {dim3(s.blocks_per_worker, s.workers), kThreads, variant.smem_bytes}, variant.kernel,
              p, s, codes);
}

void attend(const Launch& launch) {
  if (!has_unlike_caches(launch.problem)) return launch_once(launch);
  if (!needs_two_passes(launch.problem)) return wgmma_kernel().on().attend(launch);
  const TwoPasses passes(
      launch.problem,
      launch.schedule.scratch + launch.device.properties().compute_units * kCounterBytes);
  for (int index = 0; index < kSources; ++index) {
    const Problem pass = only_cache(passes.into_state(index), index);
    run_on(pass, launch,
           is_16_bit(pass.sources[0].rows.format) ? wgmma_kernel().on().attend : launch_once);
  }
  merge_states(passes.merge(), launch.device, launch.stream);
}

// See UnionSteps::tile_cost. Twice the rows, the mask and making the unions each add to it.
float union_tile_cost(const Problem& p) {
  return has_full_widths(p) && !has_unlike_caches(p) ? 1.47F : 0;
}

constexpr UnionSteps kUnionSteps{kUnionRows, union_tile_cost, launch_once, unite_lists};

}  // namespace
}  // namespace quantized

Kernel quantized_kernel() {
  return {.name = "hopper_quantized",
          .description = "wgmma on sm_90; FP8 and FP4 caches",
          .platform = Platform::kCuda,
          .load = quantized::load,
          .steps = Steps<Problem>{.supports = quantized::kFeatures,
                                  .limits = quantized::limits,
                                  .tiling = quantized::tiling,
                                  .plan = quantized::plan,
                                  .attend = quantized::attend,
                                  .combine = nullptr,
                                  .unions = &quantized::kUnionSteps}};
}

}  // namespace mla::gpu::hopper
