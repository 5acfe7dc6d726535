#include "src/harness/select_case.hpp"

#include <fmt/format.h>

#include <cmath>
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

SelectCase::SelectCase(Shape shape) {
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
  take(args.q, Array::kQ, given.q);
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
  if (shape.csr) args.max_kv_len = std::max(std::ranges::max(shape.kv_lens), 1);

  const reference::Selector selector(args);
  const int requests = shape.q_lens.empty() ? args.batch : 1;
  const int tokens = selector.tokens();
  Strided weights(MLA_FORMAT_FP32, shape.layout, {requests, tokens / requests, args.heads}, 1);
  std::mt19937_64 random(tokens);
  for (int row = 0; row < tokens * args.heads; ++row) {
    const int token = row / args.heads;
    weights.draw({token / (tokens / requests), token % (tokens / requests), row % args.heads},
                 random);
  }
  if (requests == 1) weights.declared[0] = 0;
  adopt(args.weights, args.weights_strides, std::move(weights));

  const int gap = shape.layout == Layout::kPacked ? 0 : 3;
  args.indices_stride = args.topk + gap;
  args.scores_stride = selector.max_keys() + gap;
  std::ranges::fill(allocate(args.indices, tokens * args.indices_stride), INT32_MIN);
  allocate(args.counts, tokens);
  allocate(args.scores, tokens * args.scores_stride);
}

bool holds_exactly(std::span<const int32_t> list, std::vector<int32_t> positions,
                   std::span<const int64_t> slots) {
  for (int32_t& position : positions)
    position = slots.empty() ? position : static_cast<int32_t>(slots[position]);
  positions.resize(list.size(), -1);
  return std::ranges::equal(list, positions);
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

    const std::vector chosen = reference::topk(scores, args.topk);
    const std::span list(args.indices + token * args.indices_stride, args.indices_stride);
    if (!holds_exactly(
            list.first(args.topk), chosen,
            args.kind == MLA_INDEX_SLOT ? std::span(row.slots) : std::span<const int64_t>()) ||
        args.counts[token] != std::ssize(chosen))
      accuracy.mistake = fmt::format("token {} has the wrong list or count", token);
    if (!is_poison(std::as_bytes(stored.subspan(scores.size()))) ||
        std::ranges::count(list, INT32_MIN) != args.indices_stride - args.topk)
      accuracy.mistake = fmt::format("token {} was written past its keys or its list", token);
  }
  return accuracy;
}

}  // namespace mla::harness
