// mla_prepare on a GPU. Each transform has a range of the blocks, or a launch of its own if it
// fills the GPU by itself.
//
// A row with a common target and up to 1,024 columns is held: see held_row.hpp. Sixteen threads
// take any other a step at a time, and its norm reads it again from cache.
//
// With a pool, a block has some consecutive tokens, of which only those that end a group have a
// row. A scan lists those. In each round, all threads then pool up to sixteen rows into smem, and
// after a barrier sixteen lanes take each. Another barrier ends the round.
#include <array>
#include <span>

#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/row_steps.hpp"
#include "kernels/ops/prepare/held_row.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockRows = kThreads / kStepLanes;

// The second launch bound of a kernel. It limits the registers on NVIDIA GPUs, and would count
// waves on AMD's.
template <int kBlocks>
constexpr int kResident = MLA_GPU_CUDA ? kBlocks : 1;

// A short call would wait for DRAM at each of a row's arrays in turn, so it prefetches them.
MLA_DEVICE void prefetch_norm(const Norm& norm) {
  prefetch_values(norm.weight, norm.width, norm.code, thread_index(), kThreads);
  prefetch_values(norm.bias, norm.width, norm.code, thread_index(), kThreads);
}

MLA_INLINE bool is_held(const Transform& t, bool is_common) {
  return is_common && t.width <= kMaxHeldWidth;
}

template <bool kIsCommon>
MLA_DEVICE void transform_rows(const Prepare& p, const Transform& t, int block) {
  if (is_held(t, kIsCommon)) {
    const int threads_log2 = HeldRow::threads_log2(t);
    const int index = block * (kThreads >> threads_log2) + (thread_index() >> threads_log2);
    HeldRow row(t, threads_log2, RowPlace::values_of(t, index));
    const RowPlace place = RowPlace::of(p, t, index);
    if (!any_lane(place.is_written)) return;
    if (!place.is_wanted) row.clear();
    return row.run({p, t, place},
                   [&](auto body) MLA_INLINE_LAMBDA { with_common_formats(t, Code::kBf16, body); });
  }
  const int index = block * kBlockRows + thread_index() / kStepLanes;
  prefetch_values(RowPlace::values_of(t, index), t.width, t.code, thread_index() % kStepLanes,
                  kStepLanes);
  const RowPlace place = RowPlace::of(p, t, index);
  if (!any_lane(place.is_written)) return;
  ThreadLanes<1> lanes;
  TransformedRow(p, t, place)
      .run(lanes, place.source,
           kIsCommon ? common_formats(t, Common::kBf16, Code::kBf16) : RowFormats::of(t));
}

struct LargeStorage {
  RowPlace places[kThreads];
};

// Serves a call's first transform, whose fields are then constant operands. Finding a row's place
// takes nearly as many instructions as the rest. So one thread finds each of a block's `rows`, and
// after a barrier they are held in turns.
template <Common kTarget>
__global__ __launch_bounds__(kThreads,
                             kResident<3>) void large_kernel(const MLA_GRID_CONSTANT Prepare p,
                                                             const int threads_log2,
                                                             const int rows) {
  auto& places = smem_as<LargeStorage>().places;
  const Transform& t = p.transforms[0];
  const int first = spread_index() * rows;
  const int own = thread_index() & (rows - 1);
  prefetch_values(RowPlace::values_of(t, first + own), t.width, Code::kBf16, thread_index() / rows,
                  kThreads / rows);
  wait_for_prior_kernel();
  allow_next_kernel();
  if (thread_index() < rows) {
    const RowPlace place = RowPlace::of(p, t, first + own);
    prefetch_values(place.angles, t.turn.width, p.cos_sin_code, 0, 1);
    places[own] = place;
  }
  __syncthreads();
  MLA_NO_UNROLL
  for (int row = thread_index() >> threads_log2; row < rows; row += kThreads >> threads_log2) {
    if (!any_lane(places[row].is_written)) continue;
    HeldRow(t, threads_log2, places[row].source)
        .run({p, t, places[row]},
             [&](auto body) MLA_INLINE_LAMBDA { body(common_formats(t, kTarget, Code::kBf16)); });
  }
}

struct PoolStorage {
  static constexpr int kChunks = kBlockRows * 512 / kChunkValues;

  Values pooled[kChunks];
  PoolToken tokens[kThreads];
  int listed[kThreads];  // the indices in `tokens` of those that have a row
  BlockScan<kThreads> scan;
};

// Pools `rows` of the listed tokens, from the `first`. Adjacent lanes share out the span for each
// chunk of columns. Their number depends on the span alone, and so do the bits of a sum.
template <bool kIsCommon>
MLA_DEVICE void pool_into_smem(const Prepare& p, const Transform& t, int first, int rows) {
  auto& smem = smem_as<PoolStorage>();
  const Pool& pool = t.pool;
  const int lanes_log2 = pool.span > 16 ? 2 : 1;
  const int chunks = pool.width / kChunkValues;
  MLA_NO_UNROLL
  for (int done = 0; done < rows * chunks; done += kThreads >> lanes_log2) {
    const int thread = unhoisted_thread_index();
    const int lane = thread & ((1 << lanes_log2) - 1);
    const int item = done + (thread >> lanes_log2);
    if (!any_lane(item < rows * chunks)) break;
    const PoolToken& last = smem.tokens[smem.listed[first + min(item / chunks, rows - 1)]];
    const bool is_wanted = item < rows * chunks && last.state != nullptr &&
                           (t.slots.exists() || RowPlace::of(p, t, last.token).is_wanted);
    PoolSums sums = pool.sum<kIsCommon>(last, item % chunks * kChunkValues,
                                        is_wanted ? lane : pool.span, 1 << lanes_log2);
    MLA_NO_UNROLL
    for (int mask = 1; mask < 1 << lanes_log2; mask *= 2) {
      sums.add({chunk_of_lane(sums.max, mask), chunk_of_lane(sums.weights, mask),
                chunk_of_lane(sums.sums, mask)});
    }
    if (lane == 0 && is_wanted) smem.pooled[item] = sums.mean();
  }
}

template <bool kIsCommon>
MLA_DEVICE void pool_tokens(const Prepare& p, const Transform& t, int first_token, int count) {
  auto& smem = smem_as<PoolStorage>();
  const Pool& pool = t.pool;
  bool has_row = false;
  if (const int index = thread_index(); index < count) {
    const PoolToken token = smem.tokens[index] = pool.find(first_token + index, p.positions);
    const RowPlace row = RowPlace::of(p, t, first_token + index, token.state != nullptr);
    has_row = row.is_written;
    prefetch_values(row.angles, t.turn.width, p.cos_sin_code, 0, 1);
  }
  const Prefix place = smem.scan.sum(has_row ? 1 : 0);
  if (has_row) smem.listed[place.before] = thread_index();
  __syncthreads();

  // The last threads save, since the first are the ones to pool a single row.
  const int row_chunks = pool.row / kChunkValues;
  MLA_NO_UNROLL
  for (int i = kThreads - 1 - thread_index(); pool.saves_at_once && i < count * row_chunks;
       i += kThreads)
    pool.save(smem.tokens[i / row_chunks], i % row_chunks, row_chunks);

  const int chunks = pool.width / kChunkValues;
  const int most = min(PoolStorage::kChunks / chunks, kBlockRows);
  MLA_NO_UNROLL
  for (int first = 0; first < place.total; first += most) {
    const int rows = min(place.total - first, most);
    pool_into_smem<kIsCommon>(p, t, first, rows);
    __syncthreads();
    const int thread = unhoisted_thread_index();
    const int own = min(thread / kStepLanes, rows - 1);
    const int index = smem.listed[first + own];
    const RowPlace row =
        RowPlace::of(p, t, thread < rows * kStepLanes ? smem.tokens[index].token : t.rows,
                     smem.tokens[index].state != nullptr);
    const auto run = [&](const RowFormats& formats) MLA_INLINE_LAMBDA {
      ThreadLanes<1> lanes;
      TransformedRow(p, t, row).run(
          lanes, reinterpret_cast<const char*>(smem.pooled + own * chunks), formats);
    };
    if (any_lane(row.is_written)) {
      if constexpr (kIsCommon) {
        with_common_formats(t, Code::kFloat, run);
      } else {
        run(RowFormats::of(t));
      }
    }
    __syncthreads();
  }
}

// How the blocks are shared out between the transforms.
struct BlockRanges {
  int ends[kMaxTransforms];
  int pooled_tokens[kMaxTransforms];  // the tokens of each block, if the transform has a pool
};

template <bool kHasPools, bool kIsCommon>
__global__ __launch_bounds__(kThreads, kResident<kIsCommon ? 2 : 1>) void prepare_kernel(
    const MLA_GRID_CONSTANT Prepare call, const BlockRanges ranges) {
  // AMD's compiler would copy the parameter to scratch memory to index it.
  const Prepare& p = unhoisted_first_parameter(call);
  int index = 0;
  int block = spread_index();
  int tokens = ranges.pooled_tokens[0];
  MLA_UNROLL
  for (int i = 0; i < kMaxTransforms; ++i) {
    if (spread_index() < ranges.ends[i]) continue;
    index = i + 1;
    block = spread_index() - ranges.ends[i];
    tokens = ranges.pooled_tokens[(i + 1) % kMaxTransforms];
  }
  const Transform& t = p.transforms[min(index, kMaxTransforms - 1)];
  prefetch_parameter(t);
  prefetch_norm(t.norm);
  wait_for_prior_kernel();
  allow_next_kernel();
  if (index >= p.count) return;
  if constexpr (kHasPools) {
    if (t.pool.exists())
      return pool_tokens<kIsCommon>(p, t, block * tokens, min(t.rows - block * tokens, tokens));
  }
  transform_rows<kIsCommon>(p, t, block);
}

struct Form {
  void (*kernel)(Prepare, BlockRanges);
  size_t smem_bytes;
};

template <bool kIsCommon>
Form form_for(bool has_pools) {
  return has_pools ? Form{prepare_kernel<true, kIsCommon>, sizeof(PoolStorage)}
                   : Form{prepare_kernel<false, kIsCommon>, 0};
}

// In the order of Common.
auto large_kernels() {
  return std::array{large_kernel<Common::kBf16>, large_kernel<Common::kE4m3Out>,
                    large_kernel<Common::kFp8Of584>, large_kernel<Common::kFp8Of656>,
                    large_kernel<Common::kFp8Of132>};
}

// Rows are held only if this is true. A held row's norm is summed in another order, so the choice
// must not depend on the number of tokens.
bool has_common_targets(const Prepare& p) {
  bool is_common = true;
  for (const Transform& t : std::span(p.transforms, p.count))
    is_common = is_common && common_target(t) != Common::kNone;
  return is_common;
}

bool is_large(const Prepare& p, const Transform& t, const Device& device) {
  constexpr int kAmpleBlocks = 16;  // of one turn, for each SM or CU
  return !t.pool.exists() && is_held(t, has_common_targets(p)) &&
         t.rows / (kThreads >> HeldRow::threads_log2(t)) >=
             kAmpleBlocks * device.properties().compute_units;
}

void launch_large(Prepare p, const Transform& t, Device& device, void* stream) {
  constexpr int kTurns = 4;
  const int threads_log2 = HeldRow::threads_log2(t);
  const int rows = min(kTurns * kThreads >> threads_log2, kThreads);
  p.transforms[0] = t;
  launch(device, stream, {spread(ceil_div(t.rows, rows)), kThreads, sizeof(LargeStorage)},
         large_kernels()[static_cast<int>(common_target(t)) - 1], p, threads_log2, rows);
}

// Serves all the transforms that are not large.
void launch_together(const Prepare& p, Device& device, void* stream) {
  const auto is_served = [&](int i) {
    return i < p.count && !is_large(p, p.transforms[i], device);
  };
  const bool is_common = has_common_targets(p);
  bool has_pools = false;
  BlockRanges ranges{};
  int blocks = 0;
  for (int i = 0; i < kMaxTransforms; ++i) {
    const Transform& t = p.transforms[i];
    // A block has a round's worth of groups, if that leaves enough blocks to fill the GPU.
    const int tokens = ranges.pooled_tokens[i] =
        clamp(t.rows / (4 * device.properties().compute_units), 1,
              clamp(kBlockRows * t.pool.ratio, 1, kThreads));
    const int rows = is_held(t, is_common) ? kThreads >> HeldRow::threads_log2(t) : kBlockRows;
    has_pools = has_pools || (is_served(i) && t.pool.exists());
    if (is_served(i)) blocks += ceil_div(t.rows, t.pool.exists() ? tokens : rows);
    ranges.ends[i] = blocks;
  }
  const Form form = is_common ? form_for<true>(has_pools) : form_for<false>(has_pools);
  if (blocks > 0)
    launch(device, stream, {spread(blocks), kThreads, form.smem_bytes}, form.kernel, p, ranges);
}

}  // namespace

std::string load_prepare(Device& device) {
  static_assert(sizeof(Prepare) + sizeof(BlockRanges) <= 4096, "a kernel's parameters have 4 KiB");
  std::string reason = load_all(device, std::array{form_for<false>(false), form_for<false>(true),
                                                   form_for<true>(false), form_for<true>(true)});
  for (const auto kernel : large_kernels()) {
    if (reason.empty()) reason = load(device, kernel, sizeof(LargeStorage));
  }
  return reason.empty() ? load_row_step<SaveTokens>(device) : reason;
}

void prepare(const Prepare& p, Device& device, void* stream) {
  const std::span transforms(p.transforms, p.count);
  launch_together(p, device, stream);
  for (const Transform& t : transforms) {
    if (is_large(p, t, device)) launch_large(p, t, device, stream);
  }
  for (const Transform& t : transforms) {
    const SaveTokens saves{t.pool, p.positions};
    if (t.pool.exists() && !t.pool.saves_at_once)
      for_each_row(device, stream, saves.rows(), t.pool.row / kChunkValues, saves);
  }
}

}  // namespace mla::gpu
