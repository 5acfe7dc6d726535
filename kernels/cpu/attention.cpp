// The CPU's attention kernels, which differ in their instructions. Each thread is a worker, whose
// buffers are in the caller's workspace.
#include <new>

#include "kernels/common/scheduler/tile_scheduler.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/processor.hpp"
#include "kernels/cpu/split_attention.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

constexpr size_t kScratchBytes = max(sizeof(Buffers<FloatTile>), sizeof(Buffers<Bf16Tile>));

// A wide key needs buffers for each of its panels.
int panels_of(const Problem& p) { return p.is_wide() ? kWidePanels : 1; }

Tiling tiling(const Problem& p, const Device& device) {
  return {.block_rows = kBlockRows,
          .blocks = device.properties().compute_units,
          .max_blocks_per_worker = 1,
          .work_item_cost = 1,
          .partial_bytes = value_panels(p.d_v) * sizeof(FloatPartialRow),
          .scratch_bytes = panels_of(p) * kScratchBytes};
}

// `products_for` chooses the products for a split's number of rows.
template <class Tile, class ProductsFor>
void attend_with(const Launch& launch, const Simd& simd, ProductsFor products_for) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  parallel_for(launch.device, s.workers, [&](int worker) {
    const size_t panels = panels_of(p);
    const std::span buffers(new (s.scratch + worker * panels * kScratchBytes) Buffers<Tile>[panels],
                            panels);
    TileScheduler scheduler(p, s, worker);
    const auto take = [&](Split& split) {
      while (scheduler.next(p, s, 0, split)) {
        if (split.block.rows > 0) return true;
      }
      return false;
    };
    Split next;
    for (bool has_next = take(next); has_next;) {
      const Split split = next;
      has_next = take(next);
      SplitAttention(p, s, simd, *products_for(split.block.rows), split, buffers)
          .run(has_next ? &next : nullptr);
    }
  });
}

// Whether the bf16 products, which round the weights, are accurate enough for a call. Only the
// float products take wide keys.
bool suits_bf16_products(const Problem& p) {
  return p.out_code() == Code::kBf16 && p.is_all_16_bit() && p.d_v >= kMinAveragingCols &&
         !p.is_wide();
}

// The int16 products square the keys, which is safe in the range of fp16 and q8_0. Where they round
// depends on a split's other rows, which a batch-invariant call must not.
bool suits_int16_products(const Problem& p) {
  const Format format = p.sources[0].rows.format;
  return p.allows_int16_products && (format == Format::kFp16 || format == Format::kQ8) &&
         p.source_count == 1 && !p.invariant && !p.is_wide() && (p.d_qk | p.d_v) % kGroupCols == 0;
}

// With fewer rows, rounding a KV tile to int16 takes longer than it saves.
constexpr int kMinInt16Rows = 2 * kQueryTileRows;

// The code for one instruction set. Its optional products are used where they suit a call.
struct Instructions {
  const Simd& simd;
  const Products<FloatTile>* int16 = nullptr;
  const Products<Bf16Tile>* bf16 = nullptr;

  void attend(const Launch& launch) const {
    if (bf16 != nullptr && suits_bf16_products(launch.problem))
      return attend_with<Bf16Tile>(launch, simd, [&](int /*rows*/) { return bf16; });
    const bool may_round = int16 != nullptr && suits_int16_products(launch.problem);
    attend_with<FloatTile>(launch, simd, [&](int rows) {
      return may_round && rows >= kMinInt16Rows ? int16 : &simd.products;
    });
  }
};

template <std::string (*kLacks)()>
Kernel cpu_kernel(const char* name, const char* description, void (*run)(const Launch&)) {
  return {.name = name,
          .description = description,
          .platform = Platform::kCpu,
          .load = [](Device&) { return kLacks(); },
          .steps = Steps<Problem>{.supports = kPortableAttention,
                                  .tiling = tiling,
                                  .plan = plan,
                                  .attend = run,
                                  .combine = combine}};
}

std::string lacks_nothing() { return {}; }

#ifdef __x86_64__
template <const Products<Bf16Tile>*... kBf16>
void attend_with_avx512(const Launch& launch) {
  Instructions{kAvx512Simd, has_avx512_vnni() ? &kAvx512Int16Products : nullptr, kBf16...}.attend(
      launch);
}
#endif

}  // namespace

#ifdef __x86_64__
Kernel amx_kernel() {
  return cpu_kernel<lacks_amx>("cpu_amx", "threads and AVX-512; AMX for bf16",
                               attend_with_avx512<&kAmxProducts>);
}

Kernel avx512_bf16_kernel() {
  return cpu_kernel<lacks_avx512_bf16>("cpu_avx512_bf16",
                                       "threads and AVX-512, with its bf16 products",
                                       attend_with_avx512<&kAvx512Bf16Products>);
}

Kernel avx512_kernel() {
  return cpu_kernel<lacks_avx512>("cpu_avx512", "threads and AVX-512", attend_with_avx512<>);
}

Kernel avx2_kernel() {
  return cpu_kernel<lacks_avx2>("cpu_avx2", "threads and AVX2", [](const Launch& launch) {
    Instructions{kAvx2Simd, &kAvx2Int16Products}.attend(launch);
  });
}
#elif defined(__aarch64__)
Kernel neon_bf16_kernel() {
  return cpu_kernel<lacks_neon_bf16>(
      "cpu_neon_bf16", "threads and NEON; BFDOT for bf16", [](const Launch& launch) {
        Instructions{kPortableSimd, nullptr, &kNeonBf16Products}.attend(launch);
      });
}
#endif

Kernel portable_kernel() {
  return cpu_kernel<lacks_nothing>(
      "cpu_portable", "threads and 128-bit vectors: SSE2, NEON or any other",
      [](const Launch& launch) { Instructions{kPortableSimd}.attend(launch); });
}

}  // namespace mla::cpu
