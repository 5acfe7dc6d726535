#include "src/core/features.hpp"

#include <mla/backward.h>
#include <mla/select.h>

#include "kernels/ops/backward/attention.hpp"
#include "kernels/ops/backward/scan.hpp"
#include "kernels/ops/backward/vsa.hpp"
#include "kernels/ops/select/select.hpp"
#include "kernels/ops/topk/topk.hpp"

namespace mla {
namespace {

// The argument structs have no padding, so any new field changes a size.
static_assert(sizeof(mla_attention_args) == 416 && sizeof(mla_cache) == 112 &&
                  sizeof(mla_keys) == 144 && sizeof(mla_selection) == 64 &&
                  sizeof(mla_second_cache) == 72 && sizeof(mla_partition) == 24 &&
                  sizeof(mla_bias) == 56 && sizeof(mla_block_lists) == 48 &&
                  sizeof(mla_shared_prefix) == 24 && sizeof(mla_select_args) == 328 &&
                  sizeof(mla_topk_args) == 64 && sizeof(mla_vsa_args) == 272 &&
                  sizeof(mla_scan_args) == 400 && sizeof(mla_prefill_backward_args) == 208 &&
                  sizeof(mla_vsa_backward_args) == 192 && sizeof(mla_scan_backward_args) == 152,
              "a field that kernels must honour needs a Feature, which features_of() below must "
              "report; then update these sizes");

Feature key_feature(Format format) {
  constexpr Feature kByFormat[] = {Feature::kBf16Keys,
                                   Feature::kFp16Keys,
                                   Feature::kE4m3Keys,
                                   Feature::kE5m2Keys,
                                   Feature::kFp8Of656Keys,
                                   Feature::kFp8Of584Keys,
                                   Feature::kFp8Of528Keys,
                                   Feature::kFp4Of288Keys,
                                   Feature::kFp8Of132Keys,
                                   Feature::kFp8Of528SplitKeys,
                                   Feature::kFp4Of288SplitKeys,
                                   Feature::kFp8Of528F32Keys,
                                   Feature::kFp8Of132ShuffledKeys,
                                   Feature::kFp8Of132MxKeys,
                                   Feature::kQ8Keys,
                                   Feature::kFp4Of68Keys,
                                   Feature::kFp4Of352Keys};
  static_assert(std::size(kByFormat) == kFormats, "every format is a feature");
  return kByFormat[static_cast<int>(format)];
}

Features query_features(const Queries& queries, const QuantizedTensor& q) {
  Features used;
  used.add(Feature::kRaggedQueries, queries.offsets != nullptr);
  used.add(Feature::kBf16Queries, q.format == Format::kBf16);
  used.add(Feature::kFp16Queries, q.format == Format::kFp16);
  used.add(Feature::kE4m3Queries, q.format == Format::kE4m3);
  used.add(Feature::kE2m1Queries, q.format == Format::kFp4Of68);
  used.add(Feature::kFloatQueries, q.format == Format::kFloat);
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
  used.add(Feature::kWideKeys, call.is_wide());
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
  used.add(Feature::kSoftcap, call.softcap_log2 > 0);
  used.add(Feature::kSinks, call.sinks != nullptr);
  used.add(Feature::kFp16Output, call.out_code() == Code::kFp16);
  used.add(Feature::kFloatOutput, call.has_float_output);
  used.add(Feature::kOtherRounding, call.rounding != Rounding::kNearestEven);
  used.add(Feature::kMaxLogits, call.max_logits.data != nullptr);
  used.add(Feature::kPositiveEmptyLse, call.empty_lse_is_positive);
  used.add(Feature::kBatchInvariance, call.invariant);
  return used;
}

Features features_of(const Select& call) {
  Features used = query_features(call.queries, call.q) | key_features(call.keys, call.pages);
  used.add(Feature::kCausalMask, call.causal);
  used.add(Feature::kTokenKeys, call.has_token_keys());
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
  used.add(Feature::kLargeBlocks, call.keys.block_parts() > 1);
  return used;
}

Features features_of(const Scan& call) {
  Features used;
  used.add(Feature::kUnalignedRows, !call.aligned);
  used.add(Feature::kSoftplus, call.has_softplus);
  used.add(Feature::kSkipConnection, call.d != nullptr);
  used.add(Feature::kDeltaBias, call.delta_bias != nullptr);
  used.add(Feature::kCarriedState,
           call.initial_states.data != nullptr || call.final_states.data != nullptr);
  used.add(Feature::kGate, call.z.data != nullptr);
  used.add(Feature::kRaggedSteps, call.offsets != nullptr);
  used.add(Feature::kStatePool, call.state_indices != nullptr);
  used.add(Feature::kStateFlags, call.has_initial_state != nullptr);
  used.add(Feature::k16BitStates, call.has_16_bit_states());
  used.add(Feature::kChannelsLast, call.has_step_strides());
  used.add(Feature::kSegments, call.segments.value() > 1);
  return used;
}

Features features_of(const AttentionBackward& call) { return features_of(call.p); }
Features features_of(const VsaBackward& call) { return features_of(call.v); }
Features features_of(const ScanBackward& call) { return features_of(call.s); }

}  // namespace mla
