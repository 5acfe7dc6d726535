// hopper_prefill: attention over K and V in no cache, for sm_90a. One block fills an SM, and its
// two consumer warpgroups take 128 queries of one head through 128-key tiles. With block lists,
// each consumer takes 64 queries through a pipeline of its own. A third warpgroup holds the
// producers. pipeline.cuh describes the barriers.
//
// A work item is never split, so there is no combine, and a request's bits do not depend on the
// batch.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/hopper/kernels.hpp"
#include "kernels/hopper/limits.hpp"
#include "kernels/hopper/prefill/consumer.cuh"
#include "kernels/hopper/prefill/producer.cuh"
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

struct Variant {
  void (*kernel)(Problem, Maps, WorkOrder) = nullptr;
  size_t smem_bytes = 0;
};

template <class Shape>
Variant variant_of(Format format) {
  Variant variant{nullptr, Shape::kPipelines * sizeof(typename Shape::Pipeline)};
  with_format(format, [&]<class T>(T) { variant.kernel = attention_kernel<T, Shape>; });
  return variant;
}

struct Widths {
  int d_qk;
  int d_v;
};
constexpr Widths kWidths[] = {{192, 128}, {128, 128}, {64, 64}};

// Returns a variant with a null kernel if the widths are not in kWidths.
template <size_t kIndex = 0>
Variant variant_for(Format format, Widths widths, bool listed) {
  if constexpr (kIndex < std::size(kWidths)) {
    constexpr Widths kOwn = kWidths[kIndex];
    if (widths.d_qk != kOwn.d_qk || widths.d_v != kOwn.d_v)
      return variant_for<kIndex + 1>(format, widths, listed);
    return listed ? variant_of<Shape<kOwn.d_qk, kOwn.d_v, true>>(format)
                  : variant_of<Shape<kOwn.d_qk, kOwn.d_v, false>>(format);
  }
  return {};
}

Variant variant_for(const Problem& p) {
  return variant_for(p.format, {p.d_qk, p.d_v}, p.queries.listing == Listing::kBlocks);
}

std::string load(Device& device) {
  std::string reason = load_sm90(device);
  if (reason.empty()) reason = gpu::load(device, reset_kernel);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const Widths widths : kWidths) {
      for (const bool listed : {false, true}) {
        const Variant variant = variant_for(format, widths, listed);
        if (reason.empty()) reason = gpu::load(device, variant.kernel, variant.smem_bytes);
      }
    }
  }
  return reason;
}

constexpr Features kFeatures =
    kBasicAttention | k16BitKeys | Features{Feature::kUncachedKeys, Feature::kBlockLists};

const char* limits(const Problem& p) {
  if (variant_for(p).kernel == nullptr) return "d_qk/d_v is not 192/128, 128/128 or 64/64";
  const QuantizedTensor& keys = p.sources[0].rows;
  for (const Tensor& tensor : {p.q.latent, p.q.rope, keys.latent, keys.rope, p.values}) {
    if (!can_map_rows(tensor)) return "a stride is too large for TMA";
  }
  return rope_limits(p);
}

// Lengths are on the device, so this is the mean of the rows that the requests have room for.
int typical_keys(const Problem& p) {
  const PagedKeys& rows = p.sources[0].pages;
  const bool is_shared_out = rows.offsets != nullptr || rows.starts != nullptr;
  return ceil_div(rows.table_len, is_shared_out ? max(p.batch, 1) : 1);
}

// A work item is one block's to its end, so a few long ones would leave most SMs idle. hip_mma
// takes about twice as long for a tile, but splits the keys over all of them.
const char* defers(const Problem& p, const Device& device) {
  constexpr int kIdleFactor = 6;
  constexpr int kLongKeys = 16384;
  const int64_t work_items =
      int64_t{max(ceil_div(p.queries.tokens, kConsumers * kMmaRows), p.batch)} * p.heads();
  const bool is_long = typical_keys(p) >= kLongKeys && p.mask.before == kMaxKeys &&
                       !p.mask.top_left && p.queries.listing == Listing::kNone;
  return !p.invariant && is_long && work_items * kIdleFactor <= device.properties().compute_units
             ? "the call has few queries and many keys, which it does not split"
             : nullptr;
}

// The scratch holds the tile scheduler's ticket counter.
Tiling tiling(const Problem& /*problem*/, const Device& device) {
  return {kMmaRows, device.properties().compute_units, 1, 1, 0, 64};
}

void plan(const Launch& launch) {
  gpu::launch(launch.device, launch.stream, {dim3(1), 1}, reset_kernel,
              reinterpret_cast<int*>(launch.schedule.scratch));
}

void map_both(RowMap (&maps)[2], const TensorParts& tensor, RowExtents extents) {
  Tensor last = tensor.rope;
  if (tensor.rope_col == extents.cols) {
    last = tensor.latent;
    last.data += ptrdiff_t{extents.cols - kAtomCols} * kValueBytes;
  }
  extents.cols = tensor.rope_col;
  maps[0] = map_rows(tensor.latent, extents);
  extents.cols = kAtomCols;
  maps[1] = map_rows(last, extents);
}

WorkOrder order_work(const Problem& p, int* tickets) {
  // The K and V of a section of heads should stay in L2. Each half of the GPU keeps its own copy of
  // what it reads, so this is under half of L2.
  constexpr int64_t kSectionBytes = int64_t{22} << 20;
  const int64_t head_bytes = int64_t{typical_keys(p)} * (p.d_qk + p.d_v) * kValueBytes;
  const int heads_per_kv = p.queries.heads_per_kv.value() * p.kv_repeats.value();
  const int64_t section = max<int64_t>(kSectionBytes / head_bytes, 1) * heads_per_kv;
  return {tickets, Divisor(p.heads()), Divisor(heads_per_kv),
          static_cast<int>(min<int64_t>(section, p.heads()))};
}

void attend(const Launch& launch) {
  const Problem& p = launch.problem;
  const WorkOrder order = order_work(p, reinterpret_cast<int*>(launch.schedule.scratch));
  const int q_tokens = p.queries.offsets != nullptr ? p.queries.tokens : p.queries.q_len;
  RowExtents keys{p.batch, p.sources[0].pages.table_len, p.heads() / order.heads_per_kv.value(),
                  p.d_qk};
  Maps maps;
  map_both(maps.q, p.q, {p.batch, q_tokens, p.heads(), p.d_qk});
  map_both(maps.k, p.sources[0].rows, keys);
  keys.cols = p.d_v;
  maps.v = map_rows(p.values, keys);
  const Variant variant = variant_for(p);
  gpu::launch(launch.device, launch.stream,
              {dim3(launch.schedule.workers), kThreads, variant.smem_bytes}, variant.kernel, p,
              maps, order);
}

}  // namespace
}  // namespace prefill

Kernel prefill_kernel() {
  return {.name = "hopper_prefill",
          .description =
              "wgmma and TMA on sm_90; prefill over keys in no cache; 192/128, 128/128 or 64/64",
          .platform = Platform::kCuda,
          .load = prefill::load,
          .steps = Steps<Problem>{.supports = prefill::kFeatures,
                                  .limits = prefill::limits,
                                  .tiling = prefill::tiling,
                                  .plan = prefill::plan,
                                  .attend = prefill::attend,
                                  .combine = nullptr,
                                  .splits_kv = false,
                                  .defers = prefill::defers}};
}

}  // namespace mla::gpu::hopper
