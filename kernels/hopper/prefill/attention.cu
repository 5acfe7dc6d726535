// hopper_prefill: attention over K and V in no cache, for sm_90a. One block fills an SM, and its
// two consumer warpgroups take 128 queries of one head through tiles of 128 keys, or of 64 if V is
// wide. With block lists, each consumer takes 64 queries through a pipeline of its own. A third
// warpgroup holds the producers. pipeline.cuh describes the barriers.
//
// A call with too few queries to fill the SMs has its keys split: see split_kv.cuh.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/prefill/consumer.cuh"
#include "kernels/hopper/prefill/producer.cuh"
#include "kernels/hopper/prefill/split_kv.cuh"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {
namespace prefill {
namespace {

template <class T, class Shape>
__global__ __launch_bounds__(kThreads,
                             1) void attention_kernel(const __grid_constant__ Problem p,
                                                      const __grid_constant__ Maps maps,
                                                      const __grid_constant__ WorkOrder order,
                                                      const __grid_constant__ BiasMap bias_map) {
  // The warpgroups redistribute the 168 registers a thread that the block starts with.
  constexpr int kConsumerRegisters = Shape::kListed ? 224 : 232;
  constexpr int kProducerRegisters = (kConsumers + 1) * 168 - kConsumers * kConsumerRegisters;
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  auto* pipelines = reinterpret_cast<Shape::Pipeline*>(smem_base);
  if (threadIdx.x < Shape::kPipelines) {
    pipelines[threadIdx.x].key_ring.init(Shape::kPipelineConsumers);
    pipelines[threadIdx.x].value_ring.init(Shape::kPipelineConsumers);
    publish_barriers();
  }
  if (threadIdx.x == kWarpLanes) {
    for (const RowMap* rows : {&maps.q.main, &maps.q.last, &maps.k.main, &maps.k.last, &maps.v})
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
    Producer<Shape>(p, maps, order, bias_map, pipelines[pipeline])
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

__global__ __launch_bounds__(BiasMap::kThreads) void bias_map_kernel(const BiasMap map,
                                                                     const Bias bias) {
  wait_for_prior_kernel();
  map.write_cell(bias);
}

static_assert(SplitKv::kItemRows == kConsumers * kMmaRows, "a split has the rows of a work item");
static_assert(BiasMap::kCellSize == kConsumers * kMmaRows, "a work item is one row of cells");

struct Variant {
  void (*kernel)(Problem, Maps, WorkOrder, BiasMap) = nullptr;
  size_t smem_bytes = 0;
  int d_qk = 0;
};

struct Widths {
  int d_qk;
  int d_v;
  bool takes_lists = false;
  bool takes_bias = false;
  bool takes_softcap = false;
};
// The widths that have a variant, from the fastest.
constexpr Widths kWidths[] = {
    {.d_qk = 64, .d_v = 64, .takes_lists = true, .takes_bias = true},
    {.d_qk = 96, .d_v = 64},
    {.d_qk = 96, .d_v = 128},
    {.d_qk = 128, .d_v = 128, .takes_lists = true, .takes_bias = true, .takes_softcap = true},
    {.d_qk = 192, .d_v = 128, .takes_lists = true, .takes_bias = true},
    {.d_qk = 192, .d_v = 192},
    {.d_qk = 256, .d_v = 256, .takes_bias = true, .takes_softcap = true}};

// Returns a variant with a null kernel if there is none.
template <size_t kIndex = 0>
Variant variant_at(size_t index, Format format, Extra extra) {
  Variant variant;
  if constexpr (kIndex < std::size(kWidths)) {
    if (index != kIndex) return variant_at<kIndex + 1>(index, format, extra);
    constexpr Widths kOwn = kWidths[kIndex];
    const auto choose = [&]<class Shape>(Shape) {
      variant = {nullptr, Shape::kPipelines * sizeof(typename Shape::Pipeline), Shape::kDqk};
      with_format(format, [&]<class T>(T) { variant.kernel = attention_kernel<T, Shape>; });
    };
    if (extra == Extra::kNothing) choose(Shape<kOwn.d_qk, kOwn.d_v, Extra::kNothing>());
    if constexpr (kOwn.takes_lists) {
      if (extra == Extra::kBlockLists) choose(Shape<kOwn.d_qk, kOwn.d_v, Extra::kBlockLists>());
    }
    if constexpr (kOwn.takes_bias) {
      if (extra == Extra::kBias) choose(Shape<kOwn.d_qk, kOwn.d_v, Extra::kBias>());
    }
    if constexpr (kOwn.takes_softcap) {
      if (extra == Extra::kSoftcap) choose(Shape<kOwn.d_qk, kOwn.d_v, Extra::kSoftcap>());
    }
  }
  return variant;
}

// Returns the first variant that is wide enough for the call.
Variant variant_for(const Problem& p) {
  Extra extra = p.softcap_log2 != 0 ? Extra::kSoftcap : Extra::kNothing;
  if (p.bias.exists()) extra = Extra::kBias;
  if (p.queries.listing == Listing::kBlocks) extra = Extra::kBlockLists;
  for (size_t index = 0; index < std::size(kWidths); ++index) {
    const Widths own = kWidths[index];
    const Variant variant = variant_at(index, p.format, extra);
    if (variant.kernel != nullptr && holds_keys(p, own.d_qk) && p.d_v <= own.d_v) return variant;
  }
  return {};
}

std::string load(Device& device) {
  std::string reason = load_sm90(device);
  if (reason.empty()) reason = gpu::load(device, reset_kernel);
  if (reason.empty()) reason = gpu::load(device, bias_map_kernel);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (size_t index = 0; index < std::size(kWidths); ++index) {
      for (const Extra extra :
           {Extra::kNothing, Extra::kBlockLists, Extra::kBias, Extra::kSoftcap}) {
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
    Features{Feature::kUncachedKeys, Feature::kBlockLists, Feature::kBias, Feature::kSoftcap};

const char* limits(const Problem& p) {
  const bool is_listed = p.queries.listing == Listing::kBlocks;
  if (is_listed && p.bias.exists()) return "the call has both block lists and a bias";
  if (p.softcap_log2 != 0 &&
      (is_listed || p.bias.exists() || p.softcap_log2 > kMaxSoftcap * kLog2e))
    return "the logits are soft-capped, with block lists, a bias or a cap of over 100";
  if (variant_for(p).kernel == nullptr) {
    return is_listed ? "the call has block lists, and is wider than 192/128"
                     : "a separate RoPE part is over 64 wide, or follows over 192 columns";
  }
  return can_map_rows(p) ? nullptr : "a stride is too large for TMA";
}

// The scratch holds the tile scheduler's ticket counter, and then a BiasMap. These are its bytes
// for each block.
constexpr size_t kTicketBytes = 64;
constexpr size_t kMapBytes = size_t{16} * 1024;

Tiling tiling(const Problem& p, const Device& device) {
  return {.block_rows = kMmaRows,
          .blocks = device.properties().compute_units,
          .max_blocks_per_worker = 1,
          .work_item_cost = 1,
          .partial_bytes = p.has_cache() ? 0 : SplitKv::kRowBytes,
          .scratch_bytes = kTicketBytes + (p.has_cache() ? 0 : kMapBytes),
          .max_rows = SplitKv::kItemRows};
}

void plan(const Launch& launch) {
  gpu::launch(launch.device, launch.stream, {dim3(1), 1}, reset_kernel,
              reinterpret_cast<int*>(launch.schedule.scratch));
}

WorkOrder order_work(const Problem& p, int* tickets, int splits) {
  const int heads_per_kv = p.queries.heads_per_kv.value() * p.kv_repeats.value();
  const int64_t section = int64_t{WorkOrder::heads_that_fit(p, typical_keys(p))} * heads_per_kv;
  return {tickets, Divisor(p.heads()), Divisor(heads_per_kv),
          static_cast<int>(min<int64_t>(section, p.heads())), Divisor(splits)};
}

void attend(const Launch& launch) {
  const Problem& p = launch.problem;
  const SplitKv split_kv(p, launch.schedule);
  const WorkOrder order =
      order_work(p, reinterpret_cast<int*>(launch.schedule.scratch), split_kv.splits());
  const Variant variant = variant_for(p);
  const Maps maps{map_rows(p, p.q, query_extents(p, p.d_qk), variant.d_qk),
                  map_rows(p, p.sources[0].rows, key_extents(p, p.d_qk), variant.d_qk),
                  map_rows(p.values, key_extents(p, p.d_v))};
  const BiasMap bias_map(p, reinterpret_cast<uint8_t*>(launch.schedule.scratch) + kTicketBytes,
                         launch.schedule.workers * kMapBytes);
  if (bias_map.cells() > 0)
    gpu::launch(launch.device, launch.stream, {dim3(bias_map.cells()), BiasMap::kThreads},
                bias_map_kernel, bias_map, p.bias);
  gpu::launch(launch.device, launch.stream,
              {dim3(launch.schedule.workers), kThreads, variant.smem_bytes}, variant.kernel,
              split_kv.splits() > 1 ? split_kv.partial_call() : p, maps, order, bias_map);
  if (split_kv.splits() > 1) merge_states(split_kv.merge(), launch.device, launch.stream);
}

bool needs_repair(const Problem& p, const Device& /*device*/) { return p.may_read_hidden_keys(); }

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
                                  .splits_kv = false,
                                  .needs_repair = prefill::needs_repair}};
}

}  // namespace mla::gpu::hopper
