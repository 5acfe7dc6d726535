// Masks, biases, partitions and block lists, over caches and over keys in none.
#include <cfloat>
#include <cmath>

#include "tests/values.hpp"

namespace mla::test {
namespace {

TEST_P(AnyKernelTest, MasksShowTheKeysThatTheyShould) {
  const Shape base{.kv_lens = {6}, .q_len = 4, .heads = 1};
  const auto expect = [&](const auto& change, const std::vector<int>& counts) {
    Shape shape = base;
    change(shape);
    expect_seen_keys(shape, counts);
  };
  const auto window = [](mla_mask mask, int left, int right) {
    return [=](Shape& s) {
      std::tie(s.mask, s.window_left, s.window_right) = std::tuple(mask, left, right);
    };
  };
  expect(window(MLA_MASK_CAUSAL, 0, 0), {3, 4, 5, 6});
  expect(window(MLA_MASK_CAUSAL_TOP_LEFT, 0, 0), {1, 2, 3, 4});
  expect(window(MLA_MASK_WINDOW, 0, 0), {1, 1, 1, 1});
  expect(window(MLA_MASK_WINDOW, 3, 1), {4, 5, 5, 4});
  expect(window(MLA_MASK_WINDOW, 1, -1), {5, 4, 3, 2});
  expect(window(MLA_MASK_WINDOW, INT_MAX, INT_MAX), {6, 6, 6, 6});
  expect(window(MLA_MASK_WINDOW_TOP_LEFT, 1, 2), {3, 4, 4, 4});
}

TEST_P(AnyKernelTest, TopLeftAndWindows) {
  std::vector<Shape> shapes;
  for (const auto& [mask, left, right] : {std::tuple{MLA_MASK_CAUSAL_TOP_LEFT, 0, 0},
                                          {MLA_MASK_WINDOW, 70, 0},
                                          {MLA_MASK_WINDOW, 5, 9},
                                          {MLA_MASK_WINDOW, 200, -1},
                                          {MLA_MASK_WINDOW_TOP_LEFT, 20, 130}}) {
    shapes.push_back({.kv_lens = {400, 30, 0, 129},
                      .q_lens = {135, 50, 1, 1},
                      .heads = 1,
                      .mask = mask,
                      .window_left = left,
                      .window_right = right});
  }
  check_forms(shapes);
}

TEST_P(AnyKernelTest, WideWindowIsDivided) {
  const int length = compute_units() * 150;
  check_forms({{.kv_lens = {length, 100},
                .q_len = 3,
                .heads = 4,
                .mask = MLA_MASK_WINDOW,
                .window_left = length / 2}});
}

TEST_P(KernelTest, PagesBehindAWindowMayBeGone) {
  RandomCase host(fitted({.kv_lens = {500},
                          .q_len = 2,
                          .heads = 4,
                          .page_size = 16,
                          .mask = MLA_MASK_WINDOW,
                          .window_left = 100}));
  constexpr int kFirstSeen = 500 - 2 - 100;
  for (int position = 0; position < kFirstSeen; ++position)
    std::ranges::fill(host.key<std::byte>(0, position), harness::kPoison);
  for (int page = 0; page < kFirstSeen / 16; ++page) host.page_entry(0, page) = -1;
  check(host);
}

TEST_P(AnyKernelTest, KeysAtGivenStarts) {
  check_forms({{.kv_lens = {200, 0, 64}, .q_len = 3, .heads = 4, .causal = true, .lead = 75},
               {.kv_lens = {200, 90},
                .q_len = 3,
                .heads = 4,
                .page_size = 3,
                .csr = true,
                .mask = MLA_MASK_WINDOW_TOP_LEFT,
                .window_left = 1,
                .window_right = 70}});
}

TEST_P(KernelTest, ListedPositionsFollowStartsWindowsAndPartitions) {
  check({.kv_lens = {300, 90},
         .q_len = 3,
         .heads = 4,
         .topk = 70,
         .positions = true,
         .holes = 0.1,
         .lead = 9,
         .mask = MLA_MASK_WINDOW,
         .window_left = 150,
         .ranks = 2,
         .rank = 1,
         .run = 4});
}

TEST_P(AnyKernelTest, TreeMasks) {
  check_forms({{.kv_lens = {200, 64, 5}, .q_len = 7, .heads = 4, .tree = true},
               {.kv_lens = {130, 64, 70, 9},
                .q_lens = {64, 64, 1, 33},
                .heads = 2,
                .causal = true,
                .tree = true},
               {.kv_lens = {300, 40},
                .q_len = 40,
                .heads = 1,
                .causal = true,
                .tree = true,
                .ranks = 3,
                .rank = 1,
                .run = 2}});
}

TEST_P(KernelTest, TreeMaskBitsAreDraftTokens) {
  RandomCase host(fitted({.kv_lens = {100}, .q_len = 4, .heads = 1, .tree = true}));
  std::ranges::fill(host.bytes(Array::kQ), std::byte{0});
  host.assign<uint64_t>(Array::kTreeMask, {0b0001, 0b0011, 0b0101, 0b1101});
  check(host);
  EXPECT_EQ(seen_keys(host), (std::vector{97, 98, 98, 99}));

  RandomCase longer(fitted({.kv_lens = {100, 20}, .q_lens = {65, 3}, .heads = 1, .tree = true}));
  check(longer, MLA_FAULT_EXTENT);
}

TEST_P(AnyKernelTest, Partitions) {
  std::vector<Shape> shapes;
  for (const auto& [ranks, rank, run] : {std::tuple{2, 1, 1}, {4, 3, 16}, {3, 0, 100}}) {
    shapes.push_back({.kv_lens = {700, 3, 150},
                      .q_lens = {140, 3, 1},
                      .heads = 1,
                      .causal = true,
                      .ranks = ranks,
                      .rank = rank,
                      .run = run});
  }
  shapes.push_back({.kv_lens = {700},
                    .q_len = 9,
                    .heads = 2,
                    .mask = MLA_MASK_WINDOW,
                    .window_left = 300,
                    .ranks = 2,
                    .run = 5});
  check_forms(shapes);
}

TEST_P(AnyKernelTest, Biases) {
  check_forms({{.kv_lens = {100, 7},
                .q_len = 5,
                .heads = 4,
                .kv_heads = 2,
                .max_logits = true,
                .bias = {MLA_FORMAT_FP32}},
               {.kv_lens = {100, 40},
                .q_lens = {19, 2},
                .heads = 2,
                .causal = true,
                .layout = Layout::kHeadMajor,
                .lead = 3,
                .bias = {.format = MLA_FORMAT_BF16, .by_request = false}},
               {.kv_lens = {70, 40},
                .q_len = 3,
                .heads = 2,
                .layout = Layout::kMisaligned,
                .bias = {.format = MLA_FORMAT_FP16, .by_query = false, .by_head = false}}});
}

// Whole, aligned tiles of a bias have paths of their own.
TEST_P(AnyKernelTest, BiasOfWholeTilesInEveryFormat) {
  std::vector<Shape> shapes;
  for (const mla_format format : {MLA_FORMAT_FP32, MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    for (const int queries : {3, is_simulated() ? 20 : 300}) {
      shapes.push_back(expanded({.kv_lens = {is_simulated() ? 130 : 4000, 320},
                                 .q_len = queries,
                                 .heads = 2,
                                 .causal = format == MLA_FORMAT_BF16,
                                 .bias = {.format = format, .multiple = 8}}));
    }
    // A prefill with a wide V has tiles of half as many keys.
    if (!is_simulated()) {
      Shape wide = shapes.back();
      wide.d_qk = wide.d_v = format == MLA_FORMAT_FP16 ? 192 : 256;
      shapes.push_back(wide);
      wide.bias = {.format = format, .by_head = false, .values = harness::BiasValues::kBand};
      wide.format = MLA_FORMAT_FP16;
      shapes.push_back(wide);
    }
    // A block of a decode holds several tokens, or only some of one token's heads.
    for (const int heads : {6, is_simulated() ? 17 : 100}) {
      shapes.push_back({.kv_lens = {is_simulated() ? 70 : 2000, 130},
                        .q_len = 3,
                        .heads = heads,
                        .causal = format == MLA_FORMAT_BF16,
                        .bias = {.format = format}});
    }
  }
  check_accepted(shapes, 60);
}

// transformers passes a padded batch's mask as a bias, at any model's widths.
TEST_P(KernelTest, BiasAtOtherWidths) {
  std::vector<Shape> shapes;
  const int keys = is_simulated() ? 40 : 700;
  for (int index = 0; const auto& [d_qk, d_v] : {std::pair{288, 256}, {160, 128}, {448, 384}}) {
    Shape shape{.kv_lens = {keys, 9},
                .q_len = 2,
                .heads = is_simulated() ? 2 : 40,
                .d_qk = d_qk,
                .d_v = d_v,
                .format = index++ == 1 ? MLA_FORMAT_FP16 : MLA_FORMAT_BF16,
                .bias = {.format = MLA_FORMAT_FP16,
                         .by_head = false,
                         .values = harness::BiasValues::kBand,
                         .multiple = 64}};
    shapes.push_back(shape);
    shape.bias = {MLA_FORMAT_FP32};
    shape.page_size = 7;
    shapes.push_back(shape);
  }
  check_accepted(shapes);
}

TEST_P(AnyKernelTest, BiasAtItsLimits) {
  for (RandomCase& host : forms({.kv_lens = {200}, .heads = 3, .bias = {MLA_FORMAT_FP32}})) {
    const std::span bias = host.view<float>(Array::kBias);
    std::ranges::fill(bias.subspan(0, 150), -FLT_MAX);
    std::ranges::fill(bias.subspan(200, 150), -1e30F);
    std::ranges::fill(bias.subspan(400), -INFINITY);
    check(host);
    host.bias.kv_len = 199;
    host.bias.strides.head = 200;
    check(host, MLA_FAULT_EXTENT);
  }
}

// Calls with an fp16 mask that is shared by the heads, for each form of the portable kernel.
std::vector<Shape> masked_shapes(int keys) {
  const harness::BiasShape mask{.format = MLA_FORMAT_FP16, .by_head = false, .multiple = 8};
  const Shape latent{.kv_lens = {keys}, .q_len = 2, .heads = 8, .bias = mask};
  std::vector<Shape> shapes(4, latent);
  shapes[1].heads = 20;
  shapes[2].d_qk = shapes[2].d_v = 64;
  shapes[3] = expanded({.kv_lens = {keys}, .q_len = 140, .heads = 1, .bias = mask});
  return shapes;
}

void set_mask(RandomCase& host, const std::function<double(int token, int key)>& value) {
  for (int index = 0; uint16_t& bits : host.view<uint16_t>(Array::kBias)) {
    const auto [token, key] = std::div(index++, host.bias.kv_len);
    bits = reference::bits_of(MLA_FORMAT_FP16, value(token, key));
  }
}

// A request's queries see a band of its keys, and the last ones see none. So a prefill has tiles
// that are hidden, clear and mixed, also where a window starts them between the bias's own tiles.
TEST_P(AnyKernelTest, AMaskOfWholeTilesInPrefill) {
  const int keys = is_simulated() ? 300 : 5000;
  const int queries = is_simulated() ? 130 : 390;
  for (const mla_mask mask : {MLA_MASK_NONE, MLA_MASK_WINDOW}) {
    RandomCase host(
        expanded({.kv_lens = {keys, keys - 50},
                  .q_len = queries,
                  .heads = 2,
                  .mask = mask,
                  .window_left = mask == MLA_MASK_WINDOW ? keys - 200 : 0,
                  .bias = {.format = MLA_FORMAT_FP16, .by_head = false, .multiple = 8}}));
    if (!accepts(host)) return;
    set_mask(host, [&](int row, int key) {
      const int token = row % queries;
      const bool is_seen =
          token < queries / 128 * 128 && key >= keys / 3 && key < keys - 130 * (row / queries);
      return !is_seen ? -INFINITY : key == keys / 2 && token == 7 ? 3.0 : 0.0;
    });
    check(host, 0, 60);
  }
}

// The tiles of 64 keys are in turn hidden, clear, hidden from all but one key of one token, clear
// but for one, and biased. Keys in a hidden tile are never multiplied, so they may hold anything.
TEST_P(AnyKernelTest, AMaskOfHiddenClearAndMixedTiles) {
  const int keys = is_simulated() ? 360 : 9000;
  for (Shape shape : masked_shapes(keys)) {
    for (const bool is_causal : {false, true}) {
      shape.causal = is_causal;
      RandomCase host(shape);
      if (!accepts(host)) return;
      set_mask(host, [&](int token, int key) -> double {
        const int tile = key / 64;
        const bool is_odd_one = token == tile % shape.q_len && key % 64 == tile * 9 % 64;
        const std::array<double, 5> values{-INFINITY, 0, is_odd_one ? 6 : -INFINITY,
                                           is_odd_one ? 6.0 : 0, key % 7 - token % 3 * 0.5};
        return values[tile % values.size()];
      });
      edit_keys(host, 0, [](std::span<double> key, int position) {
        if (position / 64 % 5 == 0) std::ranges::fill(key, NAN);
      });
      check(host, 0, 40);
    }
  }
}

TEST_P(AnyKernelTest, AMaskThatHidesEverythingOrEndsEarly) {
  for (const Shape& shape : masked_shapes(136)) {
    RandomCase host(shape);
    if (!accepts(host)) return;
    set_mask(host, [](int /*token*/, int /*key*/) { return -INFINITY; });
    check(host);
    host.bias.strides.token = host.bias.kv_len;
    host.bias.kv_len = 125;
    check(host, MLA_FAULT_EXTENT);
  }
}

TEST_P(AnyKernelTest, BlockLists) {
  std::vector<Shape> shapes;
  for (const auto& [d_qk, d_v] : {std::pair{128, 128}, {64, 64}, {192, 128}}) {
    shapes.push_back(expanded({.kv_lens = {600, 100},
                               .q_lens = {130, 10},
                               .heads = 2,
                               .kv_heads = d_qk == 64 ? 1 : 2,
                               .layout = d_qk == 128 ? Layout::kPadded : Layout::kPacked,
                               .holes = 0.1,
                               .list_lengths = true,
                               .block_list = 7,
                               .block_sizes = true}));
    std::tie(shapes.back().d_qk, shapes.back().d_v) = std::pair(d_qk, d_v);
  }
  check_accepted(shapes);
}

TEST_P(AnyKernelTest, BlockListsWithMasks) {
  check_forms({{.kv_lens = {330, 70},
                .q_len = 70,
                .heads = 2,
                .page_size = 24,
                .causal = true,
                .lead = 5,
                .block_list = 4},
               {.kv_lens = {330},
                .q_len = 70,
                .heads = 1,
                .mask = MLA_MASK_WINDOW,
                .window_left = 100,
                .block_list = 5,
                .block_sizes = true}});
}

TEST_P(AnyKernelTest, LongBlockListsAndManyOfThem) {
  const int blocks = is_simulated() ? 3 : compute_units();
  check_accepted(
      {expanded({.kv_lens = {80 * 64}, .q_len = 9, .heads = 1, .holes = 0.1, .block_list = 75}),
       expanded({.kv_lens = {1000},
                 .q_len = 64 * blocks,
                 .heads = 5,
                 .list_lengths = true,
                 .block_list = 5})},
      300);
}

TEST_P(AnyKernelTest, BlockListFaults) {
  const Shape shape = expanded({.kv_lens = {200},
                                .q_lens = {70},
                                .heads = 1,
                                .list_lengths = true,
                                .block_list = 3,
                                .block_sizes = true});
  RandomCase counts(shape);
  counts.assign<int32_t>(Array::kBlockCounts, {4, -1});
  check(counts, MLA_FAULT_KV_LENGTH);
  RandomCase lists(shape);
  lists.blocks.q_blocks = 1;
  check(lists, MLA_FAULT_EXTENT);
}

}  // namespace
}  // namespace mla::test
