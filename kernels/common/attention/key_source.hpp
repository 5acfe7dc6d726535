// Where keys come from: a cache, read either in the order of a request's pages or by a query's list
// of indices. Kernels see both as a run of entries, each of which resolves to a cache slot or is
// absent.
#pragma once

#include "kernels/common/attention/mask.hpp"
#include "kernels/common/numeric/formats.hpp"

namespace mla {

inline constexpr int kSources = 2;
inline constexpr int kMaxTopk = 1 << 28;

// The top-k index lists of a sparse call.
struct Selection {
  Tensor indices;
  const int32_t* lengths = nullptr;  // null if every list is full
  int topk = 0;
  int request_lengths = 0;  // the stride of `lengths` between requests, and below, between tokens
  int token_lengths = 0;
  bool holds_positions = false;  // the indices are positions in the request, not cache slots

  MLA_INLINE const int32_t* list(int request, int token) const {
    return reinterpret_cast<const int32_t*>(indices.row({request, token, 0}));
  }

  MLA_INLINE int length(int request, int token, FaultFlags faults) const {
    if (lengths == nullptr) return topk;
    const int given = lengths[request * request_lengths + token * token_lengths];
    if (given < 0 || given > topk) faults.raise(Fault::kKvLength);
    return clamp(given, 0, topk);
  }
};

// The keys of one split from one source: entries `begin` to `end` of `list`, or if that is null,
// those positions of a request.
struct KeyRun {
  const int32_t* list;
  const int32_t* pages;
  int begin;  // the first key of a tile
  int end;
  Span wanted;  // other positions are absent, and not looked up
  int first;    // the position of the request's first key, which lists count from

  MLA_INLINE bool empty() const { return begin >= end; }
  MLA_INLINE bool wants(int position) const {
    return position >= wanted.begin && position < wanted.end;
  }
};

struct KeySource {
  QuantizedTensor rows;
  PagedKeys pages;
  Selection selection;

  // A lookup is entry() and then resolve(), so that a kernel can hide the latency of the load
  // between them. Keys from the run's end on are absent.
  MLA_INLINE int entry(const KeyRun& run, int key) const {
    if (run.list == nullptr) return pages.entry(run.pages, key, is_in_order(run, key));
    return key < run.end ? run.list[key] : -1;
  }

  MLA_INLINE KeySlot resolve(const KeyRun& run, int entry, int key, FaultFlags faults) const {
    if (run.list == nullptr) return pages.resolve(entry, key, is_in_order(run, key), faults);
    if (!selection.holds_positions) return pages.at_slot(entry);
    const int position = static_cast<int>(min<uint32_t>(entry, kMaxKeys) + run.first);
    return pages.locate(run.pages, position, run.wants(position), faults);
  }

  MLA_INLINE KeySlot locate(const KeyRun& run, int key, FaultFlags faults) const {
    return resolve(run, entry(run, key), key, faults);
  }

 private:
  MLA_INLINE static bool is_in_order(const KeyRun& run, int key) {
    return key >= run.wanted.begin && key < run.end;
  }
};

}  // namespace mla
