// The limits of docs/guarantees.md: where calls are refused, and that very large ones are right.
#include <cmath>

#include "src/harness/select_case.hpp"
#include "tests/cache_pair.hpp"
#include "tests/flags.hpp"

namespace mla::test {
namespace {

constexpr int kManyRequests = 1 << 20;
constexpr int kManyKeys = 1 << 24;

// A copy of a buffer's bytes, `times` over.
harness::Buffer repeated(const harness::Client& client, std::span<const std::byte> bytes,
                         size_t times) {
  harness::Buffer buffer(client, bytes.size() * times);
  buffer.fill(bytes);
  return buffer;
}

TEST(Limits, ACallAtOneIsAcceptedAndOnePastItIsRefused) {
  const harness::Client client(MLA_BACKEND_AUTO);
  const auto expect_limit = [&](const std::string& field, int64_t limit, const auto& set) {
    for (const int64_t value : {limit, limit + 1}) {
      RandomCase host({.kv_lens = {1}, .heads = 1, .topk = 1});
      mla_attention_args args = host.bind_host();
      set(args, host, static_cast<int32_t>(value), value);
      mla_call_info info = MLA_CALL_INFO_INIT;
      EXPECT_EQ(mla_decode_query(client.context(), &args, &info),
                value > limit ? MLA_ERROR_INVALID_ARGUMENT : MLA_OK)
          << field << " of " << value << ": " << mla_last_error();
    }
    EXPECT_PRED_FORMAT2(testing::IsSubstring, field + " is " + std::to_string(limit + 1),
                        mla_last_error());
  };
#define EXPECT_LIMIT(field, limit, statement)                                                \
  expect_limit(field, limit,                                                                 \
               []([[maybe_unused]] mla_attention_args& a, [[maybe_unused]] RandomCase& host, \
                  [[maybe_unused]] int32_t n, [[maybe_unused]] int64_t wide) { (statement); })
  EXPECT_LIMIT("batch", 1 << 24, a.batch = n);
  EXPECT_LIMIT("heads", 1 << 16, a.heads = n);
  EXPECT_LIMIT("q_len", 1 << 30, a.q_len = n);
  EXPECT_LIMIT("q_len", 8, (a.batch = kManyRequests, a.heads = 128, a.q_len = n));
  EXPECT_LIMIT("page_size", 1 << 30, host.cache.page_size = n);
  EXPECT_LIMIT("num_pages", INT_MAX, host.cache.num_pages = wide);
  EXPECT_LIMIT("page_table_len", INT_MAX, (a.selection = nullptr, a.page_table_len = wide));
  EXPECT_LIMIT("topk", 1 << 28, host.selection.topk = n);
  EXPECT_LIMIT("d_qk", 1088, host.cache.d_qk = n);
  EXPECT_LIMIT("d_v", 1024, (host.cache.d_qk = 1088, host.cache.d_v = n));
}

class LimitsTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped() && is_simulated()) GTEST_SKIP() << "would take hours to simulate";
  }

  Shape narrowed(Shape shape) const {
    if (GetParam().backend == MLA_BACKEND_CPU) shape.d_qk = shape.d_v = 8;
    return fitted(shape);
  }
};

INSTANTIATE_TEST_SUITE_P(Table, LimitsTest, testing::ValuesIn(cache_kernels()), name_of);

// A small batch over and over, on the same pages.
TEST_P(LimitsTest, AMillionRequests) {
  constexpr int kBatch = 16;
  constexpr int kTimes = kManyRequests / kBatch;
  RandomCase host(narrowed({.kv_lens = mixed_lengths(kBatch, 0, 20), .heads = 1}));
  DeviceCase device(client(), host, kernel());
  std::map<Array, harness::Buffer> all;
  for (const Array array : {Array::kQ, Array::kKvLens, Array::kPageTable, Array::kOut, Array::kLse})
    all[array] = repeated(client(), host.bytes(array), kTimes);
  device.args.batch = kManyRequests;
  device.args.q = all[Array::kQ].data();
  device.args.kv_lens = reinterpret_cast<int32_t*>(all[Array::kKvLens].data());
  device.args.page_table = reinterpret_cast<int32_t*>(all[Array::kPageTable].data());
  device.args.out = all[Array::kOut].data();
  device.args.lse = reinterpret_cast<float*>(all[Array::kLse].data());
  device.plan();
  device.attend();
  EXPECT_EQ(client().take_faults(), 0);
  for (size_t time = kTimes - 1; time < kTimes; time -= kTimes / 100) {
    for (const Array array : {Array::kOut, Array::kLse})
      all[array].read(host.bytes(array), time * host.bytes(array).size());
    expect_accurate(host);
  }
}

// The same few pages over and over give the same output, and a larger LSE.
TEST_P(LimitsTest, SixteenMillionKeys) {
  constexpr int kLength = 256;
  constexpr int kTimes = kManyKeys / kLength;
  RandomCase host(narrowed({.kv_lens = {kLength}}));
  DeviceCase device(client(), host, kernel());
  const harness::Buffer table = repeated(client(), host.bytes(Array::kPageTable), kTimes);
  const harness::Buffer length = upload(client(), std::vector{kManyKeys});
  device.args.page_table = reinterpret_cast<int32_t*>(table.data());
  device.args.page_table_len *= kTimes;
  device.args.kv_lens = reinterpret_cast<int32_t*>(length.data());
  device.plan();
  device.attend();
  EXPECT_EQ(client().take_faults(), 0);
  device.download_results(host);
  const reference::Attention call = host.reference();
  const harness::Accuracy accuracy = harness::measure(host, [&](reference::Query query) {
    reference::Result result = call.compute(query);
    result.lse += std::log(kTimes);
    return result;
  });
  EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
}

class OtherLimitsTest : public BackEndTest {
 protected:
  void SetUp() override {
    BackEndTest::SetUp();
    if (!IsSkipped() && is_simulated(client())) GTEST_SKIP() << "would take hours to simulate";
  }
};

INSTANTIATE_TEST_SUITE_P(BackEnds, OtherLimitsTest, testing::Bool(), back_end_name);

TEST_P(OtherLimitsTest, AMillionRequestsAreGatheredAndAppended) {
  Pair pair(client(), RandomCase({.kv_lens = mixed_lengths(kManyRequests, 0, 1),
                                  .heads = 1,
                                  .d_qk = 2,
                                  .d_v = 2,
                                  .page_size = 1}));
  pair.check_gather();
  pair.check_append(random_rows(pair.values(), pair.format));
}

// Each time that the pages repeat, their best key ties with itself.
TEST_P(OtherLimitsTest, SixteenMillionKeysAreSelectedFrom) {
  constexpr int kLength = 1 << 16;
  constexpr int kTimes = kManyKeys / kLength;
  if (usable_kernels(client(), MLA_OPERATOR_SELECT).empty()) GTEST_SKIP() << "this build lacks it";
  if (!GetParam() && !flags().slow) GTEST_SKIP() << "takes a while on the CPU; pass --slow";
  harness::SelectCase host({.kv_lens = {kLength},
                            .format = MLA_FORMAT_FP8_132,
                            .e4m3_q = true,
                            .topk = kTimes,
                            .positions = true});
  harness::OnDevice<harness::SelectCall> device(client(), host);
  device.run();
  device.download_results(host);
  ASSERT_TRUE(host.measure(device.needs(client()).kernel).passed());
  const std::span scores(host.args.scores, kLength);
  std::vector<int32_t> expected;
  const float best = std::ranges::max(scores);
  for (int key = 0; std::ssize(expected) < kTimes; ++key) {
    if (scores[key % kLength] == best) expected.push_back(key);
  }

  const harness::Buffer table =
      repeated(client(), host.view<std::byte>(host.args.page_table), kTimes);
  const harness::Buffer length = upload(client(), std::vector{kManyKeys});
  device.args.page_table = reinterpret_cast<int32_t*>(table.data());
  device.args.page_table_len *= kTimes;
  device.args.kv_lens = reinterpret_cast<int32_t*>(length.data());
  device.args.scores = nullptr;
  device.resize_workspace(device.needs(client()).workspace_bytes);
  device.run();
  device.download_results(host);
  EXPECT_TRUE(std::ranges::equal(host.view<int32_t>(host.args.indices), expected));
}

}  // namespace
}  // namespace mla::test
