// Makes the unions of a sparse call's lists: see kernels/common/scheduler/list_unions.hpp.
//
// A block makes one union at a time. Its entries are those of the queries' lists, one padded list
// after the other, and a thread has every kThreads-th. Two hash tables in smem find the first entry
// that names each slot. Those entries stay, in their order, so a union depends on its lists alone.
// The steps are separated by block barriers.
//
// The tables are not probed, since a warp would wait for its unluckiest lane. Each word goes to the
// first entry that wants it. A slot that loses its word in both tables stays once for each query
// that lists it, which is just as right. The tables' sizes make that rare.
#include "kernels/common/scheduler/list_unions.hpp"
#include "kernels/common/scheduler/tile_scheduler.hpp"
#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/hopper/kernels.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWaveLanes;
constexpr int kResidentBlocks = 2;
constexpr int kOwnEntries = kMaxUnionKeys / kThreads;
static_assert(kThreads == kMinListSize, "in each turn, all threads have entries of one list");
constexpr int kMaxQueries = 1 << kMaxUnionLog2;
constexpr uint32_t kFirstWords = kMaxUnionKeys * 3 / 2;
constexpr uint32_t kSecondWords = kFirstWords / 4;

struct SharedStorage {
  union {
    uint32_t tables[kFirstWords + kSecondWords];  // each word has the index of an entry
    uint8_t members[kMaxUnionKeys];               // at the end: the bits of each key of the union
  };
  int slots[kMaxUnionKeys];  // of each entry; negative if it names no key
  // For each entry that stays, a bit for each query that lists it.
  alignas(16) uint8_t bits[kMaxUnionKeys];
  KeyRun runs[kMaxQueries];
  // The entries that stay, of each 32; then their prefix sums.
  alignas(16) int counts[kOwnEntries * kWarps];
  BlockScan<kThreads> scan;
};

class Union {
 public:
  // `first` is the union's first query, as a request and a token, and `source` its cache.
  MLA_DEVICE Union(const ListUnions& u, QueryRange queries, RowIndex first, int source)
      : u_(u),
        source_(source),
        list_log2_(padded_list_log2(u.given.sources[source].selection.topk)),
        token_(first.outer * u.given.queries.q_len + first.token),
        count_(min(1 << u.union_log2, queries.first_token + queries.count - first.token)) {
    __syncthreads();
    if (const int own = thread_index(); own < count_) {
      const RowBlock block{first.outer, first.token + own, 0, 0, 1};
      smem().runs[own] = TileScheduler::whole(u.given, queries, block).run(source);
    }
    fill(smem().tables, UINT32_MAX);
    fill(smem().bits, 0);
    fill(smem().counts, 0);
    __syncthreads();
    read_slots();
    __syncthreads();
    for_each_key([&](int entry, int slot) {
      if (smem().slots[first_word(slot)] != slot) atomicMin(&second_word(slot), entry);
    });
    __syncthreads();
    mark_members();
    count_entries();
  }

  MLA_DEVICE UnionVerdict::Tiles tiles() const {
    int apart = 0;
    for (int query = 0; query < count_; ++query)
      apart += ceil_div(smem().runs[query].end, +kTileKeys);
    return {apart, ceil_div(length_, +kTileKeys)};
  }

  MLA_DEVICE void store() const {
    int32_t* list = u_.slots[source_] + int64_t{token_} * u_.given.sources[source_].selection.topk;
    for_each_entry([&](int entry) {
      const uint8_t bits = smem().bits[entry];
      const uint32_t staying = __ballot_sync(kAllLanes, bits != 0);
      if (bits == 0) return;
      const int place =
          smem().counts[entry / kWaveLanes] + __popc(staying & ((1U << lane_index()) - 1));
      list[place] = smem().slots[entry];
      smem().members[place] = bits;
    });
    if (thread_index() < count_) u_.lengths[source_][token_ + thread_index()] = length_;
    __syncthreads();
    const int halves = 2 * ceil_div(length_, +kTileKeys);
    MLA_NO_UNROLL
    for (int i = thread_index(); i < halves << u_.union_log2; i += kThreads) {
      const int half = i >> u_.union_log2;
      const int query = i - (half << u_.union_log2);
      if (query < count_)
        reinterpret_cast<uint32_t*>(u_.members.of(token_ + query, source_ > 0, 0))[half] =
            listed_bits(query, half);
    }
  }

 private:
  MLA_DEVICE static SharedStorage& smem() { return smem_as<SharedStorage>(); }

  template <class Array>
  MLA_DEVICE static void fill(Array& array, uint32_t word) {
    constexpr unsigned kChunks = sizeof(Array) / kChunkBytes;
    MLA_UNROLL
    for (unsigned first = 0; first < kChunks; first += kThreads) {
      if (first + threadIdx.x < kChunks)
        reinterpret_cast<uint4*>(array)[first + threadIdx.x] = {word, word, word, word};
    }
  }

  // Returns which of 32 consecutive keys of the union a query lists. The bits of keys past its end
  // are arbitrary, since those are absent anyway.
  MLA_DEVICE static uint32_t listed_bits(int query, int index) {
    constexpr uint32_t kLowBits = 0x01010101U;
    constexpr uint32_t kGather = 0x01020408U;  // a factor that moves those four to bits 24 to 27
    const Chunk* chunks = reinterpret_cast<const Chunk*>(smem().members) + 2 * index;
    const Chunk own[2] = {chunks[0], chunks[1]};
    uint32_t bits = 0;
    MLA_UNROLL
    for (int i = 0; i < 8; ++i)
      bits |= (own[i / 4].at[i % 4] >> query & kLowBits) * kGather >> 24 << 4 * i;
    return bits;
  }

  MLA_DEVICE int entries() const { return count_ << list_log2_; }

  MLA_DEVICE void for_each_entry(auto visit) const {
    MLA_UNROLL_TWICE
    for (int entry = thread_index(); entry < entries(); entry += kThreads) visit(entry);
  }

  // Calls visit(entry, slot) with those that name a key.
  MLA_DEVICE void for_each_key(auto visit) const {
    for_each_entry([&](int entry) {
      if (const int slot = smem().slots[entry]; slot >= 0) visit(entry, slot);
    });
  }

  MLA_DEVICE static uint32_t& first_word(int slot) {
    return smem().tables[__umulhi(slot * 0x9e3779b9U, kFirstWords)];
  }
  MLA_DEVICE static uint32_t& second_word(int slot) {
    return smem().tables[kFirstWords + __umulhi(slot * 0x6a09e667U, kSecondWords)];
  }

  // Also fills the first table. A thread's loads of the lists come first, so that they overlap.
  MLA_DEVICE void read_slots() const {
    int listed[kOwnEntries];
    MLA_UNROLL
    for (int turn = 0; turn < kOwnEntries; ++turn) {
      const int entry = turn * kThreads + thread_index();
      const KeyRun& run = smem().runs[turn * kThreads >> list_log2_ & (kMaxQueries - 1)];
      const int index = entry & ((1 << list_log2_) - 1);
      listed[turn] = entry < entries() && index < run.end ? load_global(run.list + index) : -1;
    }
    MLA_UNROLL
    for (int turn = 0; turn < kOwnEntries; ++turn)
      smem().slots[turn * kThreads + thread_index()] = listed[turn];
    const KeySource& source = u_.given.sources[source_];
    const int page_size = source.pages.page_size.value();
    if (source.selection.holds_positions) {
      for_each_entry([&](int entry) {
        const KeySlot slot = source.resolve(smem().runs[entry >> list_log2_], smem().slots[entry],
                                            0, u_.given.faults);
        smem().slots[entry] = slot.present() ? slot.page * page_size + slot.token : -1;
      });
    }
    const int cache_slots = source.pages.num_pages * page_size;
    for_each_key([&](int entry, int slot) {
      if (slot < cache_slots) {
        atomicMin(&first_word(slot), entry);
      } else {
        smem().slots[entry] = -1;
      }
    });
  }

  // A key that one list repeats counts as often as it is listed, so such lists are only laid end to
  // end.
  MLA_DEVICE void mark_members() const {
    bool repeats = false;
    for_each_key([&](int entry, int slot) {
      uint32_t first = first_word(slot);
      if (smem().slots[first] != slot) first = second_word(slot);
      if (smem().slots[first] != slot) first = entry;
      const uint32_t own = 1U << (entry >> list_log2_) << first % 4 * 8;
      repeats |= (atomicOr(reinterpret_cast<uint32_t*>(smem().bits) + first / 4, own) & own) != 0;
    });
    if (__syncthreads_or(repeats ? 1 : 0) == 0) return;
    for_each_key([&](int entry, int /*slot*/) {
      smem().bits[entry] = static_cast<uint8_t>(1U << (entry >> list_log2_));
    });
  }

  MLA_DEVICE void count_entries() {
    for_each_entry([&](int entry) {
      const int staying = __popc(__ballot_sync(kAllLanes, smem().bits[entry] != 0));
      if (lane_index() == 0) smem().counts[entry / kWaveLanes] = staying;
    });
    __syncthreads();
    const bool has_count = thread_index() < kOwnEntries * kWarps;
    const Prefix sum = smem().scan.sum(has_count ? smem().counts[thread_index()] : 0);
    if (has_count) smem().counts[thread_index()] = sum.before;
    length_ = sum.total;
    __syncthreads();
  }

  const ListUnions& u_;
  int source_;
  int list_log2_;  // of the entries that each list is padded to
  int token_;      // of the first query, among those of the whole batch
  int count_;      // the queries
  int length_ = 0;
};

MLA_INLINE int count_cells(const ListUnions& u) {
  return ceil_div(u.given.queries.tokens, 1 << u.union_log2);
}

// A cell is as many of the batch's tokens as share a union. Calls `use` with each union that starts
// in one. A request's unions count from its own first token.
MLA_DEVICE void for_each_union(const ListUnions& u, int cell, auto use) {
  const Queries& all = u.given.queries;
  const int size = 1 << u.union_log2;
  MLA_NO_UNROLL
  for (int token = cell * size; token < min((cell + 1) * size, all.tokens);) {
    const int request = all.owner_of(token, u.given.batch);
    if (request < 0) {
      ++token;
      continue;
    }
    const QueryRange queries = all.of(request, u.given.faults);
    const RowIndex first{request, token - request * all.q_len, 0};
    const int own = first.token - queries.first_token;
    if (own % size == 0) use(Union(u, queries, first, static_cast<int>(blockIdx.y)));
    token += min(size - own % size, queries.count - own);
  }
}

MLA_DEVICE bool unions_pay(const ListUnions& u) {
  int apart = 0;
  int united = 0;
  for (int i = lane_index(); i < kUnionSamples * u.given.source_count; i += kWaveLanes) {
    const UnionVerdict::Tiles tiles = u.verdict->samples[i % kUnionSamples][i / kUnionSamples];
    apart += tiles.apart;
    united += tiles.united;
  }
  return static_cast<float>(sum_over_wave(united)) * u.tile_cost <
         static_cast<float>(sum_over_wave(apart));
}

// Each block counts the tiles of one cell.
__global__ __launch_bounds__(kThreads, 1) void sample_kernel(const __grid_constant__ ListUnions u) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const auto cell = (2 * blockIdx.x + 1) * int64_t{count_cells(u)} / (2 * kUnionSamples);
  UnionVerdict::Tiles sum{};
  for_each_union(u, static_cast<int>(cell), [&](const Union& own) {
    const UnionVerdict::Tiles tiles = own.tiles();
    sum = {sum.apart + tiles.apart, sum.united + tiles.united};
  });
  if (thread_index() == 0) u.verdict->samples[blockIdx.x][blockIdx.y] = sum;
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void unite_kernel(
    const __grid_constant__ ListUnions u) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const bool pays = unions_pay(u);
  if (blockIdx.x == 0 && blockIdx.y == 0 && thread_index() == 0) {
    u.verdict->wants_unions = pays ? 1 : 0;
    u.verdict->wants_lists = pays ? 0 : 1;
  }
  MLA_NO_UNROLL
  for (auto cell = static_cast<int>(blockIdx.x); pays && cell < count_cells(u);
       cell += static_cast<int>(gridDim.x))
    for_each_union(u, cell, [](const Union& own) { own.store(); });
}

}  // namespace

std::string load_list_unions(Device& device) {
  const std::string reason = gpu::load(device, sample_kernel, sizeof(SharedStorage));
  return reason.empty() ? gpu::load(device, unite_kernel, sizeof(SharedStorage)) : reason;
}

void unite_lists(const ListUnions& unions, Device& device, void* stream) {
  const auto launch = [&](auto kernel, int blocks) {
    gpu::launch(device, stream,
                {dim3(blocks, unions.given.source_count), kThreads, sizeof(SharedStorage)}, kernel,
                unions);
  };
  launch(sample_kernel, kUnionSamples);
  launch(unite_kernel,
         min(count_cells(unions), kResidentBlocks * device.properties().compute_units));
}

}  // namespace mla::gpu::hopper
