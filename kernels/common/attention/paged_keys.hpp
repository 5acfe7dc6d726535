// The key source of dense attention: positions go through a page table. Every value that is read
// from device memory is checked here, so that kernels can trust what they get.
#pragma once

#include "kernels/common/numeric/tensors.hpp"
#include "src/runtime/faults.hpp"

namespace mla {

// Positions and the tile arithmetic on them stay well inside an int.
inline constexpr int kMaxKeys = 1 << 30;

// A request's keys. Positions count through its row of the page table.
struct KeyRange {
  const int32_t* pages;
  int length;  // the length as the caller gave it, which masks align to
  int first;
  int end;  // the end of the positions that can be read
};

struct KeySlot {
  int page;  // negative if the key is absent
  int token;

  MLA_INLINE bool present() const { return page >= 0; }
};

// The page table and lengths of a cache. Keys that are in no cache have no table: table_len,
// table_stride and offsets then count rows, and a page is the rows of one request, or all rows if
// the arrays are flat.
struct PagedKeys {
  const int32_t* lengths = nullptr;  // null if every request has all of its rows
  const int32_t* starts = nullptr;
  const int32_t* table = nullptr;
  const int32_t* offsets = nullptr;  // CSR; null when rectangular
  int64_t table_stride = 0;
  int table_len = 0;
  int num_pages = 0;
  Divisor page_size;
  bool has_table = true;

  MLA_INLINE KeyRange of(int request, FaultFlags faults) const {
    const int start = starts != nullptr ? starts[request] : 0;
    const int length = lengths != nullptr ? lengths[request] : 0;
    const KeyRange whole = room(request, faults);
    if (start < 0 || start > whole.length) {
      if (whole.length >= 0) faults.raise(Fault::kKvStart);
      return {table, 0, 0, 0};
    }

    return subrange(whole, start, lengths != nullptr ? length : whole.length - start, faults);
  }

  // Returns a request's first `length` keys, whatever its own length is.
  MLA_INLINE KeyRange of(int request, int length, FaultFlags faults) const {
    return subrange(room(request, faults), 0, length, faults);
  }

  // Estimates a request's length for the planner, without reading the page table. A length beyond
  // the table's capacity is clamped.
  MLA_INLINE int estimate_length(int request) const {
    if (lengths == nullptr && offsets == nullptr) return page_size.value();
    const int64_t length =
        lengths != nullptr ? lengths[request] : int64_t{offsets[request + 1]} - offsets[request];
    const int64_t limit = int64_t{has_table ? table_len : 1} * page_size.value();
    return static_cast<int>(
        clamp<int64_t>(length, 0, limit == 0 || limit > kMaxKeys ? kMaxKeys : limit));
  }

  // A lookup is entry() and then resolve(), so that a kernel can hide the latency of the load
  // between them. A position that is `wanted` must lie inside a KeyRange; any other is absent.
  MLA_INLINE int entry(const int32_t* pages, int position, bool wanted) const {
    if (!wanted) return -1;
    const int index = page_size.quotient(position);
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): with no pages, nothing is wanted
    return has_table ? pages[index] : index;
  }

  MLA_INLINE KeySlot resolve(int page, int position, bool wanted, FaultFlags faults) const {
    if (page < 0 || page >= num_pages) {
      if (wanted) faults.raise(Fault::kPageId);
      return {-1, 0};
    }
    return {page, page_size.remainder(position)};
  }

  MLA_INLINE KeySlot locate(const int32_t* pages, int position, bool wanted,
                            FaultFlags faults) const {
    return resolve(entry(pages, position, wanted), position, wanted, faults);
  }

  // Decodes a slot number, page * page_size + token. The result is absent if the cache has no such
  // slot.
  MLA_INLINE KeySlot at_slot(int slot) const {
    const int page = page_size.quotient(slot);
    if (slot < 0 || page >= num_pages) return {-1, 0};
    return {page, slot - page * page_size.value()};
  }

 private:
  // Returns all the positions that a request has room for. The length is negative if its offsets
  // are invalid.
  MLA_INLINE KeyRange room(int request, FaultFlags faults) const {
    int64_t first = request * table_stride;
    int count = table_len;
    if (offsets != nullptr) {
      const int begin = offsets[request];
      const int end = offsets[request + 1];
      if (begin < 0 || end < begin || end > table_len) {
        faults.raise(has_table ? Fault::kPageOffsets : Fault::kKvStart);
        return {table, -1, 0, 0};
      }
      first = begin;
      count = end - begin;
    }
    if (!has_table)
      return {nullptr, count, static_cast<int>(first), static_cast<int>(first) + count};
    const auto capacity =
        static_cast<int>(min<int64_t>(int64_t{count} * page_size.value(), kMaxKeys));
    return {table + first, capacity, 0, capacity};
  }

  MLA_INLINE static KeyRange subrange(const KeyRange& whole, int start, int length,
                                      FaultFlags faults) {
    if (whole.length < 0) return {whole.pages, 0, 0, 0};
    const int limit = whole.length - start;
    if (length < 0 || length > limit) faults.raise(Fault::kKvLength);
    const int first = whole.first + start;
    return {whole.pages, max(length, 0), first, first + clamp(length, 0, limit)};
  }
};

}  // namespace mla
