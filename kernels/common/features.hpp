// Dispatch is an allow-list. A call uses some features, a kernel names those that it supports, and
// it declines every call that uses another. So a new feature is never ignored by an old kernel.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace mla {

// Each feature, and the reason that a kernel which lacks it gives. src/core/features.cpp finds the
// features that a call uses.
#define MLA_FEATURES(X)                                                        \
  /* The entry point and the queries. */                                       \
  X(kDecode, "the call is mla_decode")                                         \
  X(kPrefill, "the call is mla_prefill")                                       \
  X(kRaggedQueries, "the queries are ragged")                                  \
  X(kBf16Queries, "the queries are bf16")                                      \
  X(kFp16Queries, "the queries are fp16")                                      \
  X(kE4m3Queries, "the queries are e4m3")                                      \
  X(kE2m1Queries, "the queries are e2m1")                                      \
  X(kFloatQueries, "the queries are float32")                                  \
  /* Where the keys are. */                                                    \
  X(kPagedCache, "the keys are in a cache")                                    \
  X(kUncachedKeys, "the keys are in no cache")                                 \
  X(kCsrOffsets, "the page table or the keys have offsets")                    \
  X(kKvStarts, "the call has kv_starts")                                       \
  X(kKvHeads, "there are several KV heads")                                    \
  X(kSlotLists, "the call has lists of slots")                                 \
  X(kPositionLists, "the call has lists of positions")                         \
  X(kListLengths, "the lists have lengths")                                    \
  X(kSecondCache, "the call has a second cache")                               \
  X(kBlockLists, "the call has block lists")                                   \
  X(kSharedPrefix, "the call has a shared prefix")                             \
  /* How the keys are stored. */                                               \
  X(kBf16Keys, "the keys are bf16")                                            \
  X(kFp16Keys, "the keys are fp16")                                            \
  X(kE4m3Keys, "a cache is e4m3")                                              \
  X(kE5m2Keys, "a cache is e5m2")                                              \
  X(kFp8Of656Keys, "a cache is FP8_656")                                       \
  X(kFp8Of584Keys, "a cache is FP8_584")                                       \
  X(kFp8Of528Keys, "a cache is FP8_528")                                       \
  X(kFp4Of288Keys, "a cache is FP4_288")                                       \
  X(kFp8Of132Keys, "a cache is FP8_132")                                       \
  X(kFp8Of528SplitKeys, "a cache is FP8_528_SPLIT")                            \
  X(kFp4Of288SplitKeys, "a cache is FP4_288_SPLIT")                            \
  X(kFp8Of528F32Keys, "a cache is FP8_528_F32")                                \
  X(kFp8Of132ShuffledKeys, "a cache is FP8_132_SHUFFLED")                      \
  X(kFp8Of132MxKeys, "a cache is FP8_132_MX")                                  \
  X(kQ8Keys, "a cache is Q8_0")                                                \
  X(kFp4Of68Keys, "a cache is FP4_68")                                         \
  X(kFp4Of352Keys, "a cache is FP4_352")                                       \
  X(kFnuz, "a cache or the queries are FNUZ")                                  \
  X(kSeparateRope, "a row's RoPE part is stored apart")                        \
  X(kWideKeys, "the keys are wider than 576/512")                              \
  X(kUnalignedRows, "a pointer or stride is not a multiple of 16 bytes")       \
  /* Which keys a query sees, and what is added to its logits. */              \
  X(kCausalMask, "the mask hides later keys")                                  \
  X(kWindowMask, "the mask hides earlier keys")                                \
  X(kTopLeftMask, "the mask is aligned top-left")                              \
  X(kTreeMask, "the call has a tree mask")                                     \
  X(kPartition, "the call has a partition")                                    \
  X(kBias, "the call has a bias")                                              \
  X(kSoftcap, "the logits are soft-capped")                                    \
  X(kSinks, "the call has sinks")                                              \
  /* The results. */                                                           \
  X(kFp16Output, "the output is fp16")                                         \
  X(kFloatOutput, "the output is float32")                                     \
  X(kOtherRounding, "the output does not round to nearest even")               \
  X(kMaxLogits, "the call wants max logits")                                   \
  X(kPositiveEmptyLse, "the LSE of an empty row must be +infinity")            \
  X(kBatchInvariance, "the call is batch-invariant")                           \
  /* The features of selection, top-k, Video Sparse Attention and the scan. */ \
  X(kTokenKeys, "each token has its own range or candidates")                  \
  X(kRowLengths, "the rows have lengths")                                      \
  X(kSlotOutput, "the lists must hold slots")                                  \
  X(kBlockSizes, "the blocks have sizes")                                      \
  X(kLargeBlocks, "a block has more than 64 tokens")                           \
  X(kGate, "the call has a gate")                                              \
  X(kSoftplus, "the call has a softplus")                                      \
  X(kSkipConnection, "the call has a skip connection")                         \
  X(kDeltaBias, "delta has a bias")                                            \
  X(kCarriedState, "the call has an initial or a final state")                 \
  X(kRaggedSteps, "the sequences are ragged")                                  \
  X(kStatePool, "the call has state indices")                                  \
  X(kStateFlags, "the call has has_initial_state")                             \
  X(k16BitStates, "a state is 16-bit")                                         \
  X(kChannelsLast, "an array is channels-last")                                \
  X(kSegments, "the steps are cut into segments")

#define MLA_FEATURE_NAME(name, reason) name,
enum class Feature : int { MLA_FEATURES(MLA_FEATURE_NAME) kCount };

// Returns null for Feature::kCount.
inline const char* reason_for(Feature feature) {
#define MLA_FEATURE_REASON(name, reason) reason,
  static constexpr const char* kReasons[] = {MLA_FEATURES(MLA_FEATURE_REASON) nullptr};
  return kReasons[static_cast<int>(feature)];
}

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) add(feature);
  }

  constexpr void add(Feature feature, bool is_used = true) {
    const int index = static_cast<int>(feature);
    words_[index / kWordBits] |= uint64_t{is_used} << index % kWordBits;
  }

  constexpr Features operator|(Features other) const {
    for (int word = 0; word < kWords; ++word) other.words_[word] |= words_[word];
    return other;
  }

  // Returns the first feature of this set that `supported` lacks, or Feature::kCount.
  constexpr Feature first_outside(Features supported) const {
    for (int word = 0; word < kWords; ++word) {
      if (const uint64_t missing = words_[word] & ~supported.words_[word]; missing != 0)
        return static_cast<Feature>(word * kWordBits + __builtin_ctzll(missing));
    }
    return Feature::kCount;
  }

 private:
  static constexpr int kWordBits = 64;
  static constexpr int kWords = static_cast<int>(Feature::kCount) / kWordBits + 1;

  uint64_t words_[kWords] = {};
};

// Groups that several kernels support. A feature joins a group once all of those implement it.

// What attention kernels get from the shared tile scheduler, masks and epilogue code.
inline constexpr Features kBasicAttention{
    Feature::kPrefill,     Feature::kRaggedQueries,    Feature::kBf16Queries,
    Feature::kFp16Queries, Feature::kCsrOffsets,       Feature::kKvStarts,
    Feature::kKvHeads,     Feature::kSeparateRope,     Feature::kCausalMask,
    Feature::kWindowMask,  Feature::kTopLeftMask,      Feature::kPartition,
    Feature::kSinks,       Feature::kFp16Output,       Feature::kOtherRounding,
    Feature::kMaxLogits,   Feature::kPositiveEmptyLse, Feature::kBatchInvariance,
    Feature::kSharedPrefix};

// What a kernel also gets by reading caches through KeySource.
inline constexpr Features kCacheAttention{
    Feature::kDecode,      Feature::kPagedCache,  Feature::kSlotLists, Feature::kPositionLists,
    Feature::kListLengths, Feature::kSecondCache, Feature::kTreeMask};

inline constexpr Features k16BitKeys{Feature::kBf16Keys, Feature::kFp16Keys};

inline constexpr Features kQuantizedLatentKeys{
    Feature::kE4m3Keys,          Feature::kE5m2Keys,          Feature::kFp8Of656Keys,
    Feature::kFp8Of584Keys,      Feature::kFp8Of528Keys,      Feature::kFp4Of288Keys,
    Feature::kFp8Of528SplitKeys, Feature::kFp4Of288SplitKeys, Feature::kFp8Of528F32Keys};

inline constexpr Features kQuantizedIndexKeys{
    Feature::kFp8Of132Keys, Feature::kFp8Of132ShuffledKeys, Feature::kFp8Of132MxKeys};

// What only kernels that compute in float32 support.
inline constexpr Features kFloatAttention{Feature::kFloatQueries, Feature::kFloatOutput,
                                          Feature::kQ8Keys};

// The portable GPU kernel and the CPU kernels support every feature, so that no valid call is left
// without a kernel.
inline constexpr Features kPortableAttention =
    kBasicAttention | kCacheAttention | k16BitKeys | kQuantizedLatentKeys | kQuantizedIndexKeys |
    kFloatAttention | Features{Feature::kE4m3Queries, Feature::kUncachedKeys,  Feature::kBlockLists,
                               Feature::kFnuz,        Feature::kUnalignedRows, Feature::kBias,
                               Feature::kFp4Of68Keys, Feature::kFp4Of352Keys,  Feature::kWideKeys,
                               Feature::kSoftcap};

}  // namespace mla
