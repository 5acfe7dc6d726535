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

// The steps around the scoring: see stages.hpp.
enum class Stage : int32_t { kKeep, kScoreBlocks, kList };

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
  int32_t* lengths = nullptr;  // the scores in the row
  int32_t* starts = nullptr;   // the row sees the positions from its start up to its end
  int32_t* ends = nullptr;
  int32_t* seen_tokens = nullptr;  // the tokens that its mask lets it see

  Divisor ratio;
  const int32_t* given_starts = nullptr;  // these three are indexed by token, and may be null
  const int32_t* given_ends = nullptr;
  const int32_t* candidates = nullptr;
  int blocks = 0;  // in a list of candidates
  Divisor block_size;

  // What the stages need. Their arrays are indexed by row.
  Stage stage = Stage::kKeep;
  int keep_first = 0;
  int keep_last = 0;
  float* block_scores = nullptr;  // max_blocks() for each row
  int32_t* block_counts = nullptr;
  int topk = 0;
  int32_t* chosen = nullptr;  // for each row, topk indices into its scores
  int32_t* chosen_counts = nullptr;
  bool gives_slots = false;
  bool expands = false;
  int list_size = 0;  // with room for the tail, if that is wanted
  int32_t* lists = nullptr;
  int64_t lists_stride = 0;
  int32_t* counts = nullptr;  // may be null

  // Whether each token has its own keys. A RowRun must then be a single row, whose scores are not
  // indexed by position: see position_of().
  MLA_INLINE bool has_token_keys() const {
    return given_starts != nullptr || given_ends != nullptr || candidates != nullptr;
  }

  MLA_INLINE int max_blocks() const { return ceil_div(max_keys, block_size.value()); }

  // Returns the row as a run. It writes each entry once, so several blocks may describe the same
  // row.
  MLA_INLINE RowRun describe_row(int row) const {
    const int request = queries.owner_of(first_token + row, batch);
    requests[row] = request;
    if (request < 0) {
      lengths[row] = seen_tokens[row] = 0;
      tables[row] = nullptr;
      return {row, 1, request, 0, nullptr};
    }
    const QueryRange range = queries.of(request, faults);
    const int tokens = pages.lengths[request];
    const KeyRange own = pages.of(request, tokens < 0 ? tokens : ratio.quotient(tokens), faults);
    const int later = causal ? range.first_token + range.count - 1 - token(row, request) : 0;
    const int seen = max(tokens, later) - later;
    seen_tokens[row] = seen;

    int start = given_starts != nullptr ? given_starts[first_token + row] : 0;
    int end = given_ends != nullptr ? given_ends[first_token + row] : kMaxKeys;
    if (start < 0 || end < 0) {
      faults.raise(Fault::kKvStart);
      start = end = 0;
    }
    end = min(end, min(ratio.quotient(seen), own.end));
    int length = max(end - start, 0);
    // A list of candidates has no more blocks than the token sees before its padding.
    if (candidates != nullptr)
      length = min(ceil_div(end, block_size.value()), blocks) * block_size.value();
    if (length > max_keys) faults.raise(Fault::kKvLength);
    lengths[row] = min(length, max_keys);
    starts[row] = start;
    ends[row] = end;
    tables[row] = own.pages;
    return {row, 1, request, min(length, max_keys), own.pages};
  }

  // Returns what describe_row() did.
  MLA_INLINE RowRun described(int row) const {
    return {row, 1, requests[row], lengths[row], tables[row]};
  }

  // Returns the position of the key that has score `index` of a row, or -1 if there is none.
  MLA_INLINE int position_of(int row, int index) const {
    if (index >= lengths[row]) return -1;
    if (candidates == nullptr) return starts[row] + index;
    const int64_t block =
        candidates[int64_t{first_token + row} * blocks + block_size.quotient(index)];
    const int64_t position = block * block_size.value() + block_size.remainder(index);
    return position >= starts[row] && position < ends[row] ? static_cast<int>(position) : -1;
  }

  // Returns the slot of the key that has score `index` of a run.
  MLA_INLINE KeySlot slot_of(const RowRun& run, int index) const {
    const int position = has_token_keys()   ? position_of(run.first, index)
                         : index < run.keys ? index
                                            : -1;
    return pages.locate(run.pages, position, position >= 0, faults);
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

  // Returns the one scale of a key in an FP8 format, or 1 for a bf16 key.
  MLA_INLINE float scale_of(KeySlot slot) const {
    if (keys.scales.data == nullptr) return 1.0F;
    return decode_scale(*reinterpret_cast<const uint32_t*>(keys.scales.row(place_of(slot))));
  }

  MLA_INLINE float decode_scale(uint32_t word) const {
    return keys.scheme.scale == Code::kE8m0 ? E8m0::decode(word & 0xffU) : bit_cast<float>(word);
  }

  // Returns a key's score. `sum` is the sum over the heads of weight * doubled_relu().
  MLA_INLINE static float score(bool is_present, float scale, float sum) {
    return is_present ? 0.5F * fabsf(scale) * sum : -kInfinity;
  }

  MLA_INLINE void store(int row, int key, KeySlot slot, float scale, float sum) const {
    if (key < lengths[row]) scores[row * scores_stride + key] = score(slot.present(), scale, sum);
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
    kBasicSelect | Features{Feature::kBf16Queries,   Feature::kBf16Keys,    Feature::kFnuz,
                            Feature::kUnalignedRows, Feature::kE2m1Queries, Feature::kFp4Of68Keys,
                            Feature::kTokenKeys};

namespace cpu {
Kernel select_kernel();
}

namespace gpu {
Kernel select_kernel();

// describe_rows() calls Select::describe_row() for each row, which must precede the scoring.
std::string load_select_rows(Device& device);
void describe_rows(const Select& s, Device& device, void* stream);

// The `finish` step of every GPU selection kernel, which runs Select::stage.
void run_stage(const Select& s, Device& device, void* stream);

// The grid of a scoring kernel. A block takes `rows` rows, and one in every `shares` spans of their
// keys.
struct SelectGrid {
  static SelectGrid of(const Select& s, int max_rows, int span_keys, int resident_blocks);

  int rows;
  int shares;
  int blocks;
  bool describes_rows = false;  // each block describes its own, which saves a launch
};
}  // namespace gpu

namespace gpu::hopper {
Kernel select_kernel();
}

}  // namespace mla
