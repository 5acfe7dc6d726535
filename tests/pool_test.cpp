// The gated pool of mla_prepare, on each back end.
#include <cmath>

#include "tests/prepare_tester.hpp"

namespace mla::test {
namespace {

using harness::Pooling;

TEST_P(PrepareTest, PoolsOfEverySpan) {
  for (const auto& [ratio, pooling, width] : {std::tuple{4, Pooling::kOverlapping, 512},
                                              {128, Pooling::kPlain, 16},
                                              {2, Pooling::kPlain, 1024},
                                              {3, Pooling::kOverlapping, 72},
                                              {1, Pooling::kPlain, 8}}) {
    SCOPED_TRACE(ratio);
    const TransformShape pooled{.width = width,
                                .ratio = ratio,
                                .pooling = pooling,
                                .drafts = 1,
                                .has_pool_bias = ratio != 2,
                                .out_format = MLA_FORMAT_FP32};
    // A decode step, a step with a draft, and a ragged one with a prompt.
    check({.q_lens = {1, 1, 1},
           .first_positions = {ratio - 1, 5 * ratio - 1, 7},
           .transforms = {pooled}});
    check({.q_lens = {2, 2}, .first_positions = {3 * ratio - 1, 0}, .transforms = {pooled}});
    check({.q_lens = {ratio + 7, 0, 1},
           .first_positions = {ratio - 1, 4, 2 * ratio - 1},
           .transforms = {pooled}});
  }
}

// A block of a GPU then takes many tokens, in more than one round.
TEST_P(PrepareTest, PoolsOfLongPrompts) {
  const int tokens = 40 * client().device().compute_units;
  for (const auto& [width, cache] :
       {std::pair<int, mla_format>{128, MLA_FORMAT_FP8_132}, {1024, 0}}) {
    PrepareCase host({.q_lens = {4 * tokens + 3, 2, tokens},
                      .first_positions = {5, 0, 2},
                      .transforms = {{.width = width,
                                      .ratio = 4,
                                      .pooling = Pooling::kOverlapping,
                                      .norm = MLA_NORM_RMS,
                                      .cache_format = cache}}});
    check(host);
  }
}

TEST_P(PrepareTest, PoolsBesideOtherTransformsInEveryLayout) {
  for (int turn = 0; const Layout layout : kLayouts) {
    TransformShape entry{
        .format = std::array{MLA_FORMAT_BF16, MLA_FORMAT_FP32, MLA_FORMAT_FP16}[turn++ % 3],
        .ratio = 4,
        .pooling = Pooling::kOverlapping,
        .norm = MLA_NORM_RMS,
        .weight_format = MLA_FORMAT_FP32,
        .turn = MLA_TURN_LAST,
        .cache_format = MLA_FORMAT_FP8_584};
    TransformShape index_key = entry;
    index_key.width = index_key.hadamard = 128;
    index_key.cache_format = MLA_FORMAT_FP4_68;
    check({.q_lens = {6, 3},
           .first_positions = {0, 21},
           .transforms = {{.width = 1024, .norm = MLA_NORM_RMS},
                          entry,
                          {.heads = 3, .turn = MLA_TURN_LAST},
                          index_key},
           .layout = layout});
  }
}

// Each chunk is followed by drafts of other values, which are then rejected.
TEST_P(PrepareTest, ChunksGiveTheSameBitsAsOneCallDespiteRejectedDrafts) {
  constexpr int kTokens = 30;
  constexpr int kDrafts = 3;
  constexpr int kWidth = 64;
  PrepareCase host({.q_lens = {kTokens + kDrafts},
                    .transforms = {{.width = kWidth,
                                    .format = MLA_FORMAT_FP32,
                                    .ratio = 4,
                                    .pooling = Pooling::kOverlapping,
                                    .drafts = kDrafts - 1}}});
  const auto results = [&] {
    const std::span out = host.view<uint32_t>(host.transforms[0].out).first(kTokens * kWidth);
    return std::vector(out.begin(), out.end());
  };
  Device chunked(client(), host);
  check(host);
  const std::vector whole = results();

  const auto run_chunk = [&](int position, int count, int source) {
    harness::PrepareCall call = chunked;
    mla_transform& t = call.transforms[0];
    call.args.tokens = count;
    call.args.positions += position;
    t.values = static_cast<const float*>(t.values) + source * 2 * kWidth;
    call.pools[0].gates = static_cast<const float*>(call.pools[0].gates) + source * 2 * kWidth;
    t.out = static_cast<float*>(t.out) + position * kWidth;
    harness::check(call.call(client(), {}));
  };
  for (int position = 0; const int count : {1, 2, 11, 1, 1, 3, 9, 2}) {
    run_chunk(position, count, position);
    position += count;
    run_chunk(position, kDrafts, 0);
  }
  chunked.download_results(host);
  EXPECT_EQ(results(), whole);
}

// The second request shares the first one's first two pages, and goes on from there.
TEST_P(PrepareTest, PagedStatesGiveTheSameBitsAsOneCall) {
  constexpr int kTokens = 20;
  constexpr int kWidth = 16;
  constexpr int kPageSize = 3;
  PrepareCase host({.q_lens = {kTokens},
                    .transforms = {{.width = kWidth,
                                    .format = MLA_FORMAT_FP32,
                                    .ratio = 4,
                                    .pooling = Pooling::kOverlapping}}});
  Device paged(client(), host);
  check(host);
  const std::span out = host.view<uint32_t>(host.transforms[0].out);
  const std::vector whole(out.begin(), out.end());

  const harness::Buffer pages(client(), sizeof(float) * 12 * kPageSize * 4 * kWidth);
  const harness::Buffer table(client(), 7 * sizeof(int32_t));
  pages.fill(harness::kPoison);
  const auto run_chunk = [&](std::array<int32_t, 7> entries, int position, int count) {
    table.write(std::as_bytes(std::span(entries)));
    harness::PrepareCall call = paged;
    mla_pool& pool = call.pools[0];
    pool.state = reinterpret_cast<float*>(pages.data());
    pool.state_indices = reinterpret_cast<int32_t*>(table.data());
    std::tie(pool.states, pool.ring, pool.table_len) = std::tuple(12, kPageSize, 7);
    mla_transform& t = call.transforms[0];
    call.args.tokens = count;
    call.args.positions += position;
    t.values = static_cast<const float*>(t.values) + position * 2 * kWidth;
    pool.gates = static_cast<const float*>(pool.gates) + position * 2 * kWidth;
    t.out = static_cast<float*>(t.out) + position * kWidth;
    harness::check(call.call(client(), {}));
    return client().take_faults();
  };
  EXPECT_EQ(run_chunk({4, 9, 1, 0, -1, -1, -1}, 0, 14), 0U);
  for (int position = 6; const int count : {1, 9, 1, 3}) {
    EXPECT_EQ(run_chunk({4, 9, 11, 2, 7, 3, 5}, position, count), 0U);
    position += count;
  }
  paged.download_results(host);
  EXPECT_TRUE(std::ranges::equal(out, whole));

  for (const int bad : {-1, 12, INT32_MAX})
    EXPECT_EQ(run_chunk({4, bad, 11, 2, 7, 3, 5}, 7, 1), uint32_t{MLA_FAULT_STATE}) << bad;
}

TEST_P(PrepareTest, GatesOfAnySize) {
  PrepareCase host({.q_lens = {8},
                    .transforms = {{.width = 8,
                                    .format = MLA_FORMAT_FP32,
                                    .ratio = 8,
                                    .pooling = Pooling::kPlain,
                                    .has_pool_bias = false}}});
  const std::span gates = host.view<float>(host.pools[0].gates);
  for (int token = 0; token < 8; ++token) {
    gates[token * 8] = 1e4F * static_cast<float>(token);
    gates[token * 8 + 1] = -1e30F;
    gates[token * 8 + 2] = token == 5 ? 0 : -INFINITY;
  }
  check(host);
  EXPECT_EQ(host.view<float>(host.transforms[0].out)[7 * 8 + 2],
            host.view<float>(host.transforms[0].values)[5 * 8 + 2]);
}

TEST_P(PrepareTest, EdgeOfAPoolsFaultsHarmingNoOtherRequest) {
  const auto check_spoilt = [&](uint32_t fault, const std::function<void(PrepareCase&)>& spoil) {
    PrepareCase host({.q_lens = {2, 5, 1},
                      .first_positions = {6, 9, 3},
                      .transforms = {{.width = 32, .ratio = 4, .pooling = Pooling::kOverlapping}}});
    spoil(host);
    check(host, fault);
    EXPECT_NE(host.view<uint16_t>(host.transforms[0].out)[7 * 32], 0) << "the last request's entry";
  };
  for (const int bad : {-1, INT32_MIN, 1000, INT32_MAX}) {
    SCOPED_TRACE(bad);
    check_spoilt(bad < 0 ? 0 : MLA_FAULT_STATE,
                 [&](PrepareCase& host) { writable(host.pools[0].state_indices)[1] = bad; });
    check_spoilt(MLA_FAULT_Q_OFFSETS,
                 [&](PrepareCase& host) { writable(host.pools[0].q_offsets)[1] = bad; });
    for (const int token : {2, 4})
      check_spoilt(MLA_FAULT_POSITION,
                   [&](PrepareCase& host) { writable(host.args.positions)[token] = bad; });
  }
}

TEST_P(PrepareTest, BadPools) {
  PrepareCase host(
      {.q_lens = {2, 2}, .transforms = {{.ratio = 4, .pooling = Pooling::kOverlapping}}});
  EXPECT_REFUSED(host, "transforms[0]->pool->ring is 7; it must be 8 to", call.pools[0].ring = 7);
  EXPECT_REFUSED(host, "pool->batch is 3; without q_offsets it must divide tokens",
                 call.pools[0].batch = 3);
  EXPECT_REFUSED(host, "pool->gates is NULL", call.pools[0].gates = nullptr);
  EXPECT_REFUSED(host, "pool->state is NULL", call.pools[0].state = nullptr);
  EXPECT_REFUSED(host, "pool->state_indices is NULL", call.pools[0].state_indices = nullptr);
  EXPECT_REFUSED(host, "pool->state_stride is 8; it must be at least 16384",
                 call.pools[0].state_stride = 8);
  EXPECT_REFUSED(host, "transforms[0]->heads is 2; it must be 1 to 1",
                 call.transforms[0].heads = 2);
  EXPECT_REFUSED(host, "transforms[0]->width is 2048", call.transforms[0].width = 2048);
  EXPECT_REFUSED(host, "positions is NULL", call.args.positions = nullptr);
  EXPECT_REFUSED(host, "it needs memory of its own",
                 call.transforms[0].values = call.transforms[0].out);
}

}  // namespace
}  // namespace mla::test
