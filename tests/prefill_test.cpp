// Attention over keys in no cache, and prompts over a cache.
#include "tests/tester.hpp"

namespace mla::test {
namespace {

Shape with_widths(Shape shape, int d_qk, int d_v) {
  shape = expanded(shape);
  shape.d_qk = d_qk;
  shape.d_v = d_v;
  return shape;
}

TEST_P(AnyKernelTest, ExpandedWidthsAndFormats) {
  std::vector<Shape> shapes;
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    const Shape shape{.kv_lens = {200, 1, 0, 70},
                      .q_lens = {140, 1, 2, 0},
                      .heads = 2,
                      .kv_heads = 2,
                      .format = format,
                      .causal = true};
    for (const auto& [d_qk, d_v] : {std::pair{192, 128},
                                    {128, 128},
                                    {64, 64},
                                    {256, 256},
                                    {192, 192},
                                    {96, 96},
                                    {96, 64},
                                    {200, 136}})
      shapes.push_back(with_widths(shape, d_qk, d_v));
  }
  check_accepted(shapes);
}

TEST_P(AnyKernelTest, ExpandedOddWidths) {
  const Shape shape{.kv_lens = {70, 9}, .q_len = 5, .heads = 2};
  check_accepted({with_widths(shape, 256, 256), with_widths(shape, 40, 72),
                  with_widths(shape, 1, 1), with_widths(shape, 97, 3)});
}

TEST_P(AnyKernelTest, ExpandedSeparateRopeOfAnyWidth) {
  std::vector<Shape> shapes;
  for (const auto& [d_qk, d_rope] : {std::pair{96, 32}, {256, 64}, {144, 16}}) {
    for (const bool splits_q : {false, true}) {
      shapes.push_back(with_widths({.kv_lens = {150},
                                    .q_len = 70,
                                    .heads = 2,
                                    .d_rope = d_rope,
                                    .causal = true,
                                    .split_q = splits_q,
                                    .split_cache = !splits_q},
                                   d_qk, d_qk - d_rope));
    }
  }
  check_accepted(shapes);
}

// These are too few to fill a GPU unless their keys are split.
TEST_P(AnyKernelTest, ExpandedFewQueriesOverManyKeys) {
  const int keys = is_simulated() ? 700 : 20000;
  const Shape ragged = expanded({.kv_lens = {keys, 0, 100, keys / 2},
                                 .q_lens = {5, 2, 0, 130},
                                 .heads = 4,
                                 .kv_heads = 2,
                                 .causal = true,
                                 .sinks = true,
                                 .max_logits = true,
                                 .token_room = 150});
  const Shape uniform{
      .kv_lens = {keys, keys / 3}, .q_len = 3, .heads = 1, .keys = Keys::kByRequest};
  check_accepted({ragged, with_widths(uniform, 256, 256), with_widths(uniform, 72, 40)}, 20);
}

TEST_P(AnyKernelTest, ExpandedLayouts) {
  std::vector<Shape> shapes;
  for (const Keys keys : {Keys::kByRequest, Keys::kByOffsets, Keys::kByStarts}) {
    for (const Layout layout :
         {Layout::kPacked, Layout::kPadded, Layout::kHeadMajor, Layout::kMisaligned}) {
      const size_t turn = shapes.size();
      shapes.push_back(expanded({.kv_lens = {70, 131, 3},
                                 .q_len = 4,
                                 .heads = 4,
                                 .kv_heads = 2,
                                 .causal = true,
                                 .split_q = turn % 2 == 0,
                                 .split_cache = turn % 3 == 0,
                                 .layout = layout,
                                 .keys = keys,
                                 .shared_rope = turn % 5 == 1,
                                 .lead = turn % 4 == turn / 4 ? 5 : 0}));
    }
  }
  shapes.push_back(
      expanded({.kv_lens = {65, 65}, .q_len = 65, .heads = 1, .keys = Keys::kByRequest}));
  shapes.push_back(expanded({.kv_lens = {1}, .heads = 1, .keys = Keys::kByRequest}));
  check_accepted(shapes);
}

TEST_P(AnyKernelTest, ExpandedGroupedHeadsSinksAndMaxLogits) {
  std::vector<Shape> shapes;
  for (const int kv_heads : {1, 2, 6}) {
    shapes.push_back(expanded({.kv_lens = {90, 2},
                               .q_lens = {20, 4},
                               .heads = 6,
                               .kv_heads = kv_heads,
                               .causal = true,
                               .sinks = true,
                               .max_logits = true,
                               .shared_rope = true}));
  }
  check_accepted(shapes);
}

// The caps go from far below the logits to far above them.
TEST_P(AnyKernelTest, ExpandedSoftcap) {
  std::vector<Shape> shapes;
  for (const auto& [d_qk, d_v, cap, format] : {std::tuple{128, 128, 0.5F, MLA_FORMAT_BF16},
                                               {64, 64, 100.0F, MLA_FORMAT_FP16},
                                               {256, 256, 50.0F, MLA_FORMAT_BF16},
                                               {192, 128, 8.0F, MLA_FORMAT_FP16}}) {
    const int keys = is_simulated() ? 20 : 300;
    Shape shape = expanded({.kv_lens = {keys, 7},
                            .q_lens = {keys / 2, 7},
                            .heads = 2,
                            .format = format,
                            .causal = true,
                            .logit_deviation = 4,
                            .max_logits = true,
                            .softcap = cap});
    std::tie(shape.d_qk, shape.d_v) = std::pair(d_qk, d_v);
    shapes.push_back(shape);
  }
  check_accepted(shapes);
}

TEST_P(AnyKernelTest, ExpandedDecode) {
  Shape shape = expanded({.kv_lens = {compute_units() * 70, 3}, .heads = 4, .kv_heads = 2});
  shape.prefill = false;
  check_accepted({shape});
}

// More jobs than the chip has blocks, of every length, and runs of requests with no queries.
TEST_P(AnyKernelTest, ExpandedManyRequests) {
  Shape shape{.kv_lens = mixed_lengths(compute_units() * 3, 0, 400),
              .q_lens = mixed_lengths(compute_units() * 3, 0, is_simulated() ? 40 : 300),
              .heads = 3,
              .kv_heads = 3,
              .causal = true};
  std::ranges::reverse(shape.q_lens);
  shape.kv_lens.insert(shape.kv_lens.begin() + 2, 70, 1);
  shape.q_lens.insert(shape.q_lens.begin() + 2, 70, 0);
  check_accepted({expanded(shape), with_widths(shape, 64, 64)}, 12);
}

TEST_P(AnyKernelTest, ExpandedLongPrompt) {
  const int tokens = client().device().backend == MLA_BACKEND_CUDA ? 6000 : 330;
  const Shape shape{.kv_lens = {tokens + 70},
                    .q_len = tokens,
                    .heads = tokens > 1000 ? 7 : 1,
                    .causal = true,
                    .logit_deviation = 4};
  check_accepted({expanded(shape), with_widths(shape, 128, 128)}, 200);
}

TEST_P(AnyKernelTest, ExpandedKeysSharedByAllRequests) {
  RandomCase host(expanded({.kv_lens = {50, 40}, .q_len = 3, .heads = 2}));
  host.bytes(Array::kPageOffsets).clear();
  host.keys.tokens = 90;
  check(host);
}

TEST_P(AnyKernelTest, ExpandedFaults) {
  const Shape shape = expanded(
      {.kv_lens = {70, 30, 5}, .q_lens = {3, 2, 4}, .heads = 2, .causal = true, .lead = 1});
  for (const auto& [array, index, value, fault] :
       {std::tuple{Array::kPageOffsets, 3, 1 << 20, MLA_FAULT_KV_START},
        {Array::kPageOffsets, 0, -1, MLA_FAULT_KV_START},
        {Array::kKvStarts, 1, -1, MLA_FAULT_KV_START},
        {Array::kKvStarts, 1, INT_MAX, MLA_FAULT_KV_START},
        {Array::kKvLens, 1, -5, MLA_FAULT_KV_LENGTH},
        {Array::kKvLens, 1, INT_MAX, MLA_FAULT_KV_LENGTH},
        {Array::kQOffsets, 3, INT_MAX, MLA_FAULT_Q_OFFSETS}}) {
    RandomCase host(shape);
    host.assign(Array::kKvLens, shape.kv_lens);
    host.view<int32_t>(array)[index] = value;
    check(host, fault);
  }
}

TEST_P(KernelTest, LatentPromptInEveryFormat) {
  std::vector<Shape> shapes;
  for (const auto [format, encoding] : all_storages()) {
    shapes.push_back({.kv_lens = {100, 7},
                      .q_lens = {is_simulated() ? 9 : 70, 7},
                      .heads = 4,
                      .format = format,
                      .causal = true,
                      .encoding = encoding,
                      .prefill = true});
  }
  check_accepted(shapes, 60);
}

// The last token, decoded after a prefill of the others, and as the end of a longer prefill.
TEST_P(KernelTest, PrefillThenDecodeEqualsALongerPrefill) {
  constexpr int kTokens = 70;
  RandomCase longer(fitted(
      {.kv_lens = {kTokens}, .q_len = kTokens, .heads = 2, .causal = true, .prefill = true}));
  RandomCase stepwise = longer;
  run(longer);

  stepwise.view<int32_t>(Array::kKvLens)[0] = kTokens - 1;
  const DeviceCase device(client(), stepwise, kernel());
  mla_attention_args args = device.args;
  args.q_len = kTokens - 1;
  attend(client(), stepwise, args);

  stepwise.view<int32_t>(Array::kKvLens)[0] = kTokens;
  device.upload(stepwise, Array::kKvLens);
  const ptrdiff_t rows = ptrdiff_t{args.q_len} * args.heads;
  args.q_len = 1;
  args.q = static_cast<const uint16_t*>(args.q) + rows * device.cache.d_qk;
  args.out = static_cast<uint16_t*>(args.out) + rows * device.cache.d_v;
  args.lse += rows;
  args.plan = nullptr;
  harness::check(mla_decode(client().context(), &args, client().stream()));

  check_results(device, stepwise);
  const reference::Attention whole = longer.reference();
  const harness::Accuracy accuracy =
      harness::measure(stepwise, [&](reference::Query query) { return whole.stored(query); });
  EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
}

}  // namespace
}  // namespace mla::test
