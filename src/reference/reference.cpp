#include "src/reference/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace mla::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr int kSignBit = 0x8000;

struct Encoding {
  explicit Encoding(mla_format format)
      : fraction_bits(format == MLA_FORMAT_BF16 ? 7 : 10),
        top_exponent((1 << (15 - fraction_bits)) - 1),
        bias(top_exponent / 2) {}

  int fraction_bits;
  int top_exponent;
  int bias;
};

// The offset of element (outer, token, head, 0), where zero strides mean packed.
int64_t offset_of(int64_t outer_stride, int64_t token_stride, int64_t head_stride, int width,
                  int tokens, int heads, int outer, int token, int head) {
  if (head_stride == 0) head_stride = width;
  if (token_stride == 0) token_stride = head_stride * heads;
  if (outer_stride == 0) outer_stride = token_stride * tokens;
  return outer * outer_stride + token * token_stride + head * head_stride;
}

}  // namespace

double value_of(mla_format format, uint16_t bits) {
  const Encoding e(format);
  const int exponent = (bits & ~kSignBit) >> e.fraction_bits;
  const int fraction = bits & ((1 << e.fraction_bits) - 1);
  const int significand = exponent == 0 ? fraction : fraction + (1 << e.fraction_bits);
  double magnitude = std::ldexp(significand, std::max(exponent, 1) - e.bias - e.fraction_bits);
  if (exponent == e.top_exponent) magnitude = fraction == 0 ? kInfinity : kNan;
  return (bits & kSignBit) != 0 ? -magnitude : magnitude;
}

uint16_t bits_of(mla_format format, double value) {
  const Encoding e(format);
  const int sign = std::signbit(value) ? kSignBit : 0;
  const int infinity = e.top_exponent << e.fraction_bits;
  if (std::isnan(value)) return kSignBit - 1;
  const double magnitude = std::min(std::abs(value), std::ldexp(1.0, e.bias + 1));
  const int power = std::max(std::ilogb(magnitude), 1 - e.bias);
  // The significand's leading one, or a carry out of it, adds to the exponent field.
  const auto significand =
      static_cast<int>(std::nearbyint(std::ldexp(magnitude, e.fraction_bits - power)));
  return static_cast<uint16_t>(
      sign | std::min(((power + e.bias - 1) << e.fraction_bits) + significand, infinity));
}

Decode::Decode(const mla_attention_args& args)
    : args_(args), cache_(*args.cache), values_(1 << 16) {
  if (args_.q_len == 0) args_.q_len = 1;
  if (args_.page_table_stride == 0) args_.page_table_stride = args_.page_table_len;
  if (cache_.kv_heads == 0) cache_.kv_heads = 1;
  if (cache_.d_v == 0) cache_.d_v = std::min(cache_.d_qk, 512);
  if (cache_.d_rope == 0) cache_.d_rope = cache_.d_qk - cache_.d_v;
  for (size_t bits = 0; bits < values_.size(); ++bits) {
    values_[bits] = value_of(cache_.format, static_cast<uint16_t>(bits));
  }
}

int Decode::q_len(int request) const {
  if (args_.q_offsets == nullptr) return args_.q_len;
  const int begin = args_.q_offsets[request];
  const int end = args_.q_offsets[request + 1];
  return 0 <= begin && begin <= end && end <= args_.q_tokens ? end - begin : 0;
}

int64_t Decode::query_offset(const mla_strides& strides, int width, Query query) const {
  const bool ragged = args_.q_offsets != nullptr;
  return offset_of(strides.request, strides.token, strides.head, width, args_.q_len, args_.heads,
                   ragged ? 0 : query.request,
                   query.token + (ragged ? args_.q_offsets[query.request] : 0), query.head);
}

std::vector<int32_t> Decode::pages_of(int request) const {
  int64_t begin = request * args_.page_table_stride;
  int64_t end = begin + args_.page_table_len;
  if (args_.page_offsets != nullptr) {
    begin = args_.page_offsets[request];
    end = args_.page_offsets[request + 1];
    if (begin < 0 || end < begin || end > args_.page_table_len) return {};
  }
  return {args_.page_table + begin, args_.page_table + end};
}

void Decode::read_values(const void* buffer, int64_t offset, int count, double* to) const {
  const uint16_t* first = static_cast<const uint16_t*>(buffer) + offset;
  std::transform(first, first + count, to, [&](uint16_t bits) { return values_[bits]; });
}

void Decode::read_key(int page, int slot, int kv_head, std::vector<double>& key) const {
  const auto read = [&](const void* buffer, const mla_cache_strides& strides, int first,
                        int width) {
    read_values(buffer,
                offset_of(strides.page, strides.token, strides.head, width, cache_.page_size,
                          cache_.kv_heads, page, slot, kv_head),
                width, &key[first]);
  };
  const int latent = cache_.d_qk - (cache_.rope != nullptr ? cache_.d_rope : 0);
  read(cache_.data, cache_.strides, 0, latent);
  if (cache_.rope != nullptr) read(cache_.rope, cache_.rope_strides, latent, cache_.d_rope);
}

Result Decode::compute(Query query) const {
  std::vector<double> q(cache_.d_qk);
  const int latent = cache_.d_qk - (args_.q_rope != nullptr ? cache_.d_rope : 0);
  read_values(args_.q, query_offset(args_.q_strides, latent, query), latent, q.data());
  if (args_.q_rope != nullptr) {
    read_values(args_.q_rope, query_offset(args_.q_rope_strides, cache_.d_rope, query),
                cache_.d_rope, &q[latent]);
  }

  const std::vector<int32_t> pages = pages_of(query.request);
  int64_t visible = args_.kv_lens[query.request];
  if (args_.mask == MLA_MASK_CAUSAL) visible -= q_len(query.request) - 1 - query.token;
  visible = std::min(visible, std::ssize(pages) * cache_.page_size);

  std::vector<double> key(cache_.d_qk);
  const auto for_each_key = [&](const auto& visit) {
    for (int position = 0; position < visible; ++position) {
      const int page = pages[position / cache_.page_size];
      if (page < 0 || page >= cache_.num_pages) continue;
      read_key(page, position % cache_.page_size, query.head / (args_.heads / cache_.kv_heads),
               key);
      visit();
    }
  };

  const double scale = args_.softmax_scale != 0 ? args_.softmax_scale : 1 / std::sqrt(cache_.d_qk);
  std::vector<double> logits;
  for_each_key([&] {
    logits.push_back(scale * std::transform_reduce(q.begin(), q.end(), key.begin(), 0.0));
  });
  Result result{std::vector<double>(cache_.d_v), -kInfinity};
  if (logits.empty()) return result;

  const double top = *std::ranges::max_element(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - top);
  result.lse = top + std::log(sum);
  auto logit = logits.begin();
  for_each_key([&] {
    const double weight = std::exp(*logit++ - result.lse);
    for (int col = 0; col < cache_.d_v; ++col) result.out[col] += weight * key[col];
  });
  return result;
}

Result Decode::stored(Query query) const {
  Result result{std::vector<double>(cache_.d_v), kNan};
  read_values(args_.out, query_offset(args_.out_strides, cache_.d_v, query), cache_.d_v,
              result.out.data());
  if (args_.lse != nullptr) result.lse = args_.lse[query_offset(args_.lse_strides, 1, query)];
  return result;
}

}  // namespace mla::reference
