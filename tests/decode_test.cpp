// Shapes, masks and values.
#include <cmath>

#include "tests/tester.hpp"

namespace mla::test {
namespace {

TEST_P(KernelTest, LengthsAroundTileEdges) {
  check({.kv_lens = {1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 200}});
}

TEST_P(AnyKernelTest, AnEmptyRowsLseCanBePositive) {
  const std::vector<int> lengths{0, 300, 1, 150, 140};
  for (const Shape& shape : {Shape{.kv_lens = lengths, .q_len = 2, .causal = true},
                             Shape{.kv_lens = lengths, .groups = {{3, 0}, {2, 128}}}}) {
    for (RandomCase& host : forms(shape)) {
      host.args.empty_lse = MLA_EMPTY_LSE_POSITIVE;
      run(host);
      const auto lse = host.view<float>(Array::kLse);
      EXPECT_EQ(std::ranges::count(lse, -INFINITY), 0);
      std::ranges::replace(lse, INFINITY, -INFINITY);
      EXPECT_GT(std::ranges::count(lse, -INFINITY), 0);
      expect_accurate(host);
    }
  }
}

TEST_P(KernelTest, Fp16) {
  check({.kv_lens = {1, 300, 65}, .format = MLA_FORMAT_FP16});
  check({.kv_lens = {130, 40}, .q_len = 2, .heads = 64, .format = MLA_FORMAT_FP16, .causal = true});
  check({.kv_lens = {130}, .d_qk = 512, .format = MLA_FORMAT_FP16});
}

TEST_P(KernelTest, KvHeads) {
  check({.kv_lens = {140, 9}, .heads = 32, .kv_heads = 2});
  check({.kv_lens = {70}, .heads = 5, .kv_heads = 5});
  check({.kv_lens = {200, 66}, .q_len = 3, .heads = 72, .kv_heads = 3, .causal = true});
}

TEST_P(KernelTest, Width512) {
  check({.kv_lens = {260, 1, 64}, .d_qk = 512});
  check({.kv_lens = {200}, .heads = 128, .d_qk = 512});
}

TEST_P(KernelTest, OtherWidths) {
  for (const auto& [d_qk, d_v] : {std::pair{320, 256},
                                  {288, 256},
                                  {576, 64},
                                  {64, 64},
                                  {8, 8},
                                  {100, 70},
                                  {575, 511},
                                  {1, 1}}) {
    SCOPED_TRACE(testing::Message() << d_qk << "/" << d_v);
    check({.kv_lens = {140, 5}, .heads = d_qk % 64 == 0 ? 16 : 40, .d_qk = d_qk, .d_v = d_v});
  }
}

// Each takes whole tiles, gathered ones, lists and a split-KV combine.
TEST_P(KernelTest, WidthsThatArePadded) {
  const int keys = is_simulated() ? 200 : 3000;
  std::vector<Shape> shapes;
  for (const auto& [d_qk, d_v] :
       {std::pair{320, 256}, {288, 256}, {160, 128}, {128, 128}, {448, 384}, {256, 104}}) {
    for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_E4M3}) {
      Shape shape{.kv_lens = {keys, 70},
                  .heads = d_qk % 64 == 0 ? 12 : 70,
                  .d_qk = d_qk,
                  .d_v = d_v,
                  .format = format};
      shapes.push_back(shape);
      shape.topk = keys / 2;
      shape.split_q = shape.split_cache = d_qk > d_v && d_qk - d_v <= 64;
      if (!is_simulated()) shapes.push_back(shape);
    }
  }
  check_accepted(shapes, 8);
}

// The first three have a tuned form on some GPUs. In the last three, a panel has few columns, or no
// value, or a separate RoPE part starts in the first.
TEST_P(KernelTest, WideKeys) {
  const int keys = is_simulated() ? 70 : 3000;
  const Shape wide{.kv_lens = {keys, 5}, .heads = 5, .d_qk = 1088, .d_v = 1024, .sinks = true};
  std::vector shapes(8, wide);
  shapes[0].heads = is_simulated() ? 17 : 70;
  shapes[1].d_qk = 1024;
  shapes[1].format = MLA_FORMAT_FP16;
  shapes[1].topk = keys / 2;
  shapes[2].invariant = shapes[2].split_q = shapes[2].split_cache = true;
  shapes[3].format = MLA_FORMAT_E4M3;
  shapes[3].groups = {{2, 4}};
  shapes[4].format = MLA_FORMAT_Q8_0;
  shapes[5].d_qk = shapes[5].d_v = 515;
  shapes[6].d_v = 100;
  shapes[7].d_qk = 701;
  shapes[7].d_v = 400;
  shapes[7].split_q = shapes[7].split_cache = true;
  check_accepted(shapes, 12);
}

// Among this many requests, some have values that nearly cancel, which magnifies any rounding.
TEST_P(KernelTest, NarrowRowsKeepExactWeights) {
  const Shape shape{
      .kv_lens = std::vector(200, 2), .heads = 1, .d_qk = 8, .d_v = 2, .page_size = 2};
  Shape quantized = shape;
  quantized.format = MLA_FORMAT_E4M3;
  check_accepted({shape, quantized});
}

TEST_P(KernelTest, SeveralQueries) {
  for (const bool causal : {false, true}) {
    check({.kv_lens = {131, 64, 4}, .q_len = 4, .causal = causal});
    check({.kv_lens = {129}, .q_len = 2, .heads = 128, .causal = causal});
  }
}

// A kernel may fetch its first keys before it knows all about them.
TEST_P(KernelTest, RequestsThatEndInTheirFirstTile) {
  const std::vector lengths{0, 2, 15, 16, 17, 18, 47, 48, 50, 63, 64, 65, 66};
  check({.kv_lens = lengths, .heads = 4, .page_size = 16});
  check({.kv_lens = lengths, .q_len = 3, .heads = 4, .page_size = 16, .causal = true});
  check({.kv_lens = {16, 17, 64, 65}, .q_len = 2, .heads = 64, .causal = true}, 8);
}

TEST_P(KernelTest, RaggedQueries) {
  // Some blocks of a worker, or of a multicast cluster, have no rows of a request.
  check({.kv_lens = {70, 140, 9, 66}, .q_lens = {1, 7, 0, 3}, .heads = 40, .causal = true});
  check({.kv_lens = {70, 5}, .q_lens = {0, 0}});
}

TEST_P(KernelTest, MoreRowsThanAGangHolds) {
  check({.kv_lens = {135}, .q_len = 70, .heads = 10, .causal = true});
  check({.kv_lens = {20, 100}, .q_lens = {3, 90}, .heads = 7, .causal = true});
}

TEST_P(KernelTest, WideGangs) {
  if (compute_units() < 64) GTEST_SKIP() << "for real GPUs";
  for (const int q_len : {7, 9})
    check({.kv_lens = {1500, 90}, .q_len = q_len, .heads = 96, .causal = true}, 40);
}

TEST_P(KernelTest, OneLongRequestOverTheWholeChip) {
  check({.kv_lens = {compute_units() * 64 * 7 + 5}}, 4);
  check({.kv_lens = {compute_units() * 64 + 5}, .heads = 128}, 32);
}

TEST_P(KernelTest, ManyRequestsForEachWorker) {
  check({.kv_lens = mixed_lengths(compute_units() * 8, 0, 150), .heads = 3});
  check({.kv_lens = mixed_lengths(compute_units() * 2, 0, 100), .heads = 128}, 8);
}

TEST_P(KernelTest, ManyTilesForEachWorker) {
  for (const int q_len : {1, 2}) {
    check({.kv_lens = mixed_lengths(std::max(compute_units() / 4, 1), 300, 900),
           .q_len = q_len,
           .heads = 96,
           .causal = true},
          16);
  }
}

TEST_P(KernelTest, FlatAndPeakedSoftmax) {
  for (const double deviation : {0.01, 1.0, 4.0})
    check({.kv_lens = {500, 33}, .logit_deviation = deviation});
}

TEST_P(KernelTest, NanInOneRequestStaysThere) {
  RandomCase host(fitted({.kv_lens = std::vector(compute_units() * 3, 70), .heads = 4}));
  host.key(1, 3)[0] = 0xffff;  // NaN as one value or as two
  run(host);
  const reference::Attention call = host.reference();
  for (int request = 0; request < host.args.batch; ++request) {
    const reference::Result result = call.stored({request, 0, 2});
    EXPECT_EQ(std::isnan(result.out[100]), request == 1) << request;
    EXPECT_EQ(std::isnan(result.lse), request == 1) << request;
  }
}

TEST_P(KernelTest, DefaultsAndNoLse) {
  RandomCase host(fitted({.kv_lens = {300, 10}}));
  host.args.softmax_scale = 0;
  host.args.q_len = 0;
  host.cache.kv_heads = 0;
  host.cache.d_rope = 0;
  host.bytes(Array::kLse).clear();
  check(host);
}

TEST_P(KernelTest, SameBitsEveryTime) {
  RandomCase host(fitted({.kv_lens = {700, 90}, .heads = 20}));
  check(host);
  HostCase again = host;
  check(again);
  EXPECT_TRUE(again.bytes(Array::kOut) == host.bytes(Array::kOut));
  EXPECT_TRUE(again.bytes(Array::kLse) == host.bytes(Array::kLse));
}

}  // namespace
}  // namespace mla::test
