// hopper_prefill: attention over K and V in no cache, for sm_90a. One block fills an SM, and its
// two consumer warpgroups take 128 queries of one head through tiles of 128 keys, or of 64 if V is
// wide. With block lists, each consumer takes 64 queries through a pipeline of its own. A third
// warpgroup holds the producers. pipeline.cuh describes the barriers.
//
// A call with too few queries to fill the SMs has its keys split: see split_kv.hpp.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/prefill/consumer.cuh"
#include "kernels/hopper/prefill/producer.cuh"
#include "kernels/hopper/prefill/split_kv.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {
namespace prefill {
namespace {

template <class T, class Shape>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ Problem p,
                                                      const __grid_constant__ Maps maps,
                                                      const __grid_constant__ WorkOrder order) {
  // The warpgroups redistribute the 168 registers a thread that the block starts with.
  constexpr int kConsumerRegisters = Shape::kListed ? 224 : 232;
  constexpr int kProducerRegisters = (kConsumers + 1) * 168 - kConsumers * kConsumerRegisters;
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  auto* pipelines = reinterpret_cast<Shape::Pipeline*>(smem_base);
  if (threadIdx.x < Shape::kPipelines) {
    pipelines[threadIdx.x].key_ring.init();
    pipelines[threadIdx.x].value_ring.init();
    publish_barriers();
  }
  if (threadIdx.x == kWarpLanes) {
    for (const RowMap* rows : {&maps.q[0], &maps.q[1], &maps.k[0], &maps.k[1], &maps.v})
      prefetch_tensor_map(rows->map);
  }
  __syncthreads();

  const int group = warpgroup_index();
  if (group == kConsumers) {
    shrink_registers<kProducerRegisters>();
    const int pipeline = uniform(warp_in_group());
    if (pipeline >= Shape::kPipelines) return;
    // The consumers touch global memory only after a producer has signaled them.
    wait_for_prior_kernel();
    allow_next_kernel();
    Producer<Shape>(p, maps, order, pipelines[pipeline])
        .mainloop(static_cast<int>(pipeline * gridDim.x + blockIdx.x));
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<T, Shape>(p, pipelines[group / Shape::kPipelineConsumers],
                       group % Shape::kPipelineConsumers)
        .mainloop();
  }
}

__global__ void reset_kernel(int* tickets) {
  wait_for_prior_kernel();
  allow_next_kernel();
  *tickets = 0;
}

static_assert(SplitKv::kItemRows == kConsumers * kMmaRows, "a split has the rows of a work item");

struct Variant {
  void (*kernel)(Problem, Maps, WorkOrder) = nullptr;
  size_t smem_bytes = 0;
  int last_col = 0;  // the first column of a K tile's last atom
};

struct Widths {
  int d_qk;
  int d_v;
  bool takes_extras;  // block lists, or a bias
};
// The widths that have a variant, from the fastest.
constexpr Widths kWidths[] = {{64, 64, true},   {96, 64, false},  {96, 128, false},
                              {128, 128, true}, {192, 128, true}, {192, 192, false},
                              {256, 256, false}};

// Returns a variant with a null kernel if there is none.
template <size_t kIndex = 0>
Variant variant_at(size_t index, Format format, Extra extra) {
  Variant variant;
  if constexpr (kIndex < std::size(kWidths)) {
    if (index != kIndex) return variant_at<kIndex + 1>(index, format, extra);
    constexpr Widths kOwn = kWidths[kIndex];
    const auto choose = [&]<class Shape>(Shape) {
      variant = {nullptr, Shape::kPipelines * sizeof(typename Shape::Pipeline),
                 (Shape::KeyTile::kAtoms - 1) * kAtomCols};
      with_format(format, [&]<class T>(T) { variant.kernel = attention_kernel<T, Shape>; });
    };
    if (extra == Extra::kNothing) choose(Shape<kOwn.d_qk, kOwn.d_v, Extra::kNothing>());
    if constexpr (kOwn.takes_extras) {
      if (extra == Extra::kBlockLists) choose(Shape<kOwn.d_qk, kOwn.d_v, Extra::kBlockLists>());
      if (extra == Extra::kBias) choose(Shape<kOwn.d_qk, kOwn.d_v, Extra::kBias>());
    }
  }
  return variant;
}

// The first column of the RoPE part if Q or K stores that apart, and else d_qk.
int rope_col_of(const Problem& p) { return min(p.q.rope_col, p.sources[0].rows.rope_col); }

// Returns the first variant that is wide enough for the call.
Variant variant_for(const Problem& p) {
  const int rope_col = rope_col_of(p);
  const Extra unlisted = p.bias.exists() ? Extra::kBias : Extra::kNothing;
  const Extra extra = p.queries.listing == Listing::kBlocks ? Extra::kBlockLists : unlisted;
  for (size_t index = 0; index < std::size(kWidths); ++index) {
    const Widths own = kWidths[index];
    const Variant variant = variant_at(index, p.format, extra);
    const bool holds_keys =
        rope_col == p.d_qk
            ? p.d_qk <= own.d_qk
            : rope_col <= variant.last_col && p.d_qk - rope_col <= own.d_qk - variant.last_col;
    if (variant.kernel != nullptr && holds_keys && p.d_v <= own.d_v) return variant;
  }
  return {};
}

std::string load(Device& device) {
  std::string reason = load_sm90(device);
  if (reason.empty()) reason = gpu::load(device, reset_kernel);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (size_t index = 0; index < std::size(kWidths); ++index) {
      for (const Extra extra : {Extra::kNothing, Extra::kBlockLists, Extra::kBias}) {
        const Variant variant = variant_at(index, format, extra);
        if (reason.empty() && variant.kernel != nullptr)
          reason = gpu::load(device, variant.kernel, variant.smem_bytes);
      }
    }
  }
  return reason;
}

constexpr Features kFeatures =
    kBasicAttention | k16BitKeys |
    Features{Feature::kUncachedKeys, Feature::kBlockLists, Feature::kBias};

const char* limits(const Problem& p) {
  const bool is_listed = p.queries.listing == Listing::kBlocks;
  if (is_listed && p.bias.exists()) return "the call has both block lists and a bias";
  if (variant_for(p).kernel == nullptr) {
    return is_listed || p.bias.exists()
               ? "the call has block lists or a bias, and is wider than 192/128"
               : "a separate RoPE part is over 64 wide, or follows over 192 columns";
  }
  const QuantizedTensor& keys = p.sources[0].rows;
  for (const Tensor& tensor : {p.q.latent, p.q.rope, keys.latent, keys.rope, p.values}) {
    if (!can_map_rows(tensor)) return "a stride is too large for TMA";
  }
  return nullptr;
}

// The scratch holds the tile scheduler's ticket counter.
Tiling tiling(const Problem& p, const Device& device) {
  return {.block_rows = kMmaRows,
          .blocks = device.properties().compute_units,
          .max_blocks_per_worker = 1,
          .work_item_cost = 1,
          .partial_bytes = p.has_cache() ? 0 : SplitKv::kRowBytes,
          .scratch_bytes = 64,
          .max_rows = SplitKv::kItemRows};
}

void plan(const Launch& launch) {
  gpu::launch(launch.device, launch.stream, {dim3(1), 1}, reset_kernel,
              reinterpret_cast<int*>(launch.schedule.scratch));
}

// Maps Q or K. If either stores its RoPE part apart, both have theirs in the last atom.
void map_both(RowMap (&maps)[2], const Problem& p, const TensorParts& tensor, RowExtents extents) {
  extents.cols = rope_col_of(p);
  maps[0] = maps[1] = map_rows(tensor.latent, extents);
  if (extents.cols == p.d_qk) return;
  Tensor rope = tensor.rope;
  if (tensor.rope_col == p.d_qk) {
    rope = tensor.latent;
    rope.data += ptrdiff_t{extents.cols} * kValueBytes;
  }
  extents.cols = p.d_qk - extents.cols;
  maps[1] = map_rows(rope, extents);
}

WorkOrder order_work(const Problem& p, int* tickets, int splits) {
  // The K and V of a section of heads should stay in L2. Each half of the GPU keeps its own copy of
  // what it reads, so this is under half of L2.
  constexpr int64_t kSectionBytes = int64_t{22} << 20;
  const int64_t head_bytes = int64_t{typical_keys(p)} * (p.d_qk + p.d_v) * kValueBytes;
  const int heads_per_kv = p.queries.heads_per_kv.value() * p.kv_repeats.value();
  const int64_t section = max<int64_t>(kSectionBytes / head_bytes, 1) * heads_per_kv;
  return {tickets, Divisor(p.heads()), Divisor(heads_per_kv),
          static_cast<int>(min<int64_t>(section, p.heads())), Divisor(splits)};
}

void attend(const Launch& launch) {
  const Problem& p = launch.problem;
  const SplitKv split_kv(p, launch.schedule);
  const WorkOrder order =
      order_work(p, reinterpret_cast<int*>(launch.schedule.scratch), split_kv.splits());
  const int q_tokens = p.queries.offsets != nullptr ? p.queries.tokens : p.queries.q_len;
  RowExtents keys{p.batch, p.sources[0].pages.table_len, p.heads() / order.heads_per_kv.value(),
                  p.d_qk};
  Maps maps;
  map_both(maps.q, p, p.q, {p.batch, q_tokens, p.heads(), p.d_qk});
  map_both(maps.k, p, p.sources[0].rows, keys);
  keys.cols = p.d_v;
  maps.v = map_rows(p.values, keys);
  const Variant variant = variant_for(p);
  maps.last_col = rope_col_of(p) < p.d_qk ? 0 : variant.last_col;
  gpu::launch(launch.device, launch.stream,
              {dim3(launch.schedule.workers), kThreads, variant.smem_bytes}, variant.kernel,
              split_kv.splits() > 1 ? split_kv.partial_call() : p, maps, order);
  if (split_kv.splits() > 1) merge_states(split_kv.merge(), launch.device, launch.stream);
}

}  // namespace
}  // namespace prefill

Kernel prefill_kernel() {
  return {.name = "hopper_prefill",
          .description = "wgmma and TMA on sm_90; prefill over keys in no cache",
          .platform = Platform::kCuda,
          .load = prefill::load,
          .steps = Steps<Problem>{.supports = prefill::kFeatures,
                                  .limits = prefill::limits,
                                  .tiling = prefill::tiling,
                                  .plan = prefill::plan,
                                  .attend = prefill::attend,
                                  .combine = nullptr,
                                  .splits_kv = false}};
}

}  // namespace mla::gpu::hopper
