#include "src/harness/select_case.hpp"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "src/reference/select.hpp"

namespace mla::harness {

mla_call_info SelectCall::needs(const Client& client) {
  args.cache = &cache;
  mla_call_info info = MLA_CALL_INFO_INIT;
  check(mla_select_query(client.context(), &args, &info));
  return info;
}

mla_status SelectCall::call(const Client& client, const Buffer& workspace) {
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.size();
  return mla_select(client.context(), &args, client.stream());
}

SelectCase::SelectCase(Shape shape, const SelectFeatures& features) {
  constexpr int kDepth = 128;
  shape.d_qk = kDepth;
  shape.d_v = 1;
  args.topk = std::exchange(shape.topk, 0);
  args.kind = std::exchange(shape.positions, false) ? MLA_INDEX_POSITION : MLA_INDEX_SLOT;

  // The queries and keys are those of an attention call.
  RandomCase source(shape);
  const mla_attention_args given = source.bind_host();
  const auto take = [&](auto*& field, Array array, const void* start) {
    const size_t lead =
        start != nullptr ? static_cast<const std::byte*>(start) - source.bytes(array).data() : 0;
    adopt(field, std::move(source.bytes(array)), lead);
  };
  cache = source.cache;
  cache.d_rope = 0;
  take(cache.data, Array::kCache, cache.data);
  if (!features.e2m1_q) take(args.q, Array::kQ, given.q);
  take(args.q_offsets, Array::kQOffsets, nullptr);
  take(args.kv_lens, Array::kKvLens, nullptr);
  take(args.page_table, Array::kPageTable, nullptr);
  take(args.page_offsets, Array::kPageOffsets, nullptr);
  args.cache = &cache;
  args.batch = given.batch;
  args.heads = given.heads;
  args.q_len = given.q_len;
  args.q_tokens = given.q_tokens;
  args.q_format = given.q_format;
  args.q_encoding = given.q_encoding;
  args.q_strides = given.q_strides;
  args.page_table_len = given.page_table_len;
  args.page_table_stride = given.page_table_stride;
  args.mask = given.mask;
  args.products = given.products;
  const int longest = std::max(std::ranges::max(shape.kv_lens), 1);
  if (shape.csr && features.levels != Blocks::kCandidates) args.max_kv_len = longest;

  const int requests = shape.q_lens.empty() ? args.batch : 1;
  const int tokens = reference::Selector(args).tokens();
  Strided weights(MLA_FORMAT_FP32, shape.layout, {requests, tokens / requests, args.heads}, 1);
  std::mt19937_64 random(tokens);
  for (int row = 0; row < tokens * args.heads; ++row) {
    const int token = row / args.heads;
    weights.draw({token / (tokens / requests), token % (tokens / requests), row % args.heads},
                 random);
  }
  if (requests == 1) weights.declared[0] = 0;
  adopt(args.weights, args.weights_strides, std::move(weights));

  if (features.e2m1_q)
    draw_e2m1_queries(shape.layout, {requests, tokens / requests, args.heads}, random);
  add_features(features, longest, random);

  const reference::Selector selector(args);
  const int gap = shape.layout == Layout::kPacked ? 0 : 3;
  args.indices_stride = selector.list_size() + gap;
  args.scores_stride = selector.max_keys() + gap;
  std::ranges::fill(allocate(args.indices, tokens * args.indices_stride), INT32_MIN);
  allocate(args.counts, tokens);
  allocate(args.scores, tokens * args.scores_stride);
}

// Every byte is two valid codes, so the arrays are random throughout.
void SelectCase::draw_e2m1_queries(Layout layout, std::array<int, 3> sizes,
                                   std::mt19937_64& random) {
  args.q_format = MLA_FORMAT_E2M1;
  args.q_encoding = MLA_ENCODING_OCP;
  Strided codes(MLA_FORMAT_E2M1, layout, sizes, 64);
  Strided scales(MLA_FORMAT_E8M0, layout, sizes, 4);
  std::ranges::generate(codes.bytes, [&] { return static_cast<std::byte>(random()); });
  std::ranges::generate(scales.bytes, [&] { return static_cast<std::byte>(124 + random() % 4); });
  if (sizes[0] == 1) codes.declared[0] = scales.declared[0] = 0;
  adopt(args.q, args.q_strides, std::move(codes));
  adopt(args.q_scales, args.q_scales_strides, std::move(scales));
}

void SelectCase::add_features(const SelectFeatures& features, int longest,
                              std::mt19937_64& random) {
  const int tokens = reference::Selector(args).tokens();
  const auto below = [&](int limit) { return static_cast<int32_t>(random() % limit); };
  args.ratio = features.ratio;
  for (int32_t& length : view<int32_t>(args.kv_lens))
    length = length * args.ratio + below(args.ratio);
  args.expand = features.expand;
  args.keep_first = features.keep_first;
  args.keep_last = features.keep_last;
  if (features.has_starts)
    std::ranges::generate(allocate(args.starts, tokens), [&] { return below(longest / 2 + 1); });
  if (features.has_ends)
    std::ranges::generate(allocate(args.ends, tokens),
                          [&] { return longest / 3 + below(longest); });
  if (features.levels == Blocks::kNone) return;
  args.block_size = features.block_size;
  args.blocks = features.blocks;
  const size_t entries = size_t{1} * tokens * args.blocks;
  if (features.levels == Blocks::kBest) {
    std::ranges::fill(allocate(args.best_blocks, entries), INT32_MIN);
    return;
  }
  // Some of these lie past what their token sees.
  std::vector<int32_t> all((longest - 1) / args.block_size + 1);
  std::iota(all.begin(), all.end(), 0);
  const std::span lists = allocate(args.candidates, entries);
  for (size_t first = 0; first < entries; first += args.blocks)
    std::ranges::sample(all, &lists[first], args.blocks, random);
}

bool holds_exactly(std::span<const int32_t> list, std::vector<int32_t> entries) {
  entries.resize(list.size(), -1);
  return std::ranges::equal(list, entries);
}

Accuracy SelectCase::measure(std::string_view kernel, int max_rows) const {
  const reference::Selector selector(args);
  // See kFp8ProductLimits.
  const bool is_fp8 = kernel == "hopper_select" && args.products == MLA_PRODUCTS_FP8;
  Accuracy accuracy{.out_limit = is_fp8 ? 1e-3 : 1e-5, .has_lse = false};
  for (int token = 0; token < selector.tokens(); token += (selector.tokens() - 1) / max_rows + 1) {
    const reference::Selector::Row row = selector.score(token);
    const std::span stored(args.scores + token * args.scores_stride, args.scores_stride);
    const std::vector<double> scores(stored.begin(), stored.begin() + std::ssize(row.scores));
    accuracy.take(relative_error(scores, row.scores, row.magnitudes), token);

    if (args.best_blocks != nullptr &&
        !holds_exactly(
            {args.best_blocks + int64_t{token} * args.blocks, static_cast<size_t>(args.blocks)},
            selector.best_blocks(scores)))
      accuracy.mistake = fmt::format("token {} has the wrong blocks", token);
    const std::vector chosen = selector.list(row, scores);
    const std::span list(args.indices + token * args.indices_stride, args.indices_stride);
    if (!holds_exactly(list.first(selector.list_size()), chosen) ||
        args.counts[token] != std::ssize(chosen))
      accuracy.mistake = fmt::format("token {} has the wrong list or count", token);
    if (!is_poison(std::as_bytes(stored.subspan(scores.size()))) ||
        std::ranges::count(list, INT32_MIN) != args.indices_stride - selector.list_size())
      accuracy.mistake = fmt::format("token {} was written past its keys or its list", token);
  }
  return accuracy;
}

}  // namespace mla::harness
