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
  if (args.block_tokens == 0) args_.block_tokens = 64;
  for (int block = 0; block < kv_blocks(); ++block) {
    key_means_.push_back(key(kv_block(block)));
    value_means_.push_back(value(kv_block(block)));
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

VideoHead::Group VideoHead::valid(const int32_t* sizes, int64_t stride, int tokens,
                                  int block) const {
  const int first = block * block_tokens();
  return {first, std::clamp(sizes != nullptr ? sizes[request_ * stride + block] : block_tokens(), 0,
                            std::min(block_tokens(), tokens - first))};
}

std::span<const int32_t> VideoHead::chosen(int block) const {
  const int64_t list = (int64_t{request_} * args_.heads + head_) * q_blocks() + block;
  return {args_.blocks + list * args_.topk, static_cast<size_t>(args_.topk)};
}

std::vector<VideoHead::Group> VideoHead::tokens_of(std::span<const int32_t> blocks) const {
  std::vector<Group> tokens;
  for (const int block : blocks) {
    const Group keys = block >= 0 ? kv_block(block) : Group{};
    for (int i = 0; i < keys.size; ++i) tokens.push_back({keys.first + i, 1});
  }
  return tokens;
}

VideoHead::Row VideoHead::mean(const void* data, const mla_strides& strides, int tokens,
                               Group group) const {
  std::vector<Row> rows(group.size);
  for (int i = 0; i < group.size; ++i) rows[i] = read(data, strides, tokens, group.first + i);
  return group.size == 1 ? rows[0] : average(Row(group.size), rows);
}

VideoHead::Row VideoHead::gate(int token) const {
  return args_.gate != nullptr ? read(args_.gate, args_.gate_strides, args_.q_len, token)
                               : Row(args_.d, 1);
}

double VideoHead::scale() const {
  return args_.softmax_scale != 0 ? args_.softmax_scale : 1 / std::sqrt(args_.d);
}

double VideoHead::logit(const Row& q, const Row& key) const {
  return std::inner_product(q.begin(), q.end(), key.begin(), 0.0) * scale();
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
  const Row q = query(q_block(block));
  Row logits(key_means_.size(), -kInfinity);
  for (int other = 0; other < kv_blocks() && q_block(block).size > 0; ++other) {
    if (kv_block(other).size > 0) logits[other] = logit(q, key_means_[other]);
  }
  return logits;
}

VideoHead::Row VideoHead::compute(int token) const {
  const int block = token / block_tokens();
  if (token % block_tokens() >= q_block(block).size) return Row(args_.d);
  const Row q = query({token, 1});
  Row logits;
  std::vector<Row> values;
  for (const Group one : tokens_of(chosen(block))) {
    logits.push_back(logit(q, key(one)));
    values.push_back(value(one));
  }
  Row out = average(logits, values);
  const Row added = coarse(block);
  const Row factors = gate(token);
  for (int col = 0; col < args_.d; ++col) out[col] += added[col] * factors[col];
  return out;
}

}  // namespace mla::reference
