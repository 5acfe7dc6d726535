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
                             args.page_table_len, args.page_table_stride, args.page_offsets, 0}) {
  args_.q_len = std::max(args.q_len, 1);
  args_.ratio = std::max(args.ratio, 1);
}

int Selector::tokens() const {
  return args_.q_offsets != nullptr ? static_cast<int>(args_.q_tokens) : args_.batch * args_.q_len;
}

int Selector::max_keys() const {
  if (args_.max_kv_len != 0) return args_.max_kv_len;
  return args_.candidates != nullptr
             ? args_.blocks * args_.block_size
             : static_cast<int>(args_.page_table_len * args_.cache->page_size);
}

int Selector::list_size() const {
  if (args_.expand == MLA_EXPAND_NONE) return args_.topk;
  return args_.topk * args_.ratio + (args_.expand == MLA_EXPAND_WITH_TAIL ? args_.ratio - 1 : 0);
}

Selector::Row Selector::score(int token) const {
  if (args_.q_offsets == nullptr)
    return score(token / args_.q_len, token % args_.q_len, token,
                 args_.q_len - 1 - token % args_.q_len);
  for (int request = 0; request < args_.batch; ++request) {
    const int begin = args_.q_offsets[request];
    const int end = args_.q_offsets[request + 1];
    if (begin >= 0 && begin <= token && token < end && end <= tokens())
      return score(request, token, token, end - 1 - token);
  }
  return {};
}

int64_t Selector::offset(const mla_strides& strides, int width, int request, int token,
                         int head) const {
  return offset_of({strides.request, strides.token, strides.head}, args_.q_len, args_.heads, width,
                   args_.q_offsets != nullptr ? 0 : request, token, head);
}

std::array<double, Selector::kDepth> Selector::read_query(int request, int token, int head) const {
  const Codebook& codes =
      Codebook::of(args_.q_format != 0 ? args_.q_format : MLA_FORMAT_BF16, args_.q_encoding);
  const int each = args_.q_format == MLA_FORMAT_E2M1 ? 2 : 1;
  const int64_t first = each * offset(args_.q_strides, kDepth / each, request, token, head);
  std::array<double, kDepth> q{};
  for (int col = 0; col < kDepth; ++col) {
    q[col] = codes.read(args_.q, first + col);
    if (args_.q_scales == nullptr) continue;
    const int64_t scales = offset(args_.q_scales_strides, 4, request, token, head);
    q[col] *= e8m0_value(static_cast<const uint8_t*>(args_.q_scales)[scales + col / 32]);
  }
  return q;
}

// The position that each of a token's scores is for, or -1. Its mask lets it see `seen` keys.
std::vector<int64_t> Selector::positions_of(int whole_token, int64_t seen) const {
  const int64_t start = args_.starts != nullptr ? args_.starts[whole_token] : 0;
  const int64_t end =
      std::min<int64_t>(seen, args_.ends != nullptr ? args_.ends[whole_token] : seen);
  if (start < 0 || end <= 0) return {};
  std::vector<int64_t> positions;
  if (args_.candidates == nullptr) {
    for (int64_t position = start; position < end; ++position) positions.push_back(position);
  }
  const int64_t size = args_.block_size;
  for (int entry = 0; args_.candidates != nullptr && entry < args_.blocks && entry * size < end;
       ++entry) {
    const int64_t first = args_.candidates[int64_t{whole_token} * args_.blocks + entry] * size;
    for (int64_t position = first; position < first + size; ++position)
      positions.push_back(position >= start && position < end ? position : -1);
  }
  positions.resize(std::min<size_t>(positions.size(), max_keys()));
  return positions;
}

Selector::Row Selector::score(int request, int token, int whole_token, int later_tokens) const {
  std::vector<std::array<double, kDepth>> q(args_.heads);
  for (int head = 0; head < args_.heads; ++head) q[head] = read_query(request, token, head);

  const Source::Extent extent = keys_.extent(request);
  Row row;
  row.seen_tokens = std::max<int64_t>(
      int64_t{args_.kv_lens[request]} - (args_.mask == MLA_MASK_CAUSAL ? later_tokens : 0), 0);
  row.positions =
      positions_of(whole_token, std::min(row.seen_tokens / args_.ratio, extent.readable));
  std::array<double, kDepth> key{};
  for (int64_t index = 0; const int64_t position : row.positions) {
    const std::optional<Place> place = keys_.find(request, extent, position);
    const bool is_kept =
        index < args_.keep_first || index >= std::ssize(row.positions) - args_.keep_last;
    ++index;
    row.scores.push_back(!place ? -kInfinity : is_kept ? kInfinity : 0);
    row.magnitudes.push_back(0);
    row.slots.push_back(place ? int64_t{place->page} * args_.cache->page_size + place->slot : -1);
    if (!place || is_kept) continue;
    keys_.read_key(*place, 0, key);
    for (int head = 0; head < args_.heads; ++head) {
      const double weight = args_.weights[offset(args_.weights_strides, 1, request, token, head)];
      const double product = std::transform_reduce(key.begin(), key.end(), q[head].begin(), 0.0);
      row.scores.back() += weight * std::max(product, 0.0);
      row.magnitudes.back() += std::abs(weight * product);
    }
  }
  return row;
}

std::vector<int32_t> Selector::list(const Row& row, std::span<const double> scores) const {
  const int each = args_.expand != MLA_EXPAND_NONE ? args_.ratio : 1;
  std::vector<int32_t> entries;
  for (const int32_t index : topk(scores, args_.topk)) {
    const int64_t key = (args_.kind == MLA_INDEX_SLOT ? row.slots : row.positions)[index];
    for (int i = 0; i < each; ++i) entries.push_back(static_cast<int32_t>(key * each + i));
  }
  if (args_.expand != MLA_EXPAND_WITH_TAIL) return entries;
  for (int64_t position = row.seen_tokens / each * each; position < row.seen_tokens; ++position)
    entries.push_back(static_cast<int32_t>(position));
  return entries;
}

std::vector<int32_t> Selector::best_blocks(std::span<const double> scores) const {
  std::vector<double> best((scores.size() + args_.block_size - 1) / args_.block_size, -kInfinity);
  for (size_t key = 0; key < scores.size(); ++key)
    best[key / args_.block_size] = std::fmax(best[key / args_.block_size], scores[key]);
  if (!best.empty()) best.back() = kInfinity;
  return topk(best, args_.blocks);
}

}  // namespace mla::reference
