// The key source of dense attention: positions go through a page table. Every value that is read
// from device memory is checked here, so that kernels can trust what they get.
#pragma once

#include "kernels/common/faults.hpp"
#include "kernels/common/tensors.hpp"

namespace mla {

// Positions and the tile arithmetic on them stay well inside an int.
inline constexpr int kMaxKeys = 1 << 30;

struct KeyRange {
  const int32_t* pages;
  int length;    // as the caller gave it, which is what masks align to
  int readable;  // the part of it that the page table covers
};

struct KeySlot {
  int page;  // negative if the key is absent
  int token;

  MLA_INLINE bool present() const { return page >= 0; }
};

struct PagedKeys {
  const int32_t* lengths = nullptr;
  const int32_t* table = nullptr;
  const int32_t* offsets = nullptr;  // CSR; null when rectangular
  int64_t table_stride = 0;
  int table_len = 0;
  int num_pages = 0;
  Divisor page_size;

  MLA_INLINE KeyRange of(int request, FaultFlags faults) const {
    return of(request, lengths[request], faults);
  }

  MLA_INLINE KeyRange of(int request, int length, FaultFlags faults) const {
    int64_t first = request * table_stride;
    int entries = table_len;
    if (offsets != nullptr) {
      const int begin = offsets[request];
      const int end = offsets[request + 1];
      if (begin < 0 || end < begin || end > table_len) {
        faults.raise(Fault::kPageOffsets);
        return {table, 0, 0};
      }
      first = begin;
      entries = end - begin;
    }
    const auto capacity =
        static_cast<int>(lesser<int64_t>(int64_t{entries} * page_size.value(), kMaxKeys));
    if (length < 0 || length > capacity) faults.raise(Fault::kKvLength);
    return {table + first, greater(length, 0), clamp(length, 0, capacity)};
  }

  // A lookup has two steps so that a kernel can do other work while the entry is on its way.
  // Positions from `end` on are absent; it must not exceed the range's readable length.
  MLA_INLINE int entry(const int32_t* pages, int position, int end) const {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): with no pages, `end` is 0
    return position < end ? pages[page_size.quotient(position)] : -1;
  }

  MLA_INLINE KeySlot resolve(int page, int position, int end, FaultFlags faults) const {
    if (page < 0 || page >= num_pages) {
      if (position < end) faults.raise(Fault::kPageId);
      return {-1, 0};
    }
    return {page, page_size.remainder(position)};
  }

  MLA_INLINE KeySlot locate(const int32_t* pages, int position, int end, FaultFlags faults) const {
    return resolve(entry(pages, position, end), position, end, faults);
  }

  // Slot page * page_size + token, which is absent if the cache has no such slot.
  MLA_INLINE KeySlot at_slot(int slot) const {
    const int page = page_size.quotient(slot);
    if (slot < 0 || page >= num_pages) return {-1, 0};
    return {page, slot - page * page_size.value()};
  }
};

}  // namespace mla
