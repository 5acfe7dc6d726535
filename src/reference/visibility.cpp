#include "src/reference/visibility.hpp"

#include <algorithm>

#include "src/reference/cache.hpp"

namespace mla::reference {
namespace {

constexpr int kBlock = 64;
constexpr int kMostDrafts = 64;

}  // namespace

Visibility::Visibility(const mla_attention_args& args, Query query, int q_len, int64_t kv_len,
                       int64_t word)
    : args_(args),
      query_(query),
      q_len_(q_len),
      total_(args.partition != nullptr ? args.partition->total_lens[query.request] : kv_len),
      word_(word) {}

bool Visibility::sees(int64_t key) const {
  int64_t position = key;
  if (const mla_partition* share = args_.partition) {
    const int run = std::max(share->run, 1);
    position = (key / run * share->ranks + share->rank) * run + key % run;
  }
  if (position >= total_) return false;

  const int64_t draft = position - (total_ - q_len_);
  if (args_.tree_mask != nullptr && q_len_ <= kMostDrafts && draft >= 0 &&
      (args_.tree_mask[word_] >> draft & 1) == 0)
    return false;

  const bool top_left =
      args_.mask == MLA_MASK_CAUSAL_TOP_LEFT || args_.mask == MLA_MASK_WINDOW_TOP_LEFT;
  const int64_t ahead = (top_left ? position : draft) - query_.token;
  if (args_.mask == MLA_MASK_NONE) return true;
  if (args_.mask == MLA_MASK_CAUSAL || args_.mask == MLA_MASK_CAUSAL_TOP_LEFT) return ahead <= 0;
  return (args_.window_left < 0 || -ahead <= args_.window_left) &&
         (args_.window_right < 0 || ahead <= args_.window_right);
}

double Visibility::bias(int64_t key) const {
  if (args_.bias == nullptr) return 0;
  const mla_bias& bias = *args_.bias;
  if (key >= bias.kv_len || (bias.q_len > 1 && query_.token >= bias.q_len)) return 0;
  const int64_t index =
      key + offset_of({bias.strides.request, bias.strides.token, bias.strides.head},
                      std::max(bias.q_len, 1), std::max(bias.heads, 1), bias.kv_len,
                      bias.batch > 1 ? query_.request : 0, bias.q_len > 1 ? query_.token : 0,
                      bias.heads > 1 ? query_.head : 0);
  return read_plain(bias.format != 0 ? bias.format : MLA_FORMAT_FP32, bias.data, index);
}

std::vector<int64_t> Visibility::listed_keys() const {
  const mla_block_lists& lists = *args_.blocks;
  std::vector<int64_t> keys;
  if (query_.token / kBlock >= lists.q_blocks) return keys;
  const int64_t list = (int64_t{query_.request} * args_.heads + query_.head) * lists.q_blocks +
                       query_.token / kBlock;
  const int count =
      lists.counts != nullptr ? std::min(lists.counts[list], lists.list_size) : lists.list_size;
  for (int entry = 0; entry < count; ++entry) {
    const int64_t block = lists.indices[list * lists.list_size + entry];
    if (block < 0 || (lists.sizes != nullptr && block >= lists.kv_blocks)) continue;
    const int size =
        lists.sizes != nullptr ? lists.sizes[query_.request * lists.sizes_stride + block] : kBlock;
    for (int key = 0; key < std::min(size, kBlock); ++key) keys.push_back(block * kBlock + key);
  }
  return keys;
}

}  // namespace mla::reference
