#include "src/reference/attention.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace mla::reference {

Attention::Attention(const mla_attention_args& args, bool is_prefill)
    : args_(args), is_prefill_(is_prefill) {
  sources_.emplace_back(args);
  if (args.second != nullptr) sources_.emplace_back(*args.second);

  if (args_.q_len == 0) args_.q_len = 1;
  const bool is_fp16 = args.q_format == MLA_FORMAT_FP16 || args.out_format == MLA_FORMAT_FP16 ||
                       std::ranges::any_of(sources_, [](const Source& source) {
                         return source.format() == MLA_FORMAT_FP16;
                       });
  const mla_format wide = is_fp16 ? MLA_FORMAT_FP16 : MLA_FORMAT_BF16;
  if (args_.q_format == 0) args_.q_format = wide;
  if (args_.out_format == 0)
    args_.out_format = args_.q_format == MLA_FORMAT_FP32 ? MLA_FORMAT_FP32 : wide;
}

int Attention::q_len(int request) const {
  if (args_.q_offsets == nullptr) return args_.q_len;
  const int begin = args_.q_offsets[request];
  const int end = args_.q_offsets[request + 1];
  return 0 <= begin && begin <= end && end <= args_.q_tokens ? end - begin : 0;
}

std::array<int, 3> Attention::query_sizes() const {
  if (args_.q_offsets != nullptr) return {1, static_cast<int>(args_.q_tokens), args_.heads};
  return {args_.batch, args_.q_len, args_.heads};
}

std::array<int, 3> Attention::index_of(Query query) const {
  if (args_.q_offsets != nullptr)
    return {0, args_.q_offsets[query.request] + query.token, query.head};
  return {query.request, query.token, query.head};
}

int64_t Attention::query_offset(const mla_strides& strides, int heads, int width,
                                Query query) const {
  const auto [outer, token, head] = index_of(query);
  return offset_of({strides.request, strides.token, strides.head}, args_.q_len, heads, width, outer,
                   token, head % heads);
}

std::vector<double> Attention::read_query(Query query) const {
  const Source& shape = sources_[0];
  const Codebook& codes = Codebook::of(args_.q_format, args_.q_encoding);
  std::vector<double> q;
  const auto read = [&](const void* buffer, const mla_strides& strides, int width) {
    const int64_t first = query_offset(strides, args_.heads, width, query);
    for (int i = 0; i < width; ++i)
      q.push_back(codes.read(buffer, first + i) * (args_.q_scale != nullptr ? *args_.q_scale : 1));
  };
  const int rope = args_.q_rope != nullptr ? shape.d_rope : 0;
  read(args_.q, args_.q_strides, shape.d_qk - rope);
  read(args_.q_rope, args_.q_rope_strides, rope);
  return q;
}

std::vector<int64_t> Attention::list_of(const mla_selection& selection, Query query) const {
  int length = selection.topk;
  const int32_t* by_token =
      is_prefill_ && selection.lengths != nullptr ? selection.lengths : selection.token_lengths;
  if (by_token != nullptr) {
    length = std::clamp(by_token[query_offset({}, 1, 1, query)], 0, length);
  } else if (selection.lengths != nullptr) {
    length = std::clamp(selection.lengths[query.request], 0, length);
  }
  const int32_t* first =
      selection.indices + query_offset(selection.strides, 1, selection.topk, query);
  return {first, first + length};
}

void Attention::list_keys(const Source& source, Query query, std::vector<Key>& keys) const {
  const mla_selection* selection = source.selection();
  if (selection != nullptr && selection->kind == MLA_INDEX_SLOT) {
    for (const int64_t slot : list_of(*selection, query)) {
      if (const auto place = source.find_slot(slot)) keys.push_back({&source, *place, 0});
    }
    return;
  }
  const Source::Extent extent = source.extent(query.request);
  const Visibility visibility(args_, query, q_len(query.request), extent.length,
                              query_offset({}, 1, 1, query));
  std::vector<int64_t> indices(extent.readable);
  std::iota(indices.begin(), indices.end(), 0);
  if (source.ratio() > 0) {
    const int64_t skipped = args_.mask == MLA_MASK_WINDOW_TOP_LEFT
                                ? 0
                                : sources_[0].extent(query.request).length - q_len(query.request);
    indices.resize(
        std::clamp<int64_t>((skipped + query.token + 1) / source.ratio(), 0, extent.readable));
  }
  if (selection != nullptr) indices = list_of(*selection, query);
  if (args_.blocks != nullptr) indices = visibility.listed_keys();
  for (const int64_t index : indices) {
    if (index < 0 || index >= extent.readable ||
        (&source == sources_.data() && !visibility.sees(index)))
      continue;
    const auto place = source.find(query.request, extent, index);
    if (place && visibility.bias(index) != -kInfinity)
      keys.push_back({&source, *place, visibility.bias(index)});
  }
}

Attention::Softmax Attention::softmax(Query query) const {
  const Source& shape = sources_[0];
  Softmax row;
  row.q = read_query(query);
  row.kv_head = query.head / (args_.heads / shape.kv_heads);
  for (const Source& source : sources_) list_keys(source, query, row.keys);
  if (row.keys.empty()) return row;

  std::vector<double> key(std::max(shape.d_qk, shape.d_v));
  const double scale = args_.softmax_scale != 0 ? args_.softmax_scale : 1 / std::sqrt(shape.d_qk);
  const double cap = args_.softcap;
  std::vector<double> logits;
  for (const Key& at : row.keys) {
    at.source->read_key(at.place, row.kv_head, key);
    const double logit =
        scale * std::transform_reduce(row.q.begin(), row.q.end(), key.begin(), 0.0);
    logits.push_back((cap != 0 ? cap * std::tanh(logit / cap) : logit) + at.bias);
    row.slopes.push_back(cap != 0 ? scale / std::pow(std::cosh(logit / cap), 2) : scale);
  }

  row.max_logit = *std::ranges::max_element(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - row.max_logit);
  row.lse = row.max_logit + std::log(sum);
  for (const double logit : logits) row.weights.push_back(std::exp(logit - row.max_logit) / sum);
  if (args_.sinks != nullptr) row.kept = 1 / (1 + std::exp(args_.sinks[query.head] - row.lse));
  return row;
}

Result Attention::compute(Query query) const {
  const Softmax row = softmax(query);
  Result result{std::vector<double>(d_v()), row.lse, row.max_logit};
  std::vector<double> key(std::max(sources_[0].d_qk, d_v()));
  for (size_t i = 0; i < row.keys.size(); ++i) {
    row.keys[i].source->read_value(row.keys[i].place, row.kv_head, key);
    const double weight = row.weights[i] * row.kept;
    for (size_t col = 0; col < result.out.size(); ++col) result.out[col] += weight * key[col];
  }
  return result;
}

Result Attention::stored(Query query) const {
  const auto statistic = [&](const float* buffer, const mla_strides& strides) {
    return buffer != nullptr ? buffer[query_offset(strides, args_.heads, 1, query)] : kNan;
  };
  Result result{std::vector<double>(d_v()), statistic(args_.lse, args_.lse_strides),
                statistic(args_.max_logits, args_.max_logits_strides)};
  const Codebook& codes = Codebook::of(args_.out_format);
  const int64_t first = query_offset(args_.out_strides, args_.heads, d_v(), query);
  for (int col = 0; col < d_v(); ++col) result.out[col] = codes.read(args_.out, first + col);
  return result;
}

}  // namespace mla::reference
