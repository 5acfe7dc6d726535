// Inputs that have broken other MLA libraries, on every attention kernel. The tests of other calls
// and of far addresses also have "Edge" in their names.
#include <cmath>

#include "src/harness/replay.hpp"
#include "tests/flags.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

class EdgeTest : public AnyKernelTest {
 protected:
  // The simulator would take minutes over every format.
  std::vector<RandomCase> every_form(Shape shape) const {
    std::vector<RandomCase> cases = forms(shape);
    for (const Storage storage : all_storages()) {
      const bool is_there =
          storage.encoding == MLA_ENCODING_OCP &&
          (storage.format == MLA_FORMAT_BF16 || storage.format == MLA_FORMAT_E4M3);
      if (is_there || is_simulated()) continue;
      std::tie(shape.format, shape.encoding) = std::pair(storage.format, storage.encoding);
      RandomCase host(shape);
      if (refusal(host).empty()) cases.push_back(std::move(host));
    }
    return cases;
  }

  void check_every_form(const Shape& shape) const {
    for (RandomCase& host : every_form(shape)) {
      SCOPED_TRACE(testing::Message() << "cache format " << host.cache.format);
      check(host);
    }
  }

  bool reads_caches() const { return !std::string_view(kernel()).ends_with("_prefill"); }
};

INSTANTIATE_TEST_SUITE_P(Table, EdgeTest, testing::ValuesIn(kernels_of(MLA_OPERATOR_ATTENTION)),
                         name_of);

// The harness leaves NaN in whatever is unused.
TEST_P(EdgeTest, NanInTheUnusedSlotsOfAPage) {
  check_every_form({.kv_lens = {13}, .page_size = 4});
}

TEST_P(EdgeTest, ABatchPaddedWithEmptyRequests) {
  check_every_form({.kv_lens = {70, 5, 130, 1, 64, 0, 0, 0}, .heads = 4});
  check_forms({{.kv_lens = {0, 0}, .heads = 128}});
}

TEST_P(EdgeTest, ASplitWhollyMaskedForSomeRows) {
  for (RandomCase& host : every_form({.kv_lens = {260}, .q_len = 8, .causal = true}))
    check(host, 0, 24);
}

TEST_P(EdgeTest, FewerKeysThanCausalQueries) {
  check_every_form({.kv_lens = {3, 1, 0}, .q_len = 6, .heads = 4, .causal = true});
}

TEST_P(EdgeTest, AGraphReplaysAsLengthsGrow) {
  const Shape shape{.kv_lens = {130, 320, 70}, .q_len = 2, .heads = 12, .causal = true};
  for (RandomCase& host : forms(shape)) {
    host.assign(Array::kKvLens, shape.kv_lens);
    const DeviceCase device(client(), host, kernel());
    const auto shorten_by = [&](int tokens) {
      std::ranges::transform(shape.kv_lens, host.view<int32_t>(Array::kKvLens).begin(),
                             [&](int length) { return length - tokens; });
      device.upload(host, Array::kKvLens);
    };
    for (const bool replans : {true, false}) {
      SCOPED_TRACE(replans ? "replanning" : "with the first plan");
      shorten_by(70);
      device.plan();
      const harness::Replay step = harness::record(client(), [&] {
        if (replans) device.plan();
        device.attend();
      });
      for (const int missing : {70, 66, 65, 0}) {
        shorten_by(missing);
        device.poison_results();
        step();
        check_results(device, host);
      }
    }
  }
}

TEST_P(EdgeTest, APlanForAnotherBatchIsOnlySlower) {
  if (!reads_caches()) GTEST_SKIP() << "it takes no plan";
  const Shape shapes[] = {
      {.kv_lens = {900, 40, 300}},
      {.kv_lens = {10, 200, 0, 70, 64, 1, 130, 5}},
      {.kv_lens = {100, 260}, .q_lens = {6, 1}, .heads = 48, .kv_heads = 2, .causal = true}};
  for (const Shape& planned : shapes) {
    const DeviceCase planner(client(), RandomCase(fitted(planned)), kernel());
    planner.plan();
    for (const Shape& used : shapes) {
      RandomCase host(fitted(used));
      DeviceCase device(client(), host, kernel());
      device.args.plan = planner.args.plan;
      device.attend();
      check_results(device, host);
    }
  }
}

TEST_P(EdgeTest, APlanThatWasNeverWrittenIsRightOrRaisesTheFlag) {
  if (!reads_caches()) GTEST_SKIP() << "it takes no plan";
  std::mt19937_64 random(1);
  int right = 0;
  int flagged = 0;
  for (const int topk : {0, 130}) {
    RandomCase host(
        fitted({.kv_lens = {200, 0, 70}, .q_len = 2, .heads = 4, .kv_heads = 2, .topk = topk}));
    const DeviceCase device(client(), host, kernel());
    for (int turn = 0; turn < 12; ++turn) {
      if (turn == 1) device.plan_buffer().fill(std::byte{0});
      if (turn > 1) device.plan();
      if (turn > 1) ruin_plan(device, random);
      device.poison_results();
      device.attend();
      const uint32_t faults = client().take_faults();
      if (faults == 0) check_results(device, host);
      right += faults == 0 ? 1 : 0;
      flagged += faults == MLA_FAULT_PLAN ? 1 : 0;
    }
  }
  EXPECT_GT(right, 0);
  // Two workers have one boundary between them, which cannot be out of order.
  EXPECT_TRUE(flagged > 0 || compute_units() <= 2);
  EXPECT_EQ(right + flagged, 24);
}

TEST_P(EdgeTest, MoreRequestsAndQueriesThanAGridHasAlongOneAxis) {
  if (is_simulated() && !flags().slow) GTEST_SKIP() << "takes minutes to simulate; pass --slow";
  const bool is_slow = is_simulated() || GetParam().backend == MLA_BACKEND_CPU;
  const int width = is_slow ? 8 : 512;
  for (Shape shape :
       {Shape{.kv_lens = mixed_lengths(65536, 0, 2), .heads = 1, .page_size = 2},
        Shape{.kv_lens = {40}, .q_len = 65536, .heads = 1},
        Shape{.kv_lens = {70}, .q_len = 4096, .heads = 128},
        Shape{.kv_lens = {40}, .q_len = 65536, .heads = 1, .prefill = true, .topk = 3}}) {
    shape.d_qk = shape.d_v = width;
    if (!reads_caches() && shape.topk > 0) continue;
    RandomCase host(reads_caches() ? fitted(shape) : expanded(shape));
    run(host);
    expect_accurate(host, 512);
  }
  EXPECT_EQ(client().take_faults(), 0);
}

TEST_P(EdgeTest, AnyHeadCount) {
  for (const int heads : {1, 3, 4, 8, 20, 33, 64, 96, 126, 128}) {
    SCOPED_TRACE(heads);
    check_forms({{.kv_lens = {150, 13}, .heads = heads}}, 24);
    if (reads_caches()) check({.kv_lens = {150}, .q_len = 2, .heads = heads, .topk = 90}, 48);
  }
}

TEST_P(EdgeTest, AnyPageSizeGivesTheSameBits) {
  if (!reads_caches()) GTEST_SKIP() << "it reads no pages";
  Shape shape{.kv_lens = {333, 13, 64}};
  RandomCase standard(fitted(shape));
  check(standard);
  for (const int page_size : {1, 2, 4, 7, 8, 16, 48, 100, 256}) {
    SCOPED_TRACE(page_size);
    shape.page_size = page_size;
    RandomCase host(fitted(shape));
    check(host);
    EXPECT_TRUE(host.bytes(Array::kOut) == standard.bytes(Array::kOut));
  }
}

TEST_P(EdgeTest, KeysDealtAlternatelyToTwoRanks) {
  Shape shape{.kv_lens = {6}, .q_len = 4, .heads = 1, .causal = true, .ranks = 2};
  expect_seen_keys(shape, {2, 2, 3, 3});
  shape.rank = 1;
  expect_seen_keys(shape, {1, 2, 2, 3});
}

TEST_P(EdgeTest, ListsWithHolesAndOfNothingElse) {
  for (RandomCase& host : every_form({.kv_lens = {80}, .q_len = 3, .heads = 4, .topk = 67})) {
    for (const int token : {0, 1}) std::ranges::fill(host.list(0, token), -1);
    host.list(0, 0)[0] = host.slot_of(0, 5);
    host.list(0, 0)[2] = host.slot_of(0, 9);
    check(host);
  }
}

TEST_P(EdgeTest, EachCacheIsReadByItsOwnEncoding) {
  std::vector<Shape> shapes;
  for (const mla_format format : {MLA_FORMAT_E4M3, MLA_FORMAT_FP8_584}) {
    for (const mla_encoding first : {MLA_ENCODING_OCP, MLA_ENCODING_FNUZ}) {
      shapes.push_back({.kv_lens = {100},
                        .heads = 4,
                        .d_qk = 512,
                        .format = format,
                        .encoding = first,
                        .topk = 40,
                        .second = {format, 1 - first, 16, 30}});
    }
  }
  check_accepted(shapes);
}

TEST_P(EdgeTest, ACacheScaleAppliesOnceToScoresAndOnceToTheOutput) {
  for (const mla_format format : {MLA_FORMAT_E4M3, MLA_FORMAT_E5M2}) {
    RandomCase host({.kv_lens = {150, 1}, .heads = 4, .format = format});
    host.view<float>(Array::kCacheScale)[0] = 0.5F;
    host.args.softmax_scale *= harness::Draw::kScale / 0.5F;
    check(host);
  }
}

// That layout has pages twice their size apart, and a table with spare columns.
TEST_P(EdgeTest, InterleavedLayersAndASlicedPageTable) {
  check_every_form({.kv_lens = {150, 20}, .heads = 4, .page_size = 16, .layout = Layout::kPadded});
}

TEST_P(EdgeTest, HeadMajorQueriesWithASlicedRopePart) {
  constexpr int kTokens = 6;
  constexpr int kHeads = 5;
  constexpr int kWide = 192;
  for (RandomCase& packed :
       forms({.kv_lens = {90, 20}, .q_lens = {2, kTokens - 3}, .heads = kHeads, .split_q = true})) {
    check(packed);
    RandomCase host = packed;
    const std::span latent = packed.view<uint16_t>(Array::kQ);
    const std::span rope = packed.view<uint16_t>(Array::kQRope);
    const int64_t width = std::ssize(latent) / (kTokens * kHeads);
    const int64_t rope_width = std::ssize(rope) / (kTokens * kHeads);
    const std::span wide = host.allocate<uint16_t>(Array::kQRope, kTokens * kHeads * kWide);
    for (int row = 0; row < kTokens * kHeads; ++row) {
      std::ranges::copy(
          latent.subspan(row * width, width),
          &host.view<uint16_t>(Array::kQ)[(row % kHeads * kTokens + row / kHeads) * width]);
      std::ranges::copy(rope.subspan(row * rope_width, rope_width),
                        &wide[(row + 1) * kWide - rope_width]);
    }
    DeviceCase device(client(), host, kernel());
    device.args.q_strides = {0, width, kTokens * width};
    device.args.q_rope = static_cast<const uint16_t*>(device.args.q_rope) + kWide - rope_width;
    device.args.q_rope_strides = {0, kHeads * kWide, kWide};
    device.poison_results();
    device.plan();
    device.attend();
    EXPECT_TRUE(device.buffer(Array::kOut).holds(packed.bytes(Array::kOut)));
  }
}

TEST_P(EdgeTest, RaggedQueriesInOneCall) {
  for (const bool causal : {false, true}) {
    check_every_form(
        {.kv_lens = {100, 130, 50, 2}, .q_lens = {1, 4, 0, 2}, .heads = 4, .causal = causal});
  }
}

TEST_P(EdgeTest, LogitsThatAreHugeOrRiseSteadily) {
  constexpr int kLength = 400;
  constexpr double kQuery = 64;
  const Shape shape{.kv_lens = {kLength}};
  // In each of these, a key's last column is bf16.
  RandomCase host(reads_caches() ? fitted(shape, MLA_FORMAT_FP8_656) : expanded(shape));
  host.args.softmax_scale = 1.0F / 16;
  for (int head = 0; head < host.args.heads; ++head)
    host.query_row(0, 0, head).back() = reference::bits_of(MLA_FORMAT_BF16, kQuery);
  for (const auto& [level, slope] : {std::pair{1e4, 0.0}, {-1e4, 0.0}, {0.0, 0.5}, {0.0, -0.5}}) {
    for (int position = 0; position < kLength; ++position) {
      uint16_t& last =
          reads_caches() ? host.key(0, position).back()
                         : host.view<uint16_t>(Array::kCache)[(position + 1) * host.keys.d_qk - 1];
      last = reference::bits_of(MLA_FORMAT_BF16,
                                (level + slope * position) / kQuery / host.args.softmax_scale);
    }
    check(host);
  }
}

}  // namespace
}  // namespace mla::test
