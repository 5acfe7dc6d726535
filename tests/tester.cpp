#include "tests/tester.hpp"

#include <algorithm>

namespace mla::test {
namespace {

// More than most test machines have cores, and odd, so that CPU plans cut requests as GPU plans do.
constexpr int kCpuThreads = 5;

template <class Word>
int64_t count_written(HostCase& results, Array array) {
  return std::ranges::count_if(results.view<Word>(array),
                               [](Word word) { return word != static_cast<Word>(-1); });
}

void skip(const std::string& reason) { GTEST_SKIP() << reason; }

}  // namespace

void expect_accurate(HostCase& results, int max_rows) {
  const harness::Accuracy accuracy = harness::measure(results, max_rows);
  EXPECT_TRUE(accuracy.passed()) << accuracy.describe();

  const reference::Decode call(results.bind_host());
  int64_t rows = 0;
  for (int request = 0; request < call.batch(); ++request)
    rows += int64_t{call.q_len(request)} * call.heads();
  EXPECT_EQ(count_written<uint16_t>(results, Array::kOut), rows * results.cache.d_v);
  if (!results.bytes(Array::kLse).empty()) {
    EXPECT_EQ(count_written<uint32_t>(results, Array::kLse), rows);
  }
}

void KernelTest::SetUp() {
  int32_t devices = 0;
  ASSERT_EQ(mla_get_device_count(GetParam().backend, &devices), MLA_OK);
  if (devices == 0) GTEST_SKIP() << "no GPU for " << kernel();
  client_ = std::make_unique<harness::Client>(GetParam().backend, 0, kCpuThreads);
  for (const mla_kernel_info& info : client().kernels()) {
    if (info.name == std::string_view(kernel()) && info.unavailable != nullptr)
      GTEST_SKIP() << info.unavailable;
  }
}

bool KernelTest::accepts(HostCase& host) const {
  mla_attention_args args = host.bind_host();
  args.kernel = kernel();
  mla_call_info info = MLA_CALL_INFO_INIT;
  if (mla_decode_query(client().context(), &args, &info) != MLA_ERROR_UNSUPPORTED) return true;
  skip(mla_last_error());
  return false;
}

void KernelTest::check(HostCase& host, uint32_t expected_faults, int max_rows) const {
  if (!accepts(host)) return;
  const DeviceCase device(client(), host, kernel());
  device.poison_results();
  device.plan();
  device.decode();
  check_results(device, host, expected_faults, max_rows);
}

void KernelTest::check(const Shape& shape, int max_rows) const {
  RandomCase host(shape);
  check(host, 0, max_rows);
}

void KernelTest::check_results(const DeviceCase& device, HostCase& host, uint32_t expected_faults,
                               int max_rows) const {
  EXPECT_STREQ(device.kernel(), kernel());
  device.download_results(host);
  EXPECT_EQ(client().take_faults(), expected_faults);
  expect_accurate(host, max_rows);
}

std::vector<int> mixed_lengths(int count, int shortest, int longest) {
  std::mt19937 random(count);
  std::vector<int> lengths(count);
  for (int& length : lengths)
    length = shortest + static_cast<int>(random() % (longest - shortest + 1));
  return lengths;
}

INSTANTIATE_TEST_SUITE_P(Table, KernelTest,
                         testing::ValuesIn(harness::Client(MLA_BACKEND_CPU, 0, 1).kernels()),
                         [](const auto& test) { return std::string(test.param.name); });

}  // namespace mla::test
