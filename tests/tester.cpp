#include "tests/tester.hpp"

#include <algorithm>
#include <utility>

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

  const reference::Attention call = results.reference();
  int64_t rows = 0;
  for (int request = 0; request < call.batch(); ++request)
    rows += int64_t{call.q_len(request)} * call.heads();
  EXPECT_EQ(count_written<uint16_t>(results, Array::kOut), rows * results.cache.d_v);
  for (const Array array : {Array::kLse, Array::kMaxLogits}) {
    EXPECT_EQ(count_written<uint32_t>(results, array), results.bytes(array).empty() ? 0 : rows);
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

Shape KernelTest::fitted(Shape shape, mla_format quantized) const {
  RandomCase probe({.kv_lens = {0}, .heads = 1, .page_size = 1});
  if (!reference::is_16_bit(shape.format) || refusal(probe).empty()) return shape;
  shape.out_format = std::exchange(shape.format, quantized);
  return shape;
}

std::string KernelTest::refusal(HostCase& host) const {
  mla_attention_args args = host.bind_host();
  args.kernel = kernel();
  mla_call_info info = MLA_CALL_INFO_INIT;
  return host.query(client(), args, info) == MLA_ERROR_UNSUPPORTED ? mla_last_error() : "";
}

bool KernelTest::accepts(HostCase& host) const {
  const std::string reason = refusal(host);
  if (!reason.empty()) skip(reason);
  return reason.empty();
}

void KernelTest::run(HostCase& host) const {
  const DeviceCase device(client(), host, kernel());
  EXPECT_STREQ(device.kernel(), kernel());
  device.poison_results();
  device.plan();
  device.attend();
  device.download_results(host);
}

void KernelTest::check(HostCase& host, uint32_t expected_faults, int max_rows) const {
  if (!accepts(host)) return;
  run(host);
  EXPECT_EQ(client().take_faults(), expected_faults);
  expect_accurate(host, max_rows);
}

void KernelTest::check(const Shape& shape, int max_rows) const {
  RandomCase host(fitted(shape));
  check(host, 0, max_rows);
}

void KernelTest::check_accepted(const std::vector<Shape>& shapes, int max_rows) const {
  std::string reason = "there is no shape";
  bool has_checked = false;
  for (size_t index = 0; const Shape& shape : shapes) {
    SCOPED_TRACE(testing::Message() << "shape " << index++ << ", format " << shape.format
                                    << ", heads " << shape.heads);
    RandomCase host(shape);
    reason = refusal(host);
    if (!reason.empty()) continue;
    check(host, 0, max_rows);
    has_checked = true;
  }
  if (!has_checked) skip(reason);
}

void KernelTest::check_results(const DeviceCase& device, HostCase& host, uint32_t expected_faults,
                               int max_rows) const {
  EXPECT_STREQ(device.kernel(), kernel());
  device.download_results(host);
  EXPECT_EQ(client().take_faults(), expected_faults);
  expect_accurate(host, max_rows);
}

std::vector<Storage> all_storages() {
  std::vector<Storage> storages;
  for (mla_format format = MLA_FORMAT_BF16; format <= MLA_FORMAT_FP4_288; ++format) {
    storages.push_back({format});
    if (format == MLA_FORMAT_E4M3 || format > MLA_FORMAT_E5M2)
      storages.push_back({format, MLA_ENCODING_FNUZ});
  }
  return storages;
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
