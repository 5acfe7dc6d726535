// Sparse decode and prefill.
#include <algorithm>

#include "tests/tester.hpp"

namespace mla::test {
namespace {

TEST_P(KernelTest, SparseAnyTopk) {
  for (const int topk : {1, 63, 64, 65, 200})
    check({.kv_lens = {300, 70, 0}, .q_len = 2, .topk = topk});
}

TEST_P(KernelTest, SparseTopkOfZeroReadsNoCache) {
  RandomCase host(fitted({.kv_lens = {9, 9}, .heads = 4, .topk = 1, .holes = 1}));
  DeviceCase device(client(), host, kernel());
  device.selection = MLA_SELECTION_INIT;
  device.cache.data = nullptr;
  device.cache.num_pages = 0;
  device.poison_results();
  device.plan();
  device.attend();
  check_results(device, host);
}

TEST_P(KernelTest, SparseKvHeadsAndVeryManyHeads) {
  check({.kv_lens = {150, 40}, .q_len = 3, .heads = 12, .kv_heads = 3, .topk = 70});
  check({.kv_lens = {90}, .q_len = 2, .heads = 600, .topk = 70}, 64);
}

TEST_P(KernelTest, SparseHolesAnywhere) {
  for (const bool positions : {false, true}) {
    for (const double holes : {0.3, 0.97, 1.0})
      check({.kv_lens = {300, 200},
             .q_len = 2,
             .heads = 8,
             .page_size = 48,
             .topk = 190,
             .positions = positions,
             .holes = holes});
  }
}

TEST_P(KernelTest, SparseRepeatedIndicesCountAgain) {
  RandomCase host(fitted({.kv_lens = {100}, .topk = 4}));
  const std::span list = host.list(0, 0);
  list[1] = -1;
  list[2] = list[0];
  check(host);
}

TEST_P(KernelTest, SparseListLengths) {
  for (const bool prefill : {false, true}) {
    check({.kv_lens = {300, 200, 250},
           .q_len = 3,
           .heads = 4,
           .prefill = prefill,
           .topk = 200,
           .list_lengths = true});
    check({.kv_lens = {300, 200, 250},
           .q_lens = {4, 0, 3},
           .heads = 4,
           .prefill = prefill,
           .topk = 200,
           .list_lengths = true});
  }
}

// A prefill case has a length for each token, and is here run as a decode call.
TEST_P(KernelTest, SparseDecodeTakesALengthForEachToken) {
  for (Shape shape : {Shape{.kv_lens = {300, 200, 250}, .q_len = 3},
                      Shape{.kv_lens = {300, 200, 250}, .q_lens = {4, 0, 3}}}) {
    shape.heads = 4;
    shape.prefill = shape.list_lengths = true;
    shape.topk = 200;
    RandomCase host(fitted(shape));
    if (!accepts(host)) return;
    const DeviceCase device(client(), host, kernel());
    mla_attention_args args = device.args;
    mla_selection selection = *args.selection;
    selection.token_lengths = std::exchange(selection.lengths, nullptr);
    args.selection = &selection;
    args.plan = nullptr;
    device.poison_results();
    ASSERT_EQ(mla_decode(client().context(), &args, client().stream()), MLA_OK) << mla_last_error();
    check_results(device, host);
  }
}

TEST_P(KernelTest, SixteenBitCacheIgnoresAScale) {
  RandomCase host({.kv_lens = {70}, .heads = 4});
  if (!accepts(host)) return;
  host.assign(Array::kCacheScale, std::vector{3.0F});
  check(host);
}

TEST_P(KernelTest, SparseListLengthsOutOfRange) {
  for (const int length : {-1, 71, INT_MAX}) {
    RandomCase host(fitted({.kv_lens = {100, 100}, .heads = 4, .topk = 70, .list_lengths = true}));
    host.view<int32_t>(Array::kListLengths)[0] = length;
    check(host, MLA_FAULT_KV_LENGTH);
  }
}

TEST_P(KernelTest, SparseSlotsNeedNoPageTable) {
  RandomCase host(fitted({.kv_lens = {100, 80}, .page_size = 1, .topk = 70}));
  host.bytes(Array::kKvLens).clear();
  host.bytes(Array::kPageTable).clear();
  host.args.page_table_len = 0;
  check(host);
}

TEST_P(KernelTest, SparsePositions) {
  check({.kv_lens = {300, 9},
         .q_len = 3,
         .page_size = 16,
         .csr = true,
         .topk = 100,
         .positions = true});
  check({.kv_lens = {70, 3},
         .q_lens = {20, 5},
         .heads = 2,
         .causal = true,
         .topk = 64,
         .positions = true});

  RandomCase host(fitted({.kv_lens = {200, 100}, .heads = 4, .topk = 150, .positions = true}));
  host.page_entry(0, 1) = 99;
  check(host, MLA_FAULT_PAGE_ID);
}

TEST_P(KernelTest, SparseStrides) {
  for (const Layout layout : {Layout::kPadded, Layout::kHeadMajor}) {
    check({.kv_lens = {100, 80},
           .q_len = 2,
           .heads = 6,
           .kv_heads = 2,
           .split_q = true,
           .split_cache = true,
           .layout = layout,
           .topk = 70,
           .max_logits = true});
  }
}

TEST_P(KernelTest, Sinks) {
  // Whole work items, and one that is split and combined.
  for (const std::vector<int>& lengths :
       {std::vector(compute_units() * 2, 9), std::vector{700, 0}}) {
    for (const int topk : {0, 500}) {
      RandomCase host(fitted({.kv_lens = lengths,
                              .heads = 6,
                              .topk = std::min(topk, lengths[0]),
                              .sinks = true,
                              .max_logits = true}));
      host.view<float>(Array::kSinks)[1] = INFINITY;
      host.view<float>(Array::kSinks)[4] = -INFINITY;
      check(host);
    }
  }
}

TEST_P(KernelTest, SecondCache) {
  const auto with = [](Storage first, Storage second, int heads) {
    return Shape{.kv_lens = {200, 90},
                 .q_len = 2,
                 .heads = heads,
                 .d_qk = first.format == MLA_FORMAT_FP8_656 ? 576 : 512,
                 .format = first.format,
                 .encoding = first.encoding,
                 .topk = 100,
                 .holes = 0.1,
                 .list_lengths = heads != 64,
                 .sinks = true,
                 .second = {second.format, second.encoding, 2, 70, heads == 24}};
  };
  check_accepted({with({MLA_FORMAT_BF16}, {MLA_FORMAT_BF16}, 24),
                  with({MLA_FORMAT_FP8_584}, {MLA_FORMAT_FP8_584}, 4),
                  with({MLA_FORMAT_FP8_528}, {MLA_FORMAT_FP4_288}, 64),
                  with({MLA_FORMAT_FP4_288}, {MLA_FORMAT_FP8_584}, 24),
                  with({MLA_FORMAT_FP8_656}, {MLA_FORMAT_FP8_656}, 4),
                  with({MLA_FORMAT_FP8_528_SPLIT}, {MLA_FORMAT_FP4_288_SPLIT}, 64),
                  with({MLA_FORMAT_FP8_528}, {MLA_FORMAT_FP4_288_SPLIT}, 4),
                  with({MLA_FORMAT_FP8_528_F32}, {MLA_FORMAT_FP8_528_F32}, 24),
                  with({MLA_FORMAT_FP8_528_F32}, {MLA_FORMAT_FP8_528}, 4),
                  with({MLA_FORMAT_BF16}, {MLA_FORMAT_FP8_584}, 64),
                  with({MLA_FORMAT_FP8_528}, {MLA_FORMAT_BF16}, 24),
                  with({MLA_FORMAT_BF16}, {MLA_FORMAT_FP8_528_SPLIT}, 4),
                  with({MLA_FORMAT_BF16}, {MLA_FORMAT_E5M2}, 4),
                  with({MLA_FORMAT_E4M3}, {MLA_FORMAT_FP16}, 4)});
  if (is_simulated() || GetParam().backend == MLA_BACKEND_CPU) return;
  // A long call has blocks of 64 rows, whose kernel depends on both formats.
  for (const mla_format second : {MLA_FORMAT_FP8_584, MLA_FORMAT_FP8_528}) {
    Shape shape = with({MLA_FORMAT_FP8_584}, {second}, 64);
    shape.q_len = 2 * compute_units();
    check_accepted({shape}, 200);
  }
}

// A window of 40 keys over the first cache.
Shape windowed(mla_format format, harness::SecondShape second) {
  return {.kv_lens = {200, 3, 90},
          .q_len = 3,
          .heads = 4,
          .d_qk = 512,
          .page_size = 16,
          .format = format,
          .sinks = true,
          .second = second,
          .mask = MLA_MASK_WINDOW,
          .window_left = 39};
}

TEST_P(KernelTest, AWindowAndASecondCache) {
  std::vector<Shape> shapes;
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP8_584}) {
    shapes.push_back(windowed(format, {.format = format, .topk = 70}));
    shapes.push_back(windowed(format, {.format = format, .page_size = 2, .ratio = 4}));
    Shape& prompt = shapes.emplace_back(windowed(format, {.format = format, .ratio = 3}));
    prompt.q_lens = {9, 0, 20};
    prompt.prefill = prompt.csr = prompt.invariant = true;
    prompt.lead = 21;
  }
  check_accepted(shapes);
}

// The query at position p sees min(p + 1, 40) keys of the window, and (p + 1) / 4 of the second
// cache.
TEST_P(KernelTest, TheKeysThatAWindowAndARatioShow) {
  Shape shape = fitted(windowed(MLA_FORMAT_BF16, {}), MLA_FORMAT_FP8_584);
  shape.heads = 1;
  for (const int ratio : {4, 0}) {
    shape.second = {.format = shape.format, .ratio = ratio};
    RandomCase host(shape);
    std::ranges::fill(host.bytes(Array::kQ), std::byte{0});
    run(host);
    EXPECT_EQ(seen_keys(host), ratio == 4 ? (std::vector{89, 89, 90, 1, 2, 3, 62, 62, 62})
                                          : (std::vector{240, 240, 240, 4, 5, 6, 130, 130, 130}));
  }
}

TEST_P(KernelTest, EitherListMayBeEmpty) {
  Shape shape = fitted({.kv_lens = {200, 200, 200}, .heads = 4, .topk = 130, .list_lengths = true},
                       MLA_FORMAT_FP8_656);
  shape.second = {.format = shape.format, .topk = 130};
  RandomCase host(shape);
  std::ranges::copy(std::array{0, 128, 0}, host.view<int32_t>(Array::kListLengths).begin());
  std::ranges::copy(std::array{130, 0, 0}, host.view<int32_t>(Array::kSecondListLengths).begin());
  check(host);
}

// Enough work that no kernel treats it as a small call.
TEST_P(KernelTest, SparseFullBlocksInEveryBlockFormat) {
  if (is_simulated() || GetParam().backend == MLA_BACKEND_CPU)
    GTEST_SKIP() << "for the block shapes of real GPUs";
  const auto with = [&](mla_format first, mla_format second) {
    return Shape{.kv_lens = {500, 400},
                 .q_len = compute_units() / 2 + 3,
                 .heads = 70,
                 .format = first,
                 .topk = 200,
                 .holes = 0.02,
                 .sinks = true,
                 .second = {.format = second, .page_size = 2, .topk = 130}};
  };
  check_accepted(
      {with(MLA_FORMAT_FP8_656, MLA_FORMAT_FP8_656), with(MLA_FORMAT_FP8_584, MLA_FORMAT_FP8_528),
       with(MLA_FORMAT_FP8_528, MLA_FORMAT_FP4_288), with(MLA_FORMAT_FP8_584, MLA_FORMAT_BF16),
       with(MLA_FORMAT_FP8_528_SPLIT, MLA_FORMAT_FP4_288_SPLIT),
       with(MLA_FORMAT_FP8_528_F32, MLA_FORMAT_FP8_528_F32)},
      256);
}

TEST_P(KernelTest, SparseOneQueryOverTheWholeChip) {
  const int topk = compute_units() * 70;
  Shape shape = fitted({.kv_lens = {topk}, .heads = 20, .topk = topk, .max_logits = true},
                       MLA_FORMAT_FP8_656);
  shape.second = {.format = shape.format, .topk = topk / 3};
  check(shape);
}

// More queries than workers, so that they are dealt out, and each worker takes several.
TEST_P(KernelTest, SparsePrefill) {
  const int tokens = compute_units() * 3 + 2;
  for (const int d_qk : {576, 512}) {
    check({.kv_lens = {400, 200},
           .q_lens = {tokens, 3},
           .heads = d_qk == 576 ? 5 : 70,
           .d_qk = d_qk,
           .page_size = 1,
           .prefill = true,
           .topk = 150,
           .holes = 0.05,
           .list_lengths = true,
           .sinks = true,
           .max_logits = true},
          1500);
  }
}

TEST_P(KernelTest, PrefillWithNoSelectionIsDense) {
  check({.kv_lens = {130, 20},
         .q_lens = {40, 20},
         .heads = 4,
         .causal = true,
         .prefill = true,
         .max_logits = true});
}

TEST_P(KernelTest, ASparsePlanServesOtherLists) {
  RandomCase host(fitted({.kv_lens = {900, 900}, .heads = 4, .topk = 800, .list_lengths = true}));
  const DeviceCase device(client(), host, kernel());
  device.plan();
  for (const std::array<int, 2> lengths : {std::array{800, 1}, std::array{0, 800}}) {
    std::ranges::copy(lengths, host.view<int32_t>(Array::kListLengths).begin());
    device.upload(host, Array::kListLengths);
    device.poison_results();
    device.attend();
    check_results(device, host);
  }
}

}  // namespace
}  // namespace mla::test
