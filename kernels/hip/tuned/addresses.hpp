// The addresses of the coming keys. Each thread looks up one key, so one batch of lookups serves
// several tiles.
#pragma once

#include "kernels/common/scheduler/split.hpp"
#include "kernels/hip/tile.hpp"

namespace mla::gpu::hip {

// Eight threads fetch a row, in slices that are each a cache line.
inline constexpr int kRowThreads = 8;
inline constexpr int kSliceCols = kRowThreads * kChunkValues;

template <int kThreads>
struct Fetcher {
  static constexpr int kPassRows = kThreads / kRowThreads;
  static constexpr int kPasses = kTileRows / kPassRows;

  int thread = thread_index() % kThreads;

  MLA_DEVICE int row(int pass) const { return pass * kPassRows + thread / kRowThreads; }
  MLA_DEVICE int place() const { return thread % kRowThreads; }
};

// An absent key points at this row, so that loading it needs no branch.
MLA_DEVICE_DATA const Chunk kZeroRow[kMaxDqk / kChunkValues] = {};
MLA_DEVICE const char* zero_row() { return reinterpret_cast<const char*>(kZeroRow); }

// The addresses of a key's parts. Only a row's last slice can be in a second buffer or another
// number format. The third part is the row's scales or its separate V.
template <int kParts>
struct KeyAddress {
  enum Part : int32_t { kFirst, kLast, kThird };
  const char* at[kParts];

  MLA_DEVICE static KeyAddress of_zeros() {
    KeyAddress address;
    MLA_UNROLL
    for (const char*& part : address.at) part = zero_row();
    return address;
  }
};

inline bool has_whole_slices(const Problem& p) {
  for (const int rope_col :
       {p.q.rope_col, p.sources[0].rows.rope_col, p.sources[p.source_count - 1].rows.rope_col}) {
    if (rope_col != p.d_qk && rope_col != p.d_qk - kSliceCols) return false;
  }
  return p.aligned;
}

// Looks up a run's keys and keeps their addresses in smem. Keys count from the start of the run.
template <class Producer, int kThreads>
class KeyAddresses {
 public:
  using Address = typename Producer::Address;

  struct Entries {
    // Both arrays are ring buffers. A new batch of addresses is written while those of the previous
    // batch's last tile are still in use.
    Address addresses[kThreads + kTileRows];
    alignas(16) float key_masks[2 * kThreads];  // see start_scores()
  };

  // A block barrier must come before this constructor and after it. kThreads of the block's threads
  // must have `looks_up`, and only those may call next().
  MLA_DEVICE KeyAddresses(const Problem& p, const KeySource& source, const KeyRun& run,
                          const RowBlock& block, Entries& entries, bool looks_up)
      : p_(p), source_(source), run_(run), block_(block), entries_(entries) {
    if (!looks_up) return;
    entry_ = source.entry(run, run.begin + thread_index() % kThreads);
    look_up();
  }

  // Returns the addresses of the next tile. From the last tile of the first batch on, a block
  // barrier must separate two calls.
  MLA_DEVICE const Address* next() {
    const Address* tile = &entries_.addresses[slot_];
    slot_ = slot_ == kThreads ? 0 : slot_ + kTileRows;
    given_ += kTileRows;
    if (given_ % kThreads == 0) [[unlikely]]
      look_up();
    return tile;
  }

  // Returns the key masks of the tile at `key`, which must be less than a batch behind the tile
  // that next() last returned.
  MLA_DEVICE const float* key_masks(unsigned key) const {
    return &entries_.key_masks[key % (2 * kThreads)];
  }

 private:
  MLA_DEVICE void look_up() {
    const Problem& p = unhoisted_first_parameter(p_);
    const int thread = unhoisted_thread_index() % kThreads;
    const int key = run_.begin + given_ + thread;
    const KeySlot slot = source_.resolve(run_, entry_, key, p.faults);
    Address address = Producer::absent();
    if (slot.present())
      address = Producer::locate(p, source_.rows, {slot.page, slot.token, block_.kv_head});
    const int place = slot_ + thread;
    entries_.addresses[place < kThreads + kTileRows ? place : place - kThreads - kTileRows] =
        address;
    entries_.key_masks[given_ % (2 * kThreads) + thread] = slot.present() ? 0 : -kInfinity;
    entry_ = source_.entry(run_, key + kThreads);
  }

  const Problem& p_;
  const KeySource& source_;
  const KeyRun& run_;
  const RowBlock& block_;
  Entries& entries_;
  unsigned given_ = 0;
  int slot_ = 0;
  int entry_ = 0;
};

}  // namespace mla::gpu::hip
