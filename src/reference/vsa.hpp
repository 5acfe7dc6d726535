// What mla_vsa means, for one head of one request. Every pointer is on the host.
#pragma once

#include <mla/vsa.h>

#include <span>
#include <vector>

namespace mla::reference {

class VideoHead {
 public:
  using Row = std::vector<double>;

  // Consecutive tokens, such as the valid ones of a block.
  struct Group {
    int first;
    int size;
  };

  VideoHead(const mla_vsa_args& args, int request, int head);

  int block_tokens() const { return static_cast<int>(args_.block_tokens); }
  int q_blocks() const { return (args_.q_len - 1) / block_tokens() + 1; }
  int kv_blocks() const { return (args_.kv_len - 1) / block_tokens() + 1; }
  Group q_block(int block) const {
    return valid(args_.q_sizes, args_.q_sizes_stride, args_.q_len, block);
  }
  Group kv_block(int block) const {
    return valid(args_.kv_sizes, args_.kv_sizes_stride, args_.kv_len, block);
  }

  // The list that the call has stored for a block of queries, with its padding.
  std::span<const int32_t> chosen(int block) const;
  // A group for each valid key of the listed blocks.
  std::vector<Group> tokens_of(std::span<const int32_t> blocks) const;

  // The mean of a group's rows.
  Row query(Group group) const { return mean(args_.q, args_.q_strides, args_.q_len, group); }
  Row key(Group group) const { return mean(args_.k, args_.k_strides, args_.kv_len, group); }
  Row value(Group group) const { return mean(args_.v, args_.v_strides, args_.kv_len, group); }
  Row gate(int token) const;
  double scale() const;

  // Of a block of queries against each block of keys; -infinity if either is empty.
  Row coarse_logits(int block) const;
  Row coarse(int block) const { return average(coarse_logits(block), value_means_); }

  // The output of a query, over the blocks that the call chose.
  Row compute(int token) const;
  Row stored(int token) const { return read(args_.out, args_.out_strides, args_.q_len, token); }

  Row read(const void* data, const mla_strides& strides, int tokens, int token) const;

 private:
  Group valid(const int32_t* sizes, int64_t stride, int tokens, int block) const;
  Row mean(const void* data, const mla_strides& strides, int tokens, Group group) const;
  double logit(const Row& q, const Row& key) const;
  Row average(const Row& logits, const std::vector<Row>& values) const;

  mla_vsa_args args_;
  int request_;
  int head_;
  std::vector<Row> key_means_;
  std::vector<Row> value_means_;
};

}  // namespace mla::reference
