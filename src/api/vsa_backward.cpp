// The entry points of Video Sparse Attention's backward pass. It chooses the blocks again, takes
// attention's backward pass over them, and adds the gradients of the coarse part.
#include <mla/backward.h>

#include "kernels/ops/backward/vsa.hpp"
#include "src/api/attention_backward.hpp"
#include "src/api/backward_call.hpp"
#include "src/api/video_attention.hpp"

using namespace mla;
using namespace mla::api;

namespace {

mla_vsa_args without_blocks(mla_vsa_args forward) {
  forward.blocks = nullptr;
  return forward;
}

class VsaBackwardCall {
 public:
  VsaBackwardCall(const Context& context, const mla_vsa_backward_args& a, bool is_run)
      : context_(context),
        video_(context, without_blocks(read_struct("forward", a.forward)), is_run),
        sparse_(backward_of(video_.sparse())) {
    const Vsa& v = described.v = video_.whole();
    const int q_len = v.queries.tokens;
    described.d_out = video_.read_rows("d_out", a.d_out, a.d_out_strides, q_len, false);
    described.d_inputs[Vsa::kQ] = video_.read_rows("d_q", a.d_q, a.d_q_strides, q_len, true);
    described.d_inputs[Vsa::kK] =
        video_.read_rows("d_k", a.d_k, a.d_k_strides, v.keys.tokens, true);
    described.d_inputs[Vsa::kV] =
        video_.read_rows("d_v", a.d_v, a.d_v_strides, v.keys.tokens, true);
    if (a.d_gate == nullptr || !is_run) return;
    require_input_of("d_gate", a.d_gate, "gate", v.gate.data);
    described.d_gate = video_.read_rows("d_gate", a.d_gate, a.d_gate_strides, q_len, true);
  }

  void place(WorkspaceArrays& arrays) {
    video_.place(arrays);
    place_backward(context_, sparse_, arrays);
    const int64_t rows = int64_t{video_.chunk_matrices()} * described.v.queries.count;
    arrays.take(described.d_coarse, rows, described.v.width());
    arrays.take(described.rows, rows);
    arrays.take(described.d_scores, rows, described.v.padded_keys());
  }

  void run(void* stream) {
    if (described.v.batch == 0) return;
    Device& device = context_.device();
    video_.choose_blocks(stream);
    differentiate_sparse_part(stream);
    described.aligned =
        video_.whole().aligned && sparse_.is_all_aligned() && is_aligned(described.d_gate);
    const bool is_one_chunk = video_.chunk_matrices() == video_.whole().matrices;
    video_.for_each_chunk([&](const Vsa& chunk) {
      if (!is_one_chunk) context_.select(chunk).on<Vsa>().attend_coarsely(chunk, device, stream);
      described.v = chunk;
      context_.select(described).on<VsaBackward>().run(described, device, stream);
    });
  }

  VsaBackward described;

 private:
  void differentiate_sparse_part(void* stream) {
    const VsaBlocks& queries = described.v.queries;
    sparse_.p.blocks = video_.sparse().blocks;
    sparse_.d_out = described.d_out;
    sparse_.d_q = described.d_inputs[Vsa::kQ];
    sparse_.d_keys[KeySums::kKey] = described.d_inputs[Vsa::kK];
    sparse_.d_keys[KeySums::kValue] = described.d_inputs[Vsa::kV];
    sparse_.q_sizes = queries.sizes;
    sparse_.q_sizes_stride = queries.sizes_stride;
    sparse_.q_block_tokens = queries.block_tokens;
    context_.select(sparse_).on<AttentionBackward>().run(sparse_, context_.device(), stream);
  }

  const Context& context_;
  VideoAttention video_;
  AttentionBackward sparse_;
};

}  // namespace

mla_status mla_vsa_backward_query(mla_context* context, const mla_vsa_backward_args* args,
                                  mla_call_info* info) {
  return query_backward<VsaBackwardCall>(__func__, context, args, info);
}

mla_status mla_vsa_backward(mla_context* context, const mla_vsa_backward_args* args, void* stream) {
  return run_backward<VsaBackwardCall>(__func__, "mla_vsa_backward_query", context, args, stream);
}
