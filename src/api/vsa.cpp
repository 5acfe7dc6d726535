// Entry points for Video Sparse Attention, which joins its own kernel to a top-k and an attention
// call.
#include "kernels/ops/vsa/vsa.hpp"

#include <mla/vsa.h>

#include "kernels/ops/topk/topk.hpp"
#include "src/api/describe.hpp"
#include "src/api/describe_cache.hpp"
#include "src/api/needs.hpp"
#include "src/core/attend.hpp"

using namespace mla;
using namespace mla::api;

namespace {

class VideoAttention {
 public:
  VideoAttention(const Context& context, const mla_vsa_args& args, bool is_run)
      : context_(context), args_(args) {
    read_shape();
    is_run_ = is_run && v_.batch > 0;
    read_tensors();
    sparse_ = describe_sparse();
    v_.scale_log2 = sparse_.scale_log2;
    v_.faults = sparse_.faults;
  }

  void query(mla_call_info* info) {
    answer_query(context_, sparse_, args_.kernel, 0, place(nullptr), info);
  }

  void run(void* stream) {
    const Kernel& attention = context_.select(sparse_, args_.kernel);
    const Steps<Vsa>& own = context_.select(v_).on<Vsa>();
    if (!is_run_) return;
    require_buffer("mla_vsa_query", "workspace", args_.workspace, args_.workspace_bytes,
                   place(nullptr));
    place(static_cast<char*>(args_.workspace));

    const Steps<Topk>& topk = context_.select(chunk_lists()).on<Topk>();
    Device& device = context_.device();
    const DeviceScope scope(device, stream);
    for (int first = 0; first < matrices(); first += chunk_matrices()) {
      v_.first_matrix = first;
      v_.matrices = std::min(chunk_matrices(), matrices() - first);
      own.run(v_, device, stream);
      topk.run(chunk_lists(), device, stream);
    }
    sparse_.blocks.indices = lists_.indices;
    sparse_.blocks.counts = lists_.counts;
    attend(context_, attention, sparse_, nullptr, args_.workspace, stream);
    v_.first_matrix = 0;
    v_.matrices = matrices();
    own.finish(v_, device, stream);
  }

 private:
  // It keeps the tiles of one matrix's logits inside an int.
  static constexpr int kMaxTokens = 1 << 26;

  int matrices() const { return v_.batch * v_.heads.value(); }

  void read_shape() {
    require_zero("reserved", args_.reserved);
    v_.heads = Divisor(require_range("heads", args_.heads, 1, kMaxHeads));
    v_.d = require_range("d", args_.d, 1, kMaxVsaWidth);
    const int longest = std::min(kMaxRows / args_.heads, kMaxTokens);
    require_range("q_len", args_.q_len, 1, longest);
    args_.kv_len = require_range("kv_len", or_default(args_.kv_len, args_.q_len), 1, longest);
    v_.batch = require_range(
        "batch", args_.batch, 0,
        std::min(kMaxRows / args_.heads / std::max(args_.q_len, args_.kv_len), kMaxBatch));
    v_.queries =
        read_blocks("q_sizes", "q_sizes_stride", args_.q_len, args_.q_sizes, args_.q_sizes_stride);
    v_.keys = read_blocks("kv_sizes", "kv_sizes_stride", args_.kv_len, args_.kv_sizes,
                          args_.kv_sizes_stride);
    require_range("topk", args_.topk, 1, kMaxTokens / kBlockTokens);
    allow_array("blocks", args_.blocks);
    SharedFormat format;
    format.join_given("format", args_.format);
    v_.format = format.for_attention();
  }

  static VsaBlocks read_blocks(const char* field, const char* stride_field, int tokens,
                               const int32_t* sizes, int64_t stride) {
    allow_array(field, sizes);
    const int count = ceil_div(tokens, kBlockTokens);
    return {tokens, count, sizes,
            stride != 0 ? require_range(stride_field, stride, count, INT_MAX) : 0};
  }

  void read_tensors() {
    v_.aligned = v_.d % kChunkValues == 0;
    const auto read = [&](const char* field, const char* strides_field, const void* data,
                          const mla_strides& strides, int tokens, bool is_output = false) {
      if (is_run_) require_pointer(field, data);
      if (is_run_ && !is_output) require_apart_from_out(field, data, args_.out);
      const Tensor tensor = make_tensor({field,
                                         strides_field,
                                         "request",
                                         data,
                                         {strides.request, strides.token, strides.head},
                                         {v_.batch, tokens, args_.heads},
                                         v_.d,
                                         kValueBytes,
                                         is_output});
      v_.aligned = v_.aligned && is_aligned(tensor);
      return tensor;
    };
    v_.inputs[Vsa::kQ] = read("q", "q_strides", args_.q, args_.q_strides, args_.q_len);
    v_.inputs[Vsa::kK] = read("k", "k_strides", args_.k, args_.k_strides, args_.kv_len);
    v_.inputs[Vsa::kV] = read("v", "v_strides", args_.v, args_.v_strides, args_.kv_len);
    v_.out = read("out", "out_strides", args_.out, args_.out_strides, args_.q_len, true);
    if (args_.gate != nullptr)
      v_.gate = read("gate", "gate_strides", args_.gate, args_.gate_strides, args_.q_len);
  }

  // Without its lists, which have no place yet.
  Problem describe_sparse() const {
    mla_keys keys = MLA_KEYS_INIT;
    keys.format = or_default<mla_format>(args_.format, MLA_FORMAT_BF16);
    keys.d_qk = v_.d;
    keys.kv_len = args_.kv_len;
    keys.k = args_.k;
    keys.k_strides = args_.k_strides;
    keys.v = args_.v;
    keys.v_strides = args_.v_strides;

    mla_block_lists lists = MLA_BLOCK_LISTS_INIT;
    lists.q_blocks = v_.queries.count;
    lists.list_size = args_.topk;
    lists.kv_blocks = v_.keys.count;
    lists.sizes = v_.keys.sizes;
    lists.sizes_stride = v_.keys.sizes_stride;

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

  // The floats of one matrix in the arrays of a chunk.
  size_t mean_floats(int input) const {
    return size_t{1} * v_.width() * (input == Vsa::kQ ? v_.queries.count : v_.padded_keys());
  }
  size_t logit_floats() const { return size_t{1} * v_.queries.count * v_.padded_keys(); }

  int chunk_matrices() const {
    constexpr size_t kAmpleFloats = size_t{32} << 20;
    const size_t floats = mean_floats(Vsa::kQ) + 2 * mean_floats(Vsa::kK) + logit_floats();
    return static_cast<int>(std::clamp<size_t>(kAmpleFloats / floats, 1, std::max(matrices(), 1)));
  }

  // Shares out the workspace, if there is one, and returns its size. Attention's own part is first.
  size_t place(char* workspace) {
    size_t bytes = workspace_bytes(context_, sparse_);
    const auto take = [&]<class T>(T*& array, size_t count) {
      bytes = round_up(bytes, WorkspaceLayout::kAlignment);
      array = workspace != nullptr ? reinterpret_cast<T*>(workspace + bytes) : nullptr;
      bytes += count * sizeof(T);
    };
    const size_t rows = size_t{1} * matrices() * v_.queries.count;
    take(v_.coarse, rows * v_.width());
    take(lists_.counts, rows);
    take(lists_.indices, rows * args_.topk);
    if (args_.blocks != nullptr) lists_.indices = args_.blocks;
    for (int input = 0; input < Vsa::kInputs; ++input)
      take(v_.means[input], chunk_matrices() * mean_floats(input));
    take(v_.logits, chunk_matrices() * logit_floats());
    return bytes;
  }

  Topk chunk_lists() const {
    const int64_t first_row = int64_t{v_.first_matrix} * v_.queries.count;
    Topk t;
    t.rows = v_.matrices * v_.queries.count;
    t.len = v_.keys.count;
    t.k = args_.topk;
    t.scores = v_.logits;
    t.scores_stride = v_.padded_keys();
    t.indices = lists_.indices + first_row * t.k;
    t.indices_stride = t.k;
    t.counts = lists_.counts + first_row;
    return t;
  }

  const Context& context_;
  mla_vsa_args args_;
  bool is_run_ = false;
  Vsa v_;
  Topk lists_;  // of all matrices
  Problem sparse_;
};

}  // namespace

mla_status mla_vsa_query(mla_context* context, const mla_vsa_args* args, mla_call_info* info) {
  return guarded(__func__, [&] {
    VideoAttention(open(context), read_struct("args", args), false).query(info);
  });
}

mla_status mla_vsa(mla_context* context, const mla_vsa_args* args, void* stream) {
  return guarded(__func__, [&] {
    VideoAttention(open(context), read_struct("args", args), true).run(stream);
  });
}
