// mla_prepare on a GPU. Each transform has a range of the blocks. Sixteen lanes serve a row, and a
// norm reads it again from cache.
//
// With a pool, a block has one token. Four adjacent lanes share out the span for each chunk of
// columns. Smem takes the pooled row, which the one barrier protects, and the block's first sixteen
// lanes go on from there.
#include <span>

#include "kernels/gpu/row_steps.hpp"
#include "kernels/ops/prepare/row.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockRows = kThreads / kStepLanes;
constexpr int kSpanLanes = 4;

MLA_DEVICE Values chunk_of_lane(Values own, int mask) {
  MLA_UNROLL
  for (float& value : own.at) value = shuffle_xor(value, mask);
  return own;
}

// See row.hpp.
class ThreadLanes {
 public:
  template <class Body>
  MLA_DEVICE void each(Body body) {
    body(col(), own_);
  }

  template <class Body>
  MLA_DEVICE void exchange(int mask, Body body) {
    body(col(), own_, mask == 0 ? Values(own_) : chunk_of_lane(own_, mask));
  }

  template <class Body>
  MLA_DEVICE float sum(Body body) {
    float total = body(col());
    MLA_UNROLL
    for (int mask = 1; mask < kStepLanes; mask *= 2) total += shuffle_xor(total, mask);
    return total;
  }

  template <class Body>
  MLA_DEVICE void with_largest(int lanes, Body body) {
    body(col(), own_, max_among<kStepLanes>(lanes, largest_magnitude(own_)));
  }

 private:
  MLA_DEVICE static int col() { return thread_index() % kStepLanes * kChunkValues; }

  Values own_{};
};

struct PooledRow {
  Values chunks[kMaxPoolWidth / kChunkValues];
};

MLA_DEVICE void pool_into_smem(const Pool& pool, const PoolToken& last) {
  MLA_NO_UNROLL
  for (int first = 0; first < pool.width; first += kThreads / kSpanLanes * kChunkValues) {
    const int col = first + thread_index() / kSpanLanes * kChunkValues;
    const int lane = thread_index() % kSpanLanes;
    PoolSums sums = pool.sum(last, col, col < pool.width ? lane : pool.span, kSpanLanes);
    MLA_UNROLL
    for (int mask = 1; mask < kSpanLanes; mask *= 2) {
      sums.add({chunk_of_lane(sums.max, mask), chunk_of_lane(sums.weights, mask),
                chunk_of_lane(sums.sums, mask)});
    }
    if (lane == 0 && col < pool.width)
      smem_as<PooledRow>().chunks[col / kChunkValues] = sums.mean();
  }
  __syncthreads();
}

// The end of each transform's range of blocks.
struct BlockEnds {
  int at[kMaxTransforms];
};

template <bool kHasPools>
__global__ __launch_bounds__(kThreads) void prepare_kernel(const MLA_GRID_CONSTANT Prepare call,
                                                           const BlockEnds ends) {
  // AMD's compiler would copy the parameter to scratch memory to index it.
  const Prepare& p = unhoisted_first_parameter(call);
  int index = 0;
  int block = spread_index();
  MLA_UNROLL
  for (int i = 0; i < kMaxTransforms; ++i) {
    if (spread_index() < ends.at[i]) continue;
    index = i + 1;
    block = spread_index() - ends.at[i];
  }
  wait_for_prior_kernel();
  allow_next_kernel();
  if (index >= p.count) return;
  const Transform& t = p.transforms[index];

  int row_index = block * kBlockRows + thread_index() / kStepLanes;
  const bool pools = kHasPools && t.pool.exists();
  PoolToken token;
  if (pools) {
    token = t.pool.find(block, p.positions);
    if (t.pool.saves_at_once) t.pool.save(token, thread_index(), kThreads);
    if (TransformedRow(p, t, block, token.state != nullptr).is_wanted())
      pool_into_smem(t.pool, token);
    row_index = thread_index() < kStepLanes ? block : t.rows;
  }
  const TransformedRow row(p, t, row_index, !pools || token.state != nullptr);
  if (!any_lane(row.is_written())) return;

  const char* source = row.values();
  if constexpr (kHasPools) {
    if (pools) source = reinterpret_cast<const char*>(smem_as<PooledRow>().chunks);
  }
  // A lane's steps would otherwise each wait for DRAM in turn.
  const int bytes = pools || !row.is_wanted() ? 0 : t.width * bits_of(t.code) / 8;
  for (int byte = thread_index() % kStepLanes * kCacheLineBytes; byte < bytes;
       byte += kStepLanes * kCacheLineBytes)
    prefetch_to_l2(source + byte);
  ThreadLanes lanes;
  row.run(lanes, source, pools ? Code::kFloat : t.code);
}

}  // namespace

std::string load_prepare(Device& device) {
  static_assert(sizeof(Prepare) + sizeof(BlockEnds) <= 4096, "a kernel's parameters have 4 KiB");
  std::string reason = load(device, prepare_kernel<false>);
  if (reason.empty()) reason = load(device, prepare_kernel<true>, sizeof(PooledRow));
  return reason.empty() ? load_row_step<SaveTokens>(device) : reason;
}

void prepare(const Prepare& p, Device& device, void* stream) {
  const std::span transforms(p.transforms, p.count);
  BlockEnds ends{};
  int blocks = 0;
  bool has_pools = false;
  for (int i = 0; i < kMaxTransforms; ++i) {
    const Transform& t = p.transforms[i];
    ends.at[i] = blocks += t.pool.exists() ? t.rows : ceil_div(t.rows, kBlockRows);
    has_pools = has_pools || t.pool.exists();
  }
  launch(device, stream, {spread(blocks), kThreads, has_pools ? sizeof(PooledRow) : 0},
         has_pools ? prepare_kernel<true> : prepare_kernel<false>, p, ends);
  for (const Transform& t : transforms) {
    if (t.pool.exists() && !t.pool.saves_at_once)
      for_each_row(device, stream, p.tokens, t.pool.row / kChunkValues,
                   SaveTokens{t.pool, p.positions});
  }
}

}  // namespace mla::gpu
