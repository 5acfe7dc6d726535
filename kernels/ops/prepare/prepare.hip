// mla_prepare on a GPU. Each transform has a range of the blocks. Sixteen threads serve a row, or
// in a large call four, which then share out its setup and its shuffles over four times the values.
// A norm reads the row again from cache.
//
// With a pool, a block has some consecutive tokens, of which only those that end a group have a
// row. A scan lists those. In each round, all threads then pool up to sixteen rows into smem, and
// after a barrier sixteen lanes take each. Another barrier ends the round.
#include <array>
#include <span>

#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/row_steps.hpp"
#include "kernels/ops/prepare/row.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockRows = kThreads / kStepLanes;

MLA_DEVICE Values chunk_of_lane(Values own, int mask) {
  MLA_UNROLL
  for (float& value : own.at) value = shuffle_xor(value, mask);
  return own;
}

// The Lanes of row.hpp, of which a thread is kOwn. A row's bits do not depend on that number.
template <int kOwn>
class ThreadLanes {
 public:
  static constexpr int kRowThreads = kStepLanes / kOwn;

  template <class Body>
  MLA_DEVICE void each(Body body) {
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) body(col(i), own_[i]);
  }

  // `mask` is 0 or a power of two.
  template <class Body>
  MLA_DEVICE void exchange(int mask, Body body) {
    if (mask < kRowThreads) {
      each([&](int at, Values& own) MLA_INLINE_LAMBDA {
        body(at, own, mask == 0 ? Values(own) : chunk_of_lane(own, mask));
      });
    }
    MLA_UNROLL
    for (int apart = 1; apart < kOwn; apart *= 2) {
      if (mask != apart * kRowThreads) continue;
      MLA_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        if ((i & apart) != 0) continue;
        const Values before = scaled(own_[i], 1);
        body(col(i), own_[i], own_[i | apart]);
        body(col(i | apart), own_[i | apart], before);
      }
    }
  }

  template <class Body>
  MLA_DEVICE float sum(int width, Body body) {
    float sums[kOwn] = {};
    MLA_UNROLL_TWICE
    for (int first = 0; first < width; first += kStepWidth) {
      MLA_UNROLL
      for (int i = 0; i < kOwn; ++i) sums[i] = body(first + col(i), sums[i]);
    }
    MLA_UNROLL
    for (float& sum : sums) {
      MLA_UNROLL
      for (int mask = 1; mask < kRowThreads; mask *= 2) sum += shuffle_xor(sum, mask);
    }
    over_own(sums, kOwn, [](float a, float b) { return a + b; });
    return sums[0];
  }

  template <class Body>
  MLA_DEVICE void with_largest(int lanes, Body body) {
    uint32_t largest[kOwn];
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) largest[i] = largest_magnitude(own_[i]);
    over_own(largest, lanes / kRowThreads, [](uint32_t a, uint32_t b) { return max(a, b); });
    MLA_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const bool is_new_group = i == 0 || i * kRowThreads % lanes == 0;
      largest[i] =
          is_new_group ? max_among<kRowThreads>(lanes, largest[i]) : largest[max(i - 1, 0)];
      body(col(i), own_[i], largest[i]);
    }
  }

 private:
  MLA_DEVICE static int col(int index) {
    return (index * kRowThreads + thread_index() % kRowThreads) * kChunkValues;
  }

  // Leaves in the first of each `count` values what they come to, as a tree.
  template <class Value, class Operation>
  MLA_DEVICE static void over_own(Value (&values)[kOwn], int count, Operation operation) {
    MLA_UNROLL
    for (int apart = 1; apart < kOwn; apart *= 2) {
      MLA_UNROLL
      for (int i = 0; i < kOwn; i += 2 * apart) {
        if (apart < count) values[i] = operation(values[i], values[i + apart]);
      }
    }
  }

  Values own_[kOwn] = {};
};

// The lanes that a thread is in a large call.
constexpr int kManyLanes = 4;

// The commonest targets of a transform, which have kernels that know their formats. Those take a
// fraction of the instructions and registers.
enum class Common { kNone, kBf16, kE4m3Out, kFp8Of584, kFp8Of656, kFp8Of132 };

MLA_INLINE Common common_target(const Transform& t) {
  const QuantScheme& scheme = t.packing.scheme;
  if (!t.aligned || scheme.fnuz || t.packing.is_q8 || (!t.pool.exists() && t.code != Code::kBf16))
    return Common::kNone;
  if (scheme.latent == Code::kBf16) return Common::kBf16;
  if (!t.slots.exists()) {
    const bool has_step_scales =
        scheme.scale == Code::kFloat && 1 << scheme.group_log2 == kStepWidth;
    return scheme.latent == Code::kE4m3 && has_step_scales ? Common::kE4m3Out : Common::kNone;
  }
  if (t.target.format == Format::kFp8Of584) return Common::kFp8Of584;
  if (t.target.format == Format::kFp8Of656) return Common::kFp8Of656;
  return t.target.format == Format::kFp8Of132 ? Common::kFp8Of132 : Common::kNone;
}

// The whole wave must call this. With kIsCommon, the transform has a common target, and `source`
// has the format `code`.
template <bool kIsCommon, int kOwn = 1>
MLA_DEVICE void run_row(const TransformedRow& row, const Transform& t, const char* source,
                        Code code) {
  if (!any_lane(row.is_written())) return;
  ThreadLanes<kOwn> lanes;
  if constexpr (!kIsCommon) {
    row.run(lanes, source, RowFormats::of(t));
  } else {
    const auto run = [&](bool has_cache, const Packing& packing) MLA_INLINE_LAMBDA {
      row.run(lanes, source, {code, true, has_cache, packing});
    };
    const Common target = common_target(t);
    if (target == Common::kBf16) run(t.slots.exists(), packing_of(Format::kBf16));
    if (target == Common::kE4m3Out) run(false, {packing_of(Format::kFp8Of132).scheme, kStepWidth});
    if (target == Common::kFp8Of584) run(true, packing_of(Format::kFp8Of584));
    if (target == Common::kFp8Of656) run(true, packing_of(Format::kFp8Of656));
    if (target == Common::kFp8Of132) run(true, packing_of(Format::kFp8Of132));
  }
}

template <bool kIsCommon, int kOwn>
MLA_DEVICE void transform_rows(const Prepare& p, const Transform& t, int block) {
  constexpr int kRowThreads = ThreadLanes<kOwn>::kRowThreads;
  const int index = block * kOwn * kBlockRows + thread_index() / kRowThreads;
  // A lane's steps would otherwise each wait for DRAM in turn, and the first for the position too.
  const char* source = t.values.row({0, t.heads.quotient(index), t.heads.remainder(index)});
  const int bytes = index < t.rows ? t.width * bits_of(t.code) / 8 : 0;
  for (int byte = thread_index() % kRowThreads * kCacheLineBytes; byte < bytes;
       byte += kRowThreads * kCacheLineBytes)
    prefetch_to_l2(source + byte);
  run_row<kIsCommon, kOwn>(TransformedRow(p, t, index), t, source, Code::kBf16);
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
MLA_DEVICE void pool_into_smem(const Prepare& p, const Transform& t, int first, int rows) {
  auto& smem = smem_as<PoolStorage>();
  const Pool& pool = t.pool;
  const int lanes_log2 = pool.span > 16 ? 2 : 1;
  const int lane = thread_index() & ((1 << lanes_log2) - 1);
  const int chunks = pool.width / kChunkValues;
  MLA_NO_UNROLL
  for (int done = 0; done < rows * chunks; done += kThreads >> lanes_log2) {
    const int item = done + (thread_index() >> lanes_log2);
    if (!any_lane(item < rows * chunks)) break;
    const PoolToken last = smem.tokens[smem.listed[first + min(item / chunks, rows - 1)]];
    const bool is_wanted = item < rows * chunks && last.state != nullptr &&
                           (t.slots.exists() || TransformedRow(p, t, last.token).is_wanted());
    PoolSums sums =
        pool.sum(last, item % chunks * kChunkValues, is_wanted ? lane : pool.span, 1 << lanes_log2);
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
    has_row = TransformedRow(p, t, first_token + index, token.state != nullptr).is_written();
  }
  const Prefix place = smem.scan.sum(has_row ? 1 : 0);
  if (has_row) smem.listed[place.before] = thread_index();
  __syncthreads();

  const int row_chunks = pool.row / kChunkValues;
  MLA_NO_UNROLL
  for (int i = thread_index(); pool.saves_at_once && i < count * row_chunks; i += kThreads)
    pool.save(smem.tokens[i / row_chunks], i % row_chunks, row_chunks);

  const int chunks = pool.width / kChunkValues;
  const int most = min(PoolStorage::kChunks / chunks, kBlockRows);
  MLA_NO_UNROLL
  for (int first = 0; first < place.total; first += most) {
    const int rows = min(place.total - first, most);
    pool_into_smem(p, t, first, rows);
    __syncthreads();
    const int own = min(thread_index() / kStepLanes, rows - 1);
    const int index = smem.listed[first + own];
    const TransformedRow row(p, t,
                             thread_index() < rows * kStepLanes ? first_token + index : t.rows,
                             smem.tokens[index].state != nullptr);
    run_row<kIsCommon>(row, t, reinterpret_cast<const char*>(smem.pooled + own * chunks),
                       Code::kFloat);
    __syncthreads();
  }
}

// How the blocks are shared out between the transforms.
struct BlockRanges {
  int ends[kMaxTransforms];
  int pooled_tokens[kMaxTransforms];  // the tokens of each block, if the transform has a pool
};

template <bool kHasPools, bool kIsCommon, int kOwn = 1>
__global__ __launch_bounds__(kThreads) void prepare_kernel(const MLA_GRID_CONSTANT Prepare call,
                                                           const BlockRanges ranges) {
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
  wait_for_prior_kernel();
  allow_next_kernel();
  if (index >= p.count) return;
  const Transform& t = p.transforms[index];
  if constexpr (kHasPools) {
    if (t.pool.exists())
      return pool_tokens<kIsCommon>(p, t, block * tokens, min(t.rows - block * tokens, tokens));
  }
  transform_rows<kIsCommon, kOwn>(p, t, block);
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

Form large_form() { return {prepare_kernel<false, true, kManyLanes>, 0}; }

}  // namespace

std::string load_prepare(Device& device) {
  static_assert(sizeof(Prepare) + sizeof(BlockRanges) <= 4096, "a kernel's parameters have 4 KiB");
  const std::string reason =
      load_all(device, std::array{form_for<false>(false), form_for<false>(true),
                                  form_for<true>(false), form_for<true>(true), large_form()});
  return reason.empty() ? load_row_step<SaveTokens>(device) : reason;
}

void prepare(const Prepare& p, Device& device, void* stream) {
  const std::span transforms(p.transforms, p.count);
  bool has_pools = false;
  bool is_common = true;
  int64_t rows = 0;
  int widest = 0;
  for (const Transform& t : transforms) {
    has_pools = has_pools || t.pool.exists();
    is_common = is_common && common_target(t) != Common::kNone;
    rows += t.rows;
    widest = max(widest, t.width);
  }
  constexpr int kAmpleBlocks = 4;  // for each SM or CU
  // The wider rows of so many blocks would leave L2 before a norm had read them twice.
  const bool is_large =
      is_common && !has_pools && widest <= kMaxDqk &&
      rows >= int64_t{kAmpleBlocks} * kManyLanes * kBlockRows * device.properties().compute_units;
  const int block_rows = is_large ? kManyLanes * kBlockRows : kBlockRows;
  BlockRanges ranges{};
  int blocks = 0;
  for (int i = 0; i < kMaxTransforms; ++i) {
    const Transform& t = p.transforms[i];
    // A block has a round's worth of groups, if that leaves enough blocks to fill the GPU.
    const int tokens = ranges.pooled_tokens[i] =
        clamp(t.rows / (4 * device.properties().compute_units), 1,
              clamp(kBlockRows * t.pool.ratio, 1, kThreads));
    ranges.ends[i] = blocks += ceil_div(t.rows, t.pool.exists() ? tokens : block_rows);
  }
  const Form usual = is_common ? form_for<true>(has_pools) : form_for<false>(has_pools);
  const Form form = is_large ? large_form() : usual;
  launch(device, stream, {spread(blocks), kThreads, form.smem_bytes}, form.kernel, p, ranges);
  for (const Transform& t : transforms) {
    const SaveTokens saves{t.pool, p.positions};
    if (t.pool.exists() && !t.pool.saves_at_once)
      for_each_row(device, stream, saves.rows(), t.pool.row / kChunkValues, saves);
  }
}

}  // namespace mla::gpu
