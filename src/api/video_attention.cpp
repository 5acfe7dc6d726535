#include "src/api/video_attention.hpp"

#include "src/api/describe.hpp"
#include "src/api/describe_cache.hpp"

namespace mla::api {

VideoAttention::VideoAttention(const Context& context, const mla_vsa_args& args, bool is_run)
    : context_(context), args_(args) {
  read_shape();
  is_run_ = is_run && v_.batch > 0;
  read_tensors();
  sparse_ = describe_sparse();
  v_.scale_log2 = sparse_.scale_log2;
  v_.faults = sparse_.faults;
}

void VideoAttention::read_shape() {
  // It keeps the tiles of one matrix's logits inside an int.
  constexpr int kMaxTokens = 1 << 26;
  require_zero("reserved", args_.reserved);
  v_.heads = Divisor(require_range("heads", args_.heads, 1, kMaxHeads));
  v_.d = require_range("d", args_.d, 1, kMaxVsaWidth);
  const int longest = std::min(kMaxRows / args_.heads, kMaxTokens);
  require_range("q_len", args_.q_len, 1, longest);
  args_.kv_len = require_range("kv_len", or_default(args_.kv_len, args_.q_len), 1, longest);
  v_.batch = require_range(
      "batch", args_.batch, 0,
      std::min(kMaxRows / args_.heads / std::max(args_.q_len, args_.kv_len), kMaxBatch));
  v_.matrices = v_.batch * args_.heads;
  args_.block_tokens = or_default<int64_t>(args_.block_tokens, kBlockTokens);
  if (args_.block_tokens != 64 && args_.block_tokens != 128 && args_.block_tokens != 256)
    reject("block_tokens is {}; it must be 64, 128 or 256", args_.block_tokens);
  v_.queries = read_blocks("q_sizes", args_.q_len, args_.q_sizes, args_.q_sizes_stride);
  v_.keys = read_blocks("kv_sizes", args_.kv_len, args_.kv_sizes, args_.kv_sizes_stride);
  v_.topk = require_range("topk", args_.topk, 1, kMaxTokens / kBlockTokens);
  allow_array("blocks", args_.blocks);
  SharedFormat format;
  format.join_given("format", args_.format);
  v_.format = format.for_attention();
}

VsaBlocks VideoAttention::read_blocks(const char* field, int tokens, const int32_t* sizes,
                                      int64_t stride) const {
  allow_array(field, sizes);
  const auto block_tokens = static_cast<int>(args_.block_tokens);
  const int count = ceil_div(tokens, block_tokens);
  return {tokens, count, block_tokens, sizes,
          stride != 0 ? require_range({field, "_stride"}, stride, count, INT_MAX) : 0};
}

Tensor VideoAttention::read_rows(const char* field, const void* data, const mla_strides& strides,
                                 int tokens, bool is_output) const {
  if (is_run_) require_pointer(field, data);
  return make_tensor({field,
                      {field, "_strides"},
                      "request",
                      data,
                      {strides.request, strides.token, strides.head},
                      {v_.batch, tokens, args_.heads},
                      v_.d,
                      kValueBytes,
                      is_output});
}

void VideoAttention::read_tensors() {
  v_.aligned = v_.d % kChunkValues == 0;
  const auto read = [&](const char* field, const void* data, const mla_strides& strides, int tokens,
                        bool is_output = false) {
    const Tensor tensor = read_rows(field, data, strides, tokens, is_output);
    if (is_run_ && !is_output) require_apart_from_out(field, data, args_.out);
    v_.aligned = v_.aligned && is_aligned(tensor);
    return tensor;
  };
  v_.inputs[Vsa::kQ] = read("q", args_.q, args_.q_strides, args_.q_len);
  v_.inputs[Vsa::kK] = read("k", args_.k, args_.k_strides, args_.kv_len);
  v_.inputs[Vsa::kV] = read("v", args_.v, args_.v_strides, args_.kv_len);
  v_.out = read("out", args_.out, args_.out_strides, args_.q_len, true);
  if (args_.gate != nullptr) v_.gate = read("gate", args_.gate, args_.gate_strides, args_.q_len);
}

// Without its lists, which have no place yet.
Problem VideoAttention::describe_sparse() const {
  mla_keys keys = MLA_KEYS_INIT;
  keys.format = or_default<mla_format>(args_.format, MLA_FORMAT_BF16);
  keys.d_qk = v_.d;
  keys.kv_len = args_.kv_len;
  keys.k = args_.k;
  keys.k_strides = args_.k_strides;
  keys.v = args_.v;
  keys.v_strides = args_.v_strides;

  mla_block_lists lists = MLA_BLOCK_LISTS_INIT;
  lists.q_blocks = v_.queries.parts();
  lists.list_size = args_.topk * v_.keys.block_parts();
  lists.kv_blocks = v_.keys.parts();
  lists.sizes = v_.keys.sizes;
  lists.sizes_stride = has_large_blocks() ? 0 : v_.keys.sizes_stride;

  mla_attention_args sparse = MLA_ATTENTION_ARGS_INIT;
  sparse.batch = v_.batch;
  sparse.heads = args_.heads;
  sparse.q_len = args_.q_len;
  sparse.softmax_scale = args_.softmax_scale;
  sparse.q = args_.q;
  sparse.q_strides = args_.q_strides;
  sparse.out = args_.out;
  sparse.out_strides = args_.out_strides;
  sparse.keys = &keys;
  sparse.blocks = &lists;
  return describe(sparse, Call::kPrefill, Needs::kShapes, context_.device().faults()).problem;
}

int VideoAttention::chunk_matrices() const {
  constexpr int64_t kAmpleFloats = 32 << 20;
  const int64_t floats = mean_floats(Vsa::kQ) + 2 * mean_floats(Vsa::kK) +
                         int64_t{v_.queries.count} * v_.padded_keys();
  return static_cast<int>(std::clamp<int64_t>(kAmpleFloats / floats, 1, std::max(v_.matrices, 1)));
}

void VideoAttention::place(WorkspaceArrays& arrays) {
  const int64_t rows = int64_t{v_.matrices} * v_.queries.count;
  arrays.take(v_.coarse, rows, v_.width());
  arrays.take(lists_.counts, rows);
  arrays.take(lists_.indices, rows, v_.topk);
  if (args_.blocks != nullptr) lists_.indices = args_.blocks;
  v_.lists = lists_.indices;
  for (int input = 0; input < Vsa::kInputs; ++input)
    arrays.take(v_.means[input], chunk_matrices(), mean_floats(input));
  arrays.take(v_.logits, int64_t{chunk_matrices()} * v_.queries.count, v_.padded_keys());
  if (!has_large_blocks()) return;
  arrays.take(v_.part_lists, int64_t{v_.matrices} * v_.queries.parts(), sparse_.blocks.list_size);
  arrays.take(v_.part_sizes, v_.batch, v_.keys.parts());
}

void VideoAttention::choose_blocks(void* stream) {
  Device& device = context_.device();
  const Steps<Vsa>& own = context_.select(v_).on<Vsa>();
  for_each_chunk([&](const Vsa& chunk) {
    own.attend_coarsely(chunk, device, stream);
    const int64_t first_row = int64_t{chunk.first_matrix} * v_.queries.count;
    Topk t;
    t.rows = chunk.matrices * v_.queries.count;
    t.len = v_.keys.count;
    t.k = v_.topk;
    t.scores = v_.logits;
    t.scores_stride = v_.padded_keys();
    t.indices = lists_.indices + first_row * t.k;
    t.indices_stride = t.k;
    t.counts = lists_.counts + first_row;
    context_.select(t).on<Topk>().run(t, device, stream);
  });
  BlockLists& blocks = sparse_.blocks;
  if (!has_large_blocks()) {
    blocks.indices = lists_.indices;
    blocks.counts = lists_.counts;
    return;
  }
  own.expand_lists(v_, device, stream);
  blocks.indices = v_.part_lists;
  blocks.sizes = v_.part_sizes;
  blocks.sizes_stride = blocks.kv_blocks = v_.keys.parts();
}

}  // namespace mla::api
