// How a block of hopper_sparse_backward finds its work and streams its operands.
//
// A work item is up to 128 heads of one query token, against that token's list in tiles of 128
// keys. The heads' q and d_out do not fit smem, so they stream through it like the keys: in slices
// of 128 rows by 64 columns, three to a stage. All threads copy and both warpgroups multiply, and
// one block barrier for each stage publishes it and frees the one before.
//
// A list is first sorted by slot. All blocks then sweep the cache together, so that L2 serves most
// of the keys and of their sums.
#pragma once

#include "kernels/hopper/row_tile.cuh"
#include "kernels/ops/backward/attention.hpp"

namespace mla::gpu::hopper::sparse_backward {

inline constexpr int kGroups = 2;
inline constexpr int kThreads = kGroups * kGroupThreads;
inline constexpr int kSide =
    kGroups * kMmaRows;  // the heads of a work item, and the keys of a tile
inline constexpr int kSideSteps = kSide / kMmaDepth;
inline constexpr int kMaxListKeys = 4096;
inline constexpr int kStages = 3;
inline constexpr int kStageSlices = 3;

using Slice = RowTile<kAtomCols, kSide>;
using Stage = Slice[kStageSlices];

// Where a stage has a slice of each array, if it has one of each.
enum Array : int { kQ, kDOut, kK };

struct SharedStorage {
  Stage stages[kStages];
  union {
    // The rows of the work item's keys, or null for one that is absent.
    const char* keys[kMaxListKeys];
    // While the list is sorted: each key's slot, in the bits above its place in the list.
    uint64_t sorted[kMaxListKeys];
  };
  uint16_t places[kMaxListKeys];  // in the list
  RowFactors factors[kSide];      // of each head
  float bounds[kSide];
  // A slice of one key's terms for each four lanes. The padding avoids bank conflicts.
  Vector<uint64_t, 2> terms[kThreads / 4][kAtomCols / 2 + 4];
  Split split;
};

MLA_DEVICE SharedStorage& smem() {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): it has none
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  return *reinterpret_cast<SharedStorage*>(smem_base);
}

// One of a thread's two rows of a product that has kSide rows.
MLA_DEVICE int own_row(int half) {
  return thread_index() / kWarpLanes * kWarpRows + half * kBandRows + lane_index() / 4;
}

class WorkItem {
 public:
  // A launch has this many, for the KV heads of its sums.
  MLA_INLINE static int count(const AttentionBackward& b) {
    return b.p.queries.tokens * b.sums.heads * head_groups(b.p);
  }

  // Every thread must call it. It has barriers, which also end the use of smem by the item before.
  MLA_DEVICE WorkItem(const AttentionBackward& b, int index) : b_(b), p_(b.p) {
    __syncthreads();
    if (thread_index() == 0) describe(index);
    __syncthreads();
    tiles_ = uniform(ceil_div(max(run().end, 0), int{kSide}));
    if (heads() == 0) return;
    sort_list();
    MLA_UNROLL_TWICE
    for (int key = thread_index(); key < tiles_ * kSide; key += kThreads) {
      smem().places[key] = static_cast<uint16_t>(smem().sorted[key]);
      const KeySlot slot = slot_of(key);
      smem().keys[key] = slot.present()
                             ? p_.sources[0].rows.latent.row({slot.page, slot.token, kv_head()})
                             : nullptr;
    }
    first_q_ = p_.q.latent.row(locate(0));
    first_d_out_ = b.d_out.row(locate(0));
    __syncthreads();
  }

  MLA_DEVICE int heads() const { return smem().split.block.rows; }  // 0 for a token of no request
  MLA_DEVICE int tiles() const { return tiles_; }
  MLA_DEVICE int slices() const { return ceil_div(p_.d_qk, int{kAtomCols}); }
  MLA_DEVICE RowIndex locate(int head) const { return smem().split.block.locate(p_, head); }

  // Returns a key's row among the KeySums, or -1 if it is absent.
  MLA_DEVICE int64_t sums_row(int key) const {
    const KeySlot slot = slot_of(key);
    return slot.present() ? b_.sums.row_of(slot, kv_head()) : -1;
  }

  // Starts copying a slice of an array. What it lacks becomes zeros. Only q and d_out are read
  // again soon enough to stay in L2.
  MLA_DEVICE void copy(Slice& to, Array array, int tile, int slice) const {
    constexpr int kRowThreads = kAtomCols / kChunkValues;
    const int chunk = thread_index() % kRowThreads;
    const int col = slice * kAtomCols + chunk * kChunkValues;
    const bool has_col = col < (array == kDOut ? p_.d_v : p_.d_qk);
    const int rows = heads();
    MLA_UNROLL
    for (int first = 0; first < kSide; first += kThreads / kRowThreads) {
      const int row = first + thread_index() / kRowThreads;
      const char* from = array == kK   ? smem().keys[tile * kSide + row]
                         : array == kQ ? first_q_ + row * p_.q.latent.head_stride
                                       : first_d_out_ + row * b_.d_out.head_stride;
      const bool exists = has_col && (array == kK ? from != nullptr : row < rows);
      cp_async_chunk(smem_address(&to) + to.columns[0].chunk_offset(row, chunk),
                     exists ? from + col * kValueBytes : first_q_, exists,
                     array == kK ? kEvictFirst : kEvictNormal);
    }
  }

 private:
  MLA_INLINE static int head_groups(const Problem& p) {
    return ceil_div(p.queries.heads_per_kv.value(), int{kSide});
  }

  MLA_DEVICE static const KeyRun& run() { return smem().split.runs[0]; }
  MLA_DEVICE static int kv_head() { return smem().split.block.kv_head; }
  MLA_DEVICE KeySlot slot_at(int place) const {
    return p_.sources[0].locate(run(), place, p_.faults);
  }
  MLA_DEVICE KeySlot slot_of(int key) const { return slot_at(smem().places[key]); }

  // A bitonic sort, which leaves the absent keys last.
  MLA_DEVICE void sort_list() const {
    uint64_t* sorted = smem().sorted;
    int size = kSide;
    while (size < tiles_ * kSide) size *= 2;
    MLA_UNROLL_TWICE
    for (int place = thread_index(); place < size; place += kThreads) {
      const KeySlot slot = slot_at(place);
      sorted[place] = static_cast<uint64_t>(slot.present() ? b_.sums.row_of(slot, kv_head()) : -1)
                          << 16 |
                      place;
    }
    __syncthreads();
    MLA_NO_UNROLL
    for (int run = 2; run <= size; run *= 2) {
      MLA_NO_UNROLL
      for (int apart = run / 2; apart > 0; apart /= 2) {
        MLA_UNROLL_TWICE
        for (int pair = thread_index(); pair < size / 2; pair += kThreads) {
          const int low = 2 * pair - (pair & (apart - 1));
          const uint64_t first = sorted[low];
          const uint64_t second = sorted[low + apart];
          if ((first > second) != ((low & run) == 0)) continue;
          sorted[low] = second;
          sorted[low + apart] = first;
        }
        __syncthreads();
      }
    }
  }

  MLA_DEVICE void describe(int index) const {
    const Cell rest(index / head_groups(p_), p_.queries.tokens);
    const int first_head = index % head_groups(p_) * kSide;
    const int request = p_.queries.owner_of(rest.col, p_.batch);
    smem().split = {};
    if (request < 0) return;
    smem().split =
        TileScheduler::whole(p_, p_.queries.of(request, p_.faults),
                             {request, rest.col - request * p_.queries.q_len,
                              b_.sums.first_head + static_cast<int>(rest.row), first_head,
                              min(p_.queries.heads_per_kv.value() - first_head, int{kSide})});
  }

  const AttentionBackward& b_;
  const Problem& p_;
  int tiles_;
  const char* first_q_ = nullptr;
  const char* first_d_out_ = nullptr;
};

// A run of stages in two nested loops. fill(stage, outer, inner) starts the copies of one.
template <class Fill>
class StageStream {
 public:
  // A block barrier must separate this from the last use of the stages.
  MLA_DEVICE StageStream(int outers, int inners, Fill fill)
      : outers_(outers), inners_(inners), fill_(fill) {
    MLA_NO_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) refill();
  }

  // Waits for the next stage. Every wgmma of the stage before must have ended.
  MLA_DEVICE const Stage& take() {
    cp_async_wait<kStages - 2>();
    fence_async_proxy();
    __syncthreads();
    return smem().stages[(filled_ + 1) % kStages];
  }

  // Must follow each take(), best while that stage's products run.
  MLA_DEVICE void refill() {
    if (outer_ < outers_) fill_(smem().stages[filled_ % kStages], outer_, inner_);
    cp_async_commit();
    ++filled_;
    if (++inner_ < inners_) return;
    inner_ = 0;
    ++outer_;
  }

 private:
  int outers_;
  int inners_;
  Fill fill_;
  unsigned filled_ = 0;
  int outer_ = 0;
  int inner_ = 0;
};

// A warpgroup's half of S and dP for one tile.
struct PairProducts {
  using Pairs = Accumulator<kSide>;

  Pairs scores;
  Pairs dp;

  // Takes `slices` stages with a slice of each array. The rows are keys with kByKeys, and else
  // heads.
  template <bool kByKeys>
  MLA_DEVICE void multiply(auto& stream, int slices) {
    const uint32_t own = warpgroup_index() * kBoxBytes;
    const auto add = [&](Pairs& sums, const Slice& heads, const Slice& keys) {
      MLA_UNROLL
      for (int step = 0; step < kAtomSteps; ++step)
        mma_add<Bf16>(sums, (kByKeys ? keys : heads).across(step) + own,
                      (kByKeys ? heads : keys).across(step));
    };
    scores.clear();
    dp.clear();
    MLA_NO_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      const Stage& stage = stream.take();
      pin();
      wgmma_fence();
      add(scores, stage[kQ], stage[kK]);
      add(dp, stage[kDOut], stage[kK]);
      wgmma_commit();
      stream.refill();
      wgmma_wait();
      pin();
    }
  }

 private:
  MLA_DEVICE void pin() {
    scores.pin();
    dp.pin();
  }
};

}  // namespace mla::gpu::hopper::sparse_backward
