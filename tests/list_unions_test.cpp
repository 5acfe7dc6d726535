// Long sparse calls with few heads, whose neighbouring queries Hopper's kernels may serve by a
// union of their lists.
#include "tests/values.hpp"

namespace mla::test {
namespace {

class ListUnionsTest : public KernelTest {
 protected:
  static constexpr int kCheckedRows = 150;

  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped() && !std::string_view(kernel()).starts_with("hopper"))
      GTEST_SKIP() << "only Hopper's kernels take unions";
  }

  // The tokens are enough for unions, and no multiple of the queries in one.
  Shape overlapping(int heads, int topk) const {
    return fitted({.kv_lens = {3 * topk},
                   .q_len = 140 * 64 * compute_units() / topk | 1,
                   .heads = heads,
                   .prefill = true,
                   .topk = topk,
                   .sinks = true,
                   .max_logits = true,
                   .list_overlap = 0.8},
                  MLA_FORMAT_FP8_656);
  }

  // Returns the output with a workspace that has no room for unions.
  std::vector<std::byte> output_without_unions(RandomCase host) const {
    DeviceCase device(client(), host, kernel());
    mla_attention_args one = device.args;
    one.batch = 1;
    one.q_tokens = std::min<int64_t>(one.q_tokens, 1);
    one.q_len = std::min(one.q_len, 1);
    mla_call_info info = MLA_CALL_INFO_INIT;
    harness::check(device.query(client(), one, info));
    // A window's lists need room for each token.
    const size_t tokens = size_t{1} * host.args.batch * host.args.q_len;
    device.args.workspace_bytes =
        info.workspace_bytes + tokens * (host.args.window_left + 4) * sizeof(int32_t);
    device.poison_results();
    device.plan();
    device.attend();
    device.download_results(host);
    return host.bytes(Array::kOut);
  }

  // A union changes the order of the sums, which shows in the last bits.
  void check_unions(RandomCase& host, bool expects_unions = true) const {
    RandomCase first = host;
    run(first);
    EXPECT_EQ(first.bytes(Array::kOut) != output_without_unions(host), expects_unions);
    run(host);
    EXPECT_TRUE(host.bytes(Array::kOut) == first.bytes(Array::kOut));
    EXPECT_EQ(client().take_faults(), 0);
    expect_accurate(host, kCheckedRows);
  }
};

INSTANTIATE_TEST_SUITE_P(Table, ListUnionsTest, testing::ValuesIn(cache_kernels()), name_of);

TEST_P(ListUnionsTest, EverySizeOfUnion) {
  for (const auto& [heads, topk] : {std::pair{16, 2048}, {8, 1000}, {3, 700}, {12, 4096}}) {
    SCOPED_TRACE(heads);
    RandomCase host(overlapping(heads, topk));
    check_unions(host);
  }
}

TEST_P(ListUnionsTest, Fp8Products) {
  Shape shape = overlapping(16, 1024);
  shape.format = MLA_FORMAT_E4M3;
  shape.e4m3_q = shape.fp8_products = true;
  RandomCase host(shape);
  if (accepts(host)) check_unions(host);
}

TEST_P(ListUnionsTest, ListsThatShareLittleStayApart) {
  Shape shape = overlapping(16, 1024);
  shape.kv_lens = {60000};
  shape.list_overlap = 0;
  RandomCase host(shape);
  check_unions(host, false);
}

TEST_P(ListUnionsTest, RaggedCausalPositionsWithHolesAndLengths) {
  Shape shape = overlapping(8, 1024);
  shape.q_lens = {5, shape.q_len, 0, 1, 1, 18};
  shape.kv_lens = {900, shape.q_len + 300, 5, 2000, 0, 1500};
  shape.token_room = shape.q_len + 60;
  shape.positions = shape.causal = shape.list_lengths = true;
  shape.holes = 0.05;
  shape.layout = Layout::kPadded;
  RandomCase host(shape);
  check(host, 0, kCheckedRows);
  shape.list_lengths = false;
  RandomCase full_lists(shape);
  check_unions(full_lists);
}

TEST_P(ListUnionsTest, AWindowAndASecondCacheInDecode) {
  Shape shape = overlapping(16, 512);
  shape.format = shape.format == MLA_FORMAT_BF16 ? MLA_FORMAT_BF16 : MLA_FORMAT_FP8_584;
  shape.d_qk = 512;
  shape.prefill = false;
  // A decode step takes unions only if it has four times the tiles.
  shape.kv_lens.assign(shape.q_len / 6, 700);
  shape.q_len = 22;
  shape.topk = 0;
  shape.mask = MLA_MASK_WINDOW;
  shape.window_left = 127;
  shape.second = {.format = shape.format, .topk = 512};
  RandomCase host(shape);
  check_unions(host);
}

TEST_P(ListUnionsTest, ARepeatedKeyCountsAsOftenAsItIsListed) {
  const Shape shape = overlapping(4, 1024);
  RandomCase host(shape);
  for (int token = 0; token < shape.q_len; token += 50)
    std::ranges::fill(host.list(0, token).first(500), int32_t{host.list(0, token)[600]});
  check(host);
}

TEST_P(ListUnionsTest, ANanKeyReachesOnlyTheQueriesThatListIt) {
  const Shape shape = overlapping(4, 1024);
  RandomCase host(shape);
  constexpr int kBadPosition = 17;
  std::ranges::fill(host.key<uint8_t>(0, kBadPosition), 0xff);
  std::vector<bool> lists_it(shape.q_len);
  for (int token = 0; token < shape.q_len; ++token)
    lists_it[token] = std::ranges::count(host.list(0, token), host.slot_of(0, kBadPosition)) > 0;
  ASSERT_GT(std::ranges::count(lists_it, true), 0);
  ASSERT_GT(std::ranges::count(lists_it, false), 0);
  run(host);
  expect_accurate_but(host, [&](reference::Query row) -> bool { return lists_it[row.token]; });
}

}  // namespace
}  // namespace mla::test
