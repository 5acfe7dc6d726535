// What mla_vsa means, for one head of one request. Every pointer is on the host.
#pragma once

#include <mla/vsa.h>

#include <span>
#include <vector>

namespace mla::reference {

class VideoHead {
 public:
  using Row = std::vector<double>;
  static constexpr int kBlock = 64;

  VideoHead(const mla_vsa_args& args, int request, int head);

  // Of a block of queries against each block of keys; -infinity if either is empty.
  Row coarse_logits(int block) const;

  // Of a query whose block chose `blocks`.
  Row compute(int token, std::span<const int32_t> blocks) const;
  Row stored(int token) const { return read(args_.out, args_.out_strides, args_.q_len, token); }

 private:
  Row read(const void* data, const mla_strides& strides, int tokens, int token) const;
  int size(const int32_t* sizes, int64_t stride, int tokens, int block) const;
  int q_size(int block) const {
    return size(args_.q_sizes, args_.q_sizes_stride, args_.q_len, block);
  }
  int kv_size(int block) const {
    return size(args_.kv_sizes, args_.kv_sizes_stride, args_.kv_len, block);
  }
  Row mean(const void* data, const mla_strides& strides, int tokens, int block, int count) const;
  double logit(const Row& q, const Row& key) const;
  Row average(const Row& logits, const std::vector<Row>& values) const;

  mla_vsa_args args_;
  int request_;
  int head_;
  std::vector<Row> key_means_;
  std::vector<Row> value_means_;
};

}  // namespace mla::reference
