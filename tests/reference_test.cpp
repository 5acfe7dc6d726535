// The judges themselves: the reference on sums that can be done by eye, and the accuracy check on
// results that are known to be wrong.
#include <cmath>
#include <numbers>

#include "tests/tester.hpp"

namespace mla::test {
namespace {

uint16_t bf16(double value) { return reference::bits_of(MLA_FORMAT_BF16, value); }

TEST(Reference, KnownCodes) {
  EXPECT_EQ(bf16(-1.5), 0xbfc0);
  EXPECT_EQ(reference::value_of(MLA_FORMAT_FP16, 0x7bff), 65504);
  EXPECT_EQ(reference::value_of(MLA_FORMAT_FP16, 0x0001), std::ldexp(1, -24));
}

TEST(Reference, ThreeCausalQueriesOverTwoKeys) {
  RandomCase host({.kv_lens = {2},
                   .q_len = 3,
                   .heads = 1,
                   .d_qk = 2,
                   .d_v = 1,
                   .page_size = 1,
                   .causal = true});
  host.args.softmax_scale = 0.5;
  for (int token = 0; token < 3; ++token)
    std::ranges::copy(std::array{bf16(0), bf16(2)}, host.query_row(0, token, 0).begin());
  std::ranges::copy(std::array{bf16(10), bf16(1)}, host.key(0, 0).begin());
  std::ranges::copy(std::array{bf16(20), bf16(3)}, host.key(0, 1).begin());

  const reference::Attention call = host.reference();
  EXPECT_EQ(call.compute({0, 0, 0}).out[0], 0);
  EXPECT_EQ(call.compute({0, 0, 0}).lse, -INFINITY);
  EXPECT_DOUBLE_EQ(call.compute({0, 1, 0}).out[0], 10);
  EXPECT_DOUBLE_EQ(call.compute({0, 1, 0}).lse, 1);
  const double sum = std::numbers::e + std::exp(3);
  EXPECT_NEAR(call.compute({0, 2, 0}).out[0], (10 * std::numbers::e + 20 * std::exp(3)) / sum,
              1e-12);
  EXPECT_NEAR(call.compute({0, 2, 0}).lse, std::log(sum), 1e-12);
}

TEST(Accuracy, FailsOnEachKindOfWrongResult) {
  const harness::Client client(MLA_BACKEND_CPU);
  RandomCase right({.kv_lens = {50, 0}, .heads = 4});
  const DeviceCase device(client, right);
  device.plan();
  device.attend();
  device.download_results(right);
  ASSERT_TRUE(harness::measure(right).passed());

  const auto passes_with = [&](Array array, size_t index, auto value, int max_rows = INT_MAX) {
    HostCase wrong = right;
    wrong.view<decltype(value)>(array)[index] = value;
    return harness::measure(wrong, max_rows).passed();
  };
  constexpr size_t kRow = 512;
  EXPECT_FALSE(passes_with(Array::kOut, 7, bf16(5)));
  EXPECT_FALSE(passes_with(Array::kOut, 3 * kRow, bf16(NAN), 1));  // in a row that is not sampled
  EXPECT_FALSE(passes_with(Array::kOut, 4 * kRow, bf16(1e-30)));   // in an empty row
  EXPECT_FALSE(passes_with(Array::kLse, 0, right.view<float>(Array::kLse)[0] + 1e-3F));
  EXPECT_FALSE(passes_with(Array::kLse, 0, NAN));
  EXPECT_FALSE(passes_with(Array::kLse, 4, INFINITY));
}

}  // namespace
}  // namespace mla::test
