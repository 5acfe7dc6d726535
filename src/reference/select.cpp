#include "src/reference/select.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace mla::reference {

std::vector<int32_t> topk(std::span<const double> scores, int k) {
  std::vector<int32_t> positions(scores.size());
  std::iota(positions.begin(), positions.end(), 0);
  std::erase_if(positions,
                [&](int32_t at) { return std::isnan(scores[at]) || scores[at] == -kInfinity; });
  std::ranges::sort(positions, {}, [&](int32_t at) { return std::pair(-scores[at], at); });
  positions.resize(std::min<size_t>(positions.size(), k));
  std::ranges::sort(positions);
  return positions;
}

Selector::Selector(const mla_select_args& args)
    : args_(args),
      keys_(mla_second_cache{0, 0, args.cache, nullptr, args.kv_lens, args.page_table,
                             args.page_table_len, args.page_table_stride, args.page_offsets}) {
  args_.q_len = std::max(args.q_len, 1);
}

int Selector::tokens() const {
  return args_.q_offsets != nullptr ? static_cast<int>(args_.q_tokens) : args_.batch * args_.q_len;
}

int Selector::max_keys() const {
  return args_.max_kv_len != 0 ? args_.max_kv_len
                               : static_cast<int>(args_.page_table_len * args_.cache->page_size);
}

Selector::Row Selector::score(int token) const {
  if (args_.q_offsets == nullptr)
    return score(token / args_.q_len, token % args_.q_len, args_.q_len - 1 - token % args_.q_len);
  for (int request = 0; request < args_.batch; ++request) {
    const int begin = args_.q_offsets[request];
    const int end = args_.q_offsets[request + 1];
    if (begin >= 0 && begin <= token && token < end && end <= tokens())
      return score(request, token, end - 1 - token);
  }
  return {};
}

Selector::Row Selector::score(int request, int token, int later_tokens) const {
  constexpr int kDepth = 128;
  const auto offset = [&](const mla_strides& strides, int width, int head) {
    return offset_of({strides.request, strides.token, strides.head}, args_.q_len, args_.heads,
                     width, args_.q_offsets != nullptr ? 0 : request, token, head);
  };
  const Codebook& codes =
      Codebook::of(args_.q_format != 0 ? args_.q_format : MLA_FORMAT_BF16, args_.q_encoding);
  std::vector<std::array<double, kDepth>> q(args_.heads);
  for (int head = 0; head < args_.heads; ++head) {
    for (int col = 0; col < kDepth; ++col)
      q[head][col] = codes.read(args_.q, offset(args_.q_strides, kDepth, head) + col);
  }

  const Source::Extent extent = keys_.extent(request);
  const int64_t seen = std::min({extent.length - (args_.mask == MLA_MASK_CAUSAL ? later_tokens : 0),
                                 extent.readable, int64_t{max_keys()}});
  Row row;
  std::array<double, kDepth> key{};
  for (int64_t position = 0; position < seen; ++position) {
    const std::optional<Place> place = keys_.find(request, extent, position);
    row.scores.push_back(place ? 0 : -kInfinity);
    row.magnitudes.push_back(0);
    row.slots.push_back(place ? int64_t{place->page} * args_.cache->page_size + place->slot : -1);
    if (!place) continue;
    keys_.read_key(*place, 0, key);
    for (int head = 0; head < args_.heads; ++head) {
      const double weight = args_.weights[offset(args_.weights_strides, 1, head)];
      const double product = std::transform_reduce(key.begin(), key.end(), q[head].begin(), 0.0);
      row.scores.back() += weight * std::max(product, 0.0);
      row.magnitudes.back() += std::abs(weight * product);
    }
  }
  return row;
}

}  // namespace mla::reference
