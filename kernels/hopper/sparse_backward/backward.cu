// hopper_sparse_backward: the gradients of attention over lists of keys in a bf16 cache, for
// sm_90a. One block of two warpgroups fills an SM, and the blocks take the work items in turn.
// pipeline.cuh describes those, and statistics.cuh and gradients.cuh each a launch.
#include <bit>

#include "kernels/gpu/item_steps.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/hopper/audit_steps.cuh"
#include "kernels/hopper/read_statistics.cuh"
#include "kernels/hopper/sparse_backward/gradients.cuh"
#include "kernels/hopper/sparse_backward/statistics.cuh"
#include "kernels/ops/backward/attention_steps.hpp"

namespace mla::gpu::hopper {
namespace sparse_backward {
namespace {

static_assert(sizeof(SharedStorage) <= kMaxSmemBytes, "a block must fit one SM");

MLA_INLINE int stored_tiles(const Problem& p) {
  return max(ceil_div(p.sources[0].selection.topk, int{kSide}), 1);
}

MLA_DEVICE void for_each_item(const AttentionBackward& b, auto body) {
  wait_for_prior_kernel();
  if (!b.gate.is_open()) return;
  MLA_NO_UNROLL
  for (auto index = static_cast<int>(blockIdx.x); index < WorkItem::count(b);
       index += static_cast<int>(gridDim.x)) {
    const WorkItem item(b, index);
    if (uniform(item.heads()) > 0) body(item);
  }
}

__global__ __launch_bounds__(kThreads,
                             1) void statistics_kernel(const __grid_constant__ AttentionBackward b,
                                                       const float bound_factor) {
  for_each_item(
      b, [&](const WorkItem& item) MLA_INLINE_LAMBDA { find_statistics(b, item, bound_factor); });
}

template <bool kIsFast>
__global__ __launch_bounds__(kThreads,
                             1) void gradients_kernel(const __grid_constant__ AttentionBackward b) {
  StoredTile* stored = reinterpret_cast<StoredTile*>(b.scratch) + blockIdx.x * stored_tiles(b.p);
  for_each_item(b, [&](const WorkItem& item)
                       MLA_INLINE_LAMBDA { Gradients<kIsFast>(b, item, stored).run(); });
}

struct ClearKeyFloats : ClearFloatSums {
  explicit ClearKeyFloats(const KeySums& keys) : ClearFloatSums{as_floats(keys)} {}
};

// Rounds the fast mode's sums into d_k. An item is 16 columns of a key.
struct StoreKeyFloats {
  AttentionBackward b;

  MLA_INLINE int steps() const { return ceil_div(b.p.d_qk, int{kMmaDepth}); }
  int64_t count() const { return b.sums.rows() * steps(); }

  MLA_DEVICE void operator()(int64_t index) const {
    const auto [row, step] = Cell(index, steps());
    const int col = step * kMmaDepth;
    as_floats(b.sums).store(row, step / kAtomSteps, step % kAtomSteps, 1,
                            b.d_keys[KeySums::kKey].row(b.sums.locate(row)) + col * kValueBytes,
                            b.p.d_qk - col);
  }
};

std::string load(Device& device) {
  std::string reason = load_sm90(device);
  if (reason.empty())
    reason =
        load_item_steps<ClearRows, ClearSums, ClearKeyFloats, ReadStatistics, StoreKeyGradients,
                        StoreKeyFloats, SumSinkGradients, ClearAudit, SampleGradients,
                        UnlessPassed<ClearRows>, UnlessPassed<ClearSums>,
                        UnlessPassed<StoreKeyGradients>, UnlessPassed<SumSinkGradients>>(device);
  if (reason.empty()) reason = gpu::load(device, statistics_kernel, sizeof(SharedStorage));
  for (const auto kernel : {gradients_kernel<false>, gradients_kernel<true>}) {
    if (reason.empty()) reason = gpu::load(device, kernel, sizeof(SharedStorage));
  }
  return reason;
}

const char* shape_limits(const Problem& p) {
  if (!p.queries.sparse()) return "the call has no lists of keys";
  return p.sources[0].selection.topk > kMaxListKeys ? "a list has over 4,096 keys" : nullptr;
}

const char* limits(const AttentionBackward& b) {
  const Problem& p = b.p;
  if (!b.is_all_aligned()) return reason_for(Feature::kUnalignedRows);
  if (min(p.q.rope_col, p.sources[0].rows.rope_col) < p.d_qk)
    return reason_for(Feature::kSeparateRope);
  return shape_limits(p);
}

size_t stored_bytes(const Problem& p, const Device& device) {
  const size_t tiles = shape_limits(p) == nullptr ? stored_tiles(p) : 0;
  return tiles * device.properties().compute_units * sizeof(StoredTile);
}

// The audit of the fast mode follows the blocks' stored tiles.
size_t scratch_bytes(const AttentionBackward& b, const Device& device) {
  return stored_bytes(b.p, device) + sizeof(RoundingAudit);
}

// A key's terms from one work item add up to at most its bound. So a sum has room for its bound to
// be lowered by the bits that the number of items leaves.
float bound_factor(int items) {
  constexpr int kSpareBits = 32;
  constexpr int kAmpleBits = 20;
  return power_of_two(
      -min<int>(kSpareBits - std::bit_width(static_cast<unsigned>(items)), kAmpleBits));
}

void run(const AttentionBackward& call, Device& device, void* stream) {
  const ForEachItem for_each_item{device, stream};
  const auto grid_of = [&](const AttentionBackward& b) {
    return Grid{dim3(min(WorkItem::count(b), device.properties().compute_units)), kThreads,
                sizeof(SharedStorage)};
  };
  const auto default_sweep = [&](const AttentionBackward& b) {
    gpu::launch(device, stream, grid_of(b), statistics_kernel, b, bound_factor(WorkItem::count(b)));
    gpu::launch(device, stream, grid_of(b), gradients_kernel<false>, b);
  };
  if (!call.is_fast || call.p.d_qk < kAtomCols || call.p.queries.tokens == 0)
    return differentiate_attention(call.in_default_mode(), default_sweep, for_each_item);

  const auto fast_sweep = [&](const AttentionBackward& b) {
    if (!ReadStatistics::suffices(b)) {
      gpu::launch(device, stream, grid_of(b), statistics_kernel, b, 1.0F);
      for_each_item(ClearKeyFloats(b.sums));  // over which that launch wrote its bounds
    } else if (b.sums.first_head == 0) {
      for_each_item(ReadStatistics{b, b.p.row_order()});
    }
    gpu::launch(device, stream, grid_of(b), gradients_kernel<true>, b);
  };
  differentiate_attention<ClearKeyFloats, StoreKeyFloats>(call, fast_sweep, for_each_item);
  auto* audit = reinterpret_cast<RoundingAudit*>(call.scratch + stored_bytes(call.p, device));
  for_each_item(ClearAudit{audit});
  for_each_item(SampleGradients(call, audit));
  const AttentionBackward again = call.in_default_mode(audit);
  differentiate_attention(again, default_sweep, [&]<class Step>(const Step& step) {
    for_each_item(UnlessPassed<Step>{step, again.gate});
  });
}

}  // namespace
}  // namespace sparse_backward

Kernel sparse_backward_kernel() {
  constexpr Features kFeatures =
      kBasicAttention | Features{Feature::kBf16Keys, Feature::kPagedCache, Feature::kSlotLists,
                                 Feature::kPositionLists, Feature::kListLengths};
  return {"hopper_sparse_backward",
          "attention's gradients: wgmma on sm_90; lists of keys in a bf16 cache", Platform::kCuda,
          sparse_backward::load,
          Steps<AttentionBackward>{.supports = kFeatures,
                                   .run = sparse_backward::run,
                                   .scratch_bytes = sparse_backward::scratch_bytes,
                                   .limits = sparse_backward::limits}};
}

}  // namespace mla::gpu::hopper
