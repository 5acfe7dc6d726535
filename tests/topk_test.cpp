// mla_topk, which must match a stable sort exactly.
#include <bit>
#include <cfloat>
#include <cmath>

#include "src/harness/select_case.hpp"
#include "src/reference/select.hpp"
#include "tests/operator_tester.hpp"

namespace mla::test {
namespace {

struct TopkCall {
  mla_topk_args args = MLA_TOPK_ARGS_INIT;

  static mla_call_info needs(const harness::Client& /*client*/) { return {}; }
  mla_status call(const harness::Client& client, const harness::Buffer& /*workspace*/) const {
    return mla_topk(client.context(), &args, client.stream());
  }
};

using ScoreRows = std::vector<std::vector<float>>;

class TopkTest : public OperatorTest<TopkCall> {
 protected:
  static constexpr int kGap = 3;

  // Rows are padded with +infinity, which would be chosen if it were read.
  static void fill(Host& host, const ScoreRows& rows, int k, int len = 1) {
    mla_topk_args& args = host.args;
    args.rows = static_cast<int>(rows.size());
    args.topk = k;
    args.len = len;
    for (const auto& row : rows) args.len = std::max(args.len, static_cast<int>(row.size()));
    args.scores_stride = args.len + kGap;
    args.indices_stride = k + kGap;
    const std::span scores = host.allocate(args.scores, args.rows * args.scores_stride);
    const std::span lengths = host.allocate(args.lengths, args.rows);
    std::ranges::fill(scores, INFINITY);
    for (int row = 0; row < args.rows; ++row) {
      std::ranges::copy(rows[row], scores.begin() + row * args.scores_stride);
      lengths[row] = static_cast<int>(rows[row].size());
    }
    std::ranges::fill(host.allocate(args.indices, args.rows * args.indices_stride), INT32_MIN);
    host.allocate(args.counts, args.rows);
  }

  // Returns the first row's list.
  std::vector<int32_t> check_rows(const ScoreRows& rows, int k, int len = 1) const {
    Host host;
    fill(host, rows, k, len);
    run(host);
    for (size_t row = 0; row < rows.size(); ++row) {
      const std::vector expected =
          reference::topk(std::vector<double>(rows[row].begin(), rows[row].end()), k);
      const std::span list(host.args.indices + row * (k + kGap), k + kGap);
      EXPECT_TRUE(harness::holds_exactly(list.first(k), expected)) << "row " << row << ", k " << k;
      EXPECT_EQ(std::ranges::count(list, INT32_MIN), kGap);
      EXPECT_EQ(host.args.counts[row], expected.size());
    }
    return {host.args.indices, host.args.indices + k};
  }

  // A GPU has kernels for short, middling, long and very long rows.
  void expect_list(const std::vector<float>& scores, const std::vector<int32_t>& expected) const {
    for (const int len : {1, 2000, 5000, 70000})
      EXPECT_EQ(check_rows({scores}, static_cast<int>(expected.size()), len), expected);
  }

  template <class Draw>
  void check_drawn(Draw draw) const {
    for (const int longest : {700, 4000, 9000, 33001}) {
      ScoreRows rows{std::vector<float>(longest), std::vector<float>(longest / 3 + 1), {}};
      std::mt19937 random(longest);
      for (auto& row : rows) std::ranges::generate(row, [&] { return draw(random); });
      for (const int k : {1, 65, longest / 2}) check_rows(rows, k);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Table, TopkTest, testing::ValuesIn(kernels_of(MLA_OPERATOR_TOPK)),
                         name_of);

TEST_P(TopkTest, TiesGoToTheLowerPosition) {
  expect_list({1, 2, 3, 2, 2, 0}, {1, 2, 3});
  expect_list({-1, -0.0F, 0, -0.0F}, {1, 2});
  check_drawn([](std::mt19937& random) { return static_cast<float>(random() % 5) - 2; });
  check_drawn([](std::mt19937& /*random*/) { return 0.25F; });
}

TEST_P(TopkTest, NanAndMinusInfinityAreNeverChosen) {
  expect_list({NAN, -FLT_MAX, -INFINITY, INFINITY, -NAN}, {1, 3, -1});
  expect_list({NAN, 1, INFINITY, FLT_MAX}, {2});
  expect_list({-INFINITY, NAN, -INFINITY}, {-1, -1});
  check_drawn([](std::mt19937& random) {
    return std::array{NAN, -NAN, -INFINITY, -INFINITY, 1.0F, -FLT_MAX, INFINITY, NAN}[random() % 8];
  });
}

TEST_P(TopkTest, FewerScoresThanK) {
  expect_list({3, 1}, {0, 1, -1, -1});
  expect_list({3, 1}, {0, 1});
  expect_list({}, {-1});
  check_rows({std::vector<float>(100, 1)}, 3000);
}

TEST_P(TopkTest, NormalScores) {
  check_drawn([](std::mt19937& random) { return std::normal_distribution<float>()(random); });
}

TEST_P(TopkTest, RowsOfSeveralRounds) {
  std::vector<float> row(150000);
  std::ranges::generate(
      row, [random = std::mt19937()]() mutable { return static_cast<float>(random() % 40); });
  check_rows({row}, 9999);
}

// A GPU gives such a row up to 8 blocks, and guesses its threshold from a sample. The last two
// shapes make that guess far too high and far too low.
TEST_P(TopkTest, LongRowsOfEveryShape) {
  std::mt19937 random(1);
  const auto noise = [&] { return std::normal_distribution<float>()(random); };
  const std::array<std::function<float(float)>, 7> shapes{
      [&](float /*position*/) { return noise(); },
      [](float position) { return position; },
      [&](float position) { return noise() - position / 1000; },
      [&](float position) { return noise() + (std::fmod(position, 4.0F) == 0 ? 9.0F : 0.0F); },
      [&](float /*position*/) { return random() % 30 == 0 ? noise() : -INFINITY; },
      [&](float position) { return position == 0 ? 1e30F : noise(); },
      [&](float position) { return noise() * (std::fmod(position, 13.0F) == 12 ? 1e9F : 1e-9F); }};
  for (const int length : {14000, 17000, 40003, is_simulated() ? 0 : 300001}) {
    ScoreRows rows;
    for (const auto& shape : shapes) {
      rows.emplace_back(length);
      for (int i = 0; i < length; ++i) rows.back()[i] = shape(static_cast<float>(i));
    }
    for (const int k : {3, 2048, 2560}) check_rows(rows, k);
  }
}

TEST_P(TopkTest, AnyBits) {
  check_drawn(
      [](std::mt19937& random) { return std::bit_cast<float>(static_cast<uint32_t>(random())); });
}

TEST_P(TopkTest, ScoresThatDifferInTheirLastBits) {
  for (const uint32_t base : {0x3f800000U, 0xbf800000U, 0U})
    check_drawn([&](std::mt19937& random) {
      return std::bit_cast<float>(static_cast<uint32_t>(base + random() % 7));
    });
}

TEST_P(TopkTest, MoreRowsThanAGridHasAlongOneAxis) {
  if (is_simulated()) GTEST_SKIP() << "too slow in the simulator";
  Host host;
  host.args = {.struct_size = sizeof host.args,
               .rows = (1 << 20) + 3,
               .len = 3,
               .topk = 1,
               .scores = nullptr,
               .scores_stride = 0,
               .lengths = nullptr,
               .indices = nullptr,
               .indices_stride = 0,
               .counts = nullptr};
  const std::span scores = host.allocate(host.args.scores, size_t{3} * host.args.rows);
  std::vector<int32_t> expected(host.args.rows);
  for (int row = 0; row < host.args.rows; ++row) scores[3 * row + (expected[row] = row % 3)] = 1;
  const std::span lists = host.allocate(host.args.indices, host.args.rows);
  run(host);
  EXPECT_TRUE(std::ranges::equal(lists, expected));
}

TEST_P(TopkTest, BadLengthsAreCutAndFlagged) {
  Host host;
  fill(host, {{1, 2}, {1, 2}}, 3);
  std::ranges::copy(std::array{-1, INT32_MAX}, writable(host.args.lengths));
  run(host, MLA_FAULT_KV_LENGTH);
  EXPECT_EQ(std::pair(host.args.counts[0], host.args.counts[1]), std::pair(0, 2));
}

TEST_P(TopkTest, BadArguments) {
  Host host;
  fill(host, {{1, 2}, {1, 2}}, 3);
  EXPECT_REFUSED(host, "mla_topk: topk is 0", call.args.topk = 0);
  EXPECT_REFUSED(host, "len is 0", call.args.len = 0);
  EXPECT_REFUSED(host, "rows is -1", call.args.rows = -1);
  EXPECT_REFUSED(host, "scores is NULL", call.args.scores = nullptr);
  EXPECT_REFUSED(host, "indices is NULL", call.args.indices = nullptr);
  EXPECT_REFUSED(host, "indices_stride is 2; it must be at least 3", call.args.indices_stride = 2);
  EXPECT_REFUSED(host, "scores_stride is 9223372036854775807", call.args.scores_stride = INT64_MAX);
}

}  // namespace
}  // namespace mla::test
