// The transforms of a DeepSeek V4 layer with a compression ratio of 4, as the benchmark times them.
#pragma once

#include "src/harness/prepare_case.hpp"

namespace mla::cli {

inline constexpr int kLayerRatio = 4;
inline constexpr int kLayerIndexHeads = 64;

enum class Rows { kLatent, kQuery, kIndexQuery, kKey, kEntry, kIndexEntry, kOutput };

// `heads` is for the queries and the output.
inline harness::TransformShape transform_of(Rows rows, int heads) {
  constexpr int kIndexWidth = 128;
  harness::TransformShape t{.turn = MLA_TURN_LAST};
  if (rows == Rows::kQuery || rows == Rows::kIndexQuery || rows == Rows::kOutput) {
    t.heads = heads;
    t.norm = rows == Rows::kQuery ? MLA_NORM_RMS : MLA_NORM_NONE;
    t.out_format = rows == Rows::kQuery ? MLA_FORMAT_BF16 : MLA_FORMAT_E4M3;
    t.inverse = rows == Rows::kOutput;
  } else {
    t.norm = MLA_NORM_RMS;
    t.weight_format = MLA_FORMAT_BF16;
    t.cache_format = rows == Rows::kIndexEntry ? MLA_FORMAT_FP8_132 : MLA_FORMAT_FP8_584;
  }
  if (rows == Rows::kLatent)
    return {.width = 1024, .norm = t.norm, .weight_format = t.weight_format};
  if (rows == Rows::kIndexQuery || rows == Rows::kIndexEntry) t.width = t.hadamard = kIndexWidth;
  if (rows == Rows::kIndexQuery) t.scales = harness::Scales::kFolded;
  if (rows == Rows::kEntry || rows == Rows::kIndexEntry) {
    t.ratio = kLayerRatio;
    t.pooling = harness::Pooling::kOverlapping;
    t.drafts = kLayerRatio;
  }
  return t;
}

// A step whose requests end near kv_len, each at another place in its group of tokens.
inline harness::PrepareShape step_of(int batch, int q_len, int kv_len,
                                     std::vector<harness::TransformShape> transforms) {
  harness::PrepareShape shape{.q_lens = std::vector(batch, q_len),
                              .transforms = std::move(transforms)};
  for (int request = 0; request < batch; ++request)
    shape.first_positions.push_back(std::max(kv_len - q_len - request % kLayerRatio, 0));
  return shape;
}

}  // namespace mla::cli
