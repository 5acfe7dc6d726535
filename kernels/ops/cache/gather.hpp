// One validated mla_cache_gather, and its arithmetic. A back end only shares out the chunks between
// threads.
#pragma once

#include "kernels/common/attention/paged_keys.hpp"
#include "kernels/common/attention/queries.hpp"
#include "kernels/common/numeric/q8.hpp"

namespace mla {

struct Gather {
  int batch = 0;
  int d_qk = 0;
  bool aligned = false;  // as Problem::aligned
  Divisor kv_heads;
  Queries ranges;  // each request's range of output tokens
  const int32_t* starts = nullptr;
  QuantizedTensor cache;
  PagedKeys pages;
  QuantizedTensor out;
  FaultFlags faults;

  MLA_INLINE int start(int request) const { return starts != nullptr ? starts[request] : 0; }

  // Returns the cache slot of the key at position start + index of a request.
  MLA_INLINE KeySlot locate(int request, int start, int index) const {
    const int end = start < 0 ? -1 : min(start, kMaxKeys) + min(index, kMaxKeys - 2) + 1;
    const KeyRange keys = pages.of(request, end, faults);
    const int position = max(end - 1, 0);
    return pages.locate(keys.pages, position, position < keys.end, faults);
  }
};

// Moves one row from the cache to the output.
class GatheredRow {
 public:
  struct Loaded {
    Chunk codes;
    uint32_t scale;
  };

  // `packing` is the cache's.
  MLA_INLINE GatheredRow(const Gather& g, KeySlot slot, int token, int head, const Packing& packing,
                         bool aligned)
      : width_(packing.width(g.d_qk)),
        aligned_(aligned),
        present_(slot.present()),
        is_q8_(packing.is_q8) {
    source_ = QuantizedRow(g.cache, {max(slot.page, 0), slot.token, head}, packing);
    target_ = QuantizedRow(g.out, {0, token, head}, g.out.scheme_of_16_bits());
  }

  MLA_INLINE Loaded load(int col) const {
    if (!present_ || col >= width_ || is_q8_) return {};
    return {source_.load(col, width_, aligned_),
            source_.is_scaled(col) ? source_.load_scale(col) : 0};
  }

  MLA_INLINE void store(int col, const Loaded& loaded) const {
    if (col >= width_) return;
    Values values = decode(loaded.codes, source_.code(col), source_.scheme());
    if (source_.is_scaled(col)) values = scaled(values, source_.decode_scale(loaded.scale));
    if (is_q8_ && present_) values = read_q8(source_.start(), col);
    target_.store(col, width_, aligned_, encode(values, target_.code(col), target_.scheme()));
  }

 private:
  int width_;
  bool aligned_;
  bool present_;
  bool is_q8_;
  QuantizedRow source_;
  QuantizedRow target_;
};

}  // namespace mla
