#include "src/api/describe_mask.hpp"

#include "src/api/describe_cache.hpp"

namespace mla::api {
namespace {

Partition read_partition(const mla_partition& given, bool is_read) {
  Partition partition;
  const int ranks = require_range("partition->ranks", given.ranks, 1, kMaxKeys);
  const int rank = require_range("partition->rank", given.rank, 0, ranks - 1);
  partition.run = require_range("partition->run", or_default(given.run, 1), 1, kMaxKeys / ranks);
  partition.cycle = Divisor(ranks * partition.run);
  partition.first = rank * partition.run;
  if (is_read) require_array("partition->total_lens", given.total_lens);
  partition.total_lens = given.total_lens;
  return partition;
}

int window_limit(int32_t given, int extra) {
  return given < 0 || given >= kMaxKeys ? kMaxKeys : given + extra;
}

// An axis that has the call's size, or size 1 to serve all.
int broadcast_size(Field field, int32_t given, const char* whole_name, int whole) {
  if (given < 0 || (given > 1 && given != whole))
    reject("{} is {}; it must be 0, 1 or {}, which is {}", field, given, whole_name, whole);
  return or_default(given, 1);
}

}  // namespace

Mask read_mask(const mla_attention_args& args, const Problem& p, bool is_read) {
  if (args.mask < MLA_MASK_NONE || args.mask > MLA_MASK_WINDOW_TOP_LEFT)
    reject("mask is {}; it must be one of MLA_MASK_NONE (0) to MLA_MASK_WINDOW_TOP_LEFT (4)",
           args.mask);
  Mask mask;
  mask.top_left = args.mask == MLA_MASK_CAUSAL_TOP_LEFT || args.mask == MLA_MASK_WINDOW_TOP_LEFT;
  if (args.mask >= MLA_MASK_WINDOW) {
    mask.before = window_limit(args.window_left, 0);
    mask.ahead = window_limit(args.window_right, 1);
  } else {
    require_zero("window_left", args.window_left, " unless mask is a window");
    require_zero("window_right", args.window_right, " unless mask is a window");
    if (args.mask != MLA_MASK_NONE) mask.ahead = 1;
  }
  if (args.partition != nullptr)
    mask.partition = read_partition(read_struct("partition", args.partition), is_read);

  if (args.tree_mask == nullptr) return mask;
  if (args.mask > MLA_MASK_CAUSAL)
    reject("mask is {}; it must be MLA_MASK_NONE or MLA_MASK_CAUSAL when tree_mask is set",
           args.mask);
  if (p.queries.q_len > kTreeKeys)
    reject("q_len is {}; it must be at most {} when tree_mask is set", p.queries.q_len, kTreeKeys);
  if (is_read) require_aligned("tree_mask", args.tree_mask, sizeof(uint64_t));
  mask.tree = args.tree_mask;
  return mask;
}

Bias read_bias(const mla_bias& given, const Problem& p, bool is_read) {
  Bias bias;
  bias.code =
      read_plain_code("bias->format", or_default<mla_format>(given.format, MLA_FORMAT_FP32));
  const int batch = broadcast_size("bias->batch", given.batch, "batch", p.batch);
  const int heads = broadcast_size("bias->heads", given.heads, "heads", p.heads());
  const int q_len = require_range("bias->q_len", or_default(given.q_len, 1), 1, kMaxRows);
  if (q_len > 1 && q_len < p.queries.q_len)
    reject("bias->q_len is {}; it must be 1, or at least q_len, which is {}", q_len,
           p.queries.q_len);
  bias.q_len = q_len > 1 ? q_len : kMaxKeys;
  bias.kv_len = require_range("bias->kv_len", given.kv_len, 1, kMaxKeys);
  if (is_read) require_pointer("bias->data", given.data);
  bias.values = make_tensor({"bias->data",
                             "bias->strides",
                             "request",
                             given.data,
                             {given.strides.request, given.strides.token, given.strides.head},
                             {batch, q_len, heads},
                             bias.kv_len,
                             bits_of(bias.code) / 8,
                             false});
  return bias;
}

BlockLists read_block_lists(const mla_block_lists& given, const Problem& p, bool is_read) {
  constexpr int kMaxBlocks = kMaxKeys / kBlockTokens;
  BlockLists lists{given.indices, given.counts, given.sizes};
  lists.heads = p.heads();
  lists.q_blocks = require_range("blocks->q_blocks", given.q_blocks,
                                 std::max(ceil_div(p.queries.q_len, kBlockTokens), 1), kMaxBlocks);
  lists.list_size = require_range("blocks->list_size", given.list_size, 1, kMaxBlocks / 2);
  lists.kv_blocks = kMaxBlocks;
  if (given.sizes != nullptr) {
    lists.kv_blocks = require_range("blocks->kv_blocks", given.kv_blocks, 1, kMaxBlocks);
    if (given.sizes_stride != 0)
      lists.sizes_stride =
          require_range("blocks->sizes_stride", given.sizes_stride, lists.kv_blocks, INT_MAX);
  }
  if (!is_read) return lists;
  require_array("blocks->indices", given.indices);
  allow_array("blocks->counts", given.counts);
  if (given.kv_blocks != 0 || given.sizes != nullptr) require_array("blocks->sizes", given.sizes);
  return lists;
}

SharedPrefix read_prefix(const mla_shared_prefix& given, const Problem& p, bool is_read) {
  const int groups = require_range("prefix->groups", given.groups, 0, kMaxBatch);
  if (is_read && groups > 0) {
    require_array("prefix->offsets", given.offsets);
    require_array("prefix->lengths", given.lengths);
  }
  return {given.offsets, given.lengths, groups, p.batch};
}

}  // namespace mla::api
