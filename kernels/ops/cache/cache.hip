// Append and gather on a GPU. Sixteen lanes serve a row, and each has all its loads in flight at
// once.
//
// Gather may keep every request's range in smem. Its one barrier follows the writing of those.
#include <array>
#include <utility>

#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/wave.hpp"
#include "kernels/ops/cache/cache.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;
// This many resident blocks let a large GPU run 8,192 rows at once. Older AMD GPUs have half the
// registers.
[[maybe_unused]] constexpr int kResidentBlocks = MLA_GPU_CUDA + MLA_CDNA + MLA_RDNA > 0 ? 4 : 2;
constexpr int kRowLanes = 16;
constexpr int kBlockRows = kThreads / kRowLanes;
constexpr int kStepCols = kRowLanes * kChunkValues;
static_assert(kStepCols >= 1 << packing_of(Format::kFp8Of656).scheme.group_log2,
              "a row's lanes hold a whole group at once");

// Each format has a kernel for aligned buffers, and one more serves all the rest. The blocks of
// q8_0 are never aligned, so its own kernel takes any buffers.
constexpr int kUnaligned = kFormats;
constexpr int kQ8 = static_cast<int>(Format::kQ8);

template <int kVariant>
struct Variant {
  static constexpr bool kAligned = kVariant != kUnaligned && kVariant != kQ8;
  // Unaligned variants take one step at a time, since their steps have far more code.
  static constexpr int kSteps = kAligned ? ceil_div(kMaxDqk, kStepCols) : 1;
  // On AMD GPUs they also need more registers, and so have fewer resident blocks.
  [[maybe_unused]] static constexpr int kBlocks =
      kAligned || MLA_GPU_CUDA ? kResidentBlocks : kResidentBlocks / 2;

  MLA_DEVICE static Packing packing(const QuantizedTensor& cache) {
    if constexpr (kVariant == kUnaligned) return packing_of(cache.format);
    return packing_or_q8(static_cast<Format>(kVariant));
  }

  // Loads kSteps chunks, then stores them, to the end of the row.
  template <class Load, class Prepare, class Store>
  MLA_DEVICE static void move_row(int width, Load load, Prepare prepare, Store store) {
    const int lane_col = thread_index() % kRowLanes * kChunkValues;
    MLA_NO_UNROLL
    for (int done = 0; done < width; done += kSteps * kStepCols) {
      decltype(load(0)) loaded[kSteps];
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step)
        loaded[step] = load(done + step * kStepCols + lane_col);
      prepare();
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (done + step * kStepCols < width)
          store(done + step * kStepCols + lane_col, loaded[step]);
      }
    }
  }
};

MLA_DEVICE int first_row() { return spread_index() * kBlockRows; }
MLA_DEVICE int row_in_block() { return thread_index() / kRowLanes; }

template <int kVariant>
__global__ __launch_bounds__(kThreads,
                             Variant<kVariant>::kBlocks) void append_kernel(const Append a) {
  using V = Variant<kVariant>;
  const int index = first_row() + row_in_block();
  const int byte = thread_index() % kRowLanes * kCacheLineBytes;
  if (index < a.rows && byte < a.keys.rope_col * kValueBytes)
    prefetch_to_l2(a.keys.latent.row({0, a.kv_heads.quotient(index), a.kv_heads.remainder(index)}) +
                   byte);
  wait_for_prior_kernel();
  allow_next_kernel();
  AppendedRow row(a, index, V::packing(a.cache), V::kAligned);
  V::move_row(
      V::packing(a.cache).width(a.d_qk), [&](int col) { return row.load(col); },
      [&] { row.locate_slot(); },
      [&](int col, const Chunk& codes) {
        const Values values = row.values(col, codes);
        row.store(col, values, max_among<kRowLanes>(row.group_chunks(), largest_magnitude(values)));
      });
}

struct Owner {
  int request;  // negative if none
  QueryRange range;
  int start;
};

struct Owners {
  Owner at[kThreads];
};

// Finds a token's request in a batch that has no more requests than a block has threads. It takes
// one round of global loads, where a search takes several.
MLA_DEVICE Owner ask_every_request(const Gather& g, int token) {
  auto& owners = smem_as<Owners>();
  if (const int request = thread_index(); request < g.batch) {
    const int start = g.start(request);
    owners.at[request] = {request, g.ranges.of(request, g.faults), start};
  }
  __syncthreads();
  uint32_t found = 0;  // one more than the request
  MLA_NO_UNROLL
  for (int request = thread_index() % kRowLanes; request < g.batch; request += kRowLanes) {
    const QueryRange range = owners.at[request].range;
    if (token >= range.first_token && token - range.first_token < range.count) found = request + 1;
  }
  found = max_among<kRowLanes>(kRowLanes, found);
  return found > 0 ? owners.at[found - 1] : Owner{-1, {}, 0};
}

// Finds a token's request by binary search. That skips invalid offsets, so the blocks also share
// out the checking of all offsets.
MLA_DEVICE Owner search_for_owner(const Gather& g, int token) {
  const int64_t threads = int64_t{kThreads} * gridDim.x * gridDim.y;
  for (int64_t request = int64_t{kThreads} * spread_index() + thread_index(); request < g.batch;
       request += threads)
    g.ranges.of(static_cast<int>(request), g.faults);
  const int request = g.ranges.owner_of(token, g.batch);
  if (request < 0) return {-1, {}, 0};
  return {request, g.ranges.of(request, g.faults), g.start(request)};
}

// Prefetches the start of every table to L2. A row's data comes after two or three dependent
// lookups, which would be most of a small call's time if each went to DRAM.
MLA_DEVICE void prefetch_lookups(const Gather& g) {
  const int entry = thread_index() * (kCacheLineBytes / static_cast<int>(sizeof(int32_t)));
  const auto prefetch = [&](const int32_t* table, int64_t entries) {
    if (table != nullptr && entry < entries) prefetch_to_l2(table + entry);
  };
  prefetch(g.ranges.offsets, g.batch);
  prefetch(g.starts, g.batch);
  prefetch(g.pages.offsets, g.batch);
  prefetch(
      g.pages.table,
      g.pages.table_len + (g.pages.offsets == nullptr ? (g.batch - 1) * g.pages.table_stride : 0));
}

template <int kVariant>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void gather_kernel(const Gather g) {
  using V = Variant<kVariant>;
  if (blockIdx.x == 0) prefetch_lookups(g);
  wait_for_prior_kernel();
  allow_next_kernel();
  const int index = first_row() + row_in_block();
  const int token = g.kv_heads.quotient(index);
  const Owner owner =
      g.batch <= kThreads ? ask_every_request(g, token) : search_for_owner(g, token);
  if (owner.request < 0) return;
  const GatheredRow row(g, g.locate(owner.request, owner.start, token - owner.range.first_token),
                        token, g.kv_heads.remainder(index), V::packing(g.cache), V::kAligned);
  V::move_row(
      V::packing(g.cache).width(g.d_qk), [&](int col) { return row.load(col); }, [] {},
      [&](int col, const GatheredRow::Loaded& loaded) { row.store(col, loaded); });
}

struct Entries {
  void (*append)(Append);
  void (*gather)(Gather);
};

template <int... kVariants>
std::array<Entries, kUnaligned + 1> list_entries(std::integer_sequence<int, kVariants...> /*all*/) {
  return {Entries{append_kernel<kVariants>, gather_kernel<kVariants>}...};
}

Entries entries(int variant) {
  return list_entries(std::make_integer_sequence<int, kUnaligned + 1>())[variant];
}

template <class Call>
Entries entries_for(const Call& call) {
  const auto own = static_cast<int>(call.cache.format);
  return entries(call.aligned || own == kQ8 ? own : kUnaligned);
}

}  // namespace

std::string load_cache_operators(Device& device) {
  std::string reason;
  for (int variant = 0; variant <= kUnaligned && reason.empty(); ++variant) {
    reason = gpu::load(device, entries(variant).append);
    if (reason.empty()) reason = gpu::load(device, entries(variant).gather, sizeof(Owners));
  }
  return reason;
}

void append(const Append& a, Device& device, void* stream) {
  gpu::launch(device, stream, {gpu::spread(ceil_div(a.rows, kBlockRows)), kThreads},
              entries_for(a).append, a);
}

void gather(const Gather& g, Device& device, void* stream) {
  const int blocks = ceil_div(g.ranges.tokens * g.kv_heads.value(), kBlockRows);
  gpu::launch(device, stream, {gpu::spread(blocks), kThreads, sizeof(Owners)},
              entries_for(g).gather, g);
}

}  // namespace mla::gpu
