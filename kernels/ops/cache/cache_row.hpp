// Quantizing rows into a cache's slots, for every operator that appends.
#pragma once

#include "kernels/common/attention/paged_keys.hpp"
#include "kernels/common/numeric/q8.hpp"
#include "kernels/common/numeric/quantize.hpp"

namespace mla {

// Decodes a slot to append to. A negative one is absent, and one past the cache is also a fault.
MLA_INLINE KeySlot slot_to_write(const PagedKeys& pages, int64_t given, FaultFlags faults) {
  const KeySlot slot =
      pages.at_slot(given >= 0 && given <= INT32_MAX ? static_cast<int>(given) : -1);
  if (given >= 0 && !slot.present()) faults.raise(Fault::kSlot);
  return slot;
}

// The number of chunks in a scale group, or 1 in a format without groups.
MLA_INLINE int group_chunks(const Packing& packing) {
  if (packing.is_q8) return Q8Block::kValues / kChunkValues;
  return packing.is_block() ? (1 << packing.scheme.group_log2) / kChunkValues : 1;
}

// Writes one row of a cache, a chunk at a time.
struct CacheRow {
  QuantizedRow row;
  Packing packing;
  int width;
  bool aligned;
  int min_log2;           // see choose_scale()
  float whole_scale = 1;  // of a format without groups

  // Returns what store_scaled() needs of a scale group whose largest_magnitude() is `largest`.
  MLA_INLINE uint32_t scale_code(uint32_t largest) const {
    return packing.is_block() && !packing.is_q8 ? choose_scale(packing.scheme, largest, min_log2)
                                                : largest;
  }

  MLA_INLINE void store(int col, const Values& values, uint32_t largest) const {
    store_scaled(col, values, scale_code(largest));
  }

  MLA_INLINE void store_scaled(int col, const Values& values, uint32_t code) const {
    if (packing.is_q8) return write_q8(row.start(), col, values, bit_cast<float>(code));
    const QuantScheme& scheme = packing.scheme;
    if (!row.is_scaled(col)) {
      if (packing.trailing_bytes != 0 && col == packing.rope_col)
        row.store_scale(col, 0);  // the unused byte
      row.store(col, width, aligned, encode(values, scheme.rope, scheme));
      return;
    }
    float scale = whole_scale;
    if (packing.is_block()) {
      if (col % (1 << scheme.group_log2) == 0) row.store_scale(col, code, packing.repeats_scale());
      scale = row.decode_scale(code);
    }
    row.store(col, width, aligned, quantize(packing, values, scale));
  }
};

}  // namespace mla
