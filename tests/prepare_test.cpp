// mla_prepare without a pool, on each back end.
#include <cmath>

#include "src/harness/replay.hpp"
#include "tests/prepare_tester.hpp"

namespace mla::test {
namespace {

using harness::Scales;

INSTANTIATE_TEST_SUITE_P(BackEnds, PrepareTest, testing::Bool(), back_end_name);

TEST_P(PrepareTest, NormsInEveryFormatAndLayout) {
  for (const Layout layout : kLayouts) {
    for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16, MLA_FORMAT_FP32}) {
      check({.q_lens = {3},
             .transforms =
                 {{.width = 1536, .format = format, .norm = MLA_NORM_RMS, .weight_format = format},
                  {.heads = 7,
                   .width = 8,
                   .format = format,
                   .norm = MLA_NORM_RMS,
                   .out_format = MLA_FORMAT_FP32},
                  {.heads = 2,
                   .width = 200,
                   .format = format,
                   .norm = MLA_NORM_LAYER,
                   .norm_width = 136,
                   .weight_format = MLA_FORMAT_FP32,
                   .out_format = MLA_FORMAT_FP16}},
             .layout = layout});
    }
  }
}

// E[x^2] - E[x]^2 would leave nothing of this variance in float32.
TEST_P(PrepareTest, ALayerNormSurvivesAHugeMean) {
  PrepareCase host(
      {.q_lens = {1},
       .transforms = {{.width = 128, .format = MLA_FORMAT_FP32, .norm = MLA_NORM_LAYER}}});
  for (int col = 0; float& value : host.view<float>(host.transforms[0].values))
    value = 65536.0F + (col++ % 2 == 0 ? 1 : -1);
  check(host);
  EXPECT_NEAR(host.view<float>(host.transforms[0].out)[0], 1, 1e-5);
}

TEST_P(PrepareTest, ARowOfZerosWithATinyEpsilonStaysZeros) {
  PrepareCase host({.q_lens = {1}, .transforms = {{.norm = MLA_NORM_RMS}}});
  host.transforms[0].epsilon = 1e-20F;
  std::ranges::fill(host.view<uint16_t>(host.transforms[0].values), 0);
  check(host);
  EXPECT_EQ(std::ranges::count(host.view<uint16_t>(host.transforms[0].out), 0), 512);
}

TEST_P(PrepareTest, EveryWayToTurn) {
  for (const auto& [d_rope, table] :
       {std::pair{64, MLA_FORMAT_FP32}, {16, MLA_FORMAT_BF16}, {128, MLA_FORMAT_FP16}}) {
    PrepareShape shape{.q_lens = {3, 2},
                       .first_positions = {0, 70},
                       .transforms = {},
                       .d_rope = d_rope,
                       .cos_sin_format = table,
                       .has_64_bit_indices = d_rope == 64};
    for (const mla_turn turn : {MLA_TURN_FIRST, MLA_TURN_LAST}) {
      for (const mla_rope_pairing pairing : {MLA_ROPE_INTERLEAVED, MLA_ROPE_HALVES})
        shape.transforms.push_back({.heads = 3,
                                    .width = 3 * d_rope,
                                    .turn = turn,
                                    .pairing = pairing,
                                    .inverse = turn == pairing + 1,
                                    .out_format = MLA_FORMAT_FP32});
    }
    check(shape);
  }
  // These interleaved pairs lie on both sides of column 128.
  check({.q_lens = {4}, .transforms = {{.width = 144, .turn = MLA_TURN_LAST}}, .d_rope = 40});
}

TEST_P(PrepareTest, EveryHadamardSize) {
  PrepareShape shape{.q_lens = {3}, .transforms = {}};
  for (int size = 8; size <= 128; size *= 2)
    shape.transforms.push_back(
        {.width = 3 * size, .hadamard = size, .out_format = MLA_FORMAT_FP32});
  check(shape);
}

TEST_P(PrepareTest, EveryCacheFormat) {
  for (const Storage storage : all_storages()) {
    SCOPED_TRACE(storage.format);
    const bool is_block = reference::token_bytes(storage.format) != 0;
    const TransformShape key{.heads = reference::trailing_bytes(storage.format) != 0 ? 1 : 2,
                             .width = is_block ? reference::token_values(storage.format) : 192,
                             .norm = MLA_NORM_RMS,
                             .weight_format = MLA_FORMAT_BF16,
                             .turn = MLA_TURN_LAST,
                             .cache_format = storage.format,
                             .encoding = storage.encoding};
    for (const Layout layout : {Layout::kPacked, Layout::kMisaligned})
      check({.q_lens = {5}, .transforms = {key}, .layout = layout});
  }
}

TEST_P(PrepareTest, ItWritesTheBytesThatAnAppendDoes) {
  PrepareCase host(
      {.q_lens = {9},
       .first_positions = {40},
       .transforms = {{.width = 576, .turn = MLA_TURN_LAST, .cache_format = MLA_FORMAT_FP8_656}}});
  const Device appended(client(), host);
  mla_append_args args = MLA_APPEND_ARGS_INIT;
  args.cache = appended.caches.data();
  args.tokens = host.args.tokens;
  args.slots = appended.transforms[0].slots;
  args.keys = appended.transforms[0].values;
  args.positions = appended.args.positions;
  args.cos_sin = static_cast<const float*>(appended.args.cos_sin);
  args.max_positions = host.args.max_positions;
  harness::check(mla_cache_append(client().context(), &args, client().stream()));
  check(host);
  EXPECT_TRUE(appended.holds(host));
}

TEST_P(PrepareTest, QuantizedRowsAndTheirScales) {
  for (const Layout layout : kLayouts) {
    check({.q_lens = {3},
           .transforms =
               {{.heads = 3, .turn = MLA_TURN_LAST, .inverse = true, .out_format = MLA_FORMAT_E4M3},
                {.heads = 2,
                 .width = 192,
                 .out_format = MLA_FORMAT_E4M3,
                 .encoding = MLA_ENCODING_FNUZ,
                 .group_size = 32,
                 .scale_format = MLA_FORMAT_E8M0,
                 .scales = Scales::kTokensAdjacent},
                {.width = 24,
                 .out_format = MLA_FORMAT_E4M3,
                 .group_size = 8,
                 .scales = Scales::kTokensAdjacent},
                {.heads = 5,
                 .width = 128,
                 .hadamard = 128,
                 .out_format = MLA_FORMAT_E4M3,
                 .scales = Scales::kFolded},
                {.heads = 5,
                 .width = 128,
                 .out_format = MLA_FORMAT_E2M1,
                 .group_size = 32,
                 .scale_format = MLA_FORMAT_E8M0,
                 .has_head_weights = true},
                {.heads = 5, .width = 128, .has_head_weights = true}},
           .layout = layout});
  }
}

TEST_P(PrepareTest, TheFloorOfAScale) {
  // Returns log2 of the scales that a row of zeros gets, in `out` and in a cache.
  const auto scales = [&](mla_format out, mla_format cache, float floor) {
    PrepareCase host({.q_lens = {1},
                      .transforms = {{.width = 128,
                                      .out_format = out,
                                      .amax_floor = floor,
                                      .scale_format = MLA_FORMAT_E8M0},
                                     {.width = 128, .cache_format = cache, .amax_floor = floor}}});
    for (const int index : {0, 1})
      std::ranges::fill(host.view<uint16_t>(host.transforms[index].values), 0);
    writable(host.transforms[1].slots)[0] = 0;
    check(host);
    const int after_rows = 16 * (reference::token_bytes(cache) - 4);
    return std::pair(host.view<uint8_t>(host.transforms[0].scales)[0] - 127,
                     host.view<uint8_t>(host.caches[1].data)[after_rows] - 127);
  };
  EXPECT_EQ(scales(MLA_FORMAT_E4M3, MLA_FORMAT_FP8_132_MX, 0), std::pair(-13, -13));
  EXPECT_EQ(scales(MLA_FORMAT_E4M3, MLA_FORMAT_FP8_132_MX, 1e-4F), std::pair(-22, -22));
  EXPECT_EQ(scales(MLA_FORMAT_E4M3, MLA_FORMAT_FP8_132_MX, 1e-10F), std::pair(-42, -42));
  EXPECT_EQ(scales(MLA_FORMAT_E4M3, MLA_FORMAT_FP8_132_MX, 448), std::pair(0, 0));
  EXPECT_EQ(scales(MLA_FORMAT_E2M1, MLA_FORMAT_FP4_68, 0), std::pair(-126, -126));
}

// Repeating a call's first tokens in a small call must change no byte.
TEST_P(PrepareTest, ManyTokensHaveTheBitsOfAFew) {
  constexpr int kHeads = 30;
  const int tokens = 3 * client().device().compute_units;
  for (const mla_rope_pairing pairing : {MLA_ROPE_INTERLEAVED, MLA_ROPE_HALVES}) {
    PrepareCase host(
        {.q_lens = {tokens},
         .transforms = {
             {.heads = kHeads,
              .width = 200,
              .norm = MLA_NORM_LAYER,
              .norm_width = 136,
              .weight_format = MLA_FORMAT_BF16},
             {.heads = kHeads,
              .width = 128,
              .turn = MLA_TURN_LAST,
              .pairing = pairing,
              .hadamard = 128,
              .out_format = MLA_FORMAT_E4M3,
              .scales = Scales::kFolded},
             {.heads = kHeads,
              .width = 256,
              .norm = MLA_NORM_RMS,
              .turn = MLA_TURN_FIRST,
              .pairing = pairing},
             {.norm = MLA_NORM_RMS, .turn = MLA_TURN_LAST, .cache_format = MLA_FORMAT_FP8_584},
             {.width = 576, .turn = MLA_TURN_LAST, .cache_format = MLA_FORMAT_FP8_656},
             {.width = 128, .hadamard = 32, .cache_format = MLA_FORMAT_FP8_132}}});
    check_with_two_tokens_again(host);
  }
}

// Each of these is the only transform of its call that is large enough for a launch of its own.
TEST_P(PrepareTest, ATransformThatFillsTheGpu) {
  const int values = 132000 * client().device().compute_units;
  for (const TransformShape& large : std::initializer_list<TransformShape>{
           {.heads = 30, .width = 512, .norm = MLA_NORM_RMS, .turn = MLA_TURN_LAST},
           {.heads = 30,
            .width = 128,
            .turn = MLA_TURN_FIRST,
            .hadamard = 64,
            .out_format = MLA_FORMAT_E4M3,
            .scales = Scales::kFolded},
           {.width = 512,
            .norm = MLA_NORM_RMS,
            .turn = MLA_TURN_LAST,
            .cache_format = MLA_FORMAT_FP8_584},
           {.width = 576, .turn = MLA_TURN_LAST, .cache_format = MLA_FORMAT_FP8_656},
           {.width = 128, .norm = MLA_NORM_LAYER, .cache_format = MLA_FORMAT_FP8_132}}) {
    PrepareCase host({.q_lens = {values / (large.heads * large.width) + 1},
                      .transforms = {{.width = 64}, large}});
    check_with_two_tokens_again(host);
  }
}

TEST_P(PrepareTest, InPlace) {
  PrepareCase host({.q_lens = {20},
                    .transforms = {{.heads = 3,
                                    .norm = MLA_NORM_RMS,
                                    .turn = MLA_TURN_LAST,
                                    .pairing = MLA_ROPE_HALVES,
                                    .hadamard = 128}}});
  mla_transform& t = host.transforms[0];
  std::ranges::copy(host.view<std::byte>(t.values), host.view<std::byte>(t.out).begin());
  Device device(client(), host);
  device.transforms[0].values = device.transforms[0].out;
  device.run();
  device.download_results(host);
  expect_right(host);
}

TEST_P(PrepareTest, OnlyTheLastTokenOfAGroupIsKept) {
  PrepareCase host(
      {.q_lens = {7, 2},
       .first_positions = {1, 9},
       .transforms = {
           {.width = 128, .ratio = 4, .turn = MLA_TURN_LAST, .cache_format = MLA_FORMAT_FP4_68},
           {.width = 64, .ratio = 2, .norm = MLA_NORM_LAYER, .weight_format = MLA_FORMAT_BF16}}});
  check(host);
  EXPECT_EQ(std::ranges::count(host.view<uint16_t>(host.transforms[1].out), 0), 4 * 64);
}

TEST_P(PrepareTest, EdgeOfBadPositionsAndSlots) {
  const PrepareShape shape{
      .q_lens = {6},
      .transforms = {{.turn = MLA_TURN_LAST, .cache_format = MLA_FORMAT_FP8_584},
                     {.heads = 2,
                      .width = 128,
                      .turn = MLA_TURN_LAST,
                      .out_format = MLA_FORMAT_E4M3,
                      .scales = Scales::kFolded}},
      .has_64_bit_indices = true};
  for (const int64_t bad : {int64_t{-1}, int64_t{1000}, int64_t{1} << 32, INT64_MIN}) {
    SCOPED_TRACE(bad);
    PrepareCase moved(shape);
    writable(moved.args.positions_64)[2] = bad;
    check(moved, MLA_FAULT_POSITION);
    PrepareCase misplaced(shape);
    writable(misplaced.transforms[0].slots_64)[2] = bad;
    check(misplaced, bad < 0 ? 0 : MLA_FAULT_SLOT);
  }
}

TEST_P(PrepareTest, APoisonedRowChangesNoOther) {
  PrepareCase host({.q_lens = {2},
                    .transforms = {{.heads = 3,
                                    .width = 64,
                                    .norm = MLA_NORM_LAYER,
                                    .hadamard = 64,
                                    .out_format = MLA_FORMAT_E4M3,
                                    .group_size = 64}}});
  check(host);
  const auto others = [&] {
    const std::span rest = host.view<uint8_t>(host.transforms[0].out).subspan(64);
    return std::vector(rest.begin(), rest.end());
  };
  const std::vector healthy = others();
  std::ranges::fill(host.view<std::byte>(host.transforms[0].values).first(2 * 64),
                    harness::kPoison);
  Device device(client(), host);
  device.run();
  device.download_results(host);
  EXPECT_EQ(others(), healthy);
  EXPECT_TRUE(std::isnan(host.view<float>(host.transforms[0].scales)[0]));
}

TEST_P(PrepareTest, AGraphFollowsThePositions) {
  PrepareCase host(
      {.q_lens = {1, 1}, .first_positions = {3, 90}, .transforms = {{.turn = MLA_TURN_LAST}}});
  Device device(client(), host);
  const harness::Replay replay = harness::record(client(), [&] { device.run(); });
  for (const int position : {60, 4}) {
    writable(host.args.positions)[0] = position;
    harness::check(mla_copy(client().context(), writable(device.args.positions), &position,
                            sizeof position, client().stream()));
    replay();
    device.download_results(host);
    expect_right(host);
  }
}

TEST_P(PrepareTest, BadArguments) {
  PrepareCase host({.q_lens = {2},
                    .transforms = {{.norm = MLA_NORM_RMS,
                                    .weight_format = MLA_FORMAT_BF16,
                                    .turn = MLA_TURN_LAST,
                                    .cache_format = MLA_FORMAT_FP4_288},
                                   {.heads = 2, .width = 128, .out_format = MLA_FORMAT_E4M3}}});
  EXPECT_REFUSED(host, "mla_prepare: count is 7; it must be 1 to 6", call.args.count = 7);
  EXPECT_REFUSED(host, "transforms[2]->struct_size is 0", call.args.count = 3);
  EXPECT_REFUSED(host, "positions is NULL", call.args.positions = nullptr);
  EXPECT_REFUSED(host, "cos_sin is NULL", call.args.cos_sin = nullptr);
  EXPECT_REFUSED(host, "d_rope is 60; it must be a multiple of 8", call.args.d_rope = 60);
  EXPECT_REFUSED(host, "d_rope is 48; with MLA_ROPE_HALVES",
                 (call.args.d_rope = 48, call.transforms[0].pairing = MLA_ROPE_HALVES));
  EXPECT_REFUSED(host, "transforms[1]->width is 100; it must be a multiple of 8",
                 call.transforms[1].width = 100);
  EXPECT_REFUSED(host, "transforms[0]->width and its heads are 256 and 1; they must be the cache's",
                 call.transforms[0].width = 256);
  EXPECT_REFUSED(host, "transforms[0]->norm_width is 520", call.transforms[0].norm_width = 520);
  EXPECT_REFUSED(host, "transforms[0]->epsilon is -1", call.transforms[0].epsilon = -1);
  EXPECT_REFUSED(host, "it must be NULL without a norm", call.transforms[0].norm = MLA_NORM_NONE);
  EXPECT_REFUSED(host, "transforms[0]->slots is NULL", call.transforms[0].slots = nullptr);
  EXPECT_REFUSED(host, "transforms[0]->cache->data is NULL", call.caches[0].data = nullptr);
  EXPECT_REFUSED(host, "amax_floor is 1; it must be 0 unless", call.transforms[0].amax_floor = 1);
  EXPECT_REFUSED(host, "transforms[1]->hadamard is 256", call.transforms[1].hadamard = 256);
  EXPECT_REFUSED(host, "transforms[1]->group_size is 48", call.transforms[1].group_size = 48);
  EXPECT_REFUSED(host, "transforms[1]->out_format is 5",
                 call.transforms[1].out_format = MLA_FORMAT_FP8_656);
  EXPECT_REFUSED(host, "transforms[1]->scales is NULL", call.transforms[1].scales = nullptr);
  EXPECT_REFUSED(host, "or rows of transforms[1]->scales would overlap",
                 call.transforms[1].scale_strides.token = 1);
  EXPECT_REFUSED(host, "transforms[1]->out is the same as values",
                 call.transforms[1].values = call.transforms[1].out);
  EXPECT_REFUSED(host, "transforms[1]->folded is NULL",
                 call.transforms[1].head_weights = call.transforms[1].values);
}

}  // namespace
}  // namespace mla::test
