// Dispatch is an allow-list. A call uses some features, a kernel names those that it supports, and
// it declines every call that uses another. So a new feature is never ignored by an old kernel.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace mla {

// src/core/features.cpp finds the features that a call uses, and words the reason for declining
// each.
enum class Feature : int {
  // The entry point and the queries.
  kDecode,
  kPrefill,
  kRaggedQueries,
  kBf16Queries,
  kFp16Queries,
  kE4m3Queries,

  // Where the keys are.
  kPagedCache,
  kUncachedKeys,
  kCsrOffsets,
  kKvStarts,
  kKvHeads,
  kSlotLists,
  kPositionLists,
  kListLengths,
  kSecondCache,
  kBlockLists,
  kSharedPrefix,

  // How the keys are stored.
  kBf16Keys,
  kFp16Keys,
  kE4m3Keys,
  kE5m2Keys,
  kFp8Of656Keys,
  kFp8Of584Keys,
  kFp8Of528Keys,
  kFp4Of288Keys,
  kFp8Of132Keys,
  kFnuz,
  kSeparateRope,
  kUnalignedRows,

  // Which keys a query sees, and what is added to its logits.
  kCausalMask,
  kWindowMask,
  kTopLeftMask,
  kTreeMask,
  kPartition,
  kBias,
  kSinks,

  // The results.
  kFp16Output,
  kOtherRounding,
  kMaxLogits,
  kPositiveEmptyLse,
  kBatchInvariance,

  // The features of top-k, Video Sparse Attention and the scan.
  kRowLengths,
  kSlotOutput,
  kBlockSizes,
  kGate,
  kSoftplus,
  kSkipConnection,
  kDeltaBias,
  kCarriedState,

  kCount
};

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) add(feature);
  }

  constexpr void add(Feature feature, bool is_used = true) {
    bits_ |= uint64_t{is_used} << static_cast<int>(feature);
  }

  constexpr Features operator|(Features other) const {
    other.bits_ |= bits_;
    return other;
  }

  // Returns the first feature of this set that `supported` lacks, or Feature::kCount.
  constexpr Feature first_outside(Features supported) const {
    const uint64_t missing = bits_ & ~supported.bits_;
    return missing == 0 ? Feature::kCount : static_cast<Feature>(__builtin_ctzll(missing));
  }

 private:
  static_assert(static_cast<int>(Feature::kCount) <= 64, "a feature is one bit");

  uint64_t bits_ = 0;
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

inline constexpr Features kQuantizedLatentKeys{Feature::kE4m3Keys,     Feature::kE5m2Keys,
                                               Feature::kFp8Of656Keys, Feature::kFp8Of584Keys,
                                               Feature::kFp8Of528Keys, Feature::kFp4Of288Keys};

// The portable GPU kernel and the CPU kernels support every feature, so that no valid call is left
// without a kernel.
inline constexpr Features kPortableAttention =
    kBasicAttention | kCacheAttention | k16BitKeys | kQuantizedLatentKeys |
    Features{Feature::kE4m3Queries,  Feature::kUncachedKeys,  Feature::kBlockLists, Feature::kFnuz,
             Feature::kFp8Of132Keys, Feature::kUnalignedRows, Feature::kBias};

}  // namespace mla
