// The pipelines that join a producer of the backward pass to its consumers.
//
// Every pass pairs a consumer's 64 "resident" rows with tiles of 64 "streamed" rows. One side is
// queries and the other keys. A row has a score part, which is q or k, and a value part, which is
// d_out or v. The product of two score parts is S, and that of two value parts dP.
//
// Each part of the streamed rows has a ring of stages, and each consumer one stage for its resident
// rows. Every stage goes
//   producer --full--> consumers --empty--> producer
// where an arrow is a barrier. A label is published with its score part, and a work item with its
// resident rows. Before that, the work item goes
//   scheduler --opened--> producer --closed--> scheduler
#pragma once

#include "kernels/hopper/float_sums.cuh"
#include "kernels/hopper/row_tile.cuh"
#include "kernels/ops/backward/attention.hpp"

namespace mla::gpu::hopper::backward {

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (kConsumers + 1) * kGroupThreads;

// What a launch computes. Queries are resident in the first two, and keys in the others. kKeys and
// kValues replace kKeysAndValues where d_k and d_v do not fit the registers together. In the fast
// mode kAll also gives d_q, which it adds up with atomics: see query_sums.cuh.
enum class Pass { kStatistics, kQueries, kKeysAndValues, kKeys, kValues, kAll };
inline constexpr int kPasses = 6;

// What the launches of a call share in the workspace. The sums of Pass::kAll follow it.
struct alignas(256) Counters {
  int tickets[2][kPasses];  // the second are those of the passes that follow the audit
  RoundingAudit audit;
  int has_nan;  // set if a gradient is not finite: see repair.cuh
};

MLA_INLINE FloatSums query_sums(const AttentionBackward& b, int tile_cols) {
  return {reinterpret_cast<Quad*>(b.scratch + sizeof(Counters)),
          int64_t{b.p.queries.tokens} * b.p.heads(), tile_cols / kAtomCols};
}

// `token` counts through the whole batch.
MLA_DEVICE int query_sums_row(const Problem& p, int token, int head) {
  return head * p.queries.tokens + token;
}

// Returns the columns of a query or key that a tile has before its last atom, which has the rest.
MLA_DEVICE int main_key_cols(const Problem& p, int tile_cols) {
  return min(min(p.q.rope_col, p.sources[0].rows.rope_col), tile_cols - kAtomCols);
}

struct SideMaps {
  RowMaps scores;
  RowMap values;
};

struct Maps {
  SideMaps resident;
  SideMaps streamed;
};

// One consumer's resident rows, which are the last of their tile.
struct WorkItem {
  RowIndex first;
  int rows;  // negative once the consumer has no more work
  int live;  // with block lists, how many of them take part; the others get zeros
  Visibility visibility;
};

// The work item of a whole pipeline.
struct OpenItem {
  int request;  // negative once there is no more work
  int head;
  Span rows;               // the tokens or positions of the resident rows
  Span streamed;           // those of the other side that any of them may be paired with
  Span seen[kConsumers];   // the same for each consumer's rows
  Span clear[kConsumers];  // those that all of its rows are paired with
  int live;
  Visibility visibility;

  // The positions of the request's keys count this many more than their tokens do.
  MLA_DEVICE int key_origin(const Problem& p) const {
    return request * static_cast<int>(p.sources[0].pages.table_stride);
  }

  // Returns the part of `rows` that one consumer has.
  MLA_DEVICE Span resident(int member) const {
    const int begin = min(rows.begin + member * kBoxRows, rows.end);
    return {begin, min(begin + kBoxRows, rows.end)};
  }

  template <bool kAreKeys>
  MLA_DEVICE BoxRows resident_box(const Problem& p, int member) const {
    const int origin = kAreKeys ? key_origin(p) : 0;
    return {request, head, {resident(member).begin - origin, resident(member).end - origin}};
  }
};

struct Label {
  // How much of a tile a consumer's rows see.
  enum Kind : int { kHidden, kClear, kMasked };

  Kind kinds[kConsumers];
  bool is_last;  // of its work item
  int head;
  Span rows;  // the tokens or positions of the streamed rows, which are the last of their tile
};

// What a consumer of resident keys needs of each streamed query.
struct alignas(16) QueryColumns {
  RowFactors::Exponent exponents[kBoxRows];
  RowFactors::Mean means[kBoxRows];
  // If the tile is masked: the keys that it sees, counted from the work item's first.
  Vector<uint8_t, 2> spans[kBoxRows];
};

// With block lists, no two consumers want the same tiles, so each has a pipeline of its own.
template <int kKeyCols, int kValueCols, Pass kOwnPass, bool kHasLists>
struct Shape {
  static constexpr int kDqk = kKeyCols;
  static constexpr int kDv = kValueCols;
  static constexpr Pass kPass = kOwnPass;
  static constexpr bool kListed = kHasLists;
  static constexpr bool kByKeys = kPass >= Pass::kKeysAndValues;
  static constexpr bool kNeedsDp = kPass != Pass::kValues;
  // Whether the pass sums the streamed score parts, for d_q or d_k, and the value parts, for d_v.
  static constexpr bool kSumsScoreParts = kPass != Pass::kStatistics && kNeedsDp;
  static constexpr bool kSumsValueParts = kByKeys && kPass != Pass::kKeys;
  static constexpr bool kSumsQueries = kPass == Pass::kAll;

  static constexpr int kPipelines = kListed ? kConsumers : 1;
  static constexpr int kPipelineConsumers = kConsumers / kPipelines;
  static constexpr int kItemRows = kPipelineConsumers * kMmaRows;

  using ScoreTile = RowTile<kDqk, kBoxRows>;
  using ValueTile = RowTile<kDv, kBoxRows>;

  // With kHoldsBoth, S and dP have an accumulator each, and so their products overlap the softmax.
  static constexpr bool kHoldsBoth = !kByKeys || (kSumsQueries && kDqk + kDv <= 256);

  // The registers of a consumer thread that wgmmas read or write: the gradients, and S, dP and
  // their rounded forms. The warpgroups redistribute the 168 a thread that the block starts with,
  // and the compiler needs 32 beyond those operands.
  static constexpr int kOperandRegisters =
      ((kSumsScoreParts ? kDqk : 0) + (kSumsValueParts ? kDv : 0)) / 2 + (kHoldsBoth ? 80 : 48);
  static constexpr int kConsumerRegisters = max(kListed ? 216 : 232, kOperandRegisters + 32);
  static constexpr int kProducerRegisters =
      (kConsumers + 1) * 168 - kConsumers * kConsumerRegisters;

  // The steps of the resident rows, score part first. The statistics pass keeps them in registers,
  // since a wgmma of 64 columns that reads both operands from smem takes all of its bandwidth. The
  // other passes must not: the ptxas of CUDA 13.0 then puts the operands of their sums in the same
  // registers.
  static constexpr int kScoreSteps = kDqk / kMmaDepth;
  static constexpr int kSteps = kScoreSteps + kDv / kMmaDepth;
  static constexpr bool kHoldsResident = kPass == Pass::kStatistics;

  // What Pass::kAll adds to smem: see query_sums.cuh.
  static constexpr int kTermSlots = 2;
  using TermTiles =
      std::conditional_t<kSumsQueries, RowTile<kBoxRows, kBoxRows>[kTermSlots][kConsumers], char>;
  using StagedTerms =
      std::conditional_t<kSumsQueries, Quad[kConsumers][kBoxRows][FloatSums::kAtomQuads], char>;
  static_assert(!kSumsQueries || !kListed, "the consumers must share their tiles");

  // There are as many stages as fit smem, and one more for score parts if that fits.
  static constexpr size_t kPairBytes = sizeof(ScoreTile) + sizeof(ValueTile);
  static constexpr size_t kColumnBytes = kByKeys ? sizeof(QueryColumns) : 0;
  static constexpr int kResidentValues = kNeedsDp ? kPipelineConsumers : 1;
  static constexpr size_t kRoom =
      kMaxSmemBytes / kPipelines - kAtomBytes / 2 - kPipelineConsumers * sizeof(ScoreTile) -
      kResidentValues * sizeof(ValueTile) - sizeof(TermTiles) - sizeof(StagedTerms);
  static constexpr int kValueSlots = min<int>(kRoom / (kPairBytes + kColumnBytes), 4);
  static constexpr size_t kSpare = kRoom - kValueSlots * (kPairBytes + kColumnBytes);
  static constexpr int kScoreSlots =
      kValueSlots + (kSpare >= sizeof(ScoreTile) + kColumnBytes ? 1 : 0);

  struct Pipeline {
    ScoreTile resident_scores[kPipelineConsumers];
    ValueTile resident_values[kResidentValues];
    ScoreTile scores[kScoreSlots];
    ValueTile values[kValueSlots];
    TermTiles d_scores;  // keys by queries
    StagedTerms staged_terms;
    std::conditional_t<kByKeys, QueryColumns, char> columns[kScoreSlots];
    Label labels[kScoreSlots];
    WorkItem items[kPipelineConsumers][2];  // an item's epilogue overlaps the next one's loads
    OpenItem open;
    Barrier opened;
    Barrier closed;
    StageBarriers<kPipelineConsumers> resident;
    StageBarriers<kScoreSlots> score_ring;
    StageBarriers<kValueSlots> value_ring;
    StageBarriers<kTermSlots> term_ring;
    Span term_rows[kTermSlots];  // those of a tile's queries among the sums of d_q
  };
  static_assert(kPipelines * sizeof(Pipeline) <= kMaxSmemBytes, "the pipelines must fit one SM");
  static_assert(kScoreSlots > 1, "a tile is loaded while the one before is in use");
};

}  // namespace mla::gpu::hopper::backward
