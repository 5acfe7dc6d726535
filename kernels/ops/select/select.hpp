// The scoring step of one validated mla_select. It takes a chunk of query tokens at a time, each of
// which has a row of scores.
#pragma once

#include "kernels/common/kernel.hpp"
#include "kernels/common/numeric/quantized_row.hpp"

namespace mla {

inline constexpr int kSelectDepth = packing_of(Format::kFp8Of132).d_qk;
inline constexpr int kMaxSelectHeads = 128;

// Consecutive rows of one request. The last sees the most keys.
struct RowRun {
  int first;
  int count;
  int request;
  int keys;
  const int32_t* pages;
};

struct Select {
  int batch = 0;
  int heads = 0;
  int max_keys = 0;
  bool causal = false;
  bool aligned = false;  // as Problem::aligned
  bool allows_fp8_products = false;
  Queries queries;
  QuantizedTensor q;
  Tensor weights;
  QuantizedTensor keys;
  PagedKeys pages;
  FaultFlags faults;

  int first_token = 0;
  int rows = 0;
  float* scores = nullptr;
  int64_t scores_stride = 0;

  // What describe_row() writes for each row.
  const int32_t** tables = nullptr;
  int32_t* requests = nullptr;
  int32_t* lengths = nullptr;

  MLA_INLINE void describe_row(int row) const {
    const int request = queries.owner_of(first_token + row, batch);
    requests[row] = request;
    lengths[row] = 0;
    if (request < 0) return;
    const QueryRange range = queries.of(request, faults);
    const KeyRange own = pages.of(request, faults);
    const int later = causal ? range.first_token + range.count - 1 - token(row, request) : 0;
    const int seen = clamp(own.length - later, 0, own.end);
    if (seen > max_keys) faults.raise(Fault::kKvLength);
    lengths[row] = min(seen, max_keys);
    tables[row] = own.pages;
  }

  // Calls `body` for each RowRun among rows `first` to `end` that sees any key from position
  // `least` on.
  template <class Body>
  MLA_INLINE void for_each_run(int first, int end, int least, Body body) const {
    MLA_NO_UNROLL
    for (int last = first; last < end; ++last) {
      if (last + 1 < end && requests[last + 1] == requests[last]) continue;
      if (lengths[last] > least)
        body(RowRun{first, last + 1 - first, requests[last], lengths[last], tables[last]});
      first = last + 1;
    }
  }

  MLA_INLINE RowIndex locate(const RowRun& run, int index, int head) const {
    return {run.request, token(run.first + index, run.request), head};
  }

  MLA_INLINE float weight(RowIndex at) const {
    return at.head < heads ? *reinterpret_cast<const float*>(weights.row(at)) : 0.0F;
  }

  // Returns the cache row to read for a slot. An absent key reads the cache's first row.
  MLA_INLINE static RowIndex place_of(KeySlot slot) { return {max(slot.page, 0), slot.token, 0}; }

  MLA_INLINE float scale_of(KeySlot slot) const {
    if (keys.scales.data == nullptr) return 1.0F;
    const uint32_t word = *reinterpret_cast<const uint32_t*>(keys.scales.row(place_of(slot)));
    return keys.scheme.scale == Code::kE8m0 ? E8m0::decode(word & 0xffU) : bit_cast<float>(word);
  }

  // Stores a score. `sum` is the sum over the heads of weight * doubled_relu().
  MLA_INLINE void store(int row, int key, KeySlot slot, float scale, float sum) const {
    if (key < lengths[row])
      scores[row * scores_stride + key] = slot.present() ? 0.5F * fabsf(scale) * sum : -kInfinity;
  }

 private:
  // Returns a row's token index in q and weights.
  MLA_INLINE int token(int row, int request) const {
    return first_token + row - request * queries.q_len;
  }
};

// Twice max(sign * product, 0), where `sign` is that of the key's scale. It keeps a NaN, and takes
// one instruction.
MLA_INLINE float doubled_relu(float product, float sign) {
  return fmaf(product, sign, fabsf(product));
}

// The features of every selection kernel, and those that the portable ones add.
inline constexpr Features kBasicSelect =
    kQuantizedIndexKeys | Features{Feature::kRaggedQueries, Feature::kE4m3Queries,
                                   Feature::kPagedCache, Feature::kCsrOffsets,
                                   Feature::kCausalMask};
inline constexpr Features kPortableSelect =
    kBasicSelect |
    Features{Feature::kBf16Queries, Feature::kBf16Keys, Feature::kFnuz, Feature::kUnalignedRows};

namespace cpu {
Kernel select_kernel();
}

namespace gpu {
Kernel select_kernel();

// Every GPU selection kernel first runs describe_rows(), which calls Select::describe_row() for
// each row.
std::string load_select_rows(Device& device);
void describe_rows(const Select& s, Device& device, void* stream);

// The grid of a scoring kernel. A block takes `rows` rows, and one in every `shares` spans of their
// keys.
struct SelectGrid {
  static SelectGrid of(const Select& s, int max_rows, int span_keys, int resident_blocks);

  int rows;
  int shares;
  int blocks;
};
}  // namespace gpu

namespace gpu::hopper {
Kernel select_kernel();
}

}  // namespace mla
