#include "src/reference/vsa.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "src/reference/cache.hpp"

namespace mla::reference {

VideoHead::VideoHead(const mla_vsa_args& args, int request, int head)
    : args_(args), request_(request), head_(head) {
  if (args.kv_len == 0) args_.kv_len = args.q_len;
  if (args.format == 0) args_.format = MLA_FORMAT_BF16;
  for (int block = 0; block * kBlock < args_.kv_len; ++block) {
    key_means_.push_back(mean(args.k, args.k_strides, args_.kv_len, block, kv_size(block)));
    value_means_.push_back(mean(args.v, args.v_strides, args_.kv_len, block, kv_size(block)));
  }
}

VideoHead::Row VideoHead::read(const void* data, const mla_strides& strides, int tokens,
                               int token) const {
  const int64_t first = offset_of({strides.request, strides.token, strides.head}, tokens,
                                  args_.heads, args_.d, request_, token, head_);
  const Codebook& codes = Codebook::of(args_.format);
  Row row(args_.d);
  for (int col = 0; col < args_.d; ++col) row[col] = codes.read(data, first + col);
  return row;
}

int VideoHead::size(const int32_t* sizes, int64_t stride, int tokens, int block) const {
  return std::clamp(sizes != nullptr ? sizes[request_ * stride + block] : kBlock, 0,
                    std::min(kBlock, tokens - block * kBlock));
}

VideoHead::Row VideoHead::mean(const void* data, const mla_strides& strides, int tokens, int block,
                               int count) const {
  std::vector<Row> rows(count);
  for (int i = 0; i < count; ++i) rows[i] = read(data, strides, tokens, block * kBlock + i);
  return average(Row(count), rows);
}

double VideoHead::logit(const Row& q, const Row& key) const {
  return std::inner_product(q.begin(), q.end(), key.begin(), 0.0) *
         (args_.softmax_scale != 0 ? args_.softmax_scale : 1 / std::sqrt(args_.d));
}

// Weighted by the softmax of the logits. It is 0 if they hide everything.
VideoHead::Row VideoHead::average(const Row& logits, const std::vector<Row>& values) const {
  Row result(args_.d);
  const double top = logits.empty() ? -kInfinity : std::ranges::max(logits);
  if (top == -kInfinity) return result;
  double total = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    const double weight = std::exp(logits[i] - top);
    total += weight;
    for (int col = 0; col < args_.d; ++col) result[col] += weight * values[i][col];
  }
  for (double& value : result) value /= total;
  return result;
}

VideoHead::Row VideoHead::coarse_logits(int block) const {
  const Row q = mean(args_.q, args_.q_strides, args_.q_len, block, q_size(block));
  Row logits(key_means_.size(), -kInfinity);
  for (int key = 0; key < std::ssize(logits) && q_size(block) > 0; ++key) {
    if (kv_size(key) > 0) logits[key] = logit(q, key_means_[key]);
  }
  return logits;
}

VideoHead::Row VideoHead::compute(int token, std::span<const int32_t> blocks) const {
  if (token % kBlock >= q_size(token / kBlock)) return Row(args_.d);
  const Row q = read(args_.q, args_.q_strides, args_.q_len, token);
  Row logits;
  std::vector<Row> values;
  for (const int block : blocks) {
    for (int key = block * kBlock; key < block * kBlock + kv_size(block); ++key) {
      logits.push_back(logit(q, read(args_.k, args_.k_strides, args_.kv_len, key)));
      values.push_back(read(args_.v, args_.v_strides, args_.kv_len, key));
    }
  }
  Row out = average(logits, values);
  const Row coarse = average(coarse_logits(token / kBlock), value_means_);
  const Row gate = args_.gate != nullptr ? read(args_.gate, args_.gate_strides, args_.q_len, token)
                                         : Row(args_.d, 1);
  for (int col = 0; col < args_.d; ++col) out[col] += coarse[col] * gate[col];
  return out;
}

}  // namespace mla::reference
