#include "src/harness/vsa_case.hpp"

#include <fmt/format.h>

#include <cmath>

#include "src/harness/select_case.hpp"
#include "src/reference/select.hpp"
#include "src/reference/vsa.hpp"

namespace mla::harness {
namespace {

// Whether the list is what a top-k gives once its blocks' logits are raised by a rounding error.
bool are_best(std::span<const int32_t> list, std::vector<double> logits) {
  constexpr double kSlack = 1e-4;
  for (const int32_t block : list) {
    if (block >= 0 && block < std::ssize(logits)) logits[block] += kSlack;
  }
  return holds_exactly(list, reference::topk(logits, static_cast<int>(list.size())));
}

}  // namespace

mla_call_info VsaCall::needs(const Client& client) const {
  mla_call_info info = MLA_CALL_INFO_INIT;
  check(mla_vsa_query(client.context(), &args, &info));
  return info;
}

mla_status VsaCall::call(const Client& client, const Buffer& workspace) {
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.size();
  return mla_vsa(client.context(), &args, client.stream());
}

void VsaCall::attend_sparsely(const Client& client, const Buffer& workspace) const {
  mla_keys keys = MLA_KEYS_INIT;
  keys.format = args.format;
  keys.d_qk = args.d;
  keys.kv_len = args.kv_len;
  std::tie(keys.k, keys.k_strides, keys.v, keys.v_strides) =
      std::tie(args.k, args.k_strides, args.v, args.v_strides);
  const mla_block_lists lists{sizeof lists,  blocks_of(args.q_len),
                              args.topk,     args.kv_sizes != nullptr ? blocks_of(args.kv_len) : 0,
                              args.blocks,   nullptr,
                              args.kv_sizes, args.kv_sizes_stride};
  mla_attention_args sparse = MLA_ATTENTION_ARGS_INIT;
  std::tie(sparse.batch, sparse.heads, sparse.q_len, sparse.q, sparse.q_strides, sparse.out,
           sparse.out_strides) = std::tie(args.batch, args.heads, args.q_len, args.q,
                                          args.q_strides, args.out, args.out_strides);
  sparse.softmax_scale = args.softmax_scale;
  sparse.keys = &keys;
  sparse.blocks = &lists;
  sparse.kernel = args.kernel;
  sparse.workspace = workspace.data();
  sparse.workspace_bytes = workspace.size();
  check(mla_prefill(client.context(), &sparse, client.stream()));
}

VsaCase::VsaCase(const VsaShape& shape) {
  args.batch = shape.batch;
  args.heads = shape.heads;
  args.d = shape.d;
  args.q_len = shape.q_len;
  args.kv_len = shape.kv_len != 0 ? shape.kv_len : shape.q_len;
  args.topk = shape.topk;
  args.format = shape.format;
  args.block_tokens = shape.block_tokens;
  draw_sizes(shape, args.q_len, args.q_sizes, args.q_sizes_stride);
  draw_sizes(shape, args.kv_len, args.kv_sizes, args.kv_sizes_stride);
  const auto like_q = [&] {
    return draw_blocks(shape, args.q_len, args.q_sizes, args.q_sizes_stride);
  };
  const auto like_k = [&] {
    return draw_blocks(shape, args.kv_len, args.kv_sizes, args.kv_sizes_stride);
  };
  adopt(args.q, args.q_strides, like_q());
  adopt(args.k, args.k_strides, like_k());
  adopt(args.v, args.v_strides, like_k());
  if (shape.gate) adopt(args.gate, args.gate_strides, like_q());
  adopt(args.out, args.out_strides,
        Strided(shape.format, shape.layout, {args.batch, args.q_len, args.heads}, args.d),
        Role::kResult);
  std::ranges::fill(allocate(args.blocks, size_t{1} * args.batch * args.heads *
                                              blocks_of(args.q_len) * args.topk),
                    INT32_MIN);
}

void VsaCase::draw_sizes(const VsaShape& shape, int tokens, const int32_t*& sizes,
                         int64_t& stride) {
  if (shape.sizes == VsaShape::kFull) return;
  stride = shape.sizes == VsaShape::kByRequest ? blocks_of(tokens) + 1 : 0;
  for (int32_t& size : allocate(sizes, (args.batch - 1) * stride + blocks_of(tokens)))
    size = std::clamp((static_cast<int>(random_() % 110) - 22) * block_tokens() / 64, 0,
                      block_tokens());
}

Strided VsaCase::draw_blocks(const VsaShape& shape, int tokens, const int32_t* sizes,
                             int64_t stride) {
  Strided array(shape.format, shape.layout, {args.batch, tokens, args.heads}, args.d);
  std::normal_distribution<float> normal;
  std::vector<float> centre(args.d);
  for (int matrix = 0; matrix < args.batch * args.heads; ++matrix) {
    const int request = matrix / args.heads;
    for (int block = 0; block < blocks_of(tokens); ++block) {
      std::ranges::generate(centre, [&] { return normal(random_); });
      const int first = block * block_tokens();
      const int end = std::min(
          first + (sizes != nullptr ? sizes[request * stride + block] : block_tokens()), tokens);
      for (int token = first; token < end; ++token)
        array.draw({request, token, matrix % args.heads}, random_, 1, centre);
    }
  }
  return array;
}

Accuracy VsaCase::measure(int max_rows) const {
  Accuracy accuracy{.out_limit = output_limit(args.format), .has_lse = false};
  const int step = (args.q_len - 1) / max_rows + 1;
  for (int request = 0; request < args.batch; ++request) {
    std::vector<double> got;
    std::vector<double> expected;
    for (int head = 0; head < args.heads; ++head) {
      const reference::VideoHead video(args, request, head);
      for (int token = head * 37 % step; token < args.q_len; token += step) {
        const int block = token / block_tokens();
        if (token % block_tokens() < step &&
            !are_best(video.chosen(block), video.coarse_logits(block))) {
          accuracy.mistake = fmt::format("token {} of head {} of request {} has the wrong blocks",
                                         token, head, request);
          return accuracy;
        }
        std::ranges::copy(video.stored(token), std::back_inserter(got));
        std::ranges::copy(video.compute(token), std::back_inserter(expected));
      }
    }
    accuracy.take(relative_error(got, expected, expected), request);
  }
  return accuracy;
}

}  // namespace mla::harness
