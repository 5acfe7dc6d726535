#include "src/reference/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace mla::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

std::span<const int32_t> pages_of(const mla_second_cache& table, int request) {
  int64_t begin =
      request * (table.page_table_stride != 0 ? table.page_table_stride : table.page_table_len);
  int64_t end = begin + table.page_table_len;
  if (table.page_offsets != nullptr) {
    begin = table.page_offsets[request];
    end = table.page_offsets[request + 1];
    if (begin < 0 || end < begin || end > table.page_table_len) return {};
  }
  return {table.page_table + begin, table.page_table + end};
}

}  // namespace

Attention::Attention(const mla_attention_args& args, bool is_prefill)
    : args_(args), is_prefill_(is_prefill) {
  sources_.push_back({Cache(*args.cache),
                      args.selection,
                      {0, 0, nullptr, nullptr, args.kv_lens, args.page_table, args.page_table_len,
                       args.page_table_stride, args.page_offsets}});
  if (args.second != nullptr)
    sources_.push_back({Cache(*args.second->cache), args.second->selection, *args.second});

  if (args_.q_len == 0) args_.q_len = 1;
  const bool is_fp16 = args.q_format == MLA_FORMAT_FP16 || args.out_format == MLA_FORMAT_FP16 ||
                       std::ranges::any_of(sources_, [](const Source& source) {
                         return source.cache.args().format == MLA_FORMAT_FP16;
                       });
  args_.out_format = is_fp16 ? MLA_FORMAT_FP16 : MLA_FORMAT_BF16;
  if (args_.q_format == 0) args_.q_format = args_.out_format;
}

int Attention::q_len(int request) const {
  if (args_.q_offsets == nullptr) return args_.q_len;
  const int begin = args_.q_offsets[request];
  const int end = args_.q_offsets[request + 1];
  return 0 <= begin && begin <= end && end <= args_.q_tokens ? end - begin : 0;
}

int64_t Attention::query_offset(const mla_strides& strides, int heads, int width,
                                Query query) const {
  const bool ragged = args_.q_offsets != nullptr;
  return offset_of({strides.request, strides.token, strides.head}, args_.q_len, heads, width,
                   ragged ? 0 : query.request,
                   query.token + (ragged ? args_.q_offsets[query.request] : 0), query.head % heads);
}

std::vector<double> Attention::read_query(Query query) const {
  const mla_cache& cache = sources_[0].cache.args();
  const Codebook& codes = Codebook::of(args_.q_format, args_.q_encoding);
  std::vector<double> q;
  const auto read = [&](const void* buffer, const mla_strides& strides, int width) {
    const int64_t first = query_offset(strides, args_.heads, width, query);
    for (int i = 0; i < width; ++i)
      q.push_back(codes.read(buffer, first + i) * (args_.q_scale != nullptr ? *args_.q_scale : 1));
  };
  const int rope = args_.q_rope != nullptr ? cache.d_rope : 0;
  read(args_.q, args_.q_strides, cache.d_qk - rope);
  read(args_.q_rope, args_.q_rope_strides, rope);
  return q;
}

// The query's list, or if the call is dense, every visible position.
std::vector<int64_t> Attention::indices_of(const Source& source, Query query,
                                           int64_t visible) const {
  const mla_selection* selection = source.selection;
  if (selection == nullptr) {
    std::vector<int64_t> all(std::max<int64_t>(visible, 0));
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  int length = selection->topk;
  if (selection->lengths != nullptr) {
    length = std::clamp(
        selection->lengths[is_prefill_ ? query_offset({}, 1, 1, query) : query.request], 0, length);
  }
  const int32_t* first =
      selection->indices + query_offset(selection->strides, 1, selection->topk, query);
  return {first, first + length};
}

void Attention::list_keys(const Source& source, Query query, std::vector<Key>& keys) const {
  const mla_cache& cache = source.cache.args();
  const bool holds_slots = source.selection != nullptr && source.selection->kind == MLA_INDEX_SLOT;
  std::span<const int32_t> pages;
  int64_t end = cache.num_pages * cache.page_size;
  if (!holds_slots) {
    pages = pages_of(source.table, query.request);
    end = source.table.kv_lens[query.request];
    if (args_.mask == MLA_MASK_CAUSAL && &source == sources_.data())
      end -= q_len(query.request) - 1 - query.token;
    end = std::min(end, std::ssize(pages) * cache.page_size);
  }
  for (const int64_t index : indices_of(source, query, end)) {
    if (index < 0 || index >= end) continue;
    const auto page =
        static_cast<int>(holds_slots ? index / cache.page_size : pages[index / cache.page_size]);
    if (page >= 0 && page < cache.num_pages)
      keys.push_back({&source.cache, page, static_cast<int>(index % cache.page_size)});
  }
}

Result Attention::compute(Query query) const {
  const mla_cache& cache = sources_[0].cache.args();
  const std::vector<double> q = read_query(query);
  std::vector<Key> keys;
  for (const Source& source : sources_) list_keys(source, query, keys);

  std::vector<double> key(cache.d_qk);
  const auto read = [&](const Key& at) {
    at.cache->read(at.page, at.slot, query.head / (args_.heads / cache.kv_heads), key);
  };

  const double scale = args_.softmax_scale != 0 ? args_.softmax_scale : 1 / std::sqrt(cache.d_qk);
  std::vector<double> logits;
  for (const Key& at : keys) {
    read(at);
    logits.push_back(scale * std::transform_reduce(q.begin(), q.end(), key.begin(), 0.0));
  }

  Result result{std::vector<double>(cache.d_v), -kInfinity, -kInfinity};
  if (logits.empty()) return result;
  result.max_logit = *std::ranges::max_element(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - result.max_logit);
  result.lse = result.max_logit + std::log(sum);

  const double kept =
      args_.sinks != nullptr ? 1 / (1 + std::exp(args_.sinks[query.head] - result.lse)) : 1;
  for (size_t i = 0; i < keys.size(); ++i) {
    read(keys[i]);
    const double weight = std::exp(logits[i] - result.lse) * kept;
    for (int col = 0; col < cache.d_v; ++col) result.out[col] += weight * key[col];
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
