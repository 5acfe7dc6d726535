// Seeded random calls of mla_vsa, and measuring their results.
#pragma once

#include <mla/vsa.h>

#include "src/harness/accuracy.hpp"
#include "src/harness/operator_case.hpp"

namespace mla::harness {

struct VsaCall {
  mla_vsa_args args = MLA_VSA_ARGS_INIT;

  mla_call_info needs(const Client& client) const;
  mla_status call(const Client& client, const Buffer& workspace);

  // Queues the block-sparse attention alone, over the blocks that a call has chosen.
  // They must have 64 tokens.
  void attend_sparsely(const Client& client, const Buffer& workspace) const;

  int block_tokens() const { return static_cast<int>(args.block_tokens); }
  int blocks_of(int tokens) const { return (tokens + block_tokens() - 1) / block_tokens(); }
};

struct VsaShape {
  int batch = 1;
  int heads = 1;
  int d = 128;
  int q_len = 0;
  int kv_len = 0;  // default q_len
  int topk = 1;
  mla_format format = MLA_FORMAT_BF16;
  bool gate = true;
  enum Sizes { kFull, kShared, kByRequest } sizes = kFull;  // the last two are random, and often 0
  Layout layout = Layout::kPacked;
  int block_tokens = 64;
};

// The tokens of a block lie around a centre of its own, so that the coarse softmax is not flat.
// Those that are not valid are poison.
class VsaCase : public OnHost<VsaCall> {
 public:
  explicit VsaCase(const VsaShape& shape);

  // The blocks must be the best but for float32's rounding, and the output within the limit for
  // those blocks. Of each head, at most `max_rows` queries are compared.
  Accuracy measure(int max_rows = INT_MAX) const;

 private:
  void draw_sizes(const VsaShape& shape, int tokens, const int32_t*& sizes, int64_t& stride);
  Strided draw_blocks(const VsaShape& shape, int tokens, const int32_t* sizes, int64_t stride);

  std::mt19937_64 random_{1};
};

}  // namespace mla::harness
