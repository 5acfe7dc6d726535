// Seeded random calls of mla_prepare, and measuring their results.
#pragma once

#include <mla/prepare.h>

#include "src/harness/accuracy.hpp"
#include "src/harness/operator_case.hpp"

namespace mla::harness {

struct PrepareCall {
  static constexpr size_t kMostTransforms = 6;

  mla_prepare_args args = MLA_PREPARE_ARGS_INIT;
  std::array<mla_transform, kMostTransforms> transforms{};
  // Each transform's own. One that it lacks has a struct_size of 0.
  std::array<mla_pool, kMostTransforms> pools{};
  std::array<mla_cache, kMostTransforms> caches{};

  // A transform, pointing to its pool and its cache.
  mla_transform bound(size_t index) const;

  static mla_call_info needs(const Client& /*client*/) { return {}; }
  mla_status call(const Client& client, const Buffer& workspace) const;

  // Queues mla_prefill_and_prepare, with the attention's output in place of the first transform's
  // values. Both must be packed.
  mla_status call_after(const Client& client, const mla_attention_args& attention) const;
};

enum class Pooling { kNone, kPlain, kOverlapping };

// Where the scales of a quantized `out` go.
enum class Scales { kByToken, kTokensAdjacent, kFolded };

// Fields that mla_transform also has mean the same.
struct TransformShape {
  int heads = 1;
  int width = 512;
  mla_format format = MLA_FORMAT_BF16;
  int ratio = 1;
  Pooling pooling = Pooling::kNone;
  int drafts = 0;  // the rows that the ring has beyond the span
  bool has_pool_bias = true;
  mla_norm norm = MLA_NORM_NONE;
  int norm_width = 0;
  mla_format weight_format = 0;  // 0 for no weight. A LayerNorm with a weight also has a bias
  mla_turn turn = MLA_TURN_NONE;
  mla_rope_pairing pairing = MLA_ROPE_INTERLEAVED;
  bool inverse = false;
  int hadamard = 0;
  mla_format cache_format = 0;  // 0 for `out`
  mla_format out_format = 0;
  mla_encoding encoding = MLA_ENCODING_OCP;  // of either
  float amax_floor = 0;
  int group_size = 0;
  mla_format scale_format = 0;
  Scales scales = Scales::kByToken;
  bool has_head_weights = false;
};

struct PrepareShape {
  std::vector<int> q_lens;                // if they differ, pools are ragged
  std::vector<int> first_positions = {};  // default 0
  std::vector<TransformShape> transforms;
  int d_rope = 64;
  mla_format cos_sin_format = MLA_FORMAT_FP32;
  bool has_64_bit_indices = false;
  Layout layout = Layout::kPacked;
};

// Rows have channels that are 100 times the rest, and for a LayerNorm a mean far from 0. Request r
// has state batch - r, which holds random earlier tokens.
class PrepareCase : public OnHost<PrepareCall> {
 public:
  explicit PrepareCase(const PrepareShape& shape);

  // The error is what the results have beyond the rounding that their format forces. At most
  // `max_rows` rows of each transform are compared, evenly spread. If that is all of them, nothing
  // else may have been written.
  Accuracy measure(int max_rows = INT_MAX);

  // The bytes that the call reads and writes, once each.
  double moved_bytes() const { return moved_bytes_; }

 private:
  template <class Narrow, class Wide>
  void add_integers(Narrow*& narrow, Wide*& wide, const std::vector<int>& values);
  void add_values(const void*& field, mla_format format, int count, float factor, float mean);
  Strided draw_rows(const TransformShape& own, int width, bool has_outliers);
  void add_transform(size_t index);
  void add_pool(size_t index);
  void add_cache(size_t index);
  void add_out(size_t index);
  void check_state(size_t index, Accuracy& accuracy);

  PrepareShape shape_;
  std::mt19937_64 random_{1};
  std::vector<int> positions_;
  std::array<std::vector<float>, kMostTransforms> first_states_;
  double moved_bytes_ = 0;
};

}  // namespace mla::harness
