// mla_select: its scores against float64, and its lists against a sort of those scores.
#include <bit>
#include <cmath>

#include "src/harness/replay.hpp"
#include "src/harness/select_case.hpp"
#include "tests/operator_tester.hpp"

namespace mla::test {
namespace {

using harness::Blocks;
using harness::SelectCase;
using harness::SelectFeatures;

class SelectTest : public OperatorTest<harness::SelectCall> {
 protected:
  // Which every kernel takes.
  static Shape in_fp8(Shape shape) {
    shape.format = MLA_FORMAT_FP8_132;
    shape.e4m3_q = true;
    return shape;
  }

  void check_case(SelectCase& host, uint32_t expected_faults = 0, int max_rows = INT_MAX) const {
    host.args.kernel = kernel();
    run(host, expected_faults);
    const harness::Accuracy accuracy = host.measure(kernel(), max_rows);
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
  }

  // Those that the kernel accepts. Skips if there is none.
  void check_shapes(const std::vector<Shape>& shapes, int max_rows = INT_MAX,
                    const SelectFeatures& features = {}) const {
    int checked = 0;
    for (size_t index = 0; index < shapes.size(); ++index) {
      SCOPED_TRACE(testing::Message() << "shape " << index);
      SelectCase host(shapes[index], features);
      host.args.kernel = kernel();
      mla_call_info info = MLA_CALL_INFO_INIT;
      if (mla_select_query(client().context(), &host.args, &info) == MLA_ERROR_UNSUPPORTED)
        continue;
      check_case(host, 0, max_rows);
      ++checked;
    }
    if (checked == 0) GTEST_SKIP() << mla_last_error();
  }

  // In a decode step with drafts, and in a ragged prefill.
  void check_features(const SelectFeatures& features, bool positions = false) const {
    check_shapes({in_fp8({.kv_lens = {150, 0, 7},
                          .q_len = 3,
                          .causal = true,
                          .topk = 12,
                          .positions = positions}),
                  in_fp8({.kv_lens = {3, 70},
                          .q_lens = {11, 5},
                          .causal = true,
                          .csr = true,
                          .topk = 12,
                          .positions = true})},
                 INT_MAX, features);
  }
};

INSTANTIATE_TEST_SUITE_P(Table, SelectTest, testing::ValuesIn(kernels_of(MLA_OPERATOR_SELECT)),
                         name_of);

TEST_P(SelectTest, EveryFormat) {
  std::vector<Shape> shapes;
  for (const Storage storage :
       {Storage{MLA_FORMAT_BF16}, Storage{MLA_FORMAT_FP8_132},
        Storage{MLA_FORMAT_FP8_132, MLA_ENCODING_FNUZ}, Storage{MLA_FORMAT_FP8_132_SHUFFLED},
        Storage{MLA_FORMAT_FP8_132_SHUFFLED, MLA_ENCODING_FNUZ}, Storage{MLA_FORMAT_FP8_132_MX},
        Storage{MLA_FORMAT_FP4_68}}) {
    for (const bool e4m3_q : {false, true}) {
      shapes.push_back({.kv_lens = {300, 0, 20},
                        .heads = e4m3_q ? 64 : 32,
                        .format = storage.format,
                        .encoding = storage.encoding,
                        .e4m3_q = e4m3_q,
                        .topk = 50});
    }
  }
  check_shapes(shapes);
}

TEST_P(SelectTest, Mxfp4Queries) {
  check_shapes({{.kv_lens = {300, 20}, .heads = 32, .format = MLA_FORMAT_FP4_68, .topk = 50},
                {.kv_lens = {70},
                 .q_len = 3,
                 .heads = 5,
                 .page_size = 3,
                 .format = MLA_FORMAT_FP4_68,
                 .layout = Layout::kMisaligned,
                 .topk = 9},
                {.kv_lens = {70},
                 .heads = 20,
                 .format = MLA_FORMAT_FP8_132,
                 .layout = Layout::kPadded,
                 .topk = 9}},
               INT_MAX, {.e2m1_q = true});
}

TEST_P(SelectTest, KeysThatStandForSeveralTokens) {
  check_features({.ratio = 4});
  check_features({.ratio = 3, .expand = MLA_EXPAND_TOKENS}, true);
  check_features({.ratio = 4, .expand = MLA_EXPAND_WITH_TAIL}, true);
}

// The token at position p sees (p + 1) / 4 pools, and the tail is the rest of its p + 1 tokens.
TEST_P(SelectTest, AShortPromptListsEveryTokenThatItSees) {
  SelectCase host(
      in_fp8({.kv_lens = {2}, .q_len = 10, .causal = true, .topk = 2, .positions = true}),
      {.ratio = 4, .expand = MLA_EXPAND_WITH_TAIL});
  writable(host.args.kv_lens)[0] = 10;
  check_case(host);
  for (int token = 0; token < 10; ++token) {
    EXPECT_EQ(host.args.counts[token], token + 1);
    for (int i = 0; i < 11; ++i) EXPECT_EQ(host.args.indices[token * 11 + i], i <= token ? i : -1);
  }
}

TEST_P(SelectTest, KeptKeys) {
  check_features({.keep_first = 3});
  check_features({.ratio = 2, .keep_first = 4, .keep_last = 8});
}

TEST_P(SelectTest, ARangeForEachToken) {
  check_features({.has_starts = true});
  check_features({.has_ends = true});
  check_features(
      {.ratio = 2, .has_starts = true, .has_ends = true, .keep_first = 1, .keep_last = 2});
}

TEST_P(SelectTest, BestBlocks) {
  check_features({.ratio = 2, .levels = Blocks::kBest});
  check_features({.keep_first = 1, .levels = Blocks::kBest, .block_size = 3, .blocks = 30});
}

TEST_P(SelectTest, Candidates) {
  check_features({.ratio = 2, .levels = Blocks::kCandidates});
  check_features(
      {.has_starts = true, .levels = Blocks::kCandidates, .block_size = 5, .blocks = 20});
}

TEST_P(SelectTest, EdgeOfBadRangesAndCandidates) {
  for (const int bad : {-1, INT32_MIN, INT32_MAX}) {
    SCOPED_TRACE(bad);
    SelectCase host(in_fp8({.kv_lens = {100, 60}, .q_len = 2, .topk = 20}),
                    {.has_starts = true, .has_ends = true, .levels = Blocks::kCandidates});
    host.args.kernel = kernel();
    mla_call_info info = MLA_CALL_INFO_INIT;
    if (mla_select_query(client().context(), &host.args, &info) != MLA_OK)
      GTEST_SKIP() << mla_last_error();
    writable(host.args.starts)[0] = writable(host.args.ends)[1] = bad;
    writable(host.args.candidates)[2 * host.args.blocks] = bad;
    check_case(host, bad < 0 ? MLA_FAULT_KV_START : 0);
  }
}

TEST_P(SelectTest, EveryStageWorksInChunks) {
  SelectCase host(
      in_fp8(
          {.kv_lens = {150, 90}, .q_lens = {4, 3}, .causal = true, .topk = 30, .positions = true}),
      {.ratio = 4, .expand = MLA_EXPAND_WITH_TAIL, .keep_last = 2, .levels = Blocks::kBest});
  host.args.kernel = kernel();
  const size_t token_bytes = 4 * 192 + 32 + 4 * 30 + 4 + 4 * 192 / 8;
  EXPECT_EQ(host.needs(client()).workspace_bytes, host.args.q_tokens * token_bytes);
  Device device(client(), host);
  device.resize_workspace(3 * token_bytes);
  finish(device, host);
  EXPECT_TRUE(host.measure(kernel()).passed());
}

TEST_P(SelectTest, AnyHeadCount) {
  std::vector<Shape> shapes;
  for (const int heads : {1, 20, 32, 33, 64, 128})
    shapes.push_back(
        in_fp8({.kv_lens = {70}, .q_len = 5, .heads = heads, .topk = 9, .positions = true}));
  check_shapes(shapes);
}

TEST_P(SelectTest, Fp8ProductsWhenAskedFor) {
  check_shapes({in_fp8({.kv_lens = {300}, .heads = 20, .topk = 50, .fp8_products = true}),
                in_fp8({.kv_lens = {300}, .heads = 64, .topk = 50, .fp8_products = true})});
}

// Even when they are allowed, since too few heads would not average their error out.
TEST_P(SelectTest, FewHeadsGetNoFp8Products) {
  SelectCase host(in_fp8({.kv_lens = {300}, .heads = 15, .topk = 1, .fp8_products = true}));
  check_case(host);
  EXPECT_LE(host.measure(kernel()).out_error, 1e-5);
}

// FP8 products would leave little of the other channels, which are all that tells keys apart.
TEST_P(SelectTest, AChannelAtTheTopOfTheRangeInEveryQueryAndKey) {
  SelectCase host(in_fp8({.kv_lens = {64}, .heads = 32, .topk = 9}));
  constexpr std::byte kLargest{0x7e};
  std::byte* page = static_cast<std::byte*>(host.cache.data) + host.args.page_table[0] * 64 * 132;
  for (int key = 0; key < 64; ++key) page[key * 128] = kLargest;
  for (int head = 0; head < 32; ++head) host.view<std::byte>(host.args.q)[head * 128] = kLargest;
  check_case(host);
}

TEST_P(SelectTest, APoisonedTokenChangesNoOther) {
  SelectCase host(in_fp8({.kv_lens = {200}, .q_len = 4, .heads = 20, .topk = 30}));
  check_case(host);
  const auto others = [&] {
    const std::span scores = host.view<uint32_t>(host.args.scores).subspan(host.args.scores_stride);
    return std::vector(scores.begin(), scores.end());
  };
  const std::vector healthy = others();
  std::ranges::fill(host.view<std::byte>(host.args.q).first(20 * 128), harness::kPoison);
  std::ranges::fill(host.view<float>(host.args.weights).first(20), INFINITY);
  run(host);
  EXPECT_EQ(others(), healthy);
}

TEST_P(SelectTest, CausalAndRagged) {
  for (const bool causal : {false, true}) {
    check_shapes({in_fp8({.kv_lens = {260, 3, 129}, .q_len = 6, .causal = causal, .topk = 128}),
                  in_fp8({.kv_lens = {140, 7, 30, 2, 0},
                          .q_lens = {1, 9, 0, 5, 1},
                          .causal = causal,
                          .csr = true,
                          .topk = 6})});
  }
}

TEST_P(SelectTest, PagesAndLayouts) {
  std::vector<Shape> shapes;
  for (const auto& [page_size, layout] : {std::pair{1, Layout::kPacked},
                                          {4, Layout::kPadded},
                                          {48, Layout::kHeadMajor},
                                          {256, Layout::kPadded},
                                          {5, Layout::kMisaligned}}) {
    shapes.push_back(
        {.kv_lens = {270, 13}, .q_len = 2, .page_size = page_size, .layout = layout, .topk = 40});
    shapes.push_back(in_fp8(shapes.back()));
  }
  check_shapes(shapes);
}

// Long enough for a block to take several spans of keys.
TEST_P(SelectTest, LongRequests) {
  const bool is_large = client().device().backend != MLA_BACKEND_CPU && !is_simulated();
  check_shapes({in_fp8({.kv_lens = mixed_lengths(is_large ? 200 : 1, 5000, 12000),
                        .q_len = is_large ? 1 : 2,
                        .heads = 16,
                        .topk = 2048}),
                in_fp8({.kv_lens = {is_large ? 4000 : 600},
                        .q_len = is_large ? 3000 : 300,
                        .heads = is_large ? 64 : 1,
                        .causal = true,
                        .topk = 512})},
               40);
}

TEST_P(SelectTest, AnyScaleAndANanKey) {
  SelectCase host(in_fp8({.kv_lens = {64}, .topk = 64, .positions = true}));
  std::byte* page = static_cast<std::byte*>(host.cache.data) + host.args.page_table[0] * 64 * 132;
  auto* scales = reinterpret_cast<float*>(page + 64 * 128);
  for (int key = 0; key < 64; key += 3) scales[key] *= -1;
  scales[1] = 0;
  page[5 * 128 + 77] = std::byte{0x7f};
  check_case(host);
  EXPECT_EQ(host.args.counts[0], 63);
  EXPECT_EQ(host.args.indices[5], 6);
}

TEST_P(SelectTest, ChunksOfAnySizeGiveTheSameLists) {
  SelectCase host(in_fp8({.kv_lens = {150, 90}, .q_lens = {4, 7}, .causal = true, .topk = 30}));
  check_case(host);
  const std::span lists = host.view<int32_t>(host.args.indices);
  const std::vector expected(lists.begin(), lists.end());
  const size_t token_bytes = 4 * 64 * host.args.page_table_len + 32;
  EXPECT_EQ(host.needs(client()).workspace_bytes, host.args.q_tokens * token_bytes);
  for (const int tokens : {1, 3, 11}) {
    std::ranges::fill(lists, INT32_MIN);
    Device device(client(), host);
    device.args.scores = nullptr;
    device.resize_workspace(tokens * token_bytes);
    finish(device, host);
    EXPECT_TRUE(std::ranges::equal(lists, expected)) << tokens;
  }
}

TEST_P(SelectTest, TheWorkspaceIsBounded) {
  SelectCase host(in_fp8({.kv_lens = {1}, .topk = 1}));
  host.args.q_len = 1 << 20;
  host.args.max_kv_len = 1 << 17;
  host.args.scores = nullptr;
  EXPECT_LE(host.needs(client()).workspace_bytes, 256 << 20);
}

TEST_P(SelectTest, AGraphFollowsTheLengths) {
  SelectCase host(in_fp8({.kv_lens = {130, 200}, .topk = 70}));
  host.args.kernel = kernel();
  Device device(client(), host);
  const harness::Replay replay = harness::record(client(), [&] { device.run(); });
  for (const int length : {60, 130}) {
    writable(host.args.kv_lens)[0] = length;
    harness::check(mla_copy(client().context(), writable(device.args.kv_lens), &length,
                            sizeof length, client().stream()));
    replay();
    device.download_results(host);
    EXPECT_TRUE(host.measure(kernel()).passed()) << length;
  }
}

TEST_P(SelectTest, FaultsHarmNoOtherRequest) {
  const auto check_spoilt = [&](uint32_t fault,
                                const std::function<void(mla_select_args&)>& spoil) {
    SelectCase host(in_fp8({.kv_lens = {128, 128, 5, 66},
                            .q_lens = {2, 1, 3, 1},
                            .causal = true,
                            .csr = true,
                            .topk = 100}));
    spoil(host.args);
    check_case(host, fault);
  };
  for (const int bad : {-1, INT32_MIN, 1000, INT32_MAX}) {
    SCOPED_TRACE(bad);
    check_spoilt(MLA_FAULT_PAGE_ID,
                 [&](mla_select_args& a) { writable(a.page_table)[a.page_offsets[1]] = bad; });
    check_spoilt(MLA_FAULT_KV_LENGTH, [&](mla_select_args& a) { writable(a.kv_lens)[1] = bad; });
    check_spoilt(MLA_FAULT_PAGE_OFFSETS,
                 [&](mla_select_args& a) { writable(a.page_offsets)[2] = bad; });
    for (const int index : {0, 2, 3, 4})
      check_spoilt(MLA_FAULT_Q_OFFSETS,
                   [&](mla_select_args& a) { writable(a.q_offsets)[index] = bad; });
  }
  check_spoilt(MLA_FAULT_KV_LENGTH, [](mla_select_args& a) { a.max_kv_len = 70; });
  check_spoilt(0, [](mla_select_args& a) { writable(a.q_offsets)[4] = 6; });
}

TEST_P(SelectTest, BadArguments) {
  SelectCase host(in_fp8({.kv_lens = {70, 5}, .topk = 4}));
  EXPECT_REFUSED(host, "mla_select: heads is 129; it must be 1 to 128", call.args.heads = 129);
  EXPECT_REFUSED(host, "topk is 0", call.args.topk = 0);
  EXPECT_REFUSED(host, "q_format is 2", call.args.q_format = MLA_FORMAT_FP16);
  EXPECT_REFUSED(host, "q_scales is NULL", call.args.q_format = MLA_FORMAT_E2M1);
  EXPECT_REFUSED(host, "ratio is -1", call.args.ratio = -1);
  EXPECT_REFUSED(host, "expand is 1; it must be 0 with MLA_INDEX_SLOT",
                 call.args.expand = MLA_EXPAND_TOKENS);
  EXPECT_REFUSED(host, "keep_last is 2; it must be 0 to 1",
                 (call.args.keep_first = 3, call.args.keep_last = 2));
  EXPECT_REFUSED(host, "block_size is 0", call.args.candidates = call.args.kv_lens);
  EXPECT_REFUSED(host, "weights is NULL", call.args.weights = nullptr);
  EXPECT_REFUSED(host, "kv_lens is NULL", call.args.kv_lens = nullptr);
  EXPECT_REFUSED(host, "mask is 3", call.args.mask = MLA_MASK_WINDOW);
  EXPECT_REFUSED(host, "max_kv_len is -1", call.args.max_kv_len = -1);
  EXPECT_REFUSED(host, "cache->format is 5", call.cache.format = MLA_FORMAT_FP8_656);
  EXPECT_REFUSED(host, "cache->d_qk is 64; it must be 128",
                 (call.cache.format = MLA_FORMAT_BF16, call.cache.d_qk = 64));
  EXPECT_REFUSED(host, "at most 2^31 slots", call.cache.num_pages = 1 << 26);
  EXPECT_REFUSED(host, "scores is 0xffffffff00000000; an array from there must fit",
                 call.args.scores = std::bit_cast<float*>(UINT64_MAX << 32));
  EXPECT_REFUSED(host, "scores_stride is 5", call.args.scores_stride = 5);
  EXPECT_REFUSED(host, "workspace_bytes is 16; this call needs", call.resize_workspace(16));
  EXPECT_REFUSED(host, "kernel is \"cpu_portable\"; it must be NULL or one of",
                 call.args.kernel = "cpu_portable");
}

}  // namespace
}  // namespace mla::test
