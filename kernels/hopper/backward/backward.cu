// hopper_backward: the gradients of attention over K and V in no cache, for sm_90a. Each of its
// passes is a launch in which one block fills an SM, with two consumer warpgroups and a third for
// the schedulers and producers. pipeline.cuh describes the passes and their barriers.
//
// d_q and the gradients of the keys have a pass each, which both compute S and dP. That takes more
// products than one pass would, but no atomics. The fast mode has that one pass, for bf16 up to
// 192/128. rounding_audit.hpp says when the default passes follow it.
#include <array>

#include "kernels/gpu/item_steps.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/hopper/audit_steps.cuh"
#include "kernels/hopper/backward/consumer.cuh"
#include "kernels/hopper/backward/producer.cuh"
#include "kernels/hopper/backward/repair.cuh"
#include "kernels/hopper/read_statistics.cuh"
#include "kernels/ops/backward/attention_steps.hpp"

namespace mla::gpu::hopper {
namespace backward {
namespace {

template <class T, class Shape>
__global__ __launch_bounds__(kThreads,
                             1) void pass_kernel(const __grid_constant__ AttentionBackward b,
                                                 const __grid_constant__ Maps maps,
                                                 const __grid_constant__ WorkOrder order) {
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  auto* pipelines = reinterpret_cast<Shape::Pipeline*>(smem_base);
  if (threadIdx.x < Shape::kPipelines) {
    pipelines[threadIdx.x].opened.init(1);
    pipelines[threadIdx.x].closed.init(kWarpLanes);
    pipelines[threadIdx.x].resident.init(Shape::kSumsQueries ? Shape::kPipelineConsumers : 1);
    pipelines[threadIdx.x].score_ring.init(Shape::kPipelineConsumers);
    pipelines[threadIdx.x].value_ring.init(Shape::kPipelineConsumers);
    pipelines[threadIdx.x].term_ring.init(Shape::kPipelineConsumers,
                                          Shape::kPipelineConsumers * kGroupThreads);
    publish_barriers();
  }
  __syncthreads();
  wait_for_prior_kernel();
  allow_next_kernel();
  if (!b.gate.is_open()) return;

  const int group = warpgroup_index();
  if (group == kConsumers) {
    shrink_registers<Shape::kProducerRegisters>();
    const int warp = uniform(warp_in_group());
    const int pipeline = warp / 2;
    if (pipeline >= Shape::kPipelines) return;
    if (warp % 2 == 0) {
      Producer<Shape>(b, maps, order, pipelines[pipeline]).mainloop();
    } else {
      schedule<Shape>(b, maps, order, pipelines[pipeline],
                      static_cast<int>(pipeline * gridDim.x + blockIdx.x));
    }
  } else {
    grow_registers<Shape::kConsumerRegisters>();
    Consumer<T, Shape>(b, pipelines[group / Shape::kPipelineConsumers],
                       group % Shape::kPipelineConsumers)
        .mainloop();
  }
}

// The widest keys and values whose gradients fit the registers together.
constexpr int kMaxJointDqk = 192;
constexpr int kMaxJointDv = 128;

constexpr int kRepairWarps = 16;

__global__ __launch_bounds__(kRepairWarps* kWarpLanes) void repair_kernel(
    const __grid_constant__ AttentionBackward b, const RowOrder queries) {
  wait_for_prior_kernel();
  if (reinterpret_cast<const Counters*>(b.scratch)->has_nan == 0) return;
  const int first = static_cast<int>(blockIdx.x) * kRepairWarps + wave_index();
  const int warps = static_cast<int>(gridDim.x) * kRepairWarps;
  for (int row = first; row < queries.count; row += warps) {
    const int request = b.p.queries.owner_of(queries.token(row), b.p.batch);
    if (request < 0) continue;
    const RowIndex at = queries.locate(row);
    RowRepair(b, request).repair_query({request, at.token, at.head});
  }
  for (int64_t row = first; row < b.sums.slots * b.kv_heads(); row += warps) {
    if (const KeyRow key(b, row); key.request >= 0) RowRepair(b, key.request).repair_key(key);
  }
}

struct PassKernel {
  void (*kernel)(AttentionBackward, Maps, WorkOrder) = nullptr;  // null if the pass is left out
  size_t smem_bytes = 0;
};

// A variant also serves narrower calls, since TMA pads their rows with zeros.
struct Variant {
  int d_qk;
  int d_v;
  bool is_listed;
  std::array<PassKernel, kPasses> passes;
};

template <class T, int kDqk, int kDv, bool kListed>
Variant variant_of() {
  Variant variant{kDqk, kDv, kListed, {}};
  const auto add = [&]<Pass kPass>() {
    using Own = Shape<kDqk, kDv, kPass, kListed>;
    variant.passes[static_cast<int>(kPass)] = {pass_kernel<T, Own>,
                                               Own::kPipelines * sizeof(typename Own::Pipeline)};
  };
  add.template operator()<Pass::kStatistics>();
  add.template operator()<Pass::kQueries>();
  if constexpr (kDqk <= kMaxJointDqk && kDv <= kMaxJointDv) {
    add.template operator()<Pass::kKeysAndValues>();
    // In fp16 each key's dS has a scale of its own, so a sum over keys cannot use it.
    if constexpr (std::is_same_v<T, Bf16> && !kListed) add.template operator()<Pass::kAll>();
  } else {
    add.template operator()<Pass::kKeys>();
    add.template operator()<Pass::kValues>();
  }
  return variant;
}

// From the fastest.
std::array<Variant, 5> variants_of(Format format) {
  std::array<Variant, 5> variants{};
  with_format(format, [&]<class T>(T) {
    variants = {variant_of<T, 64, 64, false>(), variant_of<T, 128, 128, false>(),
                variant_of<T, 192, 128, false>(), variant_of<T, 256, 256, false>(),
                variant_of<T, 128, 128, true>()};
  });
  return variants;
}

// Returns one with no width if none is wide enough.
Variant variant_for(const Problem& p) {
  for (const Variant& variant : variants_of(p.format)) {
    if (variant.is_listed == (p.queries.listing == Listing::kBlocks) &&
        holds_keys(p, variant.d_qk) && p.d_v <= variant.d_v)
      return variant;
  }
  return {};
}

std::string load(Device& device) {
  std::string reason = load_sm90(device);
  if (reason.empty())
    reason = load_item_steps<ClearRows, ClearUnusedKeys, ReadStatistics, ClearFloatSums,
                             StoreQueryGradients, SampleGradients, SumSinkGradients>(device);
  if (reason.empty()) reason = gpu::load(device, repair_kernel);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const Variant& variant : variants_of(format)) {
      for (const PassKernel& pass : variant.passes) {
        if (reason.empty() && pass.kernel != nullptr)
          reason = gpu::load(device, pass.kernel, pass.smem_bytes);
      }
    }
  }
  return reason;
}

const char* limits(const AttentionBackward& b) {
  const Problem& p = b.p;
  const PagedKeys& pages = p.sources[0].pages;
  if (!b.is_all_aligned()) return reason_for(Feature::kUnalignedRows);
  if (pages.offsets == nullptr && pages.table_stride == 0 && p.batch > 1)
    return "the keys are flat and have no offsets, so requests may share them";
  if (variant_for(p).d_qk == 0) {
    return p.queries.listing == Listing::kBlocks
               ? "the call has block lists, and is wider than 128/128"
               : "a separate RoPE part is over 64 wide, or follows over 192 columns";
  }
  return can_map_rows(p) && can_map_rows(b.d_out) ? nullptr : "a stride is too large for TMA";
}

WorkOrder order_work(const AttentionBackward& b, Pass pass) {
  const Problem& p = b.p;
  int* tickets = reinterpret_cast<Counters*>(b.scratch)->tickets[b.gate.audit != nullptr ? 1 : 0] +
                 static_cast<int>(pass);
  const int group = p.heads() / b.kv_heads();
  if (pass >= Pass::kKeysAndValues) {
    const int fitting =
        WorkOrder::heads_that_fit(p, int64_t{ceil_div(p.queries.tokens, p.batch)} * group);
    return {tickets, Divisor(b.kv_heads()), Divisor(group), min(fitting, b.kv_heads()), Divisor(1)};
  }
  const int fitting = min(WorkOrder::heads_that_fit(p, typical_keys(p)), b.kv_heads());
  return {tickets, Divisor(p.heads()), Divisor(group), fitting * group, Divisor(1)};
}

void run_passes(const AttentionBackward& b, Device& device, void* stream) {
  const Problem& p = b.p;
  const Variant variant = variant_for(p);
  const SideMaps queries{map_rows(p, p.q, query_extents(p, p.d_qk), variant.d_qk),
                         map_rows(b.d_out, query_extents(p, p.d_v))};
  const SideMaps keys{map_rows(p, p.sources[0].rows, key_extents(p, p.d_qk), variant.d_qk),
                      map_rows(p.values, key_extents(p, p.d_v))};
  const dim3 blocks(device.properties().compute_units);
  const auto run_pass = [&](Pass pass) {
    const PassKernel own = variant.passes[static_cast<int>(pass)];
    if (own.kernel == nullptr) return;
    gpu::launch(device, stream, {blocks, kThreads, own.smem_bytes}, own.kernel, b,
                pass >= Pass::kKeysAndValues ? Maps{keys, queries} : Maps{queries, keys},
                order_work(b, pass));
  };
  const ForEachItem for_each_item{device, stream};
  if (ReadStatistics::suffices(b)) {
    for_each_item(ReadStatistics{b, p.row_order()});
  } else {
    run_pass(Pass::kStatistics);
  }
  const bool is_one_pass =
      b.is_fast && variant.passes[static_cast<int>(Pass::kAll)].kernel != nullptr;
  if (is_one_pass) {
    const FloatSums sums = query_sums(b, variant.d_qk);
    for_each_item(ClearFloatSums{sums});
    run_pass(Pass::kAll);
    for_each_item(StoreQueryGradients{b, p.row_order(), sums});
  } else {
    for (const Pass pass : {Pass::kQueries, Pass::kKeysAndValues, Pass::kKeys, Pass::kValues})
      run_pass(pass);
  }
}

// The sums have room for the widest variant, since a call's layout can change which one it takes.
size_t scratch_bytes(const AttentionBackward& b, const Device& /*device*/) {
  const Problem& p = b.p;
  const bool may_sum =
      b.is_fast && !p.has_cache() && p.d_qk <= kMaxJointDqk && p.d_v <= kMaxJointDv;
  const size_t rows = may_sum ? static_cast<size_t>(p.queries.tokens) * p.heads() : 0;
  return sizeof(Counters) + rows * kMaxJointDqk * sizeof(float);
}

void run(const AttentionBackward& b, Device& device, void* stream) {
  const ForEachItem for_each_item{device, stream};
  if (b.d_sinks != nullptr) for_each_item(ClearRows{b});
  for_each_item(ClearUnusedKeys{b});
  if (b.p.queries.tokens == 0) return sum_sink_gradients(b, for_each_item);
  run_passes(b, device, stream);
  if (b.is_fast) {
    RoundingAudit* audit = &reinterpret_cast<Counters*>(b.scratch)->audit;
    for_each_item(SampleGradients(b, audit));
    run_passes(b.in_default_mode(audit), device, stream);
  }
  if (b.p.mask.hides_any())
    gpu::launch(device, stream,
                {dim3(device.properties().compute_units), kRepairWarps * kWarpLanes}, repair_kernel,
                b, b.p.row_order());
  sum_sink_gradients(b, for_each_item);
}

}  // namespace
}  // namespace backward

Kernel backward_kernel() {
  constexpr Features kFeatures =
      kBasicAttention | k16BitKeys | Features{Feature::kUncachedKeys, Feature::kBlockLists};
  return {"hopper_backward", "attention's gradients: wgmma and TMA on sm_90; keys in no cache",
          Platform::kCuda, backward::load,
          Steps<AttentionBackward>{.supports = kFeatures,
                                   .run = backward::run,
                                   .scratch_bytes = backward::scratch_bytes,
                                   .limits = backward::limits}};
}

}  // namespace mla::gpu::hopper
