#include "src/core/features.hpp"

#include <mla/scan.h>
#include <mla/select.h>
#include <mla/vsa.h>

#include "kernels/ops/scan/scan.hpp"
#include "kernels/ops/select/select.hpp"
#include "kernels/ops/topk/topk.hpp"
#include "kernels/ops/vsa/vsa.hpp"

namespace mla {
namespace {

// The argument structs have no padding, so any new field changes a size.
static_assert(sizeof(mla_attention_args) == 416 && sizeof(mla_cache) == 112 &&
                  sizeof(mla_keys) == 144 && sizeof(mla_selection) == 56 &&
                  sizeof(mla_second_cache) == 64 && sizeof(mla_partition) == 24 &&
                  sizeof(mla_bias) == 56 && sizeof(mla_block_lists) == 48 &&
                  sizeof(mla_shared_prefix) == 24 && sizeof(mla_select_args) == 240 &&
                  sizeof(mla_topk_args) == 64 && sizeof(mla_vsa_args) == 264 &&
                  sizeof(mla_scan_args) == 240,
              "a field that kernels must honour needs a Feature, which features_of() below must "
              "report; then update these sizes");

Feature key_feature(Format format) {
  switch (format) {
    case Format::kBf16:
      return Feature::kBf16Keys;
    case Format::kFp16:
      return Feature::kFp16Keys;
    case Format::kE4m3:
      return Feature::kE4m3Keys;
    case Format::kE5m2:
      return Feature::kE5m2Keys;
    case Format::kFp8Of656:
      return Feature::kFp8Of656Keys;
    case Format::kFp8Of584:
      return Feature::kFp8Of584Keys;
    case Format::kFp8Of528:
      return Feature::kFp8Of528Keys;
    case Format::kFp4Of288:
      return Feature::kFp4Of288Keys;
    case Format::kFp8Of132:
      return Feature::kFp8Of132Keys;
  }
  __builtin_unreachable();
}

Features query_features(const Queries& queries, const QuantizedTensor& q) {
  Features used;
  used.add(Feature::kRaggedQueries, queries.offsets != nullptr);
  used.add(Feature::kBf16Queries, q.format == Format::kBf16);
  used.add(Feature::kFp16Queries, q.format == Format::kFp16);
  used.add(Feature::kE4m3Queries, q.format == Format::kE4m3);
  used.add(Feature::kFnuz, q.scheme.fnuz);
  return used;
}

Features key_features(const QuantizedTensor& rows, const PagedKeys& pages) {
  Features used{key_feature(rows.format),
                pages.has_table ? Feature::kPagedCache : Feature::kUncachedKeys};
  used.add(Feature::kFnuz, rows.scheme.fnuz);
  used.add(Feature::kCsrOffsets, pages.offsets != nullptr);
  used.add(Feature::kKvStarts, pages.starts != nullptr);
  return used;
}

}  // namespace

Features features_of(const Problem& call) {
  Features used = query_features(call.queries, call.q);
  used.add(call.is_prefill ? Feature::kPrefill : Feature::kDecode);
  for (int index = 0; index < call.source_count; ++index) {
    const KeySource& source = call.sources[index];
    used = used | key_features(source.rows, source.pages);
    used.add(Feature::kSeparateRope,
             source.rows.rope_col < call.d_qk || call.q.rope_col < call.d_qk);
    if (!call.queries.sparse()) continue;
    used.add(source.selection.holds_positions ? Feature::kPositionLists : Feature::kSlotLists);
    used.add(Feature::kListLengths, source.selection.lengths != nullptr);
  }
  used.add(Feature::kKvHeads, call.kv_heads.value() > 1);
  used.add(Feature::kSecondCache, call.source_count > 1);
  used.add(Feature::kBlockLists, call.queries.listing == Listing::kBlocks);
  used.add(Feature::kSharedPrefix, call.prefix.groups > 0);
  used.add(Feature::kUnalignedRows, !call.aligned);
  used.add(Feature::kCausalMask, call.mask.ahead < kMaxKeys);
  used.add(Feature::kWindowMask, call.mask.before < kMaxKeys);
  used.add(Feature::kTopLeftMask, call.mask.top_left);
  used.add(Feature::kTreeMask, call.mask.tree != nullptr);
  used.add(Feature::kPartition, call.mask.partition.total_lens != nullptr);
  used.add(Feature::kBias, call.bias.exists());
  used.add(Feature::kSinks, call.sinks != nullptr);
  used.add(Feature::kFp16Output, call.format == Format::kFp16);
  used.add(Feature::kOtherRounding, call.rounding != Rounding::kNearestEven);
  used.add(Feature::kMaxLogits, call.max_logits.data != nullptr);
  used.add(Feature::kPositiveEmptyLse, call.empty_lse_is_positive);
  used.add(Feature::kBatchInvariance, call.invariant);
  return used;
}

Features features_of(const Select& call) {
  Features used = query_features(call.queries, call.q) | key_features(call.keys, call.pages);
  used.add(Feature::kCausalMask, call.causal);
  used.add(Feature::kUnalignedRows, !call.aligned);
  return used;
}

Features features_of(const Topk& call) {
  Features used;
  used.add(Feature::kRowLengths, call.lengths != nullptr);
  used.add(Feature::kSlotOutput, call.tables != nullptr);
  return used;
}

Features features_of(const Vsa& call) {
  Features used{key_feature(call.format)};
  used.add(Feature::kUnalignedRows, !call.aligned);
  used.add(Feature::kBlockSizes, call.queries.sizes != nullptr || call.keys.sizes != nullptr);
  used.add(Feature::kGate, call.gate.data != nullptr);
  return used;
}

Features features_of(const Scan& call) {
  Features used;
  used.add(Feature::kUnalignedRows, !call.aligned);
  used.add(Feature::kSoftplus, call.has_softplus);
  used.add(Feature::kSkipConnection, call.d != nullptr);
  used.add(Feature::kDeltaBias, call.delta_bias != nullptr);
  used.add(Feature::kCarriedState, call.initial_state != nullptr || call.final_state != nullptr);
  return used;
}

const char* reason_for(Feature feature) {
  switch (feature) {
    case Feature::kDecode:
      return "the call is mla_decode";
    case Feature::kPrefill:
      return "the call is mla_prefill";
    case Feature::kRaggedQueries:
      return "the queries are ragged";
    case Feature::kBf16Queries:
      return "the queries are bf16";
    case Feature::kFp16Queries:
      return "the queries are fp16";
    case Feature::kE4m3Queries:
      return "the queries are e4m3";
    case Feature::kPagedCache:
      return "the keys are in a cache";
    case Feature::kUncachedKeys:
      return "the keys are in no cache";
    case Feature::kCsrOffsets:
      return "the page table or the keys have offsets";
    case Feature::kKvStarts:
      return "the call has kv_starts";
    case Feature::kKvHeads:
      return "there are several KV heads";
    case Feature::kSlotLists:
      return "the call has lists of slots";
    case Feature::kPositionLists:
      return "the call has lists of positions";
    case Feature::kListLengths:
      return "the lists have lengths";
    case Feature::kSecondCache:
      return "the call has a second cache";
    case Feature::kBlockLists:
      return "the call has block lists";
    case Feature::kSharedPrefix:
      return "the call has a shared prefix";
    case Feature::kBf16Keys:
      return "the keys are bf16";
    case Feature::kFp16Keys:
      return "the keys are fp16";
    case Feature::kE4m3Keys:
      return "a cache is e4m3";
    case Feature::kE5m2Keys:
      return "a cache is e5m2";
    case Feature::kFp8Of656Keys:
      return "a cache is FP8_656";
    case Feature::kFp8Of584Keys:
      return "a cache is FP8_584";
    case Feature::kFp8Of528Keys:
      return "a cache is FP8_528";
    case Feature::kFp4Of288Keys:
      return "a cache is FP4_288";
    case Feature::kFp8Of132Keys:
      return "a cache is FP8_132";
    case Feature::kFnuz:
      return "a cache or the queries are FNUZ";
    case Feature::kSeparateRope:
      return "a row's RoPE part is stored apart";
    case Feature::kUnalignedRows:
      return "a pointer or stride is not a multiple of 16 bytes";
    case Feature::kCausalMask:
      return "the mask hides later keys";
    case Feature::kWindowMask:
      return "the mask hides earlier keys";
    case Feature::kTopLeftMask:
      return "the mask is aligned top-left";
    case Feature::kTreeMask:
      return "the call has a tree mask";
    case Feature::kPartition:
      return "the call has a partition";
    case Feature::kBias:
      return "the call has a bias";
    case Feature::kSinks:
      return "the call has sinks";
    case Feature::kFp16Output:
      return "the output is fp16";
    case Feature::kOtherRounding:
      return "the output does not round to nearest even";
    case Feature::kMaxLogits:
      return "the call wants max logits";
    case Feature::kPositiveEmptyLse:
      return "the LSE of an empty row must be +infinity";
    case Feature::kBatchInvariance:
      return "the call is batch-invariant";
    case Feature::kRowLengths:
      return "the rows have lengths";
    case Feature::kSlotOutput:
      return "the lists must hold slots";
    case Feature::kBlockSizes:
      return "the blocks have sizes";
    case Feature::kGate:
      return "the call has a gate";
    case Feature::kSoftplus:
      return "the call has a softplus";
    case Feature::kSkipConnection:
      return "the call has a skip connection";
    case Feature::kDeltaBias:
      return "delta has a bias";
    case Feature::kCarriedState:
      return "the call has an initial or a final state";
    case Feature::kCount:
      break;
  }
  return nullptr;
}

}  // namespace mla
